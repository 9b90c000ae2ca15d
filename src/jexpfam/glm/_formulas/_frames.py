"""Reading the columns of any data frame. Importing this needs the `formula` extra."""

import collections
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jexpfam.numerics._labels import require_aligned, require_one_order, row_labels
from jexpfam.numerics.solvers._status import warn

_NUMBER = re.compile(r"[-+−]?[$€£]?[-+−]?[.,]?\d[\d.,_ ]*(e[-+]?\d+)? ?[%$€£]?")
_MISSING = {"", "?", "na", "n/a", "nan", "<na>", "null"}


class FrameReader:
    """The columns of a pandas, polars or other data frame, or of a mapping."""

    def __init__(self, frame: Any) -> None:
        self._labels, self._given = row_labels(frame), frame
        if isinstance(frame, Mapping):
            if all(np.ndim(values) == 0 for values in frame.values()):
                frame = {name: [value] for name, value in frame.items()}  # one row
            require_aligned(**{str(name): values for name, values in frame.items()})
            frame = pd.DataFrame({name: _as_array(values) for name, values in frame.items()})
        self._frame = frame
        if not isinstance(frame, pd.DataFrame):
            self._frame = nw.from_native(frame, eager_only=True, pass_through=True)
            if not isinstance(self._frame, nw.DataFrame):
                raise TypeError(
                    "A formula reads a pandas or polars DataFrame, or a dict of columns, not a "
                    f"{type(frame).__name__}. It comes after the formula; collect a lazy frame."
                )
        self.names = [str(name) for name in self._frame.columns]
        self.num_rows = len(self._frame)
        if not self.num_rows:
            raise ValueError("The data frame has no rows.")

    def column(self, name: str) -> pd.Series:
        """One column, indexed by row number."""
        if name not in self.names:
            raise ValueError(f"The data frame has no column `{name}`, which the model uses.")
        if self.names.count(name) > 1:
            raise ValueError(f"The data frame has several columns named `{name}`.")
        if isinstance(self._frame, pd.DataFrame):
            return pd.Series(_as_array(self._frame.iloc[:, self.names.index(name)]), copy=False)
        return pd.Series(_as_array(self._frame[name].to_native()), copy=False)

    def is_categorical(self, name: str) -> bool:
        """Whether a column's type declares it so. `column` gives polars' plain text as such too."""
        if isinstance(self._given, Mapping):
            given = {str(key): values for key, values in self._given.items()}[name]
            dtype = getattr(nw.from_native(given, series_only=True, pass_through=True), "dtype", 0)
        else:
            dtype = None if isinstance(self._frame, pd.DataFrame) else self._frame[name].dtype
        is_text = isinstance(dtype, nw.String)
        return not is_text and isinstance(self.column(name).dtype, pd.CategoricalDtype)

    def by_position(self, name: str, value: Any) -> Any:
        """A value of a formula's `context`. One with the frame's rows is indexed as columns are."""
        if not hasattr(value, "iloc") or len(value) != self.num_rows:
            return value
        labels = pd.RangeIndex(self.num_rows) if self._labels is None else self._labels
        require_one_order({"frame": labels, f"context[{name!r}]": value.index})
        return value.reset_index(drop=True) if value.index.equals(labels) else value


def _as_array(values: Any) -> Any:
    """A column with its declared levels, and with no index by which pandas could align it."""
    if isinstance(values, pd.Series):
        if not hasattr(getattr(values.dtype, "pyarrow_dtype", None), "index_type"):
            return values.array
        values = values.array.__arrow_array__()
    if hasattr(getattr(values, "type", None), "index_type"):  # an Arrow dictionary
        return values.to_pandas().array
    series = nw.from_native(values, series_only=True, pass_through=True)
    return _from_narwhals(series) if isinstance(series, nw.Series) else values


def _from_narwhals(series: Any) -> Any:
    """Convert through NumPy, since polars' own conversion needs pyarrow."""
    dtype = series.dtype
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        text = series.cast(nw.String)
        levels = dtype.categories if dtype == nw.Enum else text.drop_nulls().unique().sort()
        codes = {level: code for code, level in enumerate(levels)}
        places = text.replace_strict(codes, default=-1, return_dtype=nw.Int32).to_numpy()
        return pd.Categorical.from_codes(places, list(codes), ordered=dtype == nw.Enum)
    if (dtype.is_integer() or dtype == nw.Boolean) and series.null_count():
        filled = series.fill_null(False if dtype == nw.Boolean else 0).to_numpy()
        return pd.Series(pd.array(filled)).mask(series.is_null().to_numpy()).array
    values = (series.cast(nw.Float64) if dtype == nw.Decimal else series).to_numpy()
    return values if values.ndim == 1 else list(values)


def with_plain_numbers(column: pd.Series) -> pd.Series:
    """A complete column, in a NumPy dtype with room for arithmetic if it holds numbers."""
    column = column.infer_objects()
    if column.dtype.kind == "O" and not isinstance(column.dtype, pd.CategoricalDtype):
        are_numbers = all(isinstance(value, numbers.Number) for value in column)
        return column.astype(float) if are_numbers else column
    if column.dtype.kind not in "biuf":
        return column
    values = column.to_numpy()
    if values.dtype.kind in "iu":
        values = values.astype(np.int64 if values.max() < 2**63 else np.uint64, copy=False)
    return pd.Series(values.astype(np.float32) if values.dtype == np.float16 else values)


def warn_of_typing(name: str, levels: Iterable[str]) -> None:
    """Warn of numbers as text, of blanks, and of levels that differ only in case or spaces."""
    spellings = collections.defaultdict(list)
    for level in levels:
        spellings[" ".join(level.split()).casefold()].append(level)
    blanks = [level for key in sorted(_MISSING & spellings.keys()) for level in spellings.pop(key)]
    words = [own[0] for key, own in spellings.items() if not _NUMBER.fullmatch(key)]
    faults = []
    if 2 * len(words) < len(spellings):
        numerals = [own[0] for key, own in spellings.items() if _NUMBER.fullmatch(key)]
        others = f", beside {words[:4]}" * bool(words)
        faults.append(f"holds numbers as text, such as {numerals[:4]}{others}: convert them")
    if alike := [own for own in spellings.values() if len(own) > 1]:
        faults.append(f"has levels that differ only in case or spaces, {alike[:4]}: unify them")
    if blanks:
        faults.append(f"has the levels {blanks}, which look like missing values: make them None")
    if faults:
        warn(
            f"Column `{name}` is read as a factor. It {'. It '.join(faults)}. If its levels are "
            f"meant as they are, write `C({name})` or make the column categorical."
        )
