"""The family on a part of its support."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, require_family, with_args
from jexpfam.core._hooks import ClosedForms, Traits
from jexpfam.core._tails import Cumulative, cumulative, ends_of, on_the_line
from jexpfam.core.combinators._inheritance import (
    for_any_args,
    inherited,
    inherited_layout,
    inherited_parameters,
    recorded_as,
)
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._domain import interior_point
from jexpfam.core.supports._entrywise import Finite, Integers, Interval, Support, real
from jexpfam.numerics._arrays import Data, as_numbers, nan_unless
from jexpfam.numerics._linalg import inner
from jexpfam.numerics.quadrature import _fixed as fixed
from jexpfam.numerics.saving._format import builds
from jexpfam.numerics.special._elementary import log1m_exp
from jexpfam.numerics.special._tails import Tails, from_smaller, with_complement
from jexpfam.numerics.tracing._jax_version import eagerly, is_concrete


def truncate(family: Family, low: Data | None = None, high: Data | None = None) -> Family:
    """The family of `x` given `low ≤ x ≤ high`, with the same `s`, `M` and `η`.

    Its log partition is `A(η) + log P(low ≤ x ≤ high)`. The standard parameters are still those of
    the whole distribution. On a bounded window `η` may also leave the old domain, as for an
    exponential density that rises.

    Args:
        family: A family of real scalars that names its support.
        low: The least observation. `None` or `−inf` means no bound.
        high: The greatest. Like `args`, the bounds are traced and may differ per row.

    Examples:
        >>> import jexpfam as jef
        >>> positive_counts = jef.truncate(jef.families.poisson(), 1)
        >>> float(jef.to_mean(positive_counts, 0.0))
        1.581977
    """
    require_family(family)
    bounds = {}
    for name, bound, far in (("low", low, -math.inf), ("high", high, math.inf)):
        bound = far if bound is None else as_numbers(name, bound)
        if not (is_concrete(bound) and np.all(np.asarray(bound) == far)):
            bounds[name] = bound
    if family.support is None:
        raise ValueError(
            f"Truncation needs the support of the {family.name} family. Add one, such as "
            "`support=jexpfam.supports.positive()`."
        )
    if isinstance(support := family.support, Finite) and not family.event_shape:
        return with_args(_build(family, points=_points_between(support, bounds)), family.args)
    truncated = with_args(_build(family, bounds=tuple(bounds)), [*family.args, *bounds.values()])
    with eagerly():
        if is_concrete(truncated) and not np.all(map_examples(_has_room, truncated)):
            raise ValueError(
                f"Nothing of the {family.name} family's support lies between `low` and `high`, "
                f"which are {low} and {high}."
            )
        if _drops_first_count(family, bounds):
            return with_args(_build(family, bounds="above the first"), family.args)
    return truncated if bounds else family


@builds("truncate")
def _build(family: Family, **keywords: Any) -> Family:
    return _truncate(jax.tree.structure(family), **keywords)


@recorded_as("truncate")
def _truncate(blank: Family, bounds: Any = None, points: Finite | None = None) -> Family:
    if points is not None:
        return Family.from_support(support=points, **_shared_fields(blank, 0))
    return _on_window(blank, bounds) if isinstance(bounds, tuple) else _without_first_count(blank)


def _points_between(support: Finite, bounds: dict[str, Any]) -> Finite:
    if not is_concrete(bounds) or any(map(np.ndim, bounds.values())):
        raise ValueError(
            "On a listed set of points, each bound must be one number, and not traced."
        )
    points = np.asarray(support.points)
    low, high = (float(bounds.get(*pair)) for pair in (("low", -math.inf), ("high", math.inf)))
    if not len(kept := points[(points >= low) & (points <= high)]):
        raise ValueError(f"None of the support's points lies from {low} to {high}.")
    return Finite(kept)


def _has_room(family: Family) -> Array:
    low, high = ends_of(family)
    return jnp.asarray(low <= high if unbatched.is_discrete(family) else low < high)


def _drops_first_count(family: Family, bounds: dict[str, Any]) -> bool:
    low: Any = bounds.get("low")
    if set(bounds) != {"low"} or np.ndim(low) or not is_concrete(low):
        return False
    return for_any_args(_first_count, family) == math.ceil(float(low)) - 1


def _first_count(family: Family) -> float | None:
    support = unbatched.support_of(family)
    return float(support.low) if type(support) is Integers and is_concrete(support.low) else None


def _shared_fields(blank: Family, num_bounds: int) -> dict[str, Any]:
    forms = blank.closed_forms
    return inherited_parameters(blank, num_bounds) | {
        "sufficient_statistic": inherited(blank.sufficient_statistic, num_bounds),
        "log_base_measure": inherited(blank.log_base_measure, num_bounds),
        "closed_forms": ClosedForms(
            guess_from_mean=inherited(forms.from_mean or forms.guess_from_mean, num_bounds)
        ),
        "name": f"truncate({blank.name})",
        "_traits": Traits(layout=inherited_layout(blank), smooth_draws=True),
    }


def _on_window(blank: Family, names: tuple[str, ...]) -> Family:
    """The family with the bounds of these `names` as further `args`."""
    cut = len(blank.args)

    def support(*args: Array) -> Support:
        return _between(with_args(blank, args[:cut]), dict(zip(names, args[cut:], strict=True)))

    def window(eta: Array, args: Sequence[Array]) -> _Window:
        return _Window(with_args(blank, args[:cut]), eta, *support(*args)._ends())  # type: ignore[misc]

    def sampler(key: Array, eta: Array, *args: Array) -> Array:
        member = window(eta, args)
        level = jax.random.uniform(key, (), eta.dtype, minval=jnp.finfo(eta.dtype).epsneg)
        return on_the_line(member.rough_log_tails, support(*args), member.is_valid).quantile(level)

    fields = _shared_fields(blank, len(names))
    if blank.closed_forms.log_tails is None:
        return Family.from_support(support=support, **fields)
    fields["closed_forms"] = dataclasses.replace(
        fields["closed_forms"],
        log_prob=lambda eta, x, *args: window(eta, args).log_prob(x),
        log_tails=lambda eta, x, *args: window(eta, args).log_tails(x),
    )
    return Family(
        log_partition=lambda eta, *args: window(eta, args).log_partition(),
        support=support,
        domain=blank.domain and (lambda *_: True),
        sampler=sampler,
        **fields,
    )


def _without_first_count(blank: Family) -> Family:
    """A family of counts less its first, such as zero. The mass left is `1 − p(first)`: no tail."""
    general = _build(blank, bounds=("low",))

    def first(args: Sequence[Array]) -> float:
        return float(ends_of(with_args(blank, args))[0])

    def log_mass(eta: Array, args: Sequence[Array]) -> Array:
        base, x = with_args(blank, args), jnp.asarray(first(args), eta.dtype)
        return log1m_exp(unbatched.unchecked_log_prob(base, eta, x))

    def log_partition(eta: Array, *args: Array) -> Array:
        return unbatched.partition(with_args(blank, args), eta) + log_mass(eta, args)

    def log_prob(eta: Array, x: Array, *args: Array) -> Array:
        return unbatched.unchecked_log_prob(with_args(blank, args), eta, x) - log_mass(eta, args)

    def with_bound(function: Any, leading: int) -> Any:
        return function and (lambda *values: function(*values, first(values[leading:]) + 1))

    fields = _shared_fields(blank, 0)
    tails = with_bound(general.closed_forms.log_tails, 2)
    fields["closed_forms"] = dataclasses.replace(
        fields["closed_forms"], log_prob=log_prob, log_tails=tails
    )
    return Family(
        log_partition=log_partition,
        support=with_bound(general.support, 0),
        domain=blank.domain,
        sampler=with_bound(general.sampler, 2),
        **fields,
    )


def _between(base: Family, bounds: dict[str, Any]) -> Support:
    support, (low, high) = unbatched.support_of(base) or real(), ends_of(base)
    if support.is_discrete and not isinstance(support, Integers):
        raise ValueError(
            f"Truncation needs an interval, the integers or a listed set, not {support}. Truncate "
            "before a `transform`, or pass it a `support`."
        )
    with jax.ensure_compile_time_eval():
        if "low" in bounds:
            low = jnp.maximum(
                low, jnp.ceil(bounds["low"]) if support.is_discrete else bounds["low"]
            )
        if "high" in bounds:
            high = jnp.minimum(
                high, jnp.floor(bounds["high"]) if support.is_discrete else bounds["high"]
            )
    return (Integers if support.is_discrete else Interval)(low, high)


class _Window:
    """The member `eta` of `base` from `low` to `high`, both included.

    The mass there is a difference of two tails. That cancels for a bounded window with little of
    the mass, and does not exist beyond the domain of `base`. The density is then flat or highest at
    an end, and is summed directly.
    """

    def __init__(self, base: Family, eta: Array, low: Any, high: Any) -> None:
        self.base, self.low, self.high = base, low, high
        self.is_discrete = unbatched.is_discrete(base)
        self.is_valid = unbatched.in_domain(base, eta)
        self.eta = jnp.where(self.is_valid, eta, interior_point(base, eta.dtype))
        self.line: Cumulative = cumulative(base, self.eta)
        self.log_mass, log_share = self._by_tails(low, high)
        self.offset = unbatched.partition(base, unbatched.saturate(base, self.eta))
        self.is_summed: Any = False
        if _is_unbounded(low) or _is_unbounded(high):
            return
        self.kernel, offset = _kernel(base, eta, jnp.add(*self._safe(low, high)) / 2)
        log_sum, resolved = self._sum(self.kernel, low, high)
        # Take the way that rounds less: the direct sum, or the difference of two tails.
        is_sharper = jnp.abs(log_sum) * jnp.exp(log_share) < 32 - 4 * self.log_mass
        is_small = ~(self.log_mass > -1) & (is_sharper | ~jnp.isfinite(self.log_mass))
        self.is_summed = resolved & (is_small | ~self.is_valid)
        self.is_valid |= self.is_summed
        self.log_mass = jnp.where(self.is_summed, log_sum, self.log_mass)
        self.offset = jnp.where(self.is_summed, offset, self.offset)

    def log_partition(self) -> Array:
        """`A(η)` of the truncated family."""
        return nan_unless(self.is_valid, self.offset + self.log_mass)

    def log_prob(self, x: Array) -> Array:
        """The log density inside the window."""
        return self._height(x) - self.log_mass

    def log_tails(self, x: Array) -> Tails:
        """The log chances up to `x` and beyond it."""
        lower, upper = self._part(self.low, x), self._part(x + self.is_discrete, self.high)
        return from_smaller(lower - self.log_mass, upper - self.log_mass)

    def rough_log_tails(self, x: Array) -> Tails:
        """`log_tails` from one side alone. That is cheaper, and enough to place a uniform draw."""
        is_lower = not _is_unbounded(self.high)
        part = self._part(self.low, x) if is_lower else self._part(x + self.is_discrete, self.high)
        return with_complement(jnp.asarray(is_lower), part - self.log_mass)

    def _height(self, x: Array) -> Array:
        value = unbatched.unchecked_log_prob(self.base, self.eta, x)
        return (
            value if self.is_summed is False else jnp.where(self.is_summed, self.kernel(x), value)
        )

    def _part(self, low: Any, high: Any) -> Array:
        by_tails, log_share = self._by_tails(low, high)
        if _is_unbounded(low) or _is_unbounded(high):
            return by_tails
        log_sum, resolved = self._sum(self._height, low, high)
        return jnp.where(self.is_summed | (resolved & ~(log_share > -2)), log_sum, by_tails)

    def _by_tails(self, low: Any, high: Any) -> tuple[Array, Any]:
        """The log mass, and the log of its share in the tail that it is taken from."""
        if _is_unbounded(low):
            return self.line.tails(jnp.asarray(high, self.eta.dtype))[0], 0
        before = self.line.tails(jnp.asarray(low - self.is_discrete, self.eta.dtype))
        if _is_unbounded(high):
            return before[1], 0
        after = self.line.tails(jnp.asarray(high, self.eta.dtype))
        is_lower = after[0] < before[1]
        whole, rest = (
            jnp.where(is_lower, after[0], before[1]),
            jnp.where(is_lower, before[0], after[1]),
        )
        is_empty = ~(rest < whole)
        log_share = jnp.where(is_empty, -jnp.inf, log1m_exp(jnp.where(is_empty, -1, rest - whole)))
        return whole + log_share, log_share

    def _safe(self, low: Any, high: Any) -> tuple[Array, Array]:
        """The bounds, or stand-ins for traced ones that turn out infinite."""
        low, high = jnp.asarray(low, self.eta.dtype), jnp.asarray(high, self.eta.dtype)
        low = jnp.where(jnp.isinf(low), jnp.where(jnp.isinf(high), 0, high - 1), low)
        return low, jnp.where(jnp.isinf(high), low + 1, high)

    def _sum(self, height: Callable[[Array], Array], low: Any, high: Any) -> tuple[Array, Array]:
        rule = fixed.log_sum if self.is_discrete else fixed.log_integral
        value, resolved = rule(height, *self._safe(low, high))
        return value, resolved & jnp.isfinite(high - low) & jnp.isfinite(value)


def _is_unbounded(bound: Any) -> bool:
    return is_concrete(bound) and abs(float(bound)) == float("inf")


def _kernel(base: Family, eta: Array, middle: Array) -> tuple[Callable[[Array], Array], Array]:
    """`η·s(x) + M(x)` as a function and a constant, in a frame at the window if there is one."""
    eta = unbatched.saturate(base, eta)

    def plain(eta: Array, x: Array) -> Array:
        return inner(eta, unbatched.statistic(base, x)) + unbatched.base_measure(base, x)

    if base.frame is None or base.frame.statistic is not None:
        return lambda x: plain(eta, x), jnp.zeros((), eta.dtype)
    middle = jax.lax.stop_gradient(middle)
    local = unbatched.shift(base, eta, middle)
    offset = plain(eta, middle) - plain(local, jnp.zeros_like(middle))
    return lambda x: plain(local, x - middle), offset
