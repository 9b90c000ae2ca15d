"""Where EM starts: a partition of a subsample, in a geometry that differs between restarts.

The clustering is written for either backend, so outside `jit` it compiles nothing.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.combinators._pooling import partition_varies
from jexpfam.core.inputs._batching import broadcast_over
from jexpfam.core.solvers._moment_matching import has_only_partition, rough_inverse
from jexpfam.mixture._expect import Expectation, Labels, Params, kernels, sums_around
from jexpfam.mixture._maximize import match_in_turn
from jexpfam.mixture._rows import Rows, Survey
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics._sizes import SEED_CANDIDATES, SEEDING_ROWS
from jexpfam.numerics._variates import choose_by
from jexpfam.numerics.special._logits import nearly_certain
from jexpfam.numerics.tracing._double import call_compiled
from jexpfam.numerics.tracing._static import bind

_LLOYD_STEPS = 10
_SWEEPS = 3
# Each component starts with this many rows' worth of all the data, which keeps its mean interior.
_SHARED_ROWS = 0.1


class _Sample(NamedTuple):
    """A few thousand rows that stand for all. Their weights sum to 1."""

    rows: Rows
    indices: Array
    statistics: Array
    centred: Array  # the statistics around the centre of all the data


def seeds(
    key: Array, rows: Rows, survey: Survey, labels: Labels, count: int, num_restarts: int
) -> tuple[Params, Expectation]:
    """For each restart, parameters in case its first M step fails, and a partition of the data."""
    picks = SEED_CANDIDATES * count // 2
    shape = num_restarts, picks, 1 + _num_trials(picks)
    sample, draws = call_compiled(bind(_subsample, shape=shape), key, rows)
    backend, shares = backend_of(draws), sample.rows.weights
    xp = backend.xp

    def k_means(draws: Array, geometry: Array) -> Array:
        trials = draws[:count, : _num_trials(count)]
        return _k_means(trials, _features(sample, geometry), shares)

    # Restarts alternate between k-means and clustering by the family's own divergence. The latter
    # goes first if one row determines a member, so that no spread has to be guessed.
    is_determined = sample.statistics.shape[1] <= math.prod(rows.family.event_shape)
    goes_first = xp.logical_or(is_determined, ~survey.can_narrow)
    half = (num_restarts + 1) // 2
    euclidean = _each(k_means, draws[:half], xp.arange(half))
    divergent = _each(lambda draws: _k_medoids(draws, sample, survey, count), draws[-half:])
    restarts = np.arange(num_restarts)
    by_divergence = (restarts[:, None] % 2 == 0) == goes_first
    found = xp.where(by_divergence, divergent[restarts // 2], euclidean[restarts // 2])

    members = _each(lambda one: _memberships(one, shares, count), found)
    # Every third seed is soft. On discrete data all are a little, or EM could not leave the edge.
    softness = xp.where(restarts % 3 == 2, 1, 0.3 * (~survey.can_narrow).astype(shares.dtype))
    shared = _shared_part(shares) + softness * labels.overlap / count
    members += shared[:, None, None] * shares[None, None]
    sizes = xp.sum(members, axis=2)
    parts, mean = members / sizes[..., None], matmul(shares, sample.statistics)[None]
    means, centres = mean[None] + matmul(parts, sample.statistics - mean), None
    if rows.family.frame is not None:
        means, centres = call_compiled(_around_centres, sample.rows, parts, means)
    row_shares = None
    if partition_varies(rows.family):
        row_shares = backend.sum_by(members.T, sample.indices, len(rows.x)).T
    counts, unknown = (
        _each(labels.first_counts, sizes, restarts, draws),
        xp.zeros(num_restarts, sizes.dtype),
    )
    fallback = Params(xp.zeros_like(counts), xp.broadcast_to(survey.inside, means.shape))
    return fallback, Expectation(unknown, unknown, counts, means, centres, row_shares)


def _each(function: Callable[..., Array], *arrays: Any) -> Any:
    if backend_of(*arrays).xp is np:
        return np.stack(list(map(function, *arrays)))
    return jax.vmap(function)(*arrays)


def _subsample(key: Array, rows: Rows, shape: tuple[int, ...]) -> tuple[_Sample, Array]:
    """The sample, and uniform draws of that shape."""
    weights, size = rows.weights, math.prod(shape)
    is_long = len(weights) > SEEDING_ROWS
    draws = jax.random.uniform(key, (size + is_long * SEEDING_ROWS,), weights.dtype)
    indices, shares = jnp.arange(len(weights)), weights / jnp.sum(weights)
    if is_long:
        indices, shares = (
            choose_by(draws[size:], weights),
            jnp.full_like(draws[size:], 1 / SEEDING_ROWS),
        )
        rows = rows.map(lambda value: value[indices])
    few, statistics = rows._replace(weights=shares), rows.statistics()
    centres = few.centres(matmul(shares, statistics)[None])

    def around(family: Family, x: Array) -> Array:
        return unbatched.statistic_around(family, x, None if centres is None else centres[0])

    centred = broadcast_over(around, few.family, {"x": (few.x, few.family.event_shape)})
    sample = _Sample(few, indices, statistics, centred.reshape(statistics.shape))
    return sample, draws[:size].reshape(shape)


def _around_centres(rows: Rows, parts: Array, means: Array) -> tuple[Array, Array | None]:
    def of_restart(parts: Array, means: Array) -> tuple[Array, Array | None]:
        if (centres := rows.centres(means)) is not None:
            means = sums_around(rows, parts, centres, jnp.zeros_like(means))
        return means, centres

    return jax.vmap(of_restart)(parts, means)


def _shared_part(shares: Array) -> Array:
    return _SHARED_ROWS / (shares > 0).sum().astype(shares.dtype)


def _memberships(labels: Array, shares: Array, count: int) -> Array:
    return (labels[None] == np.arange(count)[:, None]) * shares[None]


def _k_medoids(draws: Array, sample: _Sample, survey: Survey, count: int) -> Array:
    """Labels by the likeliest of `count` members, each of which was fitted to one row.

    The distance is a loss of log-likelihood, and so suits the family: for counts, 1 is far from 30,
    while 3,000 is near 3,030.
    """
    backend, shares, family = backend_of(draws), sample.rows.weights, sample.rows.family
    xp, part = backend.xp, _shared_part(shares)
    # Half of the candidates are typical rows, and half are remote ones, which may be few.
    remote = _spread_out(draws[:, 1:], _features(sample, 2), shares)
    candidates = xp.concatenate([choose_by(draws[:, 0], shares), remote])
    means = (1 - part) * sample.centred[candidates] + part * matmul(shares, sample.centred)[None]
    if xp is np and has_only_partition(family):
        eta = match_in_turn(family, survey, means)[0]
    else:
        eta = call_compiled(_rough_members, sample.rows, candidates, means)
    fits = call_compiled(kernels, family, eta, sample.centred)
    fits = xp.where(xp.isfinite(fits), fits, -(float(np.finfo(fits.dtype).max) ** 0.5))
    distances = xp.max(fits, axis=0, keepdims=True) - fits

    def replace_one(step: Array, medoids: Array) -> Array:
        # In the first sweep, the medoids after this one are not yet chosen.
        slots = xp.arange(count)
        others = ((slots != step % count) & (slots < step))[:, None]
        nearest = xp.min(xp.where(others, distances[medoids], np.inf), axis=0, keepdims=True)
        best = xp.argmin(matmul(xp.minimum(nearest, distances), shares))
        return backend.with_entry(medoids, step % count, best)

    medoids = backend.fori_loop(0, _SWEEPS * count, replace_one, xp.zeros(count, int))
    return xp.argmin(distances[medoids], axis=0)


def _rough_members(rows: Rows, indices: Array, means: Array) -> Array:
    def of_row(index: Array, mu: Array) -> Array:
        own = rows.map(lambda value: value[index]).family
        return nearly_certain(rough_inverse(own, mu.reshape(own.param_shape))).reshape(-1)

    return jax.vmap(of_row)(indices, means)


def _features(sample: _Sample, geometry: Any) -> Array:
    """Points to cluster. `geometry % 3` picks `x`, `x` scaled by column, or `s(x)` scaled so.

    The first suits columns of one unit and the second mixed units. The third suits labels, angles
    and skewed data, for which distances between observations mislead.
    """
    shares, x = sample.rows.weights, sample.rows.x.reshape(len(sample.indices), -1)
    xp = backend_of(x).xp
    if jnp.iscomplexobj(x):
        x = xp.concatenate([x.real, x.imag], axis=1)
    columns = xp.concatenate([x, sample.statistics], axis=1)
    columns -= matmul(shares, columns)[None]
    spread = matmul(shares, xp.abs(columns))
    is_statistic, geometry = xp.arange(len(spread)) >= x.shape[1], geometry % 3
    unit = xp.where(geometry == 0, xp.max(spread[: x.shape[1]]), spread)
    used = (is_statistic == (geometry == 2)) & (spread > 0)
    return columns * xp.where(used, 1 / unit, 0)[None]


def _k_means(draws: Array, points: Array, shares: Array) -> Array:
    """A label for each of the `(M, D)` points. Each row of `draws` places one centre."""
    backend = backend_of(points)

    def labels(centres: Array) -> Array:
        return _gaps(centres, points).argmin(axis=0)

    def lloyd(_: int, centres: Array) -> Array:
        members = _memberships(labels(centres), shares, len(centres))
        mass = members.sum(axis=1, keepdims=True)
        return backend.xp.where(mass > 0, matmul(members, points) / mass, centres)

    start = points[_spread_out(draws, points, shares)]
    return labels(backend.fori_loop(0, _LLOYD_STEPS, lloyd, start))


def _num_trials(count: int) -> int:
    return 2 + int(math.log(count))


def _spread_out(draws: Array, points: Array, shares: Array) -> Array:
    """Greedy k-means++: draw rows by their squared distance, and keep the one that helps most."""
    backend, squares = backend_of(points), (points**2).sum(axis=1)
    xp = backend.xp

    def add_centre(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        nearest, chosen = state
        trials = choose_by(draws[step], shares * xp.where(step == 0, 1, nearest))
        after = xp.clip(_gaps(points[trials], points) + squares[None], 0, nearest[None])
        best = xp.where(step == 0, 0, xp.argmin(matmul(after, shares)))
        return after[best], backend.with_entry(chosen, step, trials[best].astype(int))

    start = xp.full_like(shares, np.inf), xp.zeros(len(draws), int)
    return backend.fori_loop(0, len(draws), add_centre, start)[1]


def _gaps(centres: Array, points: Array) -> Array:
    """Squared distances, less the points' own squared lengths."""
    return (centres**2).sum(axis=1)[:, None] - 2 * matmul(centres, points.T)
