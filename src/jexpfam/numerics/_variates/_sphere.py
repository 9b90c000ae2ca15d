"""The angle between a von Mises-Fisher draw and its mean direction."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._variates._bits import first_accepted
from jexpfam.numerics._variates._gamma import gamma


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def polar_angle(dim: int, key: Array, kappa: Array) -> Array:
    """An angle from 0 to π with density `∝ exp(κ cos θ) sin^(dim − 2) θ`, by Wood's rejection.

    It is differentiable in `κ`, through its distribution function.
    """
    half = (dim - 1) / 2
    b = half / (kappa + jnp.hypot(kappa, half))

    def propose(below: Array, above: Array, attempt: Array) -> tuple[Array, Array]:
        if dim == 2:
            odds = (jnp.sin(np.pi / 2 * below) / jnp.sin(np.pi / 2 * above)) ** 2
        elif dim == 3:
            odds = below / above
        else:
            pair = gamma(jax.random.fold_in(key, attempt), jnp.full(2, half, kappa.dtype))
            odds = pair[0] / pair[1]
        # Wood's test, with every difference from cos θ = 1 taken on paper.
        drop = 2 * b * (1 - odds) / ((1 + b) * (1 + b * odds))
        ratio = (1 + b) * (1 + odds) / (2 * (1 + b * odds))
        log_chance = kappa * drop + 2 * half * jnp.log(ratio)
        return 2 * jnp.arctan(jnp.sqrt(b * odds)), log_chance

    return first_accepted(key, propose, kappa, jnp.isfinite(kappa))


@polar_angle.defjvp
def _polar_angle_jvp(
    dim: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    key, kappa = primals
    angle = polar_angle(dim, key, kappa)
    nodes, weights = (v.astype(kappa.dtype) for v in np.polynomial.legendre.leggauss(64))
    reach = 12 * jax.lax.rsqrt(jax.lax.stop_gradient(kappa) + dim)

    def moments(low: Array, high: Array) -> tuple[Array, Array]:
        """Mass, and the integral of `cos t − cos θ`, in units of the density at the draw."""
        t = low + (high - low) * (nodes + 1) / 2
        rise = 2 * jnp.sin((angle + t) / 2) * jnp.sin((angle - t) / 2)
        log_density = kappa * rise + (dim - 2) * jnp.log(jnp.sin(t) / jnp.sin(angle))
        mass = (high - low) / 2 * weights * jnp.exp(log_density)
        return jnp.sum(mass), jnp.sum(mass * rise)

    below, rise = moments(jnp.maximum(angle - reach, 0), angle)
    above, fall = moments(angle, jnp.minimum(angle + reach, np.pi - 1e-6))
    return angle, tangents[1] * (fall * below - rise * above) / (below + above)
