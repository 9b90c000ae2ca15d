"""An interval, or a run of integers, as one or two rays `t ≥ 0` that point at its ends.

On an interval `t` grows as the logarithm of the distance travelled, or of the reciprocal of the
distance left. A power law at an end is then a straight line in the log integrand.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics.tracing._jax_version import is_concrete

_FARTHEST = 64.0


def _is_finite(bound: Any) -> bool:
    """A traced bound counts as finite, since the kind of chart must be known at trace time."""
    return not is_concrete(bound) or bool(np.isfinite(np.asarray(bound)))


@dataclasses.dataclass(frozen=True)
class IntegerChart:
    """The integers from `low` to `high`."""

    low: Any
    high: Any

    @property
    def sides(self) -> tuple[int, ...]:
        if _is_finite(self.low):
            return (1,)
        return (-1,) if _is_finite(self.high) else (-1, 1)

    @property
    def is_bounded(self) -> bool:
        return _is_finite(self.low) and _is_finite(self.high)

    def point(self, side: Array, t: Array) -> Array:
        """The integer at `t`, or the nearest one inside the bounds."""
        if _is_finite(self.low):
            x = self.low + t
        else:
            x = self.high - t if _is_finite(self.high) else jnp.where(side > 0, t, -1 - t)
        return jnp.clip(x, self.low, self.high).astype(t.dtype)

    def log_jacobian(self, side: Array, t: Array) -> Array:
        return jnp.zeros_like(t)


@dataclasses.dataclass(frozen=True)
class IntervalChart:
    """The real numbers from `low` to `high`."""

    low: Any
    high: Any
    sides = (-1, 1)

    def point(self, side: Array, t: Array) -> Array:
        """The number at `t`."""
        low, high = self._bounds(t)
        if _is_finite(self.low) and _is_finite(self.high):
            x = self._end(side) - side * (high - low) / (1 + jnp.exp(t))
        elif _is_finite(self.low):
            x = low + self._unit(t) * jnp.exp(side * t)
        elif _is_finite(self.high):
            x = high - self._unit(t) * jnp.exp(-side * t)
        else:
            return side * jnp.sinh(t)
        # Clipping also stops XLA from simplifying `1 − (1 − gap)`, whose rounding `lag` measures.
        return jnp.where(x < low, low, jnp.where(x > high, high, x))

    def log_jacobian(self, side: Array, t: Array) -> Array:
        """`log |dx/dt|`."""
        if _is_finite(self.low) and _is_finite(self.high):
            return jnp.log(self._unit(t)) - t - 2 * jnp.log1p(jnp.exp(-t))
        if _is_finite(self.low) or _is_finite(self.high):
            return jnp.log(self._unit(t)) + (side if _is_finite(self.low) else -side) * t
        return t + jnp.log((1 + jnp.exp(-2 * t)) / 2)

    def cut(self, side: Array) -> Array:
        """The largest `t` to evaluate at. Beside a nonzero end, floats run out early."""
        end = jnp.abs(self._end(side))
        nearest = float(jnp.finfo(side.dtype).eps) ** 0.85 * jnp.where(jnp.isinf(end), 0, end)
        return jax.lax.stop_gradient(jnp.clip(jnp.log(self._unit(side) / nearest), 4, _FARTHEST))

    def lag(self, side: Array, t: Array, x: Array) -> Array:
        """By how much in `t` rounding has left `x = point(side, t)` short, close to an end."""
        end = self._end(side)
        if not any(
            _is_finite(b) and not (is_concrete(b) and b == 0) for b in (self.low, self.high)
        ):
            return jnp.zeros_like(t)
        both = _is_finite(self.low) and _is_finite(self.high)
        intended = self._unit(t) / (both + jnp.exp(t))
        lag = jnp.log(jnp.abs(x - end) / intended)
        return jax.lax.stop_gradient(jnp.where(jnp.isinf(end), 0, lag))

    def resolution(self, side: Array, t: Array, x: Array) -> Array:
        """The spacing of floats at `x`, in units of `t`."""
        spacing = jnp.abs(t) + jnp.abs(x) * jnp.exp(-self.log_jacobian(side, t))
        return float(jnp.finfo(t.dtype).eps) * spacing

    def _bounds(self, like: Array) -> tuple[Array, Array]:
        return jnp.asarray(self.low, like.dtype), jnp.asarray(self.high, like.dtype)

    def _end(self, side: Array) -> Array:
        low, high = self._bounds(side)
        return jnp.where(side > 0, high, low)

    def _unit(self, like: Array) -> Array:
        low, high = self._bounds(like)
        if _is_finite(self.low) == _is_finite(self.high):
            return high - low if _is_finite(self.low) else jnp.ones_like(low)
        return jax.lax.stop_gradient(jnp.maximum(1, jnp.abs(low if _is_finite(self.low) else high)))


Chart = IntegerChart | IntervalChart
