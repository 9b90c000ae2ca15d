"""Rows of a GLM, and functions of one row applied to all of them.

On the host, a fit compiles only those functions.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.glm._data._layouts import Design
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.numerics._arrays import Shape
from jexpfam.numerics._backend import HOST, Backend, backend_of
from jexpfam.numerics._masking import without_junk
from jexpfam.numerics._sizes import KERNEL_ROWS, MAX_STACKED_ROWS, MIN_LONG_ROWS
from jexpfam.numerics.tracing._double import is_float64, staged_in_double
from jexpfam.numerics.tracing._jax_version import jit_for_host
from jexpfam.numerics.tracing._static import pytree


@pytree
class Batch:
    """Rows, with everything that differs between them. `offset` has shape `(N, K)`.

    `groups` numbers each row's clusters, with a column for each term of the covariance.
    """

    likelihood: Likelihood
    design: Design
    y: Array
    weights: Array | None = None
    frequencies: Array | None = None
    offset: Array | None = None
    groups: Any = None

    @property
    def backend(self) -> Backend:
        return backend_of(self.y)

    @property
    def row_weights(self) -> Array | None:
        """`weights` times `frequencies`, by which each row enters the loss; `None` for all ones."""
        if self.weights is None or self.frequencies is None:
            return self.frequencies if self.weights is None else self.weights
        return self.weights * self.frequencies

    @property
    def used(self) -> Array | None:
        """Which rows have a nonzero weight; `None` if all are known to."""
        weights = self.row_weights
        if weights is None or (isinstance(weights, np.ndarray) and weights.all()):
            return None
        return weights != 0

    def weights_or_ones(self) -> Array:
        """`row_weights` as an array."""
        weights = self.row_weights
        return self.backend.xp.ones(len(self.y), self.y.real.dtype) if weights is None else weights

    def prior_weights(self) -> Array:
        """`weights` as an array."""
        return self.replace(frequencies=None).weights_or_ones()

    def repeats(self) -> Array:
        """How many observations each row stands for: its frequency, or 0 if it has no weight."""
        weights, xp = self.weights_or_ones(), self.backend.xp
        if self.weights is None:
            return weights
        repeats = xp.ones_like(weights) if self.frequencies is None else self.frequencies
        return xp.where(weights != 0, repeats, 0)

    def replace(self, **fields: Any) -> "Batch":
        return type(self)(**(vars(self) | fields))

    def with_auxiliary(self, vector: Array | None) -> "Batch":
        if vector is None:
            return self
        return self.replace(likelihood=self.likelihood._with_auxiliary(vector))

    def select(self, pick: Callable[[Any], Any], design: Design) -> "Batch":
        """Apply `pick` to every per-row array but the design, which the caller supplies."""
        others = self.weights, self.frequencies, self.offset, self.groups
        picked = (None if values is None else pick(values) for values in others)
        return Batch(self.likelihood._map_row_args(pick), design, pick(self.y), *picked)

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return self.select(lambda values: values[rows], self.design._rows(rows))

    def only(self, chosen: Array) -> "Batch":
        """Give all other rows a frequency of zero."""
        repeats = chosen.astype(self.y.real.dtype) if self.frequencies is None else self.frequencies
        return self.replace(frequencies=self.backend.xp.where(chosen, repeats, 0))

    def map_rows(self, function: Callable[..., Any], *columns: Any) -> Any:
        """`function(likelihood, *columns, y)` for each row, with rows on the last axis throughout.

        A row of weight zero keeps its results where they are finite and gets zeros elsewhere, and
        no NaN flows back from it in a derivative. On the host a new closure would compile again.
        """
        used = self.used
        if self.backend is HOST:
            results = map_on_host(function, self.likelihood, columns, self.y)
        else:
            results = map_traced(function, self.likelihood, columns, self.y, used)
        if used is None:
            return results
        spread = functools.partial(self.backend.xp.broadcast_to, used)
        return jax.tree.map(lambda values: without_junk(values, spread(values.shape)), results)

    def weigh(self, values: Array) -> Array:
        """Multiply per-row results by the row weights."""
        weights = self.row_weights
        return values if weights is None else values * weights[(None,) * (values.ndim - 1)]

    def sum(self, *values: Array) -> tuple[Array, ...]:
        """The weighted sums of per-row results."""
        weighted = [self.weigh(value) for value in values]
        is_short = len(self.y) <= MAX_STACKED_ROWS and all(value.ndim == 1 for value in values)
        if self.backend is not HOST and len(values) > 1 and is_short:
            return tuple(self.add_up(jnp.stack(weighted)))
        return tuple(map(self.add_up, weighted))

    # Between rows and their response. A `Stack` holds several, along the last axis of its sums.

    def add_up(self, values: Array) -> Array:
        """The sum of per-row values, with no weights."""
        return values.sum(axis=-1)

    def for_rows(self, value: Array) -> Array:
        """A response's value, in a shape that broadcasts against its rows."""
        return value

    def once(self, function: Callable[..., Any], value: Array, args: Sequence[Array]) -> Any:
        """`function(likelihood, value)`, with `args` in the place of the per-row ones."""
        given = iter(args)
        likelihood = self.likelihood._map_row_args(lambda _: next(given))
        if self.backend is not HOST:
            with jax.default_matmul_precision("highest"):
                return function(likelihood, value)
        results = _in_chunks(function, likelihood, (), value[None], 1)
        return jax.tree.map(lambda values: values[..., 0], results)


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


# Many responses on one design are read into a `Batch` in which every array but the design has a
# leading axis of responses. Its length is 1 if they share the array.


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
    return many.row_weights is not None and len(many.row_weights) > 1


def map_traced(
    function: Callable[..., Any],
    likelihood: Likelihood,
    columns: Sequence[Array],
    y: Array,
    used: Array | None = None,
) -> Any:
    """`vmap` over the last axis of `columns`, and the first of `y` and of per-row `args`."""

    def one_row(inputs: Any, used: Array | None) -> Any:
        if used is not None:
            inputs = jax.tree.map(lambda v: jnp.where(used, v, jax.lax.stop_gradient(v)), inputs)
        args, values, y = inputs
        return function(likelihood._with_args(args), *values, y)

    arg_axes = tuple(0 if per_row else None for per_row in likelihood._per_row)

    def all_rows(inputs: Any, used: Array | None) -> Any:
        with jax.default_matmul_precision("highest"):
            return jax.vmap(one_row, ((arg_axes, -1, 0), 0), -1)(inputs, used)

    if likelihood._single_precision or is_float64(y):
        return all_rows((likelihood._args, columns, y), used)
    return staged_in_double(all_rows, (likelihood._args, columns, y), used)


def map_on_host(
    function: Callable[..., Any], likelihood: Likelihood, columns: Sequence[Any], y: Any
) -> Any:
    """`map_traced` for NumPy arrays. Chunks have one of two sizes, so few shapes compile."""
    thinning = 1 + likelihood._row_entries // 16
    size = max(KERNEL_ROWS[len(y) * thinning > MIN_LONG_ROWS] // thinning, 4)
    return _in_chunks(function, likelihood, columns, y, size)


def _in_chunks(
    function: Callable[..., Any], likelihood: Likelihood, columns: Sequence[Any], y: Any, size: int
) -> Any:
    def of_chunk(start: int) -> Any:
        def cut(values: Any, axis: int = 0) -> Any:
            if start + size <= len(y):
                return values[(slice(None),) * axis + (slice(start, start + size),)]
            # The last chunk is filled up with copies of the last row.
            return values.take(np.arange(start, start + size), axis, mode="clip")

        chunks = [cut(column, column.ndim - 1) for column in columns]
        return _kernel(function, likelihood._map_row_args(cut), chunks, cut(y))

    if len(y) <= size:
        tables, form = of_chunk(0)
    else:  # all chunks are queued before the first is awaited
        chunks, (form, *_) = zip(*map(of_chunk, range(0, len(y), size)), strict=True)
        tables = [np.concatenate(parts, axis=1) for parts in zip(*chunks, strict=True)]
    return form.unstack([np.asarray(table)[:, : len(y)] for table in tables])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Form:
    """How to read a kernel's results from its tables of floats."""

    structure: Any
    shapes: tuple[Shape, ...]
    are_flags: tuple[bool, ...]
    edges: tuple[int, ...]  # between the results, where they share one table

    def unstack(self, tables: list[np.ndarray]) -> Any:
        """From one table of all results, or from one for each."""
        if len(tables) == 1:
            tables = [tables[0][start:stop] for start, stop in itertools.pairwise(self.edges)]
        return self.structure.unflatten(
            (table != 0 if is_flag else table).reshape(*shape, -1)
            for table, shape, is_flag in zip(tables, self.shapes, self.are_flags, strict=True)
        )


@jit_for_host
def _kernel(
    function: Callable[..., Any], likelihood: Likelihood, columns: Sequence[Array], y: Array
) -> tuple[list[Array], _Form]:
    """The compiled function of a chunk of rows. Its results are rows of a table of floats.

    A small chunk returns them as one array, which compiles faster. A large one returns several,
    which runs faster, since XLA would repeat their shared work for each part of one array.
    """
    leaves, structure = jax.tree.flatten(map_traced(function, likelihood, columns, y))
    rows = [leaf.real.astype(y.real.dtype).reshape(-1, len(y)) for leaf in leaves]
    shapes = tuple(leaf.shape[:-1] for leaf in leaves)
    edges = tuple(itertools.accumulate(map(len, rows), initial=0))
    form = _Form(structure, shapes, tuple(leaf.dtype == bool for leaf in leaves), edges)
    return [jnp.concatenate(rows)] if len(y) <= KERNEL_ROWS[0] else rows, form
