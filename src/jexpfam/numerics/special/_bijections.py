"""Smooth maps from free numbers onto positive ones and onto positive definite matrices."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._packing import packed_dim, triangle


def positive(h: Array) -> Array:
    """`exp(4 asinh(h/4))`: `eʰ` near zero, and far out a fourth power, slow to overflow."""
    above = h > 0
    size = jnp.where(above, h, -h) / 4
    root = size + jnp.sqrt(1 + size * size)
    return jnp.where(above, root, 1 / root) ** 4


def from_positive(value: Array) -> Array:
    """Invert `positive`."""
    return 4 * jnp.sinh(jnp.log(value) / 4)


def positive_definite(h: Array) -> Array:
    """`L Lᵀ`, from `D` numbers for the diagonal of `L` and then one for each entry below it.

    The latter are relative to their row's diagonal, and divided by `√D`. Without that, the
    condition number of a random factor would grow exponentially with `D`.
    """
    dim = packed_dim(len(h))
    place = np.pad(triangle(dim - 1)[2], ((1, 0), (0, 1))) + dim * np.tri(dim, k=-1, dtype=np.int32)
    unit = jnp.where(np.tri(dim, k=-1), h[place] / math.sqrt(dim), np.eye(dim, dtype=h.dtype))
    factor = positive(h[:dim])[:, None] * unit
    return factor @ factor.T


def from_positive_definite(matrix: Array) -> Array:
    """Invert `positive_definite`."""
    factor = jnp.linalg.cholesky(matrix)
    diagonal, (columns, rows) = jnp.diagonal(factor), np.triu_indices(len(matrix), 1)
    below = factor[rows, columns] / diagonal[rows] * math.sqrt(len(matrix))
    return jnp.concatenate([from_positive(diagonal), below])
