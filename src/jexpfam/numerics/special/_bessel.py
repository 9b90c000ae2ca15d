"""The mean of `exp(κ x₁)` over the unit sphere, which is a Bessel function `I` up to a power.

Debye's expansion holds for every `κ` once the order is high, and is smooth in `κ²`. A stable
recurrence then lowers the order. So one formula serves all `κ`, zero included, in any dimension.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from numpy.polynomial import Polynomial

from jexpfam.numerics.special._elementary import is_double, polynomial


def log_sphere_area(dim: int) -> float:
    """The log of the area of the unit sphere in `dim` dimensions."""
    return math.log(2) + dim / 2 * math.log(math.pi) - math.lgamma(dim / 2)


def log_sphere_mean(square: Array, dim: int) -> Array:
    """`log(Γ(ν + 1) (2/κ)^ν I_ν(κ))` with `ν = dim/2 − 1`, as a function of `κ²`."""
    _, order = _raised_order(square, dim)
    return square / (jnp.sqrt(order**2 + square) + order) + _slow_part(square, dim)


def log_sphere_mean_scaled(kappa: Array, dim: int) -> Array:
    """`log_sphere_mean(κ², dim) − κ`, without the cancellation at a large `κ`."""
    (_, order), rest = _raised_order(kappa, dim), _slow_part(kappa**2, dim)
    root = jnp.sqrt(order**2 + kappa**2)
    return rest - order * (kappa**2 / (root + order) + kappa) / (root + kappa)


@functools.cache
def _debye_coefficients(order: float, num_terms: int) -> list[float]:
    """The coefficients of `(U(t)/U(1) − 1) / (t − 1)`, where `U(t) = Σ u_k(t) / order^k`."""
    t, term, series = Polynomial([0, 1]), Polynomial([1]), Polynomial([1])
    for _ in range(num_terms):
        term = (t**2 * (1 - t**2) * term.deriv() / 2 + ((1 - 5 * t**2) * term).integ() / 8) / order
        series += term
    return ((series / series(1) - 1) // (t - 1)).coef.tolist()


@jax.jit(static_argnums=1)
def _slow_part(square: Array, dim: int) -> Array:
    """`log_sphere_mean` less `√(N² + κ²) − N` at the raised order `N`. It grows as `log κ`."""
    steps, order = _raised_order(square, dim)
    coefficients = _debye_coefficients(order, 11 if is_double(square) else 5)

    def debye(square: Array) -> Array:
        root = jnp.sqrt(order**2 + square)
        growth = square / (root + order)
        correction = jnp.log1p(-growth / root * polynomial(coefficients, order / root))
        return correction - order * jnp.log1p(growth / (2 * order)) - jnp.log1p(growth / order) / 2

    def lower(ratio: Array, twice_order: Array) -> tuple[Array, Array]:
        # `ratio` is I_(ν+1) / (κ I_ν).
        return 1 / (twice_order + square * ratio), jnp.log1p(square * ratio / twice_order)

    value, slope = jax.jvp(debye, (square,), (jnp.ones_like(square),))
    twice_orders = 2 * (order - jnp.arange(steps, dtype=square.dtype))
    _, gains = jax.lax.scan(lower, 2 * slope + jax.lax.rsqrt(order**2 + square), twice_orders)
    return value + jnp.sum(gains, axis=0)


def _raised_order(like: Array, dim: int) -> tuple[int, float]:
    """How many steps raise the order to where the expansion is exact to rounding, and the order."""
    steps = max(math.ceil((24 if is_double(like) else 8) - (dim / 2 - 1)), 0)
    return steps, dim / 2 - 1 + steps
