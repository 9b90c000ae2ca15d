import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jexpfam as jef
from jexpfam import optim

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 3))
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=50)


def squared_error(params, batch, key):
    return jnp.mean((batch[0] @ params - batch[1]) ** 2)


@pytest.mark.parametrize(
    ("num_rows", "batch_size", "sizes"), [(23, 10, [10, 10, 3]), (20, 8, [8, 8, 4])]
)
def test_each_epoch_uses_every_row_once_in_a_new_order(num_rows, batch_size, sizes):
    def record(params, batch, key, state):
        count, seen, noise = state
        seen = seen.at[count, batch["row"]].add(1)
        return params * len(batch["row"]), (
            count + 1,
            seen,
            noise.at[count].set(jax.random.uniform(key)),
        )

    state = 0, jnp.zeros((6, num_rows), int), jnp.zeros(6)
    data = {"row": pd.Series(range(num_rows))}
    options = {"batch_size": batch_size, "num_epochs": 2, "state": state}
    result = optim.train(KEY, record, 1.0, data, optax.sgd(0.0), **options)
    seen = np.asarray(result.state[1]).reshape(2, 3, num_rows)
    assert_array_equal(seen.sum(axis=1), 1)
    assert_array_equal(seen.sum(axis=2), [sizes, sizes])
    assert (seen[0] != seen[1]).any() and not seen[0, 0, :batch_size].all()
    assert len(np.unique(result.state[2])) == 6
    assert_array_equal(result.losses, sizes * 2)
    assert_allclose(result.epoch_losses, np.average(sizes, weights=sizes))
    assert result.converged and result.num_steps == 6
    assert "status=CONVERGED, num_steps=6" in repr(result)


def test_full_batches_equal_a_plain_loop_and_can_be_resumed_without_compiling(caplog):
    optimizer, params = optax.sgd(0.1, momentum=0.9), np.zeros(3)
    options = {"batch_size": 1000, "num_epochs": 3}
    data = pd.DataFrame(X), Y.tolist()
    first = optim.train(KEY, squared_error, params, data, optimizer, **options)
    with jax.log_compiles():
        options["opt_state"] = first.opt_state
        second = optim.train(KEY, squared_error, first.params, data, optimizer, **options)
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 0)()
        assert "Compiling" in caplog.text, "the log no longer shows what is compiled"
    velocity = 0
    for _ in range(6):
        velocity = 0.9 * velocity + 2 * X.T @ (X @ params - Y) / 50
        params = params - 0.1 * velocity
    assert_allclose(second.params, params)


def test_an_optimizer_with_a_line_search():
    options = {"batch_size": 50, "num_epochs": 15}
    result = optim.train(KEY, squared_error, np.zeros(3), (X, Y), optax.lbfgs(), **options)
    assert_allclose(result.params, np.linalg.lstsq(X, Y)[0], atol=1e-6)


@pytest.mark.parametrize(
    "accumulate",
    [
        lambda inner: optax.MultiSteps(inner, 2),
        lambda inner: optax.MultiSteps(
            optax.chain(optax.zero_nans(), inner), 2
        ).gradient_transformation(),
    ],
    ids=["object", "transformation"],
)
def test_gradient_accumulation_passes_the_extra_arguments_on(accumulate):
    def per_row(updates, state, params=None, *, batch, **_):
        return updates / len(batch[1]), state

    inner = optax.chain(
        optax.GradientTransformationExtraArgs(optax.init_empty_state, per_row), optax.sgd(2.5)
    )
    options = {"batch_size": 25, "num_epochs": 1}
    result = optim.train(KEY, squared_error, np.zeros(3), (X, Y), accumulate(inner), **options)
    assert_allclose(result.params, 0.1 * 2 * X.T @ Y / 50, rtol=1e-6)


def test_gradient_accumulation_around_an_optimizer_that_takes_no_extra_arguments():
    optimizer, options = optax.MultiSteps(optax.scale(-0.1), 2), {"batch_size": 25, "num_epochs": 1}
    result = optim.train(KEY, squared_error, np.zeros(3), (X, Y), optimizer, **options)
    assert_allclose(result.params, 0.1 * 2 * X.T @ Y / 50, rtol=1e-6)


def log_loss(params, batch, key):
    """Has the gradient 1, and is NaN below zero."""
    return params + 0 * jnp.log(jax.lax.stop_gradient(params))


@pytest.mark.parametrize("num_epochs", [1, 4])
def test_a_non_finite_loss_keeps_the_last_good_parameters_even_after_the_last_step(num_epochs):
    options = {"batch_size": 1, "num_epochs": num_epochs}
    with pytest.warns(jef.ConvergenceWarning, match="NON_FINITE.*after 2 steps"):
        result = optim.train(KEY, log_loss, 2.5, [0, 0, 0], optax.sgd(lambda _: 1.0), **options)
    assert result.status == jef.Status.NON_FINITE and result.params == 0.5
    assert optax.tree.get(result.opt_state, "count") == result.num_steps == 2
    assert_array_equal(result.losses, [2.5, 1.5, 0.5] + [np.nan] * 3 * (num_epochs - 1))


def test_a_non_finite_gradient_stops_it_too():
    with pytest.warns(jef.ConvergenceWarning):
        result = optim.train(
            KEY, lambda p, *_: jnp.sqrt(p), 1.0, [0], optax.sgd(2.0), batch_size=1, num_epochs=3
        )
    assert result.params == 0 and result.num_steps == 1


def test_vmap_over_rates_with_one_progress_bar_and_a_status_for_each(capsys):
    def run(rate, progress):
        options = {"batch_size": 16, "num_epochs": 60, "progress": progress}
        return optim.train(KEY, squared_error, np.zeros(3), (X, Y), optax.sgd(rate), **options)

    both = jax.block_until_ready(jax.vmap(lambda rate: run(rate, True))(np.array([0.01, 1e3])))
    jax.effects_barrier()
    shown = capsys.readouterr().err
    assert "240/240" in shown and shown.count("\n") == 1
    assert both.status.tolist() == [jef.Status.CONVERGED, jef.Status.NON_FINITE]
    assert np.isfinite(both.params).all()
    assert_allclose(both.params[0], run(0.01, False).params)
    assert not capsys.readouterr().err


def test_training_is_differentiable():
    def final(rate):
        options = {"batch_size": 1, "num_epochs": 3}
        return optim.train(KEY, lambda p, *_: p**2 / 2, 1.0, [0], optax.sgd(rate), **options).params

    assert_allclose(jax.grad(final)(0.1), -3 * 0.9**2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": (X, Y[:-1])}, ValueError, r"same number of rows.*`data\[1\]` \(49,\)"),
        ({"data": (X[:0], Y[:0])}, ValueError, "at least one"),
        ({"data": ["a", "b"]}, ValueError, "must hold numbers"),
        ({"batch_size": 0}, ValueError, "`batch_size` must be at least 1"),
        ({"num_epochs": 1.5}, TypeError, "`num_epochs`.*int"),
        ({"optimizer": optax.adam}, TypeError, "must be an optax optimizer"),
        ({"loss_fn": lambda p, batch: 0.0}, TypeError, r"function of `\(params, batch, key\)`"),
        ({"state": 0.0}, TypeError, r"function of `\(params, batch, key, state\)`"),
        ({"loss_fn": lambda p, batch, key: batch[0] @ p}, ValueError, "must return a scalar"),
    ],
)
def test_refusals(change, error, message):
    valid = {"loss_fn": squared_error, "params": np.zeros(3), "data": (X, Y)}
    valid |= {"optimizer": optax.sgd(0.1), "batch_size": 10, "num_epochs": 1}
    with pytest.raises(error, match=message):
        optim.train(KEY, **valid | change)


@pytest.mark.slow
def test_sharded_rows():
    script = Path(__file__).with_name("sharded_training.py")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Network(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    columns: jax.Array


def test_an_equinox_model_is_trained_whole():
    model = Network(eqx.nn.MLP(2, "scalar", 4, 1, key=KEY), eqx.nn.Dropout(0.1), jnp.array([0, 2]))
    start = {"model": model, "shift": 0}

    def loss(params, batch, key):
        model = params["model"]
        inputs = model.dropout(batch[0][:, model.columns], key=KEY)
        return jnp.mean((jax.vmap(model.mlp)(inputs) + params["shift"] - batch[1]) ** 2)

    data = np.tile(X[:1], (4, 1)), np.ones(4)
    result = optim.train(KEY, loss, start, data, optax.sgd(0.1), batch_size=4, num_epochs=1)
    start["shift"] = jnp.zeros(())
    gradient = eqx.filter_jit(eqx.filter_grad(loss))(start, data, KEY)
    expected = eqx.apply_updates(start, jax.tree.map(lambda slope: -0.1 * slope, gradient))
    assert eqx.tree_equal(result.params, expected, rtol=1e-12)
    assert result.params["model"].dropout.p == 0.1 and result.params["shift"] != 0
    with pytest.raises(TypeError, match="no numbers to train"):
        optim.train(KEY, loss, object(), data, optax.sgd(0.1), batch_size=4, num_epochs=1)


def test_a_list_of_rows_is_one_array_even_if_a_later_row_is_an_array():
    def total(params, batch, key):
        return params + batch[:, 0].sum()

    rows = [[1.0, 2.0, 3.0], np.array([3.0, 4.0, 5.0])]
    result = optim.train(KEY, total, 0.0, rows, optax.sgd(0.0), batch_size=2, num_epochs=1)
    assert_array_equal(result.losses, [4.0])


def test_complex_parameters_descend():
    def loss_fn(z, batch, key):
        return abs(z - (1 + 2j)) ** 2

    result = optim.train(KEY, loss_fn, 0j, Y, optax.sgd(0.25), batch_size=50, num_epochs=40)
    assert_allclose(result.params, 1 + 2j)


@pytest.mark.parametrize("is_opaque", [False, True])
def test_sharpness_aware_steps_equal_a_plain_loop(is_opaque):
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05), opaque_mode=is_opaque)
    gradient = jax.grad(lambda params, _=0: squared_error(params, (X, Y), None))
    params, state = jnp.zeros(3), sam.init(jnp.zeros(3))
    for _ in range(4):
        updates, state = sam.update(gradient(params), state, params, grad_fn=gradient)
        params += updates
    result = optim.train(KEY, squared_error, jnp.zeros(3), (X, Y), sam, batch_size=50, num_epochs=4)
    assert_allclose(result.params, params)


def test_lookahead_takes_plain_parameters_or_a_pair():
    def train(params):
        ahead = optax.lookahead(optax.sgd(0.1), 2, 0.5)
        return optim.train(KEY, squared_error, params, (X, Y), ahead, batch_size=50, num_epochs=3)

    fast = jnp.zeros(3)
    for _ in range(2):
        fast -= 0.1 * jax.grad(squared_error)(fast, (X, Y), None)
    assert_allclose(train(jnp.zeros(3)).params, fast / 2)
    pair = train(optax.LookaheadParams.init_synced(jnp.zeros(3))).params
    assert_allclose(pair.slow, fast / 2)
    assert_allclose(pair.fast, fast / 2 - 0.1 * jax.grad(squared_error)(fast / 2, (X, Y), None))


def test_an_optimizer_may_skip_a_batch_that_is_not_finite():
    def loss_fn(centre, batch, key, total):
        return jnp.mean((batch - centre) ** 2), total + batch.sum()

    def train(data):
        skipping, options = (
            optax.apply_if_finite(optax.sgd(0.5), 5),
            {"batch_size": 1, "num_epochs": 3},
        )
        return optim.train(KEY, loss_fn, 0.0, data, skipping, state=jnp.zeros(()), **options)

    result = train([np.nan, 2.0, 2.0])
    # The batch that checks the end is not finite either, so the result is from one step earlier.
    assert result.converged and result.params == 2 and result.state == 10
    assert_array_equal(result.epoch_losses, [2, 0, 0])
    with pytest.warns(jef.ConvergenceWarning):
        assert not train([np.nan] * 3).converged
    stuck, options = optax.apply_if_finite(optax.sgd(0.1), 99), {"batch_size": 25, "num_epochs": 9}
    with pytest.warns(jef.ConvergenceWarning):  # the loss is finite, and its gradient never is
        optim.train(KEY, lambda w, batch, key: jnp.sqrt(w**2), 0.0, Y, stuck, **options)
