"""The family in mean parameters: the inverse mean map and the convex dual."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._domain import require_interior_point
from jexpfam.core.solvers._fisher import inverse_fisher
from jexpfam.core.solvers._moment_matching import Match, match_moments
from jexpfam.numerics._arrays import Data, epsilon, given_rounding, nan_unless
from jexpfam.numerics._linalg import matmul, total, whiten
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import bind


def from_mean(family: Family, mu: Data) -> Array:
    """The natural parameters `η = ∇A*(μ)` that solve `∇A(η) = μ`, with the shape of `mu`.

    They are NaN for a mean that no member has. For a mean on the boundary they reproduce it to
    rounding, and may be infinite. A family that is not minimal gets one of its many solutions.

    Examples:
        >>> import jexpfam as jef
        >>> jef.from_mean(jef.families.poisson(), [1.0, 0.0, -1.0]).tolist()
        [0.0, -inf, nan]
    """
    eta = map_examples(_from_mean, family, {"mu": mu}, always_double=True)
    if family.interior_point is None and is_concrete(eta) and np.isnan(eta).any():
        require_interior_point(family)
    return eta


def convex_dual(family: Family, mu: Data) -> Array:
    """`A*(μ) = max_η η·μ − A(η)`, from shape `batch + param_shape` to `batch`.

    On the boundary it is the limit, which may be `inf`. It is NaN for an infeasible mean.
    """
    return map_means(_convex_dual, family, {"mu": mu})


def log_prob_mean(family: Family, mu: Data, x: Data) -> Array:
    """`log p(x | μ) = −B_A*(s(x), μ) + A*(s(x)) + M(x)`, valid on the boundary too.

    `mu` has shape `batch + param_shape`, `x` has `batch + event_shape`, and the result `batch`.

    Examples:
        >>> import jexpfam as jef
        >>> jef.log_prob_mean(jef.families.bernoulli(), 1.0, [0, 1]).tolist()
        [-inf, 0.0]
    """
    return map_means(_log_prob_mean, family, {"mu": mu}, {"x": x})


def fisher_information_mean(family: Family, mu: Data) -> Array:
    """`∇²A*(μ) = F(η)⁻¹`, of shape `batch + param_shape + param_shape`.

    For a family that is not minimal it is the pseudo-inverse. On the boundary, where the
    information is unbounded, it is NaN.
    """
    return map_means(_fisher_information_mean, family, {"mu": mu})


def map_means(
    function: Callable[..., Any], family: Family, means: Mapping[str, Data], *observations: Any
) -> Array:
    """`map_examples` in double, for a function that also takes the means' `rounding`."""
    of_given = bind(function, rounding=given_rounding(*means.values()))
    return map_examples(of_given, family, means, *observations, always_double=True)


def _convex_dual(family: Family, mu: Array, rounding: float) -> Array:
    match = match_moments(family, mu, rounding=rounding)
    return jnp.where(
        diverges(family, match, mu, rounding), jnp.inf, unbatched.dual_value(family, match.eta, mu)
    )


def diverges(family: Family, match: Match, mu: Array, rounding: float = 0.0) -> Array:
    """Whether `μ` is a boundary point at which `A*` is infinite, such as a variance of zero."""
    if unbatched.is_discrete(family):
        return jnp.asarray(False)
    is_lost = is_unbounded(family, match.eta, mu, rounding) | ~unbatched.in_domain(
        family, match.eta
    )
    return (match.status == Status.BOUNDARY) & is_lost


def is_unbounded(family: Family, eta: Array, mu: Array, rounding: float = 0.0) -> Array:
    """Whether `η·(∇A(η) − μ)` has not vanished, as it does towards any `μ` with a finite `A*`."""
    family, eta, mu = jax.lax.stop_gradient((family, eta, mu))
    noise = 8 * max(rounding, epsilon(mu)) * jnp.abs(mu)
    gap = jnp.abs(unbatched.mean_map(family, eta) - mu) + noise
    return total(jnp.where((gap == 0) | jnp.isinf(eta), 0, jnp.abs(eta) * gap)) > 0.01


def is_excluded(family: Family, match: Match, mu: Array, other: Array, rounding: float) -> Array:
    """Whether `μ` is on a face of the boundary that the mean or statistic `other` is not on.

    The solver stops at a finite `η` that only nearly excludes `other`, which then lies an enormous
    number of standard deviations away, or along a direction with no variance left.
    """
    if family.closed_forms.from_mean is not None and unbatched.is_discrete(family):
        return jnp.asarray(False)  # the formula's η is infinite, which rules `other` out
    family, eta, mu, gap = jax.lax.stop_gradient((family, match.eta, mu, other - mu))
    fisher, eps = unbatched.fisher(family, eta), max(rounding, epsilon(mu))
    gap = jnp.where(jnp.abs(gap) <= eps * jnp.abs(mu), 0, gap).reshape(-1)
    whitening = whiten(fisher)
    far = total(whitening.coordinates(gap) ** 2) > 1 / (64 * eps)
    unexplained = gap - matmul(fisher, whitening.solve(gap))
    sideways = jnp.max(jnp.abs(unexplained)) > eps**0.25 * jnp.max(jnp.abs(gap)) + 64 * eps
    return (match.status == Status.BOUNDARY) & (far | sideways)


def _from_mean(family: Family, mu: Array) -> Array:
    return match_moments(family, mu).eta


def _log_prob_mean(family: Family, mu: Array, x: Array, rounding: float) -> Array:
    match = match_moments(family, mu, rounding=rounding)
    excluded = is_excluded(family, match, mu, unbatched.statistic(family, x), rounding)
    value = jnp.where(
        diverges(family, match, mu, rounding), jnp.inf, unbatched.log_prob(family, match.eta, x)
    )
    return jnp.where(excluded, -jnp.inf, value)


def _fisher_information_mean(family: Family, mu: Array, rounding: float) -> Array:
    match = match_moments(family, mu, rounding=rounding)
    inverse = inverse_fisher(family, match.eta).reshape(mu.shape + mu.shape)
    return nan_unless(match.status == Status.CONVERGED, inverse)
