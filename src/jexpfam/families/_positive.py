"""Families on the half-line."""

import jax.numpy as jnp
from jax.scipy.special import gammaln

from jexpfam.core import _ranges as ranges
from jexpfam.core import _supports as supports
from jexpfam.core._family import ClosedForms, Family, Parameterization

_EXPONENTIAL = Family(
    sufficient_statistic=lambda x: x,
    log_base_measure=lambda x: 0.0,
    log_partition=lambda eta: -jnp.log(-eta),
    support=supports.positive(),
    domain=lambda eta: eta < 0,
    interior_point=-1.0,
    standard=Parameterization(
        lambda eta: {"rate": -eta}, lambda rate: -rate, {"rate": ranges.POSITIVE}
    ),
    closed_forms=ClosedForms(from_mean=lambda mu: -1 / mu, entropy=lambda eta: 1 - jnp.log(-eta)),
    name="exponential",
)


def exponential() -> Family:
    """`s = x`, `M = 0`, `A = −log(−η)` for `η < 0`. Standard: `rate = −η`."""
    return _EXPONENTIAL


_GAMMA = Family(
    sufficient_statistic=lambda x: jnp.stack([jnp.log(x), x]),
    log_base_measure=lambda x: -jnp.log(x),
    log_partition=lambda eta: gammaln(eta[0]) - eta[0] * jnp.log(-eta[1]),
    support=supports.positive(),
    domain=lambda eta: (eta[0] > 0) & (eta[1] < 0),
    interior_point=(1.0, -1.0),
    standard=Parameterization(
        lambda eta: {"concentration": eta[0], "rate": -eta[1]},
        lambda concentration, rate: jnp.stack([concentration, -rate]),
        {"concentration": ranges.POSITIVE, "rate": ranges.POSITIVE},
    ),
    name="gamma",
)


def gamma() -> Family:
    """`s = (log x, x)`, `M = −log x`, `A = log Γ(η₁) − η₁ log(−η₂)` for `η₁ > 0 > η₂`."""
    return _GAMMA
