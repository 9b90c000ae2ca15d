"""How well a point fits the rows: deviances, likelihood, dispersion and criteria."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._sources import Largest
from jexpfam.glm._responses import _calculus
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._row import MOST_CANCELLED
from jexpfam.glm._solving._basis import null_basis
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Objective
from jexpfam.glm._solving._solver import solve_null
from jexpfam.glm._solving._survey import Totals, is_pooled
from jexpfam.numerics._backend import HOST, backend_of
from jexpfam.numerics.tracing._static import bind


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


def measure(objective: Objective, totals: Totals, point: Iterate, loss: Any) -> Measured:
    """The measures of fit at `point`, whose mean `loss` may be known, and the null deviance."""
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

    fitted = _measures_from_loss(totals, loss) or sums(point, bool(known))
    if known is None:
        may_have = source.total(first_row_has_deviance, light=True).value
        deviance, null_deviance = backend.cond(may_have, deviances, lambda: (nan, nan))
    else:
        deviance, null_deviance = deviances() if known else (nan, nan)
    return as_measured(
        likelihood, fitted._replace(deviance=deviance), null_deviance, count, source.total
    )


def _measures_from_loss(totals: Totals, loss: Any) -> _calculus.Measures | None:
    """They differ from the loss by terms in `y` alone, which for small counts need no pass."""
    if loss is None or (tally := totals.tally) is None:
        return None
    likelihood = tally.likelihood
    needs_rows = likelihood.estimate_dispersion or likelihood._auxiliary
    if needs_rows or not (likelihood._is_canonical and likelihood._has_deviance):
        return None
    z = np.repeat(totals.start.valid[:, None], len(tally.y), axis=1)
    pooled: Any = sum_measures(tally, measures_at(tally, z, z[0, 0], True))  # type: ignore[arg-type]
    gain = pooled.loss - (loss := loss * totals.weight)
    deviance = pooled.deviance - 2 * gain
    if not abs(pooled.loss) + abs(loss) + totals.weight < MOST_CANCELLED * deviance:
        return None
    return pooled._replace(deviance=deviance, log_prob=pooled.log_prob + gain, loss=loss)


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
    view, z = point.on(batch)
    intercept = point.gamma[0, 0] * point.basis.transform.ravel()[0]
    return measures_at(view.batch, z, intercept, with_deviance)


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
