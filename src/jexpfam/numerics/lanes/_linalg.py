"""The operations of a backend that NumPy's protocols do not reach, for lanes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jexpfam.numerics._packing import triangle
from jexpfam.numerics.lanes._array import Lanes, count_lanes, in_full, spread


def or_for_lanes(for_lanes: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function of plain arrays call `for_lanes` if an argument has lanes."""

    def wrap(plain: Callable[..., Any]) -> Any:
        @functools.wraps(plain)
        def either(*args: Any, **keywords: Any) -> Any:
            return (for_lanes if count_lanes(*args) else plain)(*args, **keywords)

        return either

    return wrap


def entry(array: Any, index: Any) -> Any:
    """`array[index]`."""
    if type(index) is not Lanes:
        return array[index]
    lanes = np.arange(len(index.values))
    return Lanes(np.moveaxis(in_full(array, len(lanes))[index.values, ..., lanes], 0, -1))


def with_entry(array: Any, index: Any, value: Any) -> Lanes:
    """A copy, with `array[index] = value`."""
    if type(index) is Lanes:
        return np.where(np.arange(len(array)) == index, value, array)  # type: ignore[return-value]
    values = in_full(array, count_lanes(array, value)).copy()
    values[index] = spread(value)
    return Lanes(values)


def gram(columns: Any, weights: Any) -> Lanes:
    """`[1 X]ᵀ diag(w) [1 X]`."""
    columns = np.concatenate([np.ones((len(columns), 1), columns.dtype), columns], axis=1)
    if type(columns) is Lanes:
        return (columns.T * weights) @ columns
    # One table of the rows' outer products gives the matrices of all lanes in one product.
    first, second, index = triangle(columns.shape[1])
    return ((columns[:, first] * columns[:, second]).T @ weights)[index]


def cholesky(matrix: Lanes) -> Lanes:
    """Lower, with NaN from the first pivot on that is not positive."""
    root = np.zeros(matrix.values.shape)
    for j in range(len(root)):
        column = matrix.values[j:, j] - np.einsum("ikl,kl->il", root[j:, :j], root[j, :j])
        np.divide(column, np.sqrt(column[0]), out=root[j:, j])
    return Lanes(root)


def solve_upper(matrix: Any, right: Any) -> Lanes:
    """By back substitution."""
    count = count_lanes(matrix, right)
    matrix, solution = in_full(matrix, count), in_full(right, count).astype(float, order="C")
    for j in reversed(range(len(matrix))):
        solution[j] -= np.einsum("kl,k...l->...l", matrix[j, j + 1 :], solution[j + 1 :])
        solution[j] /= matrix[j, j]
    return Lanes(solution)
