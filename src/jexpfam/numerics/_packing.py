"""Several arrays, or a symmetric matrix, as one vector."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import Data, as_numbers, cast, float_dtype


def packed_dim(size: int) -> int:
    """The side of the matrix that packs into `size` numbers."""
    return (math.isqrt(8 * size + 1) - 1) // 2


@functools.lru_cache(8)
def triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows and columns of an upper triangle, and each entry's place in it, mirrored."""
    rows, columns = np.triu_indices(size)
    index = np.zeros((size, size), np.int32)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    return rows, columns, index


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


@jax.jit
def _pack(matrix: Array) -> Array:
    matrix = cast(matrix, float_dtype(matrix))
    rows, columns = np.triu_indices(matrix.shape[-1])
    doubled = (matrix + matrix.mT)[..., rows, columns]
    return _scaled(doubled, np.where(rows == columns, 0.5, math.sqrt(0.5)))


def unpack(vector: Data) -> Array:
    """Invert `pack`, from shape `batch + (D (D + 1) / 2,)` to `batch + (D, D)`."""
    vector = as_numbers("vector", vector)
    shape = np.shape(vector)
    if not shape or (dim := packed_dim(shape[-1])) * (dim + 1) != 2 * shape[-1]:
        raise ValueError(
            f"The last axis of `vector` must have length D (D + 1) / 2, but its shape is {shape}. "
            "Pass only the matrix's part of a parameter, such as `eta[..., D:]` for a normal."
        )
    return _unpack(vector)


@jax.jit
def _unpack(vector: Array) -> Array:
    vector, dim = cast(vector, float_dtype(vector)), packed_dim(vector.shape[-1])
    return _scaled(vector[..., triangle(dim)[2]], np.where(np.eye(dim), 1, math.sqrt(0.5)))


def _scaled(values: Array, scale: np.ndarray) -> Array:
    return values * jnp.broadcast_to(scale.astype(values.dtype), values.shape)


def packed_identity(dim: int) -> np.ndarray:
    """`pack` of the identity matrix, made without touching a device."""
    return np.eye(dim)[np.triu_indices(dim)]


def split(values: Array, shapes: list[tuple[int, ...]]) -> list[Array]:
    """Cut the entries of `values`, in order, into arrays of the given shapes."""
    pieces = jnp.split(values.reshape(-1), np.cumsum([math.prod(s) for s in shapes])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def join(pieces: list[Array]) -> Array:
    """Invert `split`, giving a vector."""
    return jnp.concatenate([jnp.ravel(piece) for piece in pieces])
