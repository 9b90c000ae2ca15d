"""Families on the real line and on real vectors."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from jexpfam.core import _ranges as ranges
from jexpfam.core import _supports as supports
from jexpfam.core._family import ClosedForms, Family, Parameterization, with_args
from jexpfam.numerics._arrays import Data, as_numbers, epsilon, nan_unless
from jexpfam.numerics._packing import pack, unpack

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def _normal_from_mean(mu: Array) -> Array:
    variance, rounding = mu[1] - mu[0] ** 2, epsilon(mu) * mu[1]
    # A variance of zero becomes the least that rounding can tell from it, which keeps η finite.
    least = jnp.maximum(rounding, float(jnp.finfo(mu.dtype).tiny) ** 0.5)
    eta = jnp.stack([mu[0], -0.5]) / jnp.where(variance > rounding, variance, least)
    return nan_unless(variance >= -8 * rounding, eta)


_NORMAL = Family(
    sufficient_statistic=lambda x: jnp.stack([x, x**2]),
    log_base_measure=lambda x: -_LOG_ROOT_TWO_PI,
    log_partition=lambda eta: -(eta[0] ** 2) / (4 * eta[1]) - 0.5 * jnp.log(-2 * eta[1]),
    support=supports.real(),
    domain=lambda eta: eta[1] < 0,
    interior_point=(0.0, -0.5),
    standard=Parameterization(
        lambda eta: {"loc": -eta[0] / (2 * eta[1]), "scale": (-2 * eta[1]) ** -0.5},
        lambda loc, scale: jnp.stack([loc, -0.5]) / scale**2,
        {"loc": ranges.FINITE, "scale": ranges.POSITIVE},
    ),
    closed_forms=ClosedForms(from_mean=_normal_from_mean),
    name="normal",
)


def normal() -> Family:
    """`s = (x, x²)`, `M = −½ log 2π`, `A = −η₁²/(4η₂) − ½ log(−2η₂)` for `η₂ < 0`."""
    return _NORMAL


_NORMAL_KNOWN_SCALE = Family(
    sufficient_statistic=lambda x, scale: x,
    log_base_measure=lambda x, scale: -0.5 * (x / scale) ** 2 - jnp.log(scale) - _LOG_ROOT_TWO_PI,
    log_partition=lambda eta, scale: 0.5 * (scale * eta) ** 2,
    args=(1.0,),
    support=supports.real(),
    domain=lambda eta, scale: True,
    interior_point=0.0,
    standard=Parameterization(
        lambda eta, scale: {"loc": eta * scale**2},
        lambda scale, loc: loc / scale**2,
        {"loc": ranges.FINITE},
    ),
    closed_forms=ClosedForms(
        from_mean=lambda mu, scale: mu / scale**2,
        log_prob=lambda eta, x, scale: (
            -0.5 * (x / scale - scale * eta) ** 2 - jnp.log(scale) - _LOG_ROOT_TWO_PI
        ),
    ),
    name="normal_known_scale",
)


def normal_known_scale(scale: Data) -> Family:
    """`s = x`, `M = −x²/(2σ²) − log(σ √2π)`, `A = σ²η²/2`; any `η`. Standard: `loc = σ²η`."""
    return with_args(_NORMAL_KNOWN_SCALE, [ranges.require("scale", scale, ranges.POSITIVE)])


def multivariate_normal(dim: int) -> Family:
    """`s = (x, pack(x xᵀ))`, `η = (Λ m, pack(−Λ/2))`, `A = ½ mᵀΛ m − ½ log det Λ`."""
    return _multivariate_normal(ranges.require_size("dim", dim))


@functools.cache
def _multivariate_normal(dim: int) -> Family:
    def log_partition(eta: Array) -> Array:
        root = jnp.linalg.cholesky(-2 * unpack(eta[dim:]))
        whitened = solve_triangular(root, eta[:dim], lower=True)
        return 0.5 * jnp.sum(whitened**2) - jnp.sum(jnp.log(jnp.diagonal(root)))

    def invert(matrix: Array) -> Array:
        return cho_solve((jnp.linalg.cholesky(matrix), True), jnp.eye(dim, dtype=matrix.dtype))

    def to_standard(eta: Array) -> dict[str, Array]:
        covariance = invert(-2 * unpack(eta[dim:]))
        return {"loc": covariance @ eta[:dim], "covariance": covariance}

    def from_standard(loc: Array, covariance: Array) -> Array:
        precision = invert(covariance)
        return jnp.concatenate([precision @ loc, pack(-precision / 2)])

    def from_mean(mu: Array) -> Array:
        return from_standard(mu[:dim], unpack(mu[dim:]) - jnp.outer(mu[:dim], mu[:dim]))

    return Family(
        sufficient_statistic=lambda x: jnp.concatenate([x, pack(jnp.outer(x, x))]),
        log_base_measure=lambda x: -dim * _LOG_ROOT_TWO_PI,
        log_partition=log_partition,
        event_shape=(dim,),
        support=supports.real(),
        domain=lambda eta: True,
        interior_point=np.concatenate([np.zeros(dim), -np.eye(dim)[np.triu_indices(dim)] / 2]),
        standard=Parameterization(
            to_standard,
            from_standard,
            {"loc": ranges.FINITE, "covariance": ranges.POSITIVE_DEFINITE},
        ),
        closed_forms=ClosedForms(guess_from_mean=from_mean),
        name="multivariate_normal",
    )


def multivariate_normal_known_covariance(covariance: Data) -> Family:
    """`s = x`, `M = log N(x; 0, Σ)`, `A = ½ ηᵀΣη`; any `η`. Standard: `loc = Σ η`."""
    shape = np.shape(as_numbers("covariance", covariance))
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"`covariance` must be a square matrix, but it has shape {shape}.")
    covariance = ranges.require("covariance", covariance, ranges.POSITIVE_DEFINITE)
    return with_args(_known_covariance(shape[-1]), [covariance])


@functools.cache
def _known_covariance(dim: int) -> Family:
    def log_base_measure(x: Array, covariance: Array) -> Array:
        root = jnp.linalg.cholesky(covariance)
        whitened = solve_triangular(root, x, lower=True)
        return -jnp.sum(0.5 * whitened**2 + jnp.log(jnp.diagonal(root)) + _LOG_ROOT_TWO_PI)

    return Family(
        sufficient_statistic=lambda x, covariance: x,
        log_base_measure=log_base_measure,
        log_partition=lambda eta, covariance: 0.5 * eta @ covariance @ eta,
        args=(np.eye(dim),),
        arg_ndims=(2,),
        event_shape=(dim,),
        support=supports.real(),
        domain=lambda eta, covariance: True,
        interior_point=0.0,
        standard=Parameterization(
            lambda eta, covariance: {"loc": covariance @ eta},
            lambda covariance, loc: jnp.linalg.solve(covariance, loc),
            {"loc": ranges.FINITE},
        ),
        closed_forms=ClosedForms(from_mean=lambda mu, covariance: jnp.linalg.solve(covariance, mu)),
        name="multivariate_normal_known_covariance",
    )
