"""One fixed rule for a short run of integers, or for a bounded interval with no inner peak.

It compiles far faster than the adaptive rule, and says when it is not enough.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics.special._elementary import is_double, log_sum_exp

_MAX_TERMS = 64


def log_sum(height: Callable[[Array], Array], low: Array, high: Array) -> tuple[Array, Array]:
    """`log Σ exp(height(x))` over the integers from `low` to `high`, and whether that is all."""
    x = low + np.arange(_MAX_TERMS, dtype=low.dtype)
    heights = jax.vmap(height)(jnp.minimum(x, high))
    return _log_total(heights, x <= high), high - low < _MAX_TERMS


def log_integral(height: Callable[[Array], Array], low: Array, high: Array) -> tuple[Array, Array]:
    """`log ∫ exp(height(x)) dx` by the tanh-sinh rule, and whether that is accurate."""
    step, count, tolerance = (1 / 14, 64, 1e-10) if is_double(low) else (1 / 8, 30, 1e-5)
    t = step * np.arange(-count, count + 1)
    shares = 1 / (1 + np.exp(math.pi * np.sinh(np.abs(t))))
    log_weights = np.log(step * math.pi * np.cosh(t) * shares * (1 - shares)).astype(low.dtype)
    gaps = (high - low) * shares.astype(low.dtype)

    # A node that would round onto an end, where the integrand may be singular, stays just inside.
    ends = jnp.where(t < 0, low, high)
    least = jax.lax.stop_gradient(epsilon(low) * jnp.abs(ends) + jnp.finfo(low.dtype).tiny)
    inwards = jnp.minimum(jnp.maximum(gaps, least), (high - low) / 2)
    terms = jax.vmap(height)(ends + jnp.where(t < 0, inwards, -inwards)) + log_weights
    value = _log_total(terms, np.ones(len(t), bool))

    masses = jax.lax.stop_gradient(jnp.exp(terms - value))
    at_ends = jax.lax.stop_gradient(jax.vmap(height)(jnp.stack([low, high])))
    is_singular = ~(jnp.where(t < 0, at_ends[0], at_ends[1]) < jnp.inf)
    lost = jnp.sum(jnp.where(is_singular & (gaps < 64 * least), masses, 0)) + masses[0] + masses[-1]
    # Halving the step about squares the error.
    coarse_error = jnp.abs(2 * jnp.sum(masses[::2]) - 1)
    return value + jnp.log(high - low), (coarse_error < tolerance**0.65) & (lost < tolerance)


def _log_total(heights: Array, used: Array | np.ndarray) -> Array:
    """Terms that are not finite get no derivative, which would be NaN."""
    finite = used & jnp.isfinite(heights)
    value = log_sum_exp(jnp.where(finite, heights, jnp.where(jnp.any(finite), -jnp.inf, 0)))
    is_broken = jnp.any(used & ~(heights < jnp.inf))
    return jnp.where(is_broken, jnp.nan, jnp.where(jnp.any(finite), value, -jnp.inf))
