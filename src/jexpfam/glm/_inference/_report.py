"""Results that are a table with a line for each name."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jexpfam.numerics._report import Report, number


class Tabular:
    """A result with a line for each name, for one fit or for each of a batch."""

    def _table(self) -> tuple[str, Sequence[str], dict[str, Any]]:
        """The title, the names, and columns that broadcast to have those on their last axis."""
        raise NotImplementedError

    def summary(self) -> Report:
        """The table, as a string that a notebook renders."""
        title, names, columns = self._table()
        values = np.broadcast_arrays(*columns.values())
        if (shape := values[0].shape)[:-1]:
            return Report.of(title, [], [[f"{math.prod(shape[:-1])} fits; see `to_frame()`."]])
        lines = [[name, *(number(c[i]) for c in values)] for i, name in enumerate(names)]
        return Report.of(title, [], [["", *columns], *lines])

    def to_frame(self) -> Any:
        """The table as a pandas data frame, indexed by any `fit` and then the `name`."""
        import pandas

        _, names, columns = self._table()
        values = np.broadcast_arrays(*columns.values())
        frame = pandas.DataFrame(dict(zip(columns, map(np.ravel, values), strict=True)))
        if values[0].ndim == 1:
            return frame.set_axis(pandas.Index(names, name="name"))
        levels = range(len(frame) // len(names)), names
        return frame.set_axis(pandas.MultiIndex.from_product(levels, names=("fit", "name")))

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
