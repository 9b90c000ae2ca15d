"""`glm.fit`: from its arguments to a `Fit`, and what a fit outside `jit` tells its user."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jexpfam.core._family import Family
from jexpfam.core.inputs._ranges import require_size
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._design import column_names
from jexpfam.glm._data._inputs import (
    explain_invalid,
    read_batch,
    read_clusters,
    read_params,
    read_penalty,
)
from jexpfam.glm._data._running import OnHost, Runner, holds_doubles, sum_rows
from jexpfam.glm._fitting._routes import fit_batch
from jexpfam.glm._inference._covariance import COV_TYPES
from jexpfam.glm._inference._identification import count_exact_rows, find_probes
from jexpfam.glm._inference._new_rows import Schema
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._statistics import Described
from jexpfam.glm._inference._summary import list_names
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._penalty import Jeffreys, Penalty
from jexpfam.numerics._arrays import Data, has_x64, require_aligned
from jexpfam.numerics._sizes import MAX_DENSE_COEFFICIENTS
from jexpfam.numerics.solvers._status import Status, report, warn
from jexpfam.numerics.tracing._jax_version import is_concrete

# With fewer clusters, tests at 5% reject a true hypothesis far more often than that.
_FEW_CLUSTERS = 10
# The same for residual degrees of freedom, when tests take an estimated θ as known.
_FEW_SPARE_ROWS = 30
_REMEDY = "Use `firth=True` or a penalty such as `l2=1e-3`, or drop the column that causes it."
ADVICE = {
    Status.BOUNDARY: (
        "The likelihood has no interior maximum: a combination of columns separates the outcomes, "
        "or a fitted mean or variance is on its limit, as in a group of all-zero counts. The "
        f"coefficients are a point on the way there, and have no standard errors. {_REMEDY} In a "
        "traced float32 fit, variances that differ very widely look the same: enable x64."
    ),
    Status.MAX_STEPS: (
        "Raise `max_steps`, or add a small `l2`. In a traced float32 fit, rounding may have "
        "spoiled the answer or its covariance: centre the columns, or enable x64."
    ),
    Status.NON_FINITE: (
        "No coefficients were found for which every row's mean is valid under this link. "
        "Pass such coefficients as `init`, add an intercept, or use a link like `log`."
    ),
    Status.INVALID_DATA: "The data hold invalid values, or their sums overflow in this precision.",
}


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
    batch, coefficients = read_batch(response, X, y, intercept, weights, frequencies, offset)
    require_aligned(X=X, y=y, clusters=clusters)
    spec = read_specification(
        batch.likelihood, coefficients, l1, l2, init, cov_type, firth, max_steps
    )
    schema = Schema(coefficients, offset is not None, column_names(X))
    return fit_rows(batch, spec, schema, clusters, "glm.fit")


def fit_rows(batch: Batch, spec: Specification, schema: Schema, clusters: Any, caller: str) -> Fit:
    """Fit rows that are already read, and report on the result."""
    if (clusters is None) != (spec.cov_type != "cluster"):
        raise ValueError('`clusters` and `cov_type="cluster"` go together: pass both or neither.')
    if clusters is not None:
        groups, terms = read_clusters(clusters, len(batch.y))
        batch, spec = batch.replace(groups=groups), spec.replace(cluster_terms=terms)
    run, described = fit_batch(batch, spec)
    if not isinstance(run, OnHost):
        warn_if_rounded(batch.design)
    result = assemble(described, batch.likelihood, spec, schema)
    if is_concrete(result.status, result.aliased):
        if int(result.status) == Status.INVALID_DATA and is_concrete(batch):
            explain_invalid(batch)
        report_fit(result, caller, run)
        if probes := find_probes(result, run):
            result = dataclasses.replace(result, _schema=dataclasses.replace(schema, probes=probes))
    return result


def read_specification(
    likelihood: Likelihood,
    coefficients: CoefficientMap,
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
    factors = read_penalty("l1", l1, coefficients), read_penalty("l2", l2, coefficients)
    penalty, beta = (Jeffreys if firth else Penalty)(*factors), None
    if init is not None:
        init = read_params("init", init, coefficients)
        if is_concrete(init) and not np.isfinite(init := np.asarray(init, float)).all():
            raise ValueError("`init` must be finite.")
        beta = coefficients.from_params(1.0 * init)
    if is_concrete(max_steps):
        max_steps = require_size("max_steps", max_steps)
    if firth and (likelihood.estimate_dispersion or likelihood._candidates):
        raise ValueError(f"`firth` needs a fixed dispersion, which {likelihood} lacks. Use `l2`.")
    if firth and not likelihood._has_information:
        raise ValueError(f"`firth` needs the expected `information`, which {likelihood} lacks.")
    if coefficients.is_wide and (cov_type is not None or firth or not penalty.is_smooth):
        raise ValueError(
            f"This model has {math.prod(coefficients.params_shape)} coefficients. A covariance, "
            f"`l1` and `firth` need the dense Hessian, which is limited to "
            f"{MAX_DENSE_COEFFICIENTS}. Pass `cov_type=None`, and penalise with `l2`."
        )
    return Specification(penalty, beta, max_steps, coefficients, cov_type)


def assemble(
    described: Described,
    likelihood: Likelihood,
    spec: Specification,
    schema: Schema,
) -> Fit:
    """The `Fit`, in which one number from the host is a NumPy scalar."""
    fields = jax.tree.map(lambda v: v[()] if isinstance(v, np.ndarray) else v, described.fields)
    if fields["auxiliary"] is not None:
        likelihood = likelihood._with_last_arg(fields["auxiliary"])
    return Fit(
        likelihood, **fields, _internals=described.internals, cov_type=spec.cov_type, _schema=schema
    )


def warn_if_rounded(design: Any) -> None:
    """Warn if a design that is about to be traced holds float64 that JAX is set to round."""
    if holds_doubles(design) and not has_x64():
        warn(
            "`X` is float64, but a traced fit runs in float32 by default, so it is rounded. "
            'Call jax.config.update("jax_enable_x64", True) at start-up, or pass float32 data.'
        )


def report_fit(fit: Fit, caller: str, run: Runner | None = None) -> None:
    """Warn or raise for a concrete fit's status, aliased columns and clusters."""
    status, advice = np.asarray(fit.status), ADVICE
    if not status.ndim and status == Status.NON_FINITE:
        fit.response._explain_no_start()
    if run is not None and status == Status.BOUNDARY and (names := list_names(fit, fit.divergent)):
        operands = fit._internals.point, fit.dispersion, fit.num_observations
        rows = int(sum_rows(run, count_exact_rows, *operands))
        advice = ADVICE | {
            Status.BOUNDARY: (
                f"The coefficients of {names} have no finite estimate: they separate the outcomes, "
                f"as for a level with no events, and fit {rows} row{'s' * (rows != 1)} exactly. "
                f"They have no standard errors, but any others do; see `divergent`. {_REMEDY}"
            )
        }
    report(status, caller, advice)  # type: ignore[arg-type]
    if names := list_names(fit, fit.aliased):
        warn(
            f"{caller}: coefficients of {names} are aliased: they are collinear with earlier ones, "
            "or constant. They are set to 0, with NaN standard errors; see `aliased`."
        )
    if status.size > 1 and fit.response._conditions_on_auxiliary:
        spare = np.asarray(fit.df_residual)
        if 2 * np.count_nonzero(spare < _FEW_SPARE_ROWS) > spare.size:
            warn(
                f"{caller}: θ is estimated for each response from so few rows that tests will give "
                "too many false discoveries. Get `theta = glm.moderated_theta(X, Y)`, and pass "
                "`glm.negative_binomial(theta[:, None])`."
            )
    clusters = fit._internals.num_clusters
    if clusters is not None and (least := int(np.asarray(clusters).min())) < _FEW_CLUSTERS:
        warn(
            f"{caller}: there are only {least} clusters, so cluster-robust standard errors are "
            "likely to be too small. Cluster on a finer level, or add the clusters as a factor."
        )
    if clusters is not None:
        variances = np.diagonal(np.asarray(fit.covariance), axis1=-2, axis2=-1)
        if names := list_names(fit, variances.reshape(fit.params.shape) < 0):
            warn(
                f"{caller}: clustering in several ways gives negative variances for {names}, so "
                "their standard errors are NaN. Cluster in one way, or on finer levels."
            )
