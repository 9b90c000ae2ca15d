"""Truncated families, against scipy and sums."""

import jax
import jax.numpy as jnp
import numpy as np
import plain_families as plain
import pytest
from marks import slow_if
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jexpfam as jef
from jexpfam import families, glm, supports
from jexpfam.core._family import origin_of

KEY = jax.random.key(0)
NORMAL, POISSON = families.normal(), families.poisson()
# A location, a scale and the bounds: the bulk, a far tail, a narrow member and a flat one.
WINDOWS = np.array(
    [
        [0.5, 2, -1, 3],
        [0, 1, 12, np.inf],
        [0, 1, -21, -20],
        [0.875, 2**-10, -1, 1],
        [0, 64, 1, 1.25],
        [1000, 1, 1000, 1000.125],
    ]
)


@pytest.mark.parametrize(
    "tolerance",
    [
        pytest.param(1e-9, marks=pytest.mark.slow),
        pytest.param(2e-4, marks=pytest.mark.default_mode),
    ],
)
def test_a_normal_with_bounds_for_each_row(tolerance):
    loc, scale, low, high = WINDOWS.T
    law = stats.truncnorm((low - loc) / scale, (high - loc) / scale, loc, scale)
    x = np.float32(law.ppf(0.3)).astype(float)

    @jax.jit
    def derive(low, high):
        family, eta = (
            jef.truncate(NORMAL, low, high),
            jef.from_standard(NORMAL, loc=loc, scale=scale),
        )
        return jef.log_prob(family, eta, jnp.stack([x, low - 1])), jef.log_cdf(family, eta, x)

    (inside, outside), log_cdf = derive(low, high)
    assert_allclose(inside, law.logpdf(x), atol=tolerance)
    assert_allclose(log_cdf, law.logcdf(x), atol=tolerance)
    assert np.all(outside == -np.inf)


def table(masses, low, high):
    counts = np.arange(low, high + 1)
    return stats.rv_discrete(values=(counts, masses(counts) / masses(counts).sum()))


LAWS = {
    "zero-truncated": (jef.truncate(POISSON, 1), 0.5, table(stats.poisson(np.exp(0.5)).pmf, 1, 60)),
    "upper counts": (jef.truncate(POISSON, 3.5), 0.5, table(stats.poisson(np.exp(0.5)).pmf, 4, 60)),
    "some counts": (jef.truncate(POISSON, 2, 5), 3.0, table(stats.poisson(np.exp(3)).pmf, 2, 5)),
    "successes": (jef.truncate(families.binomial(7), 1), 0.0, table(stats.binom(7, 0.5).pmf, 1, 7)),
    "plain counts": (
        jef.truncate(plain.POISSON.replace(support=supports.integers()), high=6),
        1.0,
        table(stats.poisson(np.e).pmf, 0, 6),
    ),
    "listed": (
        jef.truncate(
            jef.Family.from_support(lambda x: x, None, supports.finite([0, 1, 2, 7])), 1, 5
        ),
        1.0,
        table(np.exp, 1, 2),
    ),
    "normal": (jef.truncate(NORMAL, -1, 2), [0, -0.5], stats.truncnorm(-1, 2)),
    "half": (jef.truncate(NORMAL, 0, np.inf), [0, -0.5], stats.halfnorm()),
    "exponential": (jef.truncate(families.exponential(), high=2), -1.0, stats.truncexpon(2)),
    "rising": (jef.truncate(families.pareto(1.0), high=2), 1.0, stats.uniform(1, 1)),
}


@pytest.mark.parametrize("name", slow_if(lambda name: True, LAWS))
def test_everything_is_derived(name):
    family, eta, law = LAWS[name]
    is_discrete, levels = hasattr(law, "pmf"), np.array([0.01, 0.45, 0.9])

    @jax.jit
    def derive(eta):
        x, draws = jef.quantile(family, eta, levels), jef.sample(KEY, family, eta, 1000)
        moments = [jef.mean(family, eta), jef.entropy(family, eta), jef.to_mean(family, eta)]
        return x, jef.log_prob(family, eta, x), draws, moments

    x, log_prob, draws, (mean, entropy, mu) = derive(np.array(eta, float))
    assert_allclose(x, law.ppf(levels), rtol=1e-8)
    assert_allclose(log_prob, law.logpmf(x) if is_discrete else law.logpdf(x), atol=1e-8)
    assert_allclose([mean, entropy], [law.mean(), law.entropy()], atol=1e-7)
    expected = law.expect(np.log) if name == "rising" else law.mean()
    assert_allclose(np.ravel(mu)[0], expected, rtol=1e-8)
    assert jnp.issubdtype(draws.dtype, jnp.integer) == is_discrete
    assert abs(draws.mean() - law.mean()) < 4 * law.std() / 1000**0.5


@pytest.mark.slow
@pytest.mark.default_mode
@pytest.mark.parametrize(("low", "high"), [(0.5, None), (0, 1)])
def test_a_fit_matches_the_moments(low, high):
    x = np.float32(stats.truncnorm(low, np.inf if high is None else high).rvs(5000, random_state=0))
    family = jef.truncate(NORMAL, low, high)
    estimate = jef.fit(family, x)
    eta, grid = np.float64(estimate.natural_params), np.linspace(low, high or 12, 200_001)
    shares = special.softmax(eta[0] * grid + eta[1] * grid**2)
    assert_allclose([shares @ grid, shares @ grid**2], [x.mean(), (x**2).mean()], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.default_mode
def test_a_zero_truncated_poisson_regression_is_one_call():
    rng = np.random.default_rng(0)
    X = np.float32(rng.normal(size=(600, 2)))
    y = rng.poisson(np.exp(0.3 + X @ [0.8, -0.4]))
    X, y = X[y > 0], y[y > 0]

    def loss(params):
        rate = np.exp(params[0] + X @ params[1:])
        return -np.sum(stats.poisson.logpmf(y, rate) - stats.poisson.logsf(0, rate))

    expected = optimize.minimize(loss, np.zeros(3))
    fit = glm.fit(jef.truncate(POISSON, 1), X, y)
    assert_allclose(fit.params, expected.x, atol=1e-4)
    assert_allclose(fit.log_likelihood, -expected.fun, rtol=1e-5)


@pytest.mark.default_mode
def test_zero_truncation_keeps_its_digits_at_a_tiny_rate():
    family, eta = jef.truncate(POISSON, 1), np.float32([-60, -12, -3, 0, 9])
    rate = np.exp(np.float64(eta))
    mean = rate / -np.expm1(-rate)
    variance = np.where(rate < 1e-4, rate / 2, mean * (1 + rate - mean))
    assert_allclose(jef.to_mean(family, eta), mean, rtol=1e-6)
    assert_allclose(jef.fisher_information(family, eta), variance, rtol=1e-4, atol=1e-6)


def test_equal_calls_give_equal_families_with_a_plain_origin():
    for bounds in [(1,), (2, 5)]:
        first, second = jef.truncate(POISSON, *bounds), jef.truncate(POISSON, *map(float, bounds))
        assert first == second != jef.truncate(POISSON, 3, 5)
        assert "function" not in repr(origin_of(first))
    assert jef.truncate(NORMAL, -np.inf, None) == NORMAL


@pytest.mark.parametrize(
    ("family", "bounds", "message"),
    [
        (NORMAL, (2, 1), "Nothing of the normal"),
        (NORMAL, (np.nan, 1), "Nothing of the normal"),
        (POISSON, (1.2, 1.8), "Nothing of the poisson"),
        (families.beta(), (1, None), "Nothing of the beta"),
        (families.dirichlet(2), (0, 1), "real scalar observations"),
        (plain.NORMAL, (0, 1), "needs the support"),
    ],
    ids=range(6),
)
def test_errors(family, bounds, message):
    with pytest.raises(ValueError, match=message):
        jef.truncate(family, *bounds)
