"""Designs that are mostly zeros: factors kept as codes, and sparse matrices."""

import dataclasses
import itertools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ops import segment_sum

from jexpfam.glm._data._layouts import Dense, Design, with_ones, without_junk
from jexpfam.numerics._static import static

_RUN_LENGTH = 1024
_MAX_PARTIAL_SUMS = 1 << 20


def _sum_by(values: Array, groups: Array, count: int) -> Array:
    """`segment_sum`, in float32 by way of partial sums, since a long running sum drifts."""
    parts = min(len(values) // _RUN_LENGTH, _MAX_PARTIAL_SUMS // count)
    if values.dtype != jnp.float32 or parts < 2:
        return segment_sum(values, groups, count)
    part = jnp.arange(len(values), dtype=jnp.int32) // -(-len(values) // parts)
    partial = segment_sum(values, part * count + groups, parts * count)
    return jnp.sum(partial.reshape(parts, count, *values.shape[1:]), axis=0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Coded(Design):
    """Dense columns, then an indicator for each level but the first of each factor."""

    columns: Dense
    codes: tuple[Array, ...]
    levels: tuple[int, ...] = static()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes[0]), self._num_dense + sum(self.levels) - len(self.levels)

    @property
    def _num_dense(self) -> int:
        return self.columns.shape[1]

    def _matvec(self, coef: Array) -> Array:
        ends = np.cumsum([self._num_dense, *(count - 1 for count in self.levels)])
        dense, *effects = jnp.split(coef, ends[:-1])
        z = self.columns._matvec(dense)
        for effect, codes in zip(effects, self.codes, strict=True):
            # A code out of range, which only `jit` lets through, gives NaN.
            table = jnp.pad(effect.T, ((0, 0), (1, 0)))
            z += table.at[:, codes].get(mode="fill", wrap_negative_indices=False)
        return z

    def _by_level(self, values: Array) -> list[Array]:
        factors = zip(self.codes, self.levels, strict=True)
        return [_sum_by(values, codes, count)[1:] for codes, count in factors]

    def _rmatvec(self, values: Array) -> Array:
        if len(values) == 1:
            by_level = [sums[:, None] for sums in self._by_level(values[0])]
        else:
            by_level = self._by_level(values.T)
        return jnp.concatenate([self.columns._rmatvec(values), *by_level])

    def _gram(self, weights: Array) -> Array:
        with_dense = self._by_level(with_ones(self._dense()) * weights[:, None])
        blocks = {(a, a): jnp.diag(sums[:, 0]) for a, sums in enumerate(with_dense)}
        factors = range(len(self.codes))
        for a, b in itertools.combinations(factors, 2):
            cells = self.codes[a] * self.levels[b] + self.codes[b]
            table = _sum_by(weights, cells, self.levels[a] * self.levels[b])
            blocks[a, b] = table.reshape(self.levels[a], self.levels[b])[1:, 1:]
            blocks[b, a] = blocks[a, b].T
        top = [self.columns._gram(weights), *(sums.T for sums in with_dense)]
        return jnp.block(
            [top, *([with_dense[a], *(blocks[a, b] for b in factors)] for a in factors)]
        )

    def _dense(self) -> Array:
        return self.columns._dense()

    def _with_dense(self, columns: Array) -> Self:
        return dataclasses.replace(self, columns=self.columns._with_dense(columns))

    @property
    def _can_sample(self) -> bool:
        return self.columns._can_sample

    def _sample(self, stride: int) -> tuple[Design, np.ndarray]:
        columns, rows = self.columns._sample(stride)
        codes = tuple(codes[::stride] for codes in self.codes)
        return Coded(Dense(columns._dense()), codes, self.levels), rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sparse(Design):
    """The nonzero entries, sorted by row and then by column, with none repeated."""

    values: Array
    row_index: Array
    column_index: Array
    size: tuple[int, int] = static()
    longest_row: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def _num_dense(self) -> int:
        return 0

    def _matvec(self, coef: Array) -> Array:
        products = self.values[:, None] * coef[self.column_index]
        return segment_sum(products, self.row_index, self.size[0], indices_are_sorted=True).T

    def _rmatvec(self, values: Array) -> Array:
        products = self.values[:, None] * values.T[self.row_index]
        return _sum_by(products, self.column_index, self.size[1])

    def _gram(self, weights: Array) -> Array:
        weighted = self.values * weights[self.row_index]
        entries = self.values, self.row_index, self.column_index
        padded = [jnp.pad(array, (0, self.longest_row)) for array in entries]

        def add_pairs(gap: Array, upper: Array) -> Array:
            """Pair each entry with the one `gap` places on, if that is in the same row."""
            values, rows, columns = (
                jax.lax.dynamic_slice_in_dim(array, gap, len(weighted)) for array in padded
            )
            products = jnp.where(rows == self.row_index, weighted * values, 0)
            return upper.at[self.column_index, columns].add(products)

        zeros = jnp.zeros((self.size[1],) * 2, weighted.dtype)
        upper = jax.lax.fori_loop(0, self.longest_row, add_pairs, zeros)
        sums = self._rmatvec(weights[None])
        corner = jnp.sum(weights).reshape(1, 1)
        return jnp.block([[corner, sums.T], [sums, upper + jnp.triu(upper, 1).T]])

    def _dense(self) -> Array:
        return jnp.zeros((self.size[0], 0), self.values.dtype)

    def _with_dense(self, columns: Array) -> Self:
        return self

    def _squared(self) -> Self:
        return dataclasses.replace(self, values=self.values**2)

    def _without_junk(self, used: Array) -> Self:
        return dataclasses.replace(self, values=without_junk(self.values, used[self.row_index]))
