"""Sums and integrals against closed forms. One family to a support, since compiling dominates."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jexpfam as jef
from jexpfam import supports

KEY = jax.random.key(0)
NAN = np.nan

LINE = jef.Family.from_support(
    lambda x: jnp.stack([x, x**2, x**4, jnp.abs(x - 1.3), jnp.log(jnp.cosh(x))]),
    None,
    supports.real(),
)
HALF_LINE = jef.Family.from_support(
    lambda x: jnp.stack([jnp.log(x), x]), lambda x: -jnp.log(x), supports.positive()
)
INTERVAL = jef.Family.from_support(
    lambda x, low, high: jnp.log(jnp.stack([x - low, high - x])),
    None,
    supports.interval,
    args=(0.0, 1.0),
)
COUNTS = jef.Family.from_support(
    lambda x: jnp.stack([x, gammaln(x + 1), jnp.log1p(x)]), None, supports.integers()
)
POISSON = jef.Family.from_support(
    lambda x: x, lambda x: -gammaln(x + 1), supports.integers(), interior_point=0.0
)


def assert_log_partition(family, cases):
    eta, expected = zip(*cases, strict=True)
    found = jax.jit(jef.log_partition)(family, np.array(eta, float))
    assert np.isnan(found).tolist() == np.isnan(expected).tolist()
    assert_allclose(found, expected, atol=1e-9, rtol=1e-14, equal_nan=True)


def double_well(a, tilt):
    def integrand(x):
        return np.exp(tilt * x - (x * x - a / 2) ** 2)

    peak = np.sqrt(a / 2)
    area = integrate.quad(integrand, -8, 8, points=[-peak, peak], epsabs=0, epsrel=1e-13, limit=200)
    return [tilt, a, -1, 0, 0], a * a / 4 + np.log(area[0])


@pytest.mark.slow
def test_line_off_centre_narrow_two_peaked_kinked_and_divergent():
    normals = [
        ([m / s**2, -0.5 / s**2, 0, 0, 0], m**2 / (2 * s**2) + np.log(s * np.sqrt(2 * np.pi)))
        for m, s in [(0, 1), (50, 0.1), (-300, 1e-2), (0, 1e-10), (3, 1e-5), (100, 20)]
    ]
    wells = [double_well(a, tilt) for a in (1, 5, 20) for tilt in (0, 2)]
    kinks = [([0, 0, 0, -rate, 0], np.log(2 / rate)) for rate in (0.1, 1, 100)]
    secant = [([0.9, 0, 0, 0, -1], np.log(np.pi / np.cos(0.45 * np.pi)))]
    # In the last two, cosh overflows, which must not pass for the end of the support.
    divergent = [
        [0, 0, 0, 0, 0],
        [1, 0, 0, 0, 0],
        [0, -1, 1e-40, 0, 0],
        [1, 0, 0, 0, -1],
        [1.5, 0, 0, 0, -1],
    ]
    assert_log_partition(LINE, normals + wells + kinks + secant + [(e, NAN) for e in divergent])


@pytest.mark.slow
def test_half_line_value_and_three_derivatives():
    shape = np.array([1, 0.5, 0.01, 1e-3, 1e4, 3, 3, 0, -1e-3, 2, 2])
    rate = np.array([1, 1, 1, 1e3, 1e-3, 1e12, 1e-12, 1, 1, 0, -1e-20])

    def with_value(function):
        def both(eta):
            values = function(eta)
            return values[-1], values

        return lambda eta: (lambda d, values: (*values, d))(*jax.jacfwd(both, has_aux=True)(eta))

    derivatives = with_value(with_value(jax.value_and_grad(HALF_LINE.log_partition)))
    value, mu, fisher, third = jax.jit(jax.vmap(derivatives))(np.stack([shape, -rate], 1))
    a, b = shape[:7], rate[:7]
    assert_allclose(value[:7], special.gammaln(a) - a * np.log(b), atol=1e-9, rtol=1e-14)
    assert_allclose(mu[:7].T, [special.digamma(a) - np.log(b), a / b], rtol=1e-8)
    assert_allclose(
        fisher[:7].reshape(7, 4).T, [special.polygamma(1, a), 1 / b, 1 / b, a / b**2], rtol=1e-8
    )
    assert_allclose(third[:7, 1, 1, 1], 2 * a / b**3, rtol=1e-6)
    assert np.isnan(value[7:]).all() and np.isnan(mu[7:]).all()


@pytest.mark.slow
def test_singular_ends_of_per_row_intervals_and_derivatives_in_args():
    a = np.array([1, 0.5, 0.1, 0.01, 5, 1e3, 1e4, 0.3, 0.5, 2, 2])
    b = np.array([1, 0.5, 0.1, 0.01, 0.3, 0.05, 2e4, 0.4, 2.5, 0, -0.1])
    low, high = np.zeros(11), np.ones(11)
    low[7:9], high[7:9] = [-1, 10], [1, 13]

    def log_partition(eta, low, high):
        return jef.log_partition(dataclasses.replace(INTERVAL, args=(low, high)), eta)

    value, (mu, by_high) = jax.jit(jax.vmap(jax.value_and_grad(log_partition, (0, 2))))(
        np.stack([a, b], 1) - 1, low, high
    )
    a, b, length = a[:9], b[:9], (high - low)[:9]
    assert_allclose(value[:9], special.betaln(a, b) + (a + b - 1) * np.log(length), atol=3e-9)
    expected = special.digamma([a, b]) - special.digamma(a + b) + np.log(length)
    assert_allclose(mu[:9].T, expected, atol=1e-8, rtol=1e-8)
    mild = b >= 0.3
    assert_allclose(by_high[:9][mild], ((a + b - 1) / length)[mild], atol=1e-5)
    assert np.isnan(value[9:]).all()


def test_counts_light_and_heavy_tailed_and_divergent():
    means = [0.01, 1, 8, 29, 100, 1e4]
    poisson = [([np.log(m), -1, 0], m) for m in means] + [([-np.inf, -1, 0], 0)]
    geometric = [([-np.log1p(1 / m), 0, 0], np.log1p(m)) for m in means]
    zeta = [([0, 0, -s], np.log(special.zeta(s))) for s in (1.6, 2, 5)]
    x = np.arange(20000.0)
    rates = [(np.log(1e4) * 50, 50), (np.log(1e4) * 0.2, 0.2)]
    conway = [
        ([r, -nu, 0], special.logsumexp(r * x - nu * special.gammaln(x + 1))) for r, nu in rates
    ]
    divergent = [([0, 0, 0], NAN), ([1e-9, 0, -3], NAN), ([0, 0, -1], NAN), ([-1, 0.02, 0], NAN)]
    assert_log_partition(COUNTS, poisson + geometric + zeta + conway + divergent)


def test_per_row_upper_bound_with_mass_at_either_end():
    n, eta = np.array([0, 1, 29, 30, 100, 1e4, 1e4, 1e4]), np.array([1, 1, 1, 1, 3, 0, 12, -12.0])
    family = jef.Family.from_support(
        lambda x, n: x,
        lambda x, n: gammaln(n + 1) - gammaln(x + 1) - gammaln(n - x + 1),
        lambda n: supports.integers(0, n),
        args=(n,),
    )
    assert_allclose(jef.log_partition(family, eta), n * np.logaddexp(0, eta), atol=1e-9)


@pytest.mark.default_mode
@pytest.mark.slow
def test_two_sided_integers_in_float32():
    family = jef.Family.from_support(jnp.abs, None, supports.integers(None, None))
    eta = np.array([-3, -0.1, -1e-3, 0], np.float32)
    found = jef.log_partition(family, eta)
    assert found.dtype == np.float32
    assert_allclose(found, [*-np.log(np.tanh(-eta[:3].astype(float) / 2)), NAN], atol=1e-5)


@pytest.mark.slow
def test_fit_matches_the_closed_form():
    x = np.random.default_rng(0).poisson(250, 200)
    estimate = jax.jit(jef.fit)(POISSON, x)
    assert estimate.converged
    assert_allclose(estimate.natural_params, np.log(x.mean()), rtol=1e-12)
    assert_allclose(estimate.covariance, 1 / x.sum(), rtol=1e-9)
    assert_allclose(estimate.log_likelihood, stats.poisson.logpmf(x, x.mean()).sum(), rtol=1e-10)


@pytest.mark.slow
def test_three_functions_and_a_support_give_entropy_and_moments():
    pareto = jef.Family(
        jnp.log,
        lambda x: -jnp.log(x),
        lambda eta: -jnp.log(-eta),
        support=supports.interval(1, np.inf),
    )
    shape = np.array([50, 2.1, 1.5, 0.5])

    @jax.jit
    def derived(eta):
        return jef.entropy(pareto, eta), jef.mean(pareto, eta), jef.variance(pareto, eta)

    entropy, mean, variance = derived(-shape)
    reference = stats.pareto(shape)
    assert_allclose(entropy, reference.entropy(), atol=1e-9)
    assert_allclose(mean, [*reference.mean()[:3], NAN], rtol=1e-8)
    assert_allclose(variance, [*reference.var()[:2], NAN, NAN], rtol=1e-8)


@pytest.mark.slow
def test_moments_of_a_density_that_is_piled_against_its_ends():
    built_in, eta = jef.families.beta(), np.array([[1e-3, 1e-3], [0.01, 5], [3, 0.05]])
    bare = built_in.replace(closed_forms=jef.ClosedForms())
    assert_allclose(jef.mean(bare, eta), stats.beta(*eta.T).mean(), rtol=1e-8)
    assert_allclose(jef.variance(bare, eta), stats.beta(*eta.T).var(), rtol=1e-8)


@pytest.mark.slow
def test_continuous_draws_follow_the_density_and_are_reparameterised():
    gamma = dataclasses.replace(jef.families.gamma(), sampler=None)
    shape = np.array([0.2, 3, 1e4])
    eta = np.stack([shape, np.full(3, -2)], 1)
    draws, by_rate = jax.jit(
        lambda eta: jax.jvp(
            lambda eta: jef.sample(KEY, gamma, eta, 2000), (eta,), (np.tile([0.0, -1], (3, 1)),)
        )
    )(eta)
    for column, a in zip(draws.T, shape, strict=True):
        assert stats.kstest(column, stats.gamma(a, scale=0.5).cdf).pvalue > 1e-3
    assert_allclose(by_rate, -draws / 2, rtol=1e-5)


@pytest.mark.slow
def test_count_draws_follow_the_density():
    rates = np.array([0.3, 29, 1e4])
    draws = jax.jit(jef.sample, static_argnums=3)(KEY, POISSON, np.log(rates), 8000)
    assert draws.dtype == np.int64
    # Spreading each count over its step of the distribution function makes it uniform.
    spread = np.random.default_rng(0).random(draws.shape) * stats.poisson.pmf(draws, rates)
    levels = stats.poisson.cdf(draws, rates) - spread
    assert np.all(stats.kstest(levels, "uniform").pvalue > 1e-3)


def test_finite_set_of_vectors():
    points = np.array([[0, 0.5], [1, 2], [-1, 3]])
    family = jef.Family.from_support(lambda x: x, lambda x: x[0], supports.finite(points))
    eta = np.array([0.3, -0.4])
    logits = points @ eta + points[:, 0]
    probs = special.softmax(logits)
    assert_allclose(jef.log_partition(family, eta), special.logsumexp(logits))
    assert_allclose(jef.entropy(family, eta), stats.entropy(probs))
    assert_allclose(jef.variance(family, eta), probs @ points**2 - (probs @ points) ** 2)
    draws = jef.sample(KEY, family, eta, 20000)
    assert_allclose((draws[:, None, 1] == points[:, 1]).mean(0), probs, atol=0.012)


def test_grid_of_integer_vectors():
    family = jef.Family.from_support(lambda x: x, None, supports.integers(0, 1), event_shape=(3,))
    assert_allclose(jef.mean(family, [0.0, 1, -40]), special.expit([0, 1, -40]))


def test_an_equal_declaration_is_the_same_static_value():
    first, second = (jef.Family.from_support(jnp.abs, None, supports.real()) for _ in range(2))
    assert jax.tree.structure(first) == jax.tree.structure(second)


@pytest.mark.parametrize(
    ("support", "shape", "message"),
    [
        (supports.real(), (2,), "No sum or integral"),
        (supports.integers(0, 1), (40,), "at most 65536"),
        (supports.simplex(), (3,), "No sum or integral"),
        (supports.finite([[0, 1]]), (3,), "points have shape"),
    ],
)
def test_supports_that_cannot_be_laid_out_are_refused(support, shape, message):
    with pytest.raises(ValueError, match=message):
        jef.Family.from_support(lambda x: x, None, support, event_shape=shape)


@pytest.mark.parametrize(
    "function", [jef.entropy, jef.mean, jef.variance, lambda *args: jef.sample(KEY, *args)]
)
def test_without_a_support_the_error_says_what_to_add(function):
    family = jef.Family(lambda x: x**2, jnp.log, lambda eta: -jnp.log(-2 * eta))
    with pytest.raises(ValueError, match="Add a support"):
        function(family, -1.0)


def test_a_smooth_density_is_right_from_flat_to_a_narrow_peak():
    circle = supports.interval(-np.pi, np.pi)
    family = jef.Family.from_support(lambda x: jnp.stack([jnp.cos(x), jnp.sin(x)]), None, circle)
    kappa = np.array([0, 3, 40, 1e4, 1e9])[:, None]
    angles = np.array([0.3, np.pi])[None]
    eta = kappa[..., None] * np.stack([np.cos(angles), np.sin(angles)], axis=-1)

    def partition(eta):
        return jef.log_partition(family, eta)

    value, mean = jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(partition))))(eta)
    expected = np.log(2 * np.pi * special.i0e(kappa)) + kappa + 0 * angles
    assert_allclose(value, expected, rtol=1e-14, atol=1e-9)
    length = special.i1e(kappa) / special.i0e(kappa) + 0 * angles
    assert_allclose(np.linalg.norm(mean, axis=-1), length, atol=1e-10)
