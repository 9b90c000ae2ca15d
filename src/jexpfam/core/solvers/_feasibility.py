"""Whether some member of a family, or a limit of members, has a given mean statistic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.solvers._domain import interior_point
from jexpfam.core.solvers._moment_matching import rough_inverse
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._packing import join
from jexpfam.numerics._sizes import MAX_SOLVED_TARGET
from jexpfam.numerics.tracing._lanes import compute_where

# Where the slope of `A` is read, and again at twice as far. A textbook's `A` may overflow early.
_DISTANCES = np.array([[32.0], [256.0], [2.0**20]]) * [1, 2]
# How far outside a mean may be, relatively. That covers rounding, to 16 bits too.
_SLACK = 2.0**-7


def may_be_mean(family: Family, mu: Array) -> Array:
    """False if no member has a mean near `μ`. It is cheap enough for every step of training.

    It is held against the ranges of the entries and of their sum, which settles it for a scalar,
    classes and bits. A vector with no such bounds is solved for, if it is short or has a formula.
    """
    family, mu = jax.lax.stop_gradient((family, mu))
    if (factors := family._traits.factors) is not None:
        return jnp.all(join(factors.map(may_be_mean, family.args, mu)))
    inside = interior_point(family, mu.dtype)

    def bounds(line: Array) -> tuple[Array, Array]:
        below, above = jax.vmap(functools.partial(_reach, family, inside))(jnp.stack([-line, line]))
        return -below, above

    def is_in_range(index: Array | int, values: Array) -> Array:
        low, high = bounds((jnp.arange(mu.size) == index).astype(mu.dtype))
        return ~jnp.any((values < low) | (values > high))

    def are_in_range(indices: Array) -> Array:
        return jnp.all(jax.vmap(is_in_range)(indices, mu[indices]))

    def has_member() -> Array:
        nudged = mu + _SLACK * (unbatched.mean_map(family, inside) - mu)
        return ~jnp.any(jnp.isnan(rough_inverse(family, nudged)))

    is_few, is_continuous = mu.size <= MAX_SOLVED_TARGET, not unbatched.is_discrete(family)
    if mu.size > 1 and is_continuous and family.closed_forms.from_mean:
        return has_member()
    (low, high), yes = bounds(jnp.ones_like(mu)), jnp.asarray(True)
    is_possible = ~((jnp.sum(mu) < low) | (jnp.sum(mu) > high))
    if mu.size == 1:
        return is_possible
    if not is_few:  # entries tend to be alike, so only those outside the first's range are tried
        extremes = jnp.argmin, jnp.argmax
        return is_possible & compute_where(
            ~is_in_range(0, mu), lambda: are_in_range(jnp.stack([f(mu) for f in extremes])), yes
        )
    is_possible &= are_in_range(jnp.arange(mu.size))
    return is_possible & (
        not is_continuous or compute_where(jnp.isinf(high - low), has_member, yes)
    )


def _reach(family: Family, inside: Array, line: Array) -> Array:
    """A bound on `line · s(x)`: the slope of `A` far along the line, if that levels off."""

    def slope(distance: Array) -> Array:
        eta = inside + distance * line
        value = jnp.sum(line * unbatched.mean_map(family, eta))
        return jnp.where(unbatched.in_domain(family, eta), value, jnp.nan)

    slopes = jax.vmap(slope)(jnp.asarray(np.append(0, _DISTANCES), line.dtype))
    farthest = jnp.max(jnp.isfinite(slopes[2::2]) * np.arange(len(_DISTANCES)))
    first, near, far = slopes[0], slopes[1::2][farthest], slopes[2::2][farthest]
    size = jnp.maximum(jnp.abs(far), jnp.abs(first))
    is_level = jnp.abs(far - near) <= (near - first) / 64 + 64 * epsilon(far) * size
    return jnp.where(is_level, far + 2 * (far - near) + _SLACK * size, jnp.inf)
