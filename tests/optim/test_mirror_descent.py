import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from descent import descend
from numpy.testing import assert_allclose
from scipy import special

import jexpfam as jef
from jexpfam import families, optim

ON_SIMPLEX = pytest.mark.parametrize(
    "make",
    [
        optim.exponentiated_gradient,
        lambda rate: optim.mirror_descent(families.categorical(3), rate),
    ],
    ids=["exponentiated_gradient", "mirror_descent"],
)


@ON_SIMPLEX
def test_multiplicative_update(make):
    weights, target = np.array([[0.2, 0.3, 0.5], [0.0, 0.9, 0.1]]), np.array([0.6, 0.1, 0.3])
    # The gradient of a KL divergence is −inf at the weight of zero.
    path = descend(make(0.3), lambda w: jnp.log(w / target) + 9, weights, 5)
    for found in path:
        weights = weights ** (1 - 0.3) * target**0.3
        weights /= weights.sum(axis=1, keepdims=True)
        assert_allclose(found, weights, rtol=1e-12)


@ON_SIMPLEX
def test_in_float32_a_vanished_weight_grows_back_and_a_large_gradient_costs_no_precision(make):
    optimizer = make(1.0)

    def step(carry, gradient):
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        weights = optax.apply_updates(carry[0], updates)
        return (weights, state), weights

    # The first weight falls past 1e-30 and below the smallest float, 22 digits at a stroke.
    gradients = 128 + np.array([[50, 0, 0]] * 3 + [[0, 0, 0]] * 2000 + [[-50, 0, 0]] * 3, "f4")
    start = np.array([0.2, 0.3, 0.5], np.float32)
    path = jax.jit(lambda w: jax.lax.scan(step, (w, optimizer.init(w)), gradients)[1])(start)
    assert path.dtype == np.float32 and (path >= 0).all()
    assert 0 < path[0, 0] < 1e-7 and path[1000, 0] < 1e-30
    assert_allclose(path[-1], start, rtol=1e-3)


def test_it_is_natural_gradient_in_the_dual_parameters_even_where_steps_are_shortened():
    family, eta = families.normal(), np.array([[1.0, -0.5], [0.0, -0.01]])

    def loss(mu):
        return jnp.sum((mu - np.array([2.0, 9.0])) ** 2)

    natural = optim.natural_gradient(family, 0.05)
    expected = descend(natural, jax.grad(lambda eta: loss(jef.to_mean(family, eta))), eta, 6)
    found = descend(optim.mirror_descent(family, 0.05), jax.grad(loss), jef.to_mean(family, eta), 6)
    assert_allclose(found, jef.to_mean(family, expected), rtol=1e-8)
    assert eta[0, 1] + 0.05 * 2 * (9 - 2) > 0  # the plain first step would have left the domain


def test_an_optimizer_runs_in_the_dual_space():
    start, cost = np.array([0.2, 0.3, 0.5]), np.array([1.0, -2.0, 0.5])
    found = descend(optim.exponentiated_gradient(optax.adam(0.1)), lambda w: cost * w, start, 5)
    logits = descend(optax.adam(0.1), lambda z: cost * jax.nn.softmax(z), np.log(start), 5)
    assert_allclose(found, special.softmax(logits, axis=1), rtol=1e-12)


def test_a_family_of_three_functions():
    rayleigh = jef.Family(lambda x: x**2, jnp.log, lambda eta: -jnp.log(-2 * eta))
    path = descend(optim.mirror_descent(rayleigh, 0.05), lambda mu: mu - 3, 0.1, 400)
    assert_allclose(path[0], 1 / (1 / 0.1 + 0.05 * (0.1 - 3)))
    assert_allclose(path[-1], 3)


def test_refusals():
    with pytest.raises(ValueError, match="with a sum of 1"):
        optim.exponentiated_gradient(1.0).init(jnp.array([0.5, 0.6]))
    with pytest.raises(ValueError, match="not a scalar"):
        optim.exponentiated_gradient(1.0).init(1.0)
    with pytest.raises(ValueError, match="must be mean parameters"):
        optim.mirror_descent(families.poisson(), 1.0).init(-1.0)
    with pytest.raises(ValueError, match="its own mean"):
        optim.mirror_descent(families.binomial([2, 3]), 1.0).init(1.0)
