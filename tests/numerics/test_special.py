"""Special functions against mpmath, and single draws against scipy."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jexpfam.numerics import _count_variates as counts
from jexpfam.numerics import _variates as variates
from jexpfam.numerics.special._bessel import log_sphere_mean, log_sphere_mean_scaled
from jexpfam.numerics.special._gamma import gamma_excess, log_beta, log_gamma
from jexpfam.numerics.special._integrals import mills_ratio, scaled_exp1

POINTS = np.float32([1e-8, 1e-3, 0.3, 1.5, 3.9, 4.1, 7.9, 8.1, 9.9, 10.1, 50, 1e3, 1e6])
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def assert_matches(found, exact, ulps):
    with mpmath.workdps(50):
        expected = [float(exact(mpmath.mpf(float(x)))) for x in POINTS]
    assert_allclose(found, expected, rtol=ulps * np.finfo(found.dtype).eps)


@each_dtype
def test_the_gamma_function_and_its_derivatives(dtype):
    slope = jax.grad(gamma_excess)
    functions = gamma_excess, slope, jax.grad(slope), jax.grad(jax.grad(slope)), log_gamma
    found = jax.jit(lambda x: [jax.vmap(f)(x) for f in functions])(POINTS.astype(dtype))
    assert_matches(found[0], lambda x: mpmath.loggamma(x) - x * mpmath.log(x) + x, 200)
    assert_matches(found[1], lambda x: mpmath.psi(0, x) - mpmath.log(x), 50)
    assert_matches(found[2], lambda x: mpmath.psi(1, x) - 1 / x, 50)
    assert_matches(found[3], lambda x: mpmath.psi(2, x) + 1 / x**2, 50)
    assert_matches(found[4], mpmath.loggamma, 200)


@pytest.mark.parametrize("size", [2, 20])
def test_log_beta_keeps_the_gradient_of_a_dominant_entry(size):
    x = np.float32([1e6] + [2] * (size - 1))
    value, slope = jax.jit(jax.value_and_grad(log_beta))(x)
    x = x.astype(float)
    assert_allclose(value, special.gammaln(x).sum() - special.gammaln(x.sum()), 1e-6)
    assert_allclose(slope, special.digamma(x) - special.digamma(x.sum()), 1e-6)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("dim", [2, 101])
def test_the_mean_over_a_sphere(dim, dtype):
    def exact(kappa):
        return mpmath.log(mpmath.hyp0f1(mpmath.mpf(dim) / 2, kappa**2 / 4))

    def values(kappa):
        return log_sphere_mean(kappa**2, dim), jax.value_and_grad(log_sphere_mean_scaled)(
            kappa, dim
        )

    def ratio(kappa):
        return mpmath.besseli(dim / 2, kappa) / mpmath.besseli(dim / 2 - 1, kappa)

    value, (scaled, slope) = jax.jit(jax.vmap(values))(POINTS.astype(dtype))
    assert_matches(value, exact, 50)
    assert_matches(slope, lambda kappa: ratio(kappa) - 1, 500)
    assert_matches(scaled, lambda kappa: exact(kappa) - kappa, 500)


@each_dtype
def test_integrals_over_the_half_line(dtype):
    found = jax.jit(jax.vmap(lambda z: (scaled_exp1(z), mills_ratio(z))))(POINTS.astype(dtype))
    assert_matches(found[0], lambda z: mpmath.exp(z) * mpmath.e1(z), 100)
    assert_matches(found[1], lambda z: mpmath.ncdf(-z) / mpmath.npdf(z), 100)


def draws(function, values):
    keys = jax.random.split(jax.random.key(0), 10_000)
    mapped = jax.vmap(jax.vmap(function, (0, None)), (None, 0))
    return jax.tree.map(np.asarray, jax.jit(mapped)(keys, jnp.asarray(values)))


def test_poisson_draws_at_any_rate():
    rates, rng = [0.0, 0.3, 9.9, 10.1, 300.0, 1e12], np.random.default_rng(0)
    for rate, x in zip(rates, draws(counts.poisson, rates), strict=True):
        # Spreading each count over its step of the distribution function makes it uniform.
        below, upto = stats.poisson.cdf(x - 1, rate), stats.poisson.cdf(x, rate)
        assert stats.kstest(rng.uniform(below, upto), "uniform").pvalue > 1e-3


def test_the_gradient_of_an_inverse_gaussian_draw_keeps_its_quantile():
    shapes = [0.01, 1.0, 100.0]
    found = draws(jax.value_and_grad(variates.inverse_gaussian, 1), shapes)
    for shape, x, slope in zip(shapes, *found, strict=True):
        law, above, below = (
            stats.invgauss(1 / s, scale=s) for s in shape * np.exp([0, 1e-5, -1e-5])
        )
        assert stats.kstest(x, law.cdf).pvalue > 1e-3
        change = (above.cdf(x) - below.cdf(x)) / (2e-5 * shape)
        assert_allclose(-slope * law.pdf(x), change, atol=1e-7 / shape)


@pytest.mark.parametrize("dim", [2, 7])
def test_polar_angles_have_the_right_mean_and_an_unbiased_gradient(dim):
    kappas = np.array([0.01, 3.0, 1e4])
    cosine = jax.value_and_grad(lambda key, k: jnp.cos(variates.polar_angle(dim, key, k)), 1)
    mean = special.ive(dim / 2, kappas) / special.ive(dim / 2 - 1, kappas)
    variance = 1 - mean**2 - (dim - 1) * mean / kappas
    for found, expected in zip(draws(cosine, kappas), (mean, variance), strict=True):
        assert np.all(np.abs(found.mean(axis=1) - expected) < 4 * found.std(axis=1) / 100)
