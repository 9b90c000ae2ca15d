"""Designs that are mostly zeros: factors kept as codes, and sparse matrices."""

import dataclasses
import functools
import itertools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.glm._data._layouts import Dense, Design, widened
from jexpfam.numerics._backend import HOST, TRACED, backend_of
from jexpfam.numerics._masking import without_junk
from jexpfam.numerics._sizes import MAX_JOINT_LEVELS
from jexpfam.numerics.tracing._static import pytree, static


@pytree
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

    @functools.cached_property
    def _groups(self) -> list[tuple[list[int], Array]]:
        """Sets of factors, each with one code for all its levels, which spares passes over rows."""
        if backend_of(*self.codes) is not HOST:  # a joint code could hide one that is out of range
            return [([factor], codes) for factor, codes in enumerate(self.codes)]
        most, groups = min(MAX_JOINT_LEVELS, self.shape[0]), []
        left = sorted(range(len(self.levels)), key=self.levels.__getitem__, reverse=True)
        while left:
            members = [left.pop(0)]
            joint, size = self.codes[members[0]], self.levels[members[0]]
            while left and size * (count := self.levels[left[-1]]) <= most:
                members.append(left.pop())
                joint, size = joint * count + self.codes[members[-1]], size * count
            groups.append((members, joint.astype(np.intp)))  # or NumPy would convert at each use
        return groups

    def _matvec(self, coef: Array) -> Array:
        start, backend, tables = self._num_dense, backend_of(coef), []
        z = self.columns._matvec(coef[:start])
        for count in self.levels:
            effects, start = coef[start : start + count - 1].T, start + count - 1
            tables.append(backend.xp.concatenate([backend.xp.zeros_like(coef[:1].T), effects], 1))
        for (first, *others), codes in self._groups:
            table = tables[first]
            for factor in others:
                table = (table[:, :, None] + tables[factor][:, None]).reshape(len(table), -1)
            # Under `jit` the codes are unchecked, and one that is out of range gives NaN.
            z = z + backend.look_up(table, codes)
        return z

    def _by_level(self, values: Array) -> list[Array]:
        found = {}
        for members, codes in self._groups:
            shape = [self.levels[factor] for factor in members]
            cells = backend_of(values).sum_by(values, codes, math.prod(shape))
            cells = cells.reshape(*shape, *values.shape[1:])
            for axis, factor in enumerate(members):
                found[factor] = cells.sum(tuple({*range(len(shape))} - {axis}))[1:]
        return [found[factor] for factor in sorted(found)]

    def _rmatvec(self, values: Array) -> Array:
        if len(values) == 1:
            by_level = [sums[:, None] for sums in self._by_level(values[0])]
        else:
            by_level = self._by_level(values.T)
        return backend_of(values).xp.concatenate([self.columns._rmatvec(values), *by_level])

    def _gram(self, weights: Array, centre: Array | None = None) -> Array:
        backend, factors = backend_of(weights), range(len(self.codes))
        xp, dense = backend.xp, self._dense().T
        dense = dense if centre is None else dense - centre[:, None]
        weights = weights.astype(dense.dtype, copy=False)
        with_dense = self._by_level(xp.concatenate([weights[None], dense * weights[None]]).T)
        blocks = {(a, a): xp.diag(sums[:, 0]) for a, sums in enumerate(with_dense)}
        for a, b in itertools.combinations(factors, 2):
            cells = self.codes[a] * self.levels[b] + self.codes[b]
            table = backend.sum_by(weights, cells, self.levels[a] * self.levels[b])
            blocks[a, b] = table.reshape(self.levels[a], self.levels[b])[1:, 1:]
            blocks[b, a] = blocks[a, b].T
        top = [self.columns._gram(weights, centre), *(sums.T for sums in with_dense)]
        return xp.block(
            [top, *([with_dense[a], *(blocks[a, b] for b in factors)] for a in factors)]
        )

    def _dense(self) -> Array:
        return self.columns._dense()

    def _expanded(self) -> Design:
        dense, backend = self._dense(), backend_of(self.codes[0])
        indicators = [
            backend.look_up(backend.xp.eye(count, dtype=dense.dtype)[1:], codes).T
            for codes, count in zip(self.codes, self.levels, strict=True)
        ]
        return self.columns._with_dense(backend.xp.concatenate([dense, *indicators], axis=1))

    def _with_dense(self, columns: Array) -> Self:
        return type(self)(self.columns._with_dense(columns), self.codes, self.levels)

    def _rows(self, rows: Any) -> Design:
        # `ravel` gathers strided codes, which are read many times.
        codes = tuple(codes[rows].ravel().astype(np.int32, copy=False) for codes in self.codes)
        return Coded(self.columns._rows(rows), codes, self.levels)

    @property
    def _can_sample(self) -> bool:
        return self.columns._can_sample


class _NoDenseColumns(Design):
    _num_dense = 0

    def _with_dense(self, columns: Array) -> Self:
        return self

    def _bordered(self, gram: Array, weights: Array) -> Array:
        """Add the intercept's row and column to a Gram matrix."""
        sums, corner = self._rmatvec(weights[None]), weights.sum().reshape(1, 1)
        return backend_of(weights).xp.block([[corner, sums.T], [sums, gram]])


@pytree
class Sparse(_NoDenseColumns):
    """The nonzero entries, sorted by row and then by column, with none repeated."""

    values: Array
    row_index: Array
    column_index: Array
    size: tuple[int, int] = static()
    longest_row: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def _matvec(self, coef: Array) -> Array:
        products = self.values[:, None] * coef[self.column_index]
        return jax.ops.segment_sum(
            products, self.row_index, self.size[0], indices_are_sorted=True
        ).T

    def _rmatvec(self, values: Array) -> Array:
        products = self.values[:, None] * values.T[self.row_index]
        return TRACED.sum_by(products, self.column_index, self.size[1])

    def _gram(self, weights: Array, centre: Array | None = None) -> Array:
        weighted = self.values * weights[self.row_index]
        entries = self.values, self.row_index, self.column_index
        padded = [jnp.pad(array, (0, self.longest_row)) for array in entries]

        def add_pairs(gap: Array, upper: Array) -> Array:
            """Pair each entry with the one `gap` places on, if that is in the same row."""
            values, rows, columns = (
                jax.lax.dynamic_slice_in_dim(array, gap, len(weighted)) for array in padded
            )
            products = jnp.where(rows == self.row_index, weighted * values, 0)
            cells = self.column_index * self.size[1] + columns
            return upper + TRACED.sum_by(products, cells, upper.size).reshape(upper.shape)

        zeros = jnp.zeros((self.size[1],) * 2, weighted.dtype)
        upper = jax.lax.fori_loop(0, self.longest_row, add_pairs, zeros)
        return self._bordered(upper + jnp.triu(upper, 1).T, weights)

    def _dense(self) -> Array:
        return jnp.zeros((self.size[0], 0), self.values.dtype)

    def _expanded(self) -> Design:
        zeros = jnp.zeros(self.size, self.values.dtype)
        return Dense(zeros.at[self.row_index, self.column_index].set(self.values))

    def _squared(self) -> Self:
        return dataclasses.replace(self, values=self.values**2)

    def _without_junk(self, used: Array) -> Self:
        values = without_junk(self.values, used[self.row_index], factors=True)
        return dataclasses.replace(self, values=values)

    def _on_host(self) -> Design:
        from scipy.sparse import csr_array  # slow to import, so only users of sparse matrices do

        values, rows, columns = jax.tree.leaves(super()._on_host())
        starts = np.searchsorted(rows, np.arange(self.size[0] + 1, dtype=rows.dtype))
        return _ScipySparse(csr_array((widened(values), columns, starts), self.size))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _ScipySparse(_NoDenseColumns):
    """A sparse design on the host, in rows."""

    matrix: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def _with_values(self, values: Any) -> "_ScipySparse":
        old = self.matrix
        return _ScipySparse(type(old)((values, old.indices, old.indptr), old.shape))

    def _by_entry(self, values: Any) -> Any:
        return np.repeat(values, np.diff(self.matrix.indptr))

    def _matvec(self, coef: Array) -> Array:
        return (self.matrix @ coef).T

    def _rmatvec(self, values: Array) -> Array:
        return self.matrix.T @ values.T

    def _gram(self, weights: Array, centre: Array | None = None) -> Array:
        weighted = self._with_values(self.matrix.data * self._by_entry(weights)).matrix
        return self._bordered((self.matrix.T @ weighted).toarray(), weights)

    def _dense(self) -> Any:
        return np.zeros((self.shape[0], 0))

    def _expanded(self) -> Design:
        return Dense(self.matrix.toarray())

    def _squared(self) -> Design:
        return self._with_values(self.matrix.data**2)

    def _without_junk(self, used: Array) -> Design:
        return self._with_values(without_junk(self.matrix.data, self._by_entry(used), factors=True))

    def _on_host(self) -> Design:
        return self

    def _rows(self, rows: Any) -> Design:
        return _ScipySparse(self.matrix[rows])
