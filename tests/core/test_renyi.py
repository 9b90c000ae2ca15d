import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from plain_families import CHI_SQUARED, POISSON, normal_eta
from scipy import integrate, optimize, special, stats

import jexpfam as jef
from jexpfam import families

INF = np.inf


def log_overlap(p, q, alpha, low=-INF):
    def integrand(x):
        return np.exp(alpha * p.logpdf(x) + (1 - alpha) * q.logpdf(x))

    return np.log(integrate.quad(integrand, low, INF, epsabs=0, epsrel=1e-11)[0])


@pytest.mark.slow
def test_all_three_match_numerical_integration():
    family, p, q = families.normal(), stats.norm(0.5, 1.5), stats.norm(-1, 1)
    eta_p, eta_q = normal_eta(0.5, 1.5), normal_eta(-1.0, 1.0)
    orders = [0.1, 0.5, 0.99, 1.4]
    expected = [log_overlap(p, q, alpha) / (alpha - 1) for alpha in orders]
    got = jef.renyi_divergence(family, eta_p, eta_q, [*orders, 0, 1.81, 5])
    assert_allclose(got, [*expected, 0, INF, INF], rtol=1e-8)
    expected = np.sqrt(-np.expm1(log_overlap(p, q, 0.5)))
    assert_allclose(jef.hellinger_distance(family, eta_p, eta_q), expected, rtol=1e-9)
    best = optimize.minimize_scalar(lambda alpha: log_overlap(p, q, alpha), bounds=(0, 1))
    assert_allclose(jef.chernoff_information(family, eta_p, eta_q), -best.fun, rtol=1e-8)


@pytest.mark.slow
def test_divergence_is_found_where_the_partition_stays_finite():
    """For α > 1.25 the mixed parameter lies beyond a pole of `gammaln`."""
    got = jef.renyi_divergence(CHI_SQUARED, 0.0, 4.0, [1.125, 1.2499, 1.3, 1.375, 2.1])
    assert_allclose(got[0], log_overlap(stats.chi2(2), stats.chi2(10), 1.125, 0) / 0.125)
    assert np.isfinite(got[1]) and np.all(got[2:] == INF)


def test_renyi_is_smooth_through_one_and_accurate_for_close_pairs():
    alpha = 1 + np.array([[0], [1e-15], [-1e-12], [1e-9], [-2e-8], [1e-6], [-0.5], [2]])
    gap = np.array([1e-9, 1e-4, 1.0])
    alpha, gap = (v.ravel() for v in np.broadcast_arrays(alpha, gap))
    both = jax.value_and_grad(lambda alpha, gap: jef.renyi_divergence(POISSON, gap, 0.0, alpha))
    value, slope = jax.jit(jax.vmap(both))(alpha, gap)
    # The Poisson's series is Σ_k (α + … + α^(k−1)) gap^k / k!.
    powers = np.arange(1, 50)[:, None]
    terms = gap ** (powers + 1) / special.factorial(powers + 1)
    assert_allclose(value, np.sum(np.cumsum(alpha**powers, axis=0) * terms, axis=0), rtol=1e-10)
    expected = np.sum(np.cumsum(powers * alpha ** (powers - 1), axis=0) * terms, axis=0)
    assert_allclose(slope, expected, rtol=1e-6)


def test_infinite_logits():
    p = np.array([[0.25, 0.75, 0], [0.2, 0.3, 0.5], [0.5, 0.5, 0], [1, 0, 0]])
    q = np.array([[0.2, 0.3, 0.5], [0.25, 0.75, 0], [0, 0.25, 0.75], [0, 0.5, 0.5]])
    with np.errstate(all="ignore"):
        family, eta_p, eta_q = families.categorical(3), np.log(p), np.log(q)
        expected = [
            -np.log(np.sum(q * (p > 0), axis=1)),
            -2 * np.log(np.sum(np.sqrt(p * q), axis=1)),
            special.rel_entr(p, q).sum(axis=1),
            np.log(np.sum(np.where(p > 0, p**2 / q, 0), axis=1)),
        ]
    got = jef.renyi_divergence(family, eta_p, eta_q, [[0], [0.5], [1], [2]])
    assert_allclose(got, expected)


def test_chernoff_information_at_the_extremes():
    p, q = [0, 1, 800, INF, -2, INF, np.nan], [1e-9, 1, -800, 0, -INF, -INF, 0]
    expected = [1e-18 / 32, 0, 400 - np.log(2), np.log(2), np.log1p(np.exp(-2)), INF, np.nan]
    assert_allclose(jef.chernoff_information(families.bernoulli(), p, q), expected, rtol=1e-10)


@pytest.mark.slow
def test_chernoff_derivatives_follow_the_best_order():
    def closed_form(eta):
        mean = jnp.expm1(eta) / eta
        return mean * (jnp.log(mean) - 1) + 1

    def two_derivatives(function):
        return jax.jit(jax.value_and_grad(jax.grad(function)))(1.5)

    got = two_derivatives(lambda eta: jef.chernoff_information(POISSON, eta, 0.0))
    assert_allclose(got, two_derivatives(closed_form), rtol=1e-7)


def test_hellinger_distance_at_the_extremes():
    both = jax.value_and_grad(lambda p, q: jef.hellinger_distance(families.bernoulli(), p, q))
    value, slope = jax.jit(jax.vmap(both))(np.array([1e-9, 1, INF]), np.array([0, 1, -INF]))
    assert_allclose(value, [1e-9 / 32**0.5, 0, 1], rtol=1e-10)
    assert_allclose(slope, [32**-0.5, 0, 0], rtol=1e-6)


@pytest.mark.parametrize("alpha", [-1.0, INF, np.nan])
def test_bad_orders_are_refused(alpha):
    with pytest.raises(ValueError, match="`alpha` must be finite and at least 0"):
        jef.renyi_divergence(POISSON, 0.0, 1.0, alpha)
