"""From an optimum to the numbers of a `Fit`, with its deviances, likelihood and dispersion."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._sources import Largest, Source
from jexpfam.glm._inference import _covariance
from jexpfam.glm._inference._estimates import Internals
from jexpfam.glm._inference._identification import divergent_parameters
from jexpfam.glm._responses import _calculus
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._row import MOST_CANCELLED
from jexpfam.glm._solving._basis import null_basis
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Objective, Specification, attach_derivatives
from jexpfam.glm._solving._solver import Optimum, solve_null
from jexpfam.glm._solving._survey import Totals, is_pooled
from jexpfam.numerics._backend import HOST, backend_of
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._static import bind


class Described(NamedTuple):
    """The arrays of a `Fit`, by field, and whether another basis might do better."""

    fields: dict[str, Any]
    internals: Internals
    ill_conditioned: Array


def describe(source: Source, spec: Specification, totals: Totals, optimum: Optimum) -> Described:
    """Compute every field of the fit, differentiably if `spec` asks for that."""
    backend, likelihood, coefficients = source.backend, source.batch.likelihood, spec.coefficients
    xp, count, penalty = backend.xp, totals.observations, spec.penalty
    objective = Objective(source, spec, totals.weight, optimum.free)
    point = attach_derivatives(objective, optimum.point)
    point = point.replace(holds_auxiliary=likelihood._auxiliary.is_held)
    size = len(point.vector)
    objective = objective._replace(free=penalty.active(point, optimum.free[:size]))
    measured = measure(objective, totals, point)
    ends_on_limit = (optimum.status == Status.CONVERGED.value) & measured.is_on_limit
    status = xp.where(ends_on_limit, np.int32(Status.BOUNDARY), optimum.status)
    runs_off = (status == Status.BOUNDARY.value) & ~measured.is_on_limit
    divergent = divergent_parameters(likelihood, optimum, runs_off)

    rank, restrained = objective.free.sum(dtype=count.dtype), penalty.restrained(coefficients.shape)
    if not coefficients.is_wide and (spec.cov_type is not None or penalty.l2 is not None):
        observed = spec.cov_type == "observed"
        inverse = _covariance.invert_information(objective, point, divergent.any(), observed)
        rank = rank if penalty.l2 is None else inverse.effective_rank
        if spec.cov_type is not None:
            is_spoiled = (
                inverse.is_spoiled & (status == Status.CONVERGED.value) & ~penalty.selects()
            )
            status = xp.where(is_spoiled, np.int32(Status.MAX_STEPS), status)

    aliased = coefficients.free & ~point.coefficients(optimum.free)
    if not spec.mixes_columns:
        # A basis that only rescales marks just constant columns as aliased. If such a column is
        # penalised, 0 is its true estimate.
        aliased &= ~restrained

    num_held = optimum.free[size:].sum(dtype=count.dtype)
    fields = criteria(likelihood, measured, count, rank, num_held)
    fields |= {"params": coefficients.to_params(point.beta), "auxiliary": None}
    dispersion = fields["dispersion"]
    if point.auxiliary is not None:
        likelihood = point.fitted(likelihood)
        fields["auxiliary"] = likelihood._args[-1]
    has_answer = (status != Status.INVALID_DATA.value) & (status != Status.NON_FINITE.value)
    fields = backend.nan_unless(has_answer, fields) | {
        "aliased": coefficients.to_params(aliased & has_answer, padding=False),
        "divergent": coefficients.to_params(point.coefficients(divergent), padding=False),
        "num_observations": count,
        "is_penalized": xp.asarray(restrained.any()),
        "status": status,
        "num_steps": optimum.num_steps,
        "covariance": None,
        "auxiliary_std_errors": None,
    }

    covariance = clusters = None
    if spec.cov_type is not None:
        parts = objective, point, inverse.root, dispersion, count, rank
        filling, clusters = _covariance.sandwich_filling(*parts)
        holds = ((status == Status.CONVERGED.value) | divergent.any()) & ~penalty.selects()
        covariance = xp.where(holds, _covariance.sandwich(inverse.root, filling), np.nan)
        missing = (aliased | point.coefficients(divergent)).ravel()
        # Transform the root, and not `covariance`, in which the rounding of divergent coefficients'
        # huge variances would spoil the others.
        of_beta = _covariance.sandwich(point.rows_for_beta(inverse.root), filling)
        of_beta = xp.where(missing[None] | missing[:, None] | ~holds, np.nan, of_beta)
        fields["covariance"] = coefficients.covariance_of_params(of_beta)
        if point.auxiliary is not None:
            known = holds & (optimum.free & ~divergent)[point.gamma.size :]
            errors = _covariance.auxiliary_errors(objective, point, inverse.root, filling)
            errors = xp.where(
                known, errors * likelihood._auxiliary.slopes(likelihood._args[-1]), np.nan
            )
            fields["auxiliary_std_errors"] = errors.reshape(fields["auxiliary"].shape)

    route = xp.int32(2 * (backend is not HOST) + (point.basis.kind == "lazy"))
    # Later calls pass raw rows, as an exact basis expects. Every route must return the same kind.
    point = point.replace(basis=point.basis.of_kind("exact"))
    internals = Internals(point, objective.free, covariance, clusters, penalty, route)
    return Described(fields, internals, optimum.ill_conditioned)


class Measured(NamedTuple):
    """Sums over the rows; NaN for what the likelihood does not have."""

    deviance: Array
    null_deviance: Array
    log_likelihood: Array
    pearson: Array
    is_on_limit: Array


def criteria(
    likelihood: Likelihood, measured: Measured, count: Array, rank: Array, num_held: Any = 0
) -> dict[str, Any]:
    """The fields that judge a fit to `count` observations. `num_held` more were estimated apart."""
    xp, log_likelihood = backend_of(count).xp, measured.log_likelihood
    dispersion, num_params = xp.ones_like(count), rank + num_held + likelihood.estimate_dispersion
    if likelihood.estimate_dispersion:
        spare = count * likelihood._num_predictors - rank
        dispersion = xp.where(spare > 0, measured.pearson / xp.where(spare > 0, spare, 1), np.nan)
    return {
        "deviance": measured.deviance,
        "null_deviance": measured.null_deviance,
        "log_likelihood": log_likelihood,
        "aic": 2 * num_params - 2 * log_likelihood,
        "bic": xp.log(count) * num_params - 2 * log_likelihood,
        "dispersion": dispersion,
        "df_residual": xp.maximum(count - rank, 0),
    }


def measure(objective: Objective, totals: Totals, point: Iterate) -> Measured:
    """The measures of fit at `point`, and the deviance of the null model."""
    source, count = objective.source, totals.observations
    likelihood, backend, nan = source.batch.likelihood, source.backend, count * np.nan
    known = likelihood._has_deviance

    def sums(point: Iterate, with_deviance: bool) -> _calculus.Measures:
        return source.total(bind(summed_measures, with_deviance=with_deviance), point)

    def deviances() -> tuple[Any, Any]:
        own = fitted if known else sums(point, True)
        if backend is HOST and objective.spec.coefficients.intercept:
            null_deviance = null_deviance_from_losses(source.batch, totals, own)
            if np.isfinite(null_deviance):
                return own.deviance, null_deviance
        return own.deviance, sums(_null_point(objective, totals, point), True).deviance

    fitted = sums(point, bool(known))
    if known is None:
        may_have = source.total(first_row_has_deviance, light=True).value
        deviance, null_deviance = backend.cond(may_have, deviances, lambda: (nan, nan))
    else:
        deviance, null_deviance = deviances() if known else (nan, nan)
    return as_measured(
        likelihood, fitted._replace(deviance=deviance), null_deviance, count, source.total
    )


def null_deviance_from_losses(batch: Batch, totals: Totals, fitted: _calculus.Measures) -> Any:
    """A family's deviance is twice its loss plus a constant. NaN where that would lose digits."""
    if not is_pooled(batch, totals):
        return np.nan * totals.weight
    start: Any = totals.start
    losses: Any = totals.weight * start.least_loss, fitted.loss
    deviance = fitted.deviance + 2 * (losses[0] - losses[1])
    terms = abs(losses[0]) + abs(losses[1]) + totals.weight
    return np.where(terms < MOST_CANCELLED * deviance, deviance, np.nan)


def as_measured(
    likelihood: Likelihood,
    fitted: Any,
    null_deviance: Array,
    count: Array,
    total: Callable[..., Any],
) -> Measured:
    """From summed `Measures`. `total(function, *operands)` sums a function of a `Batch`."""
    nan = count * np.nan
    deviance, log_likelihood, pearson, on_limit = (nan if v is None else v for v in fitted[:4])
    if likelihood._saturated_log_density is not None:
        # As in R, the likelihood is taken at the dispersion deviance / n.
        peaks = total(_saturated_log_likelihood, deviance / count)
        log_likelihood = backend_of(count).xp.where(deviance > 0, peaks - count / 2, np.inf)
    return Measured(deviance, null_deviance, log_likelihood, pearson, on_limit > 0)


def row_measures(batch: Batch, point: Iterate, with_deviance: bool) -> _calculus.Measures:
    """The measures of fit of each row."""
    view, z = point.on(batch)
    return measures_at(
        view.batch, z, point.gamma[0, 0] * point.basis.transform.ravel()[0], with_deviance
    )


def measures_at(
    batch: Batch, z: Array, intercept: Array, with_deviance: bool
) -> _calculus.Measures:
    """`row_measures` for predictors that hold this `intercept`."""
    intercepts = batch.backend.xp.broadcast_to(batch.for_rows(intercept), z.shape[1:])
    return batch.map_rows(bind(_calculus.measures, with_deviance=with_deviance), z, intercepts)


def summed_measures(batch: Batch, point: Iterate, with_deviance: bool) -> _calculus.Measures:
    """The weighted sums of `row_measures`."""
    return sum_measures(batch, row_measures(batch, point, with_deviance))


def sum_measures(batch: Batch, rows: _calculus.Measures) -> _calculus.Measures:
    """The weighted sums of those that the likelihood has."""
    given = [v.astype(batch.y.real.dtype, copy=False) for v in rows if v is not None]
    sums = iter(batch.sum(*given))
    return _calculus.Measures(*(None if values is None else next(sums) for values in rows))


def first_row_has_deviance(batch: Batch) -> Largest:
    """Try one row. If it has no saturated model, the costly search in the others is skipped."""
    batch, xp = batch.backend.stop_gradient(batch), batch.backend.xp
    used = (batch.weights_or_ones() != 0).reshape(-1, batch.design.shape[0])  # by response
    is_first = xp.arange(used.shape[1])[None] == used.argmax(axis=1)[:, None]

    def first_row(values: Array) -> Array:
        chosen = is_first.reshape(*used.shape, *[1] * (values.ndim - 1))
        return xp.where(chosen, values.reshape(*used.shape, *values.shape[1:]), 0).sum(axis=1)

    first = batch.select(first_row, batch.design)
    found = first.map_rows(type(batch.likelihood)._has_saturated_model)
    return Largest((found & used.any(axis=1)).any())


def _null_point(objective: Objective, totals: Totals, fitted: Iterate) -> Iterate:
    """The null model: the intercept if there is one, and the offset."""
    source, gamma = objective.source, fitted.gamma
    zero = fitted.replace(basis=null_basis(gamma), gamma=source.backend.xp.zeros_like(gamma[:1]))
    if not zero.num_auxiliary and not objective.spec.coefficients.intercept:
        return zero
    if is_pooled(source.batch, totals):
        return zero.replace(gamma=totals.start.pooled[None])  # type: ignore[index]
    return solve_null(source, objective.spec, totals, zero)


def _saturated_log_likelihood(batch: Batch, dispersion: Array) -> Array:
    xp, repeats = batch.backend.xp, batch.repeats()
    own = batch.for_rows(dispersion) / xp.where(repeats != 0, batch.prior_weights(), 1)
    peaks = batch.map_rows(_calculus.saturated_log_density, own) * repeats
    return batch.add_up(xp.where(repeats != 0, peaks, 0))
