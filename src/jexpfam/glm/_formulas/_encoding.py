"""What a formula learns from its training rows, and how it reads any rows after that."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Term
from jax import Array

from jexpfam.glm._data._design import design
from jexpfam.glm._formulas._frames import Frame, Labels, Value, evaluate
from jexpfam.glm._formulas._terms import Columns, Levels, build_columns, find_blocks
from jexpfam.glm._inference._new_rows import Rows
from jexpfam.numerics._arrays import as_numbers

_ROLES = ("weights", "frequencies", "offset", "clusters")
_R_HABITS = {
    r"\([^()]*\|": "There are no mixed models: use `C(g)`, or `clusters=` for the standard errors.",
    r"\bas\.factor\(": "For `as.factor(g)` write `C(g)`.",
}


class Encoding:
    """A formula with the levels, contrasts and transforms of its training rows, but no rows.

    Attributes:
        names: The columns of each design, in the formula's order.
        classes: The labels of a categorical response, in the order of their codes.
        num_dropped: Training rows that had missing values.
    """

    names: tuple[tuple[str, ...], ...]
    classes: list[Any] | None = None
    num_dropped = 0

    def __init__(self, formula: str, given: Rows, context: Mapping[str, Any], drop: bool) -> None:
        """Parse `formula` for the frame `given.X`. Strings in `given` name its columns."""
        frame = Frame(given.X)
        self.formula, self._context, self._drop = formula, dict(context), drop
        self._named = {r: getattr(given, r) for r in _ROLES if isinstance(getattr(given, r), str)}
        self._needs_offset = given.offset is not None and "offset" not in self._named
        free = [name for name in frame.names if name not in self._named.values()]
        self._outcomes, parts = _parse(formula, free)
        self._offsets = [
            term.factors[0].expr for part in parts for term in part if _is_offset(term)
        ]
        if self._offsets and len(parts) > 1:
            raise ValueError("With several predictors, pass `offset` as an array of shape (N, K).")
        self._parts = [[term for term in part if not _is_offset(term)] for part in parts]
        factors = [factor for part in self._parts for term in part for factor in term.factors]
        self._predictors = [f.expr for f in factors if f.eval_method.value != "literal"]
        for factor in factors:
            if factor.eval_method.value == "lookup" and factor.expr not in self._context:
                frame.column(factor.expr)
        expressions = [*self._outcomes, *self._predictors, *self._offsets, *self._named.values()]
        self._columns = {expression: frame.columns_in(expression) for expression in expressions}
        self._state: dict[str, Any] = {}

    def learn(self, given: Rows) -> tuple[Rows, list[Columns]]:
        """Fix the encoding on the training rows, and read them."""
        values, kept, named = self._evaluate(given, observed=True)
        self.num_dropped = int(np.sum(~kept))
        self._levels = {
            name: Levels.of(value)
            for name, value in values.items()
            if isinstance(value, Labels) and name in (*self._predictors, *self._outcomes)
        }
        self._blocks = [find_blocks(part, values) for part in self._parts]
        intercepts = {any(not block.factors for block in blocks) for blocks in self._blocks}
        if len(intercepts) > 1:
            raise ValueError("Either every part of a formula with `|` has an intercept, or none.")
        self.intercept = intercepts.pop()
        if self._outcomes[0] in self._levels:
            self.classes = self._levels[self._outcomes[0]].labels
        rows, parts = self._assemble(given, values, kept, named, observed=True)
        self.names = tuple(part.names for part in parts)
        self.order = parts[0].order if len(parts) == 1 else np.arange(max(map(len, self.names)))
        return rows, parts

    def read(self, given: Rows, observed: bool) -> Rows:
        """Encode the frame `given.X`, with its response and weights if they are `observed`."""
        if self._needs_offset and given.offset is None:
            raise ValueError("This model was fitted with an `offset` array, so pass one here too.")
        return self._assemble(given, *self._evaluate(given, observed), observed)[0]

    def places(self, with_intercept: bool = True) -> np.ndarray:
        """For each row of `params`, or else of `coef`, its place in the design."""
        return np.append(0, self.order + 1) if with_intercept and self.intercept else self.order

    def in_design_order(self, params: Array) -> Array:
        """Undo the formula's order of the rows of `params`."""
        return jnp.take(params, np.argsort(self.places()), axis=0)

    def _evaluate(
        self, given: Rows, observed: bool
    ) -> tuple[dict[str, Value], np.ndarray, dict[str, str]]:
        frame, named = Frame(given.X), {}
        for role in _ROLES if observed else ("offset",):
            source = self._named.get(role) if getattr(given, role) is None else getattr(given, role)
            if isinstance(source, str):
                named[role] = source
        outcomes = self._outcomes if observed and given.y is None else []
        expressions = {
            expression: self._columns.get(expression) or frame.columns_in(expression)
            for expression in (*outcomes, *self._predictors, *self._offsets, *named.values())
        }
        return *evaluate(frame, expressions, self._context, self._state, self._drop), named

    def _assemble(
        self,
        given: Rows,
        values: dict[str, Value],
        kept: np.ndarray,
        named: dict[str, str],
        observed: bool,
    ) -> tuple[Rows, list[Columns]]:
        # A dropped row becomes a copy of a kept one, with frequency 0. So row numbers in messages,
        # and arrays such as `trials`, still match the frame.
        num_kept = int(kept.sum())
        source: Any = slice(None) if kept.all() else np.maximum(np.cumsum(kept) - 1, 0)

        def numbers(expressions: list[str]) -> np.ndarray:
            columns: list[np.ndarray] = []
            for name in expressions:
                value = values[name]
                if name in self._outcomes and name in self._levels:
                    columns.append(self._levels[name].codes(name, value))
                elif isinstance(value, Labels):
                    raise ValueError(f"`{name}` must hold numbers, not text or categories.")
                else:
                    columns += value.values()
            return (columns[0] if len(columns) == 1 else np.stack(columns, axis=1))[source]

        fields = {role: getattr(given, role) for role in ("y", *_ROLES)}
        for role, name in named.items():
            value = values[name]
            is_label = role == "clusters" and isinstance(value, Labels)
            fields[role] = value.data.codes[source] if is_label else numbers([name])  # type: ignore[union-attr]
        if observed and given.y is None:
            fields["y"] = numbers(self._outcomes)
        for name in self._offsets:
            before = 0 if fields["offset"] is None else as_numbers("offset", fields["offset"])
            fields["offset"] = before + numbers([name])
        if observed and not kept.all():
            repeats = fields["frequencies"]
            if repeats is None or np.shape(repeats) == kept.shape:  # or else `fit` objects
                fields["frequencies"] = np.where(kept, 1.0 if repeats is None else repeats, 0)

        parts = []
        for blocks in self._blocks:
            part = build_columns(blocks, values, self._levels, num_kept, len(self._blocks) == 1)
            factors = [(codes[source], count) for codes, count in part.factors]
            parts.append(dataclasses.replace(part, dense=part.dense[source], factors=factors))
        return Rows(lay_out(parts), **fields, kept=None if kept.all() else kept), parts


def lay_out(parts: list[Columns]) -> Any:
    """The `X` for `glm.fit`."""
    if len(parts) > 1:
        return tuple(part.dense for part in parts)
    return design(parts[0].dense, parts[0].factors) if parts[0].factors else parts[0].dense


def _is_offset(term: Term) -> bool:
    found = any(factor.expr.startswith("offset(") for factor in term.factors)
    if found and len(term.factors) > 1:
        raise ValueError(f"An offset cannot be part of an interaction, as it is in `{term}`.")
    return found


def _parse(formula: str, columns: list[str]) -> tuple[list[str], list[list[Term]]]:
    """The expressions on the left, and the terms of each part on the right."""
    if not isinstance(formula, str):
        raise TypeError(
            f'`formula` must be a string such as "y ~ x", not {type(formula).__name__}.'
        )
    try:
        parsed = Formula.from_spec(formula, context={"__formulaic_variables_available__": columns})
    except (FormulaicError, SyntaxError) as error:
        cause = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # formulaic colours it for a terminal
        hints = (hint for pattern, hint in _R_HABITS.items() if re.search(pattern, formula))
        raise ValueError(" ".join([f"The formula cannot be parsed: {cause}", *hints])) from error
    left = getattr(parsed, "lhs", None)
    if not isinstance(left, SimpleFormula) or not left or any(len(t.factors) > 1 for t in left):
        raise ValueError(
            f'The formula needs the response on its left, as in "y ~ x": {formula!r}. Wrap '
            "arithmetic in `I(...)`; for successes out of trials use `glm.binomial(trials=...)`."
        )
    right = parsed.rhs if isinstance(parsed.rhs, tuple) else (parsed.rhs,)
    return [term.factors[0].expr for term in left], [list(part) for part in right]
