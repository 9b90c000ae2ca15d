"""Thin wrappers of `glm.fit`. They work in float64 and give NumPy's arrays, as their peers do."""

import dataclasses
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jexpfam import glm
from jexpfam.core._family import Family
from jexpfam.core._unbatched import known_support
from jexpfam.core.inputs._rows import as_weights, check_weights
from jexpfam.glm._responses._response import as_likelihood
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._labels import require_aligned

_X_FORMS: dict[str, Any] = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _Estimator(BaseEstimator):
    l1: Data = 0.0
    l2: Data = 0.0
    fit_intercept: bool = True
    cov_type: str | None = "auto"
    max_steps: int = 200

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit(
        self,
        response: Any,
        X: Any,
        checked: Any,
        y: Any,
        sample_weight: Data | None,
        are_rates: bool = False,
    ) -> Any:
        """Set `fit_`, and return the intercept and the other coefficients."""
        weights = frequencies = None
        if sample_weight is not None:
            weights = as_weights(np.asarray(sample_weight, float), len(y), "sample_weight")
            check_weights(weights, "sample_weight")
            if not are_rates and not np.any(weights % 1):
                weights, frequencies = None, weights
        is_penalized = np.any(self.l1) or np.any(self.l2)
        automatic = None if is_penalized else "model"
        self.fit_ = glm.fit(
            response,
            X if hasattr(self, "feature_names_in_") else checked,
            y,
            intercept=self.fit_intercept,
            weights=weights,
            frequencies=frequencies,
            l1=self.l1,
            l2=self.l2,
            cov_type=automatic if self.cov_type == "auto" else self.cov_type,
            max_steps=self.max_steps,
        )
        self.n_iter_ = max(int(self.fit_.num_steps), 1)
        return np.array(self.fit_.intercept)[()], np.array(self.fit_.coef).T

    def _predict(self, X: Any, kind: str) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **_X_FORMS)
        return np.asarray(self.fit_.predict(X, kind=kind))


@dataclasses.dataclass(eq=False, repr=False)
class GLMRegressor(RegressorMixin, _Estimator):
    """A GLM that minimises `mean loss + l1·‖coef‖₁ + l2/2·‖coef‖²`.

    `l2` is the `alpha` of scikit-learn's `PoissonRegressor`. `score` is R²; a search for counts
    may prefer `scoring="neg_mean_poisson_deviance"`.

    Whole numbers as `sample_weight` are the fit's `frequencies`, and others its `weights`. A
    Poisson or binomial `y` with fractions holds rates, weighted by their exposure. It is fitted by
    the quasi response, which has the same coefficients and estimates a dispersion.

    Args:
        response: As in `glm.fit`; Gaussian by default.
        l1: The lasso penalty: one number, or one for each column.
        l2: The ridge penalty, likewise.
        fit_intercept: Whether to add an intercept, which is never penalised.
        cov_type: As in `glm.fit`. `"auto"` is `"model"`, or with a penalty `None`.
        max_steps: The most Newton steps to take.

    Attributes:
        fit_: The `glm.Fit`, with its summary, errors and tests.
        coef_: Shape `(D,)`, or `(K, D)` for `K` predictors.
        intercept_: A number, or shape `(K,)`.
        n_iter_: The Newton steps taken.

    Examples:
        >>> from jexpfam import glm
        >>> from jexpfam.sklearn import GLMRegressor
        >>> model = GLMRegressor(glm.poisson()).fit([[0], [0], [1], [1]], [1, 3, 5, 7])
        >>> model.predict([[0], [1]]).round(6).tolist()
        [2.0, 6.0]
    """

    response: glm.Likelihood | Family | None = None

    def fit(self, X: Any, y: Data, sample_weight: Data | None = None) -> Self:
        """Fit to `X` of shape `(N, D)`, dense or sparse, and `y` of shape `(N,)`."""
        require_aligned(X=X, y=y, sample_weight=sample_weight, response=self.response)
        checked, y = validate_data(self, X, y, y_numeric=True, **_X_FORMS)
        response = glm.gaussian() if self.response is None else as_likelihood(self.response)
        quasi = response._for_fractions() if np.any(y % 1) else None
        fitted = self._fit(quasi or response, X, checked, y, sample_weight, quasi is not None)
        self.intercept_, self.coef_ = fitted
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The mean of each row's `y`; for a binomial, the probability times the trials."""
        means, trials = self._predict(X, "response"), self.fit_.response._trials
        if np.ndim(trials):
            raise ValueError(
                "The trials of new rows are not known. Fit `successes / trials` with "
                "`glm.binomial()` and `sample_weight=trials`, or use `fit_.predict`."
            )
        return trials * means

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if isinstance(self.response, glm.Response | Family):
            one_row: Any = as_likelihood(self.response)._map_row_args(lambda arg: arg[0])
            support = known_support(one_row.family)
            tags.target_tags.positive_only = bool(np.all(getattr(support, "low", -1) >= 0))
        return tags


class GLMClassifier(ClassifierMixin, _Estimator):
    """Logistic regression, or for more than two classes softmax regression.

    The arguments and attributes are those of `GLMRegressor`, less `response`. The first of
    `classes_` is the reference, so with more than two its row of `coef_` is zero, and a penalty
    shrinks the others towards it. For two classes, `l2` is scikit-learn's `1 / (C N)`.

    Examples:
        >>> from jexpfam.sklearn import GLMClassifier
        >>> model = GLMClassifier(l2=0.1).fit([[0], [1], [2], [3]], ["no", "no", "yes", "yes"])
        >>> model.predict([[0.5], [4]]).tolist()
        ['no', 'yes']
    """

    def fit(self, X: Any, y: Data, sample_weight: Data | None = None) -> Self:
        """Fit to `X` of shape `(N, D)`, dense or sparse, and labels of shape `(N,)`."""
        require_aligned(X=X, y=y, sample_weight=sample_weight)
        checked, y = validate_data(self, X, y, **_X_FORMS)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise ValueError(f"`y` holds only one class, {self.classes_[0]}. It needs two or more.")
        response = glm.binomial() if count == 2 else glm.softmax(count)
        intercept, coef = self._fit(response, X, checked, codes, sample_weight)
        reference = int(count > 2)
        self.intercept_ = np.pad(np.atleast_1d(intercept), (reference, 0))
        self.coef_ = np.pad(np.atleast_2d(coef), ((reference, 0), (0, 0)))
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The log odds against the first class: shape `(N,)` for two classes, else `(N, K)`."""
        return self._predict(X, "natural_params")

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log probabilities of `classes_`, of shape `(N, K)`."""
        logits = self.decision_function(X).astype(float)
        logits = logits if logits.ndim > 1 else np.pad(logits[:, None], ((0, 0), (1, 0)))
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities of `classes_`, of shape `(N, K)`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        likeliest = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[likeliest]
