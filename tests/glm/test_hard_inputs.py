"""Inputs on which a GLM solver can go wrong silently. Most have two columns, to share compiles."""

import warnings

import mpmath
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
from jax.scipy.special import ndtr, ndtri

import jexpfam as jef
from jexpfam import Status, glm

pytestmark = pytest.mark.usefixtures("route")
GROUPS = np.repeat([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]], 4, axis=0)


def status_of(*args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Status(int(glm.fit(*args, **kwargs).status))


def mixed(X, rng):
    """The same column space in other units, directions and origins."""
    return X @ (rng.normal(size=(2, 2)) * 10 ** rng.uniform(-4, 4, 2)) + rng.normal(size=2)


def has_recession_direction(X, y):
    """By linear programming: is there a direction in which some row gains and none loses?"""
    signed = np.c_[np.ones(len(X)), X] * (2 * y - 1)[:, None]
    best = scipy.optimize.linprog(-signed.sum(0), -signed, np.zeros(len(X)), bounds=(-1, 1))
    return -best.fun > 1e-7


@pytest.mark.parametrize(
    "link, dtype",
    [
        ("logit", float),
        ("logit", np.float32),
        pytest.param("cloglog", float, marks=pytest.mark.slow),
        pytest.param("cauchit", float, marks=pytest.mark.slow),
    ],
)
def test_separation_is_reported_exactly_when_linear_programming_finds_it(link, dtype, route):
    rng, seen = np.random.default_rng(0), set()
    for _ in range(150):
        X = rng.integers(-2, 3, (rng.integers(6, 30), 2)).astype(dtype)
        y = (rng.logistic(size=len(X)) < X @ rng.normal(size=2) * 2).astype(int)
        if np.linalg.matrix_rank(np.c_[np.ones(len(X)), X]) == 3:
            expected = Status.BOUNDARY if has_recession_direction(X, y) else Status.CONVERGED
            weights = None
            if route != "host" and len(X) not in (6, 13, 29):  # each traced size compiles
                weights = (np.arange(29) < len(X)).astype(dtype)
                X, y = np.resize(X, (29, 2)), np.resize(y, 29)
            status = status_of(glm.binomial(link), X, y, weights=weights)
            assert status == expected, (X.tolist(), y.tolist(), weights)
            seen.add(expected)
    assert len(seen) == 2


def test_heavy_tails_do_not_hide_separation():
    rng = np.random.default_rng(1)
    X = np.c_[rng.normal(size=40), np.arange(40) % 2 + 3, np.arange(40) < 7]
    for y in (rng.random((12, 40)) < 0.3) * (1 - X[:, 2]):
        assert status_of(glm.binomial("cauchit"), X, y) == Status.BOUNDARY


def test_a_group_of_zero_counts_is_on_the_boundary_along_any_direction():
    rng = np.random.default_rng(1)
    for scale in (1, 1000, 10**6):
        y = scale * np.array([1, 3, 2, 5, 0, 0, 0, 0, 4, 0, 7, 2])
        for _ in range(10):
            X = mixed(GROUPS, rng)
            assert status_of(glm.poisson(), X, y) == Status.BOUNDARY
            assert status_of(glm.poisson(), X, y + (np.arange(12) == 5)) == Status.CONVERGED
    assert status_of(glm.poisson(), GROUPS, np.zeros(12)) == Status.BOUNDARY


@pytest.mark.slow
@pytest.mark.parametrize(
    "response", [glm.poisson("sqrt"), glm.poisson("identity"), glm.tweedie(1.5)]
)
def test_a_mean_on_the_limit_of_its_link_or_family_is_on_the_boundary(response):
    y = np.array([1, 3, 2, 5, 0, 0, 0, 0, 4, 0, 7, 2])
    assert status_of(response, GROUPS, y) == Status.BOUNDARY
    y[5] = 1
    fit = glm.fit(response, GROUPS, y)
    np.testing.assert_allclose(fit.predict(GROUPS[::4]), [2.75, 0.25, 3.25], rtol=1e-9)


def test_a_class_that_one_group_lacks_is_on_the_boundary():
    for missing in range(3):
        y = np.tile([0, 1, 2, 1], 3)
        y[4:8] = np.where(y[4:8] == missing, (missing + 1) % 3, y[4:8])
        assert status_of(glm.softmax(3), GROUPS, y) == Status.BOUNDARY
    assert status_of(glm.softmax(3), GROUPS, np.tile([0, 1, 2, 1], 3)) == Status.CONVERGED


def test_the_warning_offers_firth_which_adds_a_half_to_each_cell():
    y = np.array([0, 1, 0, 1, 1, 1, 1, 1, 0, 0, 0, 1])
    with pytest.warns(jef.ConvergenceWarning, match="BOUNDARY.*firth=True"):
        assert glm.fit(glm.binomial(), GROUPS, y).divergent.tolist() == [False, True, False]
    fit = glm.fit(glm.binomial(), GROUPS, y, firth=True)
    np.testing.assert_allclose(fit.predict(GROUPS[::4]), np.array([2.5, 4.5, 1.5]) / 5, rtol=1e-9)


@pytest.mark.parametrize("far", [900.0, 1e6, 1e9])
def test_a_far_out_row_is_not_separation(far):
    X = np.vstack([GROUPS, [far, 0]])
    fit = glm.fit(glm.binomial(), X, [1, 1, 1, 0, 1, 0, 0, 0, 1, 1, 0, 0, 0])
    np.testing.assert_allclose(fit.params, np.log([3, 1 / 9, 1 / 3]), rtol=1e-6)


def test_a_perfect_fit_and_a_huge_coefficient_are_not_separation():
    fit = glm.fit(glm.poisson(), GROUPS[::4], [1, 10**12, 4])
    np.testing.assert_allclose(fit.params, np.log([1, 1e12, 4]), atol=1e-9)
    np.testing.assert_allclose(fit.std_errors, np.sqrt([1, 1 + 1e-12, 1.25]), rtol=1e-6)
    assert fit.deviance == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_fisher_weights_may_span_more_than_the_precision():
    y = np.repeat([1e-3, 1.0, 1e3], 4) * np.tile([0.5, 1.5, 0.8, 1.2], 3)
    fit = glm.fit(glm.inverse_gaussian(), GROUPS[::-1], y)
    # The predictors 1/μ² span 1e12, which leaves the smallest four digits.
    np.testing.assert_allclose(fit.predict(GROUPS[::-4]), [1e-3, 1, 1e3], rtol=1e-4)


@pytest.mark.parametrize("init", [[6, 0, 0], [-500, 900, 3], [1e300, 0, 0]])
def test_a_bad_start_changes_nothing(init):
    fit = glm.fit(glm.binomial(), GROUPS, [1, 0, 0, 0, 1, 1, 1, 0, 1, 1, 0, 0], init=init)
    np.testing.assert_allclose(fit.params, np.log([1 / 3, 9, 3]), rtol=1e-9)


@pytest.mark.parametrize("scale, origin", [(1e-150, 0), (1e150, 0), (1, 1.7e9), (1e9, 1.7e18)])
def test_units_and_origins_of_columns_do_not_matter(scale, origin):
    y = [1, 3, 2, 2, 5, 7, 6, 6, 4, 4, 4, 4]
    fit = glm.fit(glm.poisson(), GROUPS * scale + origin, y)
    np.testing.assert_allclose(fit.params[1:] * scale, np.log([3, 2]), rtol=1e-9)
    np.testing.assert_allclose(fit.std_errors[1:] * scale, np.sqrt([1 / 6, 3 / 16]), rtol=1e-9)


def test_years_in_float32(route):
    X = (GROUPS + 2020).astype(np.float32)
    fit = glm.fit(glm.poisson(), X, [1, 3, 2, 2, 5, 7, 6, 6, 4, 4, 4, 4])
    dtype = np.float64 if route == "host" else np.float32
    assert fit.params.dtype == fit.covariance.dtype == fit.deviance.dtype == dtype
    np.testing.assert_allclose(
        fit.params, [np.log(2) - 2020 * np.log(6), *np.log([3, 2])], rtol=1e-5
    )


def test_raw_polynomials_match_high_precision_least_squares():
    year = np.arange(1990.0, 2021)
    X = year[:, None] ** np.arange(1, 5)
    y = np.sin(year / 4) + np.random.default_rng(2).normal(size=31) / 10
    with mpmath.workdps(80):
        full = mpmath.matrix(np.c_[np.ones(31), X].tolist())
        inverse = (full.T * full) ** -1
        exact = inverse * full.T * mpmath.matrix(y.tolist())
        dispersion = mpmath.norm(full * exact - mpmath.matrix(y.tolist())) ** 2 / 26
        errors = [float(mpmath.sqrt(dispersion * inverse[j, j])) for j in range(5)]
    fit = glm.fit(glm.gaussian(), X, y)
    np.testing.assert_allclose(fit.params, [float(value) for value in exact], rtol=1e-6)
    np.testing.assert_allclose(fit.std_errors, errors, rtol=1e-6)


def test_the_later_of_collinear_columns_is_aliased():
    rng = np.random.default_rng(3)
    a, b, y = rng.normal(size=(3, 20))
    cases = {
        (0, 0, 1, 0, 1): np.c_[a, 3 * a + 0.1, b, np.full(20, 0.1)],
        (0, 1, 0, 0, 1): np.c_[np.zeros(20), a * 1e6 + 1e9, b, a * 1e6 - b],
        (0, 0, 0, 1, 1): np.c_[a, a + 1e-9 * b, b, a],
    }
    for aliased, X in cases.items():
        with pytest.warns(UserWarning, match="aliased"):
            fit = glm.fit(glm.gaussian(), X, y)
        aliased = np.array(aliased, bool)
        np.testing.assert_array_equal(fit.aliased, aliased)
        assert not fit.params[aliased].any() and np.isnan(fit.std_errors[aliased]).all()
        expected = sm.OLS(y, sm.add_constant(np.c_[a, b])).fit()
        np.testing.assert_allclose(fit.predict(X), expected.fittedvalues, atol=1e-6)
        assert fit.df_residual == 17


def test_more_columns_than_rows_interpolate():
    X, y = np.random.default_rng(4).normal(size=(3, 4)), [1.0, -2.0, 0.5]
    with pytest.warns(UserWarning, match="x2, x3 are aliased"):
        fit = glm.fit(glm.gaussian(), X, y)
    np.testing.assert_allclose(fit.predict(X), y)
    assert fit.converged and fit.df_residual == 0 and np.isnan(fit.dispersion)


@pytest.mark.parametrize("scale, origin", [(1e-12, 0), (1, 1e9), (1e12, 0)])
def test_units_and_origin_of_a_gaussian_response_do_not_matter(scale, origin):
    rng = np.random.default_rng(5)
    X, y = rng.normal(size=(20, 4)), rng.integers(-9, 9, 20)
    fit, expected = (
        glm.fit(glm.gaussian(), X, y * scale + origin),
        sm.OLS(y, sm.add_constant(X)).fit(),
    )
    np.testing.assert_allclose(fit.params[1:] / scale, expected.params[1:], rtol=1e-5)
    np.testing.assert_allclose(fit.deviance / scale**2, expected.ssr, rtol=1e-6)


@pytest.mark.parametrize("junk", [2000.0, 1.7e308, np.nan, np.inf])
def test_a_row_of_weight_zero_is_a_removed_row_whatever_it_holds(junk):
    y = np.array([1, 3, 2, 2, 5, 7, 6, 6, 4, 4, 4, 4])
    X, padded_y = np.vstack([[junk, 0], GROUPS]), np.r_[-junk, y]
    fit = glm.fit(glm.poisson(), X, padded_y, weights=np.arange(13) > 0, offset=np.r_[junk, 0 * y])
    expected = glm.fit(glm.poisson(), GROUPS, y)
    for name in ("params", "covariance", "deviance", "null_deviance", "bic", "df_residual"):
        np.testing.assert_allclose(getattr(fit, name), getattr(expected, name), 1e-9, err_msg=name)


@pytest.mark.slow
def test_a_start_is_found_when_the_offset_makes_the_mean_negative():
    offset = np.array([-50.0, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0])
    y = np.array([1, 52, 50, 49, 5, 7, 6, 6, 8, 4, 4, 4])
    fit = glm.fit(glm.poisson("identity"), GROUPS, y, offset=offset)
    score = np.c_[np.ones(12), GROUPS].T @ (y / fit.predict(GROUPS, offset=offset) - 1)
    np.testing.assert_allclose(score, 0, atol=1e-9)


def test_running_out_of_steps_is_reported():
    with pytest.warns(jef.ConvergenceWarning, match="MAX_STEPS"):
        fit = glm.fit(glm.poisson(), GROUPS, [1, 3, 2, 2, 500, 700, 6, 6, 4, 4, 4, 4], max_steps=1)
    assert fit.num_steps == 1 and not fit.converged


@pytest.mark.slow
def test_a_users_link_may_round_the_mean_to_one():
    rng = np.random.default_rng(6)
    X = 3 * rng.normal(size=(500, 1))
    y = rng.normal(size=500) < 1.5 * X[:, 0]
    fit = glm.fit(glm.binomial(glm.Link(ndtri, ndtr)), X, y)
    expected = sm.Probit(y * 1.0, sm.add_constant(X)).fit(disp=0, tol=1e-12)
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-6)


@pytest.mark.slow
def test_a_row_of_zero_trials_is_a_removed_row():
    trials, y = np.repeat([5, 5, 0], 4), np.array([1, 2, 3, 2, 4, 4, 3, 5, 0, 0, 0, 0])
    with pytest.warns(UserWarning, match="x1 are aliased"):
        fit = glm.fit(glm.binomial(trials=trials), GROUPS, y)
    np.testing.assert_allclose(fit.params, [np.log(8 / 12), np.log(6), 0])
    assert fit.converged and fit.df_residual == 6 and np.isfinite(fit.deviance)
    with pytest.raises(ValueError, match="row 11"):
        glm.fit(glm.binomial(trials=trials), GROUPS, y + (np.arange(12) == 11))


@pytest.mark.slow
def test_hc3_is_undefined_when_a_row_has_leverage_one():
    fit = glm.fit(glm.poisson(), GROUPS[:9], [1, 3, 2, 2, 5, 7, 6, 6, 4], cov_type="HC3")
    assert fit.converged and np.isnan(fit.std_errors).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_that_differs_from_a_sum_by_its_own_rounding_is_aliased(dtype):
    rng = np.random.default_rng(0)
    X, y = (10 + rng.normal(size=(50, 2))).astype(dtype), rng.poisson(3, 50)
    with pytest.warns(UserWarning, match="x2 are aliased"):
        fit = glm.fit(glm.poisson(), np.c_[X, X[:, 0] / 3 + X[:, 1]], y)
    np.testing.assert_allclose(fit.params[:3], glm.fit(glm.poisson(), X, y).params, 1e-4)
