"""Broadcasting, precision, edges and errors, which all functions share with `log_prob`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plain_families import EXPONENTIAL, GAMMA, NORMAL, POISSON, gamma_eta, with_exposure
from scipy import stats

import jexpfam as jef
from jexpfam import families


def test_parameters_observations_and_args_broadcast():
    eta, x = np.log([[[0.5]], [[3.0]]]), np.arange(3)[:, None]
    exposure = np.array([1.0, 2.0, 3.0, 4.0])
    family, rate = with_exposure(exposure), exposure * np.exp(eta)
    assert_allclose(jef.log_prob(family, eta, x), stats.poisson.logpmf(x, rate), rtol=1e-13)
    assert_allclose(jef.score(family, eta, x), x - rate, atol=1e-14)
    assert_allclose(jef.to_mean(family, 0.0), exposure)


def test_vector_parameters_broadcast():
    shape, x = np.array([[0.5], [4.0]]), np.array([0.1, 1.0, 7.0])
    expected = stats.gamma.logpdf(x, shape, scale=2)
    assert_allclose(jef.log_prob(GAMMA, gamma_eta(shape, 2), x), expected, rtol=1e-13)
    assert_allclose(jef.sufficient_statistic(GAMMA, x), np.c_[np.log(x), x])
    assert jef.log_prob(GAMMA, np.zeros((0, 2)), 1.0).shape == (0,)


@pytest.mark.parametrize(
    "call",
    [
        lambda family, eta: jef.log_prob(family, eta, np.ones(3)),
        lambda family, eta: jef.log_prob_mean(family, eta, [1, 2, 3]),
        lambda family, eta: jef.log_loss(family, eta, np.ones(3), np.ones(3)),
        lambda family, eta: jef.score(family, eta, np.ones(3)),
        lambda family, eta: jef.cumulant(family, eta, 3),
        lambda family, eta: jef.fisher_information_mean(family, eta),
        lambda family, eta: jef.dual_divergence(family, eta, 1.0),
        lambda family, eta: jef.renyi_divergence(family, eta, 1.0, np.float64(2)),
        lambda family, eta: jef.chernoff_information(family, eta, 1.0),
        lambda family, eta: jax.grad(lambda v: jef.kl_divergence(family, v, v[0]).sum())(eta),
        lambda family, x: jef.fit(family, x, np.ones(3)).covariance,
    ],
    ids=range(11),
)
def test_float32_is_not_promoted_by_observations_or_args(call):
    family, single = with_exposure(np.ones(3)), np.ones(3, np.float32)
    assert jax.eval_shape(call, family, single).dtype == np.float32


def test_gradients_are_nan_outside_the_domain_and_only_there():
    def gradients(eta):
        calls = (
            lambda eta: jef.log_prob(EXPONENTIAL, eta, 1.0),
            lambda eta: jef.log_partition(EXPONENTIAL, eta),
            lambda eta: jef.to_mean(EXPONENTIAL, eta),
            lambda eta: jef.score(EXPONENTIAL, eta, 1.0),
            lambda eta: jef.fisher_vector_product(EXPONENTIAL, eta, 1.0),
        )
        return jnp.array([jax.value_and_grad(call)(eta) for call in calls])

    inside, outside = jax.jit(jax.vmap(gradients))(np.array([-2.0, 2.0]))
    assert_allclose(inside[:, 1], [0.5, 0.5, 0.25, -0.25, 0.25])
    assert np.isnan(outside).all()
    assert jef.in_domain(EXPONENTIAL, [-1, 0, 1, np.nan]).tolist() == [True, False, False, False]


def test_a_declared_domain_overrides_a_finite_partition():
    guarded = jef.Family(lambda x: x, lambda x: 0.0, jnp.exp, domain=lambda eta: eta < 1)
    assert_array_equal(jef.log_partition(guarded, [0.0, 2.0]), [1, np.nan])


def test_off_the_support_is_minus_infinity_with_a_clean_gradient():
    family, x = families.poisson(), np.array([2, -1, 0.5, np.inf, np.nan])
    assert_array_equal(jef.log_prob(family, 0.0, x)[1:], [-np.inf, -np.inf, -np.inf, np.nan])
    gradient = jax.jit(jax.jacfwd(jef.log_prob, 1))(family, 0.0, x)
    assert_allclose(gradient[:4], [1, 0, 0, 0])


def test_infinite_logits():
    eta = np.array([[-np.inf], [np.inf]])
    expected = [[0, -np.inf, -np.inf], [-np.inf, -np.inf, 0]]
    assert_allclose(jef.log_prob(families.binomial(3), eta, [0, 1, 3]), expected, atol=1e-14)


def test_log_loss_has_the_gradient_mean_minus_statistic():
    x, weights, eta = np.array([0.5, 1.0, 4.0]), np.array([1.0, 0.0, 3.0]), np.array([1.0, -0.5])
    loss = jax.jit(jax.value_and_grad(jef.log_loss, (1, 3)))
    value, (gradient, weight_gradient) = loss(NORMAL, eta, x, weights)
    losses = -stats.norm.logpdf(x, 1)
    assert_allclose(value, np.average(losses, weights=weights))
    assert_allclose(gradient, [1, 2] - np.average([x, x**2], axis=1, weights=weights))
    assert_allclose(weight_gradient, (losses - value) / 4)
    assert_allclose(jef.log_loss(NORMAL, eta, x), losses.mean())


def test_log_loss_ignores_whatever_a_row_of_weight_zero_holds():
    family = with_exposure(np.array([2, np.nan, 1, 1]))
    eta, x = np.array([0, 0, np.nan, 0]), np.array([1, 1, 1, np.inf])
    loss = jax.jit(jax.value_and_grad(jef.log_loss, 1))
    value, gradient = loss(family, eta, x, np.array([3, 0, 0, 0]))
    assert_allclose(value, -stats.poisson.logpmf(1, 2))
    assert_array_equal(gradient, [1, 0, 0, 0])
    assert np.isnan(loss(family, eta, x, np.array([-3, 0, 0, 0]))[0])


@pytest.mark.parametrize("x", [[1, 0], np.array([True, False]), pd.Series([1, 0], index=[5, 2])])
def test_observations_as_users_hold_them(x):
    assert_allclose(jef.log_prob(POISSON, 0, x), [-1, -1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jef.log_prob(GAMMA, np.ones(3), 1.0), r"`eta` has shape \(3,\).*must be \(2,\)"),
        (lambda: jef.log_prob(POISSON, np.ones(3), np.ones(2)), r"`eta` \(3,\), `x` \(2,\)"),
        (lambda: jef.to_mean(with_exposure([1, 2]), np.ones(3)), r"family.args\[0\]"),
        (lambda: jef.log_prob(POISSON, 0.0, ["one"]), "`x` must hold numbers"),
        (lambda: jef.log_prob(POISSON, None, 1), "`eta` must hold numbers"),
        (lambda: jef.log_prob(families.poisson, 0.0, 1), "Did you mean to call it"),
        (lambda: jef.log_loss(POISSON, 0.0, []), "`x` has no rows"),
        (lambda: jef.log_loss(POISSON, np.ones((3, 1)), [1, 2]), "`eta` has batch axes"),
        (lambda: jef.log_loss(with_exposure(np.ones((3, 1))), 0.0, [1, 2]), "`args` has batch"),
        (lambda: jef.log_loss(POISSON, 0.0, [1, 2], [1, -1]), "`weights` holds -1. in row 1"),
        (lambda: jef.cumulant(POISSON, 0.0, 0), "`order` must be at least 1"),
        (
            lambda: jef.to_mean(jef.Family(lambda x: [x, x], lambda x: 0.0, jnp.exp), [0, 0]),
            "`log_partition` must return a scalar",
        ),
    ],
    ids=range(12),
)
def test_errors_name_the_argument(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda family, eta: jef.log_prob(family, eta, 0.5),
        lambda family, eta: jef.kl_divergence(family, [0, -1], eta),
        lambda family, eta: jef.log_loss(family, eta, [0.5]),
        lambda family, eta: jef.sample(jax.random.key(0), family, eta),
        lambda family, eta: jef.mixture.log_prob(jef.mixture.Mixture(family, [1], [eta]), 0.5),
    ],
    ids=range(5),
)
def test_standard_parameters_in_place_of_natural_ones_get_a_word(call, recwarn):
    loc_and_scale = np.array([0.0, 1.0])
    assert np.isnan(jax.jit(call)(families.normal(), loc_and_scale))
    assert np.isfinite(call(families.normal(), -loc_and_scale)) and not recwarn
    with pytest.warns(
        UserWarning, match="outside the domain of the normal.*`from_standard`"
    ) as caught:
        assert np.isnan(call(families.normal(), loc_and_scale))
    assert [warning.filename for warning in caught] == [__file__]
