"""Rows of a GLM, and sums over them in blocks that fit the cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.glm._data._layouts import Design
from jexpfam.glm._responses._response import Response, with_response_args
from jexpfam.numerics._newton import COMPILED, Control

# Entries of X in one block. An accelerator wants few, large kernels.
_CPU_BLOCK = 1 << 18
_ACCELERATOR_BLOCK = 1 << 27
# A pass that only multiplies by X and by its transpose is fastest with blocks of this size.
_CPU_PRODUCT_BYTES = 2 << 20
# With so few rows compiling a sum costs more than running it, so several share one kernel.
_STACKED_ROWS = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Rows, with everything that differs between them. `offset` has shape `(N, K)`."""

    response: Response
    design: Design
    y: Array
    weights: Array | None = None
    frequencies: Array | None = None
    offset: Array | None = None
    clusters: Array | None = None

    @property
    def row_weights(self) -> Array | None:
        """What each row counts for in the loss; `None` for all ones."""
        given = [w for w in (self.weights, self.frequencies) if w is not None]
        return functools.reduce(jnp.multiply, given) if given else None

    def weights_or_ones(self) -> Array:
        """`row_weights` as an array."""
        weights = self.row_weights
        return jnp.ones(len(self.y), self.design.dtype) if weights is None else weights

    def select(self, pick: Callable[[Any], Any], design: Design) -> "Batch":
        """Apply `pick` to every per-row array but the design, which the caller supplies."""
        family = self.response.family
        args = [
            pick(arg) if per_row else arg
            for arg, per_row in zip(family.args, per_row_args(self.response), strict=True)
        ]
        rows = self.y, self.weights, self.frequencies, self.offset, self.clusters
        return Batch(with_response_args(self.response, args), design, *jax.tree.map(pick, rows))

    def map_rows(self, function: Callable[..., Any], *columns: Array) -> Any:
        """`function(response, *columns, y)` for each row, with rows on the last axis throughout.

        A row of weight zero keeps its results where they are finite and gets zeros elsewhere, and
        no NaN flows back from it in a derivative.
        """
        weights = self.row_weights

        def one_row(args: Any, values: Any, y: Array, used: Array | None) -> Any:
            if used is None:
                return function(with_response_args(self.response, args), *values, y)
            args, values, y = jax.tree.map(
                lambda v: jnp.where(used, v, jax.lax.stop_gradient(v)), (args, values, y)
            )
            results = function(with_response_args(self.response, args), *values, y)
            return jax.tree.map(
                lambda v: jnp.where(used | jnp.isfinite(v), v, jnp.zeros_like(v)), results
            )

        arg_axes = tuple(0 if per_row else None for per_row in per_row_args(self.response))
        with jax.default_matmul_precision("highest"):
            return jax.vmap(one_row, (arg_axes, -1, 0, 0), -1)(
                self.response.family.args,
                columns,
                self.y,
                None if weights is None else weights != 0,
            )

    def weigh(self, values: Any) -> Any:
        """Multiply per-row results by the row weights."""
        weights = self.row_weights
        return values if weights is None else jax.tree.map(lambda v: v * weights, values)

    def sum(self, values: Any) -> Any:
        """The weighted sums of per-row results."""
        return sum_rows(self.weigh(values))


def sum_rows(values: Any) -> Any:
    """Sum each array of a pytree over its last axis."""
    leaves, structure = jax.tree.flatten(values)
    if len(leaves) == 1 or any(leaf.ndim > 1 or len(leaf) > _STACKED_ROWS for leaf in leaves):
        return jax.tree.unflatten(structure, [jnp.sum(leaf, axis=-1) for leaf in leaves])
    return jax.tree.unflatten(structure, list(jnp.sum(jnp.stack(leaves), axis=-1)))


def per_row_args(response: Response) -> list[bool]:
    """Which of the family's `args` have an axis of rows."""
    family = response.family
    return [np.ndim(arg) > ndim for arg, ndim in zip(family.args, family.arg_ndims, strict=True)]


class Largest(NamedTuple):
    """Marks a result of a pass that combines by maximum, not by sum."""

    value: Array


def combine(first: Any, second: Any) -> Any:
    """Merge the results of a pass over two sets of rows."""

    def merge(a: Any, b: Any) -> Any:
        return Largest(jnp.maximum(a.value, b.value)) if isinstance(a, Largest) else a + b

    return jax.tree.map(merge, first, second, is_leaf=lambda node: isinstance(node, Largest))


class Source(Protocol):
    """Rows that can be summed over: arrays in memory, or a stream."""

    @property
    def control(self) -> Control:
        """The control flow that can drive the passes."""

    @property
    def example(self) -> Batch:
        """Rows that show the shapes, the response and which optional columns there are."""

    def total(self, function: Callable[..., Any], *operands: Any, light: bool = False) -> Any:
        """Combine `function(batch, *operands)` over all rows; `light` if it needs no scratch."""


@dataclasses.dataclass(frozen=True)
class InMemory:
    """A source whose passes are traced. `forms_gram` is false if none of them needs `XᵀWX`."""

    example: Batch
    control: Control = COMPILED
    forms_gram: bool = True

    def total(self, function: Callable[..., Any], *operands: Any, light: bool = False) -> Any:
        batch = self.example
        width, itemsize = batch.design.shape[1], batch.design.dtype.itemsize

        def in_blocks(rows: int) -> int:
            return batch.design._block_rows(None if light else rows)

        def run(size: int) -> Any:
            return _sum_blocks(lambda block: function(block, *operands), batch, size)

        if self.forms_gram:
            on_cpu = in_blocks(block_rows(width))
        else:
            on_cpu = in_blocks(block_rows(width, _CPU_PRODUCT_BYTES // itemsize, least=128))
        elsewhere = in_blocks(block_rows(width, _ACCELERATOR_BLOCK))
        if on_cpu == elsewhere:
            return run(on_cpu)
        return jax.lax.platform_dependent(cpu=lambda: run(on_cpu), default=lambda: run(elsewhere))


def block_rows(width: int, entries: int = _CPU_BLOCK, least: int = 2048) -> int:
    """The rows in a dense block: a power of two, by default enough to amortise a Gram matrix."""
    return max(least, 1 << (entries // max(width, 16)).bit_length() - 1)


def _sum_blocks(function: Callable[[Batch], Any], batch: Batch, size: int) -> Any:
    num_rows = len(batch.y)
    if size >= num_rows:
        return function(batch)
    count = -(-num_rows // size)

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def of_block(index: Array) -> Any:
        start = jnp.minimum(index * size, num_rows - size)
        design = batch.design._block(index, start, size)
        block = batch.select(lambda rows: jax.lax.dynamic_slice_in_dim(rows, start, size), design)
        if num_rows % size:
            # The last block reaches back, and must not count rows twice.
            fresh = (start + jnp.arange(size) >= index * size).astype(design.dtype)
            frequencies = fresh if block.frequencies is None else fresh * block.frequencies
            block = dataclasses.replace(block, frequencies=frequencies)
        return function(block)

    indices = jnp.arange(count, dtype=jnp.int32)
    zeros = jax.tree.map(jnp.zeros_like, of_block.eval_shape(jnp.int32(0)))
    return jax.lax.scan(lambda sums, i: (combine(sums, of_block(i)), None), zeros, indices)[0]
