"""Limits of families, ends of supports, and inputs at the edge of what is allowed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jexpfam as jef
from jexpfam import Status, energy, families, optim


def test_one_trial_count_in_a_list_serves_every_row():
    assert_allclose(jef.fit(families.binomial([10]), [1, 2, 3]).natural_params, special.logit(0.2))


def test_no_trials_have_a_member():
    eta = jef.from_mean(families.binomial([0, 5, 0]), [0, 2, 1])
    assert_allclose(eta, [0, special.logit(0.4), np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_mean_of_zero_is_reproduced(dtype):
    @jax.jit
    def limits(family, x, zero):
        estimate = jef.fit(family, x)
        mean = jef.to_mean(family, estimate.natural_params)
        return estimate.status, estimate.log_likelihood, mean, jef.convex_dual(family, zero)

    cases = [(families.half_normal(), 0), (families.gamma_known_shape(1.0), 0)]
    if dtype == np.float32:
        cases = [(families.exponential(), 0), (families.laplace(3.0), 3), (families.pareto(2.0), 2)]
    for family, x in cases:
        status, log_likelihood, mean, dual = limits(family, np.full(2, x, dtype), dtype(0))
        assert status == Status.BOUNDARY and log_likelihood > 100
        assert 0 <= mean < 1e-25 and dual == np.inf


def test_one_factor_on_its_boundary_does_not_excuse_another():
    pair = jef.product(families.poisson(), families.exponential())
    assert_allclose(jef.from_mean(pair, [[0, -1], [0, 2]]), [[np.nan, np.nan], [-np.inf, -0.5]])


def test_a_certain_factor_excludes_exactly():
    coins, half = jef.product(families.bernoulli(), families.bernoulli()), np.log(0.5)
    assert_allclose(jef.log_prob_mean(coins, [1, 0.5], [[0, 0], [1, 0]]), [-np.inf, half])
    assert_allclose(jef.log_prob(coins, [np.inf, 0], [[0, 0], [1, 0]]), [-np.inf, half])
    means = np.array([[0.5, 0.5], [1, 0.5]])
    assert_allclose(jef.dual_divergence(coins, means, means[::-1]), [np.inf, -half])

    mixed = jef.product(families.bernoulli(), families.exponential())
    assert_allclose(jef.to_mean(mixed, [np.inf, -1]), [1, 1])
    assert_allclose(jef.convex_dual(mixed, [[1, 1], [1, 0]]), [-1, np.inf])


def test_a_declared_log_normal_has_no_density_at_zero():
    family = jef.Family(
        lambda x: jnp.stack([jnp.log(x), jnp.log(x) ** 2]),
        None,
        lambda eta: -((eta[0] + 1) ** 2) / (4 * eta[1]) - jnp.log(-eta[1] / np.pi) / 2,
        support=jef.supports.positive(),
    )
    x = [0.0, -1.0, 2.0]
    found = jef.log_prob(family, [[[-1, -0.5]], [[-1, 0.5]]], x)
    assert_allclose(found, [stats.lognorm.logpdf(x, 1), [np.nan] * 3])


@pytest.mark.slow
def test_the_mean_of_a_transform_onto_a_bounded_interval():
    squashed = jef.transform(families.normal(), jnp.tanh, jnp.arctanh)
    expected = stats.norm(1, 4).expect(np.tanh, epsabs=1e-12)
    assert_allclose(jef.mean(squashed, [1 / 16, -1 / 32]), expected, rtol=1e-7)


@pytest.mark.parametrize(
    "optimizer",
    [optim.exponentiated_gradient(1.0), optim.mirror_descent(families.categorical(2), 1.0)],
)
def test_mirror_descent_goes_on_from_changed_params(optimizer):
    params = jnp.array([[0.9, 0.1], [0.5, 0.5]])
    state = optimizer.init(np.full((2, 2), 0.5))
    updates, _ = jax.jit(optimizer.update)(np.log([[9, 1], [3, 1]]), state, params)
    assert_allclose(params + updates, [[0.5, 0.5], [0.25, 0.75]])


def test_any_two_rows_can_share_a_batch():
    def count_pairs(params, batch, key, pairs):
        return params, pairs.at[batch.min(), batch.max()].add(1)

    options = {"batch_size": 2, "num_epochs": 300, "state": jnp.zeros((4, 4))}
    result = optim.train(jax.random.key(0), count_pairs, 0.0, np.arange(4), optax.sgd(0), **options)
    assert_allclose(np.asarray(result.state)[np.triu_indices(4, 1)], 100, atol=30)


def test_machines_take_lists():
    assert energy.BoltzmannMachine([0, -1], [[0, 2], [2, 0]]).log_density([1, 1]) == 1
    restricted = energy.RestrictedBoltzmannMachine([0, -1], [1], [[2], [-3]])
    assert_allclose(restricted.log_density([1, 1]), np.log(2) - 1)
