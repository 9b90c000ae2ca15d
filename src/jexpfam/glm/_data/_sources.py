"""Rows that can be summed over, in blocks: traced, or on the host."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._layouts import Design
from jexpfam.numerics._backend import HOST, TRACED, Backend, backend_of
from jexpfam.numerics._sizes import (
    ACCELERATOR_BLOCK_ENTRIES,
    DESIGN_BLOCK_ENTRIES,
    HOST_BLOCK_ENTRIES,
    KERNEL_ROWS,
    MAX_BLOCKED_COLUMNS,
    PRODUCT_BLOCK_BYTES,
    PRODUCT_VECTOR_WEIGHT,
)
from jexpfam.numerics.tracing._blocks import Block, sum_blocks

# Rows in a block, however wide: fewer would make its products slow.
_LEAST_ROWS = 2048


class Largest(NamedTuple):
    """Marks a result of a pass that combines by maximum, not by sum."""

    value: Array


def _combine(first: Any, second: Any) -> Any:
    """Merge the results of a pass over two sets of rows."""

    def merge(a: Any, b: Any) -> Any:
        if isinstance(a, Largest):
            return Largest(backend_of(a.value).xp.maximum(a.value, b.value))
        return a + b

    return jax.tree.map(merge, first, second, is_leaf=lambda node: isinstance(node, Largest))


class Source:
    """The rows of a fit. `batch` holds them all; a stream keeps just one there, for its shapes."""

    backend: Backend
    batch: Batch

    def total(self, function: Callable[..., Any], *operands: Any, light: bool = False) -> Any:
        """Sum `function(batch, *operands)` over blocks of rows.

        A `light` function needs little memory for each row, so it may get all rows at once.
        """
        raise NotImplementedError

    def whole(self) -> Batch:
        """All rows as one block."""
        return self.batch

    def transformed(self, key: object, design_of: Callable[[Batch], Design]) -> "Source | None":
        """The rows with another design, if a copy of it costs little. `key` identifies it."""
        return None

    def of(self, batch: Batch) -> "Source":
        """Other rows, summed in the same way."""
        return type(self)(batch)  # type: ignore[call-arg]

    def frozen(self) -> "Source":
        """The rows with no derivatives, for solvers whose loops cannot carry them."""
        return self


@dataclasses.dataclass(frozen=True)
class TracedRows(Source):
    """Rows in JAX arrays. If passes only multiply `X` by vectors, `vectors` says how many."""

    batch: Batch
    vectors: int | None = None
    backend = TRACED

    def total(self, function: Callable[..., Any], *operands: Any, light: bool = False) -> Any:
        batch = self.batch
        width, itemsize = batch.design.shape[1], batch.design.dtype.itemsize

        def in_blocks(rows: int) -> int:
            return batch.design._block_rows(None if light else rows)

        def of_block(block: Block) -> Any:
            rows = _rows_of(block, batch)
            if (self.vectors or 1) > 1 and rows.design._block_rows(wanted) < block.size == on_cpu:
                # A tile is sized for one vector. With several it overflows the cache, so cut it.
                return TracedRows(rows, self.vectors).total(function, *operands)
            return function(rows, *operands)

        def run(size: int) -> Any:
            return sum_blocks(of_block, len(batch.y), size, _combine)

        if self.vectors is None:
            wanted = _block_rows(width)
        else:
            entries = width + PRODUCT_VECTOR_WEIGHT * (self.vectors - 1)
            wanted = _block_rows(entries, PRODUCT_BLOCK_BYTES // itemsize, least=128)
        if self.vectors == 1 and width > MAX_BLOCKED_COLUMNS:
            return run(batch.design._block_rows(None))
        on_cpu, elsewhere = map(in_blocks, (wanted, _block_rows(width, ACCELERATOR_BLOCK_ENTRIES)))
        if on_cpu == elsewhere:
            return run(on_cpu)
        return jax.lax.platform_dependent(cpu=lambda: run(on_cpu), default=lambda: run(elsewhere))

    def transformed(self, key: object, design_of: Callable[[Batch], Design]) -> Source | None:
        is_short = len(self.batch.y) <= _block_rows(self.batch.design.shape[1])
        return self.of(self.batch.replace(design=design_of(self.batch))) if is_short else None

    def frozen(self) -> Source:
        return TracedRows(jax.lax.stop_gradient(self.batch))


def _block_rows(width: int, entries: int = DESIGN_BLOCK_ENTRIES, least: int = _LEAST_ROWS) -> int:
    """How many rows of this `width` fill a block of `entries`, as a power of two."""
    return max(least, 1 << (entries // max(width, 16)).bit_length() - 1)


def _rows_of(block: Block, batch: Batch) -> Batch:
    if block.size == block.num_rows:
        return batch
    rows = batch.select(block.take, batch.design._block(block.number, block.start, block.size))
    return rows.replace(frequencies=block.count_once(rows.frequencies, rows.design.dtype))


class HostRows(Source):
    """NumPy arrays. Each block of `X` is read in place, or widened to float64 when it is used."""

    backend = HOST

    def __init__(self, batch: Batch) -> None:
        (count, width), dense = batch.design.shape, batch.design._num_dense
        entries = max(dense, batch.likelihood._row_entries)
        self._size = min(KERNEL_ROWS[1], max(HOST_BLOCK_ENTRIES // entries, _LEAST_ROWS))
        if dense < width:  # each block makes a full Gram matrix, so a wide design needs long blocks
            self._size *= max(1, width**2 // (4 * self._size))
        self.batch = batch.take(slice(None)) if count <= self._size else batch
        self._last: tuple[object, Source | None] = None, None

    def blocks(self) -> Iterator[Batch]:
        if (count := len(self.batch.y)) <= self._size:
            return iter([self.batch])
        edges = [*range(0, count, self._size), count]
        # Even out the last two, since a short block would compile another size.
        edges[-2] = (edges[-3] + count) // 2
        return (self.batch.take(slice(*ends)) for ends in itertools.pairwise(edges))

    def total(self, function: Callable[..., Any], *operands: Any, light: bool = False) -> Any:
        return functools.reduce(_combine, (function(block, *operands) for block in self.blocks()))

    def whole(self) -> Batch:
        return self.batch.take(slice(None))

    def transformed(self, key: object, design_of: Callable[[Batch], Design]) -> Source | None:
        """The latest result is cached, since a path solves many times in one basis."""
        design = self.batch.design
        if key is not self._last[0] and design.shape[0] * design._num_dense <= HOST_BLOCK_ENTRIES:
            self._last = key, self.of((whole := self.whole()).replace(design=design_of(whole)))
        return self._last[1]
