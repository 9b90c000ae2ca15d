"""The check that a family's three functions can be traced, and give the right shapes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jexpfam.core._hooks import Function
from jexpfam.numerics._arrays import Shape, float_dtype
from jexpfam.numerics._layout import Layout


@functools.lru_cache(maxsize=512)
def traced_layout(statistic: Function, event_shape: Shape, arg_shapes: tuple[Shape, ...]) -> Layout:
    """Trace `s`, and return the structure of its output."""
    return _traced("sufficient_statistic", statistic, Layout.of, (event_shape, *arg_shapes))


@functools.lru_cache(maxsize=512)
def traced_param_shape(
    functions: tuple[Function, ...],
    event_shape: Shape,
    arg_shapes: tuple[Shape, ...],
) -> Shape:
    """Trace `s`, and `M` and `A` if they follow it, and refuse outputs of the wrong shape."""
    statistic, *others = functions
    shape = traced_layout(statistic, event_shape, arg_shapes).flat_shape
    names = "log_base_measure", "log_partition"
    for name, function, argument in zip(names, others, (event_shape, shape), strict=False):
        found = _traced(name, function, lambda v: jnp.asarray(v).shape, (argument, *arg_shapes))
        if found != ():
            raise ValueError(
                f"`{name}` must return a scalar for one input of shape {argument}, "
                f"but it returns shape {found}. Sum over the entries."
            )
    return shape


def _traced(
    name: str, function: Function, describe: Callable[[Any], Any], shapes: tuple[Shape, ...]
) -> Any:
    found, inputs = [], [jax.ShapeDtypeStruct(shape, float_dtype()) for shape in shapes]
    try:
        jax.eval_shape(lambda *values: found.append(describe(function(*values))), *inputs)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"`{name}` failed on float inputs of shapes {list(shapes)}: "
            f"{str(error).splitlines()[0]}\nIt must use jax.numpy with no Python `if` on "
            "values, and take the family's `args` after its first argument. Set `event_shape` "
            "if one observation is not a scalar, `event_dtype=int` if it is an index, and "
            "`arg_ndims` if one of `args` is not a scalar."
        ) from error
    return found[0]
