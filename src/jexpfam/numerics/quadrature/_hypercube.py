"""Sums over all of {0, 1}ⁿ in bounded memory, derivatives included."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics.special._elementary import log_sum_exp


def bits(index: Array, num_units: int, dtype: Any) -> Array:
    """The corners with these numbers, of shape `index.shape + (num_units,)`."""
    return ((index[..., None] >> jnp.arange(num_units, dtype=index.dtype)) & 1).astype(dtype)


def map_corners(
    function: Callable[[Array], Array], num_units: int, dtype: Any, block_size: int
) -> Array:
    """Apply `function` to each block of corners, `(block_size, num_units)`, one after another.

    `block_size` must be a power of two. A derivative recomputes each block instead of storing it.
    """
    block_size = min(block_size, 2**num_units)

    def block(first: Array) -> Array:
        return function(bits(first + jnp.arange(block_size, dtype=jnp.int32), num_units, dtype))

    firsts = jnp.arange(0, 2**num_units, block_size, dtype=jnp.int32)
    if len(firsts) == 1:
        return block(firsts[0])[None]
    return jax.lax.map(jax.checkpoint(block, prevent_cse=False), firsts)


def log_sum_over_corners(
    log_weights: Callable[[Array], Array], num_units: int, dtype: Any, block_size: int
) -> Array:
    """`log Σ exp` of all that `log_weights` returns for every block of corners."""
    return log_sum_exp(
        map_corners(lambda x: log_sum_exp(log_weights(x).reshape(-1)), num_units, dtype, block_size)
    )
