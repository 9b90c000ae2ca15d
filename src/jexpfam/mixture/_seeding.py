"""Where EM starts: k-means++ on a subsample, in a geometry that differs between restarts."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics._linalg import matmul

_MAX_ROWS = 4096
_LLOYD_STEPS = 10
# Each component starts with this many rows' worth of all the data, which keeps its mean interior.
_SHARED_ROWS = 0.1


def subsample(key: Array, weights: Array) -> tuple[Array, Array]:
    """The indices of a few thousand rows that stand for all, and their shares."""
    if len(weights) <= _MAX_ROWS:
        return jnp.arange(len(weights)), weights / jnp.sum(weights)
    rows = jax.random.choice(key, len(weights), (_MAX_ROWS,), p=weights)
    return rows, jnp.full(_MAX_ROWS, 1 / _MAX_ROWS, weights.dtype)


def features(x: Array, statistics: Array, shares: Array, restart: Array) -> Array:
    """In turn: the observations, the same in units of their spread, and the statistics likewise.

    The first suits columns of one unit and the second mixed units. The third suits labels, angles
    and skewed data, for which distances between observations mislead.
    """
    x = x.reshape(len(x), -1)
    if jnp.iscomplexobj(x):
        x = jnp.concatenate([x.real, x.imag], axis=1)
    columns = jnp.concatenate([x, statistics], axis=1)
    columns -= matmul(shares, columns)
    spread = matmul(shares, jnp.abs(columns))
    is_statistic, geometry = jnp.arange(len(spread)) >= x.shape[1], restart % 3
    unit = jnp.where(geometry == 0, jnp.max(spread[: x.shape[1]]), spread)
    return jnp.where((is_statistic == (geometry == 2)) & (spread > 0), columns / unit, 0)


def partition(key: Array, points: Array, shares: Array, num_components: int) -> Array:
    """How much of each of the `(M, D)` points goes to each component, as `(C, M)`."""

    def memberships(centres: Array) -> Array:
        labels = jnp.argmin(_distances(centres, points), axis=0)
        return jnp.where(labels == jnp.arange(num_components)[:, None], shares, 0)

    def lloyd(_: int, centres: Array) -> Array:
        members = memberships(centres)
        mass = jnp.sum(members, axis=1, keepdims=True)
        return jnp.where(mass > 0, matmul(members, points) / mass, centres)

    centres = _spread_out(key, points, shares, num_components)
    centres = jax.lax.fori_loop(0, _LLOYD_STEPS, lloyd, centres)
    return memberships(centres) + _SHARED_ROWS / jnp.sum(shares > 0).astype(shares.dtype) * shares


def _spread_out(key: Array, points: Array, shares: Array, count: int) -> Array:
    """Greedy k-means++: draw rows by their squared distance, and keep the one that helps most."""
    num_candidates = 2 + int(math.log(count))

    def add_centre(nearest: Array, draws: Array) -> tuple[Array, Array]:
        is_first = jnp.isinf(nearest[0])
        running = jnp.cumsum(shares * jnp.where(is_first, 1, nearest))
        candidates = points[jnp.searchsorted(running, (1 - draws) * running[-1])]
        after = jnp.minimum(nearest, _distances(candidates, points))
        best = jnp.where(is_first, 0, jnp.argmin(matmul(after, shares)))
        return after[best], candidates[best]

    draws = jax.random.uniform(key, (count, num_candidates), shares.dtype)
    return jax.lax.scan(add_centre, jnp.full_like(shares, jnp.inf), draws)[1]


def _distances(centres: Array, points: Array) -> Array:
    squares = jnp.sum(centres**2, axis=1)[:, None] + jnp.sum(points**2, axis=1)
    return jnp.maximum(squares - 2 * matmul(centres, points.T), 0)
