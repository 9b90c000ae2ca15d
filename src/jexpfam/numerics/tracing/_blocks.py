"""Working through a leading axis in blocks of one shape, which compile once.

The last block reaches back over the one before it, so nothing is padded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_add = functools.partial(jax.tree.map, jnp.add)


class Block(NamedTuple):
    """Block `number` of `size` rows, out of `num_rows`."""

    number: Any
    size: int
    num_rows: int

    @property
    def start(self) -> Array:
        return jnp.minimum(self.number * self.size, self.num_rows - self.size)

    def take(self, values: Array) -> Array:
        """The block's rows of an array. One with a single row is shared, and stays whole."""
        if len(values) in (1, self.size):
            return values
        return jax.lax.dynamic_slice_in_dim(values, self.start, self.size)

    def count_once(self, weights: Array | None, dtype: Any) -> Any:
        """The block's own weights, with zeros for the rows that the block before it had."""
        if self.num_rows % self.size == 0:
            return weights
        fresh = self.start + jnp.arange(self.size, dtype=jnp.int32) >= self.number * self.size
        return fresh.astype(dtype) if weights is None else jnp.where(fresh, weights, 0)


def block_starts(num_rows: int, size: int) -> np.ndarray:
    """Where each block starts."""
    return np.minimum(np.arange(0, num_rows, size, dtype=np.int32), num_rows - size)


def stack_blocks(function: Callable[[Block], Any], num_rows: int, size: int) -> Any:
    """The results of all blocks, along a new leading axis."""
    if num_rows <= size:
        return jax.tree.map(lambda value: value[None], function(Block(0, num_rows, num_rows)))
    return _scan(lambda _, block: (None, function(block)), None, num_rows, size)[1]


def sum_blocks(
    function: Callable[[Block], Any],
    num_rows: int,
    size: int,
    combine: Callable[[Any, Any], Any] = _add,
) -> Any:
    """The results of all blocks, combined as they come, starting from zeros."""
    if num_rows <= size:
        return function(Block(0, num_rows, num_rows))
    # Jitted so that it is traced once, for its shapes and for the loop.
    of_number = jax.jit(lambda number: function(Block(number, size, num_rows)))
    zeros = jax.tree.map(jnp.zeros_like, of_number.eval_shape(jnp.int32(0)))
    return _scan(
        lambda sums, block: (combine(sums, of_number(block.number)), None), zeros, num_rows, size
    )[0]


def map_blocks(function: Callable[[Block], Any], num_rows: int, most: int) -> Any:
    """The results of all rows, from a function that gives those of a block's rows."""
    if num_rows <= max(most, 1):
        return function(Block(0, num_rows, num_rows))
    count = -(-num_rows // max(most, 1))  # blocks of an even size overlap the least
    return merge_blocks(stack_blocks(function, num_rows, -(-num_rows // count)), num_rows)


def merge_blocks(stacked: Any, num_rows: int) -> Any:
    """Join leading axes of blocks and of their rows into one, without the overlap."""

    def merge(values: Array) -> Array:
        head = values[:-1].reshape((len(values) - 1) * values.shape[1], *values.shape[2:])
        return jnp.concatenate([head, values[-1, len(head) - num_rows :]])

    return jax.tree.map(merge, stacked)


def _scan(step: Callable[[Any, Block], Any], start: Any, num_rows: int, size: int) -> Any:
    numbers = jnp.arange(-(-num_rows // size), dtype=jnp.int32)
    return jax.lax.scan(lambda carry, n: step(carry, Block(n, size, num_rows)), start, numbers)
