"""Finding a basis in which the design is well conditioned, and the columns that are aliased.

This is the repeated Cholesky form of QR. It needs only sums over rows, so it also serves sharded
and streamed data, and each round resolves what the last one's rounding hid.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jexpfam.glm._data._batch import Batch, Source
from jexpfam.glm._data._layouts import Dense
from jexpfam.glm._data._model import Model
from jexpfam.glm._responses import _row
from jexpfam.glm._solving._basis import Basis, View
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import matmul

# As in R, a column is aliased when all but this fraction of it is explained by earlier ones.
_ALIAS_TOLERANCE = 1e-11
_MAX_ROUNDS = 24
# Above this many columns, LAPACK gets a first try.
_LOOP_SIZE = 64


class Columns(NamedTuple):
    """A first basis, and the mean absolute value of the intercept and of each dense column.

    The sizes are finite only if the design is.
    """

    basis: Basis
    sizes: Array


def scale_columns(source: Source, model: Model, total_weight: Array) -> Columns:
    """Centre the dense columns and bring them to a size at which squares cannot overflow."""
    sums, absolute_sums = source.total(_column_sums, total_weight)
    sizes = absolute_sums.at[0].add(1)
    aliased = jnp.zeros(model.layout.num_rows, bool).at[0].set(not model.layout.intercept)
    transform = jnp.where(aliased[: len(sizes)], 0, 1 / jnp.where(sizes > 0, sizes, 1))
    centre = sums if model.layout.intercept else jnp.zeros_like(sums)
    return Columns(Basis(centre, transform, aliased), sizes)


def standardize(source: Source, columns: Columns, total_weight: Array) -> Basis:
    """Only rescale, as the lasso and very wide designs need. Constant columns are aliased."""
    basis, size = columns.basis, len(columns.sizes)
    spread = jnp.sqrt(source.total(_squares, basis)[:, 0] / total_weight)
    aliased = basis.aliased | ~(spread > 0)
    aliased = aliased.at[:size].set(~(spread[:size] > max(_ALIAS_TOLERANCE, 4 * epsilon(spread))))
    transform = jnp.where(aliased[:size], 0, basis.transform / spread[:size])
    return Basis(basis.centre, transform, aliased)


def orthogonalize(
    source: Source,
    model: Model,
    columns: Columns,
    total_weight: Array,
    fitted: tuple[Basis, Array],
    is_first: Array,
    needed: Array,
) -> Basis:
    """Make the dense columns orthonormal in the metric of the weights and the ridge penalty.

    The first time, starting from `fitted[0]`, this finds the aliased columns. Later it uses the
    Fisher weights of the coefficients `fitted[1]`, which may span many orders of magnitude.
    """
    size = len(columns.sizes)
    sizes = jnp.where(is_first, columns.sizes, 0)
    groups = model.layout.column_groups()[:size]
    # Each design of a tuple serves its own predictor, so their columns must not mix.
    related = (groups[:, None] == groups) | (groups[:, None] < 0) | (groups < 0)

    def one_round(state: tuple[Basis, Array, Array]) -> tuple[Basis, Array, Array]:
        basis, _, count = state
        working = fitted if model.reweights else None
        gram = source.total(_dense_gram, basis, working, is_first) / total_weight
        gram = jnp.where(related, gram, 0) + _ridge(model, basis.transform)
        transform, aliased, unfinished = _refine(gram, basis.transform, basis.aliased[:size], sizes)
        basis = Basis(basis.centre, transform, basis.aliased.at[:size].set(aliased))
        return basis, unfinished & (count < _MAX_ROUNDS), count + 1

    state = fitted[0], needed, jnp.int32(1)
    return source.control.while_loop(lambda state: state[1], one_round, state)[0]


def alias_indicators(source: Source, model: Model, basis: Basis, total_weight: Array) -> Basis:
    """Find the aliased among the columns of factors or of a sparse matrix, from the Gram matrix."""
    gram = source.total(_gram, basis) / total_weight
    gram += _ridge(model, basis.expand(jnp.eye(len(gram), dtype=gram.dtype)))
    dependent = dependent_columns(gram, basis.aliased)
    size = len(basis.transform)
    return dataclasses.replace(basis, aliased=basis.aliased.at[size:].set(dependent[size:]))


def dependent_columns(gram: Array, known: Array) -> Array:
    """The columns that are `known` to be, or that the Gram matrix shows to be, dependent."""
    no_sizes, identity = jnp.zeros_like(gram[0]), jnp.eye(len(gram), dtype=gram.dtype)
    return ~_eliminate(gram, identity, known, no_sizes, epsilon(gram) ** 0.75)[1]


def _ridge(model: Model, transform: Array) -> Array | float:
    if model.l2 is None:
        return 0.0
    least = jnp.min(jnp.where(model.layout.free(), model.l2, jnp.inf), axis=1)[: len(transform)]
    return matmul(transform.T * jnp.where(jnp.isinf(least), 0, least), transform)


def _column_sums(batch: Batch, total_weight: Array) -> tuple[Array, Array]:
    design, shares = View(batch).design, batch.weights_or_ones() / total_weight
    columns, check = design._dense(), jnp.zeros_like(total_weight)
    if design._num_dense < design.shape[1]:
        # Zero, unless a sparse value or a factor's code is invalid.
        check = jnp.sum(design._matvec(jnp.zeros((design.shape[1], 1), columns.dtype)))
    return matmul(shares, columns), jnp.concatenate([check[None], matmul(shares, jnp.abs(columns))])


def _squares(batch: Batch, basis: Basis) -> Array:
    return View(batch, basis).gram_diagonal(batch.weights_or_ones()[None])


def _gram(batch: Batch, basis: Basis) -> Array:
    return View(batch, basis).gram(batch.weights_or_ones())


def _dense_gram(
    batch: Batch, basis: Basis, fitted: tuple[Basis, Array] | None, is_first: Array
) -> Array:
    weights = batch.weights_or_ones()
    if fitted is not None:
        z = View(batch, fitted[0]).predictor(fitted[1])
        weights *= jnp.where(is_first, 1, batch.map_rows(_row.information, z)[0, 0])
    dense_only = dataclasses.replace(batch, design=Dense(batch.design._dense()))
    return View(dense_only, basis).gram(weights)


@jax.jit
def _refine(gram: Array, transform: Array, aliased: Array, sizes: Array) -> tuple[Array, ...]:
    """One round: the new transform, the aliased columns, and whether another round is needed."""
    transform, kept, aliased = _eliminate(
        gram, transform, aliased, sizes, 10 * epsilon(gram) ** 0.5
    )
    transform = jnp.where(aliased, 0, transform)
    # Later columns may have been built on one that only now turns out to be aliased.
    tainted = jnp.any(aliased[:, None] & (transform != 0))
    return jnp.where(aliased[:, None], 0, transform), aliased, tainted | jnp.any(~kept & ~aliased)


def _eliminate(
    gram: Array, transform: Array, aliased: Array, sizes: Array, tolerance: float
) -> tuple[Array, Array, Array]:
    """Gram-Schmidt in column order, in the metric `gram`; returns `(transform, kept, aliased)`.

    A column whose remainder is under `tolerance` is not kept, and nothing is built on it. It is
    aliased if the remainder is certainly negligible beside the raw columns' `sizes`.
    """
    eps, diagonal = epsilon(gram), jnp.diagonal(gram)
    scale = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 1)
    unit, transform = gram * scale * scale[:, None], transform * scale
    identity = jnp.eye(len(gram), dtype=gram.dtype)

    def judge(j: Array, combination: Array, pivot: Array) -> tuple[Array, Array]:
        length = jnp.sum(combination**2)
        at_most = jnp.sqrt(jnp.maximum(pivot, 0) + 16 * eps * length * unit[j, j])
        parts = jnp.abs(matmul(transform, combination)) * sizes
        negligible = jnp.maximum(_ALIAS_TOLERANCE * parts[j], 4 * eps * jnp.sum(parts))
        is_aliased = aliased[j] | (~(at_most > negligible) & (sizes[0] > 0))
        return ~is_aliased & (pivot > tolerance * length), is_aliased

    def column(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        combinations, kept, found = state
        combination = identity[j] - matmul(combinations, kept * matmul(unit[j], combinations))
        pivot = jnp.sum(combination * matmul(unit, combination))
        keep, is_aliased = judge(j, combination, pivot)
        combination *= jnp.where(keep, jax.lax.rsqrt(pivot), 1)
        return (
            combinations.at[:, j].set(combination),
            kept.at[j].set(keep),
            found.at[j].set(is_aliased),
        )

    def by_columns() -> tuple[Array, Array, Array]:
        return jax.lax.fori_loop(0, len(gram), column, (identity, jnp.zeros_like(aliased), aliased))

    if len(gram) <= _LOOP_SIZE:
        combinations, kept, found = by_columns()
    else:
        root = jnp.linalg.cholesky(jnp.where(aliased | aliased[:, None], identity, unit))
        inverse, pivots = solve_triangular(root.T, identity), jnp.diagonal(root)
        kept, _ = jax.vmap(judge)(jnp.arange(len(gram)), (inverse * pivots).T, pivots**2)
        combinations, kept, found = jax.lax.cond(
            jnp.all(kept | aliased), lambda: (inverse, kept, aliased), by_columns
        )
    return matmul(transform, combinations), kept, found
