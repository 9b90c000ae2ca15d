"""A small design made dense and orthonormal, and the passes of the direct path over it.

The rows are one response's, or a `Stack` of them. Flat vectors have shape `(F,)` or `(G, F)`.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._layouts import Dense
from jexpfam.glm._data._sources import HostRows
from jexpfam.glm._responses._calculus import derivatives
from jexpfam.glm._solving._basis import Basis, View
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._solver import fixed_basis
from jexpfam.glm._solving._survey import row_totals
from jexpfam.numerics._backend import HOST
from jexpfam.numerics._packing import triangle

# The least share of a column's information that the earlier columns may leave unexplained.
LEAST_PIVOT = 1e-5


class Frame(NamedTuple):
    """What the fits on one design share."""

    zero: Iterate  # holds the basis
    design: Dense  # in that basis, led by the intercept's column even if the model has none
    products: Any  # the rows' packed outer products, for many responses
    free: Any
    ridge: Any  # the Hessian of the penalty

    @classmethod
    def of(cls, batch: Batch, spec: Specification, for_many: bool) -> "Frame":
        """From the weights and the design of `batch`, with every column made dense."""
        batch = batch.replace(design=batch.design._expanded())
        weights = batch.weights_or_ones()
        basis = _plain_basis(batch.design._dense(), weights / weights.sum(), spec)
        basis = basis or fixed_basis(HostRows(batch), spec, weights.sum()).basis
        gamma: Any = np.zeros(spec.coefficients.shape)
        zero, dense = Iterate(basis, gamma), View(batch, basis).design
        columns: Any = np.empty((len(batch.y), len(zero.gamma)), order="F")
        columns[:, 0], columns[:, 1:] = basis.transform[0, 0] or 1, dense._dense()
        free = (spec.coefficients.free & ~basis.aliased[:, None]).ravel()
        products = ridge = None
        if for_many:
            first, second, _ = triangle(len(zero.gamma))
            products = columns.take(first, axis=1) * columns.take(second, axis=1)
        if spec.penalty.l2 is not None:
            ridge = spec.penalty.add_curvature(HOST.xp.zeros((gamma.size,) * 2), zero)
        return cls(zero, Dense(columns), products, free, ridge)


def _plain_basis(columns: Any, shares: Any, spec: Specification) -> Basis | None:
    """From one Cholesky factor; `None` unless no column is anywhere near being aliased."""
    if not spec.coefficients.free.all() or spec.penalty.l2 is not None:
        return None
    centre = shares @ columns
    centred = columns - centre
    gram = (centred.T * shares) @ centred
    root, transform = HOST.cholesky(gram), HOST.xp.eye(1 + len(centre))
    if not (root.diagonal() ** 2 > LEAST_PIVOT * (gram.diagonal() + centre**2)).all():
        return None
    transform[1:, 1:] = np.linalg.inv(root.T)
    return Basis(centre, transform, HOST.xp.zeros(len(transform), bool))


def predictor(batch: Batch, vectors: Array, with_offset: bool = True) -> Array:
    """The linear predictors of all rows, of shape `(K, G·N)`."""
    columns, size = batch.design._dense(), batch.likelihood._num_predictors
    gamma = vectors.reshape(-1, columns.shape[1], size).transpose(2, 0, 1)
    z = gamma.reshape(-1, columns.shape[1]).dot(columns.T).reshape(size, -1)
    return z + batch.offset.T if with_offset and batch.offset is not None else z


def _pull_back(batch: Batch, values: Array) -> Array:
    """The weighted transpose of `predictor`, of shape `(G, F)`."""
    columns = batch.design._dense()
    sums = batch.weigh(values).reshape(-1, len(columns)).dot(columns)
    sums = sums.reshape(len(values), -1, columns.shape[1]).transpose(1, 2, 0)
    return sums.reshape(len(sums), -1)


def first_sums(batch: Batch) -> tuple[Any, Array | None]:
    """The `row_totals`, and `Σ w x y` where `y` is one number."""
    is_number = batch.y.ndim == batch.likelihood._num_predictors == 1
    return row_totals(batch), _pull_back(batch, batch.y.real[None]) if is_number else None


def pull_toward(batch: Batch, target: Array) -> Array:
    """`Σ w x (target − offset)`."""
    z = batch.backend.xp.repeat(target.reshape(len(target), -1), batch.design.shape[0], axis=1)
    if batch.offset is not None:
        z = batch.backend.xp.where(batch.weights_or_ones()[None] != 0, z - batch.offset.T, 0)
    return _pull_back(batch, z)


def newton_sums(
    batch: Batch, products: Array | None, vectors: Array, share: Array
) -> tuple[Array, ...]:
    """The loss, the squared residuals, the gradient and the blocks of the Hessian."""
    columns, rows = batch.design._dense(), batch.map_rows(derivatives, predictor(batch, vectors))
    information = rows.expected
    if rows.observed is not None:
        share = batch.for_rows(share)[None, None]
        information = share * rows.expected + (1 - share) * rows.observed
    weights = batch.weigh(information).reshape(-1, len(columns))
    blocks = (columns.T * weights[:, None]) @ columns if products is None else weights @ products
    squares = functools.reduce(operator.add, rows.residual**2)
    return *batch.sum(rows.loss, squares), _pull_back(batch, rows.residual), blocks


def overshoot(batch: Batch, vectors: Array, steps: Array) -> Array:
    """The reciprocal of the largest multiple of each step at which no row crosses a pole."""
    z, change = predictor(batch, vectors), predictor(batch, steps, with_offset=False)
    limits = batch.map_rows(type(batch.likelihood)._step_limit, z, change)
    ratios = batch.backend.xp.where(batch.weights_or_ones() > 0, 1 / limits, 0)
    return ratios.reshape(-1, batch.design.shape[0]).max(axis=1).reshape(vectors.shape[:-1])
