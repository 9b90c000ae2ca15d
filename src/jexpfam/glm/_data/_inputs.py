"""Reading a GLM's arguments as users hold them, and saying what is wrong with them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jexpfam.core import _ranges as ranges
from jexpfam.core._family import Family
from jexpfam.core._rows import (
    as_weights,
    check_finite,
    check_observations,
    check_weights,
    count_rows,
)
from jexpfam.glm._data._batch import Batch, per_row_args
from jexpfam.glm._data._design import as_design, check_design
from jexpfam.glm._data._layouts import Dense, Design
from jexpfam.glm._data._model import Layout
from jexpfam.glm._data._structured import Coded
from jexpfam.glm._responses import _row
from jexpfam.glm._responses._response import (
    Response,
    as_response,
    num_predictors,
    with_response_args,
)
from jexpfam.numerics._arrays import Data, as_numbers, cast, require_aligned
from jexpfam.numerics._sharding import is_sharded
from jexpfam.numerics._status import is_concrete


def read_design(response: Response, X: Any, intercept: bool) -> tuple[Design, Layout]:
    """One design, or a tuple with one for each predictor, which are set side by side."""
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(
            f"`intercept` must be True or False, and static under `jit`; not {intercept!r}."
        )
    if (
        isinstance(X, tuple)
        and X
        and all(np.ndim(part) == 2 or isinstance(part, Design) for part in X)
    ):
        if len(X) != num_predictors(response):
            raise ValueError(
                f"`X` holds {len(X)} designs, but {response} has {num_predictors(response)} "
                "predictors. Give one design for each, or one for all."
            )
        parts = [as_design(part, f"X[{index}]") for index, part in enumerate(X)]
        if len({part.shape[0] for part in parts}) > 1 or any(
            p._num_dense < p.shape[1] for p in parts
        ):
            shapes = [part.shape for part in parts]
            raise ValueError(f"The designs in `X` must be dense and have the same rows: {shapes}.")
        design = as_design(jnp.concatenate([part._dense() for part in parts], axis=1))
        widths = tuple(part.shape[1] for part in parts)
    else:
        design = as_design(X)
        widths = (design.shape[1],)
    if not intercept and not all(widths):
        raise ValueError("`X` has no columns and `intercept` is False, so there is no model.")
    return design, Layout(bool(intercept), widths, response.predictor_shape)


def read_offset(offset: Data | None, num_rows: int, layout: Layout) -> Any:
    """`None`, or numbers of shape `(N, K)`."""
    if offset is None:
        return None
    offset, wanted = as_numbers("offset", offset), (num_rows, *layout.predictor_shape)
    if np.shape(offset) != wanted:
        raise ValueError(f"`offset` must have shape {wanted}, not {np.shape(offset)}.")
    return offset.reshape(num_rows, -1)


def read_params(name: str, params: Data, layout: Layout) -> Any:
    """Numbers in the shape of the coefficients."""
    if hasattr(params, "params"):
        raise TypeError(f"`{name}` must be an array of coefficients. Pass the fit's `params`.")
    params = as_numbers(name, params)
    if np.shape(params) != layout.params_shape:
        rows = "the intercept and then a row" if layout.intercept else "a row"
        raise ValueError(
            f"`{name}` has shape {np.shape(params)}, but `X` and the response call for "
            f"{layout.params_shape}: {rows} for each of the {max(layout.widths)} columns of `X`."
        )
    return params


def read_penalty(name: str, penalty: Data | None, layout: Layout) -> Any:
    """`None`, or numbers that broadcast to `(D, K)`."""
    if penalty is None:
        return None
    penalty = as_numbers(name, penalty)
    shape = (max(layout.widths), *layout.predictor_shape)
    if np.shape(penalty) not in ((), shape[:1], shape):
        raise ValueError(
            f"`{name}` must be one number or have the shape of `coef`, {shape}, "
            f"not {np.shape(penalty)}. The intercept is never penalised."
        )
    if is_concrete(penalty):
        penalty = np.asarray(penalty, float)
        if not np.all((penalty >= 0) & np.isfinite(penalty)):
            ranges.require(name, penalty, ranges.NON_NEGATIVE)
    return penalty.reshape(shape[0], -1) if np.ndim(penalty) else penalty


def with_row_args(response: Response, num_rows: int) -> Response:
    """Check that `args` are shared or one per row, and drop a leading axis of length 1."""
    family = response.family
    if not any(per_row_args(response)):
        return response
    if family.batch_shape not in ((1,), (num_rows,)):
        raise ValueError(
            f"The response's fixed quantities (such as `trials`) have batch shape "
            f"{family.batch_shape}, but `X` has {num_rows} rows. Give one value, or one per row; "
            "`Fit.predict` takes those of new rows as `response=`."
        )
    rows = zip(family.args, per_row_args(response), strict=True)
    return with_response_args(
        response, [arg[0] if own and len(arg) == 1 else arg for arg, own in rows]
    )


def read_batch(
    response: Response | Family,
    X: Any,
    y: Data,
    intercept: bool,
    weights: Data | None = None,
    frequencies: Data | None = None,
    offset: Data | None = None,
) -> tuple[Batch, Layout]:
    """Check the shapes. Nothing is moved to a device, and values are checked by the solver."""
    response = as_response(response)
    require_aligned(X=X, y=y, weights=weights, frequencies=frequencies, offset=offset)
    design, layout = read_design(response, X, intercept)
    y, num_rows = as_numbers("y", y), design.shape[0]
    if np.shape(y)[:1] not in ((), (num_rows,)):
        raise ValueError(f"`X` has {num_rows} rows, but `y` has shape {np.shape(y)}.")
    response = with_row_args(response, num_rows)
    count_rows(response.family, "y", y)
    if is_sharded(y):
        design = _as_sharded(design)
    weights, frequencies = (
        as_weights(weights, num_rows),
        as_weights(frequencies, num_rows, "frequencies"),
    )
    return Batch(
        response, design, y, weights, frequencies, read_offset(offset, num_rows, layout)
    ), layout


def _as_sharded(design: Design) -> Design:
    if isinstance(design, Coded):
        return dataclasses.replace(
            design, columns=dataclasses.replace(design.columns, sharded=True)
        )
    return dataclasses.replace(design, sharded=True) if isinstance(design, Dense) else design


def in_working_dtype(batch: Batch) -> Batch:
    """Cast everything but the clusters to the dtype of the design."""
    fields = {
        name: getattr(batch, name) for name in ("response", "y", "weights", "frequencies", "offset")
    }
    return dataclasses.replace(batch, **jax.tree.map(lambda v: cast(v, batch.design.dtype), fields))


def for_fitting(batch: Batch) -> Batch:
    """`in_working_dtype`, ignoring rows that leave nothing to chance, such as zero trials."""
    batch = in_working_dtype(batch)
    if not any(per_row_args(batch.response)):
        return batch
    frozen = jax.lax.stop_gradient(batch)
    empty = ~frozen.map_rows(_row.is_informative)
    # A bad `y` there must still show, but not in the weights, which fits under `vmap` share.
    hides_fault = jnp.any(empty & ~frozen.map_rows(_row.is_valid) & (batch.weights_or_ones() != 0))
    kept = (~empty).astype(batch.design.dtype)
    frequencies = kept if batch.frequencies is None else kept * batch.frequencies
    return dataclasses.replace(
        batch, y=jnp.where(hides_fault, jnp.nan, batch.y), frequencies=frequencies
    )


def explain_invalid(batch: Batch) -> None:
    """Raise with the first bad row of concrete data, if there is one."""
    used = np.ones(len(batch.y), bool)
    for name, weights in (("weights", batch.weights), ("frequencies", batch.frequencies)):
        check_weights(weights, name)
        used &= True if weights is None else np.asarray(weights) != 0
    if not used.any():
        raise ValueError("Every row has a zero in `weights` or `frequencies`, so there is no data.")
    check_design(batch.design, used)
    if batch.offset is not None:
        check_finite("offset", np.squeeze(batch.offset) if len(used) > 1 else batch.offset, used)
    response = batch.response
    if response._recipe.estimates_arg:
        response = with_response_args(response, [1.0])
    try:
        check_observations(response.family, "y", batch.y, used)
    except ValueError as error:
        advice = response._recipe.advice if "support" in str(error) else ""
        raise ValueError(f"{error} {advice}".strip()) from None
