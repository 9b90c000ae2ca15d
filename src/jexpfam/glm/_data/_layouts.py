"""How a design matrix is stored, and its products. None holds a column for the intercept.

The arrays are JAX's in a traced fit and NumPy's on the host. Per-row results keep the rows on their
last axis, so that arithmetic on them vectorises.
"""

import functools
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics._masking import without_junk
from jexpfam.numerics._packing import triangle
from jexpfam.numerics.tracing._blocks import block_starts
from jexpfam.numerics.tracing._static import pytree, static


class Design:
    """A design matrix laid out for speed. Make one with `glm.design`; it stands for `X`."""

    # The same design in NumPy, where JAX's arrays had to round it.
    _unrounded: "Design | None" = None
    _labels: tuple[Any, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns, with factors counted as their indicator columns."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        """The precision of everything that is computed from the design."""
        return jax.dtypes.canonicalize_dtype(self._stored_dtype)

    @property
    def _as_given(self) -> "Design":
        """The design with all the digits that it was given in."""
        return self._unrounded or self

    @property
    def _stored_dtype(self) -> np.dtype:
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
        """The dense columns as one array."""
        raise NotImplementedError

    def _expanded(self) -> "Design":
        """The design with every column dense."""
        return self

    def _with_dense(self, columns: Array) -> "Design":
        """The design with other values in its dense columns."""
        return Dense(columns)

    def _gram(self, weights: Array, centre: Array | None = None) -> Array:
        """`[1 X]ᵀ diag(weights) [1 X]`, with any `centre` taken from the dense columns."""
        return backend_of(weights).gram(self._dense(), weights, centre)

    def _squared(self) -> "Design":
        """The design with every entry squared."""
        return self._with_dense(self._dense() ** 2)

    def _without_junk(self, used: Array) -> "Design":
        """Zero what could turn a sum into NaN in rows that are not `used`."""
        return self._with_dense(without_junk(self._dense(), used[:, None], factors=True))

    def _on_host(self) -> "Design":
        """The design in NumPy arrays, with no copy."""
        return self._unrounded or jax.tree.map(np.asarray, self)

    def _rows(self, rows: Any) -> "Design":
        """A slice of the rows. On the host it is in float64, and a mask may stand for the slice."""
        raise NotImplementedError

    @property
    def _can_sample(self) -> bool:
        """Whether `_rows` with a stride is cheap, and likely to keep the rank."""
        return False

    def _block_rows(self, wanted: int | None) -> int:
        """How many rows a block of a traced pass gets. `wanted=None` sets no limit."""
        return self.shape[0]

    def _block(self, index: Array, start: Array, size: int) -> "Design":
        """Block number `index` of a traced pass, which holds `size` rows from `start` on."""
        raise NotImplementedError


def widened(values: Any) -> Any:
    """NumPy's numbers in double precision. JAX's stay as they are."""
    if not isinstance(values, np.ndarray):
        return values
    dtype = np.complex128 if values.dtype.kind == "c" else np.float64
    return values.astype(dtype, copy=False).view()  # a new view; see `convert_arrays_afresh`


@pytree
class Dense(Design):
    """Rows as users hold them.

    Attributes:
        rows: Shape `(N, D)`.
        sharded: Whether the rows are spread over devices, where slicing would gather them.
        shared: Whether many fits use these rows under `vmap`.
    """

    rows: Array
    sharded: bool = static(default=False)
    shared: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.rows.shape[1]

    def _matvec(self, coef: Array) -> Array:
        backend = backend_of(self.rows, coef)
        if coef.shape[1] == 1:
            return backend.matmul(self.rows, coef[:, 0])[None]
        return backend.unfused(backend.matmul(self.rows, coef)).T

    def _rmatvec(self, values: Array) -> Array:
        backend = backend_of(self.rows, values)
        if len(values) == 1:
            return backend.matmul(backend.unfused(values[0]), self.rows)[:, None]
        return backend.unfused(backend.matmul(backend.unfused(values), self.rows)).T

    def _dense(self) -> Array:
        return self.rows

    def _with_dense(self, columns: Array) -> Self:
        return type(self)(columns, self.sharded, self.shared)

    def _gram(self, weights: Array, centre: Array | None = None) -> Array:
        if not self.shared or centre is not None:
            return super()._gram(weights, centre)
        # Under `vmap` this is one matrix product for the Hessians of all fits.
        columns = backend_of(weights).xp.pad(self.rows, ((0, 0), (1, 0)), constant_values=1)
        first, second, index = triangle(columns.shape[1])
        return backend_of(weights).matmul(weights, columns[:, first] * columns[:, second])[index]

    def _rows(self, rows: Any) -> "Dense":
        return Dense(widened(self.rows[rows]))

    @property
    def _can_sample(self) -> bool:
        return not self.sharded and not self.shared

    def _block_rows(self, wanted: int | None) -> int:
        if wanted is None or self.sharded or self.shared:
            return self.shape[0]
        return min(wanted, self.shape[0])

    def _block(self, index: Array, start: Array, size: int) -> Design:
        return Dense(jax.lax.dynamic_slice_in_dim(self.rows, start, size))


@pytree
class Tiled(Design):
    """Large dense rows on a CPU, in column-major tiles so that loss and gradient read memory once.

    Each tile is a buffer of its own, because XLA copies a slice of a stacked array before it
    multiplies. The last tile ends at the last row, and so may overlap the one before it.
    """

    tiles: tuple[Array, ...]
    num_rows: int = static()
    _can_sample = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, len(self.tiles[0])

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

    def _rows(self, rows: slice) -> Design:
        start, stop, step = rows.indices(self.num_rows)
        pieces, starts = [], block_starts(self.num_rows, self.tiles[0].shape[1])
        for tile, first in zip(self.tiles, starts.tolist(), strict=True):
            if wanted := range(start, min(stop, first + tile.shape[1]), step):
                pieces.append(tile[:, start - first : wanted.stop - first : step])
                start = wanted[-1] + step
        xp = backend_of(pieces[0]).xp
        joined = pieces[0] if len(pieces) == step == 1 else xp.concatenate(pieces, axis=1)
        return Dense(widened(joined).T)


@pytree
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
