"""From a function of one example to a checked, broadcasting, jitted function of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._family import Family, Shape, require_family, with_args
from jexpfam.numerics._arrays import Data, as_numbers, cast, float_dtype

_NONE: Mapping[str, Data] = {}


def map_examples(
    function: Callable[..., Any],
    family: Family,
    params: Mapping[str, Data] = _NONE,
    observations: Mapping[str, Data] = _NONE,
    scalars: Mapping[str, Data] = _NONE,
) -> Any:
    """Apply `function(family, *params, *observations, *scalars)` to each example of a batch.

    The keys name the arguments in error messages. `params` set the dtype, or else `observations`.
    `function` must be defined once, at module level or by `bind`, or each call compiles anew.
    """
    require_family(family)
    for name, value in params.items():
        if isinstance(value, Mapping) or hasattr(value, "natural_params"):
            raise TypeError(
                f"`{name}` must be an array of parameters, not {type(value).__name__}. Pass an "
                "estimate's `natural_params`, or convert textbook ones with `from_standard`."
            )
    groups = (params, observations, scalars)
    values = [[as_numbers(name, value) for name, value in group.items()] for group in groups]
    return _map_examples(function, tuple(map(tuple, groups)), family, values)


@jax.jit(static_argnums=(0, 1))
def _map_examples(
    function: Callable[..., Any],
    names: tuple[tuple[str, ...], ...],
    family: Family,
    values: list[list[Any]],
) -> Any:
    dtype = float_dtype(*(values[0] or values[1]))
    operands = {
        name: (cast(value, dtype), shape)
        for group, group_values, shape in zip(
            names, values, (family.param_shape, family.event_shape, ()), strict=True
        )
        for name, value in zip(group, group_values, strict=True)
    }
    return broadcast_over(function, cast_args(family, dtype), operands)


def cast_args(family: Family, dtype: Any) -> Family:
    """The family with its `args` in the working dtype."""
    return with_args(family, [cast(arg, dtype) for arg in family.args])


def leading_shape(name: str, value: Any, trailing: Shape) -> Shape:
    """The batch axes of `value`, whose shape must end in `trailing`."""
    shape = np.shape(value)
    split = len(shape) - len(trailing)
    if split < 0 or shape[split:] != trailing:
        raise ValueError(
            f"`{name}` has shape {shape}, but for this family its last axes must be {trailing}."
        )
    return shape[:split]


def broadcast_over(
    function: Callable[..., Any], family: Family, operands: Mapping[str, tuple[Array, Shape]]
) -> Any:
    """Map `function(family, *operands)` over the broadcast batch axes of operands and `args`.

    Each operand comes with the shape of one example. An operand is not expanded along an axis on
    which it is constant, so `A(η)` is computed once for a million observations.
    """
    batches = {name: leading_shape(name, *operand) for name, operand in operands.items()}
    for index, (arg, ndim) in enumerate(zip(family.args, family.arg_ndims, strict=True)):
        batches[f"family.args[{index}]"] = np.shape(arg)[: np.ndim(arg) - ndim]
    try:
        batch = np.broadcast_shapes(*batches.values())
    except ValueError:
        shapes = ", ".join(f"`{name}` {shape}" for name, shape in batches.items())
        raise ValueError(f"The batch axes do not broadcast: {shapes}.") from None

    def one_example(*values: Array) -> Any:
        return function(with_args(family, values[len(operands) :]), *values[: len(operands)])

    values = [value for value, _ in operands.values()] + list(family.args)
    with jax.default_matmul_precision("highest"):
        return _nested_vmap(one_example, values, list(batches.values()), batch)


def _nested_vmap(
    function: Callable[..., Any], values: Sequence[Array], batches: Sequence[Shape], batch: Shape
) -> Any:
    for axis in range(-1, -len(batch) - 1, -1):
        in_axes = [0 if len(own) >= -axis and own[axis] != 1 else None for own in batches]
        function = jax.vmap(function, tuple(in_axes), axis_size=batch[axis])
    return function(
        *(
            jnp.squeeze(value, [axis for axis, size in enumerate(own) if size == 1])
            for value, own in zip(values, batches, strict=True)
        )
    )
