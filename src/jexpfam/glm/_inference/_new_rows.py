"""Reading rows for a model that is already fitted, and refusing those that it was not made for."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._inputs import offset_as_numbers, read_design
from jexpfam.glm._data._names import Columns, Names
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._labels import require_aligned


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
    terms: tuple[tuple[tuple[str, ...], ...], ...]
    classes: list[Any] | None
    num_dropped: int

    def read(self, likelihood: Likelihood, given: RowArguments, observed: bool) -> RowArguments: ...

    def changes(
        self, likelihood: Likelihood, given: RowArguments
    ) -> tuple[RowArguments, Iterator[Change]]: ...


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a model remembers about the rows that it was fitted to.

    `num_repeated` is their number if they came with an array of frequencies, and else 0.
    """

    coefficients: CoefficientMap
    has_offset: bool
    columns: Columns
    encoding: Encoder | None = None
    num_repeated: int = 0
    # See `with_probes`. They are left out of equality, so fits that differ only in them share
    # compiled code.
    probes: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    def names(self, likelihood: Likelihood) -> Names:
        classes = (self.encoding and self.encoding.classes) or ()
        return Names(self.coefficients, self.columns, likelihood._predictor_names, classes)

    def read(
        self, likelihood: Likelihood, rows: RowArguments, observed: bool = False
    ) -> RowArguments:
        """Bring `rows.X` to the training columns; a formula also reads `y` if it is `observed`."""
        require_aligned(**vars(rows))
        if self.encoding is not None:
            rows = self.encoding.read(likelihood, rows, observed)
        else:
            rows = dataclasses.replace(rows, X=self.names(likelihood).training_columns(rows.X))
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
        offset = rows.offset
        offset = None if offset is None else offset_as_numbers(likelihood, offset, design.shape[0])
        return dataclasses.replace(rows, X=design, offset=offset)


def _describe(coefficients: CoefficientMap) -> str:
    if len(coefficients.widths) == 1:
        return f"{coefficients.widths[0]} columns"
    return f"a design for each predictor, with {coefficients.widths} columns"
