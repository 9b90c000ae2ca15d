"""Single random draws that `jax.random` lacks, or gets wrong at the extremes."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._special import half_deviance, log_or_zero
from jexpfam.numerics._special_gamma import factorial_excess
from jexpfam.numerics._special_integrals import mills_ratio

_LEAST_RATE_FOR_REJECTION = 10.0
_MAX_PROPOSALS = 200


def _first_accepted(
    key: Array, propose: Callable[[Array], tuple[Array, Array]], like: Array
) -> Array:
    """Call `propose(key)` for `(draw, rejected)` until one is kept. A NaN test must not reject."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count = state[0]
        draw, rejected = propose(jax.random.fold_in(key, count))
        return count + 1, jnp.where(rejected, jnp.nan, draw), rejected & (count < _MAX_PROPOSALS)

    start = jnp.int32(0), jnp.zeros_like(like), jnp.asarray(True)
    return jax.lax.while_loop(lambda state: state[2], attempt, start)[1]


def above_zero(x: Array) -> Array:
    """Raise a draw that underflowed to the least positive float, so that its log is finite."""
    return jnp.maximum(x, jnp.finfo(x.dtype).tiny)


def gamma(key: Array, shape: Array) -> Array:
    """Gamma draws of rate 1, with the shape of `shape`; differentiable."""
    return jax.random.gamma(key, shape, dtype=shape.dtype)


def dirichlet(key: Array, concentration: Array) -> Array:
    """A point of the simplex with no zero entry; differentiable."""
    logs = jax.random.loggamma(key, concentration, dtype=concentration.dtype)
    return above_zero(jax.nn.softmax(logs))


def poisson(key: Array, rate: Array) -> Array:
    """A Poisson count as a float. That of `jax.random` works in float32, whatever the rate."""
    rate = jax.lax.stop_gradient(rate)
    search_key, rejection_key = jax.random.split(key)
    is_small = rate < _LEAST_RATE_FOR_REJECTION

    def next_term(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, mass, left = state
        # Stopping once the terms vanish keeps rounding in `left` from reaching the far tail.
        passed = (left >= mass) & (mass > jnp.finfo(rate.dtype).eps / 8)
        return count + passed, mass * rate / (count + 1), jnp.where(passed, left - mass, -1)

    start = jnp.zeros_like(rate), jnp.exp(-rate), jax.random.uniform(search_key, (), rate.dtype)
    by_inversion = jax.lax.fori_loop(0, 48, next_term, start, unroll=8)[0]

    # Hörmann's transformed rejection.
    large = jnp.where(is_small, _LEAST_RATE_FOR_REJECTION, rate)
    b = 0.931 + 2.53 * jnp.sqrt(large)
    a, height = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4)

    def propose(key: Array) -> tuple[Array, Array]:
        u, v = jax.random.uniform(key, (2,), rate.dtype)
        edge = 0.5 - jnp.abs(u - 0.5)
        count = jnp.floor((2 * a / edge + b) * (u - 0.5) + 0.43 + large % 1) + jnp.floor(large)
        deviance = half_deviance(count, large - count, log_or_zero(count / large))
        log_mass = -deviance - factorial_excess(count)
        rejected = (count < 0) | (edge == 0) | (jnp.log(v * height / (a / edge**2 + b)) > log_mass)
        return count, rejected & ~is_small

    return jnp.where(is_small, by_inversion, _first_accepted(rejection_key, propose, rate))


@jax.custom_jvp
def inverse_gaussian(key: Array, concentration: Array) -> Array:
    """An inverse Gaussian draw of mean 1; differentiable, through its distribution function."""
    normal_key, choice_key = jax.random.split(key)
    y = jax.random.normal(normal_key, (), concentration.dtype) ** 2 / (2 * concentration)
    root = 1 + y + jnp.sqrt(y) * jnp.sqrt(y + 2)
    larger = jax.random.uniform(choice_key, (), concentration.dtype) * (1 + root) < 1
    return jnp.where(larger, root, 1 / root)


def _inverse_gaussian_jvp(tangent: Array, x: Array, key: Array, concentration: Array) -> Array:
    tail = mills_ratio(jnp.sqrt(concentration / x) * (x + 1))
    return tangent * x * (1 / concentration - 2 * tail * jnp.sqrt(x / concentration))


inverse_gaussian.defjvps(None, _inverse_gaussian_jvp)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def polar_angle(dim: int, key: Array, kappa: Array) -> Array:
    """An angle from 0 to π with density `∝ exp(κ cos θ) sin^(dim − 2) θ`, by Wood's rejection.

    It is differentiable in `κ`, through its distribution function.
    """
    half = (dim - 1) / 2
    b = half / (kappa + jnp.hypot(kappa, half))

    def propose(key: Array) -> tuple[Array, Array]:
        proposal_key, test_key = jax.random.split(key)
        if dim <= 3:
            u = jax.random.uniform(proposal_key, (), kappa.dtype)
            odds = jnp.tan(u * (np.pi / 2 - 1e-7)) ** 2 if dim == 2 else u / (1 - u)
        else:
            pair = gamma(proposal_key, jnp.full(2, half, kappa.dtype))
            odds = pair[0] / pair[1]
        # Wood's test, with every difference from cos θ = 1 taken on paper.
        drop = 2 * b * (1 - odds) / ((1 + b) * (1 + b * odds))
        ratio = (1 + b) * (1 + odds) / (2 * (1 + b * odds))
        log_chance = kappa * drop + 2 * half * jnp.log(ratio)
        rejected = -jax.random.exponential(test_key, (), kappa.dtype) > log_chance
        return 2 * jnp.arctan(jnp.sqrt(b * odds)), rejected

    return _first_accepted(key, propose, kappa)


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
