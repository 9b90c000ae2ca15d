"""Finding a point of the domain, and stepping without leaving it."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _single
from jexpfam.core._batching import map_examples
from jexpfam.core._family import Family
from jexpfam.numerics._arrays import epsilon, float_dtype
from jexpfam.numerics._linalg import Whitening, matmul, whiten
from jexpfam.numerics._selective import compute_where
from jexpfam.numerics._status import is_concrete

# Whole numbers come first: they are poles of `gammaln`, which is finite elsewhere below zero.
_SCALES = (1.0, 2.0, 4.0, 1 / 4, 16.0, 1 / 32, 256.0, 1 / 1024, 65536.0)
_MAX_SIZE_FOR_ALL_SIGNS = 5
_MAX_SAFE_STEPS = 2000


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
    change = jax.jvp(lambda eta: _single.fisher(family, eta), (eta,), (direction,))[1]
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
    # Half a unit in the Fisher metric is safe too, and holds where the third derivative is noise.
    length = jnp.sqrt(jnp.sum(direction * _single.fisher_product(family, eta, direction)))
    return jnp.nan_to_num(jnp.fmax(0.9 / jnp.maximum(growth, 0), 0.5 / length), nan=1.0)


def can_reach(family: Family, start: Array, end: Array, needed: Array) -> Array:
    """Whether no pole of `A` lies between a valid `start` and an `end` at which `A` is finite.

    It walks there in safe steps, which shrink to nothing before a pole. True unless `needed`.
    """
    if family.domain is not None:
        return jnp.asarray(True)
    family, start, end = jax.lax.stop_gradient((family, start, end))
    gap = jnp.where(jnp.isinf(start), 0, end - start)
    resolution = 16 * epsilon(start) * (jnp.abs(start) + jnp.abs(end))

    def walk(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        position, count, _ = state
        eta = start + position * gap
        size = safe_step_size(family, eta, gap, whiten(_single.fisher(family, eta)))
        moving = jnp.any(size * jnp.abs(gap) > resolution) & (count < _MAX_SAFE_STEPS)
        return position + size, count + 1, moving & (position + size < 1)

    def arrives() -> Array:
        state = jnp.zeros((), start.dtype), jnp.int32(0), needed
        return jax.lax.while_loop(lambda state: state[2], walk, state)[0] >= 1

    return compute_where(needed, arrives, jnp.asarray(True))


def _has_interior_point(family: Family) -> Array:
    return _single.in_domain(family, interior_point(family, float_dtype()))


def _search(family: Family, dtype: Any) -> Array:
    """Try points from zero outwards, and return the first around which `A` is finite and convex."""
    shape = family.param_shape
    size = math.prod(shape)
    patterns = jnp.asarray(_sign_patterns(size), dtype)
    if size > _MAX_SIZE_FOR_ALL_SIGNS:
        patterns = jnp.concatenate([_decaying_pattern(family, dtype)[None], patterns])
    scales = jnp.asarray(_SCALES, dtype)
    count = len(patterns) * len(scales)
    axes = jnp.eye(size, dtype=dtype)

    def guarded_partition(eta: Array) -> Array:
        eta = eta.reshape(shape)
        return jnp.where(_single.in_domain(family, eta), _single.partition(family, eta), jnp.nan)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        index = state[0]
        scale = scales[index % count // len(patterns)]
        point = scale * patterns[index % len(patterns)]
        nudges = scale / 16 * axes
        ray = jnp.outer(jnp.array([1, 2, 4], dtype), point)
        values = jax.vmap(guarded_partition)(jnp.concatenate([ray, point + nudges, point - nudges]))
        centre, ahead, behind = values[0], values[3 : 3 + size], values[3 + size :]
        slack = 64 * epsilon(centre) * (1 + jnp.abs(centre))
        convex = jnp.all(ahead + behind - 2 * centre >= -slack)
        # A first round wants the ray outwards to be valid too, which a patch between poles is not.
        accepted = convex & (jnp.all(jnp.isfinite(values[:3])) | (index >= count))
        return index + 1, jnp.where(accepted, point, jnp.nan)

    def searching(state: tuple[Array, Array]) -> Array:
        return (state[0] < 2 * count) & jnp.isnan(state[1][0])

    start = jnp.int32(0), jnp.full(size, jnp.nan, dtype)
    return jax.lax.while_loop(searching, attempt, start)[1].reshape(shape)


@functools.cache
def _sign_patterns(size: int) -> np.ndarray:
    """Vectors of 0 and ±1, sparsest first: all of them, or for long ones those of two runs."""
    if size <= _MAX_SIZE_FOR_ALL_SIGNS:
        patterns = list(itertools.product((0, 1, -1), repeat=size))
    else:
        runs = itertools.product(range(size), (0, 1, -1), (0, 1, -1))
        patterns = list(dict.fromkeys((a,) * cut + (b,) * (size - cut) for cut, a, b in runs))
    return np.array(sorted(patterns, key=np.count_nonzero), np.int8)


def _decaying_pattern(family: Family, dtype: Any) -> Array:
    """`−Σ s(±e_i) / 2`, which makes a quadratic `η·s(x)` equal `−‖x‖²` in any packing."""
    size = math.prod(family.event_shape)
    units = jnp.eye(size, dtype=dtype).reshape(size, *family.event_shape)
    statistics = jax.vmap(lambda x: _single.statistic(family, x))(jnp.concatenate([units, -units]))
    return -jnp.sum(statistics, axis=0) / 2
