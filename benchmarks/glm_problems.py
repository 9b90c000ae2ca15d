"""The regression problems that several benchmarks fit, and their answers by plain Newton steps."""

import numpy as np


def correlated_data(kind: str, rows: int, columns: int = 50):
    """Columns with correlation 0.7^|i − j|, and rows sorted by y."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    for j in range(1, columns):
        X[:, j] = 0.7 * X[:, j - 1] + 0.51**0.5 * X[:, j]
    z = 0.2 + X @ rng.normal(size=columns) / columns**0.5 / (1 if kind == "logistic" else 2)
    y = rng.logistic(size=rows) < z if kind == "logistic" else rng.poisson(np.exp(z))
    order = np.argsort(y, kind="stable")
    return X[order], y[order].astype(float)


def many_counts(count: int):
    """One design of 500 × 10, and that many Poisson responses."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, 10))
    return X, rng.poisson(np.exp(0.5 + rng.normal(size=(count, 10)) @ X.T / 6)).astype(float)


def with_ones(X):
    """The design in float64, with a first column for the intercept."""
    return np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)


def newton_step(kind: str, full, y, params, xp=np):
    """What to subtract from `params`. `xp` is NumPy or `jax.numpy`."""
    mean = 1 / (1 + xp.exp(-(full @ params))) if kind == "logistic" else xp.exp(full @ params)
    weights = mean * (1 - mean) if kind == "logistic" else mean
    return xp.linalg.solve((full.T * weights) @ full, (mean - y) @ full)


def optimum(kind: str, X, y):
    """The optimum to rounding, in float64."""
    params, full = np.zeros(1 + X.shape[1]), with_ones(X)
    for _ in range(50):
        step = newton_step(kind, full, y, params)
        params -= step
        if np.abs(step).max() < 1e-10:
            return params
    raise ArithmeticError("Newton's method did not find the reference answer.")


def with_intercept(model):
    return np.r_[model.intercept_, np.ravel(model.coef_)]


def scikit_learn_fit(kind: str, X, y, tolerance: float):
    from sklearn.linear_model import LogisticRegression, PoissonRegressor

    options = {"solver": "newton-cholesky", "tol": tolerance}
    is_renamed = "alpha" in LogisticRegression().get_params()  # since scikit-learn 1.10
    unpenalised = {"alpha": 0} if is_renamed else {"C": np.inf}
    model = (
        LogisticRegression(**unpenalised, **options)
        if kind == "logistic"
        else PoissonRegressor(alpha=0, **options)
    )
    return lambda: with_intercept(model.fit(X, y))
