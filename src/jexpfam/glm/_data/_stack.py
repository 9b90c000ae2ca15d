"""Many responses on one design.

They are read into a `Batch` in which every array but the design has a leading axis of responses.
Its length is 1 if they share the array.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._layouts import Design
from jexpfam.numerics.tracing._static import pytree


def map_arrays(function: Callable[[Any], Any], many: Batch, design: Any) -> Batch:
    """Apply `function` to every array but the design, which the caller supplies."""
    return jax.tree.map(function, many.replace(design=None)).replace(design=design)


def select(many: Batch, index: slice | np.ndarray) -> Batch:
    """Some of the responses."""
    return map_arrays(lambda v: v if len(v) == 1 else v[index], many, many.design)


def member(many: Batch, index: int) -> Batch:
    """The rows of one response."""
    return map_arrays(lambda values: values[index % len(values)], many, many.design)


def has_own_weights(many: Batch) -> bool:
    """Whether the responses differ in their weights or frequencies."""
    return many.row_weights is not None and len(many.row_weights) > 1


@pytree
class Stack(Batch):
    """The rows of several responses end to end, on a design that holds those of one."""

    @classmethod
    def of(cls, many: Batch, design: Design) -> "Stack":
        """From NumPy arrays with a leading axis of responses."""

        def as_rows(values: Any) -> np.ndarray:
            event = values.shape[2:]
            return np.broadcast_to(values, (*many.y.shape[:2], *event)).reshape(-1, *event)

        def as_arg(values: np.ndarray, ndim: int) -> np.ndarray:
            if values.ndim > 1 + ndim:
                return as_rows(values)
            return values[0] if len(values) == 1 else as_rows(values[:, None])

        likelihood, columns = many.likelihood, (many.y, many.weights, many.frequencies, many.offset)
        args = list(map(as_arg, likelihood._args, likelihood._arg_ndims))
        rows: Any = (None if values is None else as_rows(values) for values in columns)
        return cls(likelihood._with_args(args), design, *rows)

    def add_up(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], -1, self.design.shape[0]).sum(axis=-1)

    def for_rows(self, value: Array) -> Array:
        return value.repeat(self.design.shape[0])

    def once(self, function: Callable[..., Any], value: Array, args: Sequence[Array]) -> Any:
        xp, given = self.backend.xp, iter(args)
        likelihood = self.likelihood._map_row_args(lambda _: xp.moveaxis(next(given), -1, 0))
        return Batch(likelihood, self.design, xp.moveaxis(value, -1, 0)).map_rows(function)
