"""What the expressions of a formula become when one variable changes.

They are NumPy code, so their slopes come from differences, in float64.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jexpfam.glm._formulas._parsing import alias, shown
from jexpfam.glm._formulas._terms import Levels
from jexpfam.glm._formulas._values import Evaluator, Labels, Value, plain
from jexpfam.numerics.solvers._status import warn

_STEP = 1e-6
_MAX_CUTS = 6
# A name, the values that differ before and after, and for a number the width of each row's step.
Difference = tuple[str, dict[str, Value], dict[str, Value], np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class Variables:
    """The rows at hand, and what the training rows fixed. `reads` has each expression's columns."""

    values: Mapping[str, Value]
    columns: Mapping[str, pd.Series]
    num_rows: int
    reads: Mapping[str, list[str]]
    evaluator: Evaluator
    levels: Mapping[str, Levels]
    ranges: Mapping[str, tuple[float, float]]
    unstable: Mapping[str, int]

    def differences(self, predictors: list[str]) -> Iterator[Difference]:
        """For each number, and for each level but the reference of each factor."""
        factors = {
            name: self.levels[e]
            for e in reversed(predictors)
            for name in self.reads[e]
            if e in self.levels and re.fullmatch(rf"{alias(name)}|C\({alias(name)}(,.*)?\)", e)
        }
        done: set[str] = set()
        for expression in predictors:
            names = self.reads[expression]
            if self._is_step(expression) and not (names and factors.keys() >= {*names}):
                yield from self._of_step(expression)
                names = [name for name in names if name in factors]
            elif not names:
                _skip(shown(expression), "it is no column of the data frame")
            for name in (name for name in names if name not in done):
                done.add(name)
                users = [e for e, read in self.reads.items() if name in read]
                if unstable := [e for e in users if e in self.unstable]:
                    _skip(name, f"`{shown(unstable[0])}` depends on other rows")
                elif name in factors:
                    yield from self._of_factor(name, factors[name], users)
                elif name in self.ranges:
                    yield from self._of_number(name, [e for e in users if not self._is_step(e)])
                else:
                    _skip(name, "it is neither a number nor a factor")

    def _is_step(self, expression: str) -> bool:
        value = self.values[expression]
        if expression in self.levels or isinstance(value, Labels):
            return True
        return not expression.isidentifier() and all(v.dtype == bool for v in value.values())

    def _with(self, name: str, column: Any, users: list[str]) -> dict[str, Value]:
        columns = {**self.columns, name: pd.Series(column)}
        return {
            e: self.evaluator.value(e, {n: columns[n] for n in self.reads[e]}, self.num_rows)
            for e in users
        }

    def _of_step(self, expression: str) -> Iterator[Difference]:
        def at(label: Any) -> dict[str, Value]:
            column = np.full(self.num_rows, label)
            if expression in self.levels:
                return {expression: Labels(pd.Categorical(column))}
            return {expression: dict.fromkeys(self.values[expression], column)}  # type: ignore[arg-type]

        labels, reference, _ = self.levels.get(expression, ([False, True], 0, None))
        for label in labels[:reference] + labels[reference + 1 :]:
            yield f"{shown(expression)}[T.{label}]", at(labels[reference]), at(label), None

    def _of_factor(self, name: str, levels: Levels, users: list[str]) -> Iterator[Difference]:
        column = self.columns[name]
        # Copy a level from a row that has it, to keep its dtype, such as a date or ordered
        # category.
        rows = {plain(label): row for row, label in column.drop_duplicates().items()}

        def at(label: Any) -> dict[str, Value]:
            same = column.array[[rows[label]]] if label in rows else pd.Series([label]).array
            return self._with(name, same.repeat(self.num_rows), users)

        reference = at(levels.labels[levels.reference])
        for place, label in enumerate(levels.labels):
            if place != levels.reference:
                yield f"{name}[T.{label}]", reference, at(label), None

    def _of_number(self, name: str, users: list[str]) -> Iterator[Difference]:
        x = self.columns[name].to_numpy(float)
        low, high = min(self.ranges[name][0], x.min()), max(self.ranges[name][1], x.max())
        spread = high - low or abs(high) or 1.0
        # A step is small beside the spread, and beside the value for the sake of `log(x)`.
        least = 0 if low > 0 else np.quantile(abs(x[x != 0]), 0.1) if x.any() else spread
        step = _STEP * np.minimum(spread, np.maximum(abs(x), least))
        step = np.maximum(step, 4 * np.spacing(abs(x)))

        def difference(step: np.ndarray) -> tuple[Any, Any, np.ndarray]:
            # A spline is not defined beyond the range of the data.
            down, up = (np.clip(v, low, high) if low < high else v for v in (x - step, x + step))
            return self._with(name, down, users), self._with(name, up, users), up - down

        def slopes(expression: str, down: Any, up: Any, width: np.ndarray) -> np.ndarray:
            return (np.array([*up[expression].values()]) - [*down[expression].values()]) / width

        # Where a longer step gives another slope, as for `log1p` at 0, that row's step is cut.
        for _ in range(_MAX_CUTS):
            both, is_curved, rough = (difference(step), difference(4 * step)), False, []
            for expression in users:
                fine, coarse = (slopes(expression, *ends) for ends in both)
                values = abs(np.array([*both[0][0][expression].values()], float))
                error = fine - coarse
                rounding = 64 * np.finfo(float).eps * values.max() / both[0][2]
                is_curved |= (abs(error) > 1e-6 * abs(fine) + rounding).any(axis=0)
                size = abs(fine).mean() + values.mean() / spread
                rough += [expression] * (not abs(error.mean(axis=1)).max() <= 1e-3 * size)
            if not np.any(is_curved := is_curved & (step > 128 * np.spacing(abs(x)))):
                break
            step = np.where(is_curved, step / 32, step)
        if rough:
            _skip(name, f"`{shown(rough[0])}` has no slope in some rows. Wrap a step in `C(...)`")
        else:
            yield name, *both[0]


def _skip(name: str, cause: str) -> None:
    warn(f"glm.marginal_effects leaves out `{name}`, since {cause}.")
