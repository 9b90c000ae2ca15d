"""Finite stand-ins for infinite logits, whose products and differences would be NaN."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon

# exp(−1024) is 0 in every precision, and products with a power of two are exact.
SATURATED = 1024.0


def finite_logits(eta: Array, size: Array | float = SATURATED) -> Array:
    """Replace `±inf` by `±size`."""
    xp = np if isinstance(eta, np.ndarray) and np.isscalar(size) else jnp
    return xp.where(xp.isinf(eta), xp.sign(eta) * size, eta)


def cap_logits(eta: Array) -> Array:
    """Replace only `+inf`, for formulas that take `−inf` as it is."""
    return jnp.where(eta == jnp.inf, SATURATED, eta)


def beyond_the_rest(eta: Array) -> Array:
    """`finite_logits` for a vector, with a stand-in that no sum of the other entries outweighs."""
    return finite_logits(eta, SATURATED + jnp.sum(jnp.abs(finite_logits(eta, 0))))


def nearly_certain(eta: Array) -> Array:
    """`finite_logits` with odds of `1/eps²`: certain, but too small to swamp terms added to it."""
    return finite_logits(eta, -2 * math.log(epsilon(eta)))
