"""The exponential family proper, its transforms, and the half-normal."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy

from jexpfam.core._family import Family, revised, with_args
from jexpfam.core._hooks import Bijection, ClosedForms, Parameterization
from jexpfam.core.combinators._transform import transform
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.families._common import (
    NEGATIVE_ETA,
    ORDINARY_SHAPE,
    factory,
    natural_decay,
    ratio_or_inf,
)
from jexpfam.families._gamma import GAMMA_PRIOR, RATE
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import Data
from jexpfam.numerics.special import _divergences as divergences
from jexpfam.numerics.special import _tails as tails
from jexpfam.numerics.special._bijections import from_positive, positive
from jexpfam.numerics.special._elementary import log1m_exp
from jexpfam.numerics.special._gamma import gamma_excess, log_gamma


@factory
def exponential() -> Family:
    """The waiting time for an event that occurs at a constant rate.

    - Observation: `x ≥ 0`
    - s: `x`
    - M: `0`
    - A: `−log(−η)`
    - Domain: `η < 0`
    - Standard: `rate = −η`
    """
    return Family(
        sufficient_statistic=lambda x: x,
        log_base_measure=lambda x: 0.0,
        log_partition=lambda eta: -jnp.log(-eta),
        support=supports.positive(),
        sampler=lambda key, eta: variates.above_zero(
            variates.exponential(key, eta) / -eta, -jnp.log(-eta), jnp.finfo(eta.dtype).tiny
        ),
        standard=RATE,
        closed_forms=ClosedForms(
            from_mean=lambda mu: natural_decay(1.0, mu),
            entropy=lambda eta: 1 - jnp.log(-eta),
            mean=lambda eta: -1 / eta,
            variance=lambda eta: 1 / eta**2,
            kl_divergence=divergences.of_log,
            log_tails=lambda eta, x: (log1m_exp(eta * x), eta * x),
        ),
        **NEGATIVE_ETA,
        _traits=GAMMA_PRIOR,
    )


_NORMAL_SCALE = Parameterization(
    lambda eta: {"scale": jax.lax.rsqrt(-2 * eta)},
    lambda scale: -0.5 / scale**2,
    {"scale": ranges.POSITIVE},
)
_BY_SCALE = Bijection(
    lambda h: -0.5 * positive(-h) ** 2, lambda eta: -from_positive(jnp.sqrt(-2 * eta))
)


@factory
def rayleigh() -> Family:
    """The length of a centred normal vector in the plane.

    - Observation: `x > 0`
    - s: `x²`
    - M: `log 2x`
    - A: `−log(−η)`
    - Domain: `η < 0`
    - Standard: `scale = 1/√(−2η)`
    """
    return revised(
        transform(exponential(), jnp.sqrt, jnp.square, support=supports.positive()),
        unconstrained=_BY_SCALE,
        standard=_NORMAL_SCALE,
        entropy=lambda eta: 1 + np.euler_gamma / 2 - jnp.log(-4 * eta) / 2,
        mean=lambda eta: jnp.sqrt(-math.pi / 4 / eta),
        variance=lambda eta: (math.pi / 4 - 1) / eta,
    )


@factory
def half_normal() -> Family:
    """The absolute value of a centred normal variable.

    - Observation: `x ≥ 0`
    - s: `x²`
    - M: `½ log(4/π)`
    - A: `−½ log(−η)`
    - Domain: `η < 0`
    - Standard: `scale = 1/√(−2η)`
    """
    return Family(
        sufficient_statistic=jnp.square,
        log_base_measure=lambda x: math.log(4 / math.pi) / 2,
        log_partition=lambda eta: -jnp.log(-eta) / 2,
        support=supports.positive(),
        domain=lambda eta: eta < 0,
        interior_point=-0.5,
        sampler=lambda key, eta: jnp.abs(variates.normal(key, eta)) * jax.lax.rsqrt(-2 * eta),
        standard=_NORMAL_SCALE,
        closed_forms=ClosedForms(
            from_mean=lambda mu: natural_decay(0.5, mu),
            entropy=lambda eta: (1 - jnp.log(-4 / math.pi * eta)) / 2,
            mean=lambda eta: jax.lax.rsqrt(-math.pi * eta),
            variance=lambda eta: (1 / math.pi - 0.5) / eta,
            kl_divergence=lambda p, q: divergences.of_log(p, q) / 2,
            log_tails=lambda eta, x: tails.half_normal_tails(x * jnp.sqrt(-2 * eta)),
        ),
        unconstrained=_BY_SCALE,
    )


@factory
def weibull(concentration: Data) -> Family:
    """A power of an exponential variable, with the shape fixed at `k = concentration`.

    `η = −scale⁻ᵏ` must fit the float type, so measure in units near the scale if `k` is large.

    - Observation: `x > 0`
    - s: `xᵏ`
    - M: `log k + (k − 1) log x`
    - A: `−log(−η)`
    - Domain: `η < 0`
    - Standard: `scale = (−η)^(−1/k)`
    """
    return with_args(
        _weibull(), [ranges.require_unrounded("concentration", concentration, ranges.POSITIVE)]
    )


def _weibull_log_prob(eta: Array, x: Array, k: Array) -> Array:
    # `xᵏ` may overflow where `η xᵏ` does not, so it is applied in halves.
    half = x ** (k / 2)
    return eta * half * half + jnp.log(-eta * k) + xlogy(k - 1, x)


def _weibull_mean(eta: Array, k: Array) -> Array:
    return jnp.exp(log_gamma(1 + 1 / k) - jnp.log(-eta) / k)


def _weibull_variance(eta: Array, k: Array) -> Array:
    # log Γ(1 + 2h) − 2 log Γ(1 + h) cancels for a small h, where it is an integral of ψ′ instead.
    h = 1 / k
    nodes, weights = (v.astype(k.dtype) for v in np.polynomial.legendre.leggauss(12))
    u = (nodes + 1) / 2
    points = 1 + h * np.stack([u, 2 - u])
    integral = h**2 / 2 * jnp.sum((weights * u)[None] * (gamma_excess(points, 2) + 1 / points))
    gap = jnp.where(h < 0.5, integral, log_gamma(1 + 2 * h) - 2 * log_gamma(1 + h))
    return _weibull_mean(eta, k) ** 2 * jnp.expm1(gap)


@functools.cache
def _weibull() -> Family:
    return revised(
        transform(
            exponential(),
            lambda x, k: variates.above_zero(x ** (1 / k), jnp.log(x) / k),
            lambda x, k: x**k,
            args=(1.0,),
            log_det_jacobian=lambda x, k: jnp.log(k) + xlogy(k - 1, x),
            support=supports.positive(),
        ),
        standard=Parameterization(
            lambda eta, k: {"scale": (-eta) ** (-1 / k)},
            lambda k, scale: -(scale**-k),
            {"scale": ranges.POSITIVE},
        ),
        entropy=lambda eta, k: 1 + np.euler_gamma * (1 - 1 / k) - jnp.log(-eta) / k - jnp.log(k),
        log_prob=_weibull_log_prob,
        mean=_weibull_mean,
        variance=_weibull_variance,
    )


@factory
def pareto(scale: Data) -> Family:
    """A power law above the fixed minimum `c = scale`. A moment that does not exist is `inf`.

    - Observation: `x ≥ c`
    - s: `log(x/c)`
    - M: `−log x`
    - A: `−log(−η)`
    - Domain: `η < 0`
    - Standard: `concentration = −η`
    """
    return with_args(_pareto(), [ranges.require_unrounded("scale", scale, ranges.POSITIVE)])


@functools.cache
def _pareto() -> Family:
    return revised(
        transform(
            exponential(),
            lambda x, scale: scale * jnp.exp(x),
            lambda x, scale: jnp.log1p((x - scale) / scale),
            args=(1.0,),
            log_det_jacobian=lambda x, scale: -jnp.log(x),
            support=lambda scale: supports.interval(scale, math.inf),
        ),
        standard=Parameterization(
            lambda eta, scale: {"concentration": -eta},
            lambda scale, concentration: -concentration,
            {"concentration": ranges.POSITIVE},
        ),
        unconstrained=Bijection(
            lambda h, scale: -ORDINARY_SHAPE * positive(-h),
            lambda eta, scale: from_positive(-ORDINARY_SHAPE / eta),
        ),
        entropy=lambda eta, scale: 1 - 1 / eta + jnp.log(-scale / eta),
        mean=lambda eta, scale: ratio_or_inf(-eta * scale, -eta - 1),
        variance=lambda eta, scale: ratio_or_inf(-eta * (scale / (eta + 1)) ** 2, -eta - 2),
    )
