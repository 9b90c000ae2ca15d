"""Cholesky factors of Hessians, and what they say of their conditioning."""

import functools
from typing import NamedTuple

import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of


class Factor(NamedTuple):
    """The factor of a Hessian scaled to a unit diagonal, plus `lift`; NaN if that is indefinite."""

    root: Array
    scale: Array
    lift: Array

    @property
    def failed(self) -> Array:
        return self.root[-1, -1] != self.root[-1, -1]

    def solve(self, vector: Array) -> Array:
        """`H⁻¹ v`."""
        solve = backend_of(self.root).solve_triangular
        half = solve(self.root, self.scale * vector, lower=True)
        return self.scale * solve(self.root, half, lower=True, trans=1)

    def inverse_root(self) -> Array:
        """`R` with `R Rᵀ = H⁻¹`."""
        backend = backend_of(self.root)
        identity = backend.xp.eye(len(self.scale), dtype=self.scale.dtype)
        return self.scale[:, None] * backend.solve_triangular(
            self.root, identity, lower=True, trans=1
        )

    def log_determinant(self) -> Array:
        """The terms of `log det H`, unsummed so that a difference of two keeps its digits."""
        backend = backend_of(self.root)
        return 2 * backend.xp.log(backend.diagonal(self.root) / self.scale)

    def condition(self) -> Array:
        """An estimate of the scaled condition number, from the pivots and one fixed probe."""
        backend = backend_of(self.root)
        probe = _probe(len(self.scale), self.scale.dtype)
        probed = backend.solve_triangular(self.root, probe, lower=True)
        return backend.xp.maximum(probed**2, backend.diagonal(self.root) ** -2).max()


@functools.lru_cache(8)
def _probe(size: int, dtype: np.dtype) -> np.ndarray:
    return np.cos(np.arange(1, size + 1) ** 2).astype(dtype)


def least_lift(hessian: Array) -> float:
    """What is added to a unit diagonal so that a singular matrix still has a factor."""
    return 4 * len(hessian) ** 0.5 * epsilon(hessian)


def restrict(hessian: Array, free: Array) -> Array:
    """Replace the rows and columns of parameters that are not free with those of the identity."""
    xp = backend_of(hessian).xp
    return xp.where(free[None] & free[:, None], hessian, xp.eye(len(free), dtype=hessian.dtype))


def _scaled(hessian: Array, free: Array) -> tuple[Array, Array]:
    backend, hessian = backend_of(hessian), restrict(hessian, free)
    diagonal = abs(backend.diagonal(hessian))
    scale = backend.xp.where(diagonal > 0, diagonal, 1) ** -0.5
    return hessian * scale[None] * scale[:, None], scale


def _lifted(unit: Array, lift: Array) -> Array:
    return unit + lift * backend_of(unit).xp.eye(len(unit), dtype=unit.dtype)


def factorize(hessian: Array, free: Array, lift: Array | float | None = None) -> Factor:
    """Factor the block of the `free` parameters. With a given `lift` it is differentiable."""
    backend, (unit, scale) = backend_of(hessian), _scaled(hessian, free)
    cholesky = backend.quick_cholesky if lift is None else backend.cholesky
    lift = backend.xp.zeros((), unit.dtype) + (least_lift(unit) if lift is None else lift)
    return Factor(cholesky(_lifted(unit, lift)), scale, lift)


def factorize_any(hessian: Array, free: Array) -> Factor:
    """`factorize`, with as large a lift as a singular or indefinite Hessian calls for."""
    backend, (unit, scale) = backend_of(hessian), _scaled(hessian, free)
    xp = backend.xp

    def attempt(last: Factor) -> Factor:
        lift = xp.maximum(last.lift * xp.where(last.lift < 1e-3, 100, 4), least_lift(unit))
        return Factor(backend.quick_cholesky(_lifted(unit, lift)), scale, lift)

    nothing = Factor(xp.full_like(unit, np.nan), scale, xp.zeros((), unit.dtype))
    return backend.while_loop(lambda last: last.failed & (last.lift < 1e4), attempt, nothing)
