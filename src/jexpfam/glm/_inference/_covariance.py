"""The covariance of the parameters: from the model, or robust to its variance being wrong."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._solving._basis import column_chunks
from jexpfam.glm._solving._iterate import Iterate, information
from jexpfam.glm._solving._objective import Objective
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.solvers._factor import factorize, least_lift, restrict
from jexpfam.numerics.tracing._static import bind

COV_TYPES = ("model", "observed", "HC0", "HC1", "HC2", "HC3", "cluster", None)
# The relative error of a variance, from rounding, at which it no longer counts as an answer.
_SPOILED = 2e-3


class Inverse(NamedTuple):
    """The inverse of the summed, penalised information."""

    root: Array  # `root @ root.T` is the inverse
    effective_rank: Array
    is_spoiled: Array


def invert_information(
    objective: Objective, point: Iterate, may_be_singular: Array, observed: bool = False
) -> Inverse:
    """With `may_be_singular` the diagonal is lifted, so finite variances survive infinite ones."""
    weight, free, backend = objective.total_weight, objective.free, objective.source.backend
    plain = objective.source.total(bind(information, observed=observed), point) / weight
    hessian = objective.spec.penalty.add_curvature(plain, point)
    # A smaller lift would leave variances so large that their rounding swamps the others.
    lift = plain.dtype.type(max(4 * least_lift(plain), epsilon(plain) ** (2 / 3)))
    factor = factorize(hessian, free, backend.xp.where(may_be_singular, lift, 0))
    root = factor.inverse_root() * free[None]
    rank = (root * backend.matmul(restrict(plain, free), root)).sum()
    inflation = ((root / factor.scale[:, None]) ** 2).sum(axis=1).max()
    return Inverse(root / backend.xp.sqrt(weight), rank, ~(inflation * epsilon(root) < _SPOILED))


def sandwich_filling(
    objective: Objective, point: Iterate, root: Array, dispersion: Array, count: Array, rank: Array
) -> tuple[Array, Array | None]:
    """`F` such that `root F rootᵀ` is what `cov_type` asks; and the numbers of clusters, if any."""
    source, kind, clusters = objective.source, objective.spec.cov_type, None
    if kind in ("model", "observed"):
        return dispersion, None
    if kind == "cluster":
        meat, clusters = _cluster_meat(source.whole(), point, objective.spec.cluster_terms)
    else:
        power = {"HC2": 0.5, "HC3": 1.0}.get(str(kind), 0.0)
        meat = source.total(bind(_meat, power=power), point, root)
        meat = meat * count / (count - rank) if kind == "HC1" else meat
    return sandwich(root.T, restrict(meat, objective.free)), clusters


def sandwich(root: Array, filling: Array) -> Array:
    """`root filling rootᵀ`, for a matrix or a number."""
    matmul = backend_of(root, filling).matmul
    return matmul(matmul(root, filling) if filling.ndim else root * filling, root.T)


def auxiliary_errors(objective: Objective, point: Iterate, root: Array, filling: Array) -> Array:
    """The standard errors of the auxiliary parameters.

    If the covariance takes them as known, these come from their own observed information, as in R.
    """
    backend = objective.source.backend
    if not point.holds_auxiliary:
        own = point.rows_for_auxiliary(objective.source.batch.likelihood, root)
        return backend.xp.sqrt(backend.diagonal(sandwich(own, filling)))

    def summed(batch: Batch) -> Array:
        rows = point.replace(holds_auxiliary=False).derivatives(batch)[1]
        own = backend.xp.diagonal(rows.expected if rows.observed is None else rows.observed).T
        return batch.sum(own[point.gamma.shape[1] :])[0]

    return objective.source.total(summed) ** -0.5


def _meat(batch: Batch, point: Iterate, root: Array, power: float) -> Array:
    """`Σ score scoreᵀ`, with each score divided by `(1 − leverage)^power`."""
    view, rows = point.derivatives(batch)
    prior, xp = batch.replace(frequencies=None), batch.backend.xp
    scores = prior.weigh(rows.residual)
    if power:
        scores = _inflate(scores, prior.weigh(rows.expected), view.spread(root), power)
    scores = xp.where(batch.weights_or_ones()[None] != 0, scores, 0)
    return view.hessian(batch.replace(weights=None).weigh(scores[:, None] * scores[None]))


def _spare(leverage: Array) -> Array:
    """`1 − leverage`; NaN for a row that is fitted exactly, whose residual is only rounding."""
    xp = backend_of(leverage).xp
    return xp.where(1 - leverage > 256 * epsilon(leverage), 1 - leverage, np.nan)


def _inflate(scores: Array, weights: Array, spread: Array, power: float) -> Array:
    """`(I − weights · spread)^(−power) scores` for each row, through a similar symmetric matrix."""
    if len(scores) == 1:
        return scores / _spare(weights[0] * spread[0]) ** power
    backend = backend_of(scores)
    xp, matmul = backend.xp, backend.matmul
    weights, spread = (xp.moveaxis(xp.nan_to_num(matrix), -1, 0) for matrix in (weights, spread))
    # A predictor that no parameter moves has no spread, and a failed fit no finite one.
    moved = xp.diagonal(spread, axis1=1, axis2=2) > 0
    both = moved[:, None] & moved[:, :, None]
    identity = xp.eye(len(scores), dtype=scores.dtype)[None]
    sizes, axes = xp.linalg.eigh(xp.where(both, spread, identity))
    root, inverse = axes * sizes[:, None] ** 0.5, axes * sizes[:, None] ** -0.5
    hat = matmul(root.swapaxes(1, 2), matmul(weights * both, root))
    leverages, vectors = xp.linalg.eigh(xp.nan_to_num(hat))
    parts = matmul(matmul(scores.T[:, None], root), vectors)[:, 0] / _spare(leverages) ** power
    return matmul(inverse, matmul(vectors, parts[..., None]))[..., 0].T


def _cluster_meat(
    batch: Batch, point: Iterate, terms: tuple[tuple[int, int], ...]
) -> tuple[Array, Array]:
    """The signed sum of `G/(G − 1) Σ score scoreᵀ`, over the summed scores of `G` clusters."""
    assert batch.groups is not None
    backend, (view, rows), size = batch.backend, point.derivatives(batch), len(point.vector)
    xp, scores = backend.xp, batch.weigh(rows.residual)
    chunks = column_chunks(xp.eye(size, dtype=scores.dtype))

    def term(groups: Array, bound: int) -> tuple[Array, Array]:
        def by_cluster(selection: Array) -> Array:
            products = (view.change(selection) * scores[:, None]).sum(axis=0)
            return backend.sum_by(products.T, groups, bound)

        sums = backend.map(by_cluster, chunks).swapaxes(0, 1).reshape(bound, -1)[:, :size]
        count = (backend.sum_by(batch.weights_or_ones(), groups, bound) > 0).sum(dtype=sums.dtype)
        correction = xp.where(count > 1, count / (count - 1), np.nan)
        return backend.matmul(sums.T, sums) * correction, count

    parts = [term(batch.groups[:, i], bound) for i, (bound, _) in enumerate(terms)]
    meat = sum(sign * part for (_, sign), (part, _) in zip(terms, parts, strict=True))
    # The m columns of labels come first, and then their 2^m − 1 − m intersections.
    return meat, xp.stack([count for _, count in parts[: len(terms).bit_length()]])  # type: ignore[return-value]
