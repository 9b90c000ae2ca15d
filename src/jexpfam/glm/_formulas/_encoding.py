"""What a formula learns from its training rows, and how it reads any rows after that."""

import dataclasses
import importlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from formulaic.parser.types import Term

from jexpfam.glm._data._design import lay_out
from jexpfam.glm._data._inputs import offset_as_numbers
from jexpfam.glm._formulas import _parsing
from jexpfam.glm._formulas._changes import Variables
from jexpfam.glm._formulas._frames import FrameReader, warn_of_typing
from jexpfam.glm._formulas._parsing import alias, as_expression, columns_in, shown, taken_as_typed
from jexpfam.glm._formulas._terms import (
    Coding,
    EncodedDesign,
    Levels,
    TermBlock,
    build_columns,
    find_blocks,
)
from jexpfam.glm._formulas._values import Evaluator, Labels, Value, checksum
from jexpfam.glm._inference._new_rows import Change, RowArguments
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.numerics.solvers._status import warn

_ROLES = ("weights", "frequencies", "offset", "clusters", "trials")


class Evaluated(NamedTuple):
    """Expressions and columns on the rows that are `kept`, and the expressions for each role."""

    values: dict[str, Value]
    columns: dict[str, pd.Series]
    kept: np.ndarray
    named: dict[str, list[str]]
    evaluator: Evaluator
    frame: FrameReader


class Encoding:
    """A formula with the levels, contrasts and transforms of its training rows, but no rows.

    Attributes:
        names: The columns of each design, in the formula's order.
        terms: For each of those, the factors of its term.
        order: Their places in the one design, if that has another order.
        classes: The labels of a categorical response, in the order of their codes.
        num_dropped: Training rows that had missing values.
    """

    names: tuple[tuple[str, ...], ...]
    terms: tuple[tuple[tuple[str, ...], ...], ...]
    classes: list[Any] | None = None

    def __init__(
        self, formula: str, given: RowArguments, context: Mapping[str, Any], drop: bool
    ) -> None:
        """Parse `formula` for the frame `given.X`. Strings in `given` name its columns."""
        frame = FrameReader(given.X)
        self.formula, self._drop, self._evaluator = formula, drop, Evaluator(dict(context), {})
        self._named = _named_in(given, frame)
        self._needs_offset = given.offset is not None and "offset" not in self._named
        named = [expression for ways in self._named.values() for expression in ways]
        free = [name for name in frame.names if not {*named} & {alias(name), f"C({alias(name)})"}]
        self._outcomes, parts = _parsing.parse(formula, free)
        offsets = [(k, t) for k, part in enumerate(parts) for t in part if _is_offset(t)]
        self._offsets = [term.factors[0].expr for _, term in offsets]
        self._offset_parts = [k for k, _ in offsets]
        self._parts = [[term for term in part if not _is_offset(term)] for part in parts]
        factors = [factor for part in self._parts for term in part for factor in term.factors]
        self._predictors = [*{f.expr: 0 for f in factors if f.eval_method.value != "literal"}]
        for factor in factors:
            if factor.eval_method.value == "lookup" and factor.expr not in context:
                frame.column(shown(factor.expr))
        expressions, columns = [*self._outcomes, *self._predictors, *self._offsets], {*frame.names}
        self._columns = {e: columns_in(e, columns) for e in (*expressions, *named)}

    def learn(
        self,
        given: RowArguments,
        likelihood: Likelihood,
        check_size: Callable[[int], None] | None = None,
    ) -> RowArguments:
        """Fix the encoding on the training rows, and read them.

        `check_size` sees the number of coefficients before any column or name is made.
        """
        values, columns, kept, *_ = found = self._evaluate(given, True, self._named)
        typed = {name for e in (*self._outcomes, *self._predictors) for name in taken_as_typed(e)}
        for name in sorted(typed & columns.keys()):
            if columns[name].dtype.kind == "O" and not found.frame.is_categorical(name):
                warn_of_typing(name, (v for v in columns[name].unique() if isinstance(v, str)))
        self.num_dropped = int(np.sum(~kept))
        self._blocks = [find_blocks(part, values) for part in vars(self).pop("_parts")]
        used = {factor for blocks in self._blocks for block in blocks for factor in block.factors}
        self._levels = {
            name: Levels.of(name, value, {r for r in (False, True) if (name, r) in used})
            for name, value in values.items()
            if isinstance(value, Labels) and name in (*self._predictors, *self._outcomes)
        }
        if check_size is not None:
            widths = [sum(b.width(values, self._levels) for b in part) for part in self._blocks]
            has_thresholds = not likelihood._has_intercept
            check_size((max(widths) - has_thresholds) * likelihood._num_predictors)
        intercepts = {any(not block.factors for block in blocks) for blocks in self._blocks}
        if len(intercepts) > 1:
            raise ValueError("Either every part of a formula with `|` has an intercept, or none.")
        self.intercept = intercepts.pop()
        if (name := self._outcomes[0]) in self._levels:
            self._levels[name] = _as_classes(name, values[name], self._levels[name], likelihood)
            self.classes = self._levels[name].labels
        rows, parts = self._assemble(likelihood, given, found, observed=True)
        self.names = tuple(part.names for part in parts)
        self.terms = tuple(tuple(tuple(map(shown, t)) for t in part.terms) for part in parts)
        order = parts[0].order
        self.order = tuple(order.tolist()) if np.any(np.diff(order) < 0) else None
        self._ranges = {
            name: (float(column.min()), float(column.max()))
            for name, column in columns.items()
            if column.dtype.kind in "biuf"
        }
        self._unstable = {
            e: checksum(values[e])
            for e in (*self._predictors, *self._offsets, *self._named.get("offset", ()))
            if not (e.isidentifier() and self._columns[e])
            and found.evaluator.reads_other_rows(
                e, {name: columns[name] for name in self._columns[e]}, values[e]
            )
        }
        return rows

    def read(self, likelihood: Likelihood, given: RowArguments, observed: bool) -> RowArguments:
        """Encode the frame `given.X`, with its response and weights if they are `observed`."""
        return self._assemble(likelihood, given, self._evaluate_new(given, observed), observed)[0]

    def changes(
        self, likelihood: Likelihood, given: RowArguments
    ) -> tuple[RowArguments, Iterator[Change]]:
        """The rows, and the same with each variable changed in turn.

        A frame that has all the training columns is read as the training rows were.
        """
        present = {*FrameReader(given.X).names}
        observed = present >= {name for read in self._columns.values() for name in read}
        observed &= all(self._columns[outcome] for outcome in self._outcomes)
        for repeats in self._named.get("frequencies", ()):
            if given.frequencies is None and not observed and present >= {*self._columns[repeats]}:
                given = dataclasses.replace(given, frequencies=repeats)
        found = self._evaluate_new(given, observed)
        used = *self._predictors, *self._offsets, *found.named.get("offset", ())
        reads = {e: self._columns.get(e, columns_in(e, found.columns)) for e in used}
        fixed = found.evaluator, self._levels, self._ranges, self._unstable
        variables = Variables(found.values, found.columns, int(found.kept.sum()), reads, *fixed)
        source = np.maximum(np.cumsum(found.kept) - 1, 0)

        def rows(values: dict[str, Value]) -> RowArguments:
            changed = found._replace(values=found.values | values)
            return self._assemble(likelihood, given, changed, observed)[0]

        return rows({}), (
            Change(name, rows(low), rows(high), None if width is None else width[source])
            for name, low, high, width in variables.differences(self._predictors)
        )

    def _evaluate_new(self, given: RowArguments, observed: bool) -> Evaluated:
        if self._needs_offset and given.offset is None:
            raise ValueError("This model was fitted with an `offset` array, so pass one here too.")
        had_one = self._needs_offset or "offset" in self._named
        if self._offsets and given.offset is not None and not had_one:
            warn(
                f"`offset` is added to the formula's own `{shown(self._offsets[0])}`, and does not "
                "replace it. To predict at another exposure, change that column of the data frame."
            )
        roles = [r for r in (_ROLES[:3] if observed else ["offset"]) if getattr(given, r) is None]
        if observed and self._drop:  # a missing label or count of trials drops its row again
            roles += _ROLES[3:]
        named = {role: self._named[role] for role in roles if role in self._named}
        found = self._evaluate(given, observed, named)
        for expression, training in self._unstable.items():
            if expression in found.values and checksum(found.values[expression]) != training:
                warn(
                    f"`{shown(expression)}` depends on the other rows of the data frame, so it "
                    "means something else for these rows than in the fit. Use `center`, `scale` "
                    "or fixed limits, or compute it as a column beforehand."
                )
        return found

    def _evaluate(
        self, given: RowArguments, observed: bool, named: dict[str, list[str]]
    ) -> Evaluated:
        frame = FrameReader(given.X)
        if named is not self._named:
            named = named | _named_in(given, frame)
        outcomes = self._outcomes if observed and given.y is None else []
        others = [expression for ways in named.values() for expression in ways]
        expressions = {
            e: self._columns[e] if e in self._columns else columns_in(e, frame.names)
            for e in (*outcomes, *self._predictors, *self._offsets, *others)
        }
        context = dict(self._evaluator.context)
        used = _parsing.names_in(expressions) - _parsing.tables_in(expressions) if context else ()
        for name in (context.keys() & used) - {*frame.names}:
            context[name] = frame.by_position(name, context[name])
        evaluator = Evaluator(context, self._evaluator.states)
        return Evaluated(*evaluator.values(frame, expressions, self._drop), named, evaluator, frame)

    def _assemble(
        self, likelihood: Likelihood, given: RowArguments, found: Evaluated, observed: bool
    ) -> tuple[RowArguments, list[EncodedDesign]]:
        # A dropped row becomes a copy of a kept one, with frequency 0. So row numbers in messages,
        # and arrays such as `trials`, still match the frame.
        values, kept, named = found.values, found.kept, found.named
        num_kept = int(kept.sum())
        source: Any = slice(None) if kept.all() else np.maximum(np.cumsum(kept) - 1, 0)

        def numbers(expressions: list[str], are_labels: bool = False) -> np.ndarray:
            columns: list[np.ndarray] = []
            for name in expressions:
                value = values[name]
                if name in self._outcomes and name in self._levels:
                    columns.append(self._levels[name].codes(name, value))
                elif not isinstance(value, Labels):
                    columns += value.values()
                elif are_labels:
                    columns.append(value.data.codes)
                else:
                    raise ValueError(f"`{shown(name)}` must hold numbers, not text or categories.")
            return (columns[0] if len(columns) == 1 else np.stack(columns, axis=1))[source]

        fields = {role: getattr(given, role) for role in ("y", *_ROLES)}
        fields |= {role: numbers(ways, role == "clusters") for role, ways in named.items()}
        if observed and given.y is None:
            fields["y"] = numbers(self._outcomes)
        for name, k in zip(self._offsets, self._offset_parts, strict=True):
            own, before = numbers([name]), fields["offset"]
            if (size := len(self._blocks)) > 1:
                own = np.outer(own, np.eye(size)[k])
            elif likelihood._offset_shares:  # as in pscl, one part serves all, with its offset
                own = np.outer(own, np.ones(likelihood._num_predictors))
            if before is not None:
                own = own + offset_as_numbers(likelihood, before, len(kept))
            fields["offset"] = own
        if observed and not kept.all():
            repeats = fields["frequencies"]
            # A wrong shape is left for `fit` to report.
            if repeats is None or np.shape(repeats) == kept.shape:
                fields["frequencies"] = np.where(kept, 1.0 if repeats is None else repeats, 0)

        parts = []
        for blocks in self._blocks:
            part = build_columns(blocks, values, self._levels, num_kept, len(self._blocks) == 1)
            factors = [(codes[source], count) for codes, count in part.factors]
            parts.append(dataclasses.replace(part, dense=part.dense[source], factors=factors))
        dense = tuple(part.dense for part in parts)
        X = dense if len(parts) > 1 else lay_out(dense[0], parts[0].factors)
        return RowArguments(X, **fields, kept=None if kept.all() else kept), parts

    def _to_plain(self) -> dict[str, Any]:
        """The stored form: builtins and NumPy arrays, and the parts of `context` that are used."""
        words = _parsing.names_in(self._columns)
        called = {word for word in words if callable(self._evaluator.context.get(word))}
        words -= {name for names in self._columns.values() for name in names} - called
        context, modules = {}, {}
        for name in sorted(words & self._evaluator.context.keys()):
            if isinstance(value := self._evaluator.context[name], types.ModuleType):
                modules[name] = value.__name__
            else:
                context[name] = value
        fields = {key: value for key, value in vars(self).items() if key != "_evaluator"}
        extra = {"context": context, "modules": modules, "states": self._evaluator.states}
        return _without_classes({key.lstrip("_"): v for key, v in fields.items()}) | extra

    @classmethod
    def _from_plain(cls, data: Mapping[str, Any]) -> Self:
        """Undo `_to_plain`."""
        self, fields = object.__new__(cls), dict(data)
        modules = {name: importlib.import_module(m) for name, m in fields.pop("modules").items()}
        fields["evaluator"] = Evaluator(fields.pop("context") | modules, fields.pop("states"))
        fields["blocks"] = [[TermBlock(*block) for block in part] for part in fields["blocks"]]
        fields["levels"] = {
            name: Levels(labels, reference, {r: Coding(*coding) for r, coding in codings.items()})
            for name, (labels, reference, codings) in fields["levels"].items()
        }
        public = "formula", "names", "terms", "order", "intercept", "classes", "num_dropped"
        vars(self).update({key if key in public else f"_{key}": v for key, v in fields.items()})
        return self


def _as_classes(name: str, value: Any, levels: Levels, likelihood: Likelihood) -> Levels:
    """The levels of a response, in the order of their codes. Its reference comes first."""
    labels, reference, _ = levels
    if likelihood._is_ordered and reference:
        raise ValueError(
            f"`{shown(name)}` has ordered classes and no reference. Use `levels=[...]`."
        )
    is_ordered = value.levels is not None or value.data.ordered
    if likelihood._is_ordered and not is_ordered and value.data.categories.dtype.kind == "O":
        raise ValueError(
            f"The classes of `{shown(name)}` have no order. Give them one with `C({shown(name)}, "
            "levels=[...])`, an ordered pandas Categorical or a polars Enum."
        )
    return Levels([labels[reference], *labels[:reference], *labels[reference + 1 :]], 0, {})


def _without_classes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_classes(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_without_classes, value))
    return value


def _named_in(given: RowArguments, frame: FrameReader) -> dict[str, list[str]]:
    """The expressions for each role that is given as text."""
    named = {}
    for role in _ROLES:
        texts = getattr(given, role)
        # A list with an entry for each row holds labels, and not names.
        if role == "clusters" and isinstance(texts, list | tuple) and len(texts) != frame.num_rows:
            if any(isinstance(text, str) for text in texts):
                if not all(isinstance(text, str) for text in texts):
                    raise ValueError(
                        "A list of `clusters` holds either names or columns, not both."
                    )
                named[role] = [w for t in texts for w in _parsing.cluster_ways(t, frame.names)]
        elif role == "clusters" and isinstance(texts, str):
            named[role] = _parsing.cluster_ways(texts, frame.names)
        elif isinstance(texts, str):
            named[role] = [_parsing.require_clear_logic(as_expression(texts, frame.names))]
    return named


def _is_offset(term: Term) -> bool:
    found = any(factor.expr.startswith("offset(") for factor in term.factors)
    if found and len(term.factors) > 1:
        raise ValueError(
            f"An offset cannot be part of an interaction, as it is in `{shown(str(term))}`."
        )
    return found
