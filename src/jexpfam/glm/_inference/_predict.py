"""Predictions from coefficients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.core._family import Family
from jexpfam.core._rows import check_finite
from jexpfam.glm._data._batch import per_row_args
from jexpfam.glm._data._design import check_design
from jexpfam.glm._data._inputs import read_design, read_offset, read_params, with_row_args
from jexpfam.glm._data._layouts import Design
from jexpfam.glm._data._model import Layout
from jexpfam.glm._responses import _row
from jexpfam.glm._responses._response import Response, as_response, with_response_args
from jexpfam.numerics._arrays import Data, cast, nan_unless
from jexpfam.numerics._status import is_concrete

_KINDS = ("response", "natural_params", "linear")


def predict(
    response: Response | Family,
    params: Data,
    X: Any,
    *,
    intercept: bool = True,
    offset: Data | None = None,
    kind: str = "response",
) -> Array:
    """Predict from `z = params[0] + X @ params[1:] + offset`, with the rows on the leading axis.

    Args:
        response: A `Response`, or a `Family` for its canonical link.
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
    response = as_response(response)
    design, layout = read_design(response, X, intercept)
    params, offset = (
        read_params("params", params, layout),
        read_offset(offset, design.shape[0], layout),
    )
    response = response_for(response, kind, design.shape[0])
    result = _predict(response, params, design, offset, layout, kind)
    if is_concrete(result, offset) and not _is_finite(result):
        check_design(design)
        if offset is not None:
            check_finite("offset", offset)
    return result


def response_for(response: Response, kind: str, num_rows: int) -> Response:
    """The response with the `args` that a prediction of this kind needs, and no others."""
    if kind not in _KINDS:
        raise ValueError(f"`kind` must be one of {_KINDS}, not {kind!r}.")
    is_free = response._recipe.mean is not None or response.link is not None
    # The log odds of a binomial do not depend on its trials either.
    if kind == "linear" or (
        is_free if kind == "response" else response._recipe.recentre is not None
    ):
        rows = zip(response.family.args, per_row_args(response), strict=True)
        return with_response_args(response, [arg[0] if own else arg for arg, own in rows])
    return with_row_args(response, num_rows)


def from_linear(response: Response, z: Array, kind: str) -> Array:
    """Predictions of one kind from linear predictors of shape `(K, N)`."""

    def one_row(args: Any, z: Array) -> Array:
        row = with_response_args(response, [cast(arg, z.dtype) for arg in args])
        if kind == "linear":
            return z.reshape(row.predictor_shape)
        if kind == "response":
            return _row.mean(row, z)
        eta = _row.natural(row, z)
        return nan_unless(_single.in_domain(row.family, eta), eta)

    axes = tuple(0 if own else None for own in per_row_args(response))
    with jax.default_matmul_precision("highest"):
        return jax.vmap(one_row, (axes, 1))(response.family.args, z)


@jax.jit(static_argnums=(4, 5))
def _predict(
    response: Response,
    params: Array,
    design: Design,
    offset: Array | None,
    layout: Layout,
    kind: str,
) -> Array:
    beta = layout.from_params(jnp.asarray(params, design.dtype))
    z = design._matvec(beta[1:]) + beta[0][:, None]
    return from_linear(response, z if offset is None else z + offset.T.astype(z.dtype), kind)


@jax.jit
def _is_finite(values: Array) -> Array:
    return jnp.all(jnp.isfinite(values))
