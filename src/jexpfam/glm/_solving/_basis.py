"""The coordinates in which a fit is solved, and the design as seen in them.

Coefficients here have shape `(P, K)` with `P = 1 + D`; the first row is the intercept's, whether or
not the model has one. `beta` is in the user's coordinates and `gamma` in those of a basis. A flat
vector holds them row by row, and then any auxiliary parameters.
"""

from typing import Any, Literal

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._layouts import Dense, Design
from jexpfam.glm._data._sources import Source
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._packing import triangle
from jexpfam.numerics._sizes import COLUMNS_AT_ONCE
from jexpfam.numerics.tracing._static import pytree, static

Kind = Literal["exact", "lazy", "applied", "null"]


@pytree
class Basis:
    """The dense columns become `[1, X − centre] @ transform`; the others stay as they are.

    Attributes:
        centre: Shape `(dense columns,)`.
        transform: Upper triangular, or a vector for a diagonal. Aliased columns are zero.
        aliased: Shape `(P,)`; the intercept counts as aliased in a model without one.
        kind: `exact` transforms the rows before any sum, which is what keeps an ill-conditioned
            design accurate. `lazy` transforms the sums. `applied` goes with rows that are already
            transformed. `null` ignores the design, with `P = 1`.
    """

    centre: Array
    transform: Array
    aliased: Array
    kind: Kind = static(default="exact")

    def replace(self, **fields: Any) -> "Basis":
        return Basis(**(vars(self) | fields))

    def mix(self, values: Array, transpose: bool = False) -> Array:
        """Multiply by `transform`, with no centring."""
        backend, transform, size = backend_of(values), self.transform, len(self.transform)
        if transform.ndim == 1:
            mixed = transform[:, None] * values[:size]
        else:
            mixed = backend.matmul(transform.T if transpose else transform, values[:size])
        return mixed if size == len(values) else backend.xp.concatenate([mixed, values[size:]])

    def _shifted(self, values: Array, sign: int) -> Array:
        """Add the centre's predictor to the intercept, or subtract it."""
        shift = (self.centre[:, None] * values[1 : len(self.transform)]).sum(axis=0)
        is_intercept = np.arange(len(values))[:, None] == 0
        return values + backend_of(values).xp.where(is_intercept, sign * shift[None], 0)

    def expand(self, gamma: Array) -> Array:
        """`beta` from `gamma`."""
        return self._shifted(self.mix(gamma), -1)

    def unmix(self, values: Array) -> Array:
        """Undo `mix`, dropping aliased coefficients."""
        backend, size = backend_of(values), len(self.transform)
        xp, aliased = backend.xp, self.aliased[:size]
        values = xp.where(self.aliased[:, None], 0, values)
        if self.transform.ndim == 1:
            head = values[:size] / xp.where(aliased, 1, self.transform)[:, None]
        else:
            head = backend.solve_triangular(self.transform + xp.diag(aliased), values[:size])
        return xp.concatenate([head, values[size:]])

    def contract(self, beta: Array) -> Array:
        """`gamma` from `beta`, dropping aliased coefficients."""
        kept = backend_of(beta).xp.where(self.aliased[:, None], 0, beta)
        return self.unmix(self._shifted(kept, 1))

    def pull_back(self, gradient: Array) -> Array:
        """A gradient in `gamma` from one in `beta`: the transpose of `expand`."""
        xp, rest = backend_of(gradient).xp, len(gradient) - len(self.transform)
        zeros = xp.zeros(1 + rest, gradient.dtype)
        centre = xp.concatenate([zeros[:1], self.centre, zeros[1:]])
        return self.mix(gradient - centre[:, None] * gradient[:1], transpose=True)

    def widened(self, num_dense: int) -> "Basis":
        """The same basis for a design in which more of the columns are dense."""
        xp, extra = backend_of(self.transform).xp, num_dense - len(self.centre)
        is_new = np.arange(1 + num_dense) > len(self.centre)
        transform = xp.pad(self.transform, (0, extra))
        transform += is_new if transform.ndim == 1 else np.diag(is_new)
        return Basis(xp.pad(self.centre, (0, extra)), transform, self.aliased, self.kind)


def null_basis(like: Array) -> Basis:
    """The basis of the model with only an intercept."""
    xp = backend_of(like).xp
    return Basis(xp.zeros(0, like.dtype), xp.ones(1, like.dtype), xp.zeros(1, bool), "null")


class View:
    """The design of a batch with its intercept, in a basis or else in the user's coordinates."""

    def __init__(self, batch: Batch, basis: Basis | None = None) -> None:
        self.batch, self.backend = batch, batch.backend
        self._size = batch.likelihood._num_predictors
        design, kind = batch.design, "exact" if basis is None else basis.kind
        # A lazy basis is applied to the sums. In any other, the intercept's column holds `_one`.
        self._lazy = basis if kind == "lazy" else None
        self._one = None if basis is None or kind == "lazy" else basis.transform.ravel()[0]
        if kind == "null":
            design = Dense(self.backend.xp.zeros((len(batch.y), 0), batch.y.real.dtype))
        elif kind != "applied" and (used := batch.used) is not None:
            design = design._without_junk(used)
        if kind == "exact" and basis is not None:
            design = self._transformed(design, basis)
        self.design: Design = design

    def _transformed(self, design: Design, basis: Basis) -> Design:
        # New rows may hold as codes what the fit had as dense columns, or the reverse.
        if design._num_dense < len(basis.centre):
            design = design._expanded()
        if design._num_dense > len(basis.centre):
            basis = basis.widened(design._num_dense)
        centred, transform = design._dense() - basis.centre[None], basis.transform
        if transform.ndim == 1:
            return design._with_dense(centred * transform[None, 1:])
        columns = self.backend.matmul(centred, transform[1:, 1:])
        columns += transform[:1, 1:]
        return design._with_dense(columns)

    def _times_one(self, values: Array) -> Array:
        return values if self._one is None else self._one * values

    def product(self, gamma: Array) -> Array:
        """The design times coefficients, from `(P, K)` to `(K, N)`."""
        beta = gamma if self._lazy is None else self._lazy.expand(gamma)
        return self.design._matvec(beta[1:]) + self._times_one(beta[0])[:, None]

    def predictor(self, gamma: Array) -> Array:
        """The linear predictor, with the offset."""
        z = self.product(gamma)
        return z if self.batch.offset is None else z + self.batch.offset.T

    def pull_back(self, values: Array) -> Array:
        """The transpose of `product`."""
        constant = self._times_one(values.sum(axis=1))[None]
        sums = self.backend.xp.concatenate([constant, self.design._rmatvec(values)])
        return sums if self._lazy is None else self._lazy.pull_back(sums)

    def gram(self, weights: Array) -> Array:
        """`Σ weights · x xᵀ` in the basis, summed in the precision of `weights`: `(P, P)`."""
        lazy = self._lazy
        gram = self.design._gram(weights, None if lazy is None else lazy.centre)
        gram = gram.astype(self.batch.y.real.dtype, copy=False)
        if lazy is not None:
            return lazy.mix(lazy.mix(gram, transpose=True).T, transpose=True)
        scale = self.backend.xp.where(np.arange(len(gram)) == 0, self._one, 1)
        return gram * scale[None] * scale[:, None]

    def gram_diagonal(self, weights: Array) -> Array:
        """`Σ weights · x²`, from `(K, N)` to `(P, K)`. The basis must not be lazy."""
        constant = self._times_one(self._times_one(weights.sum(axis=1)))[None]
        return self.backend.xp.concatenate([constant, self.design._squared()._rmatvec(weights)])

    # Between flat vectors and a row's K predictors, each followed by any auxiliary parameters.

    def change(self, vectors: Array) -> Array:
        """From `(F, C)` to `(K + A, C, N)`."""
        xp, count = self.backend.xp, (1 + self.design.shape[1]) * self._size
        z = self.product(vectors[:count].reshape(count // self._size, -1))
        z = z.reshape(self._size, vectors.shape[1], -1)
        if count == len(vectors):
            return z
        rest = xp.broadcast_to(vectors[count:, :, None], (len(vectors) - count, *z.shape[1:]))
        return xp.concatenate([z, rest])

    def gradient(self, values: Array) -> Array:
        """From `(K + A, N)` to `(F,)`."""
        flat = self.pull_back(values[: self._size]).ravel()
        if len(values) == self._size:
            return flat
        return self.backend.xp.concatenate([flat, values[self._size :].sum(axis=1)])

    def hessian(self, weights: Array) -> Array:
        """From symmetric `(K + A, K + A, N)` to `(F, F)`."""
        size, extra = self._size, len(weights) - self._size
        if size == 1:
            top = self.gram(weights[0, 0])
        else:
            first, second, index = triangle(size)
            grams = self.backend.map(self.gram, weights[first, second])[index]
            top = grams.transpose(2, 0, 3, 1).reshape(size * grams.shape[-1], -1)
        if not extra:
            return top
        weights = weights.astype(top.dtype, copy=False)
        cross = self.pull_back(weights[:size, size:].reshape(size * extra, -1)).reshape(-1, extra)
        return self.backend.xp.block([[top, cross], [cross.T, weights[size:, size:].sum(axis=-1)]])

    def spread(self, left: Array, right: Array | None = None) -> Array:
        """`x L Rᵀ xᵀ` for each row, of shape `(K + A, K + A, N)`. `R` is `L` by default."""

        def add_chunk(index: Array, sums: Array) -> Array:
            z = self.change(chunks[0][index])
            other = z if right is None else self.change(chunks[1][index])
            return sums + (z[:, None] * other[None]).sum(axis=2)

        chunks = [column_chunks(matrix) for matrix in (left, right) if matrix is not None]
        size = len(left) - self.design.shape[1] * self._size
        start = self.backend.xp.zeros((size, size, len(self.batch.y)), left.dtype)
        return self.backend.fori_loop(0, len(chunks[0]), add_chunk, start)


def column_squares(batch: Batch, basis: Basis | None = None) -> Array:
    """The weighted sum of squares of the intercept and of each column, of shape `(P, 1)`."""
    return View(batch, basis).gram_diagonal(batch.weights_or_ones()[None])


def column_scales(source: Source) -> Array:
    """The standard deviation of each column, of shape `(P, 1)`; 1 for a constant one."""
    xp, size = source.backend.xp, 1 + source.batch.design._num_dense
    sums, _ = source.total(_column_moments, None)
    centre = sums[1:size, 0] / (weight := sums[0, 0])
    centred = Basis(centre, xp.ones(size, sums.dtype), sums[:, 0] < 0)
    sums, squares = source.total(_column_moments, centred)
    variance = squares / weight - (sums / weight) ** 2
    return xp.where(variance > 64 * epsilon(sums) * squares / weight, xp.sqrt(variance), 1)


def _column_moments(batch: Batch, basis: Basis | None) -> tuple[Array, Array]:
    view, weights = View(batch, basis), batch.weights_or_ones()[None]
    return view.pull_back(weights), view.gram_diagonal(weights)


def weighted_gram(batch: Batch, basis: Basis) -> Array:
    """`Σ w x xᵀ` in a basis, for the weights of the rows."""
    return View(batch, basis).gram(batch.weights_or_ones())


def column_chunks(matrix: Array) -> Array:
    """Groups of columns along a new leading axis, padded with zero columns."""
    width = min(COLUMNS_AT_ONCE, matrix.shape[1])
    padded = backend_of(matrix).xp.pad(matrix, ((0, 0), (0, -matrix.shape[1] % width)))
    return padded.reshape(len(matrix), -1, width).swapaxes(0, 1)
