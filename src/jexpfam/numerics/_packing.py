"""Several arrays, or a symmetric matrix, as one vector.

A matrix packs as its upper triangle by rows, with off-diagonals times √2. The dot product of two
packed matrices is then `tr(A B)`, and no entry appears twice.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array


def packed_dim(size: int) -> int:
    """The side of the matrix that packs into `size` numbers."""
    return (math.isqrt(8 * size + 1) - 1) // 2


def triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows and columns of an upper triangle, and each entry's place in it, mirrored."""
    rows, columns = np.triu_indices(size)
    index = np.zeros((size, size), np.int32)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    return rows, columns, index


def pack(matrix: Array) -> Array:
    """Pack a symmetric `(D, D)` matrix into `D (D + 1) / 2` numbers."""
    rows, columns = np.triu_indices(len(matrix))
    scale = np.where(rows == columns, 0.5, math.sqrt(0.5)).astype(matrix.dtype)
    return (matrix + matrix.T)[rows, columns] * scale


def unpack(vector: Array) -> Array:
    """Invert `pack`."""
    dim = packed_dim(len(vector))
    return vector[triangle(dim)[2]] * np.where(np.eye(dim), 1, math.sqrt(0.5)).astype(vector.dtype)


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
