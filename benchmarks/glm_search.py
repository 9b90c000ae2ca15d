"""A scikit-learn grid search of 5 folds and 10 penalties, beside `PoissonRegressor`."""

import functools
import sys

import numpy as np
from harness import OURS, Timing, Workload, race_from_new_processes
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import GridSearchCV

from jexpfam import glm
from jexpfam.sklearn import GLMRegressor


def grid_search(rows: int, columns: int) -> Workload:
    """Neighbouring columns have a correlation of 0.5."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((rows, columns + 1))
    X = (noise[:, 1:] + noise[:, :-1]) / 2**0.5
    y = rng.poisson(np.exp(0.5 + X @ rng.normal(size=columns) / (2 * columns**0.5)))

    def search(estimator, name):
        grid = GridSearchCV(
            estimator, {name: np.geomspace(1e-4, 1, 10)}, scoring="neg_mean_poisson_deviance", cv=5
        )
        return lambda: grid.fit(X, y).cv_results_["mean_test_score"]

    contenders = {
        OURS: search(GLMRegressor(glm.poisson()), "l2"),
        "PoissonRegressor": search(PoissonRegressor(), "alpha"),
        "PoissonRegressor, newton-cholesky": search(
            PoissonRegressor(solver="newton-cholesky"), "alpha"
        ),
    }
    return Workload(f"Grid search, Poisson, {rows:,} × {columns}", contenders, 1e-3, rounds=3)


WORKLOADS = {
    "large": functools.partial(grid_search, 100_000, 50),
    "small": functools.partial(grid_search, 5_000, 20),
}


def run(names=None) -> list[Timing]:
    return race_from_new_processes("glm_search", names)


if __name__ == "__main__":
    run(sys.argv[1:])
