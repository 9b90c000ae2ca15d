"""The rows that a model was fitted to, given again. A fit keeps none, but can tell them apart."""

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._inputs import explain_invalid
from jexpfam.glm._data._running import (
    Destination,
    OnHost,
    for_fitting,
    host_precision,
    on_host,
)
from jexpfam.glm._data._sources import HostRows, Source
from jexpfam.glm._inference._measures import summed_measures
from jexpfam.glm._inference._new_rows import Rows
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._sizes import MAX_DENSE_COEFFICIENTS
from jexpfam.numerics.tracing._static import bind


def require_one_fit(fit: Fit, caller: str) -> None:
    """Refuse a batch, and a model whose Hessian cannot be formed."""
    if not isinstance(fit, Fit):
        raise TypeError(f"`fit` must be the result of `glm.fit`, not {type(fit).__name__}.")
    if fit.status.ndim:
        raise ValueError("`fit` holds several fits. Pass one of them, as `fit[i]`.")
    if fit.params.size > MAX_DENSE_COEFFICIENTS:
        raise ValueError(
            f"`{caller}` needs the dense Hessian, which is limited to {MAX_DENSE_COEFFICIENTS} "
            f"coefficients, and this fit has {fit.params.size}. `predict` works at any size."
        )


def read_again(fit: Fit, given: Rows) -> tuple[Rows, Batch]:
    """The arguments of the fit, which a formula takes from its data frame."""
    if given.X is None or (given.y is None and fit._schema.encoding is None):
        raise ValueError(
            "A fit holds no data. Pass the `X` and `y` that it was fitted to, or for a formula the "
            "data frame."
        )
    rows = fit._schema.read(fit.response, given, observed=True)
    return rows, rows.as_batch(fit.response, fit._schema.coefficients)


def training_runner(fit: Fit, given: Rows) -> OnHost:
    """On the training rows, after checking that they are. It uses NumPy wherever they lie."""
    batch, has_deviance = read_again(fit, given)[1], not np.isnan(float(fit.deviance))
    with host_precision():
        run = OnHost(HostRows(for_fitting(on_host(batch))), Destination.like(fit.params))
    totals = run(bind(_totals, with_deviance=has_deviance), fit._internals.point)
    require_training_rows(fit, run.batch, *totals)
    return run


def _totals(source: Source, point: Iterate, with_deviance: bool) -> tuple[Array, Array]:
    batch, sums = (
        source.batch,
        source.total(bind(summed_measures, with_deviance=with_deviance), point),
    )
    repeats = 1 if batch.frequencies is None else batch.frequencies
    misfit = sums.deviance if with_deviance else sums.log_prob
    return ((batch.weights_or_ones() != 0) * repeats).sum(), np.nan if misfit is None else misfit  # type: ignore[return-value]


def require_training_rows(fit: Fit, batch: Batch, count: Array, misfit: Array) -> None:
    """Compare their `count`, and their deviance or else log-likelihood, with the fit's."""
    eps, has_deviance = epsilon(fit.params), not np.isnan(float(fit.deviance))
    name = "deviance" if has_deviance else "log_likelihood"
    expected = float(getattr(fit, name))
    # A perfect fit leaves only rounding, whose size depends on that of the data.
    floor = (
        eps * np.nansum([float(count), float(fit.null_deviance)]) if has_deviance else float(count)
    )
    for what, got, want, slack in (
        ("num_observations", float(count), float(fit.num_observations), 0.0),
        (name, float(misfit), expected, floor),
    ):
        if (
            np.isfinite(want)
            and not abs(got - want) <= eps**0.4 * (abs(want) + slack) + eps * slack
        ):
            explain_invalid(batch)
            raise ValueError(
                f"These rows give a `{what}` of {got:.8g}, but the fit's is {want:.8g}. Pass the "
                "`X`, `y`, `weights`, `frequencies` and `offset` that it was fitted to."
            )
