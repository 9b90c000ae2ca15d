"""Whole fits in float64: edits of a formula, a million rows, factors as codes, and small data.

Name workloads on the command line to run only those.
"""

import sys

import jax
import numpy as np
from glm_problems import correlated_data, optimum, scikit_learn_fit, with_intercept, with_ones
from harness import OURS, Timing, Workload, installed, race_from_new_processes

from jexpfam import glm

jax.config.update("jax_enable_x64", True)

EDITS = (
    "age", "age + sex", "age + sex + region", "age + sex + region + income",
    "age * sex + region + income", "age + I(age**2) + sex + region + income",
    "age + sex + region + np.log(income)", "age + sex * region + np.log(income)",
    "age + sex + region + np.log(income) + C(chronic)", "sex + region + C(chronic)",
)  # fmt: skip


def glum_fit(kind: str, X, y, **options):
    from glum import GeneralizedLinearRegressor

    family = "binomial" if kind == "logistic" else "poisson"
    return lambda: with_intercept(
        GeneralizedLinearRegressor(family=family, alpha=0, gradient_tol=1e-8, **options).fit(X, y)
    )


def dense(kind: str) -> Workload:
    X, y = correlated_data(kind, 10**6)
    response = glm.binomial() if kind == "logistic" else glm.poisson()
    contenders = {
        OURS: lambda: glm.fit(response, X, y, cov_type=None).params,
        "jexpfam with standard errors": lambda: glm.fit(response, X, y).params,
    }
    if installed("sklearn"):
        contenders["scikit-learn"] = scikit_learn_fit(kind, X, y, 1e-8)
    if installed("glum"):
        contenders["glum"] = glum_fit(kind, X, y)
    if installed("glmax"):
        import glmax

        family = glmax.Binomial() if kind == "logistic" else glmax.Poisson()
        full = with_ones(X)
        contenders["glmax"] = lambda: glmax.fit(family, full, y).params.beta
    return Workload(f"{kind} fit, 10⁶ × 50", contenders, 1e-7, 5, lambda: optimum(kind, X, y))


def beside_statsmodels(rows: int, columns: int, rounds: int) -> Workload:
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
    return Workload(workload, contenders, tolerance=1e-6, rounds=rounds)


def resamples() -> Workload:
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
    return Workload(
        "100 Poisson bootstrap fits of about 200 × 5", contenders, tolerance=1e-4, rounds=9
    )


def factors() -> Workload:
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
    return Workload(
        "Poisson fit, 10⁶ rows, 5 columns and 6 factors", contenders, tolerance=1e-6, rounds=5
    )


def formula_edits() -> Workload:
    """A statistician's first minute: each formula has other columns, and each gets a summary."""
    import formulaic  # noqa: F401, so that neither side is timed importing it
    import narwhals  # noqa: F401
    import pandas as pd

    rng, rows = np.random.default_rng(0), 4400
    frame = pd.DataFrame({"age": rng.uniform(6, 11, rows), "income": rng.lognormal(size=rows)})
    frame["sex"], frame["chronic"] = rng.choice(["f", "m"], rows), rng.binomial(6, 0.3, rows)
    frame["region"] = rng.choice(["east", "north", "south", "west"], rows)
    frame["visits"] = rng.poisson(np.exp(0.1 * frame.age + 0.2 * frame.chronic))

    def edits(fit):
        fits = [fit(f"visits ~ {terms}") for terms in EDITS]
        return [(str(fit.summary()), np.sort(fit.params))[1] for fit in fits]

    contenders = {OURS: lambda: edits(lambda f: glm.fit_formula(glm.poisson(), f, frame))}
    if installed("statsmodels"):
        import statsmodels.api as sm
        import statsmodels.formula.api as smf

        family = sm.families.Poisson()
        contenders["statsmodels"] = lambda: edits(lambda f: smf.glm(f, frame, family=family).fit())
    return Workload("ten formulas with summaries, 4,400 rows", contenders, 1e-6)


WORKLOADS = {
    "formulas": formula_edits,
    "small": lambda: beside_statsmodels(200, 5, rounds=101),
    "resamples": resamples,
    "logistic": lambda: dense("logistic"),
    "poisson": lambda: dense("Poisson"),
    "factors": factors,
    "statsmodels": lambda: beside_statsmodels(10**6, 50, rounds=1),
}


def run(names=None) -> list[Timing]:
    return race_from_new_processes("glm_fit", names)


if __name__ == "__main__":
    run(sys.argv[1:])
