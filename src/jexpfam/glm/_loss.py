"""The batched log-loss and its gradient: the core that training loops call."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jexpfam.core._family import Family
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._inputs import explain_invalid, read_batch, read_params
from jexpfam.glm._data._layouts import Design
from jexpfam.glm._data._names import Names, columns_of
from jexpfam.glm._data._running import holds_doubles, in_working_dtype, on_rows_in_double
from jexpfam.glm._data._sources import TracedRows
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._response import as_likelihood
from jexpfam.glm._solving._basis import View
from jexpfam.numerics._arrays import Data, nan_unless
from jexpfam.numerics._labels import by_name
from jexpfam.numerics._sizes import MIN_FUSED_ENTRIES
from jexpfam.numerics.tracing._double import compiled
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._lanes import with_lane_count
from jexpfam.numerics.tracing._sharding import with_auto_axes
from jexpfam.numerics.tracing._static import bind

_PROBED_ROWS, _LARGE_TERM = 16, 100.0


class _Options(NamedTuple):
    coefficients: CoefficientMap
    base_measure: bool


def log_loss(
    response: Likelihood | Family,
    params: Data,
    X: Any,
    y: Data,
    *,
    intercept: bool = True,
    weights: Data | None = None,
    offset: Data | None = None,
    dispersion: Data = 1.0,
    auxiliary: Data | None = None,
    base_measure: bool = True,
) -> Array:
    """`Σ w·(−log p(y | x)) / Σ w`, a scalar. `jax.grad` of it takes the tuned path too.

    Args:
        response: A `Response` or a `Likelihood`, or a `Family` for its canonical link.
        params: Shape `(1 + D,)`, or `(1 + D, K)` for `K` predictors; the intercept comes first.
        X: As in `fit`. For repeated calls, prepare it once with `design`.
        y: Shape `(N,) + event_shape`.
        intercept: Whether `params` starts with an intercept.
        weights: Shape `(N,)`. A row of weight zero is ignored, whatever it holds.
        offset: As in `fit`.
        dispersion: `φ`, for a response that has one.
        auxiliary: What a fit would estimate as `Fit.auxiliary`, such as a negative binomial's `θ`.
        base_measure: `False` drops the terms that do not depend on `params`, which training does
            not need. With them, a response with no density gives the mean deviance over `2φ`.

    Raises:
        ValueError: Outside `jit`, for invalid data. Inside, they give NaN or `inf`.

    Examples:
        >>> from jexpfam import glm
        >>> float(glm.log_loss(glm.binomial(), [0.0, 0.0], [[1.0], [2.0]], [0, 1]))
        0.693147
    """
    options = intercept, weights, offset, dispersion, auxiliary, base_measure
    return _read_and_run(response, params, X, y, *options, gradient=False)[0]


def log_loss_and_grad(
    response: Likelihood | Family,
    params: Data,
    X: Any,
    y: Data,
    *,
    intercept: bool = True,
    weights: Data | None = None,
    offset: Data | None = None,
    dispersion: Data = 1.0,
    auxiliary: Data | None = None,
    base_measure: bool = True,
) -> tuple[Array, Array]:
    """`log_loss`, and its gradient with the shape of `params`, from one pass over a `design`.

    For the canonical link the gradient is `Σ w x (μ − s(y)) / (φ Σ w)`. See `log_loss` for the
    arguments.
    """
    options = intercept, weights, offset, dispersion, auxiliary, base_measure
    return _read_and_run(response, params, X, y, *options, gradient=True)


def _read_and_run(
    response: Likelihood | Family,
    params: Data,
    X: Any,
    y: Data,
    intercept: bool,
    weights: Data | None,
    offset: Data | None,
    dispersion: Data,
    auxiliary: Data | None,
    base_measure: bool,
    gradient: bool,
) -> tuple[Array, Any]:
    response = _with_auxiliary(as_likelihood(response), auxiliary)
    if np.ndim(dispersion):
        raise ValueError("`dispersion` must be one number. For one per row, use `weights`.")
    if is_concrete(dispersion) and float(dispersion) != 1:
        if not response.estimate_dispersion:
            raise ValueError(f"`dispersion` must be 1 for {response}, which has none to set.")
        if not 0 < float(dispersion) < np.inf:
            raise ValueError(f"`dispersion` must be positive and finite, not {dispersion}.")
    batch, coefficients = read_batch(response, X, y, intercept, weights, None, offset)
    names = Names(coefficients, columns_of(X), response._predictor_names)
    params = read_params("params", params, names)
    options = _Options(coefficients, bool(base_measure))
    run = bind(_run, options=options, gradient=gradient)
    if holds_doubles(params) and _needs_double(batch.design, coefficients.from_params(params)):
        value, slope = on_rows_in_double(run, batch, params, dispersion)
    else:
        value, slope = compiled(run)(batch, params, dispersion)
    if is_concrete(value, batch) and not np.isfinite(value):
        explain_invalid(batch)
    return value, slope


def _needs_double(design: Design, beta: Array) -> bool:
    """Float64 rows do. A prepared design stays fast, unless its terms are large and may cancel."""
    if design._unrounded is None:
        return holds_doubles(design)
    rows = np.asarray(design._unrounded._dense()[:_PROBED_ROWS, :, None])
    return bool((abs(rows * beta[1 : 1 + rows.shape[1]]) > _LARGE_TERM).any())


def _with_auxiliary(likelihood: Likelihood, auxiliary: Data | None) -> Likelihood:
    if not likelihood._auxiliary:
        if auxiliary is not None:
            raise ValueError(f"{likelihood} estimates nothing auxiliary, so leave `auxiliary` out.")
        return likelihood
    own = likelihood._args[-1]
    if auxiliary is None:
        if is_concrete(own) and np.isnan(own).any():
            raise ValueError(
                f"{likelihood} estimates {', '.join(likelihood._auxiliary.names)}. Pass that as "
                "`auxiliary`, or use `fit.response`."
            )
        return likelihood
    auxiliary = by_name("auxiliary", auxiliary, likelihood._auxiliary.names, are_given=False)
    auxiliary = ranges.require("auxiliary", auxiliary, likelihood._auxiliary.allowed)
    if np.ndim(own) and np.shape(auxiliary) != np.shape(own):
        raise ValueError(f"`auxiliary` must have shape {np.shape(own)}, not {np.shape(auxiliary)}.")
    return likelihood._with_last_arg(auxiliary)


def _sums(batch: Batch, beta: Array, dispersion: Array, base_measure: bool, gradient: bool) -> Any:
    def of_row(response: Likelihood, z: Array, y: Array) -> tuple[Array, Array]:
        """The loss, and its gradient in `z` at dispersion 1."""
        (value, _), residual = jax.value_and_grad(response._loss, has_aux=True)(z, y)
        if not base_measure:
            value = value / dispersion if response.estimate_dispersion else value
        elif not response.estimate_dispersion:
            value = -response._log_prob(z, y)
        else:
            value = response._deviance(z, y) / (2 * dispersion)
            if response._saturated_log_density is not None:
                value -= response._saturated_log_density(y, dispersion)
        return jnp.where(response._is_valid(y), value, jnp.inf), residual

    view = View(batch)
    values, residuals = batch.map_rows(of_row, view.predictor(beta))
    return *batch.sum(values), view.pull_back(batch.weigh(residuals)) if gradient else None


def _evaluate(
    options: _Options, batch: Batch, params: Array, dispersion: Array, gradient: bool, fused: bool
) -> tuple[Array, Any]:
    coefficients, weights = options.coefficients, batch.weights
    sums = bind(_sums, base_measure=options.base_measure, gradient=gradient)
    operands = coefficients.from_params(params), dispersion
    if fused:

        def in_blocks(lanes: int, batch: Batch, *operands: Array) -> Any:
            return TracedRows(batch, lanes * coefficients.shape[1]).total(sums, *operands)

        value, slope = with_lane_count(in_blocks)(batch, *operands)
    else:
        value, slope = sums(batch, *operands)
    total = len(batch.y) if weights is None else nan_unless(jnp.all(weights >= 0), jnp.sum(weights))
    if gradient:
        scale = total * dispersion if batch.likelihood.estimate_dispersion else total
        slope = coefficients.to_params(slope) / scale
    return value / total, slope


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused_loss(options: _Options, params: Array, data: tuple[Batch, Array]) -> Array:
    return _evaluate(options, data[0], params, data[1], gradient=False, fused=True)[0]


@functools.partial(_fused_loss.defjvp, symbolic_zeros=True)
def _fused_loss_jvp(options: _Options, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The fused gradient, if only `params` move. Autodiff of the loop would store every block."""
    leaves, structure = jax.tree.flatten(primals)
    dots = jax.tree.leaves(tangents)
    moved = {i: dot for i, dot in enumerate(dots) if not isinstance(dot, SymbolicZero)}
    if set(moved) == {0}:
        params, (batch, dispersion) = primals
        value, gradient = _evaluate(options, batch, params, dispersion, gradient=True, fused=True)
        return value, jnp.sum(gradient * moved[0])

    def plain(changed: dict[int, Array]) -> Array:
        params, (batch, dispersion) = jax.tree.unflatten(
            structure, [changed.get(*item) for item in enumerate(leaves)]
        )
        return _evaluate(options, batch, params, dispersion, gradient=False, fused=False)[0]

    return jax.jvp(plain, ({i: leaves[i] for i in moved},), (moved,))


def _run(*inputs: Any, options: _Options, gradient: bool) -> tuple[Array, Any]:
    def run(batch: Batch, *numbers: Array) -> tuple[Array, Any]:
        params, dispersion = (jnp.asarray(values, batch.design.dtype) for values in numbers)
        batch = in_working_dtype(batch)
        if gradient or np.prod(batch.design.shape) < MIN_FUSED_ENTRIES:
            return _evaluate(options, batch, params, dispersion, gradient, fused=gradient)
        return _fused_loss(options, params, (batch, dispersion)), None

    return with_auto_axes(run)(*inputs)
