"""The labels of data frames and their columns. Every argument that may have some is read here.

Rows are paired by position, so labels that say otherwise are refused. Columns and coefficients are
matched by name. An object that was made from labelled data, such as a family with a column of
trials, keeps their labels as `_labels`. That is no part of its pytree, so `jit` never sees them.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

_T = TypeVar("_T")


def labels_of(value: Any) -> tuple[Any, ...]:
    """The labels along each axis, or `None` for an axis that has none. An array gives `()`."""
    if hasattr(value, "_labels"):
        return value._labels
    if hasattr(value, "iloc"):
        return tuple(value.axes)
    if isinstance(value, Mapping):  # of columns
        return next((own[:1] for own in map(labels_of, value.values()) if own), ())
    return () if (table := _as_table(value)) is None else (None, table.columns)


def row_labels(value: Any) -> Any:
    """The labels along the first axis, or `None`."""
    return next(iter(labels_of(value)), None)


def column_names(value: Any) -> tuple[str, ...] | None:
    """The column names of a data frame."""
    labels = labels_of(value)
    return None if len(labels) < 2 or labels[1] is None else tuple(map(str, labels[1]))


def keep_labels(made: _T, **sources: Any) -> _T:
    """Let an object remember the labels of the per-row `sources` that it was just made from."""
    require_aligned(**sources)
    vars(made)["_labels"] = max(map(labels_of, sources.values()), key=len, default=())
    return made


def _as_table(value: Any) -> Any:
    """A polars, Arrow or other data frame as that of narwhals; `None` for anything else."""
    if not hasattr(value, "columns") or hasattr(value, "iloc"):
        return None
    import narwhals  # only those who pass such a frame wait for it

    table = narwhals.from_native(value, eager_only=True, pass_through=True)
    return table if isinstance(table, narwhals.DataFrame) else None


def columns_without_numbers(value: Any) -> list[str]:
    """The columns of a data frame whose type is text, a date or the like."""
    if hasattr(value, "iloc") and value.ndim == 2:
        return [str(name) for name, dtype in value.dtypes.items() if dtype.kind not in "biuf"]
    schema = {} if (table := _as_table(value)) is None else table.schema
    return [name for name, d in schema.items() if not d.is_numeric() and not d.is_boolean()]


def named_parts(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with a list of columns or designs taken apart as `name[0]`, `name[1]`, ..."""
    parts: dict[str, Any] = {}
    for name, value in arguments.items():
        is_list = isinstance(value, list | tuple) and value and not np.isscalar(value[0])
        if is_list and any(type(part) is not list and labels_of(part) for part in value):
            parts |= {f"{name}[{index}]": part for index, part in enumerate(value)}
        else:
            parts[name] = value
    return parts


def require_aligned(**arguments: Any) -> None:
    """Refuse arguments that list the same rows in different orders."""
    require_one_order({name: row_labels(v) for name, v in named_parts(arguments).items()})


def require_one_order(labels: Mapping[str, Any], what: str = "rows") -> None:
    """`require_aligned` for the labels along any axis of each argument; `None` if it has none."""
    distinct: dict[str, Any] = {}
    for name, own in labels.items():
        if own is not None and not any(_are_equal(own, seen) for seen in distinct.values()):
            distinct[name] = own
    for (first, left), (second, right) in itertools.combinations(distinct.items(), 2):
        if len(left) == len(right) and (place := _first_clash(left, right)) is not None:
            raise ValueError(
                f"`{first}` and `{second}` label the same {what} in different orders: at position "
                f"{place} they have {left[place]} and {right[place]}. They are paired by position. "
                "Put them in one order, as with `.loc`, or pass `.to_numpy()` if the positions "
                "are right."
            )


def _are_equal(left: Any, right: Any) -> bool:
    return left.equals(right) if hasattr(left, "equals") else list(left) == list(right)


def _first_clash(*indexes: Any) -> int | None:
    """Where the labels that two indexes share first differ. A shift, as of a lag, is no clash."""
    left, right = map(np.asarray, indexes)
    is_unlabelled = any(np.array_equal(v, np.arange(len(v))) for v in (left, right))
    kinds = {left.dtype.kind, right.dtype.kind}
    if kinds - set("iuf") and kinds != {"M"}:  # as text, since a header holds numbers so
        left, right = (np.array([str(v).removesuffix(".0") for v in own]) for own in (left, right))
    elif all((own[1:] >= own[:-1]).all() for own in (left, right)):
        return None
    shared = left[np.isin(left, right)], right[np.isin(right, left)]
    # The default labels 0, 1, ... meet others by chance, unless those are a permutation of them.
    if len(shared[0]) != len(shared[1]) or (is_unlabelled and len(shared[0]) < len(left)):
        return None
    return None if np.array_equal(*shared) else int((left != right).argmax())


def places_by_name(
    argument: str, labels: Any, names: Sequence[str], are_given: bool = True
) -> list[int] | None:
    """Where each of `names` stands among an argument's `labels`; `None` to go by position.

    Names that the user has not given, such as `x0`, are not expected to occur.
    """
    if labels is None:
        return None
    given = [": ".join(map(str, v)) if isinstance(v, tuple) else str(v) for v in labels]
    places = {label: place for place, label in enumerate(given)}
    if len(given) == len(names) == len(places) and places.keys() == set(names):
        return [places[name] for name in names]
    is_misplaced = any(places.get(name, place) != place for place, name in enumerate(names))
    is_unlabelled = list(labels) == list(range(len(given)))
    if is_unlabelled or given == list(names) or not (are_given or is_misplaced):
        return None
    faults = {
        "lacks": [name for name in names if name not in places],
        "has the unknown": [label for label in places if label not in names],
        "repeats": [label for place, label in enumerate(given) if places[label] != place],
    }
    found = " and ".join(f"{fault} {some[:8]}" for fault, some in faults.items() if some)
    raise ValueError(
        f"`{argument}` is matched by its labels, but it {found}. Label it with {list(names[:8])}"
        f"{'...' * (len(names) > 8)}, or pass `.to_numpy()` to match by position."
    )


def by_name(
    argument: str, value: Any, names: Sequence[str], axis: int = 0, are_given: bool = True
) -> Any:
    """`value`, with any labels along an axis in the order of `names`."""
    labels = (*labels_of(value), None, None)[axis]
    if (places := places_by_name(argument, labels, names, are_given)) is None:
        return value
    return take_columns(value, places) if axis else value.iloc[places]


def take_columns(frame: Any, places: list[int]) -> Any:
    """Some columns of any data frame."""
    if hasattr(frame, "iloc"):
        return frame.iloc[:, places]
    return _as_table(frame)[:, places].to_native()
