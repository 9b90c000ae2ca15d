"""10,000 Poisson fits that share a design, and 1,000 that do not."""

import sys

import jax
import numpy as np
from glm_problems import many_counts, with_ones
from harness import OURS, Timing, Workload, installed, race_from_new_processes

from jexpfam import glm

jax.config.update("jax_enable_x64", True)


def glmax_under_vmap(X, Y, design_axis):
    import glmax

    full = with_ones(X)
    fit = jax.jit(
        jax.vmap(lambda X, y: glmax.fit(glmax.Poisson(), X, y).params.beta, (design_axis, 0))
    )
    return lambda: fit(full, Y)


def shared_design() -> Workload:
    X, Y = many_counts(10_000)
    jitted = jax.jit(lambda X, Y: glm.fit_many(glm.poisson(), X, Y, cov_type=None).params)
    contenders = {
        OURS: lambda: glm.fit_many(glm.poisson(), X, Y, cov_type=None).params,
        "jexpfam with standard errors": lambda: glm.fit_many(glm.poisson(), X, Y).params,
        "jexpfam under jit": lambda: jitted(X, Y),
    }
    if installed("glmax"):
        contenders["glmax under vmap"] = glmax_under_vmap(X, Y, None)
    return Workload("10,000 Poisson fits of 500 × 10, one design", contenders, tolerance=1e-6)


def separate_designs() -> Workload:
    rng = np.random.default_rng(1)
    X = rng.standard_normal((1000, 500, 10))
    Y = rng.poisson(np.exp(0.5 + X @ rng.normal(size=10) / 6)).astype(float)
    fit = jax.jit(jax.vmap(lambda X, y: glm.fit(glm.poisson(), X, y, cov_type=None).params))
    contenders = {OURS: lambda: fit(X, Y)}
    if installed("glmax"):
        contenders["glmax under vmap"] = glmax_under_vmap(X, Y, 0)
    return Workload("1,000 Poisson fits of 500 × 10, vmap over designs", contenders, tolerance=1e-6)


WORKLOADS = {"shared": shared_design, "separate": separate_designs}


def run(names=None) -> list[Timing]:
    return race_from_new_processes("glm_many", names)


if __name__ == "__main__":
    run(sys.argv[1:])
