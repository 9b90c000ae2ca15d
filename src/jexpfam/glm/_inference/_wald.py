"""Wald tests of linear hypotheses, which are matrices or text such as `"a - b = 0"`."""

import ast
import itertools
import re
from typing import Any

import numpy as np

from jexpfam.glm._data._design import read_numbers
from jexpfam.glm._inference._anova import require_testable, upper_tail
from jexpfam.glm._inference._estimates import Estimates
from jexpfam.glm._inference._result import Fit
from jexpfam.glm._inference._summary import Tabular, full_names, list_names
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._labels import labels_of, places_by_name, require_aligned
from jexpfam.numerics.solvers._status import warn
from jexpfam.numerics.tracing._static import pytree, static


@pytree
class WaldTest(Tabular):
    """A joint test of `Q` equations. For a batch of fits the arrays have its leading axis.

    Attributes:
        estimate: `L params − c`, of shape `(Q,)`, which is 0 under the hypothesis.
        std_errors: Those of `estimate`.
        statistic: `χ²`, or for the F test that over `df`.
        p_value: The upper tail at `statistic`.
        df: `Q`.
        test: `"chi2"`, or `"F"` if the dispersion is estimated.
    """

    estimate: np.ndarray
    std_errors: np.ndarray
    statistic: np.ndarray
    p_value: np.ndarray
    df: int = static()
    test: str = static()

    def _table(self) -> tuple[str, list[str], dict[str, Any]]:
        joint = {"statistic": self.statistic, "df": self.df, "p_value": self.p_value}
        columns = {"estimate": self.estimate, "std_error": self.std_errors}
        columns |= {key: np.asarray(value)[..., None] for key, value in joint.items()}
        return f"Joint Wald test ({self.test})", [f"equation {q}" for q in range(self.df)], columns


def wald_test(fit: Fit, hypothesis: Any, *, value: Data = 0.0) -> WaldTest:
    """Test `L params = c` by `χ² = (L params − c)ᵀ (L V Lᵀ)⁻¹ (L params − c)`.

    `V` is the fit's covariance, robust or not. With an estimated dispersion this is an F test, so
    that for one coefficient it always agrees with `Fit.p_values`. An equation in an aliased or
    divergent coefficient gives NaN.

    Args:
        fit: One fit, or a batch.
        hypothesis: `L`, of shape `(Q, params.size)` or one such row. Or equations in `Fit.names`,
            such as `"a = b, 2*c = 1"` or a list of them; one with no `=` is set to 0. With several
            predictors the names are those of the summary, such as `"mean: x"`. A Series or a data
            frame is matched to those names by its labels.
        value: Added to `c`: one number, or one for each equation.

    Examples:
        >>> from jexpfam import glm
        >>> model = glm.fit(glm.poisson(), [[0], [0], [1], [1]], [1, 3, 5, 7])
        >>> round(float(glm.wald_test(model, "x0 = 1").p_value), 4)
        0.8644
    """
    params, covariance = flat_estimates(fit, "wald_test")
    rows, target = read_hypothesis(fit, hypothesis, value)
    lost = np.asarray(fit.aliased) | np.asarray(fit.divergent)
    is_void = lost.reshape(params.shape) @ (rows != 0).T
    unknown = np.isnan(np.diagonal(covariance, axis1=-2, axis2=-1)) @ (rows != 0).T
    estimate = np.where(is_void, np.nan, params @ rows.T - target)
    variance = np.where(unknown[..., None], np.nan, rows @ np.nan_to_num(covariance) @ rows.T)
    if not fit.status.ndim and is_void.any():
        names = list_names(fit, lost & rows.any(axis=0).reshape(lost.shape))
        warn(f"glm.wald_test: the test is NaN, since {names} are aliased or divergent.")
    chi2 = wald_statistic(fit, estimate, variance, len(rows))
    statistic, p_value, test = tail_for(fit, chi2, len(rows))
    with np.errstate(invalid="ignore"):
        errors = np.sqrt(np.diagonal(variance, axis1=-2, axis2=-1))
    return WaldTest(estimate, errors, statistic, p_value, len(rows), test)


def flat_estimates(fit: Fit, caller: str) -> tuple[np.ndarray, np.ndarray]:
    """The flattened `params` and their covariance."""
    require_testable(fit, caller)
    fit._require_covariance(caller)
    params, covariance = (np.asarray(values, float) for values in (fit.params, fit.covariance))
    return params.reshape(*fit.status.shape, -1), covariance


def wald_statistic(fit: Fit, estimate: np.ndarray, variance: np.ndarray, df: Any) -> np.ndarray:
    """`estimateᵀ variance⁻¹ estimate`; NaN, with a warning, where `variance` is singular."""
    is_known = np.isfinite(variance).all(axis=(-2, -1)) & np.isfinite(estimate).all(axis=-1)
    variance = np.where(is_known[..., None, None], variance, np.eye(estimate.shape[-1]))
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = np.diagonal(variance, axis1=-2, axis2=-1) ** -0.5
        unit = variance * scale[..., None] * scale[..., None, :]
        sizes, axes = np.linalg.eigh(np.where(np.isfinite(unit), unit, 0))
        chi2 = (((estimate * scale)[..., None] * axes).sum(axis=-2) ** 2 / sizes).sum(axis=-1)
    is_singular = sizes[..., 0] < 8 * np.finfo(fit.params.dtype).eps
    if (clusters := fit._internals.num_clusters) is not None:
        # The scores of G clusters sum to zero, so their rank is under G.
        is_singular |= df >= np.asarray(clusters).max(axis=-1)
    if (is_singular & is_known).any():
        warn(
            "A Wald test is NaN, since the covariance of what it tests is singular: there are too "
            "few clusters for so many coefficients, or they are too close to collinear."
        )
    return np.where(is_known & ~is_singular, chi2, np.nan)


def tail_for(fit: Fit, chi2: np.ndarray, df: Any) -> tuple[Any, Any, str]:
    """The statistic, the p-value and the name of the test that suits the fit's dispersion."""
    test, spare = "chi2" if fit._has_exact_variance else "F", np.asarray(fit._test_df)
    spare = spare.reshape(spare.shape + (1,) * (np.ndim(chi2) - spare.ndim))
    with np.errstate(invalid="ignore"):
        return *upper_tail(chi2, np.asarray(df), spare.astype(float), test), test


def read_hypothesis(fit: Estimates, hypothesis: Any, value: Any) -> tuple[np.ndarray, np.ndarray]:
    """`L` and `c` of `L params = c`, over the flattened `params` of one fit."""
    size = fit.params.size // fit.status.size
    texts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    if isinstance(texts, list | tuple) and texts and all(isinstance(t, str) for t in texts):
        table = np.array([row for text in texts for row in _equations(fit, text, size)])
        rows, target = table[:, :-1], -table[:, -1]
    else:
        rows = np.atleast_2d(_multipliers(fit, hypothesis, size))
        target = np.zeros(len(rows))
    if rows.shape[1:] != (size,) or not rows.size or not np.isfinite(rows).all():
        raise ValueError(
            f"`hypothesis` must be text, or rows of {size} finite numbers, one for each of the "
            f"flattened `params`; it has shape {rows.shape}."
        )
    if len(labels_of(hypothesis)) == 2:
        require_aligned(hypothesis=hypothesis, value=value)
    value = np.asarray(read_numbers("value", value), float)
    if value.shape not in ((), target.shape) or not np.isfinite(value).all():
        raise ValueError(f"`value` must be one finite number or {len(rows)}, not {value}.")
    scaled = rows / np.maximum(abs(rows).max(axis=0), 1e-300)
    if np.linalg.matrix_rank(scaled) < len(rows):
        raise ValueError(
            "An equation of `hypothesis` has no coefficient, or follows from the others or "
            "contradicts them. Leave it out."
        )
    return rows, target + value


def _multipliers(fit: Estimates, given: Any, size: int) -> np.ndarray:
    """One row of `L` or several, with any labels matched to the names of the coefficients."""
    if isinstance(given, list | tuple) and any(map(labels_of, given)):
        return np.array([_multipliers(fit, row, size) for row in given])
    numbers, (places, names) = np.asarray(read_numbers("hypothesis", given), float), full_names(fit)
    labels = (None, *labels_of(given))[-1]
    if (order := places_by_name("hypothesis", labels, names, fit._names.are_given)) is None:
        return numbers
    rows = np.zeros((*numbers.shape[:-1], size))
    rows[..., places] = numbers[..., order]
    return rows


def _equations(fit: Estimates, text: str, size: int) -> list[np.ndarray]:
    """A row for each equation: the multiplier of each coefficient, and last the constant term."""
    places, names = full_names(fit)
    unreadable = ValueError(
        f"The hypothesis {text!r} must be linear equations in the coefficients, such as "
        f'"a - 2*b = 1, c = 0". Their names start {names[:8]}.'
    )

    def variable(found: re.Match[str]) -> str:
        name = found[1] or found[0]
        if names.count(name) != 1:
            raise unreadable
        return f" _{places[names.index(name)]}_ "

    def linear(node: ast.expr) -> np.ndarray:
        match node:
            case ast.Constant(int(constant) | float(constant)):
                return np.append(np.zeros(size), constant)
            case ast.Name(name) if re.fullmatch(r"_\d+_", name) and name not in text:
                return 1.0 * (np.arange(size + 1) == int(name.strip("_")))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return linear(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left, ast.Add() | ast.Sub() as sign, right):
                return linear(left) + linear(right) * (-1 if isinstance(sign, ast.Sub) else 1)
            case ast.BinOp(left, ast.Mult(), right):
                for factor, other in itertools.permutations(map(linear, (left, right))):
                    if not factor[:-1].any():
                        return factor[-1] * other
            case ast.BinOp(left, ast.Div(), right) if (
                not (by := linear(right))[:-1].any() and by[-1]
            ):
                return linear(left) / by[-1]
        raise unreadable

    # A name may contain operators or another name, so the longest is matched first. A name that
    # looks like a number needs backticks.
    bare = sorted((n for n in names if not re.fullmatch(r"[-\d.]*", n)), key=len, reverse=True)
    pattern = rf"`([^`]+)`|(?<![\w.])(?:{'|'.join(map(re.escape, bare)) or '(?!)'})(?![\w.])"
    equations: list[np.ndarray] = []
    for equation in re.sub(pattern, variable, text).split(","):
        try:
            sides = [ast.parse(s.strip(), mode="eval").body for s in re.split("==?", equation)]
        except SyntaxError:
            raise unreadable from None
        values = list(map(linear, sides))
        equations += [a - b for a, b in itertools.pairwise(values)] or values
    return equations
