"""Products and solves for small positive semidefinite matrices, singular ones included.

Factors and inverses of NumPy arrays stay in NumPy.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._sizes import MAX_UNROLLED_SUM, MIN_LIBRARY_PRODUCT


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision; accelerators round float32 factors by default."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    highest = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
    if max(a.size, b.size) < MIN_LIBRARY_PRODUCT:
        return highest(a, b)
    # A CPU's default is exact too, and asking for more takes XLA off its fast kernels.
    default = functools.partial(jnp.matmul, precision=jax.lax.Precision.DEFAULT)
    return jax.lax.platform_dependent(a, b, cpu=default, default=highest)


def total(values: Array) -> Array:
    """Sum over all axes."""
    if 0 < values.size <= MAX_UNROLLED_SUM:
        return functools.reduce(operator.add, list(values.reshape(-1)))
    return values.sum()


def weighted_mean(shares: Array, values: Array) -> Array:
    """The mean over the last axis, for `shares` that sum to 1.

    A second pass mends the rounding of the first. The mean of equal values is then exact, so a
    boundary stays a boundary, and values far from zero keep their variance.
    """
    shares = jnp.expand_dims(shares, range(values.ndim - shares.ndim))
    rough = jax.lax.stop_gradient(jnp.sum(shares * values, axis=-1))
    return rough + jnp.sum(shares * (values - rough[..., None]), axis=-1)


def inner(a: Array, b: Array) -> Array:
    """`Σ a·b` over all axes after broadcasting, where zero times infinity is zero."""
    if a.shape != b.shape:
        a, b = jnp.broadcast_arrays(a, b)
    if 1 < a.size <= MAX_UNROLLED_SUM:
        return functools.reduce(operator.add, map(inner, a.reshape(-1), b.reshape(-1)))
    vanishes = (jnp.isinf(a) & (b == 0)) | (jnp.isinf(b) & (a == 0))
    return total(jnp.where(vanishes, 0, a) * jnp.where(vanishes, 0, b))


def two_derivatives(function: Callable[[Array], Any], x: Array, has_aux: bool = False) -> Any:
    """The value, the gradient and the Hessian, from one trace of `function`."""

    def gradient(x: Array) -> tuple[Array, Any]:
        value, slope = jax.value_and_grad(function, has_aux=has_aux)(x)
        return slope, (value, slope)

    hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(x)
    return value, slope, hessian


class Whitening(NamedTuple):
    """A basis `W` with `Wᵀ H W = I` on the directions in which `H` can be told from zero.

    Columns run from the flattest direction to the stiffest, and are zero where not `kept`.
    """

    basis: Array
    kept: Array

    def coordinates(self, vector: Array) -> Array:
        """`Wᵀ v`, whose squared length is `vᵀ H⁻ v`."""
        return matmul(vector, self.basis)

    def solve(self, vector: Array) -> Array:
        """`H⁻ v`, for a generalised inverse `H⁻`."""
        return matmul(self.basis, self.coordinates(vector))


def whiten(matrix: Array) -> Whitening:
    """Factor a `(K, K)` positive semidefinite matrix. Not meant to be differentiated."""
    xp = matrix.__array_namespace__()
    scale, unit = _unit_diagonal(xp.where(xp.isfinite(matrix), matrix, 0))
    size = len(matrix)
    if size == 1:
        values, vectors = unit[0], xp.ones_like(unit)
    elif size == 2:
        # A 2 × 2 correlation matrix has fixed eigenvectors, which saves a LAPACK call per lane.
        correlation = unit[0, 1]
        sign, one = xp.where(correlation < 0, -1, 1).astype(unit.dtype), xp.ones_like(correlation)
        values = 1 + xp.abs(correlation) * xp.array([-1, 1], unit.dtype)
        vectors = xp.array([[one, one], [-sign, sign]]) * math.sqrt(0.5)
        is_full = xp.all(scale > 0)
        values = xp.where(is_full, values, xp.diagonal(unit))
        vectors = xp.where(is_full, vectors, xp.eye(2, dtype=unit.dtype))
    else:
        values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(unit), unit, 0))
    kept = values > _rank_tolerance(matrix)
    stretch = xp.where(kept, 1 / xp.sqrt(xp.where(kept, values, 1)), 0)
    return Whitening(scale[:, None] * vectors * stretch[None], kept)


def generalized_inverse(matrix: Array) -> Array:
    """A differentiable `G` with `H G H = H`: the inverse, whenever there is one."""
    scale, unit = _unit_diagonal(matrix)
    inverse = unit if len(matrix) == 1 else _pinv(unit)
    return scale[:, None] * inverse * scale[None]


def pseudo_inverse(matrix: Array) -> Array:
    """The Moore-Penrose inverse, with a rank that does not depend on the units of the axes."""
    inverse = generalized_inverse(matrix)
    if len(matrix) == 1:
        return inverse
    scale, unit = _unit_diagonal(matrix)
    xp = matrix.__array_namespace__()
    scale = xp.where(scale > 0, scale, 1)
    identity = xp.eye(len(matrix), dtype=matrix.dtype)
    unit_null = identity - matmul(unit, _pinv(unit))
    # This projector's trace counts the null directions. Under ½ there are none, only rounding.
    unit_null = xp.where(xp.trace(unit_null) > 0.5, unit_null, 0)
    null = scale[:, None] * unit_null * scale[None]
    onto_range = identity - matmul(null, _pinv(null, math.sqrt(epsilon(matrix))))
    return matmul(onto_range, matmul(inverse, onto_range))


def _pinv(matrix: Array, tolerance: float | None = None) -> Array:
    xp = matrix.__array_namespace__()
    if xp is np and not xp.isfinite(matrix).all():  # on which NumPy raises
        return np.nan * matrix
    with jax.default_matmul_precision("highest"):
        return xp.linalg.pinv(matrix, rtol=tolerance or _rank_tolerance(matrix), hermitian=True)


def _rank_tolerance(matrix: Array) -> float:
    return 4 * len(matrix) * epsilon(matrix)


def _unit_diagonal(matrix: Array) -> tuple[Array, Array]:
    """Return `s` and `diag(s) H diag(s)`. Without this, small real directions look like noise."""
    xp = matrix.__array_namespace__()
    diagonal = xp.diagonal(matrix)
    flat = diagonal <= 0
    scale = xp.where(flat, 0, 1 / xp.sqrt(xp.where(flat, 1, diagonal)))
    return scale, scale[:, None] * matrix * scale[None]
