"""The gamma family on the half-line, and those that fix or transform it."""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy

from jexpfam.core._family import Family, revised, with_args
from jexpfam.core._hooks import Bijection, ClosedForms, Parameterization
from jexpfam.core.combinators._transform import transform
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.families._common import (
    ABOVE_ZERO,
    ORDINARY_SHAPE,
    conjugate_to,
    factory,
    natural_decay,
    pole_at_zero,
    ratio_or_inf,
)
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import Data
from jexpfam.numerics.special import _divergences as divergences
from jexpfam.numerics.special import _tails as tails
from jexpfam.numerics.special._bijections import from_positive, positive
from jexpfam.numerics.special._elementary import (
    half_deviance,
    log1p_minus_x,
    log_of_ratio,
    log_or_zero,
    polynomial,
    softplus,
)
from jexpfam.numerics.special._gamma import gamma_excess, log_gamma, log_gamma_integral


def log_density_of_log(shape: Array, rate: Array | float, x: Array, log_x: Array) -> Array:
    """`a log(b x) − b x − log Γ(a)`, as a deviance, since the terms cancel for a large shape."""
    return -gamma_excess(shape) - half_deviance(
        shape, rate * x - shape, log_of_ratio(shape, rate) - log_x
    )


def gamma_log_prob(shape: Array, rate: Array | float, x: Array) -> Array:
    """The gamma log density, with its limit at 0."""
    log_x = log_or_zero(x)
    return log_density_of_log(shape, rate, x, log_x) - log_x + pole_at_zero(x, shape - 1)


def _log_tails(shape: Array, rate: Array | float, x: Array) -> tails.Tails:
    return tails.gamma_tails(shape, rate * x, jnp.log(x) + jnp.log(jnp.asarray(rate, x.dtype)))


def gamma_entropy(shape: Array, rate: Array | float, power: float = 1.0) -> Array:
    """The entropy of `log x`, plus `power · E[log x]`. A power of 1 gives that of `x`."""
    slope = gamma_excess(shape, 1)
    return gamma_excess(shape) + (power - shape) * slope + power * log_of_ratio(shape, rate)


def _inverse_draw(key: Array, eta: Array) -> Array:
    x = variates.gamma(key, eta[0], -eta[1])
    return variates.above_zero(1 / x, -jnp.log(x), 0)  # the derivative of 1/x would overflow


def guess_shape(gap: Array) -> Array:
    """Within 1.5% of the `a` that solves `log a − ψ(a) = gap` (Minka)."""
    root = jnp.sqrt((gap - 3) ** 2 + 24 * gap)
    return jnp.where(gap < 3, (3 - gap + root) / (12 * gap), 2 / (root + gap - 3))


def guess_gamma(mu: Array) -> Array:
    """Rough natural parameters for the means of `log x` and `x`."""
    shape = guess_shape(jnp.log(mu[1]) - mu[0])
    return jnp.stack([shape, -shape / mu[1]])


def rough_inverse_digamma(y: Array) -> Array:
    """`ψ⁻¹(y)` within a third, and exact in both limits."""
    return 1 / softplus(-y)


@factory
def gamma() -> Family:
    """A positive number with a free shape and rate. `η₁` is the shape, so a tiny one is kept.

    - Observation: `x > 0`
    - s: `(log x, x)`
    - M: `−log x`
    - A: `log Γ(η₁) − η₁ log(−η₂)`
    - Domain: `η₁ > 0 > η₂`
    - Standard: `concentration = η₁`, `rate = −η₂`
    """
    return Family(
        sufficient_statistic=lambda x: jnp.stack([jnp.log(x), x]),
        log_base_measure=lambda x: -jnp.log(x),
        log_partition=lambda eta: log_gamma_integral(eta[0], -eta[1]),
        support=supports.positive(),
        domain=lambda eta: (eta[0] > 0) & (eta[1] < 0),
        interior_point=(1.0, -1.0),
        sampler=lambda key, eta: variates.gamma(key, eta[0], -eta[1]),
        standard=Parameterization(
            lambda eta: {"concentration": eta[0], "rate": -eta[1]},
            lambda concentration, rate: jnp.stack([concentration, -rate]),
            {"concentration": ranges.POSITIVE, "rate": ranges.POSITIVE},
        ),
        closed_forms=ClosedForms(
            guess_from_mean=guess_gamma,
            log_prob=lambda eta, x: gamma_log_prob(eta[0], -eta[1], x),
            entropy=lambda eta: gamma_entropy(eta[0], -eta[1]),
            mean=lambda eta: -eta[0] / eta[1],
            variance=lambda eta: eta[0] / eta[1] / eta[1],
            in_domain=lambda eta: ranges.POSITIVE.test(eta[0]) & ranges.POSITIVE.test(-eta[1]),
            kl_divergence=divergences.of_log_gamma_integral,
            log_tails=lambda eta, x: _log_tails(eta[0], -eta[1], x),
        ),
        unconstrained=Bijection(
            lambda h: positive(h[1]) * jnp.stack([1, -positive(-h[0])]),
            lambda eta: from_positive(jnp.stack([-eta[0] / eta[1], eta[0]])),
        ),
    )


RATE = Parameterization(
    lambda eta, *_: {"rate": -eta}, lambda *_, rate: -rate, {"rate": ranges.POSITIVE}
)
GAMMA_PRIOR = conjugate_to(
    gamma,
    lambda mu, n, shape=1: {"concentration": n * shape + 1, "rate": n * mu},
    lambda rate, *_: -rate,
)
_GAMMA_KNOWN_SHAPE = Family(
    sufficient_statistic=lambda x, shape: x,
    log_base_measure=lambda x, shape: xlogy(shape - 1, x) - log_gamma(shape),
    log_partition=lambda eta, shape: -shape * jnp.log(-eta),
    args=(1.0,),
    support=supports.positive(),
    domain=lambda eta, shape: eta < 0,
    interior_point=-1.0,
    sampler=lambda key, eta, shape: variates.gamma(key, shape, -eta),
    standard=RATE,
    closed_forms=ClosedForms(
        from_mean=lambda mu, shape: natural_decay(shape, mu),
        log_prob=lambda eta, x, shape: gamma_log_prob(shape, -eta, x),
        entropy=lambda eta, shape: gamma_entropy(shape, -eta),
        mean=lambda eta, shape: -shape / eta,
        variance=lambda eta, shape: shape / eta / eta,
        kl_divergence=lambda p, q, shape: shape * divergences.of_log(p, q),
        log_tails=lambda eta, x, shape: _log_tails(shape, -eta, x),
    ),
    unconstrained=Bijection(
        lambda h, shape: -shape * positive(-h), lambda eta, shape: from_positive(-shape / eta)
    ),
    _traits=GAMMA_PRIOR,
)


@factory
def gamma_known_shape(concentration: Data) -> Family:
    """The gamma family with its shape fixed at `a = concentration`.

    - Observation: `x > 0`
    - s: `x`
    - M: `(a − 1) log x − log Γ(a)`
    - A: `−a log(−η)`
    - Domain: `η < 0`
    - Standard: `rate = −η`
    """
    shape = ranges.require_unrounded("concentration", concentration, ranges.POSITIVE)
    return with_args(_GAMMA_KNOWN_SHAPE, [shape])


@factory
def inverse_gamma() -> Family:
    """The reciprocal of a gamma variable. A moment that does not exist is `inf`.

    - Observation: `x > 0`
    - s: `(−log x, 1/x)`
    - M: `−log x`
    - A: `log Γ(η₁) − η₁ log(−η₂)`
    - Domain: `η₁ > 0 > η₂`
    - Standard: `concentration = η₁`, `scale = −η₂`
    """
    return revised(
        transform(
            gamma(),
            jnp.reciprocal,
            lambda x: 1 / jnp.abs(x),
            log_det_jacobian=lambda x: -2 * jnp.log(x),
            support=supports.positive(),
        ),
        standard=Parameterization(
            lambda eta: {"concentration": eta[0], "scale": -eta[1]},
            lambda concentration, scale: jnp.stack([concentration, -scale]),
            {"concentration": ranges.POSITIVE, "scale": ranges.POSITIVE},
        ),
        unconstrained=Bijection(
            lambda h: ORDINARY_SHAPE * positive(h[1]) * jnp.stack([1, -positive(h[0])]),
            lambda eta: from_positive(jnp.stack([-eta[1] / eta[0], eta[0] / ORDINARY_SHAPE])),
        ),
        sampler=_inverse_draw,
        entropy=lambda eta: gamma_entropy(eta[0], -eta[1], power=-1.0),
        mean=lambda eta: ratio_or_inf(-eta[1], eta[0] - 1),
        variance=lambda eta: ratio_or_inf((eta[1] / (eta[0] - 1)) ** 2, eta[0] - 2),
    )


@factory
def chi_squared() -> Family:
    """The sum of the squares of `df` standard normals, where `df` need not be whole.

    - Observation: `x > 0`
    - s: `log x`
    - M: `−log x − x/2`
    - A: `log Γ(η) + η log 2`
    - Domain: `η > 0`
    - Standard: `df = 2η`
    """
    return Family(
        sufficient_statistic=jnp.log,
        log_base_measure=lambda x: -jnp.log(x) - x / 2,
        log_partition=lambda eta: log_gamma(eta) + eta * math.log(2),
        support=supports.positive(),
        domain=lambda eta: eta > 0,
        interior_point=1.0,
        sampler=lambda key, eta: variates.gamma(key, eta, 0.5),
        standard=Parameterization(
            lambda eta: {"df": 2 * eta}, lambda df: df / 2, {"df": ranges.POSITIVE}
        ),
        closed_forms=ClosedForms(
            guess_from_mean=lambda mu: rough_inverse_digamma(mu - math.log(2)),
            log_prob=lambda eta, x: gamma_log_prob(eta, 0.5, x),
            entropy=lambda eta: gamma_entropy(eta, 0.5),
            mean=lambda eta: 2 * eta,
            variance=lambda eta: 4 * eta,
            log_tails=lambda eta, x: _log_tails(eta, 0.5, x),
        ),
        unconstrained=ABOVE_ZERO,
    )


def _chi_log_prob(eta: Array, x: Array) -> Array:
    log_x = log_or_zero(x)
    regular = log_density_of_log(eta, 0.5, x**2, 2 * log_x) + math.log(2) - log_x
    return regular + pole_at_zero(x, 2 * eta - 1)


def _log_chi_shrinkage(shape: Array) -> Array:
    """`log(E[x]² / E[x²])`, which tends to `−1/(4a)`."""
    half = 0.5 / shape
    excess = gamma_excess(shape + 0.5) - gamma_excess(shape)
    direct = 2 * (excess + shape * log1p_minus_x(half)) + jnp.log1p(half)
    far = jnp.maximum(shape, 30)
    series = polynomial([-1 / 4, 1 / 96, -1 / 320, 17 / 7168, -31 / 9216], 1 / far**2) / far
    return jnp.where(shape > 30, series, direct)


@factory
def chi() -> Family:
    """The square root of a chi-squared variable: the length of a standard normal vector.

    - Observation: `x > 0`
    - s: `2 log x`
    - M: `log(2/x) − x²/2`
    - A: `log Γ(η) + η log 2`
    - Domain: `η > 0`
    - Standard: `df = 2η`
    """
    return revised(
        transform(chi_squared(), jnp.sqrt, jnp.square, support=supports.positive()),
        log_prob=_chi_log_prob,
        entropy=lambda eta: gamma_entropy(eta, 0.5, power=0.5) - math.log(2),
        mean=lambda eta: jnp.sqrt(2 * eta) * jnp.exp(_log_chi_shrinkage(eta) / 2),
        variance=lambda eta: -2 * eta * jnp.expm1(_log_chi_shrinkage(eta)),
    )
