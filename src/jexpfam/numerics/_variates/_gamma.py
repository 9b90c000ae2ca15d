"""Gamma and Dirichlet draws, differentiable in the shape through the distribution function."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._variates._bits import exponential, first_accepted, normal_quantile
from jexpfam.numerics.special._elementary import is_double, polynomial
from jexpfam.numerics.special._gamma import digamma

# For a relative step below this, the test of acceptance cancels and a series takes over.
_SERIES_RADIUS = 1 / 16


def above_zero(x: Array) -> Array:
    """Raise a draw that underflowed to the least positive float, so that its log is finite."""
    return jnp.maximum(x, jnp.finfo(x.dtype).tiny)


def gamma(key: Array, shape: Array) -> Array:
    """Gamma draws of rate 1, with the shape of `shape`."""
    factor, exponent = _factored(key, shape)
    return factor * jnp.exp(exponent)


def dirichlet(key: Array, concentration: Array) -> Array:
    """A point of the simplex with no zero entry."""
    factor, exponent = _factored(key, concentration)
    parts = factor * jnp.exp(exponent - lax.stop_gradient(jnp.max(exponent)))
    return above_zero(parts / jnp.sum(parts))


@jax.custom_jvp
def _factored(key: Array, shape: Array) -> tuple[Array, Array]:
    """A gamma draw as `factor · e^exponent`, by Marsaglia and Tsang's rejection.

    The draw itself underflows for a small shape, and its log loses the spread of a large one.
    """
    is_small, valid = shape < 1, (shape > 0) & (shape < jnp.inf)
    centre = jnp.where(is_small, shape + 2 / 3, shape - 1 / 3)
    width = lax.rsqrt(centre) / 3

    def propose(below: Array, above: Array, _: Array) -> tuple[Array, Array]:
        z = normal_quantile(below, above)
        t = width * z
        near, rise = jnp.abs(t) < _SERIES_RADIUS, t * (3 + t * (3 + t))
        terms = [(-1) ** (k + 1) / (3 * k) for k in range(4, 14 if is_double(t) else 8)]
        series = (z * t) ** 2 * polynomial(terms, t)
        log_chance = jnp.where(near, series, z * z / 2 + centre * (3 * jnp.log1p(t) - rise))
        return jnp.where(near, centre + centre * rise, centre * (1 + t) ** 3), log_chance

    factor = first_accepted(key, propose, shape, valid)
    exponent = jnp.maximum(-exponential(key, shape) / shape, jnp.finfo(shape.dtype).min)
    return jnp.where(valid, factor, jnp.nan), jnp.where(is_small, exponent, 0)


@_factored.defjvp
def _factored_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    factor, exponent = _factored(*primals)
    slope = _slope_of_log(primals[1], factor * jnp.exp(exponent), jnp.log(factor) + exponent)
    return (factor, exponent), (jnp.zeros_like(factor), slope * tangents[1])


def _slope_of_log(shape: Array, x: Array, log_x: Array) -> Array:
    """`∂ log x / ∂a` at a fixed quantile."""
    # JAX's series fails where x underflows, and takes √a steps that lose as many roundings.
    is_tiny, is_large = x < epsilon(x), shape > epsilon(x) ** -0.5
    usual = ~is_tiny & ~is_large
    by_series = lax.random_gamma_grad(jnp.where(usual, shape, 1), jnp.where(usual, x, 1)) / x
    # There the distribution function is xᵃ/Γ(a + 1), or nearly normal in the signed deviance.
    near_zero = jnp.minimum((digamma(shape + 1) - log_x) / shape, jnp.finfo(x.dtype).max)
    gap = (x - shape) / shape
    far_out = (jnp.where(gap == 0, 1, jnp.log1p(gap) / gap) + 1 / (6 * shape)) / shape
    return jnp.where(usual, by_series, jnp.where(is_tiny, near_zero, far_out))
