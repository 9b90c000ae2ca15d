"""Whether some member of a family, or a limit of members, has a given mean statistic."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.solvers._domain import interior_point
from jexpfam.core.solvers._moment_matching import rough_inverse
from jexpfam.numerics._packing import join
from jexpfam.numerics._sizes import MAX_SOLVED_TARGET

# Where the slope of `A` is read, and again at twice as far. A textbook's `A` may overflow early.
_DISTANCES = np.array([[32.0], [256.0], [2.0**20]]) * [1, 2]
# How far outside a mean may be, relatively. That covers rounding, to 16 bits too.
_SLACK = 2.0**-7


def may_be_mean(family: Family, mu: Array) -> Array:
    """False if no member has a mean near `μ`. It is cheap enough for every step of training.

    A few continuous statistics are solved for. All others are held against the ranges of their
    entries and of their sum, which settles it for a scalar and for classes.
    """
    family, mu = jax.lax.stop_gradient((family, mu))
    if (factors := family._traits.factors) is not None:
        return jnp.all(join(factors.map(may_be_mean, family.args, mu)))
    inside, is_few = interior_point(family, mu.dtype), 1 < mu.size <= MAX_SOLVED_TARGET
    if (
        mu.size > 1
        and not unbatched.is_discrete(family)
        and (is_few or family.closed_forms.from_mean)
    ):
        nudged = mu + _SLACK * (unbatched.mean_map(family, inside) - mu)
        return ~jnp.any(jnp.isnan(rough_inverse(family, nudged)))

    def is_in_range(line: Array, position: Array) -> Array:
        above, below = (sign * position > _reach(family, inside, sign * line) for sign in (1, -1))
        return ~above & ~below

    is_possible = is_in_range(jnp.ones_like(mu), jnp.sum(mu))
    if is_few:
        is_possible &= jnp.all(jax.vmap(is_in_range)(jnp.eye(mu.size, dtype=mu.dtype), mu))
    return is_possible


def _reach(family: Family, inside: Array, line: Array) -> Array:
    """A bound on `line · s(x)`: the slope of `A` far along the line, if that levels off."""

    def slope(distance: Array) -> Array:
        eta = inside + distance * line
        value = jnp.sum(line * unbatched.mean_map(family, eta))
        return jnp.where(unbatched.in_domain(family, eta), value, jnp.nan)

    slopes = jax.vmap(slope)(jnp.asarray(np.append(0, _DISTANCES), line.dtype))
    first, near, far = slopes[0], slopes[1::2], slopes[2::2]
    slack = _SLACK * jnp.maximum(jnp.abs(far), jnp.abs(first))
    is_level = (jnp.abs(far - near) <= slack / 64) & (far >= first - slack)
    return jnp.min(jnp.where(is_level, far + slack, jnp.inf))
