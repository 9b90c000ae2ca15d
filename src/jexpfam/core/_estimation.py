"""Maximum likelihood by moment matching."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _single
from jexpfam.core._batching import broadcast_over, cast_args
from jexpfam.core._density import log_prob
from jexpfam.core._domain import interior_point, require_interior_point
from jexpfam.core._family import Family, require_family
from jexpfam.core._moment_matching import match_moments
from jexpfam.core._summary import (
    Summary,
    as_sample,
    clean_rows,
    explain_invalid_sample,
    require_same_family,
    summarize_rows,
)
from jexpfam.numerics._arrays import Data, nan_unless
from jexpfam.numerics._linalg import inner, pseudo_inverse
from jexpfam.numerics._sharding import with_auto_axes
from jexpfam.numerics._status import HasStatus, Status, describe_status, is_concrete, report

_ADVICE = {
    Status.BOUNDARY: (
        "The mean statistic lies on the edge of what the family can reach, as for an empty "
        "category, all-zero counts or equal values, so the estimate is a limit and has no "
        "covariance. If the values do differ, their spread is lost to rounding: centre them or "
        "enable x64."
    ),
    Status.INFEASIBLE: (
        "No member of the family has the data's mean statistic. Check that the data lie on the "
        "support, and that `log_partition` belongs to `sufficient_statistic`."
    ),
    Status.INVALID_DATA: "The summary is empty, or was made from invalid data.",
    Status.MAX_STEPS: "Rescale the data, or give the family an `interior_point` near the answer.",
    Status.NON_FINITE: "The gradient of `log_partition` is not finite at the `interior_point`.",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate(HasStatus):
    """A fitted member of a family.

    Attributes:
        family: The family.
        natural_params: `η̂`, of shape `param_shape`.
        mean_params: `∇A(η̂)`, the data's mean statistic.
        covariance: The asymptotic covariance of `η̂`, `F⁻¹ / Σw`, of shape `param_shape` twice.
            It is the pseudo-inverse for a family that is not minimal, and NaN on the boundary.
        log_likelihood: `Σ w log p(x | η̂)`.
        status: A `Status`, as an integer array.
        num_steps: Newton steps taken; 0 for a closed form.
    """

    family: Family
    natural_params: Array
    mean_params: Array
    covariance: Array
    log_likelihood: Array
    status: Array
    num_steps: Array

    @property
    def std_errors(self) -> Array:
        """The roots of the diagonal of `covariance`, in the shape of `natural_params`."""
        if self.covariance.ndim == self.natural_params.ndim:
            return jnp.sqrt(self.covariance)
        return jnp.sqrt(jnp.diagonal(self.covariance, axis1=-2, axis2=-1))

    def __repr__(self) -> str:
        return (
            f"Estimate({self.family}, natural_params={self.natural_params!s}, "
            f"mean_params={self.mean_params!s}, log_likelihood={self.log_likelihood!s}, "
            f"status={describe_status(self.status)})"
        )


def fit(family: Family, x: Data | Summary, weights: Data | None = None) -> Estimate:
    """The maximum-likelihood estimate, which solves `∇A(η) = Σ w s(x) / Σ w`.

    With `args` that differ per row it solves `Σ w ∇A_i(η) = Σ w s_i(x)`. The result is
    differentiable in `x`, `weights` and `args`.

    Args:
        family: The family.
        x: Observations of shape `(N,) + event_shape`, which set the dtype, or a `Summary`.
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
        estimate = fit_summary(family, x)
    else:
        x, weights = as_sample(family, x, weights)
        estimate = _fit_rows(family, x, weights)
    if is_concrete(estimate.status):
        status = np.asarray(estimate.status)
        if not isinstance(x, Summary) and status == Status.INVALID_DATA and is_concrete(x, weights):
            explain_invalid_sample(family, x, weights)
        if np.any(status == Status.NON_FINITE):
            require_interior_point(family)
        report(estimate.status, "fit", _ADVICE)
    return estimate


@jax.jit
def fit_summary(family: Family, summary: Summary) -> Estimate:
    """The traced part of `fit` for a summary, which may have batch axes."""
    operands = {
        "count": (summary.count, ()),
        "mean_statistic": (summary.mean_statistic, family.param_shape),
        "mean_log_base_measure": (summary.mean_log_base_measure, ()),
    }
    fields = broadcast_over(_estimate, cast_args(family, summary.mean_statistic.dtype), operands)
    return Estimate(family, *fields)


def _estimate(family: Family, count: Array, mu: Array, measure: Array) -> tuple[Array, ...]:
    valid = (count > 0) & ~jnp.isnan(measure)
    mu = nan_unless(valid, mu)
    eta, status, num_steps = match_moments(family, mu)
    status = jnp.where(valid, status, Status.INVALID_DATA.value)
    covariance = pseudo_inverse(_single.fisher(family, eta)).reshape(mu.shape + mu.shape) / count
    covariance = jnp.where(status == Status.CONVERGED, covariance, jnp.nan)
    log_likelihood = count * (_single.dual_value(family, eta, mu) + measure)
    return eta, mu, covariance, log_likelihood, status, num_steps


@jax.jit
@with_auto_axes
def _fit_rows(family: Family, x: Array, weights: Array | None) -> Estimate:
    summary = summarize_rows(family, x, weights)
    row_family, x, weights = clean_rows(family, x, weights)
    model = pool(row_family, weights) if family.batch_shape else row_family
    estimate = fit_summary(model, summary)
    # Summing the rows avoids the cancellation in η·μ − A(η) + mean M.
    terms = log_prob(row_family, estimate.natural_params, x)
    log_likelihood = jnp.sum(weights * jnp.where((weights == 0) & jnp.isinf(terms), 0, terms))
    return dataclasses.replace(estimate, family=family, log_likelihood=log_likelihood)


def pool(family: Family, weights: Array) -> Family:
    """The family of all rows together, whose log partition is their weighted mean."""
    # The functions below outlive this trace in a cache, so they must not hold its arrays.
    shape, structure = family.param_shape, jax.tree.structure(family)

    def over_rows(function: Any, eta: Array, args: tuple[Array, ...]) -> Array:
        return broadcast_over(function, jax.tree.unflatten(structure, args), {"eta": (eta, shape)})

    def log_partition(eta: Array, shares: Array, *args: Array) -> Array:
        return inner(shares, over_rows(_single.partition, eta, args))

    def domain(eta: Array, _: Array, *args: Array) -> Array:
        return jnp.all(over_rows(_single.in_domain, eta, args))

    def shared_point(shares: Array, *args: Array) -> Array:
        return broadcast_over(
            lambda row: interior_point(row, shares.dtype), jax.tree.unflatten(structure, args), {}
        )[0]

    args = (weights / jnp.sum(weights), *family.args)
    return Family(
        lambda x, *_: jnp.zeros(shape),
        lambda x, *_: 0.0,
        log_partition,
        args=args,
        arg_ndims=tuple(np.ndim(arg) for arg in args),
        domain=None if family.domain is None else domain,
        interior_point=None if family.interior_point is None else shared_point,
    )
