"""How a design matrix is stored, and its products. None holds a column for the intercept.

Per-row results keep the rows on their last axis, where vector units want them.
"""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._linalg import matmul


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


def triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows and columns of an upper triangle, and each entry's place in it, mirrored."""
    rows, columns = np.triu_indices(size)
    index = np.zeros((size, size), np.int32)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    return rows, columns, index


def _stored(values: Array) -> Array:
    """Keep XLA from folding a transpose or a per-row formula into a product, which slows it."""
    return jax.lax.optimization_barrier(values)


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
        sharded: Whether the rows are spread over devices, where slicing would gather them.
        shared: Whether many fits use these rows under `vmap`.
    """

    rows: Array
    sharded: bool = static(False)
    shared: bool = static(False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.rows.shape[1]

    def _matvec(self, coef: Array) -> Array:
        if coef.shape[1] == 1:
            return matmul(self.rows, coef[:, 0])[None]
        return _stored(matmul(self.rows, coef)).T

    def _rmatvec(self, values: Array) -> Array:
        if len(values) == 1:
            return matmul(_stored(values[0]), self.rows)[:, None]
        return _stored(matmul(_stored(values), self.rows)).T

    def _dense(self) -> Array:
        return self.rows

    def _with_dense(self, columns: Array) -> Self:
        return dataclasses.replace(self, rows=columns)

    def _gram(self, weights: Array) -> Array:
        if not self.shared:
            return super()._gram(weights)
        # Under `vmap` this is one matrix product for the Hessians of all fits.
        columns = with_ones(self.rows)
        first, second, index = triangle(columns.shape[1])
        return matmul(weights, columns[:, first] * columns[:, second])[index]

    def _block_rows(self, wanted: int | None) -> int:
        if wanted is None or self.sharded or self.shared:
            return self.shape[0]
        return min(wanted, self.shape[0])

    def _block(self, index: Array, start: Array, size: int) -> Design:
        return Dense(jax.lax.dynamic_slice_in_dim(self.rows, start, size))

    @property
    def _can_sample(self) -> bool:
        return not self.sharded and not self.shared

    def _sample(self, stride: int) -> tuple[Design, np.ndarray]:
        return Dense(self.rows[::stride]), np.arange(0, len(self.rows), stride, dtype=np.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Borrowed(Design):
    """The rows of a NumPy array, read in place.

    JAX copies a buffer unless it starts on a 64-byte boundary, which may fall inside a row.

    Attributes:
        window: The array's entries from such a boundary on, cut into rows of the same length.
        skip: How many of them come before the design's first row; at most `MARGIN` rows' worth.
        last_rows: The last two blocks of the design, as a copy.
    """

    window: Array
    skip: Array
    last_rows: Array

    MARGIN: ClassVar[int] = 16

    @property
    def _num_borrowed(self) -> int:
        return len(self.window) - self.MARGIN

    @property
    def shape(self) -> tuple[int, int]:
        return self._num_borrowed + len(self.last_rows), self.window.shape[1]

    def _borrowed_rows(self, start: Array | int, count: int) -> Array:
        entries = jax.lax.dynamic_slice_in_dim(self.window, start, count + self.MARGIN).ravel()
        rows = jax.lax.dynamic_slice_in_dim(entries, self.skip, count * self.shape[1])
        return rows.reshape(count, -1)

    def _dense(self) -> Array:
        return jnp.concatenate([self._borrowed_rows(0, self._num_borrowed), self.last_rows])

    def _matvec(self, coef: Array) -> Array:
        return Dense(self._dense())._matvec(coef)

    def _rmatvec(self, values: Array) -> Array:
        return Dense(self._dense())._rmatvec(values)

    def _block_rows(self, wanted: int | None) -> int:
        return self.shape[0] if wanted is None else len(self.last_rows) // 2

    def _block(self, index: Array, start: Array, size: int) -> Design:
        return Dense(
            jax.lax.cond(
                start < self._num_borrowed,
                lambda: self._borrowed_rows(start, size),
                lambda: jax.lax.dynamic_slice_in_dim(
                    self.last_rows, start - self._num_borrowed, size
                ),
            )
        )

    @property
    def _can_sample(self) -> bool:
        return True

    def _sample(self, stride: int) -> tuple[Design, np.ndarray]:
        first = self._borrowed_rows(0, self._num_borrowed)[::stride]
        rest = self.last_rows[-self._num_borrowed % stride :: stride]
        return Dense(jnp.concatenate([first, rest])), np.arange(0, self.shape[0], stride, np.int32)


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
