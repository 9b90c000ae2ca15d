"""What a fit outside `jit` tells its user."""

from typing import Any

import jax
import numpy as np

from jexpfam.glm._data._running import Runner, sum_rows
from jexpfam.glm._inference._divergence import count_exact_rows
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._summary import list_names
from jexpfam.numerics._arrays import warn_if_truncated
from jexpfam.numerics.solvers._status import Status, report, warn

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


def warn_if_rounded(design: Any) -> None:
    """Warn if a design that is about to be traced holds float64 that JAX is set to round."""
    for leaf in jax.tree.leaves(design):
        if isinstance(leaf, np.ndarray) and leaf.size and not jax.config.jax_enable_x64:
            warn_if_truncated("X", leaf)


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
