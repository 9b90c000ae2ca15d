"""Reading rows for a model that is already fitted, and refusing those that it was not made for."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.glm._data._design import column_names
from jexpfam.glm._data._inputs import read_design
from jexpfam.glm._data._model import Layout
from jexpfam.glm._responses._response import Response
from jexpfam.numerics._arrays import Data, as_numbers, require_aligned

if TYPE_CHECKING:
    from jexpfam.glm._formulas._encoding import Encoding


@dataclasses.dataclass(frozen=True)
class Rows:
    """The arguments of `fit` that differ per row. `kept` is false where a formula dropped a row."""

    X: Any
    y: Data | None = None
    weights: Data | None = None
    frequencies: Data | None = None
    offset: Data | None = None
    clusters: Data | None = None
    kept: np.ndarray | None = None

    def blank_dropped(self, values: Array, axis: int = 0) -> Array:
        """Put NaN in the results of dropped rows."""
        if self.kept is None:
            return values
        return jnp.where(self.kept.reshape(-1, *[1] * (values.ndim - axis - 1)), values, jnp.nan)


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a model remembers about the rows that it was fitted to."""

    layout: Layout
    has_offset: bool
    names: tuple[str, ...] | None
    encoding: "Encoding | None" = None

    def read(self, response: Response, rows: Rows, observed: bool = False) -> Rows:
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
        design, layout = read_design(response, rows.X, self.layout.intercept)
        if layout != self.layout:
            raise ValueError(
                f"`X` has {_describe(layout)}, but the fit had {_describe(self.layout)}."
            )
        offset = None if rows.offset is None else as_numbers("offset", rows.offset)
        X = design if len(layout.widths) == 1 else rows.X
        return dataclasses.replace(rows, X=X, offset=offset)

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


def _describe(layout: Layout) -> str:
    if len(layout.widths) == 1:
        return f"{layout.widths[0]} columns"
    return f"a design for each predictor, with {layout.widths} columns"
