"""`glm.fit_formula`: a model written as in R, on a data frame."""

import dataclasses
import importlib.util
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _single
from jexpfam.core._batching import map_examples
from jexpfam.core._family import Family
from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._inputs import for_fitting, read_batch
from jexpfam.glm._fitting._fit import fit, report_fit, warn_if_rounded
from jexpfam.glm._inference._new_rows import Rows
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._responses._response import Response, as_response
from jexpfam.glm._solving._basis import Basis, View
from jexpfam.glm._solving._orthogonalize import dependent_columns
from jexpfam.numerics._arrays import Data, as_numbers, require_aligned
from jexpfam.numerics._status import is_concrete

if TYPE_CHECKING:
    from jexpfam.glm._formulas._encoding import Encoding


def fit_formula(
    response: Response | Family,
    formula: str,
    frame: Any,
    *,
    weights: Data | str | None = None,
    frequencies: Data | str | None = None,
    offset: Data | str | None = None,
    clusters: Data | str | None = None,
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
        response: A `Response`, or a `Family` for its canonical link.
        formula: Such as `"y ~ x + C(g) + x:z + log(w) + offset(log(t))"`. `"y ~ x | z"` gives each
            of several predictors its own terms, and `"a + b + c ~ x"` has a vector response.
        frame: A pandas or polars data frame, or a dict of columns.
        weights: As in `fit`, or the name of a column, or an expression in the columns.
        frequencies: Likewise.
        offset: Likewise.
        clusters: Likewise.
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
    if absent := [name for name in ("formulaic", "narwhals") if not importlib.util.find_spec(name)]:
        raise ImportError(f'`fit_formula` needs {absent[0]}: pip install "jexpfam[formula]".')
    from jexpfam.glm._formulas._encoding import Encoding, lay_out

    if missing not in ("raise", "drop"):
        raise ValueError(f'`missing` must be "raise" or "drop", not {missing!r}.')
    if "intercept" in options:
        raise TypeError('The formula sets the intercept: "y ~ 0 + x" leaves it out.')
    response = as_response(response)
    require_aligned(
        frame=frame, weights=weights, frequencies=frequencies, offset=offset, clusters=clusters
    )
    given = Rows(frame, None, weights, frequencies, offset, clusters)
    encoding = Encoding(formula, given, context or {}, missing == "drop")
    rows, parts = encoding.learn(given)
    _check_outcome(response, encoding, rows.y)
    warn_if_rounded(tuple(part.dense for part in parts))
    for name in options.keys() & {"l1", "l2", "init"}:
        options[name] = _to_design_order(name, options[name], encoding.places(name == "init"))
    per_row = {"weights": rows.weights, "frequencies": rows.frequencies, "offset": rows.offset}
    options |= {"intercept": encoding.intercept, "clusters": rows.clusters, **per_row}

    def quiet_fit(X: Any) -> Fit:
        with warnings.catch_warnings():  # they are given here, where the columns have names
            warnings.filterwarnings("ignore", r"glm\.fit\b|`X` is float64")
            return fit(response, X, rows.y, **options)

    result, places = quiet_fit(rows.X), encoding.places()
    if np.any(places != np.arange(len(places))):
        basis = result._internals.point.basis
        is_plain = is_concrete(basis) and not result.is_penalized
        if is_plain and np.asarray(basis.aliased)[len(basis.transform) :].any():
            # The solver meets the factors last, so it may have blamed one for a later column.
            batch, _ = read_batch(response, rows.X, rows.y, encoding.intercept, **per_row)
            aliased = np.asarray(_aliased_in_order(batch, basis, np.append(0, encoding.order + 1)))
            if np.any(aliased != basis.aliased):
                parts[0].blank(aliased[1:])
                result = quiet_fit(lay_out(parts))
        fields = _reorder(result.params, result.aliased, result.covariance, places)
        result = dataclasses.replace(result, **fields)
    names = encoding.names[0] if len(parts) == 1 else _joined(encoding.names)
    result = dataclasses.replace(result, _column_names=names, _encoding=encoding)
    if is_concrete(result.status, result.aliased):
        report_fit(result, "glm.fit_formula")
    return result


def _check_outcome(response: Response, encoding: "Encoding", y: Any) -> None:
    family = response.family
    if np.ndim(y) > 1 and not family.event_shape:
        raise ValueError(
            f"The left of the formula has {np.shape(y)[1]} columns, but {response} takes one. For "
            "successes out of trials use `glm.binomial(trials=frame[...])`; for a sum, `I(a + b)`."
        )
    if encoding.classes is not None:
        count = len(encoding.classes)
        last, beyond = (
            np.all(
                map_examples(_single.on_support, family, {}, {"y": np.full(family.event_shape, k)})
            )
            for k in (count - 1.0, float(count))
        )
        if beyond or not last:
            raise ValueError(
                f"The left of the formula holds {count} classes, which {response} does not model. "
                "Use numbers, or `glm.binomial()` for two and `glm.softmax(num_classes)` for more."
            )


def _to_design_order(name: str, values: Data | None, places: np.ndarray) -> Any:
    """Permute per-coefficient values. Other shapes are left for `fit` to judge."""
    if values is None or np.shape(values)[:1] != places.shape:
        return values
    return as_numbers(name, values)[np.argsort(places)]


def _joined(names: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    """Names for the rows of `params`, which several designs share."""
    rows = range(max(map(len, names)))
    return tuple(" | ".join(p[i] if i < len(p) else "-" for p in names) for i in rows)


@jax.jit
def _reorder(
    params: Array, aliased: Array, covariance: Array | None, places: Array
) -> dict[str, Any]:
    flat = jnp.arange(params.size).reshape(params.shape)[places].ravel()
    covariance = None if covariance is None else covariance[flat][:, flat]
    return {"params": params[places], "aliased": aliased[places], "covariance": covariance}


@jax.jit
def _aliased_in_order(batch: Batch, basis: Basis, places: Array) -> Array:
    """Which columns of the design depend on those that come before them in the formula."""
    batch = for_fitting(batch)
    gram = View(batch, basis).gram(batch.weights_or_ones())[places][:, places]
    known = basis.aliased.at[len(basis.transform) :].set(False)[places]
    return jnp.zeros_like(known).at[places].set(dependent_columns(gram, known))
