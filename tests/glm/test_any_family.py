"""Bare families, users' links, and responses with several predictors, against scipy's optimiser."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
import statsmodels.api as sm
from jax.scipy.special import gammaln

import jexpfam as jef
from jexpfam import families, glm

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 1, (120, 2))
FULL = sm.add_constant(X)
COUNTS = RNG.poisson(np.exp(FULL @ [0.5, 1.0, -0.5]))


def assert_is_maximum(fit, log_likelihood):
    """scipy's log-likelihood has the fit's value there, and no gradient."""
    params = np.asarray(fit.params)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(log_likelihood(params), rel=1e-9)
    for step in 1e-6 * np.eye(params.size).reshape(-1, *params.shape):
        assert abs(log_likelihood(params + step) - log_likelihood(params - step)) / 2e-6 < 1e-4


@pytest.mark.parametrize(
    "family",
    [
        jef.Family(lambda x: x, lambda x: -gammaln(x + 1), jnp.exp),
        pytest.param(
            jef.Family.from_support(
                lambda x: x, lambda x: -gammaln(x + 1), jef.supports.integers()
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["three functions", "two functions"],
)
def test_a_declared_family_gives_the_poisson_regression(family):
    fit, expected = (
        glm.fit(family, X, COUNTS),
        sm.GLM(COUNTS, FULL, sm.families.Poisson()).fit(tol=1e-13),
    )
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-9)
    np.testing.assert_allclose(fit.std_errors, expected.bse, rtol=1e-7)
    np.testing.assert_allclose(
        [fit.deviance, fit.null_deviance, fit.aic],
        [expected.deviance, expected.null_deviance, expected.aic],
    )


def test_a_constrained_domain_needs_no_intercept_and_no_hint():
    rayleigh = jef.Family(lambda x: x**2, jnp.log, lambda eta: -jnp.log(-2 * eta))
    y = np.random.default_rng(1).rayleigh((2 * X @ [30.0, 0.2]) ** -0.5)
    fit = glm.fit(rayleigh, X, y, intercept=False)
    assert_is_maximum(
        fit, lambda b: scipy.stats.rayleigh.logpdf(y, scale=(-2 * X @ b) ** -0.5).sum()
    )


@pytest.mark.slow
def test_the_textbook_gamma_stays_on_the_right_side_of_its_poles():
    family = jef.Family(
        lambda x: jnp.stack([jnp.log(x), x]),
        lambda x: 0.0,
        lambda eta: gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1]),
    )
    y = np.random.default_rng(2).gamma(FULL @ [0.1, 3, 0], 1 / (FULL @ [1, 0, 2]))
    fit = glm.fit(family, X, y)
    assert fit.params.shape == (3, 2) and fit.covariance.shape == (6, 6) and np.isnan(fit.deviance)
    assert_is_maximum(
        fit,
        lambda b: scipy.stats.gamma.logpdf(
            y, FULL @ b[:, 0] + 1, scale=-1 / (FULL @ b[:, 1])
        ).sum(),
    )


def test_a_family_that_is_not_minimal_has_its_last_predictor_aliased():
    y = np.minimum(COUNTS, 2)
    with pytest.warns(UserWarning, match="aliased"):
        fit = glm.fit(families.categorical(3), X, y)
    expected = sm.MNLogit(y, FULL).fit(disp=0, tol=1e-13)
    np.testing.assert_allclose(fit.predict(X), expected.predict(), rtol=1e-7)
    assert fit.aliased[:, 2].all() and fit.deviance == pytest.approx(-2 * expected.llf)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The Power link")
def test_a_link_may_be_one_function_of_the_mean():
    fit = glm.fit(glm.Response(families.poisson(), lambda mu: mu ** (1 / 3)), X, COUNTS)
    family = sm.families.Poisson(sm.families.links.Power(1 / 3), check_link=False)
    expected = sm.GLM(COUNTS, FULL, family).fit(tol=1e-14)
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-6)
    np.testing.assert_allclose(fit.std_errors, expected.bse, rtol=1e-6)


def test_each_predictor_may_have_its_own_design_far_from_zero():
    y = 1e6 + X @ [1.0, -2.0] + np.exp(X[:, 0] - 1) * np.random.default_rng(3).normal(size=120)
    fit = glm.fit(glm.gaussian_location_scale(), (X, X[:, :1]), y)
    loc, scale = FULL @ fit.params[:, 0], np.exp(FULL[:, :2] @ fit.params[:2, 1])
    standard = (y - loc) / scale
    np.testing.assert_allclose(FULL.T @ (standard / scale), 0, atol=1e-5)
    np.testing.assert_allclose(FULL[:, :2].T @ (standard**2 - 1), 0, atol=1e-5)
    assert fit.params[2, 1] == 0 and np.isnan(fit.std_errors[2, 1]) and fit.df_residual == 115
    information = (FULL.T / scale**2) @ FULL, 2 * FULL[:, :2].T @ FULL[:, :2]
    expected = [np.sqrt(np.diag(np.linalg.inv(block))) for block in information]
    np.testing.assert_allclose(fit.std_errors[:, 0], expected[0], rtol=1e-7)
    np.testing.assert_allclose(fit.std_errors[:2, 1], expected[1], rtol=1e-7)
    np.testing.assert_allclose(fit.predict((X, X[:, :1])), loc)


@pytest.mark.slow
def test_dirichlet_regression():
    draws = np.random.default_rng(4).gamma(np.exp(FULL @ [[1, 0.5, 1], [1, 0, 0], [0, 1, -1]]))
    y = draws / draws.sum(1, keepdims=True)
    fit = glm.fit(glm.dirichlet(3), X, y)
    assert_is_maximum(fit, lambda b: sum(map(scipy.stats.dirichlet.logpdf, y, np.exp(FULL @ b))))
    np.testing.assert_allclose(fit.predict(X), scipy.special.softmax(FULL @ fit.params, axis=1))


def test_theta_is_estimated_or_ends_at_the_poisson_limit():
    y = np.random.default_rng(5).negative_binomial(2, 2 / (2 + np.exp(FULL @ [1.0, 1.0, 0.0])))
    fit = glm.fit(glm.negative_binomial(), X, y)
    expected = sm.NegativeBinomial(y, FULL).fit(method="newton", tol=1e-12, disp=0)
    np.testing.assert_allclose([*fit.params, 1 / fit.auxiliary], expected.params, rtol=1e-7)
    assert fit.aic == pytest.approx(expected.aic)

    even = np.random.default_rng(6).binomial(6, 0.5, 120)
    fit = glm.fit(glm.negative_binomial(), X, even)
    expected = sm.GLM(even, FULL, sm.families.Poisson()).fit(tol=1e-13)
    assert fit.converged and fit.auxiliary == np.inf
    np.testing.assert_allclose(
        [*fit.params, *fit.std_errors], [*expected.params, *expected.bse], rtol=1e-7
    )
    np.testing.assert_allclose([fit.deviance, fit.aic], [expected.deviance, expected.aic])


def test_the_elastic_net_meets_its_optimality_conditions_with_more_columns_than_rows():
    rng = np.random.default_rng(7)
    wide = rng.normal(size=(30, 1)) + 0.3 * rng.normal(size=(30, 40)) * np.logspace(-1, 1, 40)
    y, l1 = rng.poisson(np.exp(wide[:, 0] / 2)), np.r_[0, np.full(39, 0.02)]
    for l2 in (1e-300, 0.1):
        fit = glm.fit(glm.poisson(), wide, y, l1=l1, l2=l2)
        error, coef = np.asarray(fit.predict(wide)) - y, np.asarray(fit.params[1:])
        slope, active = wide.T @ error / 30 + l2 * coef, coef != 0
        assert fit.converged and 3 < active.sum() < 30 and abs(error.mean()) < 1e-10
        np.testing.assert_allclose(slope[active], -(l1 * np.sign(coef))[active], atol=1e-10)
        assert np.all(np.abs(slope[~active]) <= l1[~active])
