"""Evaluating a formula's expressions on a data frame. Importing this needs the `formula` extra."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.utils.cast import as_columns
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval

# A quoted column, any other string, or a name that is no attribute, function or keyword argument.
_VARIABLE = re.compile(
    r"""`([^`]*)`|\bQ\(\s*(['"])(.*?)\2|'[^']*'|"[^"]*"|(?<![.\w])([^\W\d]\w*+)(?!\s*(?:\(|=[^=]))"""
)


_QUOTED = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*\"""")
_FROM_R = {"factor": "`C(...)`", "cbind": "the successes, with `glm.binomial(trials=...)`"}


@dataclasses.dataclass(frozen=True)
class Labels:
    """A categorical value, with the arguments of formulaic's `C`, for which this stands in."""

    data: Any
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


# Labels, or numeric columns by name.
Value = Labels | dict[str, np.ndarray]


class Frame:
    """The columns of a pandas, polars or other data frame, or of a mapping."""

    def __init__(self, frame: Any) -> None:
        if isinstance(frame, Mapping):
            if all(np.ndim(values) == 0 for values in frame.values()):
                frame = {name: [value] for name, value in frame.items()}  # one row
            frame = pd.DataFrame({name: _plain(values) for name, values in frame.items()})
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

    def columns_in(self, expression: str) -> list[str]:
        """The columns that an expression reads."""
        if expression in self.names:
            return [expression]
        found = (a or b or c for a, _, b, c in _VARIABLE.findall(expression))
        return [name for name in found if name in self.names]

    def column(self, name: str) -> pd.Series:
        """One column, indexed by row number."""
        if name not in self.names:
            raise ValueError(f"The data frame has no column `{name}`, which the model uses.")
        if self.names.count(name) > 1:
            raise ValueError(f"The data frame has several columns named `{name}`.")
        if isinstance(self._frame, pd.DataFrame):
            return self._frame.iloc[:, self.names.index(name)].reset_index(drop=True)
        return _to_pandas(self._frame[name])


def _plain(values: Any) -> Any:
    """Keep pandas from aligning columns by their indexes."""
    return values.array if isinstance(values, pd.Series) else values


def _to_pandas(series: Any) -> pd.Series:
    """Convert through NumPy, since polars' own conversion needs pyarrow."""
    dtype = series.dtype
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        text = series.cast(nw.String)
        levels = dtype.categories if dtype == nw.Enum else text.drop_nulls().unique().sort()
        codes = {level: code for code, level in enumerate(levels)}
        numbers = text.replace_strict(codes, default=-1, return_dtype=nw.Int32).to_numpy()
        return pd.Series(pd.Categorical.from_codes(numbers, list(codes)))
    if (dtype.is_integer() or dtype == nw.Boolean) and series.null_count():
        filled = series.fill_null(False if dtype == nw.Boolean else 0).to_numpy()
        return pd.Series(pd.array(filled)).mask(series.is_null().to_numpy())
    return pd.Series((series.cast(nw.Float64) if dtype == nw.Decimal else series).to_numpy())


def evaluate(
    frame: Frame,
    expressions: Mapping[str, Iterable[str]],
    context: Mapping[str, Any],
    state: dict[str, Any],
    drop: bool,
) -> tuple[dict[str, Value], np.ndarray]:
    """The values of expressions, given with their columns, on the complete rows; and their mask.

    Transforms such as `center` learn their `state` on the first call, and reuse it after that.
    """
    names = dict.fromkeys(name for used in expressions.values() for name in used)
    columns, kept = {name: frame.column(name) for name in names}, np.ones(frame.num_rows, bool)
    every_row = np.arange(frame.num_rows)
    for name, column in columns.items():
        _mark_missing(f"Column `{name}`", column.isna().to_numpy(), every_row, kept, drop)
    rows = every_row[kept]
    columns = {name: _complete(column, kept) for name, column in columns.items()}

    values = {}
    for expression, used in expressions.items():
        own = {name: columns[name] for name in used}
        result = own[expression] if expression in own else _run(expression, own, context, state)
        values[expression] = value = _as_value(expression, result, len(rows))
        for part in [value.data] if isinstance(value, Labels) else value.values():
            _mark_missing(f"`{expression}`", pd.isna(part), rows, kept, drop)
    if not kept[rows].all():
        values = {expression: _subset(value, kept[rows]) for expression, value in values.items()}
    return values, kept


def _mark_missing(what: str, missing: Any, rows: np.ndarray, kept: np.ndarray, drop: bool) -> None:
    if not missing.any():
        return
    if not drop:
        raise ValueError(
            f"{what} has {missing.sum()} missing values or NaN, the first in row "
            f'{rows[missing.argmax()]}. Fill them in, or pass `missing="drop"` to `fit_formula`.'
        )
    kept[rows[missing]] = False
    if not kept.any():
        raise ValueError(f"{what} is missing in all the rows that are left, so there is no data.")


def _complete(column: pd.Series, kept: np.ndarray) -> pd.Series:
    """The kept rows, in a NumPy dtype if they are numbers."""
    column = (column if kept.all() else column[kept].reset_index(drop=True)).infer_objects()
    if column.dtype.kind in "iu" and column.dtype.itemsize < 8:
        return column.astype(np.int64)  # or `x**2` would wrap around
    if column.dtype.kind in "biuf" and not isinstance(column.dtype, np.dtype):
        return pd.Series(column.to_numpy())
    return column


def _run(
    expression: str, columns: dict[str, Any], context: Mapping[str, Any], state: dict[str, Any]
) -> Any:
    if "^" in _QUOTED.sub("", expression):
        # On an integer column it would silently be a bitwise exclusive or.
        raise ValueError(f"`{expression}` is evaluated as Python, where a power is `**`, not `^`.")
    ours = {"C": Labels, "offset": np.asarray}
    scope = LayeredMapping(LayeredMapping(columns, name="data"), context, ours, TRANSFORMS)
    try:
        with np.errstate(all="ignore"):  # what is not finite gets an error of its own
            return stateful_eval(expression, scope, None, state, None)
    except NameError as error:
        if error.name in _FROM_R:
            raise ValueError(f"`{error.name}` is R's. Use {_FROM_R[error.name]}.") from error
        raise ValueError(
            f"`{error.name}` in `{expression}` is not a column of the data frame. Put backticks "
            "around a name that is no identifier, and pass functions and constants as `context`."
        ) from error
    except Exception as error:
        raise ValueError(f"`{expression}` cannot be evaluated: {error!r}") from error


def _as_value(expression: str, result: Any, num_rows: int) -> Value:
    metadata = getattr(result, "__formulaic_metadata__", None)
    if metadata is not None and metadata.kind.value == "categorical":
        result = Labels(result.__wrapped__, spans_intercept=metadata.spans_intercept)
    elif getattr(getattr(result, "dtype", None), "kind", "f") in "OUS":
        result = Labels(result)
    if isinstance(result, Labels):
        _require_rows(expression, result.data, num_rows)
        data = getattr(result.data, "__wrapped__", result.data)
        return dataclasses.replace(result, data=pd.Categorical(data))

    split = as_columns(result)
    if isinstance(split, dict):
        split = {f"{expression}[{k}]": v for k, v in split.items() if not str(k).startswith("__")}
    else:
        split = {expression: split}
    columns = {name: np.asarray(column) for name, column in split.items()}
    for column in columns.values():
        _require_rows(expression, column, num_rows)
        if column.dtype.kind not in "biuf":
            raise ValueError(
                f"`{expression}` has dtype {column.dtype}. Convert it to numbers, or wrap it in "
                "`C(...)` for a factor."
            )
    return columns


def _require_rows(expression: str, values: Any, num_rows: int) -> None:
    if np.shape(values) != (num_rows,):
        raise ValueError(
            f"`{expression}` must give one value for each of the {num_rows} rows, but it has shape "
            f"{np.shape(values)}. If it should be a column, the data frame lacks it."
        )


def _subset(value: Value, mask: np.ndarray) -> Value:
    if isinstance(value, Labels):
        return dataclasses.replace(value, data=value.data[mask])
    return {name: column[mask] for name, column in value.items()}
