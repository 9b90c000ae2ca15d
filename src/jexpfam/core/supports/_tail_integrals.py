"""The two tails of a scalar distribution, by summing or integrating its density."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core.supports._integration import Integrated
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics.quadrature._integrand import Integrand
from jexpfam.numerics.quadrature._rule import fit_rule
from jexpfam.numerics.special._elementary import log1m_exp
from jexpfam.numerics.special._tails import Tails, swapped_unless, with_complement


def integrated_tails(whole: Integrated, x: Array) -> Tails:
    """The log chances up to `x` and beyond it, for an `x` inside the support.

    The tail without the mode gets a rule of its own, so it keeps its digits however far out it is.
    If that is not resolved it is NaN, and the other is 0, which still tells the side.
    """
    integrand = whole.rule.integrand
    chart, mode, step = integrand.chart, whole.rule.mode, float(integrand.discrete)
    is_lower = x < mode

    def beyond(**bound: Array) -> tuple[Array, Array]:
        part = dataclasses.replace(chart, **bound)
        return _unchecked(Integrand(part, integrand.terms, integrand.coefficients))

    # Both tails are computed. The unused one starts at the mode, to keep its derivatives finite.
    lower = beyond(high=jnp.where(is_lower, x, mode))
    upper = beyond(low=jnp.where(is_lower, mode, x + step))
    tail, resolved = (jnp.where(is_lower, *pair) for pair in zip(lower, upper, strict=True))
    total = whole.log_partition()
    steep, is_steep = _steep_tail(integrand, jnp.where(resolved, mode, x), is_lower, total)
    tail = jnp.where(resolved, tail - total, steep)
    unknown = swapped_unless(is_lower, (jnp.full_like(x, jnp.nan), jnp.zeros_like(x)))
    pairs = zip(with_complement(is_lower, tail), unknown, strict=True)
    return tuple(jnp.where(resolved | is_steep, *pair) for pair in pairs)  # type: ignore[return-value]


def _unchecked(integrand: Integrand) -> tuple[Array, Array]:
    rule = fit_rule(integrand)
    mass = rule.total(lambda points: jnp.where(rule.resolved, jnp.sum(points.mass), 0))
    return rule.log_scale + jnp.log(jnp.where(rule.resolved, mass, 1)), rule.resolved


def _steep_tail(integrand: Integrand, x: Array, is_lower: Array, total: Array) -> Tails:
    """The tail of a density that falls exponentially, and whether that is right to rounding.

    It serves so far out that the tail is narrower than the floats there can resolve.
    """
    outwards = jnp.where(is_lower, -1, 1).astype(x.dtype)

    def height(x: Array) -> Array:
        return integrand.exponent(integrand.tabulate(x[None]))[0] - total

    def fall(x: Array) -> Array:
        if integrand.discrete:
            return height(x) - height(x + outwards)
        return -jax.jvp(height, (x,), (outwards,))[1]

    x = x + (integrand.discrete & ~is_lower)
    top, rate = height(x), fall(x)
    is_falling = (rate > 0) & (rate < jnp.inf)
    rate = jnp.where(is_falling, rate, 1)
    width = -log1m_exp(-rate) if integrand.discrete else -jnp.log(rate)
    # How much the rate changes over the width of the tail bounds the error in its log.
    reach = jnp.ceil(1 / rate) if integrand.discrete else 1 / rate
    bend = jnp.abs(fall(x + outwards * reach) / rate - 1)
    is_remote = top < -math.log(float(jnp.finfo(x.dtype).max)) / epsilon(x) ** 0.6
    is_steep = is_falling & (bend < epsilon(x) ** 0.6 * -top)
    return top + jnp.where(is_falling, width, 0), is_steep | is_remote
