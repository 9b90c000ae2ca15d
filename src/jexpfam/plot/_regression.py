"""Pictures of a fitted GLM."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.special import ndtri
from matplotlib.axes import Axes

from jexpfam import glm
from jexpfam.glm._inference._training import require_one_fit
from jexpfam.numerics._arrays import Data

_NUM_MARKED = 3
_MAX_LEGEND_ENTRIES = 10
_GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 0}


def coefficients(
    fit: glm.Fit,
    level: float = 0.95,
    *,
    intercept: bool = False,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw each coefficient with its confidence interval, one to a row.

    With several predictors each gets a colour. A fit without standard errors gets only dots.

    Args:
        fit: One fit.
        level: The intervals' coverage.
        intercept: Whether to draw the intercept, whose scale often dwarfs the rest.
        ax: Where to draw; by default the current axes.
        **style: Passed to `ax.errorbar`, such as `color`.
    """
    require_one_fit(fit, "coefficients", needs_hessian=False)
    names = fit.names
    params = np.asarray(fit.params).reshape(len(names), -1)
    bounds = np.full((*params.shape, 2), np.nan)
    if fit.covariance is not None:
        bounds = np.asarray(fit.conf_int(level)).reshape(bounds.shape)
    first = 0 if intercept else len(names) - len(fit.coef)
    rows, count, ax = np.arange(len(names) - first), params.shape[1], ax or plt.gca()
    for k in range(count):
        values, shift = params[first:, k], (k - (count - 1) / 2) * min(0.2, 0.7 / count)
        label = _as_text(fit._names.predictors[k]) if count > 1 else None
        reach = np.abs(bounds[first:, k].T - values)
        ax.errorbar(values, rows + shift, xerr=reach, **{"fmt": "o", "label": label, **style})
    if count > 1:
        ax.legend()
    ax.axvline(0, **_GUIDE)
    ax.set_yticks(rows, [_as_text(name) for name in names[first:]])
    interval = f" with {100 * level:g}% interval" if np.isfinite(bounds).any() else ""
    ax.set(xlabel=f"coefficient{interval}", ylim=(len(rows) - 0.5, -0.5))
    return ax


def diagnostics(
    fit: glm.Fit, X: Any, y: Data | None = None, *, axes: Sequence[Axes] | None = None, **rows: Any
) -> np.ndarray:
    """Draw R's four diagnostic panels, numbering the three rows of largest Cook's distance.

    They are residuals against fitted values, a normal quantile plot, the spread of the residuals,
    and residuals against leverage. Standardised residuals are divided by `√(φ (1 − leverage))`.

    Args:
        fit: One fit with a single predictor.
        X: Its design.
        y: Its response, unless `X` is the data frame of a formula.
        axes: Four axes; by default those of a new figure.
        **rows: Passed to `glm.diagnostics`, such as `weights` and `offset`.

    Returns:
        The four axes, as an array.
    """
    require_one_fit(fit, "diagnostics")
    if np.ndim(fit.params) != 1:
        raise ValueError("`diagnostics` draws fits with one predictor, and so one residual a row.")
    if not fit.response._has_information:
        raise ValueError(f"`diagnostics` draws leverages, which {fit.response} does not define.")
    if axes is not None and np.size(np.asarray(axes)) != 4:
        raise ValueError("`axes` must hold four axes, such as `plt.subplots(2, 2)[1]`.")
    found = glm.diagnostics(fit, X, y, **rows)
    fitted, leverage = np.asarray(found.fitted), np.asarray(found.leverage)
    # A row of weight zero is not part of the fit, and one of leverage 1 has no residual.
    used = np.flatnonzero((leverage > 0) & (leverage < 1))
    fitted, leverage = fitted[used], leverage[used]
    deviance, pearson, influence = (
        np.asarray(values)[used]
        for values in (found.deviance_residuals, found.pearson_residuals, found.cooks_distance)
    )
    scale = np.sqrt(float(fit.dispersion) * (1 - leverage))
    standard = deviance / scale
    quantiles = np.asarray(ndtri((standard.argsort().argsort() + 0.5) / len(used)))
    panels = (
        (fitted, deviance, "fitted value", "deviance residual"),
        (quantiles, standard, "normal quantile", "standardised deviance residual"),
        (fitted, np.sqrt(np.abs(standard)), "fitted value", "√|standardised deviance residual|"),
        (leverage, pearson / scale, "leverage", "standardised Pearson residual"),
    )
    if axes is None:
        axes = plt.subplots(2, 2, figsize=(8, 6.5), layout="constrained")[1]
    grid = np.asarray(axes)
    for ax, (across, up, xlabel, ylabel) in zip(grid.flat, panels, strict=True):
        ax.plot(across, up, ".", markersize=4, alpha=0.7)
        for row in np.argsort(-influence)[:_NUM_MARKED]:
            place = across[row], up[row]
            ax.annotate(str(used[row]), place, (3, 2), textcoords="offset points", fontsize="small")
        ax.set(xlabel=xlabel, ylabel=ylabel)
    grid.flat[0].axhline(0, **_GUIDE)
    grid.flat[1].axline((0, 0), slope=1, **_GUIDE)
    grid.flat[3].axhline(0, **_GUIDE)
    return grid


def penalty_path(
    path: glm.Path, *, names: Sequence[str] | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw each coefficient against the penalty, and mark the choices of cross-validation.

    Args:
        path: The result of `glm.fit_path`. Fits that did not converge are left out.
        names: A name for each column; by default those of the data frame. The legend shows the ten
            that leave zero first.
        ax: Where to draw; by default the current axes.
        **style: Passed to `ax.plot`.
    """
    if not isinstance(path, glm.Path):
        raise TypeError(f"`path` must come from `glm.fit_path`, not be a {type(path).__name__}.")
    coef, kept = np.asarray(path.coef), np.asarray(path.converged)
    names = path.names[len(path.names) - coef.shape[1] :] if names is None else names
    if len(names) != coef.shape[1]:
        raise ValueError(f"`names` must name all {coef.shape[1]} columns, not {len(names)}.")
    if not kept.any():
        raise ValueError("No fit of this path converged. See its `status`.")
    suffixes = [""] if coef.ndim == 2 else [f"[{k}]" for k in range(coef.shape[2])]
    labels = [_as_text(f"{name}{suffix}") for name in names for suffix in suffixes]
    penalties, curves = np.asarray(path.penalties)[kept], coef[kept].reshape(kept.sum(), -1)
    ax = ax or plt.gca()
    order = np.lexsort((-np.abs(curves[-1]), np.sum(curves == 0, axis=0)))
    for rank, column in enumerate(order):
        look = {"label": labels[column]} if rank < _MAX_LEGEND_ENTRIES else {"color": "0.8"}
        ax.plot(penalties, curves[:, column], **{"zorder": 2 - rank / len(order), **look, **style})
    if path.cv_deviance is not None:
        ax.axvline(float(path.best_penalty), color="k", linestyle="--", label="least CV deviance")
        ax.axvline(float(path.one_se_penalty), color="k", linestyle=":", label="within one SE")
    if penalties.min() > 0:
        ax.set_xscale("log")
    elif penalties.max() > 0:
        ax.set_xscale("symlog", linthresh=penalties[penalties > 0].min())
    ax.set(xlabel="penalty", ylabel="coefficient")
    ax.legend(fontsize="small", ncols=2)
    return ax


def _as_text(name: str) -> str:
    """Keep matplotlib from reading what stands between two `$` as mathematics."""
    return name.replace("$", r"\$") if name.count("$") > 1 else name
