"""Whole fits from NumPy arrays: a million rows, factors as codes, and small data.

Name workloads on the command line to run only those.
"""

import subprocess
import sys

import jax
import numpy as np
import scipy.special
from harness import OURS, Timing, installed, race

from jexpfam import glm

FIRST_FIT = """
import time, numpy as np, jax
jax.config.update("jax_enable_x64", True)
from jexpfam import glm
X = np.random.default_rng(0).normal(size=(200, 5))
y = np.random.default_rng(1).poisson(np.exp(X[:, 0] / 3))
start = time.perf_counter()
glm.fit(glm.poisson(), X, y).params.block_until_ready()
print(time.perf_counter() - start)
"""


def correlated_data(kind: str, rows: int, columns: int = 50):
    """Columns with correlation 0.7^|i − j|, and rows sorted by y."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    for j in range(1, columns):
        X[:, j] = 0.7 * X[:, j - 1] + 0.51**0.5 * X[:, j]
    z = 0.2 + X @ rng.normal(size=columns) / columns**0.5 / (1 if kind == "logistic" else 2)
    y = rng.logistic(size=rows) < z if kind == "logistic" else rng.poisson(np.exp(z))
    order = np.argsort(y, kind="stable")
    return X[order], y[order].astype(float)


def optimum(kind: str, X, y):
    """The optimum to rounding, by plain Newton steps in NumPy."""
    params, full = np.zeros(1 + X.shape[1]), np.c_[np.ones(len(X)), X]
    for _ in range(10):
        mean = scipy.special.expit(full @ params) if kind == "logistic" else np.exp(full @ params)
        weights = mean * (1 - mean) if kind == "logistic" else mean
        params -= np.linalg.solve((full.T * weights) @ full, full.T @ (mean - y))
    return params


def with_intercept(model):
    return np.r_[model.intercept_, np.ravel(model.coef_)]


def glum_fit(kind: str, X, y, **options):
    from glum import GeneralizedLinearRegressor

    family = "binomial" if kind == "logistic" else "poisson"
    return lambda: with_intercept(
        GeneralizedLinearRegressor(family=family, alpha=0, gradient_tol=1e-8, **options).fit(X, y)
    )


def dense(kind: str) -> list[Timing]:
    X, y = correlated_data(kind, 10**6)
    response = glm.binomial() if kind == "logistic" else glm.poisson()
    contenders = {
        OURS: lambda: glm.fit(response, X, y, cov_type=None).params,
        "jexpfam with standard errors": lambda: glm.fit(response, X, y).params,
    }
    if installed("sklearn"):
        from sklearn.linear_model import LogisticRegression, PoissonRegressor

        options = {"solver": "newton-cholesky", "tol": 1e-8}
        model = (
            LogisticRegression(C=np.inf, **options)
            if kind == "logistic"
            else PoissonRegressor(alpha=0, **options)
        )
        contenders["scikit-learn"] = lambda: with_intercept(model.fit(X, y))
    if installed("glum"):
        contenders["glum"] = glum_fit(kind, X, y)
    if installed("glmax"):
        import glmax

        family = glmax.Binomial() if kind == "logistic" else glmax.Poisson()
        full = np.c_[np.ones(len(X)), X]
        contenders["glmax"] = lambda: glmax.fit(family, full, y).params.beta
    reference = optimum(kind, X, y)
    return race(
        f"{kind} fit, 10⁶ × 50, float64", contenders, tolerance=1e-7, rounds=5, reference=reference
    )


def beside_statsmodels(rows: int, columns: int, rounds: int) -> list[Timing]:
    X, y = correlated_data("Poisson", rows, columns)

    def ours():
        fit = glm.fit(glm.poisson(), X, y)
        return fit.params, fit.std_errors

    contenders = {OURS: ours}
    if installed("statsmodels"):
        import statsmodels.api as sm

        def theirs():
            fit = sm.GLM(y, full, sm.families.Poisson()).fit()
            return fit.params, fit.bse

        full, contenders["statsmodels"] = sm.add_constant(X), theirs
    workload = f"Poisson fit with standard errors, {rows} × {columns}"
    return race(workload, contenders, tolerance=1e-6, rounds=rounds)


def resamples() -> list[Timing]:
    """Fits back to back, as in cross-validation or a bootstrap, each with its own length."""
    X, y = correlated_data("Poisson", 200, 5)
    counts = np.random.default_rng(1).poisson(1, (100, len(y)))
    samples = [(X.repeat(count, axis=0), y.repeat(count)) for count in counts]
    contenders = {OURS: lambda: [glm.fit(glm.poisson(), *sample).std_errors for sample in samples]}
    if installed("statsmodels"):
        import statsmodels.api as sm

        full = [(y, sm.add_constant(X)) for X, y in samples]
        contenders["statsmodels"] = lambda: [
            sm.GLM(*sample, sm.families.Poisson()).fit().bse for sample in full
        ]
    return race("100 Poisson bootstrap fits of about 200 × 5", contenders, tolerance=1e-4, rounds=9)


def factors() -> list[Timing]:
    rng, levels = np.random.default_rng(0), (200, 100, 50, 20, 10, 10)
    X, codes = rng.standard_normal((10**6, 5)), [rng.integers(0, count, 10**6) for count in levels]
    z = X @ rng.normal(size=5) / 5 + sum(
        rng.normal(size=n)[c] / 5 for c, n in zip(codes, levels, strict=True)
    )
    y = rng.poisson(np.exp(z)).astype(float)

    def ours():
        design = glm.design(X, list(zip(codes, levels, strict=True)))
        return glm.fit(glm.poisson(), design, y, cov_type=None).params

    contenders = {OURS: ours}
    if installed("glum"):
        import pandas as pd

        frame = pd.DataFrame(X, columns=list("abcde")).assign(
            **{f"f{i}": pd.Categorical(c) for i, c in enumerate(codes)}
        )
        contenders["glum"] = glum_fit("Poisson", frame, y, drop_first=True)
    return race(
        "Poisson fit, 10⁶ rows, 5 columns and 6 factors", contenders, tolerance=1e-6, rounds=5
    )


def first_fit() -> list[Timing]:
    command = [sys.executable, "-c", FIRST_FIT]
    times = sorted(float(subprocess.check_output(command)) for _ in range(5))
    print(f"\nfirst 200 × 5 fit in a process: {times[2]:.2f} s ({times[0]:.2f} to {times[-1]:.2f})")
    return [Timing("first 200 × 5 fit in a new process", OURS, times[2], times[2], None)]


WORKLOADS = {
    "first": first_fit,
    "small": lambda: beside_statsmodels(200, 5, rounds=101),
    "resamples": resamples,
    "logistic": lambda: dense("logistic"),
    "poisson": lambda: dense("Poisson"),
    "factors": factors,
    "statsmodels": lambda: beside_statsmodels(10**6, 50, rounds=1),
}


def run(names=WORKLOADS) -> list[Timing]:
    jax.config.update("jax_enable_x64", True)
    return [timing for name in names for timing in WORKLOADS[name]()]


if __name__ == "__main__":
    run(sys.argv[1:] or WORKLOADS)
