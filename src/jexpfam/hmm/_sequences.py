"""Reading one sequence or a batch of them, and keeping their padding out of every result."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._family import Family, arg_batch_shapes, require_family, with_args
from jexpfam.core.inputs._rows import refuse_rows
from jexpfam.numerics._arrays import Data, Shape, as_numbers, leading_shape
from jexpfam.numerics._labels import column_names, require_aligned
from jexpfam.numerics._masking import fill_unused
from jexpfam.numerics.tracing._jax_version import is_concrete


def as_sequences(family: Family, x: Data, lengths: Data | None, **others: Any) -> tuple[Any, Any]:
    """`x` with shape `batch + (T,) + event_shape`, and its lengths, with shape `batch`."""
    require_family(family)
    require_aligned(x=x, lengths=lengths, family=family, **others)
    if str(getattr(x, "dtype", "")) == "object":  # such as a Series that holds lists
        x = x.tolist()
    if lengths is None and _is_ragged(x):
        x, lengths = _padded([as_numbers("x", one) for one in x], family.event_shape)
    elif lengths is None and len(column_names(x) or ()) > 1 and not family.event_shape:
        raise ValueError(
            "`x` is a data frame, but the family's observations are scalars. Pass one column, or "
            "use a `product` for all. If each row is a sequence, pass `x.to_numpy()`."
        )
    x = as_numbers("x", x)
    steps = leading_shape("x", x, family.event_shape)
    if not steps or 0 in steps:
        raise ValueError(f"`x` must hold at least one step, but its shape is {np.shape(x)}.")
    if lengths is None and steps[-1] == 1 < np.prod(steps):
        raise ValueError(
            f"`x` has shape {np.shape(x)}, which reads as sequences of one step each. For one "
            "sequence, pass its column: `x[:, 0]`. If you mean that, pass `lengths` too."
        )
    require_per_step("The family's `args`", family.batch_shape, steps)
    lengths = np.full(steps[:-1], steps[-1]) if lengths is None else as_numbers("lengths", lengths)
    if np.shape(lengths) != steps[:-1]:
        raise ValueError(
            f"`lengths` must have shape {steps[:-1]}, one for each sequence of `x`, not "
            f"{np.shape(lengths)}. For sequences that are joined end to end, pass the list "
            "`np.split(x, np.cumsum(lengths)[:-1])` and no `lengths`."
        )
    if getattr(lengths, "itemsize", 4) < 4:  # or the number of steps might not fit their type
        lengths = lengths.astype(np.int32)
    if is_concrete(lengths):
        given, problem = np.ravel(lengths), f"it must be a whole number from 0 to {steps[-1]}."
        refuse_rows("lengths", given, ~are_valid(given, steps[-1]), problem)
    return x, lengths


def _is_ragged(x: Any) -> bool:
    return isinstance(x, list | tuple) and all(map(np.iterable, x)) and len(set(map(len, x))) > 1


def _padded(sequences: list[Any], event_shape: Shape) -> tuple[Any, Any]:
    lengths, rows = np.array([len(one) for one in sequences]), []
    xp: Any = np if is_concrete(sequences) else jnp
    for index, one in enumerate(sequences):
        if len(one) and one.shape[1:] != event_shape:
            raise ValueError(
                f"`x[{index}]` has shape {one.shape}, but each of its steps must have the shape of "
                f"one observation, {event_shape}. Of a column of scalars, pass `x[{index}][:, 0]`."
            )
        padding = np.zeros((lengths.max() - len(one), *event_shape), one.dtype)
        rows.append(xp.concatenate([one.reshape(-1, *event_shape), padding]))
    return xp.stack(rows), lengths


def are_valid(lengths: Any, num_steps: int) -> Any:
    """Which lengths a sequence of `num_steps` can have."""
    return (lengths >= 0) & (lengths <= num_steps) & (lengths % 1 == 0)


def require_per_step(name: str, batch: Shape, steps: Shape) -> None:
    """Refuse batch axes that do not broadcast to the `batch + (T,)` of the observations."""
    pairs = zip(batch[::-1], steps[::-1], strict=False)
    if len(batch) > len(steps) or any(own not in (1, size) for own, size in pairs):
        raise ValueError(
            f"{name} have batch shape {batch}, which does not broadcast to the steps of `x`, "
            f"{steps}. Give one value for all steps, or one for each."
        )


def are_present(lengths: Array, steps: Shape) -> Array:
    """Which steps are not padding."""
    return jnp.expand_dims(jnp.arange(steps[-1]), range(len(steps) - 1)) < lengths[..., None]


def to_rows(values: Array, ndim: int, present: Array) -> Array:
    """One row for each step, with a real step in place of padding; one for all if they share it.

    The last `ndim` axes of `values` belong to one step.
    """
    batch, own = values.shape[: values.ndim - ndim], values.shape[values.ndim - ndim :]
    if np.prod(batch) == 1 < present.size:
        return values.reshape(own)
    rows = jnp.broadcast_to(values, present.shape + own).reshape(-1, *own)
    return fill_unused(rows, present.reshape(-1))


def family_of_rows(family: Family, present: Array) -> Family:
    """`to_rows` for each of the family's `args`."""
    triples = zip(family.args, family.arg_ndims, arg_batch_shapes(family), strict=True)
    args = [to_rows(arg, ndim, present) if batch else arg for arg, ndim, batch in triples]
    return with_args(family, args)
