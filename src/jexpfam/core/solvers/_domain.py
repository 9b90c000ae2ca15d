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
    hint = family.interior_point
    if hint is None:
        return _search(jax.lax.stop_gradient(family), dtype)
    point = jnp.asarray(hint(*family.args) if callable(hint) else hint, dtype)
    if point.shape not in ((), family.param_shape):
        raise ValueError(f"`interior_point` has shape {point.shape}, not {family.param_shape}.")
    return jnp.broadcast_to(jax.lax.stop_gradient(point), family.param_shape)


def require_interior_point(family: Family) -> None:
    """Raise, outside `jit`, if solvers have nowhere to start."""
    found = map_examples(_has_interior_point, family)
    if is_concrete(found) and not np.any(found):
        raise ValueError(
            f"No point was found near which the {family.name} family's `log_partition` is finite "
            "and convex. Check its sign, and pass a valid η as `Family(..., interior_point=...)`."
        )


def curvature_change(family: Family, eta: Array, direction: Array, whitening: Whitening) -> Array:
    """The derivative of `F` along `direction`, in the basis in which `F` is the identity."""
    change = jax.jvp(lambda eta: unbatched.fisher(family, eta), (eta,), (direction,))[1]
    return matmul(whitening.basis.T, matmul(change, whitening.basis))


def safe_step_size(family: Family, eta: Array, direction: Array, whitening: Whitening) -> Array:
    """The largest multiple of `direction` that cannot jump over a pole of `A`.

    `gammaln` and `slogdet` are finite and even convex beyond their poles, so a test at the end of
    a step proves nothing. At distance `d` from a pole, though, the curvature grows at a relative
    rate of at least `1/d`, which bounds the step. Families with a `domain` need none of this.
    `whitening` factors `F(η)`.
    """
    if family.domain is not None:
        return jnp.full((), jnp.inf, eta.dtype)
    change = curvature_change(family, eta, direction, whitening)
    diagonal = jnp.diagonal(change)
    # Gershgorin's bound on the largest eigenvalue.
    growth = jnp.max(diagonal - jnp.abs(diagonal) + jnp.sum(jnp.abs(change), axis=1))
    # A tiny step in the Fisher metric is safe too, and holds where the third derivative is noise.
    # It must be tiny, since a pole may add little curvature, as that of `b` in a beta(0.001, b).
    length = jnp.sqrt(jnp.sum(direction * unbatched.fisher_product(family, eta, direction)))
    return jnp.nan_to_num(
        jnp.fmax(0.9 / jnp.abs(jnp.maximum(growth, 0)), epsilon(eta) ** 0.5 / length), nan=1.0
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
            jnp.fmin(safe_step_size(family, walk.point, gap, whiten(fisher)), walk.longest), 1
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


def _search(family: Family, dtype: Any) -> Array:
    """Try points from zero outwards, and return the first around which `A` is finite and convex."""
    shape = family.param_shape
    size = math.prod(shape)
    patterns = jnp.asarray(_sign_patterns(size), dtype)
    if size > MAX_SIZE_FOR_ALL_SIGNS:
        patterns = jnp.concatenate([_decaying_pattern(family, dtype)[None], patterns])
    scales = jnp.asarray(_SCALES, dtype)
    count = len(patterns) * len(scales)
    axes = jnp.eye(size, dtype=dtype)

    def guarded_partition(eta: Array) -> Array:
        eta = eta.reshape(shape)
        return jnp.where(
            unbatched.in_domain(family, eta), unbatched.partition(family, eta), jnp.nan
        )

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        index = state[0]
        scale = scales[index % count // len(patterns)]
        point = scale * patterns[index % len(patterns)]
        nudges = scale / 16 * axes
        ray = jnp.outer(jnp.array([1, 2, 4], dtype), point)
        around = point[None] + jnp.concatenate([nudges, -nudges])
        values = jax.vmap(guarded_partition)(jnp.concatenate([ray, around]))
        centre, ahead, behind = values[0], values[3 : 3 + size], values[3 + size :]
        slack = 64 * epsilon(centre) * (1 + jnp.abs(centre))
        convex = jnp.all(ahead + behind - 2 * centre >= -slack)
        # `A` can also be convex between two poles, outside the domain. The first pass over the
        # points avoids that by asking for a finite `A` at 2 and 4 times the point too.
        accepted = convex & (jnp.all(jnp.isfinite(values[:3])) | (index >= count))
        return index + 1, jnp.where(accepted, point, jnp.nan)

    def searching(state: tuple[Array, Array]) -> Array:
        return (state[0] < 2 * count) & jnp.isnan(state[1][0])

    start = jnp.int32(0), jnp.full(size, jnp.nan, dtype)
    return jax.lax.while_loop(searching, attempt, start)[1].reshape(shape)


@functools.cache
def _sign_patterns(size: int) -> np.ndarray:
    """Vectors of 0 and ±1, sparsest first: all of them, or for long ones those of two runs."""
    if size <= MAX_SIZE_FOR_ALL_SIGNS:
        patterns = list(itertools.product((0, 1, -1), repeat=size))
    else:
        runs = itertools.product(range(size), (0, 1, -1), (0, 1, -1))
        patterns = list(dict.fromkeys((a,) * cut + (b,) * (size - cut) for cut, a, b in runs))
    return np.array(sorted(patterns, key=np.count_nonzero), np.int8)


def _decaying_pattern(family: Family, dtype: Any) -> Array:
    """`−Σ s(±e_i) / 2`, which makes a quadratic `η·s(x)` equal `−‖x‖²` in any packing."""
    size = math.prod(family.event_shape)
    units = jnp.eye(size, dtype=dtype).reshape(size, *family.event_shape)
    statistics = jax.vmap(lambda x: unbatched.statistic(family, x))(
        jnp.concatenate([units, -units])
    )
    return -jnp.sum(statistics, axis=0) / 2
