"""The packing of symmetric matrices that the catalogue's parameters use."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics import _packing as packing
from jexpfam.numerics._arrays import Data, as_numbers, cast, float_dtype


def pack(matrix: Data) -> Array:
    """The upper triangle by rows, with off-diagonals times √2, so `pack(A)·pack(B) = tr(A B)`.

    It takes shape `batch + (D, D)` to `batch + (D (D + 1) / 2,)`. Of a matrix that is not
    symmetric, such as a triangular factor, only the symmetric part `(X + Xᵀ) / 2` is kept.

    Examples:
        >>> import jexpfam as jef
        >>> jef.pack([[1.0, 2.0], [2.0, 3.0]]).tolist()
        [1.0, 2.828427, 3.0]
    """
    matrix = as_numbers("matrix", matrix)
    if len(shape := np.shape(matrix)) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"`matrix` must be square in its last two axes, not of shape {shape}.")
    return _pack(matrix)


def unpack(vector: Data) -> Array:
    """Invert `pack`, from shape `batch + (D (D + 1) / 2,)` to `batch + (D, D)`."""
    vector = as_numbers("vector", vector)
    shape = np.shape(vector)
    if not shape or (dim := packing.packed_dim(shape[-1])) * (dim + 1) != 2 * shape[-1]:
        raise ValueError(
            f"The last axis of `vector` must have length D (D + 1) / 2, but its shape is {shape}. "
            "Pass only the matrix's part of a parameter, such as `eta[..., D:]` for a normal."
        )
    return _unpack(vector)


@jax.jit
def _pack(matrix: Array) -> Array:
    return jnp.vectorize(packing.pack, signature="(d,d)->(k)")(cast(matrix, float_dtype(matrix)))


@jax.jit
def _unpack(vector: Array) -> Array:
    return jnp.vectorize(packing.unpack, signature="(k)->(d,d)")(cast(vector, float_dtype(vector)))
