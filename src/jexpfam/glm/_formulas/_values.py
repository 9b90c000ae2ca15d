"""Evaluating a formula's expressions as Python, on the complete rows of a data frame."""

import ast
import builtins
import dataclasses
import enum
import functools
import operator
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.utils.cast import as_columns
from formulaic.utils.layered_mapping import LayeredMapping

from jexpfam.glm._formulas._frames import FrameReader, with_plain_numbers
from jexpfam.glm._formulas._parsing import alias, ranked_in, shown, syntax_tree
from jexpfam.numerics.solvers._status import warn

_TIMES = ("date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period")
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow"}
_SUMMARY = re.compile(r"(nan|a)?(mean|median|std|var|min|max|sum|quantile|percentile|ptp)|average")
_FROM_R = {
    "factor": "`C(...)`",
    "cbind": "the successes, with `trials=`",
    "ns": '`cr(x, df=3, constraints="center")` for a natural spline; with `knots=` it is the same',
    "relevel": '`C(g, Treatment("b"))`',
    **{name: f"`np.{name}`" for name in ("sqrt", "mean", "median", "log1p")},
}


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
            scope, is_first = {"C": Labels, "offset": np.asarray}, expression not in self.states
            known = self.states.get(expression, {}).get("levels", {})
            columns = {
                n: _with_levels(n, c, *known[n]) if n in known else c for n, c in columns.items()
            }
            result = run(expression, columns, {**scope, **self.context}, self.states)
            if is_first:
                self.states[expression]["levels"] = _levels_in(expression, columns)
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
                found = self.value(expression, alone, 1)
                pairs = list(zip(_arrays(value), _arrays(found), strict=True))
            except ValueError:
                return True
            for whole, own in pairs:
                if isinstance(value, Labels) or own.dtype.kind == "b":
                    if own[0] != whole[row]:
                        return True
                elif not np.isclose(own[0], whole[row], 1e-6, 1e-9 * np.abs(whole).max()):
                    return True
        return False


def plain(label: Any) -> Any:
    """A level as a number or as text, so that dates and intervals can be compared and stored."""
    if isinstance(label, np.number | np.bool_ | np.str_):
        return label.item()
    if isinstance(label, enum.Enum):
        return plain(label.value)
    return label if isinstance(label, str | int | float) else str(label).removesuffix(" 00:00:00")


def _levels_in(expression: str, columns: Mapping[str, pd.Series]) -> dict[str, Any]:
    """The levels of each column whose order matters, and whether it declares them ordered."""
    return {
        name: (list(map(plain, c.cat.categories)), c.cat.ordered)
        if hasattr(c, "cat")
        else (None, False)
        for name, c in columns.items()
        if c.dtype.kind == "O" and name in ranked_in(expression)
    }


def _with_levels(name: str, column: pd.Series, levels: list[Any] | None, ordered: bool) -> Any:
    """New rows of a column with the `levels` that it had in the fit; `None` if it was plain."""
    if levels is None:
        return column.astype(object) if hasattr(column, "cat") else column
    own = column.astype("category").cat
    labels = list(map(plain, own.categories))
    if labels == levels and own.ordered == ordered:
        return column.astype("category")
    column = own.rename_categories(labels).cat.remove_unused_categories()
    unseen = list(column.cat.categories.difference(levels, sort=False))
    if unseen and ordered:
        raise ValueError(
            f"`{name}` holds {unseen[:8]}, which its order {levels[:8]} does not have."
        )
    return column.cat.set_categories(levels + unseen, ordered=ordered)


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


class _Route(ast.NodeTransformer):
    """Sends each call and each piece of arithmetic through a function of `run`."""

    def __init__(self) -> None:
        self.count = 0

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if type(node.op) not in _ARITHMETIC:
            return node
        name = ast.Constant(_ARITHMETIC[type(node.op)])
        return ast.Call(ast.Name("__arithmetic__", ast.Load()), [name, node.left, node.right], [])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Invert):
            return node
        return ast.Call(ast.Name("__negation__", ast.Load()), [node.operand], [])

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        self.count += 1
        name = getattr(node.func, "id", getattr(node.func, "attr", ""))
        function = ast.Constant(None) if isinstance(node.func, ast.Name) else node.func
        head: list[ast.expr] = [ast.Constant(self.count), ast.Constant(name), function]
        return ast.Call(ast.Name("__call__", ast.Load()), head + node.args, node.keywords)

    def _as_it_is(self, node: ast.expr) -> ast.expr:
        return node  # calls in here run many times, so no one result can be remembered

    visit_Lambda = visit_ListComp = visit_DictComp = visit_SetComp = visit_GeneratorExp = _as_it_is


@functools.lru_cache(256)
def _compiled(expression: str) -> Any:
    tree = syntax_tree(expression)
    if any(isinstance(node, ast.BitXor) for node in ast.walk(tree)):
        # On an integer column it would silently be a bitwise exclusive or.
        raise ValueError(
            f"`{shown(expression)}` is evaluated as Python, where a power is `**`, not `^`."
        )
    return compile(ast.fix_missing_locations(ast.Expression(_Route().visit(tree))), "", "eval")


def run(
    expression: str, columns: Mapping[str, Any], context: Mapping[str, Any], states: dict[str, Any]
) -> Any:
    """The first run fills `states[expression]`, and later ones reuse it.

    It holds what transforms such as `center` learn, and summaries such as `x.mean()`.
    """
    code, is_first = _compiled(expression), expression not in states
    state = states.setdefault(expression, {})
    # formulaic's own `exp10` computes `x ** 10`.
    others = {**vars(builtins), **TRANSFORMS, "exp10": lambda x: 10.0**x, **context}
    lengths = [(len(column),) for column in columns.values()]

    def call(place: int, name: str, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if function is None and name not in others:
            raise NameError(name=name)
        function = others[name] if function is None else function
        if getattr(function, "__is_stateful_transform__", False):
            scope = LayeredMapping(LayeredMapping(columns, name="data"), others)
            if name in ("poly", "scale"):  # their powers would overflow an integer column
                args = tuple(1.0 * arg if _is_integers(arg) else arg for arg in args)
            return function(*args, _state=state.setdefault(place, {}), _context=scope, **keywords)
        if place in state:
            return pd.Timestamp(state[place]) if _kind(state[place]) == "M" else state[place]
        result = _without_overflow(function, *args, **keywords)
        if name == "map" and hasattr(result, "cat") and _kind(result.cat.categories) in "iuf":
            result = result.astype(float)  # pandas keeps a mapped factor a factor
        if is_first and _SUMMARY.fullmatch(name):
            is_time = isinstance(result, pd.Timestamp) and result.tz is None
            kept = result.to_numpy() if is_time else result
            is_plain = isinstance(kept, np.ndarray | np.generic | float | int)
            if is_plain and np.shape(kept)[:1] not in lengths:
                state[place] = kept
        return result

    scope = others | {alias(name): column for name, column in columns.items()}
    routes = {"__call__": call, "__arithmetic__": _arithmetic, "__negation__": _negation}
    try:
        with np.errstate(all="ignore"):  # what is not finite gets an error of its own
            return eval(code, scope | routes)
    except Exception as error:
        raise ValueError(_explain(error, shown(expression))) from error


def _explain(error: Exception, expression: str) -> str:
    if isinstance(error, NameError) and error.name in _FROM_R:
        return f"`{error.name}` is R's. Use {_FROM_R[error.name]}."
    if isinstance(error, NameError):
        return (
            f"`{shown(str(error.name))}` in `{expression}` is not a column of the data frame. Put "
            "backticks around a name that is no identifier, and pass functions and constants as "
            "`context`."
        )
    if "`extrapolation`" in str(error):
        return (
            f"`{expression}` is a spline, and some rows lie beyond its range, which is that of the "
            'training rows. Fit it with `extrapolation="extend"` or `"clip"`, or with a wider '
            "`lower_bound` and `upper_bound`."
        )
    return f"`{expression}` cannot be evaluated: {error!r}"


def _kind(value: Any) -> str:
    return str(getattr(getattr(value, "dtype", None), "kind", "?"))


def _is_integers(value: Any) -> bool:
    return _kind(value) in "iu" and np.ndim(value) > 0


def _arithmetic(name: str, left: Any, right: Any) -> Any:
    if name in ("add", "sub") and _kind(left) == _kind(right) == "b":
        left = left.astype(int)  # booleans are numbers, and NumPy's sum of two is their `or`
    if name == "pow" and _kind(right) in "i?" and np.min(right) < 0:
        left = 1.0 * left
    return _without_overflow(getattr(operator, name), left, right)


def _negation(value: Any) -> Any:
    if _is_integers(value):
        raise TypeError("`~` would turn 0 and 1 into −1 and −2. Write `== 0`.")
    return ~value


def _without_overflow(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call `function`. Use floats only if integers overflow, as levels and indices need them."""
    result, owner = function(*args, **keywords), getattr(function, "__self__", None)
    given: list[Any] = [owner, *args]
    integers = [value for value in given if _is_integers(value)]
    if not integers or _kind(result) not in "biuf":
        return result

    def redone(dtype: type) -> Any:
        own, *others = (v.astype(dtype) if _is_integers(v) else v for v in given)
        try:
            converted = function if own is owner else getattr(own, function.__name__)
            return converted(*others, **keywords)
        except Exception:  # the function takes no such numbers
            return None

    def agrees(other: Any) -> bool:
        return np.shape(other) == np.shape(result) and np.allclose(
            np.asarray(other, float), np.asarray(result, float), 1e-6, 0, equal_nan=True
        )

    if (wide := redone(float)) is None or agrees(wide):
        return result
    # The float result may also differ by rounding, or if the function formats it as text. Python's
    # own integers never overflow, so they settle it, slowly.
    if (exact := redone(object)) is not None:
        return result if agrees(exact) else wide
    return wide if all(np.max(np.abs(value)) < 2**53 for value in integers) else result
