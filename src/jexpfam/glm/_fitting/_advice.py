"""What a fit outside `jit` tells its user: why it failed, what to try, and what not to trust."""

from typing import Any

import numpy as np

from jexpfam.glm._data._running import Runner, holds_doubles, sum_rows
from jexpfam.glm._fitting._submodels import fit_without
from jexpfam.glm._inference._identification import count_exact_rows
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._summary import list_names, remedy_for
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._solving._basis import column_scales
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.numerics._arrays import has_x64
from jexpfam.numerics.solvers._status import Status, report, warn

# With fewer clusters, tests at 5% reject a true hypothesis far more often than that.
_FEW_CLUSTERS = 10
# The same for residual degrees of freedom, when tests take an estimated θ as known.
_FEW_SPARE_ROWS = 30


def advice_for(likelihood: Likelihood) -> dict[Status, str]:
    """The causes of each failure, and the remedies that this likelihood allows."""
    return {
        Status.BOUNDARY: (
            "The likelihood has no interior maximum: a combination of columns separates the "
            "outcomes, or a fitted mean or variance is on its limit, as in a group of all-zero "
            "counts. The coefficients are a point on the way there, and have no standard errors. "
            f"{remedy_for(likelihood)} In a traced float32 fit, variances that differ very widely "
            "look the same: enable x64."
        ),
        Status.MAX_STEPS: (
            "Raise `max_steps`, or add a small `l2`. In a traced float32 fit, rounding may have "
            "spoiled the answer or its covariance: centre the columns, or enable x64."
        ),
        Status.NON_FINITE: (
            "No coefficients were found for which every row's mean is valid under this link. "
            "Pass such coefficients as `init`, add an intercept, or use a link like `log`."
        ),
        Status.INVALID_DATA: "The data hold invalid values, or their sums overflow.",
    }


def warn_if_rounded(design: Any) -> None:
    """Warn if a design that is about to be traced holds float64 that JAX is set to round."""
    if holds_doubles(design) and not has_x64():
        warn(
            "`X` is float64, but a traced fit runs in float32 by default, so it is rounded. "
            'Call jax.config.update("jax_enable_x64", True) at start-up, or pass float32 data.'
        )


def report_fit(fit: Fit, caller: str, run: Runner | None = None, can_refit: bool = False) -> None:
    """Warn or raise for a concrete fit's status, aliased columns and clusters."""
    status, advice = np.asarray(fit.status), advice_for(fit.response)
    if not status.ndim and status == Status.NON_FINITE:
        fit.response._explain_no_start()
    if not status.ndim and status == Status.INVALID_DATA:
        fit.response._explain_no_fit()
    if run is not None and status == Status.BOUNDARY and np.any(fit.divergent):
        advice[Status.BOUNDARY] = _explain_divergence(fit, run, can_refit)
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


def _explain_divergence(fit: Fit, run: Runner, can_refit: bool) -> str:
    """Name the cause alone. Others diverge with it, if only rows that it fits inform them."""
    rows = _exact_rows(fit, run, fit._internals.point)
    is_complete, causes = rows >= round(float(fit.num_observations)), None
    if can_refit and run.batch.design._can_sample and not fit.is_penalized:
        causes = _causes(fit, run, rows, is_complete)
    others = "Those of `divergent` have no standard errors, but any others do."
    if causes is not None and not causes.any():
        firth = "`firth=True`, " * fit.response._allows_firth
        return (
            "An intercept has no finite estimate, whatever the columns: an outcome that the "
            f"response allows for never occurs. {others} Use {firth}more data or a simpler "
            "response."
        )
    names = "some columns" if is_complete else list_names(fit, fit.divergent)
    return (
        f"The coefficients of {names if causes is None else list_names(fit, causes)} have no "
        "finite estimate: they separate the outcomes, as for a level with no events, and fit "
        f"{rows} row{'s' * (rows != 1)} exactly. {others} {remedy_for(fit.response)}"
    )


def _exact_rows(fit: Fit, run: Runner, point: Iterate) -> int:
    return round(
        float(sum_rows(run, count_exact_rows, point, fit.dispersion, fit.num_observations))
    )


def _causes(fit: Fit, run: Runner, rows: int, is_complete: bool) -> np.ndarray | None:
    """A mask of the one term that fits as many rows alone; all false if no term is needed."""
    coefficients, divergent = fit._schema.coefficients, np.ravel(fit.divergent)
    sizes = coefficients.to_params(run(column_scales) * abs(fit._internals.point.beta)).ravel()
    suspects = [term.mask for term in fit._terms if divergent[term.mask].any()]
    suspects.sort(key=lambda mask: -sizes[mask & divergent].max())
    for count in (0, 1)[not is_complete :]:
        dropped = np.any([divergent & False, *suspects[count:]], axis=0)
        if dropped.any():
            smaller, (fields, internals, _) = fit_without(run.batch, coefficients, dropped)
            if not fields["divergent"].any() or _exact_rows(fit, smaller, internals.point) < rows:
                continue
        return divergent & (suspects[0] if count and suspects else False)
    return None
