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
from jexpfam.glm._solving._solver import solve_null
from jexpfam.glm._solving._start import Totals
from jexpfam.numerics.tracing._static import bind


class Measured(NamedTuple):
    """Sums over the rows; NaN for what the likelihood does not have."""

    deviance: Array
    null_deviance: Array
    log_likelihood: Array
    pearson: Array
    is_on_limit: Array


def measure(objective: Objective, totals: Totals, point: Iterate) -> Measured:
    """The measures of fit at `point`, and the deviance of the null model."""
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
    """The measures of fit of each row."""
    view, z = point.on(batch)
    size = abs(point.gamma[0, 0] * point.basis.transform.ravel()[0]) + abs(z)
    return view.batch.map_rows(bind(_calculus.measures, with_deviance=with_deviance), z, size)


def summed_measures(batch: Batch, point: Iterate, with_deviance: bool) -> _calculus.Measures:
    """The weighted sums of `row_measures`."""
    rows = row_measures(batch, point, with_deviance)
    given = [values.astype(point.gamma.dtype, copy=False) for values in rows if values is not None]
    sums = iter(batch.sum(*given))
    return _calculus.Measures(*(None if values is None else next(sums) for values in rows))


def _first_row_has_deviance(batch: Batch) -> Largest:
    """Try one row. If it has no saturated model, the costly search in the others is skipped."""
    batch, xp = batch.backend.stop_gradient(batch), batch.backend.xp
    used = batch.weights_or_ones() != 0
    is_first = xp.arange(len(used)) == used.argmax()

    def first_row(values: Array) -> Array:
        chosen = is_first.reshape(-1, *[1] * (values.ndim - 1))
        return xp.where(chosen, values, 0).sum(axis=0, keepdims=True)

    first = batch.select(first_row, batch.design)
    found = first.map_rows(type(batch.likelihood)._has_saturated_model)
    return Largest(found[0] & used.any())


def _null_point(objective: Objective, totals: Totals, fitted: Iterate) -> Iterate:
    """The null model: the intercept if there is one, and the offset."""
    source, pooled, gamma = objective.source, totals.start.pooled, fitted.gamma
    zero = fitted.replace(basis=null_basis(gamma), gamma=source.backend.xp.zeros_like(gamma[:1]))
    if not zero.num_auxiliary and not objective.spec.coefficients.intercept:
        return zero
    batch = source.batch
    if pooled is not None and batch.offset is None and not any(batch.likelihood._per_row):
        return zero.replace(gamma=pooled[None])
    return solve_null(source, objective.spec, totals, zero)


def _saturated_log_likelihood(batch: Batch, dispersion: Array) -> Array:
    xp, repeats = batch.backend.xp, batch.repeats()
    own = dispersion / xp.where(repeats != 0, batch.prior_weights(), 1)
    return xp.where(
        repeats != 0, batch.map_rows(_calculus.saturated_log_density, own) * repeats, 0
    ).sum()
