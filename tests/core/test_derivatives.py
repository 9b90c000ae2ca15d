import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from plain_families import (
    BIVARIATE_NORMAL,
    CATEGORICAL,
    EXPONENTIAL,
    GAMMA,
    NORMAL,
    POISSON,
    gamma_eta,
)
from scipy import special

import jexpfam as jef


def test_mean_and_fisher_information_of_the_gamma():
    shape, scale, v = np.array([0.3, 5.0]), 2.0, np.array([1.0, -2.0])
    eta = gamma_eta(shape, scale)
    fisher = np.array([[[special.polygamma(1, a), scale], [scale, a * scale**2]] for a in shape])
    assert_allclose(jef.to_mean(GAMMA, eta), np.c_[special.psi(shape) + np.log(scale), shape * 2])
    assert_allclose(jef.fisher_information(GAMMA, eta), fisher)
    assert_allclose(jef.fisher_vector_product(GAMMA, eta, v), fisher @ v)


def test_higher_derivatives_are_cumulants_and_not_moments():
    assert_allclose(jef.cumulant(EXPONENTIAL, -0.5, 4), 6 * 2**4)
    third = jef.cumulant(NORMAL, [[0.0, -0.5]], 3)
    assert_allclose(third, [[[[0, 2], [2, 0]], [[2, 0], [0, 8]]]])


def test_the_score_has_mean_zero_and_covariance_fisher():
    x, eta = np.random.default_rng(0).gamma(3, 2, 200_000), gamma_eta(np.array([3.0, 3.0]), 2.0)
    scores, fisher = np.asarray(jef.score(GAMMA, eta[0], x)), jef.fisher_information(GAMMA, eta)[0]
    assert np.all(np.abs(scores.mean(axis=0)) < 4 * np.sqrt(np.diag(fisher) / len(x)))
    assert_allclose(np.cov(scores.T), fisher, rtol=0.02)


def test_pullback_to_location_and_scale():
    def natural_fn(theta):
        return jnp.stack([theta["loc"], -0.5]) / theta["scale"] ** 2

    pullback = jax.jit(lambda theta: jef.pullback_fisher(NORMAL, natural_fn, theta))
    assert_allclose(pullback({"loc": 1, "scale": 2.0}), np.diag([1 / 4, 2 / 4]), atol=1e-15)


def test_pullback_averages_over_a_batch():
    X, theta = np.random.default_rng(0).normal(size=(5, 2)), [[0.1], [-0.3]]
    got = jax.jit(lambda: jef.pullback_fisher(POISSON, lambda w: X @ w, theta))()
    assert got.shape == (2, 1, 2, 1)
    assert_allclose(got.reshape(2, 2), X.T @ (np.exp(X @ theta) * X) / 5)


def test_score_covariance_of_a_model_that_is_not_exponential():
    x = np.random.default_rng(0).standard_cauchy(100_000)

    def cauchy(theta, x):
        return jax.scipy.stats.cauchy.logpdf(x, theta[0], theta[1])

    got = jax.jit(lambda x: jef.score_covariance(cauchy, [0, 1], x))(x)
    assert_allclose(got, np.eye(2) / 2, atol=0.01)


def test_score_covariance_leaves_indices_as_integers():
    def log_prob(logits, x):
        return jax.nn.log_softmax(logits)[x]

    got = jax.jit(lambda logits: jef.score_covariance(log_prob, logits, [0, 1]))(np.zeros(2))
    assert_allclose(got, [[0.25, -0.25], [-0.25, 0.25]])
    with pytest.raises(ValueError, match=r"`samples` must hold .* rows, at least one"):
        jef.score_covariance(log_prob, np.zeros(2), [])


@pytest.mark.parametrize("row", [np.array, jnp.array, tuple, list])
def test_a_list_of_samples_holds_one_draw_in_each_entry(row):
    x = np.array([[1.0, 2.0], [3.0, 5.0]])
    got = jef.score_covariance(lambda theta, x: theta @ x, np.zeros(2), list(map(row, x.tolist())))
    assert_allclose(got, x.T @ x / 2)


def test_a_list_of_a_number_and_an_array_is_a_pytree():
    theta, scores = [0.5, np.ones(2)], np.array([1.0, 2.0, 3.0])
    got = jef.score_covariance(lambda theta, x: theta[0] + theta[1] @ x, theta, [[2.0, 3.0]])
    assert_allclose(got, np.outer(scores, scores))


def test_minimality():
    assert jef.is_minimal(NORMAL) is True
    assert jef.is_minimal(CATEGORICAL) is False
    assert not jax.jit(jef.is_minimal)(BIVARIATE_NORMAL)
