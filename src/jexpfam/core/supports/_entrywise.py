"""The sets on which observations lie."""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import FOR_SINGLE, Data, as_numbers, to_single
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.tracing._jax_version import is_concrete

_EXACT_ENDS = (-math.inf, 0, 1, math.inf)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Support(abc.ABC):
    """A set of observations. Make one with the functions of `jexpfam.supports`.

    A support is a static part of its family and compares by value. One that depends on the
    family's `args` is given as a function of them, such as `lambda n: supports.integers(0, n)`.
    """

    is_discrete: ClassVar[bool] = False

    @property
    def holds_integers(self) -> bool:
        """Whether every entry of every member is a whole number, so that draws are integers."""
        return False

    @abc.abstractmethod
    def contains(self, x: Array) -> Array:
        """Whether one observation lies in the set."""

    @abc.abstractmethod
    def member(self, like: Array) -> Array:
        """Some point well inside the set, with the shape and dtype of `like`."""

    def _repair(self, x: Array, rounding: float) -> Array:
        """Put back on the set an observation that a dtype with that spacing took off it.

        In float64, a bound or a point and its nearest float32 count as one number.
        """
        return x

    def _ends(self) -> tuple[Any, Any] | None:
        """The least and the greatest of a set of real scalars; `None` for any other set."""
        return None

    def _moved(self, x: Array, z: Array) -> tuple[Array, Array]:
        """`x` moved along the set by a real `z` of its shape, and the log of the change in volume.

        The move slows to nothing at an edge of the set, which keeps that edge out of an integration
        by parts.
        """
        raise ValueError(
            "Score matching takes data on `supports.real()`, `positive()`, an `interval`, "
            f"`simplex()` or `sphere()`, not on {self}. For discrete data, use `pseudo_likelihood`."
        )

    def _key(self) -> tuple[Any, ...]:
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]
        return (type(self), *map(_value_key, values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Support) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


def _value_key(value: Any) -> Any:
    if not is_concrete(value):
        return id(value)
    if isinstance(value, np.ndarray | Array):
        return value.shape, str(value.dtype), np.asarray(value).tobytes()
    return value


def _snapped(x: Array, point: Array, is_off: Any) -> Array:
    """`point`, where `x` is off the support only because one of the two was rounded to float32."""
    # A whole number was not rounded, however large it is.
    is_same = (to_single(point) == x) | ((to_single(x) == point) & (point % 1 != 0))
    return jnp.where(is_off & is_same, point, x)


@saved("supports.interval")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Interval(Support):
    """Arrays whose entries are finite and lie from `low` to `high`."""

    low: Any
    high: Any

    def contains(self, x: Array) -> Array:
        return jnp.all(jnp.isfinite(x) & (x >= self.low) & (x <= self.high))

    def member(self, like: Array) -> Array:
        margin = jnp.minimum((self.high - self.low) / 2, 1)
        return jnp.full_like(like, jnp.clip(0, self.low + margin, self.high - margin))

    def _repair(self, x: Array, rounding: float) -> Array:
        for end, side in ((self.low, -1), (self.high, 1)):
            if FOR_SINGLE.value and not (is_concrete(end) and np.all(np.isin(end, _EXACT_ENDS))):
                x = _snapped(x, jnp.asarray(end, x.dtype), side * (x - end) > 0)
        return x

    def _ends(self) -> tuple[Any, Any]:
        return self.low, self.high

    def _moved(self, x: Array, z: Array) -> tuple[Array, Array]:
        """A shift of `x`, of the log of its distance from one end, or of its logit between two."""
        gaps = [x - end for end in self._ends() if not is_concrete(end) or np.isfinite(end)]
        if not gaps:
            return x + z, jnp.zeros((), x.dtype)
        if len(gaps) == 1:
            return x + gaps[0] * jnp.expm1(z), jnp.sum(z)
        above, below = gaps[0], -gaps[1]
        width = below + above * jnp.exp(z)
        return x + above * below * jnp.expm1(z) / width, jnp.sum(z - 2 * jnp.log(width))

    def __repr__(self) -> str:
        return f"the real numbers from {self.low} to {self.high}"


@saved("supports.integers")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Integers(Support):
    """Arrays whose entries are whole numbers from `low` to `high`."""

    low: Any
    high: Any
    is_discrete = holds_integers = True

    def contains(self, x: Array) -> Array:
        return Interval(self.low, self.high).contains(x) & jnp.all(x == jnp.floor(x))

    def member(self, like: Array) -> Array:
        return jnp.full_like(like, jnp.clip(0, self.low, self.high))

    def _ends(self) -> tuple[Any, Any]:
        return self.low, self.high

    def __repr__(self) -> str:
        return f"the integers from {self.low} to {self.high}"


@saved("supports.finite")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Finite(Support):
    """The rows of `points`."""

    points: Any
    is_discrete = True

    @property
    def holds_integers(self) -> bool:
        if not is_concrete(self.points) or np.iscomplexobj(self.points):
            return False
        points = np.asarray(self.points)
        return bool(np.all((points % 1 == 0) & (np.abs(points) < 2**31)))

    def contains(self, x: Array) -> Array:
        matches = jnp.asarray(self.points, x.dtype) == x[None]
        return jnp.any(jnp.all(matches.reshape(len(matches), -1), axis=1))

    def member(self, like: Array) -> Array:
        return jnp.asarray(self.points[0], like.dtype)

    def _nearest(self, x: Array) -> Array:
        points = jnp.asarray(self.points, x.dtype)
        return points[jnp.argmin(jnp.abs(points - x[None]).reshape(len(points), -1).sum(axis=1))]

    def _repair(self, x: Array, rounding: float) -> Array:
        if not FOR_SINGLE.value or self.holds_integers or jnp.iscomplexobj(x):
            return x
        return _snapped(x, self._nearest(x), True)

    def _ends(self) -> tuple[Any, Any] | None:
        return None if np.iscomplexobj(self.points) else (self.points.min(), self.points.max())

    def __repr__(self) -> str:
        shown = (
            f", {self.points.tolist()}" if is_concrete(self.points) and self.points.size < 9 else ""
        )
        return f"a set of {len(self.points)} points{shown}"


def real() -> Support:
    """The real line; for a vector observation, each entry is on it."""
    return Interval(-math.inf, math.inf)


def positive() -> Support:
    """The half-line from 0. At 0 itself the density is its formula's value, or 0 for inf − inf."""
    return Interval(0.0, math.inf)


def interval(low: Data, high: Data) -> Support:
    """The real numbers from `low` to `high`, either of which may be infinite."""
    if is_concrete(low, high) and not low < high:
        raise ValueError(f"`low` must be below `high`, but they are {low} and {high}.")
    return Interval(low, high)


def integers(low: Data = 0, high: Data | None = None) -> Support:
    """The integers from `low` to `high`, both included. `None` means no bound."""
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if is_concrete(low, high) and not (
        low <= high and np.all(np.floor([low, high]) == [low, high])
    ):
        raise ValueError(f"`low` and `high` must be integers in order, not {low} and {high}.")
    return Integers(low, high)


def finite(points: Data) -> Support:
    """The given distinct points, of shape `(M,) + event_shape`.

    Make the points outside `jit`, or with NumPy: a support is a static part of its family, which
    cannot carry a traced array out. Points that vary belong in the family's `args`.
    """
    points = as_numbers("points", points)
    if np.ndim(points) == 0 or len(points) == 0:
        raise ValueError("`points` must list at least one point along its first axis.")
    if is_concrete(points):
        points = np.array(points)
        if not np.isfinite(points).all() or len(np.unique(points, axis=0)) < len(points):
            raise ValueError("`points` must be finite and distinct.")
    return Finite(points)
