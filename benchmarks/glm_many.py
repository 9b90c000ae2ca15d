"""10,000 Poisson fits that share a design, and 1,000 that do not."""

import jax
import numpy as np
from harness import OURS, Timing, installed, race

from jexpfam import glm

LOOPED = 200


def glmax_under_vmap(X, Y, design_axis):
    import glmax

    full = np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)
    fit = jax.jit(
        jax.vmap(lambda X, y: glmax.fit(glmax.Poisson(), X, y).params.beta, (design_axis, 0))
    )
    return lambda: fit(full, Y)


def shared_design() -> list[Timing]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, 10))
    Y = rng.poisson(np.exp(0.5 + rng.normal(size=(10_000, 10)) @ X.T / 6)).astype(float)
    contenders = {
        OURS: lambda: glm.fit_many(glm.poisson(), X, Y, cov_type=None).params,
        "jexpfam with standard errors": lambda: glm.fit_many(glm.poisson(), X, Y).params,
    }
    if installed("glmax"):
        contenders["glmax under vmap"] = glmax_under_vmap(X, Y, None)
    loop = f"statsmodels, {LOOPED} of the fits"
    if installed("statsmodels"):
        import statsmodels.api as sm

        def looped():
            found.clear()
            found.extend(sm.GLM(y, full, sm.families.Poisson()).fit().params for y in Y[:LOOPED])

        full, found, contenders[loop] = sm.add_constant(X), [], looped
    timings = race("10,000 Poisson fits of 500 × 10, one design", contenders, tolerance=1e-6)
    if loop in contenders:
        np.testing.assert_allclose(contenders[OURS]()[:LOOPED], found, atol=1e-6)
        ratio = timings[-1].seconds * len(Y) / LOOPED / timings[0].seconds
        print(f"  statsmodels, scaled to all fits: {ratio:.0f} times ours")
    return timings


def separate_designs() -> list[Timing]:
    rng = np.random.default_rng(1)
    X = rng.standard_normal((1000, 500, 10))
    Y = rng.poisson(np.exp(0.5 + X @ rng.normal(size=10) / 6)).astype(float)
    fit = jax.jit(jax.vmap(lambda X, y: glm.fit(glm.poisson(), X, y, cov_type=None).params))
    contenders = {OURS: lambda: fit(X, Y)}
    if installed("glmax"):
        contenders["glmax under vmap"] = glmax_under_vmap(X, Y, 0)
    return race("1,000 Poisson fits of 500 × 10, vmap over designs", contenders, tolerance=1e-6)


def run() -> list[Timing]:
    jax.config.update("jax_enable_x64", True)
    return shared_design() + separate_designs()


if __name__ == "__main__":
    run()
