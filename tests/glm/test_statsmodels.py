"""Against statsmodels, where the conventions agree."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from glm_data import COUNTS, WEIGHTS, X
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.othermod.betareg import BetaModel

from jexpfam import glm

DESIGN = sm.add_constant(X)
rng = np.random.default_rng(1)
SHARES = rng.beta(3 * np.exp(X[:, 0] / 2), 4)
CLASSES = np.argmax(X + rng.gumbel(size=X.shape), axis=1)


def assert_agree(fit, oracle):
    assert_allclose(fit.params, oracle.params, 1e-7)
    assert_allclose(fit.std_errors, oracle.bse, 1e-6)


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3"])
def test_robust_errors(cov_type):
    # statsmodels' GLM gives HC0 for all four, so the oracle is its weighted least squares.
    fit = glm.fit(glm.gaussian(), X, COUNTS, weights=WEIGHTS, cov_type=cov_type)
    assert_agree(fit, sm.WLS(COUNTS, DESIGN, WEIGHTS).fit(cov_type=cov_type))
    assert cov_type in fit.summary()


def test_quasi_binomial_with_clusters():
    groups = np.arange(60) % 7
    fit = glm.fit(glm.quasi_binomial(), X, SHARES, cov_type="cluster", clusters=groups)
    model = sm.GLM(SHARES, DESIGN, sm.families.Binomial())
    oracle = model.fit(
        cov_type="cluster", cov_kwds={"groups": groups, "use_correction": False}, tol=1e-13
    )
    assert_allclose(fit.covariance, oracle.cov_params() * 7 / 6, 1e-6)
    assert_allclose(
        [fit.deviance, fit.dispersion], [oracle.deviance, oracle.pearson_chi2 / 56], 1e-7
    )


def test_tweedie_with_the_observed_information():
    fit = glm.fit(glm.tweedie(1.5), X, COUNTS, cov_type="observed")
    model = sm.GLM(COUNTS, DESIGN, sm.families.Tweedie(var_power=1.5))
    oracle = model.fit(tol=1e-14, tol_criterion="params")
    assert_allclose(fit.params, oracle.params, 1e-7)
    assert_allclose([fit.deviance, fit.dispersion], [oracle.deviance, oracle.scale], 1e-7)
    hessian = model.hessian(oracle.params, oracle.scale, observed=True)
    assert_allclose(fit.covariance, np.linalg.inv(-hessian), 1e-6)


@pytest.mark.slow
def test_beta_regression_from_a_formula_with_two_parts():
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=SHARES)
    fit = glm.fit_formula(glm.beta(), "y ~ a + b | c", frame, cov_type="observed")
    oracle = BetaModel(SHARES, DESIGN[:, :3], DESIGN[:, [0, 3]]).fit(method="newton", disp=0)
    table = fit.to_frame()
    assert list(table.index[2:]) == [("mean", "b"), ("precision", "Intercept"), ("precision", "c")]
    assert_allclose(table.estimate, oracle.params, 1e-6)
    assert_allclose(table.p_value, oracle.pvalues, 1e-5)
    assert_allclose([fit.log_likelihood, fit.aic], [oracle.llf, oracle.aic], 1e-9)
    assert_allclose(fit.predict(frame), oracle.predict(), 1e-6)


@pytest.mark.slow
def test_multinomial_logit_with_intervals_and_diagnostics():
    fit, model = glm.fit(glm.softmax(3), X, CLASSES), sm.MNLogit(CLASSES, DESIGN)
    oracle = model.fit(disp=0, tol=1e-13)
    assert_agree(fit, oracle)
    assert_allclose(fit.p_values, oracle.pvalues, 1e-5)

    probs, covariance = oracle.predict(), np.asarray(fit.covariance)
    softmax_slopes = probs[:, :, None] * (np.eye(3) - probs[:, None])
    slopes = np.einsum("np,nck->ncpk", DESIGN, softmax_slopes[:, :, 1:]).reshape(60, 3, 8)
    reach = stats.norm.isf(0.025) * np.sqrt(np.einsum("nci,ij,ncj->nc", slopes, covariance, slopes))
    assert_allclose(fit.predict_interval(X), np.stack([probs - reach, probs + reach], -1), 1e-6)

    rows = glm.diagnostics(fit, X, CLASSES)
    assert rows.leverage.sum() == pytest.approx(8)
    assert_allclose(rows.deviance_residuals**2, -2 * np.log(probs[np.arange(60), CLASSES]), 1e-7)
    assert_allclose(rows.pearson_residuals**2, 1 / probs[np.arange(60), CLASSES] - 1, 1e-7)
    # Cook's distance is that of one Newton step on the other rows.
    others = sm.MNLogit(CLASSES[1:], DESIGN[1:])
    flat = oracle.params.ravel("F")
    step = np.linalg.solve(others.hessian(flat), others.score(flat))
    assert rows.cooks_distance[0] == pytest.approx(-step @ model.hessian(flat) @ step / 8, 1e-6)
