"""How well each row is fitted, and how much it moves the fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._running import runner_for_fitted
from jexpfam.glm._data._sources import Source
from jexpfam.glm._inference._covariance import invert_information
from jexpfam.glm._inference._estimates import Internals
from jexpfam.glm._inference._measures import row_measures
from jexpfam.glm._inference._new_rows import RowArguments
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._training import read_again, require_one_fit, require_training_rows
from jexpfam.glm._responses._calculus import derivatives, pearson_square, predictions
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._solving._objective import Objective, Specification
from jexpfam.numerics._arrays import Data, describe_fields, epsilon
from jexpfam.numerics._linalg import matmul, total
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import bind, pytree


@pytree
class Diagnostics:
    """One value for each row, as R's functions of these names give them.

    A row of weight zero gets 0, and a row with a frequency the values of one of its repeats.
    Residuals are not divided by the dispersion. What a likelihood does not define is NaN.

    Attributes:
        fitted: The predicted mean, as from `Fit.predict`.
        leverage: The diagonal of the hat matrix; the trace of the row's block for several
            predictors. It sums to the number of estimated coefficients, and needs the expected
            information.
        deviance_residuals: `±√(w d)` for the unit deviance `d`; unsigned for several predictors.
        pearson_residuals: `(y − μ) √(w / V(μ))`. Where a prediction is a vector it is the length
            of the standardised score, as it is for your own likelihood with an `information`.
        cooks_distance: The one-step change in the coefficients when the row is left out, as a
            squared Wald distance over their number. NaN at leverage 1.
    """

    fitted: Array
    leverage: Array
    deviance_residuals: Array
    pearson_residuals: Array
    cooks_distance: Array

    __repr__ = describe_fields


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
    require_one_fit(fit, "diagnostics")
    rows, batch = read_again(fit, RowArguments(X, y, weights, frequencies, offset))
    operands = fit._internals, fit.deviance, fit.dispersion, fit.divergent
    run = runner_for_fitted(batch, operands)
    result, totals = run(bind(_diagnose, coefficients=fit._schema.coefficients), *operands)
    if is_concrete(totals):
        require_training_rows(fit, batch, *totals)
    return jax.tree.map(rows.blank_dropped, result)


def _diagnose(
    source: Source,
    fit: Internals,
    deviance: Array,
    dispersion: Array,
    divergent: Array,
    coefficients: CoefficientMap,
) -> tuple[Diagnostics, tuple[Array, Array]]:
    """The diagnostics, and the count and deviance (or else log-likelihood) of the rows."""
    batch, point, xp = source.whole(), fit.point, source.backend.xp
    weights, spec = batch.weights_or_ones(), Specification(coefficients, fit.penalty)
    objective = Objective(source, spec, weights.sum(), fit.free)
    root, rank, _ = invert_information(objective, point, may_be_singular=divergent.any())
    view, z = point.on(batch)
    used, prior = weights != 0, batch.prior_weights()
    sign, pearson, leverage, influence = view.batch.map_rows(_of_row, z, view.spread(root), prior)

    def misfit(with_deviance: bool) -> Array:
        rows = row_measures(batch, point, with_deviance)
        values = rows.deviance if with_deviance else rows.log_prob
        return weights * np.nan if values is None else values

    known, has_deviance = batch.likelihood._has_deviance, ~xp.isnan(deviance)
    if known is None:
        misfits = source.backend.cond(has_deviance, lambda: misfit(True), lambda: misfit(False))
    else:
        misfits = misfit(known)
    misfits = xp.where(used, misfits, 0)
    per_row = (
        leverage,
        sign * xp.sqrt(xp.where(has_deviance, prior * misfits, np.nan)),
        xp.sqrt(prior) * pearson,
        influence / (rank * dispersion),
    )
    # `view` has zeroed huge values in rows of weight zero. Those rows are still to be predicted.
    view, z = point.on(batch.replace(weights=None, frequencies=None))
    fitted = xp.moveaxis(view.batch.map_rows(predictions, z)[0], -1, 0)
    result = Diagnostics(fitted, *(xp.where(used, values, 0) for values in per_row))
    return result, (batch.repeats().sum(), batch.sum(misfits)[0])


def _of_row(
    likelihood: Likelihood, z: Array, spread: Array, prior: Array, y: Array
) -> tuple[Array, Array, Array, Array]:
    """The residual's sign, Pearson's residual, the leverage, and Cook's distance before scaling."""
    row, size = derivatives(likelihood, z, y), len(spread)
    residual, hat = row.residual[:size], prior * matmul(row.expected[:size, :size], spread)
    remainder, sign = jnp.eye(size, dtype=z.dtype) - hat, jnp.ones_like(z[0])
    if len(z) == 1:
        slope = jax.jvp(likelihood._natural_params, (z,), (jnp.ones_like(z),))[1]
        sign = -jnp.sign(residual[0]) * jnp.sign(total(slope))
    if size == 1:
        determinant, shift = remainder[0, 0], prior * residual / remainder[0]
    else:
        determinant = jnp.linalg.det(remainder)
        shift = jnp.linalg.solve(remainder, prior * residual)
    influence = total(shift[:, None] * spread * shift[None])
    influence = jnp.where(determinant > 256 * epsilon(z), influence, jnp.nan)
    # A row's observed information is no variance: it depends on `y`, and may be negative.
    known = 1 if likelihood._has_information else jnp.nan
    if (moments := likelihood._moments(z, y)) is None:
        pearson = known * sign * jnp.sqrt(pearson_square(likelihood, z, y))
    else:
        pearson = moments[0] / jnp.sqrt(moments[1])
    return sign, pearson, known * jnp.trace(hat), influence
