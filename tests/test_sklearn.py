import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator
from statsmodels.api import WLS, MNLogit

from jexpfam import glm
from jexpfam.sklearn import GLMClassifier, GLMRegressor

rng = np.random.default_rng(0)
X, WEIGHTS = rng.normal(size=(80, 3)), rng.uniform(0.5, 2, 80)
COUNTS = rng.poisson(np.exp(1 + X[:, 0] / 2))

pytestmark = pytest.mark.default_mode


@pytest.mark.filterwarnings("ignore:glm.fit")  # the checks' data are separable or collinear
@pytest.mark.parametrize(
    "estimator",
    [
        GLMRegressor(),
        *(
            pytest.param(e, marks=pytest.mark.slow)
            for e in (GLMRegressor(glm.poisson()), GLMClassifier())
        ),
    ],
    ids=["gaussian", "poisson", "classifier"],
)
def test_scikit_learns_own_checks(estimator):
    check_estimator(estimator, on_skip=None)


@pytest.mark.slow
def test_a_search_agrees_with_the_poisson_regressor():
    penalties, options = [1e-3, 0.1, 10], {"scoring": "neg_mean_poisson_deviance", "cv": 3}
    ours = GridSearchCV(GLMRegressor(glm.poisson()), {"l2": penalties}, **options)
    peer = GridSearchCV(PoissonRegressor(tol=1e-10), {"alpha": penalties}, **options)
    for search in (ours, peer):
        search.fit(scipy.sparse.csr_array(X), COUNTS, sample_weight=WEIGHTS)
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in (ours, peer)), 1e-6)
    assert_allclose(ours.best_estimator_.coef_, peer.best_estimator_.coef_, atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities_agree_with_statsmodels(classes):
    ours = GLMClassifier().fit(X, np.array(list("abc"))[COUNTS % classes])
    peer = MNLogit(COUNTS % classes, np.c_[np.ones(80), X]).fit(disp=False)
    assert_allclose(ours.predict_proba(X), peer.predict(), atol=1e-8)
    assert_allclose(np.squeeze(X @ ours.coef_.T + ours.intercept_), ours.decision_function(X))


def test_the_fit_has_the_columns_names_and_their_errors():
    frame = pd.DataFrame(X, columns=["age", "dose", "size"])
    model = GLMRegressor(glm.poisson()).fit(frame, COUNTS)
    assert model.fit_.names == ("Intercept", "age", "dose", "size")
    assert_allclose(model.fit_.std_errors, glm.fit(glm.poisson(), X, COUNTS).std_errors, 1e-6)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["dose", "age", "size"]])


def test_importing_jexpfam_leaves_scikit_learn_alone():
    code = "import jexpfam, sys; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rates_are_weighted_by_their_exposure():
    exposure = np.round(4 * WEIGHTS)
    model = GLMRegressor(glm.poisson()).fit(X, COUNTS / exposure, sample_weight=exposure)
    expected = glm.fit(glm.quasi_poisson(), X, COUNTS, offset=np.log(exposure))
    assert_allclose(model.coef_, expected.coef)
    assert_allclose(model.fit_.std_errors, expected.std_errors)


def test_weights_that_sum_to_one_keep_the_rows():
    fit = GLMRegressor().fit(X, COUNTS, sample_weight=WEIGHTS / WEIGHTS.sum()).fit_
    assert fit.df_residual == 76
    assert_allclose(fit.p_values, WLS(COUNTS, np.c_[np.ones(80), X], WEIGHTS).fit().pvalues)


def test_a_binomial_predicts_what_it_was_given():
    model = GLMRegressor(glm.binomial(trials=20)).fit(X, COUNTS)
    assert_allclose(model.predict(X).mean(), COUNTS.mean())
    assert model.score(X, COUNTS) > 0.3
    model = GLMRegressor(glm.binomial(trials=COUNTS + 3)).fit(X, COUNTS)
    with pytest.raises(ValueError, match="trials of new rows"):
        model.predict(X)
