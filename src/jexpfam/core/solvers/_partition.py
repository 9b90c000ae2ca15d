"""`A` and its derivatives for one example, as the solvers ask for them: traced, or from NumPy."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.numerics._backend import HOST, TRACED, Backend
from jexpfam.numerics._linalg import total, two_derivatives
from jexpfam.numerics._packing import join
from jexpfam.numerics.tracing._double import call_compiled


@dataclasses.dataclass(frozen=True)
class Partition:
    """A family's `A`, inside a traced program."""

    family: Family
    backend: ClassVar[Backend] = TRACED

    def call(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """`function(family, *arrays)`, which is written in JAX."""
        return function(self.family, *arrays)

    def values(self, points: Array) -> Array:
        """`A` at each row of `points`, and NaN outside the domain."""

        def guarded(point: Array) -> Array:
            eta = point.reshape(self.family.param_shape)
            return _guarded(self.family, eta, unbatched.partition(self.family, eta))

        return jax.vmap(guarded)(points)

    def value_and_mean(self, eta: Array) -> tuple[Array, Array]:
        """`A(η)`, which is NaN outside the domain, and `∇A(η)`."""
        value, mean = jax.value_and_grad(unbatched.partition, 1)(self.family, eta)
        return _guarded(self.family, eta, value), mean

    def fisher(self, eta: Array) -> Array:
        """`F(η)` as a matrix."""
        return unbatched.fisher(self.family, eta)

    def fisher_and_change(self, eta: Array, direction: Array) -> tuple[Array, Array]:
        """`F(η)`, and its derivative along `direction`."""
        return jax.jvp(functools.partial(unbatched.fisher, self.family), (eta,), (direction,))


@dataclasses.dataclass(frozen=True)
class Ridged(Partition):
    """`A(η) + ½‖η‖²`. Its poles are those of `A`, so `fisher_and_change` is of `A` alone."""

    def value_and_mean(self, eta: Array) -> tuple[Array, Array]:
        value, mean = super().value_and_mean(eta)
        return value + total(eta**2) / 2, mean + eta

    def fisher(self, eta: Array) -> Array:
        return super().fisher(eta) + jnp.eye(eta.size, dtype=eta.dtype)


@dataclasses.dataclass(frozen=True)
class HostPartition(Partition):
    """The same for NumPy's arrays. One small kernel serves all, and compiles far sooner than a
    whole solver, which holds a copy of `A` for each use.
    """

    backend: ClassVar[Backend] = HOST
    _known: dict[bytes, Any] = dataclasses.field(default_factory=dict)

    def call(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return call_compiled(function, self.family, *arrays)

    def values(self, points: Array) -> Array:
        shape = self.family.param_shape
        return np.array([self._at(point.reshape(shape))[0] for point in points])  # type: ignore[return-value]

    def value_and_mean(self, eta: Array) -> tuple[Array, Array]:
        return self._at(eta)[:2]

    def fisher(self, eta: Array) -> Array:
        return self._at(eta)[2]

    def fisher_and_change(self, eta: Array, direction: Array) -> tuple[Array, Array]:
        return self._expand(eta, direction)[2:]

    def _at(self, eta: Any) -> Any:
        if (key := eta.tobytes()) not in self._known:
            self._known[key] = self._expand(eta, np.zeros_like(eta))
        return self._known[key]

    def _expand(self, eta: Any, direction: Any) -> Any:
        size, packed = eta.size, np.asarray(_expansion(self.family, np.array([eta, direction])))
        mean, matrices = packed[1 : 1 + size], packed[1 + size :].reshape(2, size, size)
        return packed[0], mean.reshape(eta.shape), *matrices


def _guarded(family: Family, eta: Array, value: Array) -> Array:
    return jnp.where(unbatched.in_domain(family, eta, value), value, jnp.nan)


@jax.jit
def _expansion(family: Family, line: Array) -> Array:
    """`A`, `∇A`, `F` and its change, at `line[0]` along `line[1]`. Few arrays make a quick call."""

    def fisher(eta: Array) -> tuple[Array, Any]:
        value, mean, hessian = two_derivatives(functools.partial(unbatched.partition, family), eta)
        return hessian, (value, mean)

    with jax.default_matmul_precision("highest"):
        matrix, change, (value, mean) = jax.jvp(fisher, (line[0],), (line[1],), has_aux=True)
        return join([_guarded(family, line[0], value), mean, matrix, change])
