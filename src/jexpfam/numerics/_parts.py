"""Working through a leading axis in parts of one shape, which compile once.

The last part reaches back over the one before it, so nothing is padded.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Take = Callable[[Array], Array]


def equal_parts(count: int, parts: int) -> tuple[int, np.ndarray]:
    """The size and the starts of about so many parts."""
    size = -(-count // parts)
    return size, np.minimum(np.arange(0, count, size, dtype=np.int32), count - size)


def merge_parts(stacked: Any, count: int) -> Any:
    """Undo `equal_parts` on results with a leading axis of parts."""

    def merge(values: Array) -> Array:
        head = values[:-1].reshape((len(values) - 1) * values.shape[1], *values.shape[2:])
        return jnp.concatenate([head, values[-1, len(head) - count :]])

    return jax.tree.map(merge, stacked)


def map_in_parts(function: Callable[[Take, int], Any], count: int, most: int) -> Any:
    """Concatenate `function(take, size)` over parts of at `most` that many of `count` entries.

    `take` cuts the part out of an array, and leaves one with a leading axis of length 1 alone.
    """
    if count <= max(most, 1):
        return function(lambda values: values, count)
    size, starts = equal_parts(count, -(-count // max(most, 1)))

    def of_part(start: Array) -> Any:
        def take(values: Array) -> Array:
            return values if len(values) == 1 else jax.lax.dynamic_slice_in_dim(values, start, size)

        return function(take, size)

    return merge_parts(jax.lax.map(of_part, starts), count)
