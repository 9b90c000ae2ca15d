"""Bisection over all floats, which needs no bracket and no scale."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def least_float(test: Callable[[Array], tuple[Array, Array]], dtype: Any) -> Array:
    """The least float at which a rising predicate holds, after one step for each bit.

    `test(x)` gives the predicate and whether it is sure. The result is NaN unless it is sure on
    both sides of the answer.
    """
    bits = 8 * np.dtype(dtype).itemsize
    integer = np.dtype(f"int{bits}")

    def as_float(rank: Array) -> Array:
        size = jax.lax.bitcast_convert_type(jnp.abs(rank), dtype)
        return jnp.where(size < jnp.finfo(dtype).tiny, 0, jnp.where(rank < 0, -size, size))

    def halve(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, low_is_sure, high_is_sure = state
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        holds, is_sure = test(as_float(middle))
        return (
            jnp.where(holds, low, middle),
            jnp.where(holds, middle, high),
            jnp.where(holds, low_is_sure, is_sure),
            jnp.where(holds, is_sure, high_is_sure),
        )

    infinity, yes = np.array(np.inf, dtype).view(integer), jnp.asarray(True)
    start = jnp.asarray(-infinity), jnp.asarray(infinity), yes, yes
    _, high, low_is_sure, high_is_sure = jax.lax.fori_loop(0, bits, halve, start)
    return jnp.where(low_is_sure & high_is_sure, as_float(high), jnp.nan)
