"""Between any real numbers, such as a network's output, and natural parameters."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, arg_batch_shapes, require_family, with_args
from jexpfam.core.inputs._batching import map_examples
from jexpfam.numerics._arrays import Data, epsilon, float_dtype, nan_unless
from jexpfam.numerics._packing import join
from jexpfam.numerics.tracing._jax_version import eagerly, is_concrete

# Where `A` is probed. Below zero `gammaln` is infinite only at whole numbers, so these are whole.
_DISTANCES = np.array([1.0, 2, 3, 4, 8, 16, 32, 64, 1024, 2**20])
# From this distance on, an infinite `A` is taken for overflow.
_OVERFLOW_DISTANCE = 8
# Past this distance, an `A` that is integrated may be NaN only because it is not resolved.
_RESOLVED_DISTANCE = 4
_NUM_DIRECTIONS = 3


def from_unconstrained(family: Family, h: Data) -> Array:
    """Natural parameters from any real `h`, by a smooth bijection onto the domain.

    For a built-in family, zero gives an ordinary member, and the entries of `h` are locations,
    logits, or about the logs of scales. A family without an `unconstrained` field gets the
    identity if its domain has no bound.

    Args:
        family: The family.
        h: Shape `batch + param_shape`, which the result has too.

    Raises:
        ValueError: If the domain has a bound and the family declares no map. That cannot be told
            from traced `args`, and the result is then NaN.

    Examples:
        >>> import jexpfam as jef
        >>> jef.from_unconstrained(jef.families.normal(), [3.0, 0.0]).tolist()
        [3.0, -0.5]
    """
    is_mapped = _require_map(family)
    eta = map_examples(_apply, family, {"h": h})
    return eta if is_mapped is None else nan_unless(is_mapped, eta)


def to_unconstrained(family: Family, eta: Data) -> Array:
    """Invert `from_unconstrained`, for shape `batch + param_shape`; NaN outside the domain."""
    is_mapped = _require_map(family)
    h = map_examples(_checked_inverse, family, {"eta": eta})
    return h if is_mapped is None else nan_unless(is_mapped, h)


def _apply(family: Family, value: Array, direction: str = "forward") -> Array:
    if family.unconstrained is not None:
        image = getattr(family.unconstrained, direction)(value, *family.args)
        if (image := jnp.asarray(image, value.dtype)).shape != value.shape:
            raise ValueError(
                f"`unconstrained.{direction}` must keep the shape {value.shape} of one parameter, "
                f"but it returns {image.shape}."
            )
        return image
    if (factors := family._traits.factors) is not None:
        return join(factors.map(functools.partial(_apply, direction=direction), family.args, value))
    return value


def _checked_inverse(family: Family, eta: Array) -> Array:
    return nan_unless(unbatched.in_domain(family, eta), _apply(family, eta, "inverse"))


def _declares_map(family: Family) -> bool:
    factors = family._traits.factors
    return bool(family.unconstrained or (factors and all(map(_declares_map, factors.blanks))))


def _require_map(family: Family) -> Array | None:
    """Raise unless `_apply` stays in the domain. For traced `args`, return whether it does."""
    require_family(family)
    if _declares_map(family):
        return None
    pairs = zip(family.args, arg_batch_shapes(family), strict=True)
    if not is_concrete(family):
        first = [jnp.asarray(arg)[(0,) * len(batch)] for arg, batch in pairs]
        return map_examples(_is_mapped, with_args(family, first))
    with eagerly():  # so that it is an error inside someone's `jit` too
        first = [np.asarray(arg)[(0,) * len(batch)] for arg, batch in pairs]
        if map_examples(_is_mapped, with_args(family, first)):
            return None
    raise ValueError(
        f"The domain of the {family.name} family has a bound, and no map onto it is declared. Add "
        "`unconstrained=jexpfam.Bijection(forward, inverse)` to the family, or to its factor, such "
        "as `Bijection(lambda h: -jnp.exp(h), lambda eta: jnp.log(-eta))` for a negative η."
    )


def _is_mapped(family: Family) -> Array:
    if _declares_map(family):
        return jnp.asarray(True)
    if (factors := family._traits.factors) is not None:
        return jnp.all(join(factors.map(_is_mapped, family.args)))
    # A convex domain with any bound lies in a half-space, so a few random lines will leave it.
    size, dtype = math.prod(family.param_shape), float_dtype(*family.args)
    lines: Any = np.random.default_rng(0).uniform(-1, 1, (_NUM_DIRECTIONS * (size > 1), size))
    lines = np.vstack([np.ones(size), lines]).astype(dtype).reshape(-1, *family.param_shape)
    return jnp.all(jax.vmap(functools.partial(_holds_line, jax.lax.stop_gradient(family)))(lines))


def _holds_line(family: Family, direction: Array) -> Array:
    """Whether `A` is defined and convex all along a line through zero."""
    reach = _RESOLVED_DISTANCE if family._traits.edges else np.inf
    distances = _DISTANCES[reach >= _DISTANCES]
    steps: Any = np.concatenate([-distances[::-1], distances]).astype(direction.dtype)
    values = jax.vmap(lambda step: unbatched.guarded_partition(family, step * direction))(steps)
    defined = jnp.where(abs(steps) < _OVERFLOW_DISTANCE, jnp.isfinite(values), ~jnp.isnan(values))
    slopes = jnp.diff(values) / np.diff(steps)
    slack = epsilon(values) ** 0.5 * (1 + jnp.abs(slopes[1:]) + jnp.abs(values[1:-1]))
    return jnp.all(defined) & ~jnp.any(jnp.diff(slopes) < -slack)
