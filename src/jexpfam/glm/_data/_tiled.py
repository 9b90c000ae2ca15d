"""Large dense designs on a CPU, stored so that a pass over their blocks reads memory once."""

import dataclasses
import functools
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._layouts import Dense, Design, widened
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics.tracing._blocks import block_starts
from jexpfam.numerics.tracing._static import static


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
    def _starts(self) -> np.ndarray:
        return block_starts(self.num_rows, self.tiles[0].shape[1])

    def _join(self, pieces: list[Array]) -> Array:
        overlap = sum(piece.shape[1] for piece in pieces) - self.num_rows
        xp = backend_of(pieces[0]).xp
        return xp.concatenate([*pieces[:-1], pieces[-1][:, overlap:]], axis=1)

    def _matvec(self, coef: Array) -> Array:
        return self._join([matmul(coef.T, tile) for tile in self.tiles])

    def _rmatvec(self, values: Array) -> Array:
        coef = jax.ShapeDtypeStruct((self.shape[1], len(values)), values.dtype)
        return jax.linear_transpose(self._matvec, coef)(values)[0]

    def _dense(self) -> Array:
        return self._join(list(self.tiles)).T

    def _without_junk(self, used: Array) -> Self:
        return self  # `glm.design` has checked that all entries are finite

    def _block_rows(self, wanted: int | None) -> int:
        return self.tiles[0].shape[1]

    def _block(self, index: Array, start: Array, size: int) -> Design:
        return _Tile(self.tiles, index)

    @property
    def _can_sample(self) -> bool:
        return True

    def _rows(self, rows: slice) -> Design:
        start, stop, step = rows.indices(self.num_rows)
        pieces = []
        for tile, first in zip(self.tiles, self._starts.tolist(), strict=True):
            if wanted := range(start, min(stop, first + tile.shape[1]), step):
                pieces.append(tile[:, start - first : wanted.stop - first : step])
                start = wanted[-1] + step
        xp = backend_of(pieces[0]).xp
        joined = pieces[0] if len(pieces) == step == 1 else xp.concatenate(pieces, axis=1)
        return Dense(widened(joined).T)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Tile(Design):
    """The tile at a traced `index`. A product is a `switch` over the tiles, so none is copied."""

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

    def _block_rows(self, wanted: int | None) -> int:
        return min(wanted or self.shape[0], self.shape[0])

    def _block(self, index: Array, start: Array, size: int) -> Design:
        part = self._select(lambda tile: jax.lax.dynamic_slice_in_dim(tile, start, size, 1))
        return _Tile((part,), 0 * index)

    def _without_junk(self, used: Array) -> Self:
        return self
