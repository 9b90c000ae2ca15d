"""Families on the half-line with both `x` and `1/x` in the statistic."""

import jax.numpy as jnp
from jax import Array

from jexpfam.core._family import Family, revised
from jexpfam.core._hooks import Bijection, ClosedForms, Parameterization
from jexpfam.core._unbatched import unchecked_log_prob
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.families._common import STANDARD_NORMAL_ENTROPY, factory, resolvable
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import nan_unless
from jexpfam.numerics.special import _tails as tails
from jexpfam.numerics.special._bijections import from_positive, positive
from jexpfam.numerics.special._elementary import LOG_ROOT_TWO_PI
from jexpfam.numerics.special._integrals import scaled_exp1


def _loc(eta: Array) -> Array:
    return jnp.sqrt(eta[1] / eta[0])


def _shape(eta: Array) -> Array:
    """`concentration / loc`, on which all but the scale depends."""
    return -2 * eta[1] / _loc(eta)


def _natural(loc: Array, concentration: Array) -> Array:
    return jnp.stack([concentration / loc**2, concentration]) / -2


def _from_mean(mu: Array) -> Array:
    return nan_unless(mu[0] > 0, _natural(mu[0], 1 / resolvable(mu[1] - 1 / mu[0], mu[1])))


def _log_prob(eta: Array, x: Array) -> Array:
    safe, loc = jnp.where(x == 0, 1, x), _loc(eta)
    value = eta[0] * (safe - loc) * ((safe - loc) / safe) + jnp.log(-2 * eta[1]) / 2
    return jnp.where(x == 0, -jnp.inf, value - 1.5 * jnp.log(safe) - LOG_ROOT_TWO_PI)


def _entropy(eta: Array) -> Array:
    as_normal = STANDARD_NORMAL_ENTROPY + jnp.log(_loc(eta)) - jnp.log(_shape(eta)) / 2
    return as_normal - 1.5 * scaled_exp1(2 * _shape(eta))


@factory
def inverse_gaussian() -> Family:
    """The time at which a Brownian motion with drift first reaches a level (Wald).

    - Observation: `x > 0`
    - s: `(x, 1/x)`
    - M: `−½ log(2π x³)`
    - A: `−2 √(η₁η₂) − ½ log(−2η₂)`
    - Domain: `η₁ < 0`, `η₂ < 0`
    - Standard: `loc = √(η₂/η₁)`, the mean, and `concentration = −2η₂`
    """
    return Family(
        sufficient_statistic=lambda x: jnp.stack([x, 1 / x]),
        log_base_measure=lambda x: -1.5 * jnp.log(x) - LOG_ROOT_TWO_PI,
        log_partition=lambda eta: (
            -2 * jnp.sqrt(-eta[0]) * jnp.sqrt(-eta[1]) - jnp.log(-2 * eta[1]) / 2
        ),
        support=supports.positive(),
        domain=lambda eta: (eta[0] < 0) & (eta[1] < 0),
        interior_point=(-0.5, -0.5),
        sampler=lambda key, eta: _loc(eta) * variates.inverse_gaussian(key, _shape(eta)),
        standard=Parameterization(
            lambda eta: {"loc": _loc(eta), "concentration": -2 * eta[1]},
            _natural,
            {"loc": ranges.POSITIVE, "concentration": ranges.POSITIVE},
        ),
        closed_forms=ClosedForms(
            from_mean=_from_mean,
            log_prob=_log_prob,
            entropy=_entropy,
            mean=_loc,
            variance=lambda eta: _loc(eta) ** 2 / _shape(eta),
            log_tails=lambda eta, x: tails.inverse_gaussian_tails(_shape(eta), x / _loc(eta)),
        ),
        unconstrained=Bijection(
            lambda h: -positive(h[1]) / 2 * jnp.stack([positive(-h[0]), positive(h[0])]),
            lambda eta: from_positive(jnp.stack([_loc(eta), _shape(eta)])),
        ),
    )


@factory
def generalized_inverse_gaussian() -> Family:
    """A density proportional to `x^(p − 1) exp(−(a x + b/x)/2)`.

    It is the inverse Gaussian at `p = −½`, and tends to the gamma as `b` tends to 0 and to the
    inverse gamma as `a` does. `A`, the moments and the entropy are found by quadrature.

    - Observation: `x > 0`
    - s: `(log x, x, 1/x)`
    - M: `−log x`
    - A: `log(2 K_p(√(a b))) + ½ p log(b/a)`, where `η = (p, −a/2, −b/2)`
    - Domain: `η₂ < 0`, `η₃ < 0`
    - Standard: `p`, `a`, `b`
    """
    family = Family.from_support(
        sufficient_statistic=lambda x: jnp.stack([jnp.log(x), x, 1 / x]),
        log_base_measure=lambda x: -jnp.log(x),
        support=supports.positive(),
        domain=lambda eta: (eta[1] < 0) & (eta[2] < 0),
        interior_point=(0.0, -0.5, -0.5),
        standard=Parameterization(
            lambda eta: {"p": eta[0], "a": -2 * eta[1], "b": -2 * eta[2]},
            lambda p, a, b: jnp.stack([p, -a / 2, -b / 2]),
            {"p": ranges.FINITE, "a": ranges.POSITIVE, "b": ranges.POSITIVE},
        ),
        closed_forms=ClosedForms(guess_from_mean=lambda mu: jnp.hstack([-0.5, _from_mean(mu[1:])])),
        unconstrained=Bijection(
            lambda h: jnp.concatenate([h[:1], -positive(h[1:]) / 2]),
            lambda eta: jnp.concatenate([eta[:1], from_positive(-2 * eta[1:])]),
        ),
    )

    def log_prob(eta: Array, x: Array) -> Array:
        # At 0 the statistic is infinite, which would make the gradient of a whole batch NaN.
        return jnp.where(x == 0, -jnp.inf, unchecked_log_prob(family, eta, jnp.where(x == 0, 1, x)))

    return revised(family, log_prob=log_prob)
