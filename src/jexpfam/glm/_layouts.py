"""How a design matrix is stored, and its products. None holds a column for the intercept.

Per-row results keep the rows on their last axis, where vector units want them.
"""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._linalg import matmul

# From this width on, XLA's matrix-vector kernels beat a fused multiply and sum.
_WIDE = 512
_PARTS = 8


def static(default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that is part of a pytree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})


class Design:
    """A design matrix laid out for speed. Make one with `glm.design`; it stands for `X`."""

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns, with factors counted as their indicator columns."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        """The precision of everything that is computed from the design."""
        return next(leaf.dtype for leaf in jax.tree.leaves(self) if leaf.dtype.kind == "f")

    def __repr__(self) -> str:
        return f"Design({self.shape[0]} rows, {self.shape[1]} columns, {self.dtype})"

    @property
    def _num_dense(self) -> int:
        """The leading columns, which a change of basis may mix."""
        return self.shape[1]

    def _matvec(self, coef: Array) -> Array:
        """`(X coef)ᵀ`, from `(D, K)` to `(K, N)`."""
        raise NotImplementedError

    def _rmatvec(self, values: Array) -> Array:
        """`Xᵀ valuesᵀ`, from `(K, N)` to `(D, K)`."""
        raise NotImplementedError

    def _dense(self) -> Array:
        """The dense columns as one `(N, D)` array."""
        raise NotImplementedError

    def _with_dense(self, columns: Array) -> "Design":
        """The design with other values in its dense columns."""
        return Dense(columns)

    def _gram(self, weights: Array) -> Array:
        """`[1 X]ᵀ diag(weights) [1 X]`."""
        columns = with_ones(self._dense())
        return matmul((columns * weights[:, None]).T, columns)

    def _squared(self) -> "Design":
        """The design with every entry squared."""
        return self._with_dense(self._dense() ** 2)

    def _without_junk(self, used: Array) -> "Design":
        """Zero what could turn a sum into NaN in rows that are not `used`."""
        return self._with_dense(without_junk(self._dense(), used[:, None]))

    def _block_rows(self, wanted: int | None) -> int:
        """The rows in one block of a pass. `None` marks a pass that needs no scratch space."""
        return self.shape[0]

    def _block(self, index: Array, start: Array, size: int) -> "Design":
        """Block number `index`, which holds `size` rows from `start` on."""
        raise NotImplementedError

    @property
    def _can_sample(self) -> bool:
        """Whether `_sample` is cheap."""
        return False

    def _sample(self, stride: int) -> "tuple[Design, np.ndarray]":
        """About one row in `stride`, and their numbers."""
        raise NotImplementedError


def with_ones(columns: Array) -> Array:
    """Put the intercept's column in front."""
    return jnp.pad(columns, ((0, 0), (1, 0)), constant_values=1)


def without_junk(values: Array, used: Array) -> Array:
    """Zero unused values that are NaN or huge. Others stay, for derivatives in their weights."""
    harmless = jnp.abs(values) < float(jnp.finfo(values.dtype).max) ** 0.25
    return jnp.where(used | harmless, values, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dense(Design):
    """Rows as users hold them.

    Attributes:
        rows: Shape `(N, D)`.
        extra_rows: Two more blocks of rows. They let `rows` be an aligned view of a NumPy array,
            which JAX reads in place.
        sharded: Whether the rows are spread over devices, where slicing would gather them.
        shared: Whether many fits use these rows under `vmap`.
    """

    rows: Array
    extra_rows: Array | None = None
    sharded: bool = static(False)
    shared: bool = static(False)

    @property
    def _parts(self) -> list[Array]:
        return [self.rows] if self.extra_rows is None else [self.rows, self.extra_rows]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self._parts)), self.rows.shape[1]

    def _product(self, fused: Any, plain: Any, vectors: int, *operands: Array) -> Array:
        if vectors > 1 or self.sharded or self.shared or not 0 < self.shape[1] < _WIDE:
            return plain(*operands)
        return jax.lax.platform_dependent(*operands, cpu=fused, default=plain)

    def _matvec(self, coef: Array) -> Array:
        def fused(x: Array, coef: Array) -> Array:
            return jnp.sum(x * coef[:, 0], axis=1)[None]

        def plain(x: Array, coef: Array) -> Array:
            return matmul(coef.T, x.T)

        parts = [self._product(fused, plain, coef.shape[1], x, coef) for x in self._parts]
        return jnp.concatenate(parts, axis=1)

    def _rmatvec(self, values: Array) -> Array:
        def fused(x: Array, values: Array) -> Array:
            # Summing in parts gives XLA an axis to spread over the cores.
            parts = math.gcd(len(x), _PARTS)
            products = x.reshape(parts, -1, x.shape[1]) * values.reshape(parts, -1, 1)
            return jnp.sum(jnp.sum(products, axis=1), axis=0)[:, None]

        def plain(x: Array, values: Array) -> Array:
            return matmul(values, x).T

        # Without the barrier XLA recomputes the per-row values for every column.
        values = jax.lax.optimization_barrier(values)
        pieces = [values] if self.extra_rows is None else jnp.split(values, [len(self.rows)], 1)
        products = zip(self._parts, pieces, strict=True)
        return functools.reduce(
            jnp.add, (self._product(fused, plain, len(v), x, v) for x, v in products)
        )

    def _dense(self) -> Array:
        return jnp.concatenate(self._parts)

    def _with_dense(self, columns: Array) -> Self:
        return dataclasses.replace(self, rows=columns, extra_rows=None)

    def _without_junk(self, used: Array) -> Self:
        if self.extra_rows is None:
            return self._with_dense(without_junk(self.rows, used[:, None]))
        first, rest = jnp.split(used[:, None], [len(self.rows)])
        rows, extra_rows = without_junk(self.rows, first), without_junk(self.extra_rows, rest)
        return dataclasses.replace(self, rows=rows, extra_rows=extra_rows)

    def _gram(self, weights: Array) -> Array:
        if not self.shared:
            return super()._gram(weights)
        # Under `vmap` this is one matrix product for the Hessians of all fits.
        columns = with_ones(self._dense())
        first, second = np.triu_indices(columns.shape[1])
        index = np.zeros((columns.shape[1],) * 2, np.int32)
        index[first, second] = index[second, first] = np.arange(len(first))
        return matmul(weights, columns[:, first] * columns[:, second])[index]

    def _block_rows(self, wanted: int | None) -> int:
        if wanted is None or self.sharded or self.shared:
            return self.shape[0]
        if self.extra_rows is not None and wanted < self.shape[0]:
            return len(self.extra_rows) // 2
        return min(wanted, self.shape[0])

    def _block(self, index: Array, start: Array, size: int) -> Design:
        def cut(x: Array, start: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, start, size)

        extra_rows, split = self.extra_rows, len(self.rows)
        if extra_rows is None:
            return Dense(cut(self.rows, start))
        return Dense(
            jax.lax.cond(
                start < split, lambda: cut(self.rows, start), lambda: cut(extra_rows, start - split)
            )
        )

    @property
    def _can_sample(self) -> bool:
        return not self.sharded and not self.shared

    def _sample(self, stride: int) -> tuple[Design, np.ndarray]:
        return Dense(self.rows[::stride]), np.arange(0, len(self.rows), stride, dtype=np.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tiled(Design):
    """Column-major tiles that fit a CPU's cache, so that loss and gradient read memory once.

    Each tile is a buffer of its own, because XLA copies a slice of a stacked array before it
    multiplies. The last tile ends at the last row, and so may overlap the one before it.
    """

    tiles: tuple[Array, ...]
    num_rows: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, len(self.tiles[0])

    @property
    def _starts(self) -> list[int]:
        size = self.tiles[0].shape[1]
        return [min(index * size, self.num_rows - size) for index in range(len(self.tiles))]

    def _join(self, pieces: list[Array]) -> Array:
        overlap = sum(piece.shape[1] for piece in pieces) - self.num_rows
        return jnp.concatenate([*pieces[:-1], pieces[-1][:, overlap:]], axis=1)

    def _matvec(self, coef: Array) -> Array:
        return self._join([matmul(coef.T, tile) for tile in self.tiles])

    def _rmatvec(self, values: Array) -> Array:
        coef = jax.ShapeDtypeStruct((self.shape[1], len(values)), values.dtype)
        return jax.linear_transpose(self._matvec, coef)(values)[0]

    def _dense(self) -> Array:
        return self._join(list(self.tiles)).T

    def _without_junk(self, used: Array) -> Self:
        return self  # `design` lets none in

    def _block_rows(self, wanted: int | None) -> int:
        return self.tiles[0].shape[1]

    def _block(self, index: Array, start: Array, size: int) -> Design:
        return _Tile(self.tiles, index)

    @property
    def _can_sample(self) -> bool:
        return True

    def _sample(self, stride: int) -> tuple[Design, np.ndarray]:
        within = np.arange(0, self.tiles[0].shape[1], stride, dtype=np.int32)
        columns = jnp.concatenate([tile[:, ::stride] for tile in self.tiles], axis=1)
        return Dense(columns.T), np.concatenate([start + within for start in self._starts])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Tile(Design):
    """The tile with a traced number. A `switch` reads it in place."""

    tiles: tuple[Array, ...]
    index: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.tiles[0].shape[1], self.tiles[0].shape[0]

    def _select(self, function: Any) -> Array:
        return jax.lax.switch(self.index, [functools.partial(function, t) for t in self.tiles])

    def _matvec(self, coef: Array) -> Array:
        if coef.shape[1] == 1:
            return self._select(lambda tile: matmul(coef[:, 0], tile))[None]
        return self._select(lambda tile: matmul(coef.T, tile))

    def _rmatvec(self, values: Array) -> Array:
        if len(values) == 1:
            return self._select(lambda tile: matmul(tile, values[0]))[:, None]
        return self._select(lambda tile: matmul(tile, values.T))

    def _dense(self) -> Array:
        return self._select(lambda tile: tile).T

    def _without_junk(self, used: Array) -> Self:
        return self
