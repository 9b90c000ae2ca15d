"""`glm.fit_many`: many responses on one design."""

from typing import Any

import numpy as np
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core.inputs._rows import check_weights
from jexpfam.glm._data._batch import Batch, member
from jexpfam.glm._data._design import check_design, read_numbers
from jexpfam.glm._data._inputs import offset_as_numbers, read_design, require_aligned_by_response
from jexpfam.glm._data._names import columns_of
from jexpfam.glm._data._running import OnHost, can_fetch, holds_doubles
from jexpfam.glm._fitting._advice import report_fit, warn_if_rounded
from jexpfam.glm._fitting._fit import assemble, read_specification
from jexpfam.glm._fitting._many_routes import fit_responses
from jexpfam.glm._inference._identification import with_probes
from jexpfam.glm._inference._new_rows import Schema
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._response import as_likelihood
from jexpfam.numerics._arrays import Data, Shape
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._labels import row_labels
from jexpfam.numerics.tracing._jax_version import is_concrete


def fit_many(
    response: Likelihood | Family,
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
        response: As in `fit`. Its `args` broadcast to `(G, N)`, so one value for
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
    likelihood = as_likelihood(response)
    batch, schema = read_responses(likelihood, X, Y, intercept, weights, frequencies, offset)
    if cov_type == "cluster":
        raise ValueError('`fit_many` has no `cov_type="cluster"`. Use `jax.vmap` over `glm.fit`.')
    spec = read_specification(likelihood, schema, l1, l2, init, cov_type, firth, max_steps)
    described = fit_responses(batch, spec)
    warn_if_rounded(batch.design, described.fields["params"].dtype)

    def for_each(arg: Any) -> Array:
        return backend_of(arg).xp.broadcast_to(arg, (len(batch.y), *arg.shape[1:]))

    likelihood = batch.likelihood._with_args([for_each(arg) for arg in batch.likelihood._args])
    fits = assemble(described, likelihood, spec, schema)
    vars(fits.response)["_labels"] = row_labels(Y), None  # for offsets that `predict` is given
    if can_fetch(fits.status, fits.aliased):
        report_fit(fits, "glm.fit_many")
        aliased = fits.aliased
        if holds_doubles(fits.params) and aliased.any() and (aliased == aliased[0]).all():
            fits = with_probes(fits, OnHost.of(member(batch, 0)))
    return fits


def read_responses(
    likelihood: Likelihood,
    X: Any,
    Y: Data,
    intercept: bool,
    weights: Any,
    frequencies: Any,
    offset: Any,
) -> tuple[Batch, Schema]:
    """A batch whose arrays, but for the design, have a leading axis of responses or of length 1."""
    per_row = {"weights": weights, "frequencies": frequencies, "offset": offset}
    require_aligned_by_response(likelihood, X, Y=Y, response=likelihood, **per_row)
    design, coefficients = read_design(likelihood, X, intercept)
    Y, num_rows, event = read_numbers("Y", Y), design.shape[0], likelihood._event_shape
    rows = (num_rows, *(np.shape(Y)[2:] if event is None else event))
    if np.shape(Y)[1:] != rows or len(Y) == 0:
        raise ValueError(
            f"`Y` must have shape (G, {', '.join(map(str, rows))}), a response to a row with an "
            f"entry for each row of `X`, but it has shape {np.shape(Y)}."
        )
    weights = _read_rows("weights", weights, len(Y), (num_rows,))
    frequencies = _read_rows("frequencies", frequencies, len(Y), (num_rows,))
    if offset is not None:
        offset = offset_as_numbers(likelihood, offset, num_rows)
        offset = _read_rows("offset", offset, len(Y), (num_rows, *likelihood.predictor_shape))
        offset = offset.reshape(len(offset), num_rows, -1)
    likelihood = likelihood._for_observations("Y", rows) if event is None else likelihood
    batch = Batch(_lift_args(likelihood, len(Y), num_rows), design, Y, weights, frequencies, offset)
    _check_shared(batch)
    num_repeated = 0 if frequencies is None else num_rows
    return batch, Schema(coefficients, offset is not None, columns_of(X), None, num_repeated)


def _read_rows(name: str, value: Data | None, count: int, shape: Shape) -> Any:
    """Per-row values with a leading axis of responses, of length 1 if they share them."""
    if value is None:
        return None
    value = read_numbers(name, value)
    if np.shape(value) not in (shape, (count, *shape), (1, *shape)):
        raise ValueError(
            f"`{name}` must have shape {shape} or {(count, *shape)}, not {value.shape}."
        )
    return value[None] if value.shape == shape else value


def _lift_args(likelihood: Likelihood, count: int, num_rows: int) -> Likelihood:
    """Give each of `args` an axis of responses, and an axis of rows only if it varies by row."""
    args = []
    for arg, ndim in zip(likelihood._args, likelihood._arg_ndims, strict=True):
        arg = arg if isinstance(arg, Array) else np.asarray(arg)
        batch = arg.shape[: arg.ndim - ndim]
        lanes, rows = (1, 1, *batch)[-2:]
        if len(batch) > 2 or lanes not in (1, count) or rows not in (1, num_rows):
            raise ValueError(
                f"The response's fixed quantities have batch shape {batch}, which must broadcast "
                f"to {(count, num_rows)}. One value for each response has shape ({count}, 1)."
            )
        args.append(arg.reshape(lanes, *([rows] if rows > 1 else []), *arg.shape[len(batch) :]))
    return likelihood._with_args(args)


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
