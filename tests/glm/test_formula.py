"""Whole fits from formulas. The columns themselves are tested in test_encoding.py."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from glm_data import COUNTS, OFFSET, WEIGHTS, X
from numpy.testing import assert_allclose

from jexpfam import glm

DATA = {"y": COUNTS, "x": X[:, 0].copy(), "g": list("abcd") * 15, "w": WEIGHTS, "t": OFFSET}
DATA["x"][4] = np.nan
FRAME = pd.DataFrame(DATA)
COMPLETE = FRAME.dropna()


def fit_to(frame, formula="y ~ g + center(x)", **options):
    options = {"weights": "w", "offset": "t", "missing": "drop"} | options
    return glm.fit_formula(glm.poisson(), formula, frame, **options)


@pytest.fixture(scope="module")
def oracle():
    options = {"family": sm.families.Poisson(), "offset": COMPLETE.t, "var_weights": COMPLETE.w}
    return smf.glm("y ~ g + center(x)", COMPLETE, **options).fit(tol=1e-13)


@pytest.mark.parametrize("library", [pd, pl])
def test_coefficients_come_in_the_formulas_order(oracle, library):
    fit = fit_to(library.DataFrame(DATA))
    assert fit.names == tuple(oracle.params.index)
    assert_allclose(fit.params, oracle.params, 1e-8)
    assert_allclose(fit.covariance, oracle.cov_params(), 1e-6)
    assert "59 (1 dropped for missing values)" in fit.summary()


def test_prediction_reuses_the_encoding_and_the_offset(oracle):
    fit, new = fit_to(FRAME), FRAME[2:5].drop(columns=["y", "w"])
    assert_allclose(fit.predict(new), [*oracle.mu[2:4], np.nan], 1e-8)
    assert_allclose(fit.predict(new, offset=np.zeros(3)) * np.exp(new.t), fit.predict(new))
    limits = oracle.get_prediction(new[:2], offset=new.t[:2]).conf_int()
    assert_allclose(fit.predict_interval(new)[:2], limits, 1e-6)
    with pytest.raises(ValueError, match="no column `t`"):
        fit.predict(new.drop(columns="t"))
    with pytest.raises(ValueError, match="offset"):
        fit_to(FRAME, offset=OFFSET).predict(new)


def test_diagnostics_read_the_frame(oracle):
    leverage = glm.diagnostics(fit_to(FRAME), FRAME).leverage
    assert_allclose(leverage, np.insert(oracle.get_hat_matrix_diag(), 4, np.nan), 1e-6)


def test_a_column_that_a_factor_explains_is_the_aliased_one():
    frame = FRAME.assign(z=np.resize([3.0, 1, 4, 1], 60) + 0 * FRAME.x)
    with pytest.warns(UserWarning, match="of z are aliased"):
        assert fit_to(frame, "y ~ g + z").aliased.tolist() == [False] * 4 + [True]
    with pytest.warns(UserWarning, match=r"of g\[T.d\] are aliased"):
        fit_to(frame, "y ~ z + g")


def test_penalties_follow_the_names():
    fit = fit_to(FRAME, l1=[0, 1e3, 0, 0], cov_type=None)
    assert [name for name, b in zip(fit.names, fit.params, strict=True) if b == 0] == ["g[T.c]"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "formulaic", None)
    with pytest.raises(ImportError, match=r"jexpfam\[formula\]"):
        fit_to(FRAME)


def test_trials_may_name_a_column():
    frame = FRAME.assign(n=(COUNTS + np.arange(60) % 5 + 1))[["y", "x", "n"]]
    frame.loc[9, "n"] = np.nan
    fit = glm.fit_formula(glm.binomial(), "y ~ .", frame, trials="n", missing="drop")
    kept = frame.dropna()
    want = sm.GLM(np.c_[kept.y, kept.n - kept.y], sm.add_constant(kept.x), sm.families.Binomial())
    assert_allclose(fit.params, want.fit().params, 1e-7)
    assert_allclose(fit.predict({"x": [0.0]}), want.fit().predict([1, 0]), 1e-7)
    assert_allclose(np.nansum(glm.diagnostics(fit, frame).leverage), 2)
    with pytest.raises(ValueError, match=r"needs `glm\.binomial"):
        glm.fit_formula(glm.poisson(), "y ~ x", kept, trials="n")


def test_terms_hold_their_rows_of_params():
    fit = fit_to(FRAME, "y ~ g * poly(x, 2)")
    got = {term: rows.tolist() for term, rows in fit.terms.items()}
    assert got == {"g": [1, 2, 3], "poly(x, 2)": [4, 5], "g:poly(x, 2)": [6, 7, 8, 9, 10, 11]}


def test_a_table_of_ratios(oracle):
    fit = fit_to(FRAME)
    table = fit.to_frame(exponentiate=True)
    want = np.exp(np.c_[oracle.params, oracle.conf_int()])
    assert_allclose(table[["estimate", "lower", "upper"]], want, 1e-6)
    assert_allclose(table.p_value, oracle.pvalues, 1e-5)
    assert f"{want[1, 0]:.6g}" in fit.summary(exponentiate=True)


def test_a_summary_shows_the_penalties_and_class_labels():
    fit = glm.fit_formula(glm.softmax(4), "g ~ x + w", COMPLETE, l1=1e-3, l2=[0, 0.5])
    assert "l1 = 0.001, l2 = 0 to 0.5" in fit.summary() and "\nd: x " in fit.summary()
    table = fit.to_frame()
    assert table.index.unique("predictor").tolist() == ["b", "c", "d"] and "class" not in table
    np.testing.assert_array_equal(table.loc["b", "estimate"], fit.params[:, 0])


@pytest.mark.parametrize("call", [glm.fit_formula, glm.fit_path])
def test_too_many_coefficients_are_refused_before_a_column_is_made(monkeypatch, call):
    monkeypatch.setattr("jexpfam.glm._formulas._encoding.build_columns", None)
    frame = {"y": np.ones(2000), "h": np.arange(2000), "k": np.arange(2000)}
    with pytest.raises(ValueError, match="4000000 coefficients"):
        call(glm.poisson(), "y ~ C(h) * C(k)", frame)
