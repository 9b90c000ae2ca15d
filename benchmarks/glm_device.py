"""The large fit and the many fits in float32, with the data already on the device that JAX finds.

Given NumPy arrays, as in `glm_fit` and `glm_many`, an eager fit runs on the host even beside a GPU.
First calls are timed in this process, in the order of the table.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from glm_problems import (
    correlated_data,
    many_counts,
    newton_step,
    optimum,
    scikit_learn_fit,
    with_ones,
)
from harness import OURS, Timing, in_full_precision, installed, on_accelerator, race

from jexpfam import glm

NEWTON = "plain Newton steps under jit"


@in_full_precision
def plain_newton(kind: str, full: jax.Array, y: jax.Array) -> jax.Array:
    """The peer that runs on any device. It has no line search, and checks nothing."""

    def step(state):
        count, params, _ = state
        change = newton_step(kind, full, y, params, jnp)
        return count + 1, params - change, jnp.max(jnp.abs(change))

    start = 0, jnp.zeros(full.shape[1], full.dtype), jnp.float32(1)
    return jax.lax.while_loop(lambda state: (state[0] < 50) & (state[2] > 1e-4), step, start)[1]


def contenders_for(fit, peer, X: np.ndarray, y: np.ndarray) -> dict:
    on_X, on_y, on_full = jax.block_until_ready(jax.device_put((X, y, np.float32(with_ones(X)))))
    contenders = {
        OURS: functools.partial(fit, on_X, on_y),
        "jexpfam under jit": functools.partial(jax.jit(fit), on_X, on_y),
        NEWTON: functools.partial(jax.jit(peer), on_full, on_y),
    }
    if on_accelerator():
        contenders["jexpfam from NumPy, on the host"] = functools.partial(fit, X, y)
    return contenders


def large() -> list[Timing]:
    jax.config.update("jax_enable_x64", False)
    rows = 10**6 * (2 if on_accelerator() else 1)
    X, y = map(np.float32, correlated_data("logistic", rows))

    def fit(X, y):
        return glm.fit(glm.binomial(), X, y, cov_type=None).params

    contenders = contenders_for(fit, functools.partial(plain_newton, "logistic"), X, y)
    if installed("sklearn"):
        contenders["scikit-learn, on the host"] = scikit_learn_fit("logistic", X, y, 1e-6)
    workload = f"logistic fit, {rows:,} × 50, float32"
    return race(workload, contenders, tolerance=1e-4, rounds=3, reference=optimum("logistic", X, y))


def many() -> list[Timing]:
    jax.config.update("jax_enable_x64", False)
    X, Y = map(np.float32, many_counts(10_000))

    def fit(X, Y):
        return glm.fit_many(glm.poisson(), X, Y, cov_type=None).params

    peer = jax.vmap(functools.partial(plain_newton, "Poisson"), (None, 0))
    reference = np.array([optimum("Poisson", X, y) for y in Y])
    workload = "10,000 Poisson fits of 500 × 10, one design, float32"
    contenders = contenders_for(fit, peer, X, Y)
    return race(workload, contenders, tolerance=1e-4, rounds=3, reference=reference)


if __name__ == "__main__":
    large()
    many()
