"""The values of a formula's expressions on the complete rows of a data frame."""

import dataclasses
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.utils.cast import as_columns

from jexpfam.glm._formulas._code import run
from jexpfam.glm._formulas._frames import FrameReader, with_plain_numbers
from jexpfam.glm._formulas._parsing import shown
from jexpfam.numerics.solvers._status import warn

_TIMES = ("date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period")


@dataclasses.dataclass(frozen=True)
class Labels:
    """A categorical value, with the arguments of formulaic's `C`, for which this stands in."""

    data: Any
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


# Labels, or numeric columns by name.
Value = Labels | dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """A user's functions and constants, and what each expression learnt when it first ran."""

    context: Mapping[str, Any]
    states: dict[str, Any]

    def value(self, expression: str, columns: Mapping[str, pd.Series], num_rows: int) -> Value:
        """Evaluate one expression on the columns that it reads."""
        if expression.isidentifier() and columns:
            (result,) = columns.values()
        else:
            scope = {"C": Labels, "offset": np.asarray, **self.context}
            result = run(expression, columns, scope, self.states)
        return _as_value(shown(expression), result, num_rows)

    def values(
        self, frame: FrameReader, expressions: Mapping[str, Iterable[str]], drop: bool
    ) -> tuple[dict[str, Value], dict[str, pd.Series], np.ndarray]:
        """The values on the complete rows, the columns that were read, and the rows kept."""
        names = dict.fromkeys(name for used in expressions.values() for name in used)
        columns, kept = {name: frame.column(name) for name in names}, np.ones(frame.num_rows, bool)
        every_row = np.arange(frame.num_rows)
        for name, column in columns.items():
            _mark_missing(f"Column `{name}`", column.isna().to_numpy(), every_row, kept, drop)
        rows = every_row[kept]
        columns = {name: with_plain_numbers(_rows(c, kept)) for name, c in columns.items()}

        values = {}
        for expression, used in expressions.items():
            own = {name: columns[name] for name in used}
            values[expression] = value = self.value(expression, own, len(rows))
            for part in _arrays(value):
                _mark_missing(f"`{shown(expression)}`", pd.isna(part), rows, kept, drop)
        if not (mask := kept[rows]).all():
            values = {expression: _subset(value, mask) for expression, value in values.items()}
            columns = {name: _rows(column, mask) for name, column in columns.items()}
        return values, columns, kept

    def reads_other_rows(
        self, expression: str, columns: Mapping[str, pd.Series], value: Value
    ) -> bool:
        """Whether a row's value depends on other rows, judged by evaluating two rows alone."""
        first = value.data.codes if isinstance(value, Labels) else next(iter(value.values()))
        for row in (first.argmin(), first.argmax()):
            alone = {name: c.iloc[[row]].reset_index(drop=True) for name, c in columns.items()}
            try:
                pairs = list(
                    zip(_arrays(value), _arrays(self.value(expression, alone, 1)), strict=True)
                )
            except ValueError:
                return True
            for whole, own in pairs:
                if isinstance(value, Labels) or own.dtype.kind == "b":
                    if own[0] != whole[row]:
                        return True
                elif not np.isclose(own[0], whole[row], 1e-6, 1e-9 * np.abs(whole).max()):
                    return True
        return False


def checksum(value: Value) -> int:
    """A number that tells the training rows from others."""
    arrays = [value.data.codes] if isinstance(value, Labels) else list(value.values())
    return zlib.crc32(np.stack(arrays).tobytes())


def _arrays(value: Value) -> list[Any]:
    return [value.data] if isinstance(value, Labels) else list(value.values())


def _rows(column: pd.Series, mask: np.ndarray) -> pd.Series:
    return column if mask.all() else column[mask].reset_index(drop=True)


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


def _as_value(expression: str, result: Any, num_rows: int) -> Value:
    metadata = getattr(result, "__formulaic_metadata__", None)
    if metadata is not None and metadata.kind.value == "categorical":
        result = Labels(result.__wrapped__, spans_intercept=metadata.spans_intercept)
    elif getattr(getattr(result, "dtype", None), "kind", "f") in "OUS":
        _require_rows(expression, result, num_rows)
        result = _from_objects(expression, result)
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
            raise _no_numbers(expression, f"has dtype {getattr(result, 'dtype', column.dtype)}")
    return columns


def _from_objects(expression: str, objects: Any) -> Any:
    """Read a column of Python objects: text as a factor, and numbers as numbers."""
    kind = pd.api.types.infer_dtype(objects)
    if kind in ("string", "categorical"):
        return Labels(objects)
    if kind in _TIMES:
        raise _no_numbers(expression, f"holds {kind} objects")
    column = pd.Series(np.asarray(objects))
    if (known := with_plain_numbers(column.dropna())).dtype.kind in "biuf":
        return known if len(known) == len(column) else column.fillna(np.nan).astype(float)
    if kind.startswith("mixed"):
        types = sorted({type(value).__name__ for value in known})
        warn(
            f"`{expression}` holds objects of type {' and '.join(types)}, and is read as a factor. "
            "Convert it to numbers, or wrap it in `C(...)` if that is meant."
        )
    return Labels(objects)


def _no_numbers(expression: str, fault: str) -> ValueError:
    return ValueError(
        f"`{expression}` {fault}. Convert it to numbers, such as days since a start, or wrap it in "
        "`C(...)` for a factor."
    )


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
