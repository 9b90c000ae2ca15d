"""The logs of both tails of the normal, gamma, beta and inverse Gaussian distributions.

Each gives `(log P(X ≤ x), log P(X > x))`. The tail that points away from the bulk is the density
times a smooth integral, and the other is its complement. JAX's incomplete gamma and beta functions
underflow far out, and lack derivatives in the shapes; these have every derivative.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erf, erfc

from jexpfam.numerics.special._divergences import exp_remainder
from jexpfam.numerics.special._elementary import (
    LOG_ROOT_TWO_PI,
    half_deviance,
    is_double,
    log1m_exp,
    log1p_minus_x,
    log_sum_exp,
    polynomial,
    softplus,
)
from jexpfam.numerics.special._gamma import gamma_excess
from jexpfam.numerics.special._integrals import integrate_log
from jexpfam.numerics.special._logits import beyond_the_rest

Tails = tuple[Array, Array]


def swapped_unless(keep: Array, tails: Tails) -> Tails:
    """The two tails as they are where `keep` holds, and otherwise those of `−X`."""
    return jnp.where(keep, *tails), jnp.where(keep, *tails[::-1])


def with_complement(is_lower: Array, log_tail: Array) -> Tails:
    """Both tails, from the one that has all its digits."""
    log_tail = jnp.minimum(log_tail, -jnp.finfo(log_tail.dtype).tiny)  # it may round above 0
    return swapped_unless(is_lower, (log_tail, log1m_exp(log_tail)))


def from_smaller(lower: Array, upper: Array) -> Tails:
    """Both tails again, with the digits that the larger loses near 1."""
    return with_complement(lower < upper, jnp.where(lower < upper, lower, upper))


def finite_tails(logits: Array, is_below: Array) -> Tails:
    """For outcomes with these logits, of which those marked make the lower tail."""
    possible, logits = logits > -jnp.inf, beyond_the_rest(logits - jnp.max(logits))
    sides = jnp.stack([is_below, ~is_below]) & possible[None]
    occupied = jnp.any(sides, axis=1)
    sums = jax.vmap(log_sum_exp)(jnp.where(sides | ~occupied[:, None], logits[None], -jnp.inf))
    gap = jnp.where(occupied[0], jnp.where(occupied[1], sums[0] - sums[1], jnp.inf), -jnp.inf)
    return -softplus(-gap), -softplus(gap)


def normal_tails(z: Array) -> Tails:
    """For the standard normal."""
    switch, length = (12.0, 16) if is_double(z) else (6.0, 10)
    size = jnp.where(z < 0, -z, z)
    near, far = jnp.where(size < switch, size, 0), jnp.where(size < switch, switch, size)
    terms = [float((-1) ** k * math.prod(range(1, 2 * k, 2))) for k in range(length)]
    series = jnp.log(polynomial(terms, (1 / far) ** 2) / far) - far**2 / 2 - LOG_ROOT_TWO_PI
    direct = jnp.log(erfc(near * math.sqrt(0.5)) / 2)
    return with_complement(z < 0, jnp.where(size < switch, direct, series))


def half_normal_tails(z: Array) -> Tails:
    """For the absolute value of a standard normal."""
    near = z < 1
    lower = jnp.log(erf(jnp.where(near, z, 1) * math.sqrt(0.5)))
    return with_complement(near, jnp.where(near, lower, normal_tails(z)[1] + math.log(2)))


@jax.jit
def gamma_tails(shape: Array, x: Array, log_x: Array) -> Tails:
    """For the gamma of rate 1. With `log x` given, `x` may have underflowed."""
    is_lower, gap = x < shape, x - shape
    log_density = -gamma_excess(shape) - half_deviance(shape, gap, jnp.log(shape) - log_x)

    def integrand(t: Array) -> Array:
        # Downwards the variable is x·exp(−t), and upwards x·(1 + t).
        down, up = jnp.where(is_lower, t, 0), jnp.where(is_lower, 0, t)
        falls = gap * jnp.expm1(-down) + shape * _linear_remainder(down)
        rises = gap * up - shape * log1p_minus_x(up) + jnp.log1p(up)
        return t * jnp.exp(-falls - rises)

    reach = jnp.minimum(_reach(shape), 1 / jnp.abs(gap))
    ratio = integrate_log(integrand, jnp.minimum(reach, 1), 1 / reach)
    return with_complement(is_lower, jnp.where(x == jnp.inf, -x, log_density + jnp.log(ratio)))


@jax.jit
def beta_tails(a: Array, b: Array, log_x: Array, log_rest: Array) -> Tails:
    """For the beta, at the point with these values of `log x` and `log(1 − x)`."""
    gap = a * jnp.exp(log_rest) - b * jnp.exp(log_x)
    is_lower, size = gap > 0, a + b
    successes = half_deviance(a, -gap, -jnp.log1p(b / a) - log_x)
    failures = half_deviance(b, gap, -jnp.log1p(a / b) - log_rest)
    log_density = gamma_excess(size) - gamma_excess(a) - gamma_excess(b) - successes - failures

    # The upper tail is the lower one of 1 − x.
    a, b = swapped_unless(is_lower, (a, b))
    log_x, log_rest = swapped_unless(is_lower, (log_x, log_rest))
    odds, slope = jnp.exp(log_x - log_rest), jnp.where(is_lower, gap, -gap) * jnp.exp(-log_rest)

    def integrand(t: Array) -> Array:
        drop = -jnp.expm1(-t)  # the variable is x·(1 − drop)
        bend = a * _linear_remainder(t) - b * log1p_minus_x(odds * drop)
        return t * jnp.exp(-slope * drop - bend - jnp.log1p(odds * drop))

    steep = odds > 100 * _reach(b)  # the term in b ends the integrand while `drop` ≈ t
    reach = jnp.minimum(_reach(a), 1 / jnp.abs(slope))
    reach = jnp.where(steep, jnp.minimum(reach, 1.5 * _reach(b) / odds), reach)
    ratio = integrate_log(integrand, jnp.minimum(reach, 1 / jnp.maximum(odds, 1)), 1 / reach)
    return with_complement(is_lower, log_density - log_rest + jnp.log(ratio))


def inverse_gaussian_tails(concentration: Array, x: Array) -> Tails:
    """For a mean of 1. The two normal tails of the textbook formula share one integral."""
    is_lower, scale = x < 1, jnp.sqrt(concentration / x)
    z, spread = scale * jnp.where(is_lower, 1 - x, x - 1), 2 * scale * jnp.where(is_lower, x, 1)

    def integrand(t: Array) -> Array:
        second = jnp.expm1(-spread * t)
        return t * jnp.exp(-t * (z + t / 2)) * jnp.where(is_lower, 2 + second, -second)

    ratio = integrate_log(integrand, 1 / (1 + z + spread), 1 + z)
    return with_complement(is_lower, jnp.log(ratio) - z**2 / 2 - LOG_ROOT_TWO_PI)


def _linear_remainder(t: Array) -> Array:
    """`e⁻ᵗ − 1 + t` for `t ≥ 0`."""
    return jnp.where(t < 0.5, exp_remainder(-jnp.where(t < 0.5, t, 0)), jnp.expm1(-t) + t)


def _reach(shape: Array) -> Array:
    """A scale `r` at which the integrands above decay, which sets the range of integration.

    For `d ≥ 20` and `t = d·r`, `shape` times `e⁻ᵗ − 1 + t` or `t − log(1 + t)` exceeds `d`.
    """
    return 1 / shape + jnp.sqrt(0.1 / shape)
