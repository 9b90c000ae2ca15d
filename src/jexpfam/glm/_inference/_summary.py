"""A fit's coefficient table, as a summary and as a data frame."""

import importlib
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jexpfam.glm._inference._report import Report, number
from jexpfam.glm._responses._response import link_name
from jexpfam.numerics._status import Status, is_concrete

if TYPE_CHECKING:
    from jexpfam.glm._inference._result import Fit

_MAX_LINES = 1000
_COVARIANCES = {
    "model": "model (expected information)",
    "observed": "observed information",
    "cluster": "cluster-robust",
    None: "not computed",
}
_WARNINGS = {
    Status.BOUNDARY: (
        "The likelihood has no interior maximum (separation, or a mean on its limit), so these "
        "coefficients are not estimates. Try `firth=True` or a penalty."
    ),
    Status.MAX_STEPS: "The fit did not converge, so these coefficients are not estimates.",
    Status.NON_FINITE: "No valid coefficients were found.",
    Status.INVALID_DATA: "The data hold invalid values.",
}


def summarize(fit: "Fit", level: float) -> Report:
    """See `Fit.summary`."""
    if fit.status.ndim:
        raise ValueError("This holds several fits. Use `fit[i].summary()`, or `fit.to_frame()`.")
    columns = _columns(fit, level)
    has_tests = fit.covariance is not None and not fit.is_penalized
    letter = "t" if fit.response.estimate_dispersion else "z"
    shown = {"estimate": ("Estimate", 6)}
    if has_tests:
        shown |= {
            "std_error": ("Std. Error", 5),
            "statistic": (f"{letter} value", 4),
            "p_value": (f"Pr(>|{letter}|)", 3),
            "lower": (f"{50 * (1 - level):.4g}%", 5),
            "upper": (f"{50 * (1 + level):.4g}%", 5),
        }
    table, count = [["", *(title for title, _ in shown.values())]], len(columns["name"])
    for i in range(min(count, _MAX_LINES)):
        label = columns["name"][i]
        if "predictor" in columns:
            label = f"{columns['predictor'][i]}: {label}"
        cells = [number(columns[key][i], digits) for key, (_, digits) in shown.items()]
        if columns["aliased"][i]:
            cells = ["aliased", *[""] * (len(cells) - 1)]
        table.append([label, *cells])

    notes = [f"{count - _MAX_LINES} more coefficients are in `to_frame()`."] * (count > _MAX_LINES)
    if num_aliased := int(columns["aliased"].sum()):
        notes.append(f"Aliased coefficients ({num_aliased}) are collinear with earlier ones.")
    if fit.is_penalized:
        notes.append("The fit is penalised, so classical tests and intervals do not hold.")
    if fit._internals.firth:
        notes.append("The estimates have Firth's correction.")
    if not fit.converged:
        notes.append(f"WARNING: {_WARNINGS[Status(int(fit.status))]}")
    title = f"Generalised linear model: {fit.response.name}, {link_name(fit.response)} link"
    return Report.of(title, _facts(fit), table, notes)


def _facts(fit: "Fit") -> list[tuple[str, str]]:
    facts, observations, encoding = [], number(fit.num_observations), fit._encoding
    if encoding is not None:
        facts.append(("Formula", encoding.formula))
        if encoding.classes is not None:
            facts.append(
                ("Classes", ", ".join(f"{k} = {c}" for k, c in enumerate(encoding.classes)))
            )
        if encoding.num_dropped:
            observations += f" ({encoding.num_dropped} dropped for missing values)"
    rule = "Pearson estimate" if fit.response.estimate_dispersion else "fixed"
    facts += [
        ("Status", f"{Status(int(fit.status)).name} after {int(fit.num_steps)} steps"),
        ("Observations", observations),
        ("Residual df", number(fit.df_residual)),
        ("Covariance", _COVARIANCES.get(fit.cov_type, f"{fit.cov_type} (robust)")),
        ("Dispersion", f"{number(fit.dispersion)} ({rule})"),
    ]
    if fit.auxiliary is not None:
        limit = ", the Poisson limit" if math.isinf(fit.auxiliary) else ""
        facts.append(("Theta", f"{number(fit.auxiliary)} (estimated{limit})"))
    measures = {
        "Deviance": fit.deviance,
        "Null deviance": fit.null_deviance,
        "Log-likelihood": fit.log_likelihood,
        "AIC": fit.aic,
        "BIC": fit.bic,
    }
    return facts + [(k, number(v, 7)) for k, v in measures.items() if not math.isnan(v)]


def to_frame(fit: "Fit", level: float, backend: str) -> Any:
    """See `Fit.to_frame`."""
    if backend not in ("pandas", "polars"):
        raise ValueError(f'`backend` must be "pandas" or "polars", not {backend!r}.')
    columns = _columns(fit, level)
    frame = importlib.import_module(backend).DataFrame(columns)
    if backend == "polars":
        return frame
    return frame.set_index([key for key in ("fit", "predictor", "name") if key in columns])


def _columns(fit: "Fit", level: float) -> dict[str, Any]:
    """The table, with a line for each coefficient of each predictor of each fit."""
    if not is_concrete(fit.params):
        raise ValueError("A table needs concrete numbers. Return the fit from `jit` first.")
    layout, num_fits = fit._internals.layout, fit.status.size
    size = layout.num_predictors
    if fit._encoding is not None and len(layout.widths) > 1:
        names = [("Intercept",) * layout.intercept + part for part in fit._encoding.names]
    else:
        names = [fit.names[: layout.intercept + width] for width in layout.widths]
        names *= size // len(names)
    places = [row * size + k for k, part in enumerate(names) for row in range(len(part))]

    columns: dict[str, Any] = {}
    if fit.status.ndim:
        columns["fit"] = np.repeat(np.arange(num_fits), len(places))
    if layout.predictor_shape:
        labels = fit.response._recipe.predictor_names or [f"predictor {k}" for k in range(size)]
        columns["predictor"] = [labels[place % size] for place in places] * num_fits
    columns["name"] = [name for part in names for name in part] * num_fits
    values: dict[str, Any] = {"estimate": fit.params}
    if fit.covariance is not None:
        limits = np.asarray(fit.conf_int(level))
        values |= {"std_error": fit.std_errors, "statistic": fit.test_statistics}
        values |= {"p_value": fit.p_values, "lower": limits[..., 0], "upper": limits[..., 1]}
    for key, value in (values | {"aliased": fit.aliased}).items():
        columns[key] = np.asarray(value).reshape(num_fits, -1)[:, places].ravel()
    return columns
