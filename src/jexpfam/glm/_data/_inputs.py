"""Reading a GLM's arguments as users hold them, and saying what is wrong with them."""

import dataclasses
import functools
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jexpfam.core._family import Family
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._rows import as_weights, check_finite, check_weights
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._design import as_design, check_design, read_numbers, split_designs
from jexpfam.glm._data._layouts import Dense, Design
from jexpfam.glm._data._names import Names
from jexpfam.glm._data._running import in_numpy_if_near, is_on_host
from jexpfam.glm._data._structured import Coded
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._response import as_likelihood
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._backend import backend_of, host_precision
from jexpfam.numerics._labels import (
    by_name,
    keep_labels,
    labels_of,
    named_parts,
    require_aligned,
    require_one_order,
    row_labels,
)
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._sharding import is_sharded

# Ways of clustering. Each one more doubles the number of terms in the covariance.
_MAX_WAYS = 4


# Fits of one shape share a map, so that its tables are built once.
_shared_map = functools.lru_cache(64)(CoefficientMap)


def read_design(likelihood: Likelihood, X: Any, intercept: bool) -> tuple[Design, CoefficientMap]:
    """One design, or a tuple with one for each predictor, which are set side by side."""
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(
            f"`intercept` must be True or False, and static under `jit`; not {intercept!r}."
        )
    if split_designs(X):
        if len(X) != likelihood._num_predictors:
            raise ValueError(
                f"`X` holds {len(X)} designs, but {likelihood} has {likelihood._num_predictors} "
                "predictors. Give one design for each, or one for all."
            )
        parts = [as_design(part, f"X[{index}]") for index, part in enumerate(X)]
        are_dense = all(part._num_dense == part.shape[1] for part in parts)
        if not are_dense or len({part.shape[0] for part in parts}) > 1:
            shapes = [part.shape for part in parts]
            raise ValueError(f"The designs in `X` must be dense and have the same rows: {shapes}.")
        dense = [(part._on_host() if is_on_host(parts) else part)._dense() for part in parts]
        design = as_design(backend_of(*dense).xp.concatenate(dense, axis=1))
        widths = tuple(part.shape[1] for part in parts)
    else:
        design = as_design(X)
        widths = (design.shape[1],)
    if not intercept and likelihood._has_intercept and not all(widths):
        raise ValueError("`X` has no columns and `intercept` is False, so there is no model.")
    intercept = bool(intercept) and likelihood._has_intercept
    rounding = float(np.finfo(design._as_given._stored_dtype).eps)
    return design, _shared_map(intercept, widths, likelihood.predictor_shape, None, rounding)


def offset_as_numbers(likelihood: Likelihood, offset: Data, num_rows: int) -> Any:
    """An offset with any leading axes, and with its predictors last and in their order."""
    if likelihood._predictor_names and np.shape(offset)[1:] == likelihood.predictor_shape:
        offset = by_name("offset", offset, likelihood._predictor_names, axis=1, are_given=False)
    return likelihood._spread_offset(read_numbers("offset", offset), num_rows)


def read_offset(likelihood: Likelihood, offset: Data | None, num_rows: int) -> Any:
    """`None`, or numbers of shape `(N, K)`."""
    if offset is None:
        return None
    offset = offset_as_numbers(likelihood, offset, num_rows)
    wanted = (num_rows, *likelihood.predictor_shape)
    if np.shape(offset) != wanted:
        raise ValueError(f"`offset` must have shape {wanted}, not {np.shape(offset)}.")
    return in_numpy_if_near(offset).reshape(num_rows, -1)


def read_params(name: str, params: Data, names: Names) -> Any:
    """Numbers in the shape of the coefficients."""
    if hasattr(params, "params"):
        raise TypeError(f"`{name}` must be an array of coefficients. Pass the fit's `params`.")
    params, coefficients = read_numbers(name, names.in_order(name, params)), names.coefficients
    if np.shape(params) != coefficients.params_shape:
        rows = "the intercept and then a row" if coefficients.intercept else "a row"
        raise ValueError(
            f"`{name}` has shape {np.shape(params)}, but `X` and the response call for "
            f"{coefficients.params_shape}: {rows} for each of the "
            f"{max(coefficients.widths)} columns of `X`."
        )
    return params


def read_penalty(name: str, penalty: Data | None, names: Names) -> Any:
    """Numbers of shape `(P, K)`, or `None` if all are known to be zero."""
    if penalty is None:
        return None
    penalty = read_numbers(name, names.in_order(name, penalty, with_intercept=False))
    coefficients = names.coefficients
    shape = (max(coefficients.widths), *coefficients.predictor_shape)
    if np.shape(penalty) not in ((), shape[:1], shape):
        raise ValueError(
            f"`{name}` must be one number or have the shape of `coef`, {shape}, "
            f"not {np.shape(penalty)}. The intercept is never penalised."
        )
    if is_concrete(penalty):
        penalty = np.asarray(penalty, float)
        if not np.all((penalty >= 0) & np.isfinite(penalty)):
            ranges.require(name, penalty, ranges.NON_NEGATIVE)
        if not penalty.any() or not shape[0]:
            return None
    backend = backend_of(penalty)
    penalty = backend.nan_unless(penalty >= 0, 1.0 * penalty)
    columns = penalty.reshape(shape[0], -1) if penalty.ndim else penalty
    coef = backend.xp.broadcast_to(columns, (shape[0], coefficients.shape[1]))
    params = backend.xp.pad(coef, ((int(coefficients.intercept), 0), (0, 0)))
    return coefficients.from_params(params)


def with_row_args(likelihood: Likelihood, num_rows: int) -> Likelihood:
    """Check that `args` are shared or one per row, and drop a leading axis of length 1."""
    if not any(likelihood._per_row):
        return likelihood
    for arg, ndim in zip(likelihood._args, likelihood._arg_ndims, strict=True):
        if (shape := np.shape(arg)[: np.ndim(arg) - ndim]) not in ((), (1,), (num_rows,)):
            raise ValueError(
                f"The response's fixed quantities (such as `trials`) have batch shape "
                f"{shape}, but `X` has {num_rows} rows. Give one value, or one per row; "
                "`Fit.predict` takes those of new rows as `response=`."
            )
    return likelihood._map_row_args(lambda arg: arg[0] if len(arg) == 1 else arg)


def read_batch(
    response: Likelihood | Family,
    X: Any,
    y: Data,
    intercept: bool,
    weights: Data | None,
    frequencies: Data | None,
    offset: Data | None,
    **others: Any,
) -> tuple[Batch, CoefficientMap]:
    """Check the shapes, and the labels of these and any `others` that have rows.

    Nothing is moved to a device, and values are checked by the solver.
    """
    likelihood = as_likelihood(response)
    others |= {"weights": weights, "frequencies": frequencies, "offset": offset}
    require_aligned(X=X, y=y, response=likelihood, **others)
    design, coefficients = read_design(likelihood, X, intercept)
    num_rows = design.shape[0]
    y = read_numbers("y", _class_indices(y) if likelihood._is_ordered else y)
    if np.shape(y)[:1] not in ((), (num_rows,)):
        raise ValueError(f"`X` has {num_rows} rows, but `y` has shape {np.shape(y)}.")
    likelihood = with_row_args(likelihood, num_rows)._for_observations("y", np.shape(y))
    keep_labels(likelihood, response=response)
    if is_sharded(y):
        design = _as_sharded(design)
    weights, frequencies = (
        None if values is None else as_weights(read_numbers(name, values), num_rows, name)
        for name, values in (("weights", weights), ("frequencies", frequencies))
    )
    offset = read_offset(likelihood, offset, num_rows)
    return Batch(likelihood, design, y, weights, frequencies, offset), coefficients


def require_aligned_by_response(likelihood: Likelihood, X: Any, **arguments: Any) -> None:
    """Check the labels of arguments that have shape `(N,)`, or `(G, N)` for `G` responses."""
    rows = {name: row_labels(part) for name, part in named_parts({"X": X}).items()}
    responses = {}
    for name, value in named_parts(arguments).items():
        labels = labels_of(value)
        if len(labels) == 2 and not (
            name == "offset" and np.shape(value)[1:] == likelihood.predictor_shape
        ):
            responses[name], rows[name] = labels
        else:
            rows[name] = row_labels(value)
    require_one_order(rows, "samples")
    require_one_order(responses, "responses")


def _class_indices(y: Any) -> Any:
    """The codes of an ordered pandas column or of a polars Enum. Numbers stay as they are."""
    dtype = getattr(y, "dtype", None)
    if not hasattr(dtype, "categories") or not getattr(dtype, "ordered", True):
        return y
    codes = {label: code for code, label in enumerate(dtype.categories)}  # type: ignore[union-attr]
    return np.array([codes.get(label, np.nan) for label in y], float)


def _as_sharded(design: Any) -> Any:
    if isinstance(design, Coded):
        return dataclasses.replace(design, columns=_as_sharded(design.columns))
    return dataclasses.replace(design, sharded=True) if isinstance(design, Dense) else design


def used_rows(batch: Batch) -> np.ndarray:
    """Check concrete weights and frequencies, and mark the rows in which neither is zero."""
    used = np.ones(len(batch.y), bool)
    for name, weights in (("weights", batch.weights), ("frequencies", batch.frequencies)):
        check_weights(weights, name)
        used &= True if weights is None else np.asarray(weights) != 0
    return used


def explain_invalid(batch: Batch) -> None:
    """Raise with the first bad row of concrete data, if there is one."""
    if not (used := used_rows(batch)).any():
        raise ValueError("Every row has a zero in `weights` or `frequencies`, so there is no data.")
    check_design(batch.design, used)
    if batch.offset is not None:
        check_finite("offset", np.squeeze(batch.offset) if len(used) > 1 else batch.offset, used)
    if not is_on_host(batch):
        return batch.likelihood._explain_invalid(batch.y, used)
    with host_precision():
        return batch.likelihood._explain_invalid(batch.y, used)


def read_clusters(clusters: Any, num_rows: int) -> tuple[Any, tuple[tuple[int, int], ...]]:
    """Codes of shape `(N, T)` for the columns of labels and all their intersections.

    Also returns each term's bound on its codes, and its sign by inclusion and exclusion.
    """
    columns = [_codes(labels) for labels in _columns(clusters, num_rows)]
    if len(columns) > _MAX_WAYS:
        raise ValueError(f"`clusters` has {len(columns)} columns, and the limit is {_MAX_WAYS}.")
    codes, terms = [], []
    for count in range(1, len(columns) + 1):
        for chosen in itertools.combinations(columns, count):
            cells, bound = chosen[0]
            for other, levels in chosen[1:]:
                cells, bound = _intersect(cells, other, levels)
            codes.append(cells)
            terms.append((bound, 1 if count % 2 else -1))
    return (np if is_concrete(codes) else jnp).stack(codes, axis=1).astype(np.int32), tuple(terms)


def _columns(clusters: Any, num_rows: int) -> list[Any]:
    if isinstance(clusters, list | tuple) and clusters and np.ndim(clusters[0]) == 1:
        columns = list(clusters)
    elif np.ndim(clusters) == 2:
        columns = list((np.asarray(clusters) if is_concrete(clusters) else clusters).T)
    else:
        columns = [clusters]
    if not columns or any(np.shape(column) != (num_rows,) for column in columns):
        shapes = np.shape(columns[0]) if len(columns) == 1 else [np.shape(c) for c in columns]
        raise ValueError(
            f"`clusters` must have shape ({num_rows},), or be a list of such columns; not {shapes}."
        )
    return columns


def _codes(labels: Any) -> tuple[Any, int]:
    if not is_concrete(labels):
        bound = len(labels)
        return jnp.unique_inverse(jnp.asarray(labels), size=bound).inverse_indices, bound
    labels = np.asarray(labels)
    if labels.dtype.kind in "fOM" and any(
        v is None or str(v) in ("nan", "<NA>", "NaT") for v in set(labels.tolist())
    ):
        raise ValueError("`clusters` holds missing values. Give every row a label.")
    names, codes = np.unique(
        labels.astype(str) if labels.dtype == object else labels, return_inverse=True
    )
    if len(names) < 2:
        raise ValueError("`clusters` must name at least two clusters.")
    return codes, 1 << (len(names) - 1).bit_length()  # a power of two, so that few sizes compile


def _intersect(first: Any, second: Any, levels: int) -> tuple[Any, int]:
    if is_concrete(first, second):
        return _codes(first * levels + second)
    pairs = jnp.stack([first, second], axis=1)
    return jnp.unique(pairs, return_inverse=True, axis=0, size=len(pairs))[1].ravel(), len(pairs)
