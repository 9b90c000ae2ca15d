"""What a fit outside `jit` tells its user: why it failed, what to try, and what not to trust."""

from typing import Any

import numpy as np

from jexpfam.glm._data._running import Runner, holds_doubles, sum_rows
from jexpfam.glm._fitting._routes import fit_without
from jexpfam.glm._inference._identification import count_exact_rows
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._summary import list_names
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._solving._basis import column_scales
from jexpfam.glm._solving._iterate import Iterate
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
            f"{_remedy_for(likelihood)} In a traced float32 fit, variances that differ very widely "
            "look the same: enable x64."
        ),
        Status.MAX_STEPS: (
            "Raise `max_steps`, or add a small `l2`. Rounding may also have spoiled the answer or "
            "its covariance, if some rows have next to no information: use a link such as `log` "
            "or `logit`. In a traced float32 fit, centre the columns or enable x64."
        ),
        Status.NON_FINITE: (
            "No coefficients were found for which every row's mean is valid under this link. "
            "Pass such coefficients as `init`, add an intercept, or use a link like `log`."
        ),
        Status.INVALID_DATA: "The data hold invalid values, or their sums overflow.",
    }


def warn_if_rounded(design: Any, dtype: Any) -> None:
    """Warn if a design holds float64, but the fit runs in another `dtype`."""
    if dtype != np.float64 and holds_doubles(design):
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
        fit.response._auxiliary.explain_no_fit()
    if run is not None and status == Status.BOUNDARY and np.any(fit.divergent):
        advice[Status.BOUNDARY] = _explain_divergence(fit, run, can_refit)
    report(status, caller, advice)  # type: ignore[arg-type]
    if names := list_names(fit, fit.aliased):
        warn(
            f"{caller}: coefficients of {names} are aliased: they are collinear with earlier ones, "
            "or constant. They are set to 0, with NaN standard errors; see `aliased`."
        )
    if status.size > 1 and fit.response._has_theta and fit._has_exact_variance:
        spare, theta = np.asarray(fit.df_residual), np.asarray(fit.response._args[0])
        is_shared = not fit.response._auxiliary.is_held and (theta == theta[0]).all()
        if not is_shared and 2 * np.count_nonzero(spare < _FEW_SPARE_ROWS) > spare.size:
            warn(
                f"{caller}: tests take each response's θ as known. If it is estimated from so few "
                "rows, they give too many false discoveries. Get `theta = glm.moderated_theta(X, "
                "Y)`, and pass `glm.negative_binomial(theta[:, None])` with no conversion."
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

    def exact_rows(run: Runner, point: Iterate) -> int:
        return round(float(sum_rows(run, count_exact_rows, point, fit.dispersion, count)))

    def are_innocent(terms: list[np.ndarray]) -> bool:
        """Whether as many rows are fitted exactly without these."""
        if not terms or not can_refit:
            return not terms
        smaller, refit = fit_without(run.batch, coefficients, np.any(terms, axis=0))
        runs_off = refit.fields["divergent"].any()
        return runs_off and exact_rows(smaller, refit.internals.point) >= rows

    coefficients, count = fit._schema.coefficients, fit.num_observations
    point = fit._internals.point
    rows, divergent = exact_rows(run, point), np.ravel(fit.divergent)
    is_complete = rows >= round(float(count))
    suspects = [term.mask for term in fit._terms if divergent[term.mask].any()]
    if can_refit := can_refit and run.batch.design._can_sample and not fit.is_penalized:
        sizes = coefficients.to_params(run(column_scales) * abs(point.beta)).ravel()
        suspects.sort(key=lambda mask: -sizes[mask & divergent].max())
    others = "Those of `divergent` have no standard errors, but any others do."
    if not suspects or (is_complete and are_innocent(suspects)):
        firth = "`firth=True`, " * fit.response._allows_firth
        return (
            "An intercept has no finite estimate, whatever the columns: an outcome that the "
            f"response allows for never occurs. {others} Use {firth}more data or a simpler "
            "response."
        )
    if are_innocent(suspects[1:]):
        names = list_names(fit, divergent & suspects[0])
    else:
        names = "some columns" if is_complete else list_names(fit, divergent)
    return (
        f"The coefficients of {names} have no finite estimate: they separate the outcomes, as for "
        f"a level with no events, and fit {rows} row{'s' * (rows != 1)} exactly. {others} "
        f"{_remedy_for(fit.response)}"
    )


def _remedy_for(likelihood: Likelihood) -> str:
    firth = "`firth=True` or " * likelihood._allows_firth
    return f"Use {firth}a penalty such as `l2=1e-3`, or drop the column that causes it."
