"""Finding a basis in which the design is well conditioned, and the columns that are aliased.

This is the repeated Cholesky form of QR. It needs only sums over rows, so it also serves sharded
and streamed data, and each round resolves what the last one's rounding hid.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._layouts import Dense
from jexpfam.glm._data._sources import Source
from jexpfam.glm._solving._basis import Basis, View, column_squares, weighted_gram
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Specification
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import HOST, backend_of
from jexpfam.numerics._sizes import MAX_LOOPED_CHOLESKY

# As in R, a column is aliased when all but this fraction of it is explained by earlier ones.
_ALIAS_TOLERANCE = 1e-11
_MAX_ROUNDS = 24


class InitialBasis(NamedTuple):
    """A basis to start from, and the mean absolute value of the intercept and of each column.

    Only dense columns have a size. The sizes are finite only if the whole design is.
    """

    basis: Basis
    sizes: Array


def scale_columns(source: Source, spec: Specification, weight: Array) -> InitialBasis:
    """Centre the dense columns and bring them to a size at which squares cannot overflow.

    If the basis may not combine columns, no later step improves it. So they also get unit variance
    here, and constant ones are marked as aliased.
    """
    xp, (sums, sizes) = source.backend.xp, source.total(_column_sums, weight)
    size, coefficients = len(sizes), spec.coefficients
    sizes = sizes + (np.arange(size) == 0)
    aliased = xp.asarray((np.arange(coefficients.shape[0]) == 0) & (not coefficients.intercept))
    transform = xp.where(aliased[:size], 0, 1 / xp.where(sizes > 0, sizes, 1))
    can_shift = coefficients.intercept or not source.batch.likelihood._has_intercept
    centre = sums if can_shift else xp.zeros_like(sums)
    if spec.mixes_columns:
        return InitialBasis(Basis(centre, xp.diag(transform), aliased), sizes)
    spread = xp.sqrt(source.total(column_squares, Basis(centre, transform, aliased))[:, 0] / weight)
    is_dense = np.arange(len(spread)) < size
    least = (is_dense * max(_ALIAS_TOLERANCE, 4 * epsilon(spread))).astype(spread.dtype)
    aliased = ~(spread > least)
    transform = xp.where(aliased[:size], 0, transform / spread[:size])
    return InitialBasis(Basis(centre, transform, aliased), sizes)


def orthogonalize(
    source: Source,
    spec: Specification,
    initial: InitialBasis,
    weight: Array,
    point: Iterate | None = None,
    is_first: Any = True,
) -> Basis:
    """Make the dense columns orthonormal in the metric of the weights and the ridge penalty.

    The first time, this finds the aliased columns from their raw sizes. Later it uses the Fisher
    weights at `point`, which may span many orders of magnitude.
    """
    backend, size, free = source.backend, len(initial.sizes), spec.coefficients.free
    xp, groups = backend.xp, spec.coefficients.column_groups()[:size]
    sizes = xp.where(is_first, initial.sizes, 0)
    rounding = max(spec.coefficients.rounding, epsilon(sizes))
    fitted = None if is_first is True else point
    # Each design of a tuple serves its own predictor, so their columns must not mix.
    related = (groups[:, None] == groups) | (groups[:, None] < 0) | (groups < 0)

    def one_round(state: tuple[Basis, Array, Array]) -> tuple[Basis, Array, Array]:
        basis, _, count = state
        gram = xp.where(related, source.total(_dense_gram, basis, fitted, is_first) / weight, 0)
        gram = spec.penalty.add_to_gram(gram, basis.transform, free)
        transform, kept, aliased = _eliminate(
            gram, basis.transform, basis.aliased[:size], sizes, 10 * epsilon(gram) ** 0.5, rounding
        )
        transform = xp.where(aliased[None], 0, transform)
        # Later columns may have been built on one that only now turns out to be aliased.
        unfinished = (aliased[:, None] & (transform != 0)).any() | (~kept & ~aliased).any()
        transform = xp.where(aliased[:, None], 0, transform)
        basis = Basis(basis.centre, transform, xp.concatenate([aliased, basis.aliased[size:]]))
        return basis, unfinished & (count < _MAX_ROUNDS), count + 1

    def refined(basis: Basis) -> Basis:
        state = basis, xp.asarray(True), xp.int32(1)
        return backend.while_loop(lambda state: state[1], one_round, state)[0]

    def with_indicators() -> Basis:
        """Find the aliased columns among factors or sparse ones, from one Gram matrix."""
        gram = source.total(weighted_gram, basis) / weight
        expansion = basis.expand(xp.eye(len(gram), dtype=gram.dtype))
        gram = spec.penalty.add_to_gram(gram, expansion, free)
        known, places = basis.aliased | (backend.diagonal(gram) == 0), spec.coefficients.places()
        if places is None:
            aliased = xp.concatenate([basis.aliased[:size], dependent_columns(gram, known)[size:]])
            return Basis(basis.centre, basis.transform, aliased)
        # A formula may list a dense column after a factor, and then the dense one is aliased. The
        # basis of the other dense columns was built on it, so it is refined again.
        aliased = dependent_columns(gram[places][:, places], known[places])[np.argsort(places)]
        found = Basis(basis.centre, basis.transform, aliased)
        return backend.cond((aliased != basis.aliased)[:size].any(), refined, lambda b: b, found)

    basis = refined(initial.basis if point is None else point.basis)
    if size == len(free):
        return basis
    if is_first is True:
        return with_indicators()
    return backend.cond(is_first, with_indicators, lambda: basis)


def dependent_columns(gram: Array, known: Array) -> Array:
    """The columns that are `known` to be, or that the Gram matrix shows to be, dependent."""
    xp = backend_of(gram).xp
    no_sizes, identity = xp.zeros_like(gram[0]), xp.eye(len(gram), dtype=gram.dtype)
    return ~_eliminate(gram, identity, known, no_sizes, epsilon(gram) ** 0.75)[1]


def _column_sums(batch: Batch, weight: Array) -> tuple[Array, Array]:
    design, shares, backend = View(batch).design, batch.weights_or_ones() / weight, batch.backend
    xp, columns = backend.xp, design._dense()
    check = xp.zeros(1, columns.dtype)
    if design._num_dense < design.shape[1]:
        # Zero, unless a sparse value or a factor's code is invalid.
        check = design._matvec(xp.zeros((design.shape[1], 1), columns.dtype)).sum(axis=1)
    sizes = xp.concatenate([check, backend.matmul(shares, abs(columns))])
    return backend.matmul(shares, columns), sizes


def _dense_gram(batch: Batch, basis: Basis, fitted: Iterate | None, is_first: Array) -> Array:
    weights = batch.weights_or_ones()
    if fitted is not None:
        information = abs(fitted.derivatives(batch)[1].expected[0, 0])
        weights = weights * batch.backend.xp.where(is_first, 1, information)
    return View(batch.replace(design=Dense(batch.design._dense())), basis).gram(weights)


def _eliminate(
    gram: Array,
    transform: Array,
    aliased: Array,
    sizes: Array,
    tolerance: float,
    rounding: float = 0,
) -> tuple[Array, Array, Array]:
    """Gram-Schmidt in column order, in the metric `gram`; returns `(transform, kept, aliased)`.

    A column whose remainder is under `tolerance` is not kept, and nothing is built on it. It is
    aliased if the remainder is certainly negligible beside the `rounding` of the raw `sizes`.
    """
    backend, eps = backend_of(gram), epsilon(gram)
    xp, matmul, diagonal = backend.xp, backend.matmul, backend.diagonal(gram)
    scale = xp.where(diagonal > 0, diagonal, 1) ** -0.5
    unit, transform = gram * scale[None] * scale[:, None], transform * scale[None]
    identity, own = xp.eye(len(gram), dtype=gram.dtype), backend.diagonal(unit)

    def judge(j: Any, combinations: Array, pivots: Array) -> tuple[Array, Array]:
        """For one column `j`, or with `j` a slice for all of them."""
        lengths = (combinations**2).sum(axis=0)
        at_most = xp.sqrt(xp.maximum(pivots, 0) + 16 * eps * lengths * own[j])
        parts = abs(matmul(transform, combinations)) * sizes[:, None]
        alone = abs(backend.diagonal(transform)[j]) * sizes[j]
        negligible = xp.maximum(_ALIAS_TOLERANCE * alone, 4 * rounding * parts.sum(axis=0))
        is_aliased = aliased[j] | (~(at_most > negligible) & (sizes[0] > 0))
        return ~is_aliased & (pivots > tolerance * lengths), is_aliased

    def column(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, kept, _ = state
        combination = identity[j] - matmul(kept * matmul(rows, unit[j]), rows)
        pivot = (combination * matmul(unit, combination)).sum()
        keep, is_aliased = (flag[0] for flag in judge(j, combination[:, None], pivot))
        values = combination * xp.where(keep, pivot, 1) ** -0.5, keep, is_aliased
        return jax.tree.map(lambda old, new: backend.with_entry(old, j, new), state, values)

    def by_columns() -> tuple[Array, Array, Array]:
        start = identity, xp.zeros_like(aliased), aliased
        rows, kept, found = backend.fori_loop(0, len(gram), column, start)
        return rows.T, kept, found

    if backend is not HOST and len(gram) <= MAX_LOOPED_CHOLESKY:
        combinations, kept, found = by_columns()
    else:
        root = backend.cholesky(xp.where(aliased[None] | aliased[:, None], identity, unit))
        inverse, pivots = backend.solve_triangular(root.T, identity), backend.diagonal(root)
        kept, _ = judge(slice(None), inverse * pivots[None], pivots**2)
        combinations, kept, found = backend.cond(
            (kept | aliased).all(), lambda: (inverse, kept, aliased), by_columns
        )
    return matmul(transform, combinations), kept, found
