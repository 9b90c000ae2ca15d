"""Leaving out rows of weight zero, whatever they hold.

Multiplying by zero is not enough, since zero times NaN is NaN, in a value and in a gradient. A
finite row is left as it is, so that the derivative in its weight stays right.
"""

import jax.numpy as jnp
from jax import Array

from jexpfam.numerics._backend import backend_of


def pick_row(values: Array, index: Array) -> Array:
    """`values[index]`, as a masked sum, because indexing would gather sharded rows."""
    is_chosen = jnp.expand_dims(jnp.arange(len(values)) == index, range(1, values.ndim))
    return jnp.sum(jnp.where(is_chosen, values, 0), axis=0)


def fill_unused(values: Array, used: Array) -> Array:
    """Overwrite unused rows with a used one, before a function sees them."""
    spread = jnp.expand_dims(used, range(1, values.ndim))
    return jnp.where(spread, values, pick_row(values, jnp.argmax(used)))


def without_junk(values: Array, used: Array, *, factors: bool = False) -> Array:
    """Zero unused values that would spoil a sum, or for `factors` a sum of their products."""
    xp = backend_of(values, used).xp
    if factors:
        sound = xp.abs(values) < float(jnp.finfo(values.dtype).max) ** 0.25
    else:
        sound = xp.isfinite(values)
    return xp.where(used | sound, values, xp.zeros_like(values))
