"""Fits with no log partition: closed forms, known parameters, and the coverage of their errors."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from marks import slow_if
from numpy.testing import assert_allclose, assert_array_equal
from saved_objects import assert_same, globals_in
from scipy import stats

import jexpfam as jef
from jexpfam import energy, supports

pytestmark = pytest.mark.default_mode

SPINS, BITS = supports.finite([-1, 1]), supports.integers(0, 1)


def powers(x):
    return [x, x**2]


def chain_statistic(x):
    return [x.sum(), x[1:] @ x[:-1]]


def chains(rng, shape, coupling=0.4):
    flips = np.where(rng.random(shape) < 1 / (1 + np.exp(2 * coupling)), -1, 1)
    return np.cumprod(flips, axis=-1) * rng.choice([-1, 1], (*shape[:-1], 1))


@pytest.mark.parametrize(("loc", "scale"), [(3, 2), (2000, 1), (0, 1e15)])
def test_score_matching_of_a_normal_is_maximum_likelihood(loc, scale):
    x = np.random.default_rng(0).normal(loc, scale, 500)
    found = energy.score_matching(powers, x, supports.real())
    assert_allclose(found.natural_params, np.array([x.mean(), -0.5]) / x.var(), 1e-7)
    assert_allclose(
        found.std_errors[1], np.std((x - x.mean()) ** 2) / x.var() ** 2 / 2 / 500**0.5, 1e-4
    )
    assert_same(pickle.loads(pickle.dumps(found)), found)
    assert globals_in(pickle.dumps(found)) == {"jexpfam.restore"}


def test_a_power_whose_derivative_autodiff_loses_at_zero():
    x = np.array([0.0, 1.0, -2.0, 5.0])
    found = energy.score_matching(lambda x: x ** jnp.arange(1, 3), x, supports.real())
    assert_allclose(found.natural_params, np.array([x.mean(), -0.5]) / x.var())


# The call, the statistic, the support, draws of a shape, and the true parameters.
MODELS = {
    "gamma with a pole": (
        energy.score_matching,
        lambda x: [jnp.log(x), x],
        supports.positive(),
        lambda rng, shape: rng.gamma(0.5, 0.5, shape),
        [-0.5, -2],
    ),
    "half-normal below 3": (
        energy.score_matching,
        powers,
        supports.interval(-np.inf, 3),
        lambda rng, shape: 3 - abs(rng.normal(size=shape)),
        [3, -0.5],
    ),
    "truncated normal": (
        energy.score_matching,
        powers,
        supports.interval(-1, 2),
        lambda rng, shape: stats.truncnorm(-1, 2).rvs(shape, rng),
        [0, -0.5],
    ),
    "dirichlet": (
        energy.score_matching,
        jnp.log,
        supports.simplex(),
        lambda rng, shape: rng.dirichlet([0.7, 2, 3], shape),
        [-0.3, 1, 2],
    ),
    "sphere": (
        energy.score_matching,
        lambda x: x,
        supports.sphere(),
        lambda rng, shape: stats.vonmises_fisher([0.6, 0, -0.8], 5).rvs(shape, rng),
        [3, 0, -4],
    ),
    "ising": (
        energy.pseudo_likelihood,
        chain_statistic,
        SPINS,
        lambda rng, shape: chains(rng, (*shape, 6)),
        [0, 0.4],
    ),
}


@pytest.mark.parametrize("name", slow_if(lambda name: name != "ising", MODELS))
def test_intervals_cover_the_true_parameters(name):
    fit, statistic, support, draw, truth = MODELS[name]
    x = draw(np.random.default_rng(0), (400, 2000))
    found = jax.jit(jax.vmap(lambda x: fit(statistic, x, support)))(np.float32(x))
    z = (found.natural_params - np.array([truth])) / found.std_errors
    assert found.converged.all() and np.all(abs(z.mean(axis=0)) < 0.3)
    assert_allclose(np.mean(abs(z) < 1.96, axis=0), 0.95, atol=0.04)


def test_pseudo_likelihood_is_a_logistic_regression_with_rows_as_clusters():
    x = chains(np.random.default_rng(0), (300, 5))
    neighbours = np.pad(x[:, 1:], ((0, 0), (0, 1))) + np.pad(x[:, :-1], ((0, 0), (1, 0)))
    design = 2 * np.c_[np.ones(x.size), neighbours.ravel()]
    clusters = {"groups": np.repeat(np.arange(300), 5), "use_correction": False}
    wanted = sm.Logit(x.ravel() > 0, design).fit(disp=0, cov_type="cluster", cov_kwds=clusters)
    found = energy.pseudo_likelihood(chain_statistic, pd.DataFrame(x), SPINS)
    assert_allclose(found.natural_params, wanted.params, 1e-8)
    assert_allclose(found.covariance, wanted.cov_params(), 1e-6)


@pytest.mark.slow
def test_a_hundred_spins_with_their_own_couplings_in_and_out_of_jit():
    def fit(x):
        return energy.pseudo_likelihood(lambda x: {"h": x, "J": x[1:] * x[:-1]}, x, SPINS)

    x = chains(np.random.default_rng(0), (1000, 100))
    found, traced = fit(x), jax.jit(fit)(x)
    z = (found.natural_params - np.repeat([0.4, 0], [99, 100])) / found.std_errors
    assert abs(z.mean()) < 0.3 and 0.85 < z.std() < 1.15
    assert_array_equal(found.structured_params["J"], found.natural_params[:99])
    assert_allclose(traced.natural_params, found.natural_params, atol=1e-6)
    assert_allclose(traced.std_errors, found.std_errors, 1e-5)


@pytest.mark.slow
def test_colours_that_index_a_table_and_one_that_the_others_fix():
    x = np.random.default_rng(0).choice(3, (200, 2, 2), p=[0.2, 0.3, 0.5])
    with pytest.warns(UserWarning, match=r"do not identify the statistics at \[2\]"):
        found = energy.pseudo_likelihood(
            lambda x: jnp.eye(3)[x].sum((0, 1)), x, supports.integers(0, 2)
        )
    counts = np.bincount(x.ravel())
    assert_allclose(found.natural_params, np.log(counts / counts[2]), 1e-8)
    assert_array_equal(np.isnan(found.std_errors), [False, False, True])


@pytest.mark.slow
def test_statistics_that_are_constant_on_the_sphere():
    x = stats.uniform_direction(3).rvs(300, np.random.default_rng(0))
    with pytest.warns(UserWarning, match="do not identify"):
        found = energy.score_matching(lambda x: jnp.append(x @ x, x**2), x, supports.sphere())
    assert_array_equal(found.aliased, [True, False, False, True])


@pytest.mark.slow
def test_weights_repeat_rows_and_derivatives_reach_the_data():
    x, weights = np.array([1.0, np.nan, 2.0, 7.0]), np.array([2, 0, 1, 3])
    found = energy.score_matching(powers, x, supports.positive(), weights=weights)
    wanted = energy.score_matching(powers, np.repeat(x, weights), supports.positive())
    assert_allclose(found.natural_params, wanted.natural_params, 1e-9)
    assert_allclose(found.covariance, wanted.covariance, 1e-8)

    x = jnp.array([1.0, 0.0, 2.0, 7.0])
    slope = jax.grad(lambda x: energy.score_matching(powers, x, supports.real()).natural_params[1])
    assert_allclose(jax.jit(slope)(x), jax.grad(lambda x: -0.5 / x.var())(x), 1e-5)

    def tilted(by):
        bits = [[0, 1], [1, 1], [0, 0]]
        return energy.pseudo_likelihood(jnp.sum, bits, BITS, lambda x: by * x.sum()).natural_params

    assert_allclose(jax.jit(jax.value_and_grad(tilted))(2.0), [-2, -1], 1e-6)


@pytest.mark.slow
def test_what_has_no_estimate_or_no_errors():
    rng = np.random.default_rng(0)
    with pytest.warns(jef.ConvergenceWarning, match="BOUNDARY"):
        energy.pseudo_likelihood(lambda x: x, np.c_[np.ones(50), rng.choice([-1, 1], 50)], SPINS)
    with pytest.warns(jef.ConvergenceWarning, match="BOUNDARY"):
        energy.score_matching(powers, np.ones(5), supports.real())
    with pytest.warns(jef.ConvergenceWarning, match="kink"):
        assert np.isnan(
            energy.score_matching(jnp.abs, rng.laplace(size=99), supports.real()).natural_params
        )
    with pytest.warns(jef.ConvergenceWarning, match="A step"):
        energy.score_matching(powers, rng.normal(size=99), supports.real(), lambda x: x > 0)
    single = energy.pseudo_likelihood(chain_statistic, chains(rng, (1, 2000)), SPINS)
    assert abs(single.natural_params[1] - 0.4) < 0.1 and np.isnan(single.std_errors).all()


def test_refusals():
    with pytest.raises(ValueError, match=r"row 1.*\[-1.0, 1.0\]"):
        energy.pseudo_likelihood(jnp.sum, [[1, 1], [0, 1]], SPINS)
    with pytest.raises(ValueError, match="use `pseudo_likelihood`"):
        energy.score_matching(powers, [1, 2], supports.integers())
    with pytest.raises(ValueError, match="use `score_matching`"):
        energy.pseudo_likelihood(powers, [1, 2], supports.real())
    with pytest.raises(ValueError, match="at most 8192"):
        energy.pseudo_likelihood(lambda x: jnp.outer(x, x), np.ones((2, 100)), SPINS)
    with pytest.raises(ValueError, match="not negative"):
        energy.score_matching(powers, [1, 2], supports.real(), weights=[1, -1])
