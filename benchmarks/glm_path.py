"""Lasso paths, with and without cross-validation, beside glum; and one wide lasso."""

import sys

import jax
import numpy as np
from harness import OURS, Timing, Workload, installed, race_from_new_processes

from jexpfam import glm

jax.config.update("jax_enable_x64", True)

NUM_PENALTIES = 50
NUM_FOLDS = 5


def make_data(num_rows, num_columns):
    """Poisson counts on correlated columns, a fifth of which matter."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(num_rows, num_columns)) + 0.7 * rng.normal(size=(num_rows, 1))
    coef = np.where(np.arange(num_columns) % 5 == 0, rng.normal(0, 0.1, num_columns), 0)
    return X, rng.poisson(np.exp(0.5 + X @ coef)).astype(float)


def paths(num_rows, num_columns, validate):
    X, y = make_data(num_rows, num_columns)
    folds = np.arange(num_rows) % NUM_FOLDS if validate else None
    options = {"num_penalties": NUM_PENALTIES, "min_ratio": 1e-3, "folds": folds}

    def ours():
        path = glm.fit_path(glm.poisson(), X, y, **options)
        return np.asarray(path.coef)[path.best_index] if validate else path.coef

    if has_peer := installed("glum"):
        import glum
        from sklearn.model_selection import PredefinedSplit

    def peer():
        settings = {"family": "poisson", "l1_ratio": 1.0, "gradient_tol": 1e-7}
        settings |= {"n_alphas": NUM_PENALTIES, "min_alpha_ratio": 1e-3}
        if validate:
            model = glum.GeneralizedLinearRegressorCV(cv=PredefinedSplit(folds), **settings)
            return model.fit(X, y).coef_
        return glum.GeneralizedLinearRegressor(alpha_search=True, **settings).fit(X, y).coef_path_

    workload = f"Poisson lasso path, {num_rows} x {num_columns}, {NUM_PENALTIES} penalties"
    workload += f", {NUM_FOLDS} folds" * validate
    contenders = {OURS: ours} | ({"glum": peer} if has_peer else {})
    return Workload(workload, contenders, tolerance=1e-4, rounds=3)


def wide():
    from sklearn.linear_model import Lasso

    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 200))
    y = X[:, :5].sum(axis=1) + rng.normal(size=50)
    l1 = 0.01 * abs(X.T @ (y - y.mean())).max() / 50
    contenders = {
        OURS: lambda: glm.fit(glm.gaussian(), X, y, l1=l1, cov_type=None).coef,
        "scikit-learn": lambda: Lasso(l1, tol=1e-10, max_iter=10**6).fit(X, y).coef_,
    }
    return Workload("Gaussian lasso, 50 x 200", contenders, tolerance=1e-4)


WORKLOADS = {
    "wide": wide,
    "validated": lambda: paths(2_000, 50, validate=True),
    "long": lambda: paths(20_000, 50, validate=False),
}


def run(names=None) -> list[Timing]:
    return race_from_new_processes("glm_path", names)


if __name__ == "__main__":
    run(sys.argv[1:])
