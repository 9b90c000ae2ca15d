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


@pytest.mark.default_mode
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
    plain = eta - 0.05 * jax.grad(loss)(jef.to_mean(family, eta))
    assert plain[0, 1] > 0 > expected[0, 0, 1]  # the first step was shortened


def test_an_optimizer_runs_in_the_dual_space():
    start, cost = np.array([0.2, 0.3, 0.5]), np.array([1.0, -2.0, 0.5])
    found = descend(optim.exponentiated_gradient(optax.adam(0.1)), lambda w: cost * w, start, 5)
    logits = descend(optax.adam(0.1), lambda z: cost * jax.nn.softmax(z), np.log(start), 5)
    assert_allclose(found, special.softmax(logits, axis=1), rtol=1e-12)


BACKTRACKING = optax.scale_by_backtracking_linesearch(10, store_grad=True)


def search(optimizer, loss, start, target, num_steps):
    """The last iterate of the loop that optax recommends for a line search."""

    def step(carry, _):
        mu, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(mu, state=state, target=target)
        extra = {"value": value, "grad": grad, "value_fn": loss, "target": target}
        updates, state = optimizer.update(grad, state, mu, **extra)
        return (optax.apply_updates(mu, updates), state), None

    return jax.lax.scan(step, (start, optimizer.init(start)), length=num_steps)[0][0]


def cross_entropy(weights, target):
    """Its gradient is −1 at the optimum, and NaN at a weight of zero."""
    return -jnp.sum(jnp.where(target > 0, target * jnp.log(weights), 0))


def squared_error(mu, target):
    return jnp.sum((mu - target) ** 2)


@pytest.mark.default_mode
@ON_SIMPLEX
@pytest.mark.parametrize(
    "inner",
    [
        optax.lbfgs(),
        pytest.param(optax.chain(optax.sgd(1.0), BACKTRACKING), marks=pytest.mark.slow),
    ],
    ids=["lbfgs", "backtracking"],
)
def test_a_line_search_finds_the_optimum_on_the_simplex(make, inner):
    start, target = np.float32([[[0.7, 0.2, 0.1], [0, 0.9, 0.1]], [[0.2, 0.3, 0.5], [0, 0.3, 0.7]]])
    assert_allclose(search(make(inner), cross_entropy, start, target, 60), target, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inner", "scale"),
    [(optax.lbfgs(), 1), (optax.chain(optax.sgd(1.0), BACKTRACKING), 100)],
    ids=["lbfgs", "backtracking"],
)
def test_a_line_search_turns_back_from_outside_the_domain(inner, scale):
    # At the larger scale, all that the first searches try is outside.
    start, target = scale * np.array([[0.3, 5.0, 9.0, 1.0], [4.0, 0.2, 3.0, 8.0]])
    optimizer = optim.mirror_descent(families.exponential(), inner)
    found = jax.vmap(lambda *ends: search(optimizer, squared_error, *ends, 100))(start, target)
    assert_allclose(found, target, rtol=1e-4)


@pytest.mark.parametrize("remembers", [False, True])
def test_a_search_keeps_the_mirror_direction_unless_the_optimizer_has_a_memory(remembers):
    start, target = np.array([0.7, 0.2, 0.1]), np.array([0.2, 0.3, 0.5])
    inner = optax.chain(optax.sgd(0.1, momentum=0.5 if remembers else None), BACKTRACKING)
    found = search(optim.exponentiated_gradient(inner), cross_entropy, start, target, 1)
    gradient = start - target if remembers else -target / start
    assert_allclose(found, special.softmax(np.log(start) - 0.1 * gradient))


@pytest.mark.slow
def test_train_offers_a_search_the_dual_loss_and_leaves_adam_alone():
    start, target = np.array([0.7, 0.2, 0.1]), np.array([0.2, 0.3, 0.5])

    def loss_fn(weights, batch, key):
        return squared_error(weights["w"], batch[0])

    def run(inner):
        optimizer, options = (
            optim.exponentiated_gradient(inner),
            {"batch_size": 1, "num_epochs": 30},
        )
        key = jax.random.key(0)
        return optim.train(key, loss_fn, {"w": start}, target[None], optimizer, **options).params

    assert_allclose(run(optax.lbfgs())["w"], target, atol=1e-8)
    adam = optax.adam(0.1)
    path = descend(optim.exponentiated_gradient(adam), lambda w: 2 * (w - target), start, 30)
    assert_allclose(run(adam)["w"], path[-1], rtol=1e-10)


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
