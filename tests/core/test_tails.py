"""Distribution functions and quantiles, against scipy in the bulk and mpmath far out."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import plain_families as plain
import pytest
from marks import slow_if
from numpy.testing import assert_allclose, assert_array_equal
from registry import CASES
from scipy import integrate, stats

import jexpfam as jef
from jexpfam import families, supports

SCALARS = [n for n, c in CASES.items() if not c.family.event_shape and n != "complex_normal"]
QUICK = ("normal", "poisson", "inverse_gamma", "categorical")
LEVELS = np.array([1e-12, 1e-4, 0.03, 0.4, 0.77, 0.999, 1 - 1e-9])


@jax.jit
def log_tails(family, eta, x):
    return jnp.stack([jef.log_cdf(family, eta, x), jef.log_survival(family, eta, x)])


def expected_tails(case, index, x):
    """By summing or integrating the oracle's density, if scipy has no distribution function."""
    oracle, support = case.member(index), jef.core._unbatched.support_of(case.family)
    if support.is_discrete:
        counts = np.arange(3000)
        masses = np.exp((getattr(oracle, "logpmf", None) or oracle.logpdf)(counts))
        return masses[counts <= x].sum(), masses[counts > x].sum()
    if hasattr(oracle, "cdf"):
        return oracle.cdf(x), oracle.sf(x)
    cuts = [support.low, *(c for c in np.linspace(-3, 3, 13) if support.low < c < support.high)]
    cuts = sorted([*cuts, x, min(support.high, 3000)])
    pieces = [
        integrate.quad(lambda t: np.exp(oracle.logpdf(t)), *ends, epsabs=0, epsrel=1e-11)[0]
        for ends in itertools.pairwise(cuts)
    ]
    return sum(pieces[: cuts.index(x)]), sum(pieces[cuts.index(x) :])


@pytest.mark.parametrize("name", slow_if(lambda name: name not in QUICK, SCALARS))
def test_quantiles_and_tails_of_every_scalar_family(name):
    case = CASES[name]
    x = np.asarray(jef.quantile(case.family, case.eta, LEVELS[:, None]))
    found = np.exp(log_tails(case.family, case.eta, np.stack([x, x - 1])))
    if jef.core._unbatched.is_discrete(case.family):
        assert np.all((found[0, 1] < LEVELS[:, None]) & (LEVELS[:, None] <= found[0, 0] + 1e-15))
    else:
        assert_allclose(found[0, 0, 1:], np.tile(LEVELS[1:, None], 3), rtol=1e-9)
    for row, index in [(1, 0), (2, 1), (3, 2), (4, 0), (5, 1), (5, 2)]:
        expected = expected_tails(case, index, x[row, index])
        assert_allclose(found[:, 0, row, index], expected, rtol=1e-8)


def _gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True), mp.gammainc(a, x, regularized=True)


def _beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True), mp.betainc(b, a, 0, 1 - x, regularized=True)


def _wald(x, shape):
    root = mp.sqrt(shape / x)
    second = mp.exp(2 * shape) * mp.ncdf(-root * (x + 1))
    return mp.ncdf(root * (x - 1)) + second, mp.ncdf(root * (1 - x)) - second


def _normal(x):
    return mp.ncdf(x), mp.ncdf(-x)


def _logistic(eta):
    return 1 / (1 + mp.exp(-eta))


# A family, an exact pair of tails of `(x, *eta)`, and rows of those arguments that float32 holds.
FAR = {
    "normal": (
        families.normal(),
        lambda x, a, b: _normal((x + a / 2 / b) * mp.sqrt(-2 * b)),
        [[x, 0, -0.5] for x in (-1e4, -40, -7, 0.125, 5.5, 13, 300)],
    ),
    "gamma": (
        families.gamma(),
        lambda x, a, b: _gamma(a, -b * x),
        [[x, a, -1] for a in (2**-7, 1, 3.5, 2000) for x in (2**-90, 2**-7, 1, 50, 2010, 1e5)],
    ),
    "beta": (
        families.beta(),
        lambda x, a, b: _beta(a, b, x),
        [
            [x, a, b]
            for a in (2**-5, 2, 900)
            for b in (0.5, 300)
            for x in (2**-60, 0.25, 0.75, 1 - 2**-20)
        ],
    ),
    "poisson": (
        families.poisson(),
        lambda x, eta: _gamma(x + 1, mp.exp(eta))[::-1],
        [[x, eta] for eta in (-60, 0, 7) for x in (0, 3, 1100, 20000)],
    ),
    "binomial": (
        families.binomial(1000),
        lambda x, eta: _beta(x + 1, 1000 - x, _logistic(eta))[::-1],
        [[x, eta] for eta in (-40, 0, 3) for x in (0, 480, 950, 999)],
    ),
    "inverse_gaussian": (
        families.inverse_gaussian(),
        lambda x, a, _: _wald(x, -2 * a),
        [[x, a, a] for a in (-(2**-9), -1, -500) for x in (2**-12, 0.875, 1, 3, 1e4)],
    ),
    "integrated normal": (
        plain.NORMAL.replace(support=supports.real()),
        lambda x, a, b: _normal((x + a / 2 / b) * mp.sqrt(-2 * b)),
        [[x, 1, -0.5] for x in (-1e9, -1e4, -40, -7, 0, 1.125, 5.5, 13, 300)],
    ),
    "integrated gamma": (
        plain.GAMMA.replace(support=supports.positive()),
        lambda x, a, b: _gamma(a + 1, -b * x),
        [[x, a, -1] for a in (-0.75, 2.5, 60) for x in (2**-60, 2**-7, 1, 50, 1e5)],
    ),
    "summed poisson": (
        plain.POISSON.replace(support=supports.integers()),
        lambda x, eta: _gamma(x + 1, mp.exp(eta))[::-1],
        [[x, eta] for eta in (-60, 0, 4) for x in (0, 3, 60, 20000)],
    ),
}


def check_far_tails(name, dtype, tolerance):
    family, exact, rows = FAR[name]
    rows = np.array(rows, dtype)
    eta = rows[:, 1:].reshape(-1, *family.param_shape)

    def logs(*row):
        lower, upper = exact(*row)
        if lower < upper:
            return mp.log(lower), mp.log1p(-lower)
        return mp.log1p(-upper), mp.log(upper)

    def first_slope(x, first, *rest):
        def smaller(first):
            return min(logs(x, first, *rest))

        return (smaller(first + mp.mpf(10) ** -20) - smaller(first)) * 10**20

    with mp.workdps(60):
        exact_rows = [list(map(mp.mpf, row)) for row in rows.tolist()]
        expected = np.array([logs(*row) for row in exact_rows], float).T
        slopes = np.array([first_slope(*row) for row in exact_rows], float)

    def smaller(eta):
        found = log_tails(family, eta, rows[:, 0])
        return jnp.sum(jnp.where(expected[0] < expected[1], *found)), found

    gradient, found = jax.jit(jax.grad(smaller, has_aux=True))(eta)
    assert found.dtype == dtype
    # The larger tail is minus the exponential of the smaller, whose error it multiplies.
    allowed = tolerance * np.abs(expected) * np.where(expected > -0.7, 1 - expected.min(0), 1)
    assert np.all(np.abs(found - expected) <= allowed + np.finfo(dtype).tiny)
    slope = (
        gradient.sum(axis=1)
        if name == "inverse_gaussian"
        else gradient.reshape(len(rows), -1)[:, 0]
    )
    assert_allclose(slope, slopes, rtol=100 * tolerance, atol=100 * tolerance)


@pytest.mark.parametrize("name", slow_if(lambda name: name not in ("normal", "gamma"), FAR))
def test_far_tails_and_their_slopes(name):
    check_far_tails(name, np.float64, 1e-9)


@pytest.mark.default_mode
@pytest.mark.parametrize("name", slow_if(lambda name: name != "beta", FAR))
def test_far_tails_in_float32(name):
    check_far_tails(name, np.float32, 1e-4)


def test_ends_and_invalid_input():
    family, x = families.exponential(), [-np.inf, -1, 0, np.inf, np.nan]
    assert_array_equal(jef.cdf(family, -1.0, x), [0, 0, 0, 1, np.nan])
    assert_array_equal(jef.quantile(family, -1.0, [0, 1]), [0, np.inf])
    assert jax.grad(lambda eta: jef.log_survival(family, eta, [-1, 0, 2]).sum())(-1.0) == 2
    assert np.isnan(jax.jit(jef.quantile)(family, jnp.array([-1, 1]), jnp.array([1.5, 0.5]))).all()
    with pytest.raises(ValueError, match="`p` must be from 0 to 1"):
        jef.quantile(family, -1.0, 95)
    with pytest.raises(ValueError, match="Add a support"):
        jef.cdf(plain.EXPONENTIAL, -1.0, 1.0)
    for unordered in (families.dirichlet(3), families.complex_normal()):
        with pytest.raises(ValueError, match="real scalar observations"):
            jef.cdf(unordered, np.ones(3), 0.5)


@pytest.mark.default_mode
def test_the_quantile_of_a_step_is_that_step():
    family, counts = families.binomial(9), np.arange(10)
    for p in (jef.cdf(family, 0.0, counts), np.float32(stats.binom.cdf(counts, 9, 0.5))):
        assert_array_equal(jef.quantile(family, 0.0, p), counts)


@pytest.mark.slow
def test_a_quantile_has_every_derivative():
    def point(params):
        eta = jef.from_standard(families.normal(), loc=params[0], scale=params[1])
        return jef.quantile(families.normal(), eta, params[2])

    z, params = stats.norm.ppf(0.9), np.array([1.0, 2.0, 0.9])
    slope = 1 / stats.norm.pdf(z)
    gradient, hessian = jax.jit(lambda p: (jax.grad(point)(p), jax.hessian(point)(p)))(params)
    assert_allclose(gradient, [1, z, 2 * slope])
    assert_allclose(hessian, [[0, 0, 0], [0, 0, slope], [0, slope, 2 * z * slope**2]], atol=1e-9)


def test_transforms_of_counts_keep_their_order():
    y = np.array([-9, -1.6, -1.5, -1.4, 0, 1])
    falling = jef.transform(families.geometric(), lambda x: -x / 2, lambda y: -2 * y)
    law = stats.geom(0.25, loc=-1)
    assert_allclose(jef.cdf(falling, np.log(0.75), y), law.sf(np.ceil(-2 * y) - 1))
    assert jef.quantile(falling, np.log(0.75), 0.5) == -1
    shuffled = jef.transform(families.categorical(3), lambda x: (x + 1) % 3, lambda y: (y - 1) % 3)
    assert_allclose(jef.cdf(shuffled, np.log([0.2, 0.3, 0.5]), [0, 1, 2]), [0.5, 0.7, 1])
