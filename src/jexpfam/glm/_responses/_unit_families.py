"""The families behind the ready-made responses, at a dispersion of 1 and with `s(y) = y`.

Where a dispersion is estimated the base measure depends on it, so here `M` only marks the support.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam import families
from jexpfam.core._family import Family, made_by, revised
from jexpfam.core._hooks import ClosedForms, Function
from jexpfam.core.supports import _entrywise as supports
from jexpfam.numerics._arrays import epsilon, nan_unless
from jexpfam.numerics.special._elementary import softplus
from jexpfam.numerics.tracing._static import origin


def _unit(name: str, log_partition: Function, from_mean: Function, **fields: Any) -> Family:
    defaults: dict[str, Any] = {
        "log_base_measure": lambda y, *_: 0.0,
        "support": supports.positive(),
        "domain": lambda *_: True,
        "interior_point": -1.0,
    }
    family = Family(
        sufficient_statistic=lambda y, *_: y,
        log_partition=log_partition,
        closed_forms=ClosedForms(from_mean=from_mean),
        name=name,
        **(defaults | fields),
    )
    return _family_of(name, family)


def _family_of(response: str, family: Family, **sizes: int) -> Family:
    call = origin("glm.Response.family", response=origin(f"glm.{response}", **sizes))
    return made_by(call, family, single_precision=True)


def _only_where(allowed: Array) -> Array:
    return jnp.where(allowed, 0, -jnp.inf)


def inverse_gaussian_natural(mu: Array) -> Array:
    """`η = −1 / (2μ²)`, for a positive mean."""
    return nan_unless(mu > 0, -0.5 / mu**2)


def _power_integral(log_mean: Array, exponent: Array) -> Array:
    """`∫ μ^(exponent − 1) dμ`."""
    safe = jnp.where(exponent == 0, 1, exponent)
    return jnp.where(exponent == 0, log_mean, jnp.exp(safe * log_mean) / safe)


def _tweedie_log_mean(eta: Array, power: Array) -> Array:
    safe = jnp.where(power == 1, 1, 1 - power)
    return jnp.where(power == 1, eta, jnp.log(jnp.where(power == 1, 1, safe * eta)) / safe)


def tweedie_natural(mu: Array, power: Array) -> Array:
    """`η = ∫ dμ / μ^p`."""
    return _power_integral(jnp.log(mu), 1 - power)


def tweedie_mean(eta: Array, power: Array) -> Array:
    """The inverse of `tweedie_natural`."""
    return jnp.exp(_tweedie_log_mean(eta, power))


NORMAL = _unit("gaussian", lambda eta: eta**2 / 2, lambda mu: mu, support=supports.real())
POISSON = _unit("quasi_poisson", jnp.exp, jnp.log)
BINOMIAL = _unit(
    "quasi_binomial",
    lambda eta, n: n * softplus(eta),
    lambda mu, n: jnp.log(mu) - jnp.log(n - mu),
    args=(1.0,),
    support=lambda n: supports.Interval(0, n),
)
GAMMA = _unit(
    "gamma",
    lambda eta: -jnp.log(-eta),
    lambda mu: -1 / mu,
    log_base_measure=lambda y: _only_where(y > 0),
)
INVERSE_GAUSSIAN = _unit(
    "inverse_gaussian",
    lambda eta: -jnp.sqrt(-2 * eta),
    inverse_gaussian_natural,
    log_base_measure=lambda y: _only_where(y > 0),
    domain=lambda eta: eta < 0,
)
TWEEDIE = _unit(
    "tweedie",
    lambda eta, power: _power_integral(_tweedie_log_mean(eta, power), 2 - power),
    tweedie_natural,
    args=(1.5,),
    log_base_measure=lambda y, power: _only_where((y > 0) | (power < 2)),
    interior_point=lambda power: tweedie_natural(jnp.ones_like(power), power),
)


def finite_theta(theta: Array) -> Array:
    """Stand in for `θ = inf` with a value at which the family is the Poisson to rounding."""
    return jnp.minimum(theta, epsilon(theta) ** -2)


@functools.cache
def negative_binomial() -> Family:
    """The negative binomial, up to its limit `θ = inf`."""
    family = families.negative_binomial(1.0)

    def up_to_limit(function: Any) -> Function:
        return lambda *values: function(*values[:-1], finite_theta(values[-1]))

    forms = family.closed_forms
    extended = family.replace(
        domain=family.domain,
        sampler=family.sampler,
        standard=family.standard,
        log_base_measure=up_to_limit(family.log_base_measure),
        log_partition=up_to_limit(family.log_partition),
        interior_point=lambda theta: -jnp.log1p(finite_theta(theta)),
        closed_forms=ClosedForms(
            from_mean=up_to_limit(forms.from_mean), log_prob=up_to_limit(forms.log_prob)
        ),
    )
    return _family_of("negative_binomial", extended)


@functools.cache
def categorical(size: int) -> Family:
    """The categorical, with a cheaper log partition that is exact to absolute rounding."""

    def log_partition(eta: Array) -> Array:
        largest = jax.lax.stop_gradient(jnp.max(eta))
        return largest + jnp.log(jnp.sum(jnp.exp(eta - largest)))

    family = revised(families.categorical(size), log_partition=log_partition, log_prob=None)
    return _family_of("softmax", family, num_classes=size)
