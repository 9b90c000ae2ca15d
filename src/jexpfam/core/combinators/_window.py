"""One member of a family between two bounds, normalised by the family's own tails."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core._tails import Cumulative, cumulative
from jexpfam.core.solvers._domain import interior_point
from jexpfam.numerics._arrays import nan_unless
from jexpfam.numerics._linalg import inner
from jexpfam.numerics.quadrature import _fixed as fixed
from jexpfam.numerics.special._elementary import log1m_exp
from jexpfam.numerics.special._tails import Tails, from_smaller, with_complement
from jexpfam.numerics.tracing._jax_version import is_concrete


class Window:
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
        # The rounding of each way grows with the size of its terms.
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
