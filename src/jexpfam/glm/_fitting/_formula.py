"""`glm.fit_formula`: a model written as in R, on a data frame."""

import dataclasses
import importlib.util
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from jexpfam.core._family import Family
from jexpfam.glm._data._batch import Batch, map_on_host
from jexpfam.glm._data._inputs import read_batch
from jexpfam.glm._data._running import on_host
from jexpfam.glm._fitting._fit import fit, fit_rows, read_specification, require_hessian
from jexpfam.glm._inference._new_rows import RowArguments, Schema
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._responses._calculus import observed
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._response import as_likelihood
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._backend import host_precision
from jexpfam.numerics._labels import require_aligned
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager


def fit_formula(
    response: Likelihood | Family,
    formula: str,
    frame: Any,
    *,
    weights: Data | str | None = None,
    frequencies: Data | str | None = None,
    offset: Data | str | None = None,
    clusters: Data | str | None = None,
    trials: Data | str | None = None,
    missing: str = "raise",
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Fit:
    """Fit a model written as a formula. It needs the extra `jexpfam[formula]`.

    The formula is evaluated as Python code, so never take one from a source that you do not trust.
    Coefficients have formulaic's names and order: the intercept, the main effects as written, and
    then interactions. Factors stay as codes, and are not expanded to indicator columns. The result
    predicts from a data frame, with the training levels, transforms and named offset.

    Args:
        response: A `Response` or a `Likelihood`, or a `Family` for its canonical link.
        formula: Such as `"y ~ x + C(g) + x:z + log(w) + offset(log(t))"`. `"y ~ x | z"` gives each
            of several predictors its own terms, and `"a + b + c ~ x"` has a vector response.
        frame: A pandas or polars data frame, or a dict of columns.
        weights: As in `fit`, or the name of a column, or an expression in the columns.
        frequencies: Likewise.
        offset: Likewise.
        clusters: Likewise. `"firm + year"`, or a list of columns, clusters in several ways.
        trials: Likewise; the numbers of trials of a binomial response.
        missing: `"raise"`, or `"drop"` to leave out rows with a missing value in anything used.
        context: Functions and constants that the formula refers to, by name.
        **options: Passed to `fit`. Per-coefficient `l1`, `l2` and `init` follow `Fit.names`.

    Examples:
        >>> from jexpfam import glm
        >>> frame = {"visits": [1, 3, 5, 7], "plan": ["free", "free", "paid", "paid"]}
        >>> model = glm.fit_formula(glm.poisson(), "visits ~ plan", frame)
        >>> model.names, model.predict({"plan": ["paid"]}).round(6).tolist()
        (('Intercept', 'plan[T.paid]'), [6.0])
    """
    if "intercept" in options:
        raise TypeError('The formula sets the intercept: "y ~ 0 + x" leaves it out.')
    inspect.signature(fit).bind_partial(**options)
    given = RowArguments(frame, None, weights, frequencies, offset, clusters, trials)
    l1 = options.get("l1")
    has_lasso = l1 is not None and (not is_concrete(l1) or np.any(l1))
    needs_hessian = options.get("cov_type", "model") or options.get("firth") or has_lasso
    batch, schema, clusters = read_formula(
        response, formula, given, missing, context, needs_hessian
    )
    spec = read_specification(batch.likelihood, schema, **options)
    return fit_rows(batch, spec, schema, clusters, "glm.fit_formula")


def read_formula(
    response: Likelihood | Family,
    formula: str,
    given: RowArguments,
    missing: str,
    context: Mapping[str, Any] | None,
    needs_hessian: Any,
) -> tuple[Batch, Schema, Any]:
    """The rows of the frame `given.X`, what a model must remember of them, and their clusters."""
    if not importlib.util.find_spec("formulaic"):
        raise ImportError('A formula needs formulaic: pip install "jexpfam[formula]".')
    from jexpfam.glm._formulas._encoding import Encoding

    if missing not in ("raise", "drop"):
        raise ValueError(f'`missing` must be "raise" or "drop", not {missing!r}.')
    likelihood = as_likelihood(response)
    require_aligned(frame=given.X, response=likelihood, **vars(given) | {"X": None})
    encoding = Encoding(formula, given, context or {}, missing == "drop")
    rows = encoding.learn(given, likelihood, require_hessian if needs_hessian else None)
    if not encoding.intercept and not likelihood._has_intercept:
        raise ValueError(
            f"The thresholds of {likelihood} are its intercepts, so a formula cannot leave them "
            "out. Remove the `0 +` or the `- 1`."
        )
    if rows.trials is not None:
        likelihood = likelihood._with_trials(rows.trials)
    if np.ndim(rows.y) > 1 and likelihood._event_shape == ():
        raise ValueError(
            f"The left of the formula has {np.shape(rows.y)[1]} columns, but {likelihood} takes "
            'one. For successes out of trials use `trials="n"`; for a sum, `I(a + b)`.'
        )
    per_row = rows.weights, rows.frequencies, rows.offset
    batch, coefficients = read_batch(likelihood, rows.X, rows.y, encoding.intercept, *per_row)
    if encoding.classes is not None and is_eager(batch):
        _require_classes(batch, len(encoding.classes))
    coefficients = dataclasses.replace(coefficients, order=encoding.order)
    num_repeated = 0 if isinstance(given.frequencies, str | None) else len(batch.y)
    schema = Schema(coefficients, rows.offset is not None, encoding.names, encoding, num_repeated)
    return batch, schema, rows.clusters


def _require_classes(batch: Batch, count: int) -> None:
    """Require a response with exactly `count` classes: it accepts `count − 1`, but not `count`."""
    with host_precision():
        likelihood = on_host(batch).likelihood._map_row_args(lambda arg: arg[[0, 0]])
        last, beyond = map_on_host(observed, likelihood, (), np.array([count - 1.0, count]))[0]
    if beyond or not last:
        raise ValueError(
            f"The left of the formula holds {count} classes, which {batch.likelihood} does not "
            "model. Use numbers, or `glm.binomial()` for two, and "
            f"`glm.softmax({count})` or `glm.ordinal({count})` for more."
        )
