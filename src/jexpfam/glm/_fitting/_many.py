"""`glm.fit_many`: many responses on one design."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jexpfam.core._family import Family, Shape
from jexpfam.core._rows import check_weights
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._design import check_design, column_names
from jexpfam.glm._data._inputs import read_design
from jexpfam.glm._data._layouts import Dense, Design
from jexpfam.glm._fitting._fit import finish, is_eager, read_model, report_fit, warn_if_rounded
from jexpfam.glm._fitting._lanes import fit_lanes
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._responses._response import Response, as_response, with_response_args
from jexpfam.numerics._arrays import Data, as_numbers
from jexpfam.numerics._status import is_concrete

# The most entries in the table of the rows' outer products.
_MAX_OUTER_PRODUCTS = 1 << 24


def fit_many(
    response: Response | Family,
    X: Any,
    Y: Data,
    *,
    intercept: bool = True,
    weights: Data | None = None,
    frequencies: Data | None = None,
    offset: Data | None = None,
    l1: Data | None = None,
    l2: Data | None = None,
    init: Data | None = None,
    cov_type: str | None = "model",
    firth: bool = False,
    max_steps: int = 200,
) -> Fit:
    """Fit the same model to each of `G` responses, such as genes, neurons or voxels.

    Responses are fitted in chunks, so working memory does not grow with `G`. One that is invalid or
    has no optimum gets its own `status` and leaves the others alone; the call warns once. `Y` may
    be sharded over its first axis. The other arguments are those of `fit`.

    Args:
        response: A `Response` or a `Family`. Its `args` broadcast to `(G, N)`, so one value for
            each response has shape `(G, 1)`. An estimated `θ` is estimated for each response.
        X: The design that all responses share, of shape `(N, D)`.
        Y: Shape `(G, N) + event_shape`.
        weights: Shape `(N,)` or `(G, N)`.
        frequencies: Shape `(N,)` or `(G, N)`.
        offset: Shape `(N,)` or `(G, N)`, followed by `K` for `K` predictors.

    Returns:
        A `Fit` whose arrays have a leading axis of length `G`.

    Examples:
        >>> from jexpfam import glm
        >>> fits = glm.fit_many(glm.poisson(), [[0], [0], [1], [1]], [[1, 3, 5, 7], [2, 2, 1, 1]])
        >>> fits.params.shape
        (2, 2)
    """
    response = as_response(response)
    design, layout = read_design(response, X, intercept)
    warn_if_rounded(X)
    Y, num_rows = as_numbers("Y", Y), design.shape[0]
    rows = (num_rows, *response.family.event_shape)
    if np.shape(Y)[1:] != rows or len(Y) == 0:
        raise ValueError(
            f"`Y` must have shape (G, {', '.join(map(str, rows))}), a response to a row with an "
            f"entry for each row of `X`, but it has shape {np.shape(Y)}."
        )
    if cov_type == "cluster":
        raise ValueError('`fit_many` has no `cov_type="cluster"`. Use `jax.vmap` over `glm.fit`.')
    weights, frequencies, offset = (
        _read_rows(name, value, len(Y), shape)
        for name, value, shape in (
            ("weights", weights, (num_rows,)),
            ("frequencies", frequencies, (num_rows,)),
            ("offset", offset, (num_rows, *layout.predictor_shape)),
        )
    )
    offset = None if offset is None else offset.reshape(len(offset), num_rows, -1)
    batch = Batch(
        _lift_args(response, len(Y), num_rows), _shared(design), Y, weights, frequencies, offset
    )
    _check_shared(batch)
    model = read_model(batch, layout, l1, l2, init, cov_type, firth, max_steps)
    model = dataclasses.replace(model, differentiable=not is_eager(batch, model))

    fits = fit_lanes(batch, model)
    fits = finish(fits, fits.response, column_names(X))
    if is_concrete(fits.status, fits.aliased) and fits.status.is_fully_addressable:
        report_fit(fits, "glm.fit_many")
    return fits


def _read_rows(name: str, value: Data | None, count: int, shape: Shape) -> Any:
    """Per-row values with a leading axis of responses, of length 1 if they share them."""
    if value is None:
        return None
    value = as_numbers(name, value)
    if np.shape(value) not in (shape, (count, *shape), (1, *shape)):
        raise ValueError(
            f"`{name}` must have shape {shape} or {(count, *shape)}, not {value.shape}."
        )
    return value[None] if value.shape == shape else value


def _lift_args(response: Response, count: int, num_rows: int) -> Response:
    """Give each of `args` an axis of responses, and an axis of rows only if it varies by row."""
    args = []
    for arg, ndim in zip(response.family.args, response.family.arg_ndims, strict=True):
        arg = arg if isinstance(arg, Array) else np.asarray(arg)
        batch, value = arg.shape[: arg.ndim - ndim], arg.shape[arg.ndim - ndim :]
        lanes, rows = (1, 1, *batch)[-2:]
        if len(batch) > 2 or lanes not in (1, count) or rows not in (1, num_rows):
            raise ValueError(
                f"The response's fixed quantities have batch shape {batch}, which must broadcast "
                f"to {(count, num_rows)}. One value for each response has shape ({count}, 1)."
            )
        args.append(arg.reshape(lanes, *([rows] if rows > 1 else []), *value))
    return with_response_args(response, args)


def _shared(design: Design) -> Design:
    rows, columns = design.shape
    if design._num_dense < columns or rows * (columns + 1) ** 2 > 2 * _MAX_OUTER_PRODUCTS:
        return design
    return Dense(design.rows if isinstance(design, Dense) else design._dense(), shared=True)


def _check_shared(batch: Batch) -> None:
    """A fault in what all responses share is the caller's, not one member's."""
    used = np.ones(batch.design.shape[0], bool)
    for name, weights in (("weights", batch.weights), ("frequencies", batch.frequencies)):
        if weights is not None and (len(weights) > 1 or not is_concrete(weights)):
            return
        if weights is not None:
            check_weights(weights[0], name)
            used &= np.asarray(weights[0]) != 0
    check_design(batch.design, used)
