"""How well the rows are fitted: the deviances, the likelihood and the Pearson statistic."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._sources import Largest
from jexpfam.glm._responses import _calculus
from jexpfam.glm._solving._basis import null_basis
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Objective
from jexpfam.glm._solving._sensitivity import attach_derivatives
from jexpfam.glm._solving._solver import null_specification, solve_null
from jexpfam.glm._solving._start import Totals
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._static import bind


class Measured(NamedTuple):
    """Sums over the rows; NaN for what the likelihood does not have."""

    deviance: Array
    null_deviance: Array
    log_likelihood: Array
    pearson: Array
    is_on_limit: Array


def measure(objective: Objective, totals: Totals, point: Iterate) -> Measured:
    """At `point`, and for the null model."""
    source, count = objective.source, totals.observations
    likelihood, backend, nan = source.batch.likelihood, source.backend, count * np.nan
    known = likelihood._has_deviance

    def sums(point: Iterate, with_deviance: bool) -> _calculus.Measures:
        return source.total(bind(summed_measures, with_deviance=with_deviance), point)

    def deviances() -> tuple[Any, Any]:
        own = fitted if known else sums(point, True)
        return own.deviance, sums(_null_point(objective, totals, point), True).deviance

    fitted = sums(point, bool(known))
    if known is None:
        may_have = source.total(_first_row_has_deviance, light=True).value
        deviance, null_deviance = backend.cond(may_have, deviances, lambda: (nan, nan))
    else:
        deviance, null_deviance = deviances() if known else (nan, nan)
    log_likelihood = nan if fitted.log_prob is None else fitted.log_prob
    if likelihood._saturated_log_density is not None:
        # As in R, the likelihood is taken at the dispersion deviance / n.
        peaks = source.total(_saturated_log_likelihood, deviance / count, light=True)
        log_likelihood = backend.xp.where(deviance > 0, peaks - count / 2, np.inf)
    pearson = nan if fitted.pearson is None else fitted.pearson
    is_on_limit = np.False_ if fitted.is_on_limit is None else fitted.is_on_limit > 0
    return Measured(deviance, null_deviance, log_likelihood, pearson, is_on_limit)  # type: ignore[arg-type]


def row_measures(batch: Batch, point: Iterate, with_deviance: bool) -> _calculus.Measures:
    """Those of each row."""
    view, z = point.on(batch)
    size = abs(point.gamma[0, 0] * point.basis.transform.ravel()[0]) + abs(z)
    return view.batch.map_rows(bind(_calculus.measures, with_deviance=with_deviance), z, size)


def summed_measures(batch: Batch, point: Iterate, with_deviance: bool) -> _calculus.Measures:
    """Their weighted sums."""
    rows = row_measures(batch, point, with_deviance)
    given = [values.astype(point.gamma.dtype, copy=False) for values in rows if values is not None]
    sums = iter(batch.sum(*given))
    return _calculus.Measures(*(None if values is None else next(sums) for values in rows))


def _first_row_has_deviance(batch: Batch) -> Largest:
    """One row with no saturated model spares the search in all the others."""
    batch, xp = batch.backend.stop_gradient(batch), batch.backend.xp
    used = batch.weights_or_ones() != 0
    is_first = xp.arange(len(used)) == used.argmax()

    def first_row(values: Array) -> Array:
        chosen = is_first.reshape(-1, *[1] * (values.ndim - 1))
        return xp.where(chosen, values, 0).sum(axis=0, keepdims=True)

    found = batch.select(first_row, batch.design).map_rows(_calculus.has_saturated_model)
    return Largest(found[0] & used.any())


def _null_point(objective: Objective, totals: Totals, fitted: Iterate) -> Iterate:
    """The null model: the intercept if there is one, and the offset."""
    source, spec, pooled = objective.source, objective.spec, totals.start.pooled
    backend, batch = source.backend, source.batch
    point = fitted.replace(
        basis=null_basis(fitted.gamma), gamma=backend.xp.zeros_like(fitted.gamma[:1])
    )
    if not point.num_auxiliary and not spec.coefficients.intercept:
        return point
    if pooled is not None and batch.offset is None and not any(batch.likelihood._per_row):
        return point.replace(gamma=pooled[None])
    optimum = solve_null(source.frozen(), *backend.stop_gradient((spec, totals, fitted)))
    null = Objective(source, null_specification(spec), totals.weight, optimum.free)
    point = attach_derivatives(null, point.moved_to(optimum.point.vector))
    found = (optimum.status == Status.CONVERGED.value) | (optimum.status == Status.BOUNDARY.value)
    return point.replace(gamma=backend.xp.where(found, point.gamma, np.nan))


def _saturated_log_likelihood(batch: Batch, dispersion: Array) -> Array:
    xp, used = batch.backend.xp, batch.weights_or_ones() != 0
    prior = xp.ones(len(used), dispersion.dtype) if batch.weights is None else batch.weights
    values = batch.map_rows(_calculus.saturated_log_density, dispersion / xp.where(used, prior, 1))
    return xp.where(used, values * (1 if batch.frequencies is None else batch.frequencies), 0).sum()
