"""Families of angles and of directions."""

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core._hooks import ClosedForms, Parameterization, Traits
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports._constrained import Circle, sphere
from jexpfam.families._common import ANY_ETA, factory, factory_from_dim_2
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._linalg import total
from jexpfam.numerics.solvers._implicit import only_derivative
from jexpfam.numerics.special._bessel import (
    log_sphere_area,
    log_sphere_mean,
    log_sphere_mean_scaled,
)
from jexpfam.numerics.special._gamma import sum_of_others


def _log_partition(eta: Array) -> Array:
    return log_sphere_mean(total(eta**2), len(eta))


def _polar(eta: Array) -> tuple[Array, Array]:
    """`‖η‖` and the direction of `η`, which at 0 is the first axis."""
    square = total(eta**2)
    vector = jnp.where(square == 0, jnp.arange(len(eta)) == 0, eta)
    length = jnp.sqrt(total(vector**2))
    return jnp.where(square == 0, 0, length), vector / length


def _shortfall(kappa: Array, dim: int) -> Array:
    """`1 − ‖E[x]‖`."""
    return -jax.grad(log_sphere_mean_scaled)(kappa, dim)


def _log_prob(eta: Array, x: Array) -> Array:
    kappa, direction = _polar(eta)
    peaked = -kappa / 2 * total((x - direction) ** 2) - log_sphere_mean_scaled(kappa, len(eta))
    diffuse = total(eta * x) - _log_partition(eta)
    return jnp.where(kappa > 1, peaked, diffuse) - log_sphere_area(len(eta))


def _entropy(eta: Array) -> Array:
    kappa, dim = _polar(eta)[0], len(eta)
    peaked = log_sphere_mean_scaled(kappa, dim) + kappa * _shortfall(kappa, dim)
    value, slope = jax.jvp(_log_partition, (eta,), (eta,))
    return jnp.where(kappa > 1, peaked, value - slope) + log_sphere_area(dim)


def _guess(mu: Array) -> Array:
    """Banerjee's approximation to the `η` with this mean."""
    square = total(mu**2)
    return jnp.where(square < 1, mu * (len(mu) - square) / (1 - square), 0)


def _unit_vector(angle: Array) -> Array:
    return jnp.stack([jnp.cos(angle), jnp.sin(angle)])


def _angle(eta: Array) -> Array:
    direction = _polar(eta)[1]
    return jnp.arctan2(direction[1], direction[0])


def _draw(key: Array, eta: Array) -> Array:
    angle_key, side_key = jax.random.split(key)
    kappa, direction = _polar(eta)
    angle = variates.polar_angle(len(eta), angle_key, kappa)
    if len(eta) == 2:
        sign = jax.random.rademacher(side_key, (), eta.dtype)
        side = sign * jnp.stack([-direction[1], direction[0]])
    else:
        side = variates.normal(side_key, eta)
        for _ in range(2):  # rounding spoils one projection of noise that is almost parallel
            side = _polar(side - total(side * direction) * direction)[1]
    x = jnp.cos(angle) * direction + jnp.sin(angle) * side
    # At zero `η` has no direction to differentiate, and draws flow towards it along the sphere.
    return x + jnp.where(kappa == 0, only_derivative(eta - total(eta * x) * x), 0) / (len(eta) - 1)


@factory
def von_mises() -> Family:
    """An angle in radians. The density has period 2π, and draws lie from −π to π.

    `mean` is the circular mean, `loc`, and `variance` the circular variance, `1 − ‖E[s]‖`. At
    `η = 0` the distribution is uniform and `loc` is 0.

    - Observation: any angle
    - s: `(cos x, sin x)`
    - M: `−log 2π`
    - A: `log I₀(‖η‖)`
    - Domain: any `η`
    - Standard: `loc`, the angle of `η`, and `concentration = ‖η‖`
    """
    return Family(
        sufficient_statistic=_unit_vector,
        log_base_measure=lambda x: -log_sphere_area(2),
        log_partition=_log_partition,
        support=Circle(),
        sampler=lambda key, eta: _angle(_draw(key, eta)),
        _traits=Traits(smooth_draws=False),  # an angle jumps at ±π
        standard=Parameterization(
            lambda eta: {"loc": _angle(eta), "concentration": _polar(eta)[0]},
            lambda loc, concentration: concentration * _unit_vector(loc),
            {"loc": ranges.FINITE, "concentration": ranges.NON_NEGATIVE},
        ),
        closed_forms=ClosedForms(
            guess_from_mean=_guess,
            log_prob=lambda eta, x: _log_prob(eta, _unit_vector(x)),
            entropy=_entropy,
            mean=_angle,
            variance=lambda eta: _shortfall(_polar(eta)[0], 2),
        ),
        **ANY_ETA,
    )


def _coordinate_variance(eta: Array) -> Array:
    dim, (kappa, direction) = len(eta), _polar(eta)
    across = 2 * jax.grad(log_sphere_mean)(total(eta**2), dim)
    along = jnp.where(kappa == 0, across, -jax.grad(_shortfall)(kappa, dim))
    return along * direction**2 + across * sum_of_others(direction**2)


@factory_from_dim_2
def von_mises_fisher(dim: int) -> Family:
    """A direction in `D = dim` dimensions, with a density over the area of the sphere.

    `mean` is `E[x]`, which is shorter than 1, and `variance` that of each coordinate. At `η = 0`
    the distribution is uniform and `loc` is the first axis.

    - Observation: `D` numbers of length 1
    - s: `x`
    - M: `−log area`, of the sphere
    - A: `log(Γ(ν + 1) (2/‖η‖)^ν I_ν(‖η‖))`, where `ν = D/2 − 1`
    - Domain: any `η`
    - Standard: the unit vector `loc = η/‖η‖`, and `concentration = ‖η‖`
    """
    return Family(
        sufficient_statistic=lambda x: x,
        log_base_measure=lambda x: -log_sphere_area(dim),
        log_partition=_log_partition,
        event_shape=(dim,),
        support=sphere(),
        sampler=_draw,
        standard=Parameterization(
            lambda eta: {"loc": _polar(eta)[1], "concentration": _polar(eta)[0]},
            lambda loc, concentration: concentration * _polar(loc)[1],
            {"loc": ranges.UNIT_VECTOR, "concentration": ranges.NON_NEGATIVE},
        ),
        closed_forms=ClosedForms(
            guess_from_mean=_guess,
            log_prob=_log_prob,
            entropy=_entropy,
            mean=jax.grad(_log_partition),
            variance=_coordinate_variance,
        ),
        **ANY_ETA,
    )
