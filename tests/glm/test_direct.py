"""The direct path gives the safe path's fit, or hands over to it."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose, assert_array_equal

import jexpfam as jef
from jexpfam import glm
from jexpfam.glm._fitting import _many_routes, _routes
from jexpfam.numerics._backend import solve_definite

N = 60
OWN_GAMMA = jef.Family(
    lambda x: jnp.stack([jnp.log(x), x]),
    lambda x: -jnp.log(x),
    lambda eta: special.gammaln(eta[0]) - eta[0] * jnp.log(-eta[1]),
)
OWN_GEOMETRIC = jef.Family(lambda x: x, lambda x: 0.0, lambda eta: -jnp.log1p(-jnp.exp(eta)))
ROBUST = glm.Likelihood(lambda z, y: stats.t.logpdf(y - z, 4))


def case(response, draw, slow=False):
    return pytest.param(response, draw, id=str(response), marks=[pytest.mark.slow] * slow)


RESPONSES = [
    case(glm.poisson(), lambda rng, z: rng.poisson(np.exp(z))),
    case(glm.binomial(), lambda rng, z: rng.logistic(size=z.shape) < 2 * z),
    case(glm.gaussian(), lambda rng, z: rng.normal(1e4 + z)),
    case(glm.gamma("log"), lambda rng, z: rng.gamma(3, np.exp(z))),
    case(glm.poisson("identity"), lambda rng, z: rng.poisson(2 + np.tanh(z)), slow=True),
    case(glm.binomial("cloglog", 9), lambda rng, z: rng.binomial(9, special.expit(z)), slow=True),
    case(glm.softmax(3), lambda rng, z: np.digitize(rng.normal(z), [-0.5, 0.5]), slow=True),
    case(OWN_GEOMETRIC, lambda rng, z: rng.geometric(1 / (2 + np.tanh(z))) - 1, slow=True),
    case(OWN_GAMMA, lambda rng, z: rng.gamma(3 + np.tanh(z)), slow=True),
    case(ROBUST, lambda rng, z: z + rng.standard_t(4, z.shape), slow=True),
]


def problems(draw, count):
    """Small designs with a rare indicator, which often separates, and each option in turn."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=(N, 2)), np.arange(N) < 2 + seed % 7]
        options = [
            {},
            {"weights": 10 ** rng.uniform(-3, 1, N) * (rng.random(N) > 0.1)},
            {"l2": [0.1, 0.1, 0], "frequencies": rng.integers(1, 4, N)},
            {"cov_type": "observed"},
        ][seed % 4]
        yield X, 1.0 * draw(rng, rng.normal(size=(6, 3)) @ X.T / 2), options


def assert_same(fit, expected):
    for name in ("status", "aliased", "divergent"):
        assert_array_equal(getattr(fit, name), getattr(expected, name), name)
    if expected.converged or expected.divergent.any():
        gaps = abs(fit.params - expected.params) / expected.std_errors
        assert np.all(gaps[~expected.divergent] < 1e-7)
        for name in ("std_errors", "deviance", "null_deviance", "bic", "dispersion", "df_residual"):
            assert_allclose(getattr(fit, name), getattr(expected, name), 2e-7, err_msg=name)


@pytest.mark.parametrize(("response", "draw"), RESPONSES)
def test_one_or_many_agree_with_the_safe_path(monkeypatch, response, draw):
    handed_over, safely = [], _routes.fit_safely
    monkeypatch.setattr(_routes, "fit_safely", lambda *a: handed_over.append(1) or safely(*a))
    warnings.simplefilter("ignore", jef.ConvergenceWarning)
    found = [
        (glm.fit_many(response, X, Y, **options), [glm.fit(response, X, y, **options) for y in Y])
        for X, Y, options in problems(draw, 8)
    ]
    failed = sum(np.count_nonzero(many.status) for many, _ in found)
    assert len(handed_over) <= 2 * failed + 12, "nearly all of the 96 with an optimum are certified"
    monkeypatch.setattr(_routes, "is_plain", lambda *_: False)
    for (X, Y, options), (many, singles) in zip(problems(draw, 8), found, strict=True):
        for i, y in enumerate(Y):
            expected = glm.fit(response, X, y, **options)
            assert_same(many[i], expected)
            assert_same(singles[i], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("response", "draw"), RESPONSES)
def test_compiled_passes_agree_with_numpy(monkeypatch, response, draw):
    warnings.simplefilter("ignore", jef.ConvergenceWarning)
    X, Y, options = list(problems(draw, 6))[5]
    expected = glm.fit_many(response, X, Y, **options)
    monkeypatch.setattr(_many_routes, "MIN_COMPILED_ENTRIES", 1)
    fits = glm.fit_many(response, X, Y, **options)
    for i in range(len(Y)):
        assert_same(fits[i], expected[i])


@pytest.mark.filterwarnings("ignore::jexpfam.ConvergenceWarning")
@pytest.mark.parametrize("depths", [None, np.array([1, 2, 3, 1, 2, 3])])
def test_groups_of_zeros_in_many_responses_need_no_single_fit(monkeypatch, depths):
    monkeypatch.delattr(_many_routes, "_each_safely")
    Y = np.array([[1, 4, 1, 0, 0, 0], [0, 0, 0, 2, 0, 1], [0] * 6, [1, 0, 2, 3, 3, 0]])
    offset, depth = (None, 3) if depths is None else (np.log(depths), 6)
    fits = glm.fit_many(glm.poisson(), np.arange(6)[:, None] >= 3, Y, offset=offset)
    assert fits.status.tolist() == [jef.Status.BOUNDARY] * 3 + [jef.Status.CONVERGED]
    assert fits.divergent[[0, 1, 3]].tolist() == [[False, True], [True, True], [False, False]]
    assert_allclose(fits.params[0, 0], np.log(6 / depth), atol=1e-10)
    assert_allclose(fits.std_errors[0], [6**-0.5, np.nan], 1e-8)
    assert_allclose([fits.deviance[2], fits.null_deviance[2]], 0, atol=1e-9)


def test_a_start_at_the_optimum_needs_no_single_fit(monkeypatch):
    monkeypatch.delattr(_many_routes, "_each_safely")
    Y, response = np.random.default_rng(0).poisson(4, (200, 6)), glm.negative_binomial(2.0)
    fits = glm.fit_many(response, np.empty((6, 0)), Y, offset=np.log([1, 2, 3, 1, 2, 3]))
    assert fits.converged.all()


@pytest.mark.filterwarnings("ignore")
def test_a_separated_member_has_the_diagnostics_and_effects_of_a_single_fit():
    X = np.c_[np.arange(8) // 4, np.arange(8) // 4, [0, 1, 2, 4, 1, 0, 3, 2]]
    y = np.array([0, 0, 0, 0, 2, 1, 5, 2])
    member, single = glm.fit_many(glm.poisson(), X, [y + 1, y])[1], glm.fit(glm.poisson(), X, y)
    assert member.status == jef.Status.BOUNDARY
    leverages = [glm.diagnostics(fit, X, y).leverage for fit in (member, single)]
    assert_allclose(*leverages, atol=1e-3)
    assert_allclose(leverages[0].sum(), 3, atol=1e-3)
    intervals = [fit.predict_interval(X[4:]) for fit in (member, single)]
    assert_allclose(*intervals, 1e-6)
    errors = [glm.marginal_effects(fit, X).std_errors for fit in (member, single)]
    assert np.isnan(errors[0][0])
    assert_allclose(errors[0][2], errors[1][2], 1e-6)


@pytest.mark.parametrize("weight", [1, 1e-6, 1e-14])
def test_separation_by_rows_of_almost_no_weight_is_not_certified(weight):
    rng = np.random.default_rng(0)
    rare = np.arange(N) < 2
    X, y = np.c_[rng.normal(size=N), rare], rng.poisson(3, N) * ~rare
    with pytest.warns(jef.ConvergenceWarning):
        assert not glm.fit(glm.poisson(), X, y, weights=np.where(rare, weight, 1)).converged


def test_complete_separation_is_found_after_a_change_of_basis():
    X = np.c_[np.random.default_rng(0).normal(size=12), np.arange(12) % 2]
    response = glm.binomial("cloglog", trials=[1, 1, 0, 0, 2, 1, 3, 1, 1, 3, 0, 1])
    y = np.isin(np.arange(12), (8, 9))
    with pytest.warns(jef.ConvergenceWarning):
        statuses = glm.fit(response, X, y).status, *glm.fit_many(response, X, [y, y]).status
    assert set(statuses) == {jef.Status.BOUNDARY}


@pytest.mark.filterwarnings("ignore::jexpfam.ConvergenceWarning")
def test_an_optimum_that_only_rounding_makes_is_not_converged():
    rng = np.random.default_rng(0)
    group, y = np.arange(12) % 2, rng.gamma(2, size=12)
    for scale in (1e-8, 1e-14, 1e-20):
        fit = glm.fit(glm.gamma(), group[:, None], y * scale**group)
        assert fit.converged == np.isclose(fit.params[0], 1 / y[::2].mean(), 1e-6)


def test_the_null_deviance_keeps_its_digits_where_the_losses_cancel():
    x, failures, trials = np.arange(N)[:, None] % 2, np.arange(N) % 5 + 90.0, 1e10
    fits = [glm.fit(glm.binomial(trials=trials), x, y) for y in (failures, trials - failures)]
    expected = 2 * np.sum(failures * np.log(failures / failures.mean()))  # the Poisson limit
    assert_allclose([fit.null_deviance for fit in fits], expected, 1e-7)


@pytest.mark.parametrize("count", [3, 100])
def test_one_bad_matrix_of_a_stack_spoils_no_other(count):
    rng = np.random.default_rng(0)
    roots, vectors = rng.normal(size=(count, 4, 9)), rng.normal(size=(count, 4))
    matrices = roots @ roots.mT
    matrices[1] = 0
    with np.errstate(all="ignore"):
        solutions, pivots = solve_definite(matrices, vectors)
    good = np.arange(count) != 1
    assert np.isnan(solutions[1]).all() and np.isnan(pivots()[1]).all()
    assert_allclose(np.einsum("gij,gj->gi", matrices, solutions)[good], vectors[good])
    assert_allclose(pivots()[good].prod(axis=1) ** 2, np.linalg.det(matrices[good]))
