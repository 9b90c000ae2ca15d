"""Where EM starts: a partition of a subsample, in a geometry that differs between restarts."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.combinators._pooling import heaviest_row, partition_varies
from jexpfam.core.inputs._batching import broadcast_over
from jexpfam.core.solvers._domain import interior_point
from jexpfam.core.solvers._moment_matching import rough_inverse
from jexpfam.mixture import _em
from jexpfam.numerics._linalg import matmul, weighted_mean
from jexpfam.numerics._sizes import SEED_CANDIDATES, SEEDING_ROWS
from jexpfam.numerics.special._logits import nearly_certain

_LLOYD_STEPS = 10
_SWEEPS = 3
# Each component starts with this many rows' worth of all the data, which keeps its mean interior.
_SHARED_ROWS = 0.1


def seeds(
    key: Array, rows: _em.MixtureData, num_components: int, num_restarts: int
) -> tuple[_em.Params, _em.Expectation]:
    """For each restart, a partition of the data, and parameters in case its M step fails."""
    subsample_key, key = jax.random.split(key)
    chosen, shares = _subsample(subsample_key, rows.weights)
    few = _em.map_rows(lambda value: value[chosen], rows)._replace(weights=shares)
    dtype = shares.dtype
    statistics, family = _em.statistics(few.family, few.x), heaviest_row(few.family, shares)
    inside = interior_point(family, dtype).reshape(-1)
    fallback = _em.Params(jnp.zeros(num_components, dtype), jnp.tile(inside, (num_components, 1)))

    # Restarts alternate between k-means and clustering by the family's own divergence. The latter
    # goes first if one row determines a member, so that no spread has to be guessed.
    goes_first = unbatched.is_discrete(family) or statistics.shape[1] <= few.x[0].size
    keys = jax.random.split(key, num_restarts)
    by_divergence = np.arange(num_restarts) % 2 != goes_first
    labels = jnp.zeros((num_restarts, len(shares)), jnp.int32)

    def euclidean(key: Array, geometry: Array) -> Array:
        return _k_means(key, _features(few.x, statistics, shares, geometry), shares, num_components)

    if not by_divergence.all():
        geometries = jnp.arange(np.sum(~by_divergence))
        labels = labels.at[~by_divergence].set(
            jax.vmap(euclidean)(keys[~by_divergence], geometries)
        )
    if by_divergence.any():
        found = jax.vmap(lambda key: _k_medoids(key, few, statistics, num_components))(
            keys[by_divergence]
        )
        labels = labels.at[by_divergence].set(found)

    def seed(labels: Array) -> tuple[_em.Params, _em.Expectation]:
        members = _memberships(labels, shares, num_components) + _shared_part(shares) * shares[None]
        counts, unknown = jnp.sum(members, axis=1), jnp.full((), -jnp.inf, dtype)
        parts, row_shares = members / counts[:, None], None
        means = jax.lax.map(lambda part: weighted_mean(part, statistics.T), parts)
        if (centres := _em.centres_of(few, means)) is not None:
            means = _em.sums_around(few, parts, centres, jnp.zeros_like(means))
        if partition_varies(rows.family):
            row_shares = jnp.zeros((num_components, len(rows.x)), dtype).at[:, chosen].add(members)
        return fallback, _em.Expectation(unknown, unknown, counts, means, centres, row_shares)

    return jax.vmap(seed)(labels)


def _shared_part(shares: Array) -> Array:
    return _SHARED_ROWS / jnp.sum(shares > 0).astype(shares.dtype)


def _memberships(labels: Array, shares: Array, count: int) -> Array:
    return jnp.where(labels[None] == jnp.arange(count)[:, None], shares[None], 0)


def _k_medoids(key: Array, rows: _em.MixtureData, statistics: Array, count: int) -> Array:
    """Labels by the likeliest of `count` members, each of which was fitted to one row.

    The distance is a loss of log-likelihood, and so suits the family: for counts, 1 is far from 30,
    while 3,000 is near 3,030.
    """
    shares, shape, size = rows.weights, rows.family.param_shape, SEED_CANDIDATES * count
    # Half of the candidates are typical rows, and half are remote ones, which may be few.
    typical_key, remote_key = jax.random.split(key)
    typical = jax.random.choice(typical_key, len(shares), (size // 2,), p=shares)
    points = _features(rows.x, statistics, shares, jnp.int32(2))
    candidates = jnp.concatenate([typical, _spread_out(remote_key, points, shares, size // 2)])
    centres = _em.centres_of(rows, matmul(shares, statistics)[None])

    def around(family: Family, x: Array) -> Array:
        return unbatched.statistic_around(
            family, x, None if centres is None else centres[0]
        ).reshape(-1)

    moved = broadcast_over(around, rows.family, {"x": (rows.x, rows.family.event_shape)})
    mean, part = matmul(shares, moved), _shared_part(shares)

    def log_likelihoods(row: Array) -> Array:
        own = _em.map_rows(lambda value: value[row], rows).family
        eta = nearly_certain(
            rough_inverse(own, ((1 - part) * moved[row] + part * mean).reshape(shape))
        )
        partitions = broadcast_over(unbatched.partition, rows.family, {"eta": (eta, shape)})
        return matmul(moved, eta.reshape(-1)) - partitions

    fits = jax.vmap(log_likelihoods)(candidates)
    far = float(jnp.finfo(fits.dtype).max) ** 0.5
    fits = jnp.where(jnp.isfinite(fits), fits, -far)
    distances = jnp.max(fits, axis=0, keepdims=True) - fits

    def replace_one(step: Array, medoids: Array) -> Array:
        # In the first sweep, the medoids after this one are not yet chosen.
        slots = jnp.arange(count)
        others = ((slots != step % count) & (slots < step))[:, None]
        nearest = jnp.min(jnp.where(others, distances[medoids], jnp.inf), axis=0, keepdims=True)
        best = jnp.argmin(matmul(jnp.minimum(nearest, distances), shares))
        return medoids.at[step % count].set(best.astype(jnp.int32))

    medoids = jax.lax.fori_loop(0, _SWEEPS * count, replace_one, jnp.zeros(count, jnp.int32))
    return jnp.argmin(distances[medoids], axis=0).astype(jnp.int32)


def _subsample(key: Array, weights: Array) -> tuple[Array, Array]:
    """The indices of a few thousand rows that stand for all, and their shares."""
    if len(weights) <= SEEDING_ROWS:
        return jnp.arange(len(weights)), weights / jnp.sum(weights)
    rows = jax.random.choice(key, len(weights), (SEEDING_ROWS,), p=weights)
    return rows, jnp.full(SEEDING_ROWS, 1 / SEEDING_ROWS, weights.dtype)


def _features(x: Array, statistics: Array, shares: Array, geometry: Array) -> Array:
    """Points to cluster. `geometry % 3` picks `x`, `x` scaled by column, or `s(x)` scaled so.

    The first suits columns of one unit and the second mixed units. The third suits labels, angles
    and skewed data, for which distances between observations mislead.
    """
    x = x.reshape(len(x), -1)
    if jnp.iscomplexobj(x):
        x = jnp.concatenate([x.real, x.imag], axis=1)
    columns = jnp.concatenate([x, statistics], axis=1)
    columns -= matmul(shares, columns)[None]
    spread = matmul(shares, jnp.abs(columns))
    is_statistic, geometry = jnp.arange(len(spread)) >= x.shape[1], geometry % 3
    unit = jnp.where(geometry == 0, jnp.max(spread[: x.shape[1]]), spread)
    used = (is_statistic == (geometry == 2)) & (spread > 0)
    return jnp.where(used[None], columns / unit[None], 0)


def _k_means(key: Array, points: Array, shares: Array, count: int) -> Array:
    """A label for each of the `(M, D)` points."""

    def labels(centres: Array) -> Array:
        return jnp.argmin(_distances(centres, points), axis=0).astype(jnp.int32)

    def lloyd(_: int, centres: Array) -> Array:
        members = _memberships(labels(centres), shares, count)
        mass = jnp.sum(members, axis=1, keepdims=True)
        return jnp.where(mass > 0, matmul(members, points) / mass, centres)

    start = points[_spread_out(key, points, shares, count)]
    return labels(jax.lax.fori_loop(0, _LLOYD_STEPS, lloyd, start))


def _spread_out(key: Array, points: Array, shares: Array, count: int) -> Array:
    """Greedy k-means++: draw rows by their squared distance, and keep the one that helps most."""
    num_candidates = 2 + int(math.log(count))

    def add_centre(nearest: Array, draws: Array) -> tuple[Array, Array]:
        is_first = jnp.isinf(nearest[0])
        running = jnp.cumsum(shares * jnp.where(is_first, 1, nearest))
        candidates = jnp.searchsorted(running, (1 - draws) * running[-1])
        after = jnp.minimum(nearest[None], _distances(points[candidates], points))
        best = jnp.where(is_first, 0, jnp.argmin(matmul(after, shares)))
        return after[best], candidates[best]

    draws = jax.random.uniform(key, (count, num_candidates), shares.dtype)
    return jax.lax.scan(add_centre, jnp.full_like(shares, jnp.inf), draws)[1]


def _distances(centres: Array, points: Array) -> Array:
    squares = jnp.sum(centres**2, axis=1)[:, None] + jnp.sum(points**2, axis=1)[None]
    return jnp.maximum(squares - 2 * matmul(centres, points.T), 0)
