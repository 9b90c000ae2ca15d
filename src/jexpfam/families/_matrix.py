"""Families of positive definite matrices.

Bartlett's decomposition makes a Wishart matrix of independent gamma and normal variables, and
the formulas here follow from theirs. They use `a = df/2` and the rate matrix `B = scale⁻¹/2`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jexpfam.core._family import Family, revised
from jexpfam.core._hooks import Bijection, ClosedForms, Parameterization
from jexpfam.core.combinators._transform import transform
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports._constrained import positive_definite
from jexpfam.families._common import (
    ORDINARY_SHAPE,
    anywhere,
    factory,
    invert,
    log_det,
    ratio_or_inf,
)
from jexpfam.families._gamma import guess_shape, log_density_of_log
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._packing import pack, packed_identity, unpack
from jexpfam.numerics.special import _bijections as bijections
from jexpfam.numerics.special._gamma import gamma_excess, log_gamma_integral


def _halves(rate: Array) -> np.ndarray:
    """By how much the shape of each diagonal gamma variable falls short of `a`."""
    return np.arange(len(rate), dtype=rate.dtype) / 2


def _off_diagonal_log_partition(dim: int) -> float:
    return dim * (dim - 1) / 4 * math.log(math.pi)


def _upper_root(rate: Array) -> Array:
    """The upper triangular `U` with `U Uᵀ = B`."""
    return jnp.linalg.cholesky(rate[::-1, ::-1])[::-1, ::-1]


def wishart_log_partition(shape: Array, rate: Array) -> Array:
    """`log Γ_D(a) − a log det B`."""
    halves, pivots = _halves(rate), jnp.diagonal(_upper_root(rate)) ** 2
    terms = log_gamma_integral(shape - halves, pivots) - halves * jnp.log(pivots)
    return jnp.sum(terms) + _off_diagonal_log_partition(len(rate))


def wishart_log_prob(shape: Array, rate: Array, x: Array) -> Array:
    """The Wishart log density, in a form whose terms do not cancel for a large `df`."""
    dim, halves = len(x), _halves(rate)
    bartlett = _upper_root(rate).T @ jnp.linalg.cholesky(x)
    squares = jnp.diagonal(bartlett) ** 2
    logs = jnp.log(squares)
    diagonal = jnp.sum(log_density_of_log(shape - halves, 1.0, squares, logs) + halves * logs)
    off_diagonal = jnp.sum(jnp.tril(bartlett, -1) ** 2) + _off_diagonal_log_partition(dim)
    return diagonal - off_diagonal - (dim + 1) / 2 * log_det(x)


def wishart_entropy(shape: Array, rate: Array, power: float) -> Array:
    """`A − η·μ + power · E[log det X]`. A power of `(D + 1)/2` gives the entropy of `X`."""
    halves = _halves(rate)
    shapes = shape - halves
    terms = gamma_excess(shapes) + (power - shape) * gamma_excess(shapes, 1)
    terms += halves + (power - halves) * jnp.log(shapes)
    return jnp.sum(terms) - power * log_det(rate) + _off_diagonal_log_partition(len(rate))


def wishart_root(key: Array, shape: Array, rate: Array) -> Array:
    """The lower Cholesky factor of a Wishart draw."""
    diagonal_key, noise_key = jax.random.split(key)
    diagonal = jnp.sqrt(variates.gamma(diagonal_key, shape - _halves(rate)))
    bartlett = jnp.diag(diagonal) + jnp.tril(variates.normal(noise_key, rate), -1) * math.sqrt(0.5)
    return solve_triangular(_upper_root(rate).T, bartlett, lower=True)


def wishart_variance(shape: Array, rate: Array) -> Array:
    """The variance of each entry."""
    scale = invert(rate)
    return shape / 2 * (scale**2 + jnp.outer(jnp.diagonal(scale), jnp.diagonal(scale)))


def guess_wishart(mean_log_det: Array, mean: Array) -> tuple[Array, Array]:
    """A rough `a` and `B`, by the larger of the estimates for a large `df` and for a small one."""
    dim, gap = len(mean), log_det(mean) - mean_log_det
    shape = jnp.maximum(dim * (dim + 1) / (4 * gap), (dim - 1) / 2 + guess_shape(gap))
    return shape, shape * invert(mean)


def natural_wishart(shape: Array, rate: Array) -> Array:
    """`(a, pack(−B))`."""
    return jnp.concatenate([shape[None], pack(-rate)])


def free_to_wishart(h: Array) -> tuple[Array, Array]:
    """`a` and `B` from any numbers. Zero gives the identity for a mean."""
    inverse_mean = bijections.positive_definite(-h[1:])
    shape = (len(inverse_mean) - 1) / 2 + ORDINARY_SHAPE * bijections.positive(h[0])
    return shape, shape * inverse_mean


def wishart_to_free(shape: Array, rate: Array) -> Array:
    """Invert `free_to_wishart`."""
    spare = bijections.from_positive((shape - (len(rate) - 1) / 2) / ORDINARY_SHAPE)
    return jnp.append(spare, -bijections.from_positive_definite(rate / shape))


def _parts(eta: Array) -> tuple[Array, Array]:
    return eta[0], -unpack(eta[1:])


def _draw(key: Array, eta: Array) -> Array:
    root = wishart_root(key, *_parts(eta))
    return root @ root.T


@factory
def wishart(dim: int) -> Family:
    """The scatter matrix of `df` centred normal vectors with the covariance `scale`.

    - Observation: a positive definite `D × D` matrix, `D = dim`
    - s: `(log det X, pack(X))`
    - M: `−½ (D + 1) log det X`
    - A: `log Γ_D(a) − a log det B`, where `η = (a, pack(−B))`
    - Domain: `a > (D − 1)/2`, `B` positive definite
    - Standard: `df = 2a`, `scale = B⁻¹/2`
    """
    return Family(
        sufficient_statistic=lambda x: jnp.concatenate([log_det(x)[None], pack(x)]),
        log_base_measure=lambda x: -(dim + 1) / 2 * log_det(x),
        log_partition=lambda eta: wishart_log_partition(*_parts(eta)),
        event_shape=(dim, dim),
        support=positive_definite(),
        domain=anywhere,
        interior_point=dim * np.append(1, -packed_identity(dim)),
        sampler=_draw,
        standard=Parameterization(
            lambda eta: {"df": 2 * eta[0], "scale": invert(_parts(eta)[1]) / 2},
            lambda df, scale: natural_wishart(df / 2, invert(scale) / 2),
            {"df": ranges.above(dim - 1), "scale": ranges.POSITIVE_DEFINITE},
        ),
        closed_forms=ClosedForms(
            guess_from_mean=lambda mu: natural_wishart(*guess_wishart(mu[0], unpack(mu[1:]))),
            log_prob=lambda eta, x: wishart_log_prob(*_parts(eta), x),
            entropy=lambda eta: wishart_entropy(*_parts(eta), (dim + 1) / 2),
            mean=lambda eta: eta[0] * invert(_parts(eta)[1]),
            variance=lambda eta: wishart_variance(*_parts(eta)),
        ),
        unconstrained=Bijection(
            lambda h: natural_wishart(*free_to_wishart(h)),
            lambda eta: wishart_to_free(*_parts(eta)),
        ),
    )


def _inverse_mean(eta: Array) -> Array:
    shape, rate = _parts(eta)
    spare = shape - (len(rate) + 1) / 2
    return jnp.where(
        (spare > 0) | np.eye(len(rate), dtype=bool), ratio_or_inf(rate, spare), jnp.nan
    )


def _inverse_variance(eta: Array) -> Array:
    shape, rate = _parts(eta)
    spare = 2 * shape - len(rate)
    mean = 2 * rate / (spare - 1)
    products = jnp.outer(jnp.diagonal(mean), jnp.diagonal(mean))
    return ratio_or_inf(((spare + 1) * mean**2 + (spare - 1) * products) / spare, spare - 3)


@factory
def inverse_wishart(dim: int) -> Family:
    """The inverse of a Wishart matrix. A moment that diverges is `inf`, or NaN if it has no sign.

    - Observation: a positive definite `D × D` matrix, `D = dim`
    - s: `(−log det X, pack(X⁻¹))`
    - M: `−½ (D + 1) log det X`
    - A: `log Γ_D(a) − a log det B`, where `η = (a, pack(−B))`
    - Domain: `a > (D − 1)/2`, `B` positive definite
    - Standard: `df = 2a`, `scale = 2B`
    """
    return revised(
        transform(
            wishart(dim),
            invert,
            invert,
            log_det_jacobian=lambda x: -(dim + 1) * log_det(x),
            support=positive_definite(),
        ),
        standard=Parameterization(
            lambda eta: {"df": 2 * eta[0], "scale": 2 * _parts(eta)[1]},
            lambda df, scale: natural_wishart(df / 2, scale / 2),
            {"df": ranges.above(dim - 1), "scale": ranges.POSITIVE_DEFINITE},
        ),
        entropy=lambda eta: wishart_entropy(*_parts(eta), -(dim + 1) / 2),
        mean=_inverse_mean,
        variance=_inverse_variance,
    )
