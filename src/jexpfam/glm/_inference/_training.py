"""The rows that a model was fitted to, given again. A fit keeps none, but can tell them apart."""

from typing import Any

import numpy as np

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._inputs import explain_invalid, read_batch
from jexpfam.glm._data._running import OnHost, sum_rows
from jexpfam.glm._inference._measures import summed_measures
from jexpfam.glm._inference._new_rows import RowArguments
from jexpfam.glm._inference._result import Fit
from jexpfam.numerics._sizes import MAX_DENSE_COEFFICIENTS
from jexpfam.numerics.tracing._static import bind


def require_one_fit(fit: Fit, caller: str, needs_hessian: bool = True) -> None:
    """Refuse a batch, and a model whose Hessian is needed and cannot be formed."""
    if not isinstance(fit, Fit):
        raise TypeError(f"`fit` must come from `glm.fit`, not be a {type(fit).__name__}.")
    if fit.status.ndim:
        raise ValueError("`fit` holds several fits. Pass one of them, as `fit[i]`.")
    if needs_hessian and fit.params.size > MAX_DENSE_COEFFICIENTS:
        raise ValueError(
            f"`{caller}` needs the dense Hessian, which is limited to {MAX_DENSE_COEFFICIENTS} "
            f"coefficients, and this fit has {fit.params.size}. `predict` works at any size."
        )


def read_again(fit: Fit, given: RowArguments) -> tuple[RowArguments, Batch]:
    """The arguments of the fit, which a formula takes from its data frame."""
    if given.X is None or (given.y is None and fit._schema.encoding is None):
        raise ValueError(
            "A fit holds no data. Pass the `X` and `y` that it was fitted to, or for a formula the "
            "data frame."
        )
    rows = fit._schema.read(fit.response, given, observed=True)
    intercept = fit._schema.coefficients.intercept
    per_row = rows.weights, rows.frequencies, rows.offset
    return rows, read_batch(fit.response, rows.X, rows.y, intercept, *per_row)[0]


def training_runner(fit: Fit, given: RowArguments) -> OnHost:
    """A runner on the host for these rows, after checking that they are the training rows."""
    run = OnHost.of(read_again(fit, given)[1])
    has_deviance = not np.isnan(float(fit.deviance))
    sums = sum_rows(run, bind(summed_measures, with_deviance=has_deviance), fit._internals.point)
    misfit = sums.deviance if has_deviance else sums.log_prob
    count = run.batch.repeats().sum()
    require_training_rows(fit, run.batch, count, np.nan if misfit is None else misfit)
    return run


def require_training_rows(fit: Fit, batch: Batch, count: Any, misfit: Any) -> None:
    """Compare their `count`, and their deviance or else log-likelihood, with the fit's."""
    eps, name, floor = fit._rounding, "log_likelihood", float(count)
    if not np.isnan(float(fit.deviance)):
        # A perfect fit leaves only rounding, whose size depends on that of the data.
        name, floor = "deviance", eps * np.nansum([float(count), float(fit.null_deviance)])
    for what, got, slack in (("num_observations", float(count), 0.0), (name, float(misfit), floor)):
        want = float(getattr(fit, what))
        agrees = abs(got - want) <= eps**0.4 * (abs(want) + slack) + eps * slack
        if np.isfinite(want) and not agrees:
            explain_invalid(batch)
            raise ValueError(
                f"These rows give a `{what}` of {got:.8g}, but the fit's is {want:.8g}. Pass the "
                "`X`, `y`, `weights`, `frequencies` and `offset` that it was fitted to."
            )
