"""`glm.fit`: from its arguments to a `Fit`."""

import math
from typing import Any

import jax
import numpy as np

from jexpfam.core._family import Family
from jexpfam.core.inputs._ranges import require_size
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._inputs import (
    explain_invalid,
    read_batch,
    read_clusters,
    read_params,
    read_penalty,
)
from jexpfam.glm._data._names import columns_of
from jexpfam.glm._fitting._advice import report_fit, warn_if_rounded
from jexpfam.glm._fitting._routes import fit_batch
from jexpfam.glm._inference._covariance import COV_TYPES
from jexpfam.glm._inference._identification import with_probes
from jexpfam.glm._inference._new_rows import Schema
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._statistics import Described
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._penalty import Jeffreys, Penalty
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._sizes import MAX_DENSE_COEFFICIENTS
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._jax_version import is_concrete


def fit(
    response: Likelihood | Family,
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
        response: A `Response` or a `Likelihood`, or a `Family` for its canonical link.
        X: Shape `(N, D)` with no column for the intercept: an array, a data frame,
            a scipy.sparse matrix, a `design`, or a tuple with a design for each predictor.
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
        clusters: A label for each row, with `cov_type="cluster"`. A list of such columns, or an
            array with several, clusters in several ways.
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
    per_row = weights, frequencies, offset
    batch, coefficients = read_batch(response, X, y, intercept, *per_row, clusters=clusters)
    num_repeated = 0 if frequencies is None else len(batch.y)
    schema = Schema(coefficients, offset is not None, columns_of(X), None, num_repeated)
    spec = read_specification(batch.likelihood, schema, l1, l2, init, cov_type, firth, max_steps)
    return fit_rows(batch, spec, schema, clusters, "glm.fit")


def fit_rows(batch: Batch, spec: Specification, schema: Schema, clusters: Any, caller: str) -> Fit:
    """Fit rows that are already read, and report on the result."""
    if (clusters is None) != (spec.cov_type != "cluster"):
        raise ValueError('`clusters` and `cov_type="cluster"` go together: pass both or neither.')
    if clusters is not None:
        groups, terms = read_clusters(clusters, len(batch.y))
        batch, spec = batch.replace(groups=groups), spec.replace(cluster_terms=terms)
    run, described = fit_batch(batch, spec)
    warn_if_rounded(batch.design, run.dtype)
    result = assemble(described, batch.likelihood, spec, schema)
    if is_concrete(result.status, result.aliased):
        if int(result.status) == Status.INVALID_DATA and is_concrete(batch):
            explain_invalid(batch)
        report_fit(result, caller, run, can_refit=not run.compiles)
        result = with_probes(result, run)
    return result


def read_specification(
    likelihood: Likelihood,
    schema: Schema,
    l1: Data | None = None,
    l2: Data | None = None,
    init: Data | None = None,
    cov_type: str | None = "model",
    firth: bool = False,
    max_steps: int = 200,
) -> Specification:
    """Check the options of `fit`."""
    if not isinstance(cov_type, str | None) or cov_type not in COV_TYPES:
        raise ValueError(f"`cov_type` must be one of {COV_TYPES}, not {cov_type!r}.")
    coefficients, names = schema.coefficients, schema.names(likelihood)
    factors = read_penalty("l1", l1, names), read_penalty("l2", l2, names)
    penalty, beta = (Jeffreys if firth else Penalty)(*factors), None
    if init is not None:
        init = read_params("init", init, names)
        if is_concrete(init) and not np.isfinite(init := np.asarray(init, float)).all():
            raise ValueError("`init` must be finite.")
        beta = coefficients.from_params(1.0 * init)
    if is_concrete(max_steps):
        max_steps = require_size("max_steps", max_steps)
    if firth and not likelihood._allows_firth:
        need = "a fixed dispersion" if likelihood._has_information else "the expected `information`"
        raise ValueError(f"`firth` needs {need}, which {likelihood} lacks. Use `l2`.")
    if cov_type is not None or firth or not penalty.is_smooth:
        require_hessian(math.prod(coefficients.params_shape))
    return Specification(coefficients, penalty, beta, max_steps, cov_type)


def require_hessian(count: int) -> None:
    """Refuse so many coefficients that their Hessian cannot be formed."""
    if count > MAX_DENSE_COEFFICIENTS:
        raise ValueError(
            f"This model has {count} coefficients. A covariance, `l1` and `firth` need the dense "
            f"Hessian, which is limited to {MAX_DENSE_COEFFICIENTS}. Pass `cov_type=None`, and "
            "penalise with `l2`."
        )


def assemble(
    described: Described,
    likelihood: Likelihood,
    spec: Specification,
    schema: Schema,
) -> Fit:
    """The `Fit`, in which one number from the host is a NumPy scalar."""
    fields = jax.tree.map(lambda v: v[()] if isinstance(v, np.ndarray) else v, described.fields)
    fields = dict.fromkeys(("covariance", "auxiliary", "auxiliary_std_errors")) | fields
    if fields["auxiliary"] is not None:
        likelihood = likelihood._with_last_arg(fields["auxiliary"])
    return Fit(
        likelihood, **fields, _internals=described.internals, cov_type=spec.cov_type, _schema=schema
    )
