import jax
import numpy as np
import pytest
from glm_data import COUNTS, OFFSET, PER_ROW, WEIGHTS, X
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNetCV
from sklearn.model_selection import PredefinedSplit

import jexpfam as jef
from jexpfam import glm

FACTORS = np.array([0, 1, 2.0])


def poisson_path(y=COUNTS, **options):
    options = {"l1_ratio": 0.7, "penalty_factors": FACTORS, "num_penalties": 8} | options
    return glm.fit_path(glm.poisson(), X, y, **(PER_ROW | options))


def test_path_and_cross_validation_match_scikit_learn():
    folds = np.arange(60) % 4
    path = glm.fit_path(glm.gaussian(), X, COUNTS, l1_ratio=0.5, num_penalties=20, folds=folds)
    oracle = ElasticNetCV(l1_ratio=0.5, alphas=20, eps=1e-4, cv=PredefinedSplit(folds), tol=1e-13)
    errors = oracle.fit(X, COUNTS).mse_path_
    mean, error = errors.mean(1), errors.std(1, ddof=1) / 2
    assert_allclose(path.penalties, oracle.alphas_, 1e-8)
    assert_allclose(path.cv_deviance, mean, 1e-7)
    assert_allclose(path.cv_std_error, error, 1e-6)
    assert path.best_penalty == pytest.approx(oracle.alpha_)
    within = oracle.alphas_[mean <= mean.min() + error[mean.argmin()]]
    assert path.one_se_penalty == pytest.approx(within.max())
    assert_allclose(path.predict(X), oracle.predict(X), 1e-6)
    assert path.num_nonzero[:2].tolist() == [0, 1]


def test_every_fit_meets_the_optimality_conditions():
    path = poisson_path()
    coef, penalties = np.asarray(path.coef), np.asarray(path.penalties)[:, None] * FACTORS
    errors = np.exp(np.asarray(path.intercept)[:, None] + coef @ X.T + OFFSET) - COUNTS
    slopes = errors * WEIGHTS @ X / WEIGHTS.sum() + 0.3 * penalties * coef
    assert_allclose(np.where(coef == 0, 0, slopes + 0.7 * penalties * np.sign(coef)), 0, atol=1e-9)
    assert np.all(np.abs(slopes) <= 0.7 * penalties + 1e-9)
    # The first penalty is the least that zeroes all but the free column.
    assert (coef[0] != 0).tolist() == [True, False, False]
    assert np.max(np.abs(slopes[0, 1:]) / penalties[0, 1:]) == pytest.approx(0.7)
    assert "8 penalties" in repr(path) and len(jax.tree.leaves(path)) == 6


def test_rows_of_weight_zero_are_in_no_fold():
    weights = WEIGHTS * (np.arange(60) >= 5)
    junk = poisson_path(np.where(weights > 0, COUNTS, np.nan), weights=weights)
    options = {"l1_ratio": 0.7, "penalty_factors": FACTORS, "num_penalties": 8}
    rest = {name: values[5:] for name, values in PER_ROW.items()}
    clean = glm.fit_path(glm.poisson(), X[5:], COUNTS[5:], **rest, **options)
    assert_allclose(junk.cv_deviance, clean.cv_deviance, 1e-8)


def test_failures_are_reported():
    with pytest.warns(jef.ConvergenceWarning, match="did not converge"):
        path = poisson_path(penalties=[1e-3], max_steps=1)
    with pytest.raises(ValueError, match="No penalty"):
        path.predict(X, offset=OFFSET)
    with pytest.raises(ValueError, match="folds=None"):
        poisson_path(folds=None).predict(X, offset=OFFSET)
    with pytest.raises(ValueError, match="offset"):
        path.predict(X, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": -COUNTS - 1}, "`y` holds"),
        ({"y": 0 * COUNTS}, "no path"),
        ({"l1_ratio": 2}, "`l1_ratio`"),
        ({"penalties": [-1.0]}, "`penalties`"),
        ({"min_ratio": 1}, "`min_ratio`"),
        ({"penalty_factors": [0, 0, 0]}, "Nothing is penalised"),
        ({"folds": 1}, "folds"),
        ({"folds": 61}, "only 60 rows"),
        ({"folds": [0, 1]}, "shape"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        poisson_path(**options)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5, 0.0])
def test_a_standardized_formula_is_the_path_of_scaled_columns(l1_ratio):
    rng = np.random.default_rng(0)
    frame = {"g": rng.choice(list("abc"), 90), "year": 2e3 + 30 * rng.normal(size=90)}
    frame |= {"w": rng.uniform(1, 3, 90), "y": rng.poisson(1 + 2 * (frame["g"] == "b"))}
    X = np.c_[frame["g"] == "b", frame["g"] == "c", frame["year"]]
    scales = np.sqrt(np.diag(np.cov(X.T, aweights=frame["w"], ddof=0)))
    options = {"l1_ratio": l1_ratio, "num_penalties": 4, "min_ratio": 0.01, "folds": 3}
    path = glm.fit_path(
        glm.poisson(), "y ~ g + year", frame, weights="w", standardize=True, **options
    )
    scaled = glm.fit_path(glm.poisson(), X / scales, frame["y"], weights=frame["w"], **options)
    assert path.names == ("Intercept", "g[T.b]", "g[T.c]", "year")
    np.testing.assert_allclose(path.penalties, scaled.penalties, 1e-7)
    np.testing.assert_allclose(path.coef * scales, scaled.coef, atol=1e-8)
    np.testing.assert_allclose(path.cv_deviance, scaled.cv_deviance, 1e-7)
    np.testing.assert_allclose(path.predict(frame), scaled.predict(X / scales), 1e-7)
