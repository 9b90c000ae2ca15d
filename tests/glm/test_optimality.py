"""A penalised fit that has converged meets the optimality conditions."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import Lasso

from jexpfam import glm
from jexpfam.glm._solving import _penalty

RESPONSES = [
    (glm.gaussian(), lambda z: z, lambda rng, mean: rng.normal(mean)),
    (glm.binomial(), expit, lambda rng, mean: rng.binomial(1, mean)),
    (glm.poisson(), np.exp, lambda rng, mean: rng.poisson(mean)),
]
COLUMNS = [
    lambda rng, X: X,
    lambda rng, X: X + 3 * rng.normal(size=(len(X), 1)),
    lambda rng, X: 1.0 * (X > 0.5),
    lambda rng, X: np.tile(X[:, ::2], 2),
    lambda rng, X: 100 + X * 10 ** rng.uniform(-1, 1, X.shape[1]),
]


def problem(seed, shape, least=1e-4):
    rng, (response, mean, draw) = np.random.default_rng(seed), RESPONSES[seed % 3]
    X = rng.normal(size=shape)
    y, X = 1.0 * draw(rng, mean(X[:, :4].sum(axis=1) / 2)), COLUMNS[seed % 5](rng, X)
    largest = abs(X.T @ (y - y.mean())).max() / len(y)
    l1 = largest * least ** rng.random() * rng.uniform(0.5, 2, shape[1])
    l1, l2 = [(l1, 0.0), (l1, 0.0), (l1, 0.01), (0 * l1, 0.01)][seed % 4]
    return response, mean, X, y, l1, l2


def violation(params, mean, X, y, l1, l2):
    """The least subgradient, in units of the columns' and the response's spread."""
    params = np.asarray(params, float)
    coef, residual = params[1:], mean(params[0] + X @ params[1:]) - y
    slope = (X - X.mean(axis=0)).T @ residual / len(y) + l2 * coef
    excess = np.where(coef == 0, abs(slope) - l1, abs(slope + l1 * np.sign(coef)))
    return max((excess / np.maximum(X.std(axis=0), 0.1)).max(), abs(residual.mean())) / y.std()


@pytest.mark.default_mode
@pytest.mark.parametrize("shape", [(20, 60), (30, 30), (80, 12)])
def test_every_penalty_is_optimal_on_the_host(shape):
    for seed in range(60):
        response, mean, X, y, l1, l2 = problem(seed, shape)
        fit = glm.fit(response, X, y, l1=l1, l2=l2, cov_type=None)
        assert fit.converged and violation(fit.params, mean, X, y, l1, l2) < 1e-8, seed


@pytest.mark.slow
@pytest.mark.default_mode
def test_and_traced_in_float32():
    fit = jax.jit(lambda *given, l1, l2: glm.fit(*given, l1=l1, l2=l2, cov_type=None))
    for seed in range(60):
        response, mean, X, y, l1, l2 = problem(seed, (20, 60), least=1e-3)
        result = fit(response, X := np.float32(X), y, l1=l1, l2=l2)
        assert result.converged and violation(result.params, mean, 1.0 * X, y, l1, l2) < 1e-3, seed


def wide(count):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(20, 60))
    return X, X[:, :5].sum(axis=1) + rng.normal(size=(count, 20))


def test_one_and_many_wide_fits_are_scikit_learns():
    X, Y = wide(16)
    expected = Lasso(0.006, tol=1e-13, max_iter=10**7).fit(X, Y.T).coef_
    assert_allclose(glm.fit(glm.gaussian(), X, Y[0], l1=0.006).coef, expected[0], atol=1e-7)
    fits = glm.fit_many(glm.gaussian(), X, Y, l1=0.006, cov_type=None)
    assert_allclose(fits.coef, expected, atol=1e-7)


def test_a_step_that_goes_nowhere_is_not_convergence(monkeypatch):
    monkeypatch.setattr(_penalty, "lasso_step", lambda hessian, gradient, *_: 0 * gradient)
    X, Y = wide(1)
    with pytest.warns(UserWarning, match="MAX_STEPS"):
        glm.fit(glm.gaussian(), X, Y[0], l1=0.006)
