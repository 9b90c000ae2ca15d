"""The normal family of vectors with a free covariance matrix."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jexpfam.core._family import Family
from jexpfam.core._hooks import Bijection, ClosedForms, Frame, Parameterization
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.families._common import (
    STANDARD_NORMAL_ENTROPY,
    anywhere,
    conjugate_to,
    factory,
    invert,
    resolvable,
)
from jexpfam.families._conjugate import normal_wishart
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import epsilon, nan_unless, result_type
from jexpfam.numerics._packing import pack, packed_dim, packed_identity, unpack
from jexpfam.numerics.special import _bijections as bijections
from jexpfam.numerics.special._elementary import LOG_ROOT_TWO_PI, half_deviance


def _invertible_covariance(loc: Array, second_moment: Array) -> Array:
    """The covariance, raised just enough to invert if it is singular; NaN if it is indefinite."""
    eps = epsilon(loc)
    covariance, sizes = second_moment - jnp.outer(loc, loc), jnp.diagonal(second_moment)
    variances = resolvable(jnp.diagonal(covariance), sizes)
    varies = jnp.diagonal(covariance) > eps * sizes
    kept = jnp.where(varies[:, None] & varies[None], covariance, jnp.diag(variances))

    def least_eigenvalue(matrix: Array, diagonal: Array) -> Array:
        scale = jax.lax.rsqrt(diagonal)
        return jnp.linalg.eigvalsh(jax.lax.stop_gradient(scale[:, None] * matrix * scale[None]))[0]

    # Whether it is indefinite is judged against the second moments, which set the rounding error.
    # Whether it can be inverted depends on the correlations alone.
    rounding = 4 * len(loc) * eps
    allowed = 8 * len(loc) * float(result_type(loc).eps)
    feasible = least_eigenvalue(covariance, jnp.maximum(sizes, variances)) >= -allowed
    least = least_eigenvalue(kept, variances)
    jitter = jnp.where(least > rounding, 0, eps**0.5 / 4 - least)
    return nan_unless(feasible, kept + jnp.diag(jitter * variances))


def _parts(eta: Array) -> tuple[Array, Array]:
    """The vector and the symmetric matrix in a parameter."""
    dim = packed_dim(len(eta) + 1) - 1
    return eta[:dim], unpack(eta[dim:])


def _whitened(eta: Array) -> tuple[Array, Array, Array]:
    """`L` with `L Lᵀ = Λ`, `Lᵀ m`, and `log det L`."""
    linear, square = _parts(eta)
    root = jnp.linalg.cholesky(-2 * square)
    centre = solve_triangular(root, linear, lower=True)
    return root, centre, jnp.sum(jnp.log(jnp.diagonal(root)))


def _log_partition(eta: Array) -> Array:
    _, centre, log_det_root = _whitened(eta)
    return jnp.sum(centre**2) / 2 - log_det_root


def _coloured(eta: Array, noise: Array | float = 0.0) -> Array:
    """`m + L⁻ᵀ noise`: the mean, or for standard normal noise a draw."""
    root, centre, _ = _whitened(eta)
    return solve_triangular(root, centre + noise, trans=1, lower=True)


def _log_prob(eta: Array, x: Array) -> Array:
    root, centre, log_det_root = _whitened(eta)
    return log_det_root - jnp.sum((x @ root - centre) ** 2) / 2 - len(x) * LOG_ROOT_TWO_PI


def _precision(eta: Array) -> Array:
    return -2 * _parts(eta)[1]


def _covariance(eta: Array) -> Array:
    return invert(_precision(eta))


def _from_precision(loc: Array, precision: Array) -> Array:
    packed = pack(-precision / 2)
    return jnp.concatenate([-2 * unpack(packed) @ loc, packed])


def _from_standard(loc: Array, covariance: Array) -> Array:
    return _from_precision(loc, invert(covariance))


def _from_factor(loc: Array, scale_tril: Array) -> Array:
    inverse = solve_triangular(scale_tril, jnp.eye(len(loc), dtype=loc.dtype), lower=True)
    return _from_precision(loc, inverse.T @ inverse)


_STANDARD = (
    Parameterization(
        lambda eta: {"loc": _coloured(eta), "covariance": _covariance(eta)},
        _from_standard,
        {"loc": ranges.FINITE, "covariance": ranges.POSITIVE_DEFINITE},
    ),
    Parameterization(
        lambda eta: {"loc": _coloured(eta), "scale_tril": jnp.linalg.cholesky(_covariance(eta))},
        _from_factor,
        {"scale_tril": ranges.CHOLESKY_FACTOR},
        input_only=True,
    ),
    Parameterization(
        lambda eta: {"loc": _coloured(eta), "precision": _precision(eta)},
        _from_precision,
        {"precision": ranges.POSITIVE_DEFINITE},
        input_only=True,
    ),
)


def _from_mean(mu: Array) -> Array:
    loc, second_moment = _parts(mu)
    return _from_standard(loc, _invertible_covariance(loc, second_moment))


def _shift(eta: Array, centre: Array) -> Array:
    linear, square = _parts(eta)
    return jnp.concatenate([linear + 2 * square @ centre, eta[len(centre) :]])


def _inner_product(eta: Array, x: Array) -> Array:
    linear, square = _parts(eta)
    return jnp.sum((linear + x @ square) * x)


def _kl_divergence(p: Array, q: Array) -> Array:
    """In the coordinates that whiten `p`, the factor of the precision of `q` is `I + X`."""
    root_p, root_q = _whitened(p)[0], _whitened(q)[0]
    identity = jnp.eye(len(root_p), dtype=p.dtype)
    inverse = solve_triangular(root_p, identity, lower=True)
    factor = inverse @ root_q
    rough = factor - identity
    close = jnp.sum(rough**2) < 1e-3
    # For a close pair, `X + Xᵀ + X Xᵀ` is known without cancellation, which gives X its digits.
    linear, square = _parts(jnp.where(close, q - p, q))
    twice = -2 * inverse @ square @ inverse.T - rough @ rough.T
    below = jnp.tril(jnp.where(close, twice, rough), -1)
    excess = jnp.where(close, jnp.diagonal(twice) / 2, jnp.diagonal(rough))
    stretch = half_deviance(
        jnp.ones_like(excess), excess * (2 + excess), -2 * jnp.log(jnp.diagonal(factor))
    )
    gap = solve_triangular(root_q, linear + 2 * square @ _coloured(p), lower=True)
    return (jnp.sum(below**2) + jnp.sum(stretch) + jnp.sum(gap**2)) / 2


def _solve_fisher(eta: Array, v: Array, damping: Array) -> Array:
    """For `d = (a, B)`, `F d` is `(u, 2 Σ B Σ + u mᵀ + m uᵀ)` with `u = Σ (a + 2 B m)`."""
    loc, precision, (linear, square) = _coloured(eta), _precision(eta), _parts(v)

    def undamped() -> Array:
        step = precision @ (square - _both_ways(linear, loc)) @ precision / 2
        return jnp.concatenate([precision @ linear - 2 * step @ loc, pack(step)])

    def damped() -> Array:
        # In the eigenbasis of Σ, each entry of B follows from u, which leaves D equations.
        precisions, basis = jnp.linalg.eigh(precision)
        m, first, second = loc @ basis, linear @ basis, basis.T @ square @ basis
        inverse = 1 / (2 / jnp.outer(precisions, precisions) + damping)
        coupling = jnp.diag(precisions + 2 * inverse @ m**2) + 2 * inverse * jnp.outer(m, m)
        system = jnp.eye(len(m), dtype=m.dtype) + damping * coupling
        u = jnp.linalg.solve(system, first + 2 * damping * (inverse * second) @ m)
        step = inverse * (second - _both_ways(u, m))
        return jnp.concatenate(
            [basis @ (precisions * u - 2 * step @ m), pack(basis @ step @ basis.T)]
        )

    return jax.lax.cond(damping > 0, damped, undamped)


def _both_ways(a: Array, b: Array) -> Array:
    return jnp.outer(a, b) + jnp.outer(b, a)


def _prior(mu: Array, n: Array) -> dict[str, Array]:
    loc, second_moment = _parts(mu)
    scale = invert(n * (second_moment - jnp.outer(loc, loc)))
    return {"loc": loc, "count": n, "df": n + len(loc) + 2, "scale": scale}


@factory
def multivariate_normal(dim: int) -> Family:
    """The normal family of vectors, with a free mean `m` and a free precision matrix `Λ`.

    `variance` is the diagonal of the covariance. If the data lie in a tilted subspace, no float
    precision matrix reproduces them, and the boundary estimate does so to half the digits.

    - Observation: `D = dim` real numbers
    - s: `(x, pack(x xᵀ))`
    - M: `−½ D log 2π`
    - A: `½ mᵀΛ m − ½ log det Λ`, where `η = (Λ m, pack(−Λ/2))`
    - Domain: `Λ` positive definite
    - Standard: `loc = m`, `covariance = Λ⁻¹`; as input also `scale_tril` or `precision`
    """
    return Family(
        sufficient_statistic=lambda x: jnp.concatenate([x, pack(jnp.outer(x, x))]),
        log_base_measure=lambda x: -dim * LOG_ROOT_TWO_PI,
        log_partition=_log_partition,
        event_shape=(dim,),
        support=supports.real(),
        domain=anywhere,
        interior_point=np.concatenate([np.zeros(dim), -packed_identity(dim) / 2]),
        sampler=lambda key, eta: _coloured(eta, variates.normal(key, eta[:dim])),
        standard=_STANDARD,
        closed_forms=ClosedForms(
            from_mean=_from_mean,
            log_prob=_log_prob,
            entropy=lambda eta: dim * STANDARD_NORMAL_ENTROPY - _whitened(eta)[2],
            mean=_coloured,
            variance=lambda eta: jnp.diagonal(_covariance(eta)),
            kl_divergence=_kl_divergence,
            solve_fisher=_solve_fisher,
            inner_product=_inner_product,
        ),
        unconstrained=Bijection(
            lambda h: _from_precision(h[:dim], bijections.positive_definite(-h[dim:])),
            lambda eta: jnp.append(
                _coloured(eta), -bijections.from_positive_definite(_precision(eta))
            ),
        ),
        frame=Frame(lambda mu: mu[:dim], _shift),
        _traits=conjugate_to(
            lambda: normal_wishart(dim),
            _prior,
            lambda theta: jnp.concatenate([theta[1:] @ theta[0], pack(-theta[1:] / 2)]),
        ),
    )
