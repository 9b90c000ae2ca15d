"""What every transformation owes to optax."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from descent import descend, first_update
from numpy.testing import assert_allclose

from jexpfam import families, optim

FAMILY = families.bernoulli()
# Valid as natural parameters, as means and as points of a simplex.
PARAMS = {"a": np.array([0.25, 0.75], np.float32), "b": (np.array([[0.5, 0.5]], np.float32),)}
GRADIENT = jax.tree.map(lambda p: p * np.float32([1, -2]), PARAMS)
EXTRA = {"batch": np.float32(2.0), "unused": 1.0}


def model(params, batch):
    return batch * jnp.concatenate([params["a"], params["b"][0][0]])


def product(params, v):
    return jax.tree.map(lambda p, v: (1 + p**2) * v, params, v)


MAKERS = {
    "natural_gradient": lambda rate: optim.natural_gradient(FAMILY, rate, damping=0.1),
    "model_natural_gradient": lambda rate: optim.model_natural_gradient(FAMILY, model, rate),
    "mirror_descent": lambda rate: optim.mirror_descent(FAMILY, rate),
    "exponentiated_gradient": lambda rate: optim.exponentiated_gradient(rate),
    "scale_by_inverse_fisher": lambda rate: optax.chain(
        optax.scale_by_learning_rate(rate), optim.scale_by_inverse_fisher(product, solver="cg")
    ),
    "keep_in_domain": lambda rate: optax.chain(optax.sgd(rate), optim.keep_in_domain(FAMILY)),
}
EACH = pytest.mark.parametrize("name", MAKERS)


def eager_steps(optimizer, num_steps, params=PARAMS):
    state = optimizer.init(params)
    for _ in range(num_steps):
        updates, new_state = optimizer.update(GRADIENT, state, params, **EXTRA)
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
        chex.assert_trees_all_equal_shapes_and_dtypes(new_state, state)
        params, state = optax.apply_updates(params, updates), new_state
    return params


@EACH
def test_chain_schedule_and_injection_agree_with_a_plain_rate(name):
    make = MAKERS[name]
    expected = eager_steps(make(0.2), 2, eager_steps(make(0.1), 1))
    assert not np.allclose(expected["a"], PARAMS["a"], atol=0.01)

    def schedule(count):
        return jnp.where(count < 1, np.float64(0.1), 0.2)

    for optimizer in (
        make(schedule),
        optax.inject_hyperparams(make)(schedule),
        optax.chain(optax.scale_by_schedule(schedule), make(1.0)),
    ):
        chex.assert_trees_all_close(eager_steps(optimizer, 3), expected, rtol=1e-5)


@EACH
def test_scan_and_vmap_over_float64_rates_agree_with_eager_float32_steps(name):
    make, rates = MAKERS[name], np.array([0.1, 0.3])
    paths = jax.vmap(lambda rate: descend(make(rate), lambda _: GRADIENT, PARAMS, 2, **EXTRA))(
        rates
    )
    for lane, rate in enumerate(rates):
        found = jax.tree.map(lambda path, lane=lane: np.asarray(path)[lane, -1], paths)
        chex.assert_trees_all_equal_dtypes(found, PARAMS)
        chex.assert_trees_all_close(found, eager_steps(make(float(rate)), 2), rtol=1e-5)


@EACH
def test_missing_params_is_a_clear_error(name):
    optimizer = MAKERS[name](0.1)
    with pytest.raises(ValueError, match=f"`{name}` needs the current `params`"):
        optimizer.update(GRADIENT, optimizer.init(PARAMS), **EXTRA)


@EACH
def test_a_nan_gradient_is_not_hidden(name):
    gradient = jax.tree.map(lambda g: g * np.float32([np.nan, 1]), GRADIENT)
    assert np.isnan(first_update(MAKERS[name](0.1), gradient, PARAMS, **EXTRA)["a"][0])


@EACH
def test_a_repeated_eager_step_compiles_nothing(name, caplog):
    eager_steps(MAKERS[name](0.1), 2)
    with jax.log_compiles():
        eager_steps(MAKERS[name](0.3), 2)
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 0)()
        assert "Compiling" in caplog.text, "the log no longer shows what is compiled"


def test_every_number_of_the_factories_can_be_injected():
    inject = optax.inject_hyperparams
    for injected, name in (
        (inject(optim.natural_gradient)(FAMILY, 0.1, 0.1), "natural_gradient"),
        (
            inject(optim.model_natural_gradient, static_args="natural_fn")(FAMILY, model, 0.1),
            "model_natural_gradient",
        ),
    ):
        found = descend(injected, lambda _: GRADIENT, PARAMS, 1, **EXTRA)
        assert_allclose(found["a"][0], eager_steps(MAKERS[name](0.1), 1)["a"], rtol=1e-5)


@pytest.mark.parametrize("name", MAKERS)
def test_training_lowers_for_accelerators(name):
    def loss_fn(params, batch, key):
        return jnp.mean(model(params, batch) ** 2)

    def run(key, params, data):
        options = {"batch_size": 4, "num_epochs": 2}
        return optim.train(key, loss_fn, params, data, MAKERS[name](0.1), **options).params

    inputs, run = (jax.random.key(0), PARAMS, np.ones((8, 1), np.float32)), jax.jit(run)
    on_tpu, on_gpu = (
        jax.export.export(run, platforms=[name])(*inputs).mlir_module() for name in ("tpu", "cuda")
    )
    text = on_tpu + on_gpu
    assert "callback" not in text
    # Python's numbers enter as float64 constants, but nothing may be computed from them as such.
    on_doubles = set(re.findall(r"= \"?(?:stablehlo|chlo)\.(\w+).*f64>", on_tpu))
    assert on_doubles <= {"constant", "convert", "broadcast_in_dim", "select", "while"}
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert all("HIGHEST" in line for line in products)
    assert products or name != "model_natural_gradient"
