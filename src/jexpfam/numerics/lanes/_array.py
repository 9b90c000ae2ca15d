"""An array with a hidden last axis, which holds one problem in each lane."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class Lanes(NDArrayOperatorsMixin):
    """To NumPy's functions it is one lane's array. A plain array stands for the same in all lanes.

    The lanes are innermost, so that even a 2 × 2 product is a few long vector operations.
    """

    __slots__ = ("values",)

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    shape = property(lambda self: self.values.shape[:-1])
    ndim = property(lambda self: self.values.ndim - 1)
    size = property(lambda self: math.prod(self.shape))
    dtype = property(lambda self: self.values.dtype)
    real = property(lambda self: Lanes(self.values.real))
    T = property(lambda self: self.transpose(*reversed(range(self.ndim))))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Lanes"]:
        return map(Lanes, self.values)

    def __getitem__(self, index: Any) -> "Lanes":
        return Lanes(self.values[(*(index if type(index) is tuple else [index]), slice(None))])

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("This differs between lanes. Use the backend's operations and its `cond`.")

    __bool__ = __array__

    def __array_ufunc__(self, ufunc: Any, _: str, *inputs: Any, out: Any = None) -> "Lanes":
        """`out` is ignored, so `a += b` makes a new array, as it does in JAX."""
        return _matmul(*inputs) if ufunc is np.matmul else Lanes(ufunc(*map(spread, inputs)))

    def __array_function__(self, function: Any, _: Any, args: Any, keywords: Any) -> Any:
        return _FUNCTIONS[function](*args, **keywords)

    def astype(self, dtype: Any, copy: bool = True) -> "Lanes":
        return Lanes(self.values.astype(dtype, copy=copy))

    def reshape(self, *shape: Any) -> "Lanes":
        shape = shape[0] if type(shape[0]) is tuple else shape
        return Lanes(self.values.reshape(*shape, self.values.shape[-1]))

    def ravel(self) -> "Lanes":
        return self.reshape(self.size)

    def transpose(self, *axes: int) -> "Lanes":
        return Lanes(self.values.transpose(*axes, -1))

    def swapaxes(self, first: int, second: int) -> "Lanes":
        return Lanes(self.values.swapaxes(_axis(first), _axis(second)))

    def diagonal(self, axis1: int = 0, axis2: int = 1) -> "Lanes":
        return Lanes(self.values.diagonal(0, _axis(axis1), _axis(axis2)).swapaxes(-1, -2))

    def argmin(self) -> "Lanes":
        return Lanes(self.ravel().values.argmin(axis=0))

    def argmax(self) -> "Lanes":
        return Lanes(self.ravel().values.argmax(axis=0))

    @staticmethod
    def _reduction(ufunc: np.ufunc) -> Callable[..., "Lanes"]:
        def reduce(self: "Lanes", axis: Any = None, **options: Any) -> "Lanes":
            axes = range(self.ndim) if axis is None else axis if type(axis) is tuple else [axis]
            return Lanes(ufunc.reduce(self.values, tuple(map(_axis, axes)), **options))

        return reduce

    sum, max, min = _reduction(np.add), _reduction(np.maximum), _reduction(np.minimum)
    any, all = _reduction(np.logical_or), _reduction(np.logical_and)


def _axis(axis: int) -> int:
    return axis - (axis < 0)


def spread(value: Any) -> Any:
    """What broadcasts against the `values` of lanes."""
    if type(value) is Lanes:
        return value.values
    return value[..., None] if type(value) is np.ndarray else value


def count_lanes(*values: Any) -> int:
    """0 if all are plain."""
    for value in values:
        if type(value) is Lanes:
            return value.values.shape[-1]
    return 0


def in_full(value: Any, count: int) -> np.ndarray:
    """The `values` of lanes, or a view of a plain array that repeats it for `count` lanes."""
    return np.broadcast_to(spread(value), (*np.shape(value), count))


def _matmul(left: Any, right: Any) -> Lanes:
    if type(left) is not Lanes and max(left.ndim, right.ndim) <= 2:
        return Lanes(np.tensordot(left, right.values, 1))
    if type(right) is not Lanes and right.ndim <= 2:
        return Lanes(right.T @ left.values)
    rows, columns = "i" * (left.ndim > 1), "k" * (right.ndim > 1)
    formula = f"...{rows}jl,...j{columns}l->...{rows}{columns}l"
    return Lanes(np.einsum(formula, spread(left), spread(right)))


def _by_entry(function: Callable[..., Any]) -> Callable[..., Lanes]:
    return lambda *args, **keywords: Lanes(function(*map(spread, args), **keywords))


def _joined(function: Callable[..., Any]) -> Callable[..., Lanes]:
    def join(arrays: Sequence[Any], axis: int = 0) -> Lanes:
        count = count_lanes(*arrays)
        return Lanes(function([in_full(array, count) for array in arrays], _axis(axis)))

    return join


def _shared_like(function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    return lambda like, *fill: function(like.shape, *fill, like.dtype)


def _eigh(matrices: Lanes) -> tuple[Lanes, ...]:
    parts = np.linalg.eigh(np.moveaxis(matrices.values, -1, 0))
    return tuple(Lanes(np.moveaxis(part, 0, -1)) for part in parts)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{function: _by_entry(function) for function in (np.where, np.clip, np.nan_to_num)},
    **{function: _joined(function) for function in (np.stack, np.concatenate)},
    np.zeros_like: _shared_like(np.zeros),
    np.ones_like: _shared_like(np.ones),
    np.full_like: _shared_like(np.full),
    np.shape: lambda array: array.shape,
    np.ndim: lambda array: array.ndim,
    np.astype: Lanes.astype,
    np.diagonal: Lanes.diagonal,
    np.trace: lambda array: array.diagonal().sum(axis=-1),
    np.diag: lambda vector: np.where(np.eye(len(vector), dtype=bool), vector, 0),
    np.block: lambda rows: np.concatenate([np.concatenate(row, axis=1) for row in rows]),
    np.moveaxis: lambda array, *axes: Lanes(np.moveaxis(array.values, *map(_axis, axes))),
    np.broadcast_to: lambda array, shape: Lanes(
        np.broadcast_to(array.values, (*shape, array.values.shape[-1]))
    ),
    np.pad: lambda array, widths: Lanes(
        np.pad(array.values, [*np.broadcast_to(widths, (array.ndim, 2)), (0, 0)])
    ),
    np.linalg.eigh: _eigh,
}
