"""Maximum likelihood by moment matching."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._estimate import Estimate, covariance_of
from jexpfam.core._family import Family, require_family
from jexpfam.core._row_sums import in_pieces, map_rows
from jexpfam.core._summary import (
    Centred,
    Summary,
    as_sample,
    best_known,
    clean_rows,
    explain_invalid_sample,
    require_same_family,
    summarize_rows,
    with_fields,
)
from jexpfam.core.combinators._pooling import pool
from jexpfam.core.inputs._batching import broadcast_over, cast_args
from jexpfam.core.solvers._domain import require_interior_point
from jexpfam.core.solvers._moment_matching import descend, has_only_partition, match_moments
from jexpfam.core.solvers._partition import HostPartition
from jexpfam.numerics._arrays import Data, nan_unless, result_type
from jexpfam.numerics._linalg import pseudo_inverse, total
from jexpfam.numerics._masking import without_junk
from jexpfam.numerics._sizes import MAX_HOST_PARAMS
from jexpfam.numerics.solvers._status import Status, report
from jexpfam.numerics.tracing._double import estimated
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._sharding import with_auto_axes

_ADVICE = {
    Status.BOUNDARY: (
        "The mean statistic lies on the edge of what the family can reach, as for an empty "
        "category, all-zero counts or equal values, so the estimate is a limit and has no "
        "covariance. Or the likelihood still rises at an edge of the domain, where the estimate "
        "then lies. If the values differ, but only after their seventh digit, centre them."
    ),
    Status.INFEASIBLE: (
        "No member of the family has the data's mean statistic. Check that the data lie on the "
        "support, and that `log_partition` belongs to `sufficient_statistic`."
    ),
    Status.INVALID_DATA: "The summary is empty, or was made from invalid data.",
    Status.MAX_STEPS: "Rescale the data, or give the family an `interior_point` near the answer.",
    Status.NON_FINITE: "The gradient of `log_partition` is not finite at the `interior_point`.",
}


def fit(family: Family, x: Data | Summary, weights: Data | None = None) -> Estimate:
    """The maximum-likelihood estimate, which solves `∇A(η) = Σ w s(x) / Σ w`.

    With `args` that differ per row it solves `Σ w ∇A_i(η) = Σ w s_i(x)`. The result is
    differentiable in `x`, `weights` and `args`. It is computed in float64. Outside `jit` its fields
    are NumPy's and are not rounded, and inside they have the precision of `x`.

    Args:
        family: The family.
        x: Observations of shape `(N,) + event_shape`, or a `Summary`.
        weights: Shape `(N,)`; they count as repeated rows.

    Raises:
        ValueError: Outside `jit`, for invalid data or an infeasible mean. Inside, see `status`.

    Examples:
        >>> import jexpfam as jef
        >>> estimate = jef.fit(jef.families.exponential(), [1.0, 2.0, 3.0])
        >>> float(estimate.natural_params), bool(estimate.converged)
        (-0.5, True)
    """
    if isinstance(x, Summary):
        require_family(family)
        require_same_family(family, x.family)
        if weights is not None:
            raise ValueError("A summary already holds its `weights`. Pass them to `summarize`.")
        estimate = estimated(fit_summary, family, x, like=x.mean_statistic)
    else:
        x, weights = as_sample(family, x, weights)
        estimate = estimated(_fit_rows, family, x, weights, like=x)
    if is_concrete(estimate.status):
        status = np.asarray(estimate.status)
        if not isinstance(x, Summary) and status == Status.INVALID_DATA and is_concrete(x, weights):
            explain_invalid_sample(family, x, weights)
        if np.any(status == Status.NON_FINITE):
            require_interior_point(family)
        report(estimate.status, "fit", _ADVICE)
    return with_fields(estimate, family=family)


def fit_summary(family: Family, summary: Summary, allow_edge: bool = True) -> Estimate:
    """The solver of `fit`, which never sees the rows. The summary may have batch axes."""
    summary = with_fields(summary, family=None)
    if not is_eager(family, summary):
        return _flag_overflow(_fit_compiled(family, summary, allow_edge))
    is_small = family.param_shape <= (MAX_HOST_PARAMS,) and not np.ndim(summary.count)
    if is_small and has_only_partition(family):  # one kernel compiles sooner than the solver
        return _fit_on_host(family, jax.device_get(summary), allow_edge)
    return _fit_compiled(family, summary, allow_edge)


@np.errstate(all="ignore")
def _fit_on_host(family: Family, summary: Summary, allow_edge: bool) -> Estimate:
    count, measure = summary.count, np.asarray(summary.mean_log_base_measure)
    valid, partition = count > 0 and not np.isnan(measure), HostPartition(family)
    mu: Any = np.where(valid, summary.mean_statistic, np.nan)
    eta, status, num_steps, _ = descend(partition, mu, allow_edge)
    log_likelihood = count * (total(eta * mu) - partition.value_and_mean(eta)[0] + measure)
    status = np.where(valid, status, np.int32(Status.INVALID_DATA))  # type: ignore[assignment]
    inverse = pseudo_inverse(partition.fisher(eta)).reshape(eta.shape * 2)
    covariance = np.where(status == Status.CONVERGED, inverse / count, np.nan)
    fields = eta, mu, covariance, log_likelihood, status, num_steps, count
    return Estimate(family, *map(np.asarray, fields))  # type: ignore[arg-type]


def _flag_overflow(estimate: Estimate) -> Estimate:
    """A fit whose `η` is beyond the range of the result's type has not succeeded."""
    eta, limits = jnp.abs(estimate.natural_params), result_type(estimate.natural_params)
    is_lost = (eta < limits.tiny) & (eta * jnp.abs(estimate.mean_params) > limits.eps)
    is_lost |= eta > limits.max
    failed = jnp.any(is_lost, tuple(range(estimate.status.ndim, eta.ndim))) & estimate.converged
    status = jnp.where(failed, Status.NON_FINITE.value, estimate.status)
    return with_fields(estimate, status=status)


@jax.jit(static_argnums=2)
def _fit_compiled(family: Family, summary: Summary, allow_edge: bool) -> Estimate:
    operands = {
        "count": (summary.count, ()),
        "mean_statistic": (summary.mean_statistic, family.param_shape),
        "mean_log_base_measure": (summary.mean_log_base_measure, ()),
    }
    if summary._centred is not None and family.frame is not None:
        operands |= summary._centred.operands(family, "centred")
    solve = functools.partial(_estimate, allow_edge=allow_edge)
    eta, mu, log_likelihood, status, num_steps = broadcast_over(
        solve, cast_args(family, summary.mean_statistic.dtype), operands
    )
    covariance = covariance_of(family, eta, summary.count, status)
    count = jnp.broadcast_to(summary.count, status.shape)
    return Estimate(family, eta, mu, covariance, log_likelihood, status, num_steps, count)


def _estimate(
    family: Family, count: Array, mu: Array, measure: Array, *centred: Array, allow_edge: bool
) -> tuple[Array, ...]:
    valid = (count > 0) & ~jnp.isnan(measure)
    mean, centre = best_known(family, Centred(*centred), mu) if centred else (mu, None)
    mu, mean = nan_unless(valid, (mu, mean))
    match = match_moments(family, mean, allow_edge)
    eta = unbatched.unshift(family, match.eta, centre)
    fit = unbatched.dual_value(family, match.eta, mean)
    if centred:
        if (from_mean := family.closed_forms.from_mean) is not None:
            # On the boundary η is so large that shifting it back would overflow. Start from `mu`.
            coarse = from_mean(*jax.lax.stop_gradient((mu, *family.args)))
            eta = jnp.where(match.is_interior, eta, coarse)
        # The centred value is the likelihood only if shifting `x` leaves `M` unchanged.
        keeps_measure = jnp.all(unbatched.shift(family, jnp.zeros_like(eta), centre) == 0)
        is_local = keeps_measure & jnp.all(match.is_interior)
        fit = jnp.where(is_local, fit, unbatched.dual_value(family, eta, mu))
    status = jnp.where(valid, match.status, Status.INVALID_DATA.value)
    return eta, mu, count * (fit + measure), status, match.num_steps


def _fit_rows(family: Family, x: Array, weights: Array | None) -> Estimate:
    """Outside `jit` these are separate programs, none of which depends on the number of rows."""
    summary, model = summarize_rows(family, x, weights), family
    if family.batch_shape:
        model = _pooled(*next(in_pieces(family, x, weights)))
    estimate = fit_summary(model, summary)
    # Summing the rows avoids the cancellation in η·μ − A(η) + mean M, given a better formula.
    if family.closed_forms.log_prob is not None or family.frame is not None:
        eta = estimate.natural_params
        sums = [_log_likelihood(eta, *piece) for piece in in_pieces(family, x, weights)]
        log_likelihood = np.sum(jax.device_get(sums)) if sums[1:] else sums[0]
        estimate = with_fields(estimate, log_likelihood=log_likelihood)
    return with_fields(estimate, family=None)


@jax.jit
@with_auto_axes
def _pooled(family: Family, x: Array, weights: Array | None) -> Family:
    family, _, weights = clean_rows(family, x, weights)
    return pool(family, weights)


@jax.jit
@with_auto_axes
def _log_likelihood(eta: Array, family: Family, x: Array, weights: Array | None) -> Array:
    family, x, weights = clean_rows(family, x, weights)
    terms = map_rows(lambda row, x: unbatched.log_prob(row, eta, x), family, x)
    return jnp.sum(weights * without_junk(terms, weights != 0))
