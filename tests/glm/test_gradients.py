"""Derivatives through a fit, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jexpfam import glm

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
MEAN = np.exp(1 + X[:, 0] / 2)


def assert_matches_differences(function, inputs, forward=False):
    """One reverse pass gives the value and all gradients, so one compile serves the differences."""
    both = jax.jit(jax.value_and_grad(function))
    gradients = both(inputs)[1]
    for name, value in inputs.items():
        direction = RNG.normal(size=np.shape(value)) * (np.asarray(value) != 0)
        ahead, behind = (both(inputs | {name: value + h * direction})[0] for h in (1e-6, -1e-6))
        slope = np.sum(gradients[name] * direction)
        assert float(slope) == pytest.approx(float(ahead - behind) / 2e-6, rel=1e-5), name
    if forward:
        tangent = jax.jit(lambda x: jax.jvp(function, (x,), (gradients,))[1])(inputs)
        np.testing.assert_allclose(tangent, sum(np.sum(g**2) for g in gradients.values()))
    return gradients


@pytest.mark.slow
def test_every_input_with_a_link_that_is_not_canonical():
    def objective(inputs):
        fit = glm.fit(glm.gamma("log"), **inputs)
        return jnp.sum(jnp.sin(fit.params) + fit.std_errors) + fit.deviance + fit.null_deviance

    weights = np.r_[0.0, RNG.uniform(0.5, 2, 39)]
    inputs = {
        "X": X,
        "y": RNG.gamma(2, MEAN),
        "weights": weights,
        "offset": X[:, 1] ** 2 / 5,
        "l2": 0.1,
    }
    assert_matches_differences(objective, inputs, forward=True)


@pytest.mark.slow
def test_the_lasso_and_junk_in_a_row_of_weight_zero():
    y, design = np.r_[np.nan, RNG.poisson(MEAN[1:])], np.vstack([[np.nan] * 3, X[1:]])

    def objective(inputs):
        return jnp.sum(jnp.sin(glm.fit(glm.poisson(), design, y, cov_type=None, **inputs).params))

    gradients = assert_matches_differences(
        objective, {"l1": 0.3, "weights": np.r_[0.0, np.ones(39)]}
    )
    assert np.isfinite(gradients["weights"]).all()


@pytest.mark.slow
def test_an_estimated_theta_moves_with_the_data():
    y = RNG.negative_binomial(2, 2 / (2 + MEAN))

    def objective(inputs):
        fit = glm.fit(glm.negative_binomial(), y=y, cov_type=None, **inputs)
        return jnp.sum(fit.params) + fit.auxiliary

    assert_matches_differences(objective, {"X": X})
