"""Results as tables: a fit's coefficients, and tests with a line for each name."""

import importlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jexpfam.glm._inference._estimates import Estimates
from jexpfam.numerics._report import Report, number
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._jax_version import is_concrete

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
        "coefficients are not estimates."
    ),
    Status.MAX_STEPS: "The fit did not converge, so these coefficients are not estimates.",
    Status.NON_FINITE: "No valid coefficients were found.",
    Status.INVALID_DATA: "The data hold invalid values.",
}


def summarize(fit: Estimates, level: float, exponentiate: bool) -> Report:
    """See `Fit.summary`."""
    if fit.status.ndim:
        raise ValueError("This holds several fits. Use `fit[i].summary()`, or `fit.to_frame()`.")
    columns = _columns(fit, level, exponentiate)
    has_tests = fit.covariance is not None and not fit.is_penalized
    letter = "z" if fit._has_exact_variance else "t"
    shown = {"estimate": ("exp(Estimate)" if exponentiate else "Estimate", 6)}
    if has_tests:
        shown |= {
            "std_error": ("Std. Error", 5),
            "statistic": (f"{letter} value", 4),
            "p_value": (f"Pr(>|{letter}|)", 3),
            "lower": (f"{50 * (1 - level):.4g}%", 5),
            "upper": (f"{50 * (1 + level):.4g}%", 5),
        }
    if exponentiate:
        shown.pop("std_error", None)  # which is on the scale of the link
    table, count = [["", *(title for title, _ in shown.values())]], len(columns["name"])
    places, labels = full_names(fit)
    divergent = np.asarray(fit.divergent).ravel()[places]
    for i, label in enumerate(labels[:_MAX_LINES]):
        cells = [number(columns[key][i], digits) for key, (_, digits) in shown.items()]
        if columns["aliased"][i]:
            cells = ["aliased", *[""] * (len(cells) - 1)]
        if divergent[i]:
            cells = ["divergent", *[""] * (len(cells) - 1)]
        table.append([label, *cells])

    notes = [f"{count - _MAX_LINES} more coefficients are in `to_frame()`."] * (count > _MAX_LINES)
    if num_aliased := int(columns["aliased"].sum()):
        notes.append(f"Aliased coefficients ({num_aliased}) are collinear with earlier ones.")
    if fit.is_penalized:
        notes.append("The fit is penalised, so classical tests and intervals do not hold.")
    if note := fit._internals.penalty.note:
        notes.append(note)
    if divergent.any():
        notes.append(
            f"WARNING: The coefficients of {list_names(fit, fit.divergent)} have no finite "
            "estimate. Any others are those at that limit."
        )
    elif int(fit.status) != Status.CONVERGED:
        notes.append(f"WARNING: {_WARNINGS[Status(int(fit.status))]}")
    title = f"Generalised linear model: {fit.response._title}"
    return Report.of(title, _facts(fit), table, notes)


def list_names(fit: Estimates, chosen: Any) -> str:
    """The names of the `params` that a mask marks, in any member of a batch."""
    if not np.any(chosen := np.asarray(chosen)):
        return ""
    chosen = chosen.reshape(fit.status.size, -1).any(axis=0)
    names = [name for place, name in zip(*full_names(fit), strict=True) if chosen[place]]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _facts(fit: Estimates) -> list[tuple[str, str]]:
    facts, observations, encoding = [], number(fit.num_observations), fit._schema.encoding
    if encoding is not None:
        facts.append(("Formula", encoding.formula))
        if encoding.classes is not None:
            classes = ", ".join(f"{k} = {label}" for k, label in enumerate(encoding.classes))
            facts.append(("Classes", classes))
        if encoding.num_dropped:
            observations += f" ({encoding.num_dropped} dropped for missing values)"
    rule = "Pearson estimate" if fit.response.estimate_dispersion else "fixed"
    is_observed = fit.cov_type == "model" and not fit.response._has_information
    kind = "observed" if is_observed else fit.cov_type
    covariance = _COVARIANCES.get(kind, f"{kind} (robust)")
    if (clusters := fit._internals.num_clusters) is not None:
        covariance += f", {' and '.join(map(number, np.asarray(clusters)))} clusters"
    facts += [
        ("Status", f"{Status(int(fit.status)).name} after {int(fit.num_steps)} steps"),
        ("Observations", observations),
        ("Residual df", number(fit.df_residual)),
        ("Covariance", covariance),
        ("Dispersion", f"{number(fit.dispersion)} ({rule})"),
    ]
    facts += _penalty_facts(fit) + _auxiliary_facts(fit)
    measures = {
        "Deviance": fit.deviance,
        "Null deviance": fit.null_deviance,
        "Log-likelihood": fit.log_likelihood,
        "AIC": fit.aic,
        "BIC": fit.bic,
    }
    return facts + [(k, number(v, 7)) for k, v in measures.items() if not math.isnan(v)]


def _penalty_facts(fit: Estimates) -> list[tuple[str, str]]:
    parts, slopes = [], fit._schema.coefficients.free[1:]
    for name, factors in fit._internals.penalty.sizes().items():
        if (values := np.asarray(factors)[1:][slopes]).any():
            limits = dict.fromkeys(map(number, (values.min(), values.max())))
            parts.append(f"{name} = {' to '.join(limits)}")
    return [("Penalty", ", ".join(parts))] * bool(parts)


def _auxiliary_facts(fit: Estimates) -> list[tuple[str, str]]:
    if fit.auxiliary is None:
        return []
    values = np.asarray(fit.auxiliary).ravel()
    errors = np.asarray(values * np.nan if fit.covariance is None else fit.auxiliary_std_errors)
    facts, names, encoding = [], fit.response._auxiliary.names, fit._schema.encoding
    if fit.response._is_ordered and encoding is not None and encoding.classes is not None:
        names = tuple(f"{low}|{high}" for low, high in itertools.pairwise(encoding.classes))
    for name, value, error in zip(names, values, errors.flat, strict=True):
        detail = fit.response._auxiliary.limit_note if math.isinf(value) else ""
        detail += "" if math.isnan(error) else f", std. error {number(error, 5)}"
        facts.append((name, f"{number(value)} (estimated{detail})"))
    return facts


def to_frame(fit: Estimates, level: float, backend: str, exponentiate: bool) -> Any:
    """See `Fit.to_frame`."""
    if backend not in ("pandas", "polars"):
        raise ValueError(f'`backend` must be "pandas" or "polars", not {backend!r}.')
    columns = _columns(fit, level, exponentiate)
    frame = importlib.import_module(backend).DataFrame(columns)
    if backend == "polars":
        return frame
    return frame.set_index([key for key in ("fit", "predictor", "name") if key in columns])


def coefficient_labels(fit: Estimates) -> tuple[list[int], list[str], list[str]]:
    """For each coefficient: its place in the flattened `params`, its predictor and its name."""
    coefficients, labels = fit._schema.coefficients, fit._names.predictors
    names = [("Intercept",) * coefficients.intercept + part for part in fit._names.by_design]
    names *= (size := len(labels)) // len(names)
    places = [row * size + k for k, part in enumerate(names) for row in range(len(part))]
    return places, [labels[p % size] for p in places], [name for part in names for name in part]


def full_names(fit: Estimates) -> tuple[list[int], list[str]]:
    """The places of `coefficient_labels`, and names that start with any predictor."""
    places, predictors, names = coefficient_labels(fit)
    if fit._schema.coefficients.predictor_shape:
        names = [f"{predictor}: {name}" for predictor, name in zip(predictors, names, strict=True)]
    return places, names


def _columns(fit: Estimates, level: float, exponentiate: bool) -> dict[str, Any]:
    """The table, with a line for each coefficient of each predictor of each fit."""
    if not is_concrete(fit.params):
        raise ValueError("A table needs concrete numbers. Return the fit from `jit` first.")
    (places, predictors, names), num_fits = coefficient_labels(fit), fit.status.size
    columns: dict[str, Any] = {}
    if fit.status.ndim:
        columns["fit"] = np.repeat(np.arange(num_fits), len(places))
    if fit._schema.coefficients.predictor_shape:
        columns["predictor"] = predictors * num_fits
    columns["name"] = names * num_fits
    values: dict[str, Any] = {"estimate": fit.params}
    if fit.covariance is not None:
        limits = np.asarray(fit.conf_int(level))
        values |= {"std_error": fit.std_errors, "statistic": fit.test_statistics}
        values |= {"p_value": fit.p_values, "lower": limits[..., 0], "upper": limits[..., 1]}
    for key, value in (values | {"aliased": fit.aliased}).items():
        columns[key] = np.asarray(value).reshape(num_fits, -1)[:, places].ravel()
        if exponentiate and key in ("estimate", "lower", "upper"):
            with np.errstate(over="ignore"):
                columns[key] = np.exp(columns[key])
    return columns


class Tabular:
    """A result with a line for each name, for one fit or for each of a batch."""

    def _table(self) -> tuple[str, Sequence[str], dict[str, Any]]:
        """The title, the names, and columns that broadcast to have those on their last axis."""
        raise NotImplementedError

    def summary(self) -> Report:
        """The table, as a string that a notebook renders."""
        title, names, columns = self._table()
        values = np.broadcast_arrays(*columns.values())
        if (shape := values[0].shape)[:-1]:
            return Report.of(title, [], [[f"{math.prod(shape[:-1])} fits; see `to_frame()`."]])
        lines = [[name, *(number(c[i]) for c in values)] for i, name in enumerate(names)]
        return Report.of(title, [], [["", *columns], *lines])

    def to_frame(self) -> Any:
        """The table as a pandas data frame, indexed by any `fit` and then the `name`."""
        import pandas

        _, names, columns = self._table()
        values = np.broadcast_arrays(*columns.values())
        frame = pandas.DataFrame(dict(zip(columns, map(np.ravel, values), strict=True)))
        if values[0].ndim == 1:
            return frame.set_axis(pandas.Index(names, name="name"))
        levels = range(len(frame) // len(names)), names
        return frame.set_axis(pandas.MultiIndex.from_product(levels, names=("fit", "name")))

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
