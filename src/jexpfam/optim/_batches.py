"""Shuffled minibatches that leave sharded rows where they are."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics.tracing._sharding import is_sharded


def unshuffled_order(data: Any, num_rows: int, batch_size: int) -> Array:
    """Positions to shuffle, `(num_runs, length)`, within equal runs of consecutive rows.

    Unsharded data are one run. Data on a mesh are `gcd(num_rows, batch_size)` runs, and a batch
    takes equally from each. A device then draws from its own rows, however many devices there are.
    """
    on_mesh = any(map(is_sharded, jax.tree.leaves(data)))
    num_runs = math.gcd(num_rows, batch_size) if on_mesh else 1
    length = num_rows // num_runs
    return jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (num_runs, length))


def take_batch(data: Any, order: Array, step: Array | int, batch_size: int, size: int) -> Any:
    """The first `size` rows of batch number `step`."""
    num_runs, length = order.shape
    if size == order.size:
        return data
    start = step * (batch_size // num_runs)
    positions = jax.lax.dynamic_slice_in_dim(order, start, size // num_runs, axis=1)

    def take(rows: Array) -> Array:
        num_devices = jax.typeof(rows).sharding.mesh.size
        if num_devices > 1 and num_runs % num_devices == 0:
            runs = rows.reshape(num_runs, length, *rows.shape[1:])
            return jax.vmap(_pick)(runs, positions).reshape(size, *rows.shape[1:])
        offsets = length * jnp.arange(num_runs, dtype=positions.dtype)
        return _pick(rows, (offsets[:, None] + positions).reshape(-1))

    return jax.tree.map(take, data)


def _pick(rows: Array, index: Array) -> Array:
    return rows.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
