"""Predictions from coefficients, and their confidence intervals."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core.inputs._rows import check_finite
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._design import check_design
from jexpfam.glm._data._inputs import read_design, read_offset, read_params, with_row_args
from jexpfam.glm._data._layouts import Design
from jexpfam.glm._data._names import Names, columns_of
from jexpfam.glm._data._running import Runner, is_on_host, runner_for_fitted
from jexpfam.glm._inference._estimates import Internals
from jexpfam.glm._inference._tails import critical_value
from jexpfam.glm._responses._calculus import extend, mean_at, predictions
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._response import as_likelihood
from jexpfam.glm._solving._basis import View
from jexpfam.numerics._arrays import Data, epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._labels import require_aligned
from jexpfam.numerics._linalg import total
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import bind

_KINDS = ("response", "natural_params", "linear")


def predict(
    response: Likelihood | Family,
    params: Data,
    X: Any,
    *,
    intercept: bool = True,
    offset: Data | None = None,
    kind: str = "response",
) -> Array:
    """Predict from `z = params[0] + X @ params[1:] + offset`, with the rows on the leading axis.

    Args:
        response: A `Response` or a `Likelihood`, or a `Family` for its canonical link.
        params: Shape `(1 + D,)`, or `(1 + D, K)` for `K` predictors; the intercept comes first.
        X: As in `fit`.
        intercept: Whether `params` starts with an intercept.
        offset: As in `fit`.
        kind: `"response"` is `E[y]` for a ready-made response (a probability for the binomial, and
            one per class for softmax) and `E[s(y)]` otherwise. `"natural_params"` is `η`, NaN
            outside the domain, and `"linear"` is `z`.

    Examples:
        >>> from jexpfam import glm
        >>> glm.predict(glm.binomial(), [0.0, 1.0], [[0.0]]).tolist()
        [0.5]
    """
    likelihood = as_likelihood(response)
    design, coefficients = read_design(likelihood, X, intercept)
    labelled = likelihood if reads_args(likelihood, kind) else None
    require_aligned(X=X, offset=offset, response=labelled)
    names = Names(coefficients, columns_of(X), likelihood._predictor_names)
    params = read_params("params", params, names)
    result = predict_rows(likelihood, coefficients, params, design, offset, kind)
    explain_non_finite(result, design, offset)
    return result


def predict_rows(
    likelihood: Likelihood,
    coefficients: CoefficientMap,
    params: Array,
    design: Design,
    offset: Data | None,
    kind: str,
) -> Array:
    """`predict`, for arguments that are already read."""
    run = runner_for_new_rows(likelihood, design, offset, kind, params)
    return run.by_row(bind(_predictions, coefficients=coefficients, kind=kind), params)


def runner_for_new_rows(
    likelihood: Likelihood,
    design: Design,
    offset: Data | None,
    kind: str,
    operands: Any,
) -> Runner:
    """For rows with no `y`, and with only the `args` that a prediction of this kind needs."""
    count = design.shape[0]
    offset = read_offset(likelihood, offset, count)
    if reads_args(likelihood, kind):
        likelihood = with_row_args(likelihood, count)
    elif is_on_host(likelihood, design, offset, operands):
        # The values are not read. Keeping one for each row reuses the kernel that the fit compiled.
        likelihood = likelihood._map_row_args(
            lambda arg: np.broadcast_to(np.asarray(arg)[0], (count, *np.shape(arg)[1:]))
        )
    else:
        likelihood = likelihood._map_row_args(lambda arg: arg[0])
    batch = Batch(likelihood, design, np.zeros((count, 0)), offset=offset)  # type: ignore[arg-type]
    return runner_for_fitted(batch, operands, _as_it_is)


def reads_args(likelihood: Likelihood, kind: str) -> bool:
    """Whether this kind of prediction depends on per-row `args`."""
    if kind not in _KINDS:
        raise ValueError(f"`kind` must be one of {_KINDS}, not {kind!r}.")
    return kind != "linear" and likelihood._needs_row_args(kind)


def _as_it_is(batch: Batch) -> Batch:
    return batch


def with_blank_outcomes(batch: Batch, z: Array) -> Batch:
    """Give new rows the `y` that `map_rows` needs: zeros, made from `z` to get its sharding."""
    xp, shape = batch.backend.xp, batch.likelihood._event_shape or ()
    blank = xp.zeros_like(z[0])[(slice(None),) + (None,) * len(shape)]
    return batch.replace(y=blank + xp.zeros((1, *shape), z.dtype) if shape else blank)


def _predictions(batch: Batch, params: Array, coefficients: CoefficientMap, kind: str) -> Array:
    xp = batch.backend.xp
    z = View(batch).predictor(coefficients.from_params(xp.asarray(params, batch.y.dtype)))
    if kind == "linear":
        return z.T.reshape(-1, *coefficients.predictor_shape)
    mean, natural = with_blank_outcomes(batch, z).map_rows(predictions, z)
    return xp.moveaxis(mean if kind == "response" else natural, -1, 0)


def explain_non_finite(result: Array, design: Design, offset: Any) -> None:
    """Blame concrete rows for predictions that are not finite, if they are at fault."""
    xp = backend_of(result).xp
    if not is_concrete(result, offset) or xp.isfinite(result).all():
        return
    check_design(design)
    if offset is not None:
        check_finite("offset", np.asarray(offset))


def prediction_intervals(batch: Batch, fit: Internals, df: Any, tail: Array, kind: str) -> Array:
    """Lower and upper limits, on the last axis."""
    assert fit.covariance is not None
    xp, (view, z) = batch.backend.xp, fit.point.on(batch)
    if kind == "linear" and not batch.likelihood._has_intercept:  # it has no intercept to shift
        uncentred = dataclasses.replace(fit.point.basis, centre=0 * fit.point.basis.centre)
        view, z = fit.point.replace(basis=uncentred).on(batch)
    # The covariance is used as it is, since a robust one may have no Cholesky root.
    spread = view.spread(fit.covariance, xp.eye(len(fit.covariance), dtype=z.dtype))
    spread = critical_value(tail, df) ** 2 * spread
    if kind == "linear":
        reach = xp.sqrt(xp.maximum(xp.diagonal(spread)[:, : len(z)], 0))
        limits = xp.stack([z.T - reach, z.T + reach], axis=-1)
        return limits.reshape(-1, *batch.likelihood.predictor_shape, 2)
    one_row = _through_link if len(spread) == 1 else _delta_method
    return xp.moveaxis(with_blank_outcomes(view.batch, z).map_rows(one_row, z, spread), -1, 0)


def _delta_method(likelihood: Likelihood, z: Array, spread: Array, _: Any) -> Array:
    mean, values = functools.partial(mean_at, likelihood), extend(likelihood, z)[: len(spread)]
    slopes = jax.jacfwd(mean)(values)
    products = slopes[..., None] * slopes[..., None, :]
    variance = jnp.sum(products * jnp.broadcast_to(spread, products.shape), axis=(-2, -1))
    half_width = jnp.sqrt(jnp.maximum(variance, 0))
    return jnp.stack([mean(values) - half_width, mean(values) + half_width], axis=-1)


def _through_link(likelihood: Likelihood, z: Array, spread: Array, _: Any) -> Array:
    """Map the interval of the one predictor, cut where it leaves the link's range."""
    centre, slope = jax.jvp(likelihood._mean, (z,), (jnp.ones_like(z),))
    reach = jnp.sqrt(jnp.maximum(spread[0], 0)) * jnp.where(total(slope) < 0, -1, 1)

    def limit(side: Array) -> Array:
        share = _valid_share(*jax.lax.stop_gradient((likelihood, z, side * reach, centre, side)))
        value = likelihood._mean(z + share * side * reach)
        at_pole = (share < 1) & (jnp.abs(value) * epsilon(z) ** 0.5 > jnp.abs(centre))
        return jnp.where(at_pole, side * jnp.inf, value)

    return jax.vmap(limit, out_axes=-1)(jnp.array([-1, 1], z.dtype))


def _valid_share(
    likelihood: Likelihood, z: Array, step: Array, centre: Array, side: Array
) -> Array:
    """The share of `step` over which the mean stays valid and on its `side`; NaN if none is."""
    eps = epsilon(z)

    def is_valid(share: Array) -> Array:
        moved = z + share * step
        in_order = side * (likelihood._mean(moved) - centre) >= -8 * eps * jnp.abs(centre)
        return jnp.all(in_order) & ~jnp.any(jnp.isnan(likelihood._natural_params(moved)))

    def bisect(state: tuple[Array, Array]) -> tuple[Array, Array]:
        share, gap = state
        return jnp.where(is_valid(share + gap), share + gap, share), gap / 2

    whole = is_valid(jnp.ones((), z.dtype))
    start = whole.astype(z.dtype), jnp.where(whole, 0, 0.5).astype(z.dtype)
    share = jax.lax.while_loop(lambda state: state[1] > 4 * eps, bisect, start)[0]
    return jnp.where(share > 0, share, jnp.nan)
