"""Between any real numbers, such as a network's output, and natural parameters."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, first_member, require_family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._moment_matching import descend
from jexpfam.core.solvers._partition import Ridged
from jexpfam.numerics._arrays import Data, epsilon, float_dtype, nan_unless
from jexpfam.numerics._packing import join
from jexpfam.numerics._sizes import MAX_DENSE_FISHER
from jexpfam.numerics.solvers._implicit import implicit_root
from jexpfam.numerics.tracing._jax_version import eagerly, is_concrete
from jexpfam.numerics.tracing._lanes import largest_in_any_lane
from jexpfam.numerics.tracing._static import bind

# Where `A` is probed. Below zero `gammaln` is infinite only at whole numbers, so these are whole.
_DISTANCES = np.array([1.0, 2, 3, 4, 8, 16, 32, 64, 1024, 2**20])
# From this distance on, an infinite `A` is taken for overflow.
_OVERFLOW_DISTANCE = 8
# Past this distance, an `A` that is integrated may be NaN only because it is not resolved.
_RESOLVED_DISTANCE = 4
_NUM_DIRECTIONS = 3
# Where a derived map is tried before it is used.
_NUM_PROBES, _PROBE_DISTANCE = 7, 20


def from_unconstrained(family: Family, h: Data) -> Array:
    """Natural parameters from any real `h`, by a smooth bijection onto the domain.

    For a built-in family, zero gives an ordinary member, and the entries of `h` are locations,
    logits, or about the logs of scales. A family without an `unconstrained` field gets the
    identity if its domain has no bound. Otherwise it gets the `η` that solves `η + ∇A(η) = h`, by
    Newton's method; a `Bijection` is faster.

    Args:
        family: The family.
        h: Shape `batch + param_shape`, which the result has too.

    Raises:
        ValueError: If the family declares no map, and `∇A` stays finite at an edge of its domain.
            That cannot be told from traced `args`, and an `h` that no `η` solves then gives NaN.

    Examples:
        >>> import jexpfam as jef
        >>> jef.from_unconstrained(jef.families.normal(), [3.0, 0.0]).tolist()
        [3.0, -0.5]
    """
    return _mapped(family, "forward", {"h": h})


def to_unconstrained(family: Family, eta: Data) -> Array:
    """Invert `from_unconstrained`, for shape `batch + param_shape`; NaN outside the domain."""
    return _mapped(family, "inverse", {"eta": eta})


def _mapped(family: Family, direction: str, given: Mapping[str, Data]) -> Array:
    require_family(family)
    may_derive = not _declares_map(family) and (not is_concrete(family) or _needs_deriving(family))
    function = bind(_checked, direction=direction, may_derive=may_derive)
    return map_examples(function, family, given, always_double=may_derive)


def _needs_deriving(family: Family) -> bool:
    """Whether some factor has a bound and no map. It raises if `A` gives none."""
    with eagerly():  # so that it is an error inside someone's `jit` too
        first = first_member(family)
        is_plain = bool(map_examples(_is_mapped, first))
        if not (is_plain or map_examples(_is_onto, first, always_double=True)):
            raise ValueError(
                f"No map onto the domain of the {family.name} family follows from its `A`: the "
                "mean stays finite at an edge of the domain, `A` cannot be computed there, or it "
                f"has over {MAX_DENSE_FISHER} parameters. Add `unconstrained=jexpfam.Bijection("
                "forward, inverse)` to the family, or to its factor, such as `Bijection(lambda h: "
                "-jnp.exp(h), lambda eta: jnp.log(-eta))` for a negative η."
            )
    return not is_plain


def _checked(family: Family, value: Array, direction: str, may_derive: bool) -> Array:
    image = _apply(family, value, direction, may_derive)
    return (
        image if direction == "forward" else nan_unless(unbatched.in_domain(family, value), image)
    )


def _apply(family: Family, value: Array, direction: str, may_derive: bool) -> Array:
    if family.unconstrained is not None:
        image = getattr(family.unconstrained, direction)(value, *family.args)
        if (image := jnp.asarray(image, value.dtype)).shape != value.shape:
            raise ValueError(
                f"`unconstrained.{direction}` must keep the shape {value.shape} of one parameter, "
                f"but it returns {image.shape}."
            )
        return image
    if (factors := family._traits.factors) is not None:
        of_factor = functools.partial(_apply, direction=direction, may_derive=may_derive)
        return join(factors.map(of_factor, family.args, value))
    if not may_derive:
        return value
    if value.size > MAX_DENSE_FISHER:  # too large to form `F`, so only the identity can serve
        return nan_unless(_is_mapped(family), value)
    is_bounded = largest_in_any_lane(~_is_mapped(family))
    return jax.lax.cond(is_bounded, lambda: _derived(family, value, direction), lambda: value)


def _derived(family: Family, value: Array, direction: str) -> Array:
    """`h = η + ∇A(η)` is the gradient of a strictly convex function, and so one-to-one."""
    if direction == "inverse":
        return value + unbatched.mean_map(family, value)
    frozen, h = jax.lax.stop_gradient((family, value))
    root = descend(Ridged(frozen), h).eta
    return implicit_root(lambda eta: _derived(family, eta, "inverse") - value, root)


def _is_onto(family: Family) -> Array:
    """Whether `h` far out, on several lines, have members. An edge would stop one of them."""
    lines = _lines(family, _NUM_PROBES)
    probes = _PROBE_DISTANCE * jnp.concatenate([lines, -lines])
    return jnp.all(jnp.isfinite(jax.vmap(lambda h: _apply(family, h, "forward", True))(probes)))


def _lines(family: Family, count: int) -> Any:
    size = math.prod(family.param_shape)
    lines = np.random.default_rng(0).uniform(-1, 1, (count * (size > 1), size))
    lines = np.vstack([np.ones(size), lines]).astype(float_dtype(*family.args))
    return lines.reshape(-1, *family.param_shape)


def _declares_map(family: Family) -> bool:
    factors = family._traits.factors
    return bool(family.unconstrained or (factors and all(map(_declares_map, factors.blanks))))


def _is_mapped(family: Family) -> Array:
    """Whether each factor declares a map or has no bound."""
    if _declares_map(family):
        return jnp.asarray(True)
    if (factors := family._traits.factors) is not None:
        return jnp.all(join(factors.map(_is_mapped, family.args)))
    # A convex domain with any bound lies in a half-space, so a few random lines will leave it.
    lines = _lines(family, _NUM_DIRECTIONS)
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
