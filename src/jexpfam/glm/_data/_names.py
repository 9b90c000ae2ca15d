"""What the coefficients are called, and arguments that are labelled with those names."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._design import split_designs
from jexpfam.glm._data._layouts import Design
from jexpfam.numerics._labels import by_name, column_names, labels_of, take_columns

# For each design, the names of its columns; `None` for a plain array.
Columns = tuple[tuple[str, ...] | None, ...]


def columns_of(X: Any) -> Columns:
    """The names in one design, or in each of a tuple."""
    return tuple(map(column_names, split_designs(X) or [X]))


@dataclasses.dataclass(frozen=True)
class Names:
    """The names of the rows of `params`, and of its columns, which are the `predictors`."""

    coefficients: CoefficientMap
    columns: Columns
    predictor_names: Sequence[str] | None = None
    classes: Sequence[Any] = ()

    @property
    def predictors(self) -> list[str]:
        """Any `classes` of a formula go by their labels."""
        numbered = [f"predictor {k}" for k in range(self.coefficients.shape[1])]
        labels = {f"class {k}": str(label) for k, label in enumerate(self.classes)}
        return [labels.get(name, name) for name in self.predictor_names or numbered]

    @property
    def are_given(self) -> bool:
        return any(self.columns)

    @property
    def by_design(self) -> list[tuple[str, ...]]:
        """The names of each design's columns, which are `x0`, `x1`, ... unless it has its own."""
        pairs = zip(self.columns, self.coefficients.widths, strict=True)
        return [names or tuple(f"x{i}" for i in range(width)) for names, width in pairs]

    @property
    def rows(self) -> tuple[str, ...]:
        """Several designs share the rows, so their names are joined."""
        names = max(parts := self.by_design, key=len)
        if self.are_given and len(parts) > 1:
            rows = range(len(names))
            names = tuple(" | ".join(p[i] if i < len(p) else "-" for p in parts) for i in rows)
        return ("Intercept",) * self.coefficients.intercept + names

    def in_order(self, argument: str, value: Any, with_intercept: bool = True) -> Any:
        """A value for each of `params`, or else for each of `coef`, sorted by any labels."""
        if not labels_of(value):
            return value
        rows = self.rows if with_intercept else self.rows[self.coefficients.intercept :]
        are_alike = len(self.columns) > len(set(self.columns)) == 1
        if are_alike and " | " not in str(labels_of(value)[0]):
            rows = tuple(name.split(" | ")[0] for name in rows)
        value = by_name(argument, value, rows, are_given=self.are_given)
        return by_name(argument, value, self.predictors, axis=1, are_given=False)

    def training_columns(self, X: Any) -> Any:
        """New rows with the columns of the fit, in their order."""
        if len(parts := split_designs(X) or [X]) != len(self.columns):
            return X
        labels = ["X"] if len(parts) == 1 else [f"X[{index}]" for index in range(len(parts))]
        chosen = tuple(map(_with_columns, labels, parts, self.columns))
        return chosen if len(chosen) > 1 else chosen[0]


def _with_columns(argument: str, X: Any, names: tuple[str, ...] | None) -> Any:
    if names and isinstance(X, list) and X and labels_of(X[0]):  # rows of a data frame
        return [by_name(argument, row, names) for row in X]
    given = column_names(X)
    if names is None or given is None or given == names:
        return X
    if missing := [name for name in names if name not in given]:
        raise ValueError(f"`{argument}` lacks columns that the model was fitted to: {missing}.")
    if isinstance(X, Design) or any(given.count(n) > 1 or names.count(n) > 1 for n in names):
        raise ValueError(
            f"`{argument}` is a prepared design or repeats a column name, so give its columns in "
            f"order: {names}."
        )
    return take_columns(X, [given.index(name) for name in names])
