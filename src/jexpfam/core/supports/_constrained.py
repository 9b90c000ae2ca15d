"""Supports whose observations are vectors or matrices with a constraint among their entries."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core.inputs._ranges import POSITIVE_DEFINITE
from jexpfam.core.supports._entrywise import Integers, Interval, Support
from jexpfam.core.supports._integration import lay_out
from jexpfam.numerics._arrays import result_type
from jexpfam.numerics._packing import join, split
from jexpfam.numerics.saving._format import saved

# How far an equality may be off. It admits float64 data that were once rounded to float32.
_TOLERANCE = 1e-5
# How many spacings of a narrow dtype the arithmetic that made an observation may have cost.
_ROUNDINGS = 4


def _rescaled(x: Array, size: Array, rounding: float) -> Array:
    size = jax.lax.stop_gradient(size)
    return x / jnp.where(jnp.abs(size - 1) <= _ROUNDINGS * rounding, size, 1)


def _require_ndim(support: Support, x: Array, ndim: int) -> None:
    if x.ndim != ndim or len(set(x.shape)) != 1:
        example = "(D,)" if ndim == 1 else "(D, D)"
        raise ValueError(f"On {support}, `event_shape` must be {example}, but it is {x.shape}.")


@saved("supports.simplex")
class Simplex(Support):
    """Vectors of non-negative entries with a sum of 1."""

    def contains(self, x: Array) -> Array:
        _require_ndim(self, x, 1)
        return (jnp.min(x) >= 0) & (jnp.abs(jnp.sum(x) - 1) <= _TOLERANCE)

    def member(self, like: Array) -> Array:
        return jnp.full_like(like, 1 / like.size)

    def _repair(self, x: Array, rounding: float) -> Array:
        return _rescaled(x, jnp.sum(x), rounding)

    def _moved(self, x: Array, z: Array) -> tuple[Array, Array]:
        parts = x * jnp.exp(z)
        return parts / jnp.sum(parts), jnp.sum(z) - len(x) * jnp.log(jnp.sum(parts))

    def __repr__(self) -> str:
        return "the simplex (non-negative entries with a sum of 1)"


@saved("supports.sphere")
class Sphere(Support):
    """Vectors of length 1."""

    def contains(self, x: Array) -> Array:
        _require_ndim(self, x, 1)
        return jnp.abs(jnp.sum(x**2) - 1) <= 2 * _TOLERANCE

    def member(self, like: Array) -> Array:
        return jnp.full_like(like, like.size**-0.5)

    def _repair(self, x: Array, rounding: float) -> Array:
        return _rescaled(x, jnp.linalg.norm(jax.lax.stop_gradient(x)), rounding)

    def _moved(self, x: Array, z: Array) -> tuple[Array, Array]:
        return (x + z) / jnp.linalg.norm(x + z), jnp.zeros((), x.dtype)

    def __repr__(self) -> str:
        return "the unit sphere"


@saved("supports.positive_definite")
class PositiveDefinite(Support):
    """Symmetric positive definite matrices."""

    def contains(self, x: Array) -> Array:
        _require_ndim(self, x, 2)
        return POSITIVE_DEFINITE.test(jax.lax.stop_gradient(x))

    def member(self, like: Array) -> Array:
        return jnp.eye(len(like), dtype=like.dtype)

    def _repair(self, x: Array, rounding: float) -> Array:
        spread = jnp.sqrt(jnp.abs(jnp.diagonal(jax.lax.stop_gradient(x))))
        is_near = jnp.abs(x - x.T) <= _ROUNDINGS * rounding * jnp.outer(spread, spread)
        return jnp.where(is_near, (x + x.T) / 2, x)

    def __repr__(self) -> str:
        return "the symmetric positive definite matrices"


@saved("circle")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Circle(Interval):
    """Angles in radians. Any is accepted, and integrals run over one turn."""

    low: Any = -math.pi
    high: Any = math.pi

    def contains(self, x: Array) -> Array:
        return jnp.all(jnp.isfinite(x))

    def __repr__(self) -> str:
        return "the angles"


@saved("complex plane")
class ComplexPlane(Support):
    """Finite complex numbers."""

    def contains(self, x: Array) -> Array:
        return jnp.all(jnp.isfinite(x))

    def member(self, like: Array) -> Array:
        return jnp.zeros_like(like)

    def __repr__(self) -> str:
        return "the complex numbers"


@saved("counts with a sum")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Counts(Support):
    """Vectors of counts with a fixed sum."""

    total: Any
    is_discrete = holds_integers = True

    def contains(self, x: Array) -> Array:
        return Integers(0, self.total).contains(x) & (jnp.sum(x) == self.total)

    def member(self, like: Array) -> Array:
        return jnp.zeros_like(like).at[0].set(self.total)

    def __repr__(self) -> str:
        return f"the vectors of counts with a sum of {self.total}"


@saved("joint support")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Joint(Support):
    """Arrays whose entries, in order, make one observation from each of several supports.

    Each of `parts` is `(support, shape)`, where `shape[0]` counts repeats of the support.
    """

    parts: tuple[tuple[Support, tuple[int, ...]], ...]

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return all(support.is_discrete for support, _ in self.parts)

    @property
    def holds_integers(self) -> bool:
        return all(support.holds_integers for support, _ in self.parts)

    def _map(self, function: Callable[[Any, Array], Array], x: Array) -> Array:
        """`function(support, observation)` for each observation in `x`, in one vector."""
        supports, shapes = zip(*self.parts, strict=True)
        pairs = zip(supports, split(x, list(shapes)), strict=True)
        return join([jax.vmap(functools.partial(function, part))(piece) for part, piece in pairs])

    def contains(self, x: Array) -> Array:
        return jnp.all(self._map(lambda support, x: support.contains(x), x))

    def member(self, like: Array) -> Array:
        return self._map(lambda support, x: support.member(x), like).reshape(like.shape)

    def _repair(self, x: Array, rounding: float) -> Array:
        return self._map(lambda support, x: support._repair(x, rounding), x).reshape(x.shape)

    def __repr__(self) -> str:
        return "the product of " + " and ".join(str(support) for support, _ in self.parts)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Image(Support):
    """What a one-to-one map makes of the support `base`, whose observations have `base_shape`."""

    base: Support
    base_shape: tuple[int, ...]
    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.base.is_discrete

    def contains(self, x: Array) -> Array:
        # `inverse` may accept points off the image, as a square does below 0, so go there and back.
        source = self.inverse(x)
        tolerance = 16 * result_type(x).eps if self.is_discrete else 100 * _TOLERANCE
        scale = jnp.max(jnp.abs(x)) + (
            jnp.max(jnp.abs(self.member(x))) if self.is_discrete else _TOLERANCE
        )
        returns = jnp.all(jnp.abs(self.forward(source) - x) <= tolerance * scale)
        return self.base.contains(source) & returns

    def member(self, like: Array) -> Array:
        source = self.base.member(jnp.zeros(self.base_shape, jnp.finfo(like.dtype).dtype))
        return self.forward(source)

    def _ends(self) -> tuple[Any, Any] | None:
        if self.base_shape or (ends := self.base._ends()) is None:
            return None
        points: Any = lay_out(self.base, ()) if self.is_discrete else None
        images = jax.vmap(self.forward)(jnp.asarray(points if np.ndim(points) else ends, float))
        if jnp.iscomplexobj(images):
            return None
        # `forward` may be NaN at an infinite end. The image is then taken to be unbounded.
        return tuple(  # type: ignore[return-value]
            jnp.where(jnp.isnan(end), far, end)
            for end, far in ((jnp.min(images), -jnp.inf), (jnp.max(images), jnp.inf))
        )

    def __repr__(self) -> str:
        return f"the image of {self.base}"


def simplex() -> Support:
    """Vectors of non-negative entries that sum to 1. `event_shape` sets the length.

    The sum may be off by 1e-5, or in a 16-bit dtype by four spacings, which is then undone.
    A density on it is one of all entries but the last.
    """
    return Simplex()


def sphere() -> Support:
    """Vectors of length 1. `event_shape` sets the dimension.

    The length may be off by 1e-5, or in a 16-bit dtype by four spacings, which is then undone.
    A density on it is taken with respect to surface area.
    """
    return Sphere()


def positive_definite() -> Support:
    """Symmetric positive definite matrices. `event_shape` sets their size.

    A density on them is one of the entries on and above the diagonal.
    """
    return PositiveDefinite()
