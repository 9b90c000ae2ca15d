"""The covariance of the coefficients: from the model, or robust to its variance being wrong."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.ops import segment_sum
from jax.scipy.linalg import solve_triangular

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._responses import _row
from jexpfam.glm._solving._basis import View
from jexpfam.glm._solving._directions import factorize
from jexpfam.glm._solving._objective import Objective, Point, information, restrict
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics._static import bind

COV_TYPES = ("model", "observed", "HC0", "HC1", "HC2", "HC3", "cluster", None)
# Columns of the design that are worked on at once, which bounds memory for structured designs.
_CHUNK = 32


def inverse_root(objective: Objective, point: Point, observed: bool = False) -> tuple[Array, Array]:
    """`R` with `R Rᵀ` the inverse of the summed, penalised information; and the effective rank."""
    observed &= not objective.source.example.response._recipe.is_canonical
    weight, free = objective.total_weight, objective.free
    plain = objective.source.total(bind(information, observed=observed), point) / weight
    factor = factorize(objective.with_ridge(plain, point.basis), free, 0.0, differentiable=True)
    identity = jnp.eye(free.size, dtype=plain.dtype)
    inverse = solve_triangular(factor.root, identity, lower=True, trans="T")
    root = factor.scale[:, None] * inverse * free.ravel()
    rank = jnp.sum(root * matmul(restrict(plain, free), root))
    return root / jnp.sqrt(weight), rank


def covariance_in_basis(
    objective: Objective, point: Point, root: Array, dispersion: Array, count: Array, rank: Array
) -> Array:
    """The covariance of the flattened `gamma` that the model's `cov_type` asks for."""
    kind, bread = objective.model.cov_type, matmul(root, root.T)
    if kind in ("model", "observed"):
        return dispersion * bread
    if kind == "cluster":
        meat = _cluster_meat(objective.source.example, point, objective.model.max_clusters)
    else:
        power = {"HC2": 0.5, "HC3": 1.0}.get(str(kind), 0.0)
        meat = objective.source.total(bind(_meat, power=power), point, root)
        meat *= count / (count - rank) if kind == "HC1" else 1
    return matmul(bread, matmul(meat, bread))


def predictor_covariance(view: View, size: int, left: Array, right: Array | None = None) -> Array:
    """`x L Rᵀ xᵀ` for each row, of shape `(K, K, N)` with `K = size`. `R` is `L` by default."""

    def product(columns: Array) -> Array:
        z = view.product(columns.reshape(len(left) // size, -1))
        return z.reshape(size, -1, z.shape[-1])

    def of_chunk(chunk: tuple[Array, Array | None]) -> Array:
        z = product(chunk[0])
        return jnp.sum(z[:, None] * (z if chunk[1] is None else product(chunk[1])), axis=2)

    chunks = jax.tree.map(_column_chunks, (left, right))
    start = jnp.zeros((size, size, len(view.batch.y)), jnp.result_type(view.design.dtype, left))
    return jax.lax.scan(lambda sums, chunk: (sums + of_chunk(chunk), None), start, chunks)[0]


def _column_chunks(matrix: Array) -> Array:
    """Groups of columns along a new leading axis, padded with zero columns."""
    width = min(_CHUNK, matrix.shape[1])
    padded = jnp.pad(matrix, ((0, 0), (0, -matrix.shape[1] % width)))
    return padded.reshape(len(matrix), -1, width).swapaxes(0, 1)


def _meat(batch: Batch, point: Point, root: Array, power: float) -> Array:
    """`Σ score scoreᵀ`, with each score divided by `(1 − leverage)^power`."""
    batch, view, z = point.on(batch)
    prior = 1.0 if batch.weights is None else batch.weights
    scores = prior * batch.map_rows(_row.residual, z)
    if power:
        weights = prior * batch.map_rows(_row.information, z)
        spread = predictor_covariance(view, len(z), root)
        scores = jax.vmap(bind(_inflate, power=power), -1, -1)(scores, weights, spread)
    repeats = 1.0 if batch.frequencies is None else batch.frequencies
    scores = jnp.where(batch.weights_or_ones() != 0, scores, 0)
    return view.block_gram(repeats * scores[:, None] * scores)


def _spare(leverage: Array) -> Array:
    """`1 − leverage`; NaN for a row that is fitted exactly, whose residual is only rounding."""
    return jnp.where(1 - leverage > 256 * epsilon(leverage), 1 - leverage, jnp.nan)


def _inflate(score: Array, weight: Array, spread: Array, power: float) -> Array:
    """`(I − weight · spread)^(−power) score`, through a similar symmetric matrix."""
    if len(score) == 1:
        return score / _spare(weight[0] * spread[0]) ** power
    root = jnp.linalg.cholesky(restrict(spread, jnp.diagonal(spread) > 0))
    moved = jnp.diagonal(spread) > 0
    leverages, vectors = jnp.linalg.eigh(
        matmul(root.T, matmul(weight * moved * moved[:, None], root))
    )
    inflated = matmul(vectors, matmul(matmul(score, root), vectors) / _spare(leverages) ** power)
    return solve_triangular(root.T, inflated)


def _cluster_meat(batch: Batch, point: Point, max_clusters: int) -> Array:
    """`G/(G − 1) Σ score scoreᵀ` over the summed scores of the `G` clusters."""
    batch, view, z = point.on(batch)
    clusters = batch.clusters
    assert clusters is not None
    scores = batch.weigh(batch.map_rows(_row.residual, z))

    def by_cluster(selection: Array) -> Array:
        products = view.product(selection)[:, None] * scores
        return segment_sum(jnp.moveaxis(products, -1, 0), clusters, max_clusters)

    size = len(point.gamma)
    sums = jax.lax.map(by_cluster, _column_chunks(jnp.eye(size, dtype=z.dtype))).swapaxes(0, 1)
    sums = sums.reshape(max_clusters, -1)[:, : point.gamma.size]
    count = jnp.sum(segment_sum(batch.weights_or_ones(), clusters, max_clusters) > 0, dtype=z.dtype)
    return matmul(sums.T, sums) * jnp.where(count > 1, count / (count - 1), jnp.nan)
