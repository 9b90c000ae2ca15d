"""How well each row is fitted, and how much it moves the fit."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch, InMemory
from jexpfam.glm._data._inputs import explain_invalid, for_fitting, read_batch
from jexpfam.glm._data._model import MAX_DENSE_COEFFICIENTS, Model
from jexpfam.glm._inference._covariance import inverse_root, predictor_covariance
from jexpfam.glm._inference._new_rows import Rows
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._responses import _row
from jexpfam.glm._responses._response import Response
from jexpfam.glm._solving._objective import Objective
from jexpfam.numerics._arrays import Data, describe_fields, epsilon
from jexpfam.numerics._linalg import matmul, total
from jexpfam.numerics._status import is_concrete


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Diagnostics:
    """One value for each row, as R's functions of these names give them.

    A row of weight zero gets 0, and a row with a frequency the values of one of its repeats.
    Residuals are not divided by the dispersion, and with several predictors they have no sign.

    Attributes:
        fitted: The predicted mean, as from `Fit.predict`.
        leverage: The diagonal of the hat matrix; the trace of the row's block for several
            predictors. It sums to the number of estimated coefficients.
        deviance_residuals: `±√(w d)` for the unit deviance `d`; NaN where there is none.
        pearson_residuals: `(y − μ) √(w / V(μ))`.
        cooks_distance: The one-step change in the coefficients when the row is left out, as a
            squared Wald distance over their number. NaN at leverage 1.
    """

    fitted: Array
    leverage: Array
    deviance_residuals: Array
    pearson_residuals: Array
    cooks_distance: Array

    def __repr__(self) -> str:
        return describe_fields(self)


def diagnostics(
    fit: Fit,
    X: Any,
    y: Data | None = None,
    *,
    weights: Data | None = None,
    frequencies: Data | None = None,
    offset: Data | None = None,
) -> Diagnostics:
    """Leverage, residuals and Cook's distance of the rows that a model was fitted to.

    Pass what `fit` was given. For `fit_formula`, `X` is the data frame, which also supplies `y` and
    the named columns; rows that were dropped get NaN.

    Raises:
        ValueError: Outside `jit`, if the rows or their weights are visibly not the fit's.

    Examples:
        >>> from jexpfam import glm
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> glm.diagnostics(glm.fit(glm.poisson(), X, y), X, y).leverage.round(6).tolist()
        [0.5, 0.5, 0.5, 0.5]
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"`fit` must be the result of `glm.fit`, not {type(fit).__name__}.")
    if fit.status.ndim:
        raise ValueError("`fit` holds several fits. Pass one of them, as `fit[i]`.")
    if fit.params.size > MAX_DENSE_COEFFICIENTS:
        raise ValueError(
            f"Leverage needs the dense Hessian, which is limited to {MAX_DENSE_COEFFICIENTS} "
            f"coefficients, and this fit has {fit.params.size}. Take residuals from `predict`."
        )
    rows = fit._schema.read(fit.response, Rows(X, y, weights, frequencies, offset), observed=True)
    intercept = fit._internals.layout.intercept
    batch, _ = read_batch(
        fit.response, rows.X, rows.y, intercept, rows.weights, rows.frequencies, rows.offset
    )
    result, totals = _diagnose(dataclasses.replace(fit, _column_names=None, _encoding=None), batch)
    if is_concrete(totals):
        _require_training_rows(fit, batch, *totals)
    return jax.tree.map(rows.blank_dropped, result)


def _require_training_rows(fit: Fit, batch: Batch, count: Array, misfit: Array) -> None:
    eps, has_deviance = epsilon(fit.params), not np.isnan(fit.deviance)
    name = "deviance" if has_deviance else "log_likelihood"
    expected = float(getattr(fit, name))
    # A perfect fit leaves only rounding, whose size depends on that of the data.
    floor = eps * np.nansum([count, fit.null_deviance]) if has_deviance else float(count)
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


@jax.jit
def _diagnose(fit: Fit, batch: Batch) -> tuple[Diagnostics, tuple[Array, Array]]:
    """The diagnostics, and the count and deviance (or else log-likelihood) of the rows."""
    batch, internals = for_fitting(batch), fit._internals
    model = Model(None, internals.l2, None, 0, internals.layout)
    objective = Objective(InMemory(batch), model, jnp.sum(batch.weights_or_ones()), internals.free)
    root, rank = inverse_root(objective, internals.point)
    batch, view, z = internals.point.on(batch)
    used, ones = batch.weights_or_ones() != 0, jnp.ones_like(z[0])
    prior = ones if batch.weights is None else batch.weights
    spread = predictor_covariance(view, len(z), root)
    sign, pearson, leverage, influence = batch.map_rows(_of_row, z, spread, prior)

    def deviances() -> Array:
        return batch.map_rows(_row.deviance, z)

    def log_probs() -> Array:
        return batch.map_rows(_row.log_prob, z)

    known, has_deviance = batch.response._recipe.has_deviance, ~jnp.isnan(fit.deviance)
    if known is None:
        misfits = jax.lax.cond(has_deviance, deviances, log_probs)
    else:
        misfits = deviances() if known else log_probs()
    misfits = jnp.where(used, misfits, 0)
    per_row = (
        leverage,
        sign * jnp.sqrt(jnp.where(has_deviance, prior * misfits, jnp.nan)),
        sign * jnp.sqrt(prior * pearson),
        influence / (rank * fit.dispersion),
    )
    # The view has blanked any huge values in unused rows, whose predictions are still wanted.
    unweighted = dataclasses.replace(batch, weights=None, frequencies=None)
    fitted = unweighted.map_rows(lambda r, z, _: _row.mean(r, z), internals.point.on(unweighted)[2])
    result = Diagnostics(jnp.moveaxis(fitted, -1, 0), *(jnp.where(used, v, 0) for v in per_row))
    count = jnp.sum(jnp.where(used, ones if batch.frequencies is None else batch.frequencies, 0))
    return result, (count, batch.sum(misfits))


def _of_row(
    response: Response, z: Array, spread: Array, prior: Array, y: Array
) -> tuple[Array, Array, Array, Array]:
    """The residual's sign, its Pearson square, the leverage, and Cook's distance before scaling."""
    residual = _row.residual(response, z, y)
    hat = prior * matmul(_row.information(response, z, y), spread)
    remainder = jnp.eye(len(z), dtype=z.dtype) - hat
    if len(z) == 1:
        slope = jax.jvp(lambda z: _row.natural(response, z), (z,), (jnp.ones_like(z),))[1]
        sign = -jnp.sign(residual[0]) * jnp.sign(total(slope))
        determinant, shift = remainder[0, 0], prior * residual / remainder[0]
    else:
        sign = jnp.ones_like(z[0])
        determinant, shift = (
            jnp.linalg.det(remainder),
            jnp.linalg.solve(remainder, prior * residual),
        )
    influence = total(shift[:, None] * spread * shift)
    influence = jnp.where(determinant > 256 * epsilon(z), influence, jnp.nan)
    return sign, _row.pearson_square(response, z, y), jnp.trace(hat), influence
