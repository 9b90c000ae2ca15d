"""Inverse Gaussian draws."""

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics._variates._bits import normal, uniform
from jexpfam.numerics.special._integrals import mills_ratio


@jax.custom_jvp
def inverse_gaussian(key: Array, concentration: Array) -> Array:
    """An inverse Gaussian draw of mean 1; differentiable, through its distribution function."""
    y = normal(key, concentration) ** 2 / (2 * concentration)
    root = 1 + y + jnp.sqrt(y) * jnp.sqrt(y + 2)
    larger = uniform(key, concentration, stream=1)[0] * (1 + root) < 1
    return jnp.where(larger, root, 1 / root)


def _inverse_gaussian_jvp(tangent: Array, x: Array, key: Array, concentration: Array) -> Array:
    tail = mills_ratio(jnp.sqrt(concentration / x) * (x + 1))
    return tangent * x * (1 / concentration - 2 * tail * jnp.sqrt(x / concentration))


inverse_gaussian.defjvps(None, _inverse_gaussian_jvp)
