"""Large dense designs on a CPU, stored so that a pass over their blocks reads memory once."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.glm._data._layouts import Dense, Design
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics._static import static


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
        return Dense(jnp.concatenate([first, rest])), np.arange(
            0, self.shape[0], stride, dtype=np.int32
        )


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
