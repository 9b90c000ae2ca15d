"""Run by `test_train.py` on four simulated devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding

import jexpfam as jef

NUM_ROWS = 4000
FAMILY = jef.families.poisson()


def natural_fn(params, batch):
    return batch[0] @ params


def loss_fn(params, batch, key):
    return jnp.mean(jnp.exp(natural_fn(params, batch)) - batch[1] * natural_fn(params, batch))


def check(optimizer, batch_size, is_local):
    @jax.jit
    def run(data):
        options = {"batch_size": batch_size, "num_epochs": 2}
        start = jnp.zeros(7)
        result = jef.optim.train(jax.random.key(0), loss_fn, start, data, optimizer, **options)
        return result.params, result.losses

    rng = np.random.default_rng(0)
    data = rng.normal(size=(NUM_ROWS, 7)), rng.poisson(1.0, NUM_ROWS).astype(float)
    # Local batches are stratified on any mesh, even one whose devices each hold all the rows.
    copied = NamedSharding(jax.make_mesh((2,), ("rows",), (AxisType.Auto,)), jax.P())
    expected = run(jax.device_put(data, copied) if is_local else data)
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("rows",), (axis_type,))
        sharded = jax.device_put(data, NamedSharding(mesh, jax.P("rows")))
        compiled = run.lower(sharded).compile()
        for found, wanted in zip(compiled(sharded), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12)
        text = compiled.as_text()
        sizes = [
            np.prod(list(map(int, s.split(",")))) for s in re.findall(r"f64\[([\d,]+)\]", text)
        ]
        assert max(sizes) == NUM_ROWS * 7 // 4, "a device holds more than its own rows"
        moves = re.findall(r"= (.*f64.*) (?:all-gather|all-to-all|all-reduce)\(", text)
        assert moves
        assert is_local != any(f"[{batch_size}," in move for move in moves), moves


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    assert jax.device_count() == 4
    check(jef.optim.model_natural_gradient(FAMILY, natural_fn, 0.5), 200, is_local=True)
    check(optax.adam(0.01), 333, is_local=False)
