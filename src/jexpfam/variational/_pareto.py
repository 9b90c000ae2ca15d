"""How heavy the tail of some importance weights is."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_NUM_CANDIDATES = 48
# Weights that differ by less than this share are equal, but for rounding and the last steps.
_LEAST_EXCESS = 1e-4


def pareto_shape(log_weights: Array) -> Array:
    """The shape `k` of a generalised Pareto law for the largest weights; 0 if they are all equal.

    The estimate is that of Zhang and Stephens (2009), with the tail and the pull towards ½ of
    Vehtari et al. (2024).
    """
    top = jax.lax.top_k(log_weights, math.ceil(3 * len(log_weights) ** 0.5) + 1)[0]
    weights = jnp.exp(top - top[0])
    excess = jnp.where(top[:-1] - top[-1] > _LEAST_EXCESS, weights[:-1] - weights[-1], 0)
    count = jnp.sum(excess > 0, dtype=jnp.int32)  # a discrete family's draws have ties
    quartile = excess[count - (count + 2) // 4 - (count < 2)]
    spacing = np.sqrt(_NUM_CANDIDATES / (np.arange(_NUM_CANDIDATES) + 0.5)) - 1
    slopes = spacing.astype(excess.dtype) / (3 * quartile) - 1 / excess[0]

    def shape_at(slope: Array) -> Array:
        return jnp.sum(jnp.log1p(slope * excess)) / count

    shapes = jax.vmap(shape_at)(slopes)
    posterior = jax.nn.softmax(count * (jnp.log(slopes / shapes) - shapes))
    shape = (count * shape_at(jnp.sum(posterior * slopes)) + 5) / (count + 10)
    return jnp.where((count == 0) & jnp.isfinite(top[0]), 0, shape)
