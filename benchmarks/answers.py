"""A short test of right answers on the device that JAX finds, in float32 with x64 off.

A check yields `(name, found, expected, tolerance)`. What is expected comes from NumPy and scipy in
float64, on the same rounded inputs. The tolerances are tight enough to show a product in TF32.
"""

import dataclasses
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from glm_problems import correlated_data, many_counts, optimum, with_ones
from harness import relative_error
from jax.scipy.special import gammaln
from scipy import special, stats

import jexpfam as jef
from jexpfam import families, glm, optim

Comparisons = Iterator[tuple[str, Any, Any, float]]


@dataclasses.dataclass
class Verdict:
    """One comparison. `fault` says what is wrong, and is empty for a right answer."""

    name: str
    error: float | None
    fault: str


def placed(values: Any) -> tuple[jax.Array, np.ndarray]:
    """The values in float32 on the device, and those same numbers in float64 for the oracle."""
    rounded = np.asarray(values, np.float32)
    return jax.device_put(rounded), rounded.astype(float)


def gamma_kl(a, b, c, d):
    """From the gamma of shape `a` and rate `b` to that of `c` and `d`."""
    normalisers = special.gammaln(c) - special.gammaln(a) + c * np.log(b / d)
    return (a - c) * special.digamma(a) + normalisers + a * (d - b) / b


def three_bare_functions() -> Comparisons:
    family = jef.Family(
        lambda x: jnp.stack([jnp.log(x), x]),
        lambda x: -jnp.log(x),
        lambda eta: gammaln(eta[0]) - eta[0] * jnp.log(-eta[1]),
    )
    eta, other = jnp.array([3.0, -2.0]), jnp.array([5.0, -1.5])
    on_x, x = placed(np.random.default_rng(0).gamma(3, 0.5, 2000))
    yield "log_prob", jef.log_prob(family, eta, on_x), stats.gamma.logpdf(x, 3, scale=0.5), 1e-5
    yield "to_mean", jef.to_mean(family, eta), [special.digamma(3) - np.log(2), 1.5], 1e-5
    yield "kl_divergence", jef.kl_divergence(family, eta, other), gamma_kl(3, 2, 5, 1.5), 2e-5
    shape, _, scale = stats.gamma.fit(x, floc=0)
    yield "fit", jnp.asarray(jef.fit(family, on_x).natural_params), [shape, -1 / scale], 1e-4


def catalogue() -> Comparisons:
    rng, gamma, classes = np.random.default_rng(1), families.gamma(), families.categorical(1000)
    (on_p, p), (on_q, q) = (placed(rng.uniform(0.5, 50, (500, 2)) * [1, -1]) for _ in range(2))
    on_x, x = placed(rng.gamma(p[:, 0], -1 / p[:, 1]))
    expected = stats.gamma.logpdf(x, p[:, 0], scale=-1 / p[:, 1])
    yield "gamma log_prob", jef.log_prob(gamma, on_p, on_x), expected, 1e-5
    expected = gamma_kl(*np.abs(p).T, *np.abs(q).T)
    yield "gamma kl_divergence", jef.kl_divergence(gamma, on_p, on_q), expected, 1e-5

    on_p, p = placed(rng.normal(size=(64, 1000)))
    on_q, q = placed(p + 0.01 * rng.normal(size=p.shape))
    labels, (log_p, log_q) = rng.integers(1000, size=64), special.log_softmax([p, q], axis=-1)
    expected = log_p[np.arange(64), labels]
    yield "categorical log_prob", jef.log_prob(classes, on_p, labels), expected, 1e-5
    expected = np.sum(np.exp(log_p) * (log_p - log_q), axis=1)
    yield "categorical kl_divergence, close", jef.kl_divergence(classes, on_p, on_q), expected, 2e-5

    normal, root = families.multivariate_normal(16), rng.normal(size=(16, 64)) / 8
    (on_cov, cov), (on_x, x) = placed(root @ root.T), placed(rng.normal(size=(512, 16)))
    eta = jef.from_standard(normal, loc=jnp.ones(16), covariance=on_cov)
    expected = stats.multivariate_normal.logpdf(x, np.ones(16), cov)
    yield "multivariate_normal log_prob", jef.log_prob(normal, eta, on_x), expected, 1e-5


def sampling() -> Comparisons:
    """The draws' distribution function, which for a right sampler is off by about 0.003."""
    laws = {
        "normal": ([0.25, -0.125], stats.norm(1, 2)),
        "gamma": ([0.5, -2.0], stats.gamma(0.5, scale=0.5)),
        "poisson": (np.log(40), stats.poisson(40)),
    }
    for name, (eta, law) in laws.items():
        draws = jef.sample(jax.random.key(0), getattr(families, name)(), placed(eta)[0], 100_000)
        points = law.ppf(np.linspace(0.01, 0.99, 50))
        found = jnp.mean(draws[:, None] <= placed(points)[0], axis=0)
        yield name, found, law.cdf(points), 0.008


def glm_loss_and_gradient() -> Comparisons:
    rng = np.random.default_rng(2)
    on_X, X = placed(rng.normal(size=(100_003, 64)))
    full = with_ones(X)

    (on_y, y), (on_params, params) = placed(X[:, 0] > 0), placed(rng.normal(size=65) / 8)
    z = full @ params
    value, gradient = glm.log_loss_and_grad(glm.binomial(), on_params, glm.design(on_X), on_y)
    yield "logistic loss", value, np.mean(np.logaddexp(0, z) - y * z), 1e-5
    yield "logistic gradient", gradient, (special.expit(z) - y) @ full / len(y), 2e-5

    labels, (on_params, params) = rng.integers(17, size=len(X)), placed(rng.normal(size=(65, 16)))
    logs = special.log_softmax(np.pad(full @ params, ((0, 0), (1, 0))), axis=1)
    errors = (np.exp(logs) - np.eye(17)[labels])[:, 1:]
    value, gradient = glm.log_loss_and_grad(glm.softmax(17), on_params, on_X, jnp.asarray(labels))
    yield "softmax loss", value, -np.mean(logs[np.arange(len(X)), labels]), 1e-5
    yield "softmax gradient", gradient, full.T @ errors / len(X), 2e-5


def poisson_std_errors(X: np.ndarray, params: np.ndarray) -> np.ndarray:
    full = with_ones(X)
    return np.sqrt(np.diag(np.linalg.inv((full.T * np.exp(full @ params)) @ full)))


def glm_fit(transform: Callable[[Any], Any] = lambda fit: fit) -> Comparisons:
    (on_X, X), (on_y, y) = map(placed, correlated_data("Poisson", 5000, 15))
    fit, params = transform(glm.fit)(glm.poisson(), on_X, on_y), optimum("Poisson", X, y)
    yield "converged", fit.converged, True, 0
    yield "params", fit.params, params, 5e-5
    yield "std_errors", fit.std_errors, poisson_std_errors(X, params), 5e-5


def glm_fit_under_jit() -> Comparisons:
    return glm_fit(jax.jit)


def glm_fit_many() -> Comparisons:
    (on_X, X), (on_Y, Y) = map(placed, many_counts(64))
    fits, params = glm.fit_many(glm.poisson(), on_X, on_Y), [optimum("Poisson", X, y) for y in Y]
    yield "converged", fits.converged, np.ones(64), 0
    yield "params", fits.params, params, 5e-5
    yield "std_errors", fits.std_errors, [poisson_std_errors(X, row) for row in params], 5e-5


def natural_gradient() -> Comparisons:
    rng = np.random.default_rng(3)
    on_eta, eta = placed(rng.uniform(1, 5, 100))
    on_gradient, gradient = placed(rng.normal(size=100) / 1000)
    optimizer = optim.natural_gradient(families.dirichlet(100), 1.0)
    step, _ = jax.jit(optimizer.update)(on_gradient, optimizer.init(on_eta), on_eta)
    fisher = np.diag(special.polygamma(1, eta)) - special.polygamma(1, eta.sum())
    yield "of a Dirichlet", step, -np.linalg.solve(fisher, gradient), 2e-5

    (on_X, X), (on_w, w) = placed(rng.normal(size=(2000, 100))), placed(rng.normal(size=100) / 20)
    optimizer = optim.model_natural_gradient(families.poisson(), lambda w, X: X @ w, 1.0, 0.0)
    step, _ = jax.jit(optimizer.update)(on_gradient, optimizer.init(on_w), on_w, batch=on_X)
    fisher = (X.T * np.exp(X @ w)) @ X / len(X)
    yield "of a Poisson model", step, -np.linalg.solve(fisher, gradient), 2e-5


CHECKS = (
    three_bare_functions,
    catalogue,
    sampling,
    glm_loss_and_gradient,
    glm_fit,
    glm_fit_under_jit,
    glm_fit_many,
    natural_gradient,
)


def judge(name: str, found: Any, expected: Any, tolerance: float) -> Verdict:
    if np.shape(found) != np.shape(expected):
        return Verdict(name, None, f"shape {np.shape(found)}, not {np.shape(expected)}")
    error = relative_error(found, np.asarray(expected))
    if not error <= tolerance:
        return Verdict(name, error, f"over the tolerance of {tolerance:.0e}")
    if found.dtype not in (np.float32, bool):
        return Verdict(name, error, f"{found.dtype}, not float32")
    if not isinstance(found, jax.Array) or found.devices() != {jax.devices()[0]}:
        return Verdict(name, error, "not on the device")
    return Verdict(name, error, "")


def run(checks: Sequence[Callable[[], Comparisons]] = CHECKS) -> list[Verdict]:
    """Print each verdict as it comes. A check that raises counts as wrong, and the rest go on."""
    verdicts = []

    def record(verdict: Verdict) -> None:
        verdicts.append(verdict)
        error = "" if verdict.error is None else f"{verdict.error:.0e}"
        words = f"WRONG: {verdict.fault}" if verdict.fault else "right"
        print(f"  {verdict.name:48}{time.perf_counter() - start:5.0f}{error:>8}  {words}")

    start = time.perf_counter()
    print(f"\n{'right answers in float32':50}{'at s':>5}{'error':>8}")
    for check in checks:
        try:
            with jax.enable_x64(False):
                for name, *comparison in check():
                    record(judge(f"{check.__name__}: {name}", *comparison))
        except Exception as error:
            traceback.print_exc(limit=-4)
            record(Verdict(check.__name__, None, f"raised {type(error).__name__}"))
    return verdicts


if __name__ == "__main__":
    sys.exit(any(verdict.fault for verdict in run()))
