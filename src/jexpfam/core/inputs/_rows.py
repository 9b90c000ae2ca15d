"""Checks on rows of data: shapes at trace time, and the first bad row in words."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, map_row_args
from jexpfam.core._hooks import Function
from jexpfam.core._row_sums import are_observable
from jexpfam.core.inputs._batching import map_examples
from jexpfam.numerics._arrays import (
    Data,
    Shape,
    as_numbers,
    as_numbers_or_indices,
    is_list_of_numbers,
)
from jexpfam.numerics._masking import fill_unused
from jexpfam.numerics.tracing._double import in_double
from jexpfam.numerics.tracing._jax_version import is_concrete


def as_rows(name: str, data: Any, is_array: Function = is_list_of_numbers) -> Any:
    """Return a pytree of arrays with one number of rows. `is_array` picks lists that are one."""
    leaves, structure = jax.tree.flatten_with_path(data, is_leaf=is_array)
    arrays = {name + jax.tree_util.keystr(path): leaf for path, leaf in leaves}
    arrays = {key: as_numbers_or_indices(key, leaf) for key, leaf in arrays.items()}
    lengths = {np.shape(array)[:1] for array in arrays.values()}
    if len(lengths) != 1 or lengths <= {(), (0,)}:
        shapes = ", ".join(f"`{key}` {np.shape(array)}" for key, array in arrays.items())
        raise ValueError(
            f"`{name}` must hold arrays with the same number of rows, at least one, along their "
            f"first axis, but the shapes are: {shapes or 'none'}."
        )
    return jax.tree.unflatten(structure, list(arrays.values()))


def count_rows(family: Family, name: str, x: Any) -> int:
    """The `N` of observations with shape `(N,) + event_shape`, which `args` must agree with."""
    shape = np.shape(x)
    if not shape or shape[1:] != family.event_shape:
        wanted = str(("N", *family.event_shape)).replace("'", "")
        raise ValueError(
            f"`{name}` must have shape {wanted}, one observation to a row, but it has "
            f"shape {shape}.{_shape_advice(name, shape, family.event_shape)}"
        )
    if shape[0] == 0:
        raise ValueError(f"`{name}` has no rows.")
    if family.batch_shape not in ((), (1,), shape[:1]):
        raise ValueError(
            f"The family's fixed quantities (`args`, such as trial counts) have batch shape "
            f"{family.batch_shape}, but `{name}` has {shape[0]} rows. "
            "Give one value, or one per row."
        )
    return shape[0]


def _shape_advice(name: str, shape: Shape, event_shape: Shape) -> str:
    if len(shape) != 2 or event_shape:
        return ""
    if shape[1] == 1:
        return f" Pass its one column, `{name}[:, 0]`."
    return (
        " Observations of this family are scalars. For vectors use a family such as "
        f"`multivariate_normal({shape[1]})`; for each column apart, `jax.vmap` or `glm.fit_many`."
    )


def as_weights(weights: Data | None, num_rows: int, name: str = "weights") -> Any:
    """Return `None`, or numbers of shape `(num_rows,)`."""
    if weights is None:
        return None
    weights = as_numbers(name, weights)
    if np.shape(weights) != (num_rows,):
        raise ValueError(
            f"`{name}` must have shape ({num_rows},), one for each row, not {np.shape(weights)}."
        )
    return weights


def leave_out(weights: Array, sound: Array, family: Family, *columns: Array) -> tuple[Any, ...]:
    """Return `(weights, family, *columns)` with the unsound rows of weight zero overwritten."""
    kept = (weights != 0) | sound

    def fill(values: Array) -> Array:
        return values if len(values) == 1 else fill_unused(values, kept)

    family = map_row_args(fill, family)
    return jnp.where(kept, weights, 0), family, *map(fill, columns)


def refuse_rows(name: str, values: Any, bad: Any, problem: str) -> None:
    """Raise for the first row where `bad` holds."""
    rows = np.flatnonzero(np.asarray(bad))
    if rows.size:
        others = f" ({rows.size} rows in all)" if rows.size > 1 else ""
        value = np.array2string(np.asarray(values)[rows[0]], threshold=8)
        raise ValueError(f"`{name}` holds {value} in row {rows[0]}{others}: {problem}")


def check_weights(weights: Any, name: str = "weights") -> None:
    """Raise for concrete weights that are negative, not finite or all zero."""
    if weights is None or not is_concrete(weights):
        return
    values = np.asarray(weights)
    bad = ~(np.isfinite(values) & (values >= 0))
    refuse_rows(name, values, bad, f"{name} must be finite and not negative.")
    if not values.any():
        raise ValueError(f"`{name}` are all zero, so there is no data.")


def check_finite(name: str, values: Any, used: Any = True) -> None:
    """Raise for the first used row that holds NaN or an infinity."""
    values = np.asarray(values)
    bad = ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
    problem = "NaN and infinity are not allowed. Drop such rows or give them weight 0."
    refuse_rows(name, values, bad & used, problem)


def check_observations(family: Family, name: str, x: Any, used: Any = True) -> None:
    """Raise for the first used row that is not finite or that the family cannot produce."""
    check_finite(name, x, used)
    outside = (
        ~np.asarray(map_examples(unbatched.on_support, family, {}, {name: x}, always_double=True))
        & used
    )
    if outside.any():
        row = int(np.argmax(outside))
        support = unbatched.known_support(map_row_args(lambda arg: arg[row % len(arg)], family))
        problem = f"that is off the support of the {family.name} family, which is {support}."
        refuse_rows(name, x, outside, problem)
    impossible = ~np.asarray(in_double(are_observable, family, x, like=x)) & used
    problem = (
        f"the {family.name} family's sufficient statistic or log base measure is not finite "
        "there, so it is off the support or on its edge."
    )
    refuse_rows(name, x, impossible, problem)
