"""Finding a point of the domain, and stepping without leaving it."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._partition import HostPartition, Partition
from jexpfam.numerics._arrays import epsilon, float_dtype
from jexpfam.numerics._linalg import Whitening, matmul, total, whiten
from jexpfam.numerics._sizes import MAX_SIZE_FOR_ALL_SIGNS
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._lanes import compute_where

# Sizes of the points that are tried. Whole numbers come first: below zero `gammaln` is infinite
# only there, so a fraction could pass for valid.
_SCALES = (1.0, 2.0, 4.0, 1 / 4, 16.0, 1 / 32, 256.0, 1 / 1024, 65536.0)
# A walk has met a pole once its stride is under this share of the distance both behind and ahead.
_STALLED_STRIDE = 1 / 512
_MAX_STRIDES = 1024


def interior_point(family: Family, dtype: Any) -> Array:
    """A point inside the domain, for one example; NaN if none is found."""
    return point_inside(Partition(jax.lax.stop_gradient(family)), dtype)


def point_inside(partition: Partition, dtype: Any) -> Array:
    """`interior_point`, on the backend of `partition`."""
    xp, hint, shape = (
        partition.backend.xp,
        partition.family.interior_point,
        partition.family.param_shape,
    )
    if hint is None:
        is_fixed = xp is np and not partition.family.args
        return _found_before(partition.family) if is_fixed else _search(partition, dtype)
    point = xp.asarray(partition.call(_hinted) if callable(hint) else hint, dtype)
    if point.shape not in ((), shape):
        raise ValueError(f"`interior_point` has shape {point.shape}, not {shape}.")
    return xp.broadcast_to(partition.backend.stop_gradient(point), shape)


@functools.lru_cache(maxsize=256)
def _found_before(family: Family) -> Array:
    return _search(HostPartition(family), np.float64)


def _hinted(family: Family) -> Array:
    return jnp.asarray(family.interior_point(*family.args))


def require_interior_point(family: Family) -> None:
    """Raise, outside `jit`, if solvers have nowhere to start."""
    found = map_examples(_has_interior_point, family, always_double=True)
    if is_concrete(found) and not np.any(found):
        raise ValueError(
            f"No point was found near which the {family.name} family's `log_partition` is finite "
            "and convex. Check its sign, and pass a valid η as `Family(..., interior_point=...)`."
        )


def whitened(matrix: Array, whitening: Whitening) -> Array:
    """A change of `F`, in the basis in which `F` is the identity."""
    return matmul(whitening.basis.T, matmul(matrix, whitening.basis))


def safe_step_size(partition: Partition, eta: Array, direction: Array) -> Array:
    """The largest multiple of `direction` that cannot jump over a pole of `A`.

    `gammaln` and `slogdet` are finite and even convex beyond their poles, so a test at the end of
    a step proves nothing. At distance `d` from a pole, though, the curvature grows at a relative
    rate of at least `1/d`, which bounds the step. Families with a `domain` need none of this.
    """
    xp, flat = partition.backend.xp, direction.reshape(-1)
    if partition.family.domain is not None:
        return xp.full((), np.inf, eta.dtype)
    fisher, change = partition.fisher_and_change(eta, direction)
    change = whitened(change, whiten(fisher))
    diagonal = xp.diagonal(change)
    # Gershgorin's bound on the largest eigenvalue.
    growth = xp.max(diagonal - xp.abs(diagonal) + xp.sum(xp.abs(change), axis=1))
    # A tiny step in the Fisher metric is safe too, and holds where the third derivative is noise.
    # It must be tiny, since a pole may add little curvature, as that of `b` in a beta(0.001, b).
    length = xp.sqrt(total(flat * matmul(fisher, flat)))
    return xp.nan_to_num(
        xp.fmax(0.9 / xp.abs(xp.maximum(growth, 0)), epsilon(eta) ** 0.5 / length), nan=1.0
    )


def can_reach(family: Family, start: Array, end: Array, needed: Array) -> Array:
    """Whether no pole of `A` lies between a valid `start` and an `end` at which `A` is finite.

    It is true unless `needed`.
    """
    if family.domain is not None:
        return jnp.asarray(True)
    family, start, end = jax.lax.stop_gradient((family, start, end))
    end = jnp.where(jnp.isinf(start), start, end)
    return compute_where(needed, lambda: walk_to(family, start, end, needed), jnp.asarray(True))


class _Walk(NamedTuple):
    """The state of `walk_to`. Lengths are fractions of the way left, to keep digits near a pole."""

    point: Array
    travelled: Array
    longest: Array
    num_strides: Array
    arrived: Array
    running: Array


def walk_to(family: Family, eta: Array, end: Array, inside: Array) -> Array:
    """Whether safe strides, which vanish before a pole, reach an `end` that is `inside`."""

    def stride(walk: _Walk) -> _Walk:
        gap = jnp.where(walk.point == end, 0, end - walk.point)
        fisher = unbatched.fisher(family, walk.point)
        size = jnp.minimum(
            jnp.fmin(safe_step_size(Partition(family), walk.point, gap), walk.longest), 1
        )
        step = size * gap
        ahead = jnp.where(size == 1, end, walk.point + step)

        # Midway between two poles the curvature is level, so `safe_step_size` sees neither. As a
        # second test, the slope of `A` must rise by the integral of its curvature along the step.
        mean, product = jax.jvp(lambda eta: unbatched.mean_map(family, eta), (ahead,), (step,))
        rise = total((mean - unbatched.mean_map(family, walk.point)) * step)
        curvature = total(step.reshape(-1) * matmul(fisher, step.reshape(-1)))
        trapezoid = (curvature + total(step * product)) / 2
        smooth = jnp.abs(rise - trapezoid) <= jnp.maximum(rise, 0) / 2 + 1 / 8

        stalled = size < _STALLED_STRIDE * jnp.minimum(walk.travelled, 1)
        blocked = ~unbatched.in_domain(family, ahead) | ~jnp.isfinite(rise + trapezoid) | stalled
        arrived = smooth & ~blocked & (size == 1)
        return _Walk(
            point=jnp.where(smooth, ahead, walk.point),
            travelled=jnp.where(smooth, (walk.travelled + size) / (1 - size), walk.travelled),
            longest=jnp.where(smooth, 4 * size, size / 2),
            num_strides=walk.num_strides + 1,
            arrived=arrived,
            running=~arrived & ~blocked & (walk.num_strides < _MAX_STRIDES),
        )

    zero = jnp.zeros((), eta.dtype)
    start = _Walk(eta, zero, zero + 1, jnp.int32(0), jnp.asarray(False), inside)
    return jax.lax.while_loop(lambda walk: walk.running, stride, start).arrived


def _has_interior_point(family: Family) -> Array:
    return unbatched.in_domain(family, interior_point(family, float_dtype()))


def _search(partition: Partition, dtype: Any) -> Array:
    """Try points from zero outwards, and return the first around which `A` is finite and convex."""
    backend, xp, shape = partition.backend, partition.backend.xp, partition.family.param_shape
    size = math.prod(shape)
    patterns = xp.asarray(_sign_patterns(size), dtype)
    if size > MAX_SIZE_FOR_ALL_SIGNS:
        decaying = partition.call(_decaying_pattern, xp.zeros((), dtype))
        patterns = xp.concatenate([decaying[None], patterns])
    scales = xp.asarray(_SCALES, dtype)
    count = len(patterns) * len(scales)
    axes = xp.eye(size, dtype=dtype)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        index = state[0]
        scale = scales[index % count // len(patterns)]
        point = scale * patterns[index % len(patterns)]
        nudges = scale / 16 * axes
        ray = xp.outer(xp.array([1, 2, 4], dtype), point)
        around = point[None] + xp.concatenate([nudges, -nudges])
        values = partition.values(xp.concatenate([ray, around]))
        centre, ahead, behind = values[0], values[3 : 3 + size], values[3 + size :]
        slack = 64 * epsilon(centre) * (1 + xp.abs(centre))
        convex = xp.all(ahead + behind - 2 * centre >= -slack)
        # `A` can also be convex between two poles, outside the domain. The first pass over the
        # points avoids that by asking for a finite `A` at 2 and 4 times the point too.
        accepted = convex & (xp.all(xp.isfinite(values[:3])) | (index >= count))
        return index + 1, xp.where(accepted, point, xp.nan)

    def searching(state: tuple[Array, Array]) -> Array:
        return (state[0] < 2 * count) & xp.isnan(state[1][0])

    start = xp.int32(0), xp.full(size, xp.nan, dtype)
    return backend.while_loop(searching, attempt, start)[1].reshape(shape)


@functools.cache
def _sign_patterns(size: int) -> np.ndarray:
    """Vectors of 0 and ±1, sparsest first: all of them, or for long ones those of two runs."""
    if size <= MAX_SIZE_FOR_ALL_SIGNS:
        patterns = list(itertools.product((0, 1, -1), repeat=size))
    else:
        runs = itertools.product(range(size), (0, 1, -1), (0, 1, -1))
        patterns = list(dict.fromkeys((a,) * cut + (b,) * (size - cut) for cut, a, b in runs))
    return np.array(sorted(patterns, key=np.count_nonzero), np.int8)


def _decaying_pattern(family: Family, like: Array) -> Array:
    """`−Σ s(±e_i) / 2`, which makes a quadratic `η·s(x)` equal `−‖x‖²` in any packing."""
    size = math.prod(family.event_shape)
    units = jnp.eye(size, dtype=like.dtype).reshape(size, *family.event_shape)
    statistics = jax.vmap(lambda x: unbatched.statistic(family, x))(
        jnp.concatenate([units, -units])
    )
    return -jnp.sum(statistics, axis=0) / 2
