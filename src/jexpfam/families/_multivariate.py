"""Normal families of vectors with a restricted covariance, and of complex numbers."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from jexpfam.core._family import Family, revised, with_args
from jexpfam.core._hooks import Bijection, ClosedForms, Frame, Parameterization
from jexpfam.core.combinators._product import product
from jexpfam.core.combinators._transform import transform
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.core.supports._constrained import ComplexPlane
from jexpfam.families._common import (
    STANDARD_NORMAL_ENTROPY,
    anywhere,
    conjugate_to,
    factory,
    log_det,
    resolvable,
)
from jexpfam.families._multivariate_normal import multivariate_normal
from jexpfam.families._real import location_gap, natural_normal, normal
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import Data, as_numbers
from jexpfam.numerics.special import _divergences as divergences
from jexpfam.numerics.special._bijections import from_positive, positive
from jexpfam.numerics.special._elementary import LOG_ROOT_TWO_PI


@factory
def multivariate_normal_known_covariance(covariance: Data) -> Family:
    """The normal family of vectors, with the covariance fixed at `Σ = covariance`.

    - Observation: `D` real numbers
    - s: `x`
    - M: `−½ xᵀΣ⁻¹x − ½ log det(2π Σ)`
    - A: `½ ηᵀΣ η`
    - Domain: any `η`
    - Standard: `loc = Σ η`
    """
    shape = np.shape(as_numbers("covariance", covariance))
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"`covariance` must be a square matrix, but it has shape {shape}.")
    covariance = ranges.require_unrounded("covariance", covariance, ranges.POSITIVE_DEFINITE)
    return with_args(_known_covariance(shape[-1]), [covariance])


def _centred_log_prob(x: Array, covariance: Array) -> Array:
    whitened = solve_triangular(jnp.linalg.cholesky(covariance), x, lower=True)
    return -(jnp.sum(whitened**2) + log_det(covariance)) / 2 - len(x) * LOG_ROOT_TWO_PI


def _solve(covariance: Array, loc: Array) -> Array:
    return cho_solve((jnp.linalg.cholesky(covariance), True), loc)


@functools.cache
def _known_covariance(dim: int) -> Family:
    return Family(
        sufficient_statistic=lambda x, cov: x,
        log_base_measure=_centred_log_prob,
        log_partition=lambda eta, cov: eta @ cov @ eta / 2,
        args=(np.eye(dim),),
        arg_ndims=(2,),
        event_shape=(dim,),
        support=supports.real(),
        domain=anywhere,
        interior_point=0.0,
        sampler=lambda key, eta, cov: (
            cov @ eta + jnp.linalg.cholesky(cov) @ variates.normal(key, eta)
        ),
        standard=Parameterization(
            lambda eta, cov: {"loc": cov @ eta}, _solve, {"loc": ranges.FINITE}
        ),
        closed_forms=ClosedForms(
            from_mean=lambda mu, cov: _solve(cov, mu),
            log_prob=lambda eta, x, cov: _centred_log_prob(x - cov @ eta, cov),
            entropy=lambda eta, cov: dim * STANDARD_NORMAL_ENTROPY + log_det(cov) / 2,
            mean=lambda eta, cov: cov @ eta,
            variance=lambda eta, cov: jnp.diagonal(cov),
            kl_divergence=lambda p, q, cov: (q - p) @ cov @ (q - p) / 2,
        ),
        unconstrained=Bijection(lambda h, cov: _solve(cov, h), lambda eta, cov: cov @ eta),
        _traits=conjugate_to(
            lambda: multivariate_normal(dim),
            lambda mu, n, cov: {"loc": mu, "covariance": cov / n},
            lambda loc, cov: _solve(cov, loc),
        ),
    )


@factory
def diagonal_normal(dim: int) -> Family:
    """The product of `D = dim` normals. `η.reshape(D, 2)` holds the parameters of each.

    - Observation: `D` real numbers
    - s: `(x₁, x₁², x₂, x₂², ...)`
    - M: `−½ D log 2π`
    - A: the sum of the normals'
    - Domain: every second entry of `η` negative
    - Standard: `loc` and `scale`, each of length `D`
    """
    return revised(
        product(*[normal()] * dim),
        support=supports.real(),
        standard=Parameterization(
            lambda eta: {"loc": eta[::2] / (-2 * eta[1::2]), "scale": (-2 * eta[1::2]) ** -0.5},
            lambda loc, scale: natural_normal(loc, scale**2).reshape(-1),
            {"loc": ranges.FINITE, "scale": ranges.POSITIVE},
        ),
    )


def _loc(eta: Array) -> Array:
    return eta[:-1] / (-2 * eta[-1])


def _variance(eta: Array) -> Array:
    return -0.5 / eta[-1]


def _isotropic_natural(loc: Array, variance: Array) -> Array:
    return jnp.append(loc, -0.5) * (1 / variance)


@factory
def isotropic_normal(dim: int) -> Family:
    """`D = dim` independent normals that share one standard deviation `σ`.

    - Observation: `D` real numbers
    - s: `(x, ‖x‖²)`
    - M: `−½ D log 2π`
    - A: `‖m‖²/(2σ²) + D log σ`, where `η = (m, −½)/σ²`
    - Domain: the last entry of `η` negative
    - Standard: `loc = m`, of length `D`, and the scalar `scale = σ`
    """

    def log_volume(eta: Array) -> Array:
        return -dim / 2 * jnp.log(-2 * eta[-1])

    def kl_divergence(p: Array, q: Array) -> Array:
        gap = location_gap(p[:-1], q[:-1], p[-1], q[-1])
        return (dim * divergences.of_log(p[-1], q[-1]) + jnp.sum(gap * (gap * _variance(q)))) / 2

    def from_mean(mu: Array) -> Array:
        spread = resolvable(mu[-1] - jnp.sum(mu[:-1] ** 2), mu[-1])
        return _isotropic_natural(mu[:-1], spread / dim)

    return Family(
        sufficient_statistic=lambda x: jnp.append(x, jnp.sum(x**2)),
        log_base_measure=lambda x: -dim * LOG_ROOT_TWO_PI,
        log_partition=lambda eta: jnp.sum(eta[:-1] * _loc(eta)) / 2 + log_volume(eta),
        event_shape=(dim,),
        support=supports.real(),
        domain=lambda eta: eta[-1] < 0,
        interior_point=(0.0,) * dim + (-0.5,),
        sampler=lambda key, eta: (
            _loc(eta) + jnp.sqrt(_variance(eta)) * variates.normal(key, eta[:-1])
        ),
        standard=Parameterization(
            lambda eta: {"loc": _loc(eta), "scale": jnp.sqrt(_variance(eta))},
            lambda loc, scale: _isotropic_natural(loc, scale**2),
            {"loc": ranges.FINITE, "scale": ranges.POSITIVE},
        ),
        closed_forms=ClosedForms(
            from_mean=from_mean,
            log_prob=lambda eta, x: (
                eta[-1] * jnp.sum((x - _loc(eta)) ** 2) - log_volume(eta) - dim * LOG_ROOT_TWO_PI
            ),
            entropy=lambda eta: dim * STANDARD_NORMAL_ENTROPY + log_volume(eta),
            mean=_loc,
            variance=lambda eta: jnp.full(dim, _variance(eta)),
            kl_divergence=kl_divergence,
        ),
        unconstrained=Bijection(
            lambda h: _isotropic_natural(h[:-1], positive(h[-1]) ** 2),
            lambda eta: jnp.append(_loc(eta), from_positive(jnp.sqrt(_variance(eta)))),
        ),
        frame=Frame(
            lambda mu: mu[:-1], lambda eta, c: jnp.append(eta[:-1] + 2 * c * eta[-1], eta[-1])
        ),
    )


def _as_complex(pair: Array) -> Array:
    return jax.lax.complex(pair[0], pair[1])


def _as_pair(z: Array) -> Array:
    return jnp.stack([jnp.real(z), jnp.imag(z)])


@factory
def complex_normal() -> Family:
    """The circularly symmetric normal around a complex mean `m`. `variance` is `E abs(z − m)²`.

    For a free pseudo-variance, give the real and imaginary parts a `multivariate_normal(2)`.

    - Observation: a complex `z`
    - s: `(Re z, Im z, abs(z)²)`
    - M: `−log 2π`
    - A: `abs(m)²/σ² + log(σ²/2)`, where `η = (2 Re m, 2 Im m, −1)/σ²`
    - Domain: `η₃ < 0`
    - Standard: the complex `loc = m`, and `scale = σ`, the root of the variance
    """
    return revised(
        transform(
            isotropic_normal(2),
            _as_complex,
            _as_pair,
            log_det_jacobian=lambda z: 0.0,
            support=ComplexPlane(),
        ),
        standard=Parameterization(
            lambda eta: {"loc": _as_complex(_loc(eta)), "scale": jax.lax.rsqrt(-eta[2])},
            lambda loc, scale: _isotropic_natural(_as_pair(loc), scale**2 / 2),
            {"loc": ranges.FINITE_COMPLEX, "scale": ranges.POSITIVE},
        ),
        entropy=lambda eta: 1 + jnp.log(-math.pi / eta[2]),
        mean=lambda eta: _as_complex(_loc(eta)),
        variance=lambda eta: -1 / eta[2],
    )
