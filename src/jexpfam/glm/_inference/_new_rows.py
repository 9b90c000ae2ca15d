"""Reading rows for a model that is already fitted, and refusing those that it was not made for."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._design import column_names, read_numbers
from jexpfam.glm._data._inputs import read_design
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.numerics._arrays import Data, require_aligned
from jexpfam.numerics._backend import backend_of


@dataclasses.dataclass(frozen=True)
class RowArguments:
    """The arguments of `fit` that differ per row. `kept` is false where a formula dropped a row."""

    X: Any
    y: Any = None
    weights: Data | None = None
    frequencies: Data | None = None
    offset: Data | None = None
    clusters: Any = None
    trials: Data | None = None
    kept: np.ndarray | None = None

    def blank_dropped(self, values: Array, axis: int = 0) -> Array:
        """Put NaN in the results of dropped rows."""
        if self.kept is None:
            return values
        shape = (1,) * axis + (-1,) + (1,) * (values.ndim - axis - 1)
        return backend_of(values).xp.where(self.kept.reshape(shape), values, np.nan)


class Change(NamedTuple):
    """Rows at two levels of a factor, or at two values of a number that are `width` apart."""

    name: str
    low: RowArguments
    high: RowArguments
    width: np.ndarray | None


class Encoder(Protocol):
    """What turns a data frame into `RowArguments`: a formula that has seen its training rows."""

    formula: str
    names: tuple[tuple[str, ...], ...]
    terms: tuple[tuple[tuple[str, ...], ...], ...]
    classes: list[Any] | None
    num_dropped: int

    def read(self, given: RowArguments, observed: bool) -> RowArguments: ...

    def changes(self, given: RowArguments) -> tuple[RowArguments, Iterator[Change]]: ...


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a model remembers about the rows that it was fitted to."""

    coefficients: CoefficientMap
    has_offset: bool
    names: tuple[str, ...] | None
    encoding: Encoder | None = None
    # See `find_probes`. They are left out of equality, so fits that differ only in them share
    # compiled code.
    probes: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    def read(
        self, likelihood: Likelihood, rows: RowArguments, observed: bool = False
    ) -> RowArguments:
        """Bring `rows.X` to the training columns; a formula also reads `y` if it is `observed`."""
        require_aligned(**vars(rows))
        if self.encoding is not None:
            rows = self.encoding.read(rows, observed)
        else:
            rows = dataclasses.replace(rows, X=self._training_columns(rows.X))
        if self.has_offset and rows.offset is None:
            raise ValueError(
                "This model was fitted with an offset, so pass `offset` for these rows too. "
                "Zeros leave it out."
            )
        design, found = read_design(likelihood, rows.X, self.coefficients.intercept)
        if found.widths != self.coefficients.widths:
            raise ValueError(
                f"`X` has {_describe(found)}, but the fit had {_describe(self.coefficients)}."
            )
        offset = None if rows.offset is None else read_numbers("offset", rows.offset)
        return dataclasses.replace(rows, X=design, offset=offset)

    def _training_columns(self, X: Any) -> Any:
        given = column_names(X)
        if self.names is None or given is None or given == self.names:
            return X
        missing = [name for name in self.names if name not in given]
        if missing:
            raise ValueError(f"`X` lacks columns that the model was fitted to: {missing}.")
        if any(given.count(name) > 1 or self.names.count(name) > 1 for name in self.names):
            raise ValueError(f"`X` repeats a column name, so give them in order: {self.names}.")
        labels = dict(zip(given, X.columns, strict=True))
        return X[[labels[name] for name in self.names]]


def _describe(coefficients: CoefficientMap) -> str:
    if len(coefficients.widths) == 1:
        return f"{coefficients.widths[0]} columns"
    return f"a design for each predictor, with {coefficients.widths} columns"
