"""`glm.fit`: its arguments, the choice of path, and what it reports."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jexpfam.core._domain import require_interior_point
from jexpfam.core._family import Family
from jexpfam.core._ranges import require_size
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._design import column_names
from jexpfam.glm._data._inputs import (
    explain_invalid,
    read_batch,
    read_params,
    read_penalty,
)
from jexpfam.glm._data._model import MAX_DENSE_COEFFICIENTS, Layout, Model
from jexpfam.glm._fitting._routes import fit_by_size, fit_concrete
from jexpfam.glm._inference._covariance import COV_TYPES
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._responses._response import Response
from jexpfam.numerics._arrays import Data, require_aligned, warn_if_truncated
from jexpfam.numerics._status import Status, is_concrete, report, warn

ADVICE = {
    Status.BOUNDARY: (
        "The likelihood has no interior maximum: a combination of columns separates the outcomes, "
        "or a fitted mean or variance is on its limit, as in a group of all-zero counts. The "
        "coefficients are a point on the way there, and have no standard errors. Use `firth=True` "
        "or a penalty such as `l2=1e-3`, or drop the column that causes it. In float32, "
        "variances that differ very widely look the same: enable x64."
    ),
    Status.MAX_STEPS: "Raise `max_steps`, add a small `l2`, or enable x64 if the data are float32.",
    Status.NON_FINITE: (
        "No coefficients were found for which every row's mean is valid under this link. "
        "Pass such coefficients as `init`, add an intercept, or use a link like `log`."
    ),
    Status.INVALID_DATA: "The data hold invalid values, or their sums overflow in this precision.",
}


def fit(
    response: Response | Family,
    X: Any,
    y: Data,
    *,
    intercept: bool = True,
    weights: Data | None = None,
    frequencies: Data | None = None,
    offset: Data | None = None,
    l1: Data | None = None,
    l2: Data | None = None,
    init: Data | None = None,
    cov_type: str | None = "model",
    clusters: Data | None = None,
    firth: bool = False,
    max_steps: int = 200,
) -> Fit:
    """Fit a generalised linear model by maximum likelihood.

    It minimises `log_loss + l1·‖coef‖₁ + l2/2·‖coef‖²`, at dispersion 1 and with a free intercept.
    The result is differentiable in `X`, `y`, weights, offset and penalties. Under `jit`,
    `intercept`, `cov_type` and `firth` are static.

    Args:
        response: A `Response`, or a `Family` for its canonical link.
        X: Shape `(N, D)` with no column for the intercept; it sets the dtype. An array, a data
            frame, a scipy.sparse matrix, a `design`, or a tuple with a design for each predictor.
        y: Shape `(N,) + event_shape`.
        intercept: Whether to add an intercept.
        weights: Prior weights, shape `(N,)`. A row of weight zero is ignored, whatever it holds.
        frequencies: Shape `(N,)`; how often each row was observed.
        offset: Added to the linear predictor; shape `(N,)`, or `(N, K)` for `K` predictors.
        l1: The lasso penalty: one number, or one for each of `coef`.
        l2: The ridge penalty, likewise.
        init: A guess at `params`, used if it is better than the default start.
        cov_type: `"model"` (expected information), `"observed"`, `"HC0"` to `"HC3"`, `"cluster"`,
            or `None` to skip the covariance.
        clusters: A label for each row, with `cov_type="cluster"`.
        firth: Whether to penalise by Jeffreys' prior, which cures separation.
        max_steps: The most Newton steps to take.

    Raises:
        ValueError: For bad shapes, and outside `jit` for invalid data. Inside, see `Fit.status`.

    Examples:
        >>> from jexpfam import glm
        >>> model = glm.fit(glm.poisson(), [[0], [0], [1], [1]], [1, 3, 5, 7])
        >>> model.predict([[0], [1]]).round(6).tolist()
        [2.0, 6.0]
    """
    batch, layout = read_batch(response, X, y, intercept, weights, frequencies, offset)
    warn_if_rounded(X)
    model = read_model(batch, layout, l1, l2, init, cov_type, firth, max_steps)
    require_aligned(X=X, y=y, clusters=clusters)
    batch, model = _with_clusters(batch, model, clusters)
    result = None
    if is_eager(batch, model):
        result = fit_concrete(batch, model)
    # The result is traced even so if the family's functions close over a tracer.
    if result is None or not is_concrete(result):
        result = fit_by_size(batch, dataclasses.replace(model, differentiable=True))
    result = finish(result, batch.response, column_names(X))
    if is_concrete(result.status, result.aliased):
        if int(result.status) == Status.INVALID_DATA and is_concrete(batch):
            explain_invalid(batch)
        report_fit(result, "glm.fit")
    return result


def is_eager(*inputs: Any) -> bool:
    """Whether the inputs are concrete and no transformation, which may stage constants, is on."""
    return is_concrete(inputs) and get_opaque_trace_state() == _top_level()


@functools.cache
def _top_level() -> object:
    with jax.core.eval_context():
        return get_opaque_trace_state()


def warn_if_rounded(X: Any) -> None:
    """Warn if `X` holds float64 arrays that JAX is set to round."""
    if not jax.config.jax_enable_x64:
        for part in X if isinstance(X, tuple) else (X,):
            values = part.data if hasattr(part, "tocsr") else part
            if hasattr(values, "__array__") and not isinstance(values, jax.Array):
                warn_if_truncated("X", np.asarray(values))


def read_model(
    batch: Batch,
    layout: Layout,
    l1: Data | None,
    l2: Data | None,
    init: Data | None,
    cov_type: str | None,
    firth: bool,
    max_steps: int,
) -> Model:
    """Check the options. The arrays keep the user's shapes until `in_internal_shapes`."""
    if not isinstance(cov_type, str | None) or cov_type not in COV_TYPES:
        raise ValueError(f"`cov_type` must be one of {COV_TYPES}, not {cov_type!r}.")
    l1, l2 = read_penalty("l1", l1, layout), read_penalty("l2", l2, layout)
    l1, l2 = (None if p is None or (is_concrete(p) and not p.any()) else p for p in (l1, l2))
    if init is not None:
        init = read_params("init", init, layout)
        if is_concrete(init) and not np.isfinite(init).all():
            raise ValueError("`init` must be finite.")
    if not isinstance(max_steps, jax.core.Tracer):
        max_steps = require_size("max_steps", max_steps)
    model = Model(l1, l2, init, max_steps, layout, cov_type, bool(firth))
    if firth and (batch.response.estimate_dispersion or batch.response._recipe.estimates_arg):
        raise ValueError(
            f"`firth` needs a fixed dispersion, which {batch.response} lacks. Use `l2`."
        )
    if model.is_wide and (cov_type is not None or firth or l1 is not None):
        raise ValueError(
            f"This model has {math.prod(layout.params_shape)} coefficients. A covariance, `l1` and "
            f"`firth` need the dense Hessian, which is limited to {MAX_DENSE_COEFFICIENTS}. "
            "Pass `cov_type=None`, and penalise with `l2`."
        )
    return dataclasses.replace(model, reweights=model.mixes_columns and layout.num_predictors == 1)


def finish(result: Fit, response: Response, names: tuple[str, ...] | None) -> Fit:
    """Restore what was kept from the compiled code: unpadded `args`, and the column names."""
    response = result.response if response._recipe.estimates_arg else response
    return dataclasses.replace(result, response=response, _column_names=names)


def report_fit(result: Fit, caller: str) -> None:
    """Warn or raise for a concrete fit's status and its aliased columns."""
    if not result.status.ndim and int(result.status) == Status.NON_FINITE:
        require_interior_point(result.response.family)
    report(result.status, caller, ADVICE)
    aliased = np.asarray(result.aliased)
    if aliased.any():
        rows = (
            np.moveaxis(aliased, result.status.ndim, 0).reshape(len(result.names), -1).any(axis=1)
        )
        names = [name for name, is_aliased in zip(result.names, rows, strict=True) if is_aliased]
        shown = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        warn(
            f"{caller}: coefficients of {shown} are aliased: they are collinear with earlier ones, "
            "or constant. They are set to 0, with NaN standard errors; see `aliased`."
        )


def _with_clusters(batch: Batch, model: Model, clusters: Data | None) -> tuple[Batch, Model]:
    """Number the clusters from 0."""
    if (clusters is None) != (model.cov_type != "cluster"):
        raise ValueError('`clusters` and `cov_type="cluster"` go together: pass both or neither.')
    if clusters is None:
        return batch, model
    num_rows = len(batch.y)
    if np.shape(clusters) != (num_rows,):
        raise ValueError(f"`clusters` must have shape ({num_rows},), not {np.shape(clusters)}.")
    codes: Any
    if not is_concrete(clusters):
        codes, bound = jnp.unique_inverse(clusters, size=num_rows).inverse_indices, num_rows
    else:
        labels = np.asarray(clusters)
        if labels.dtype.kind in "fOM" and any(
            v is None or str(v) in ("nan", "<NA>", "NaT") for v in set(labels.tolist())
        ):
            raise ValueError("`clusters` holds missing values. Give every row a label.")
        names, codes = np.unique(
            labels.astype(str) if labels.dtype == object else labels, return_inverse=True
        )
        if len(names) < 2:
            raise ValueError("`clusters` must name at least two clusters.")
        bound = 1 << (len(names) - 1).bit_length()
    batch = dataclasses.replace(batch, clusters=codes.astype(np.int32))
    return batch, dataclasses.replace(model, max_clusters=bound)
