"""Linear hypotheses about the coefficients, from text such as `"a - b = 0"`."""

import ast
import itertools
import re
from typing import Any

import numpy as np

from jexpfam.glm._data._design import read_numbers
from jexpfam.glm._inference._estimates import Estimates
from jexpfam.glm._inference._summary import coefficient_labels


def read_hypothesis(fit: Estimates, hypothesis: Any, value: Any) -> tuple[np.ndarray, np.ndarray]:
    """`L` and `c` of `L params = c`, over the flattened `params` of one fit."""
    size = fit.params.size // fit.status.size
    texts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    if isinstance(texts, list | tuple) and texts and all(isinstance(t, str) for t in texts):
        table = np.array([row for text in texts for row in _equations(fit, text, size)])
        rows, target = table[:, :-1], -table[:, -1]
    else:
        rows = np.atleast_2d(np.asarray(read_numbers("hypothesis", hypothesis), float))
        target = np.zeros(len(rows))
    if rows.shape[1:] != (size,) or not rows.size or not np.isfinite(rows).all():
        raise ValueError(
            f"`hypothesis` must be text, or rows of {size} finite numbers, one for each of the "
            f"flattened `params`; it has shape {rows.shape}."
        )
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


def _equations(fit: Estimates, text: str, size: int) -> list[np.ndarray]:
    """A row for each equation: the multiplier of each coefficient, and last the constant term."""
    places, predictors, names = coefficient_labels(fit)
    if fit._schema.coefficients.predictor_shape:
        names = [f"{predictor}: {name}" for predictor, name in zip(predictors, names, strict=True)]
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
