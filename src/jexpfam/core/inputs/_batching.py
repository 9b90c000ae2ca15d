"""From a function of one example to a checked, broadcasting, jitted function of arrays."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._family import Family, arg_batch_shapes, require_family, with_args
from jexpfam.core._unbatched import in_domain, support_of
from jexpfam.numerics._arrays import (
    FOR_SINGLE,
    Data,
    Shape,
    as_numbers,
    cast,
    float_dtype,
    leading_shape,
)
from jexpfam.numerics.solvers._status import warn
from jexpfam.numerics.tracing._double import compiled, in_double, is_float64, would_round
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._static import bind

_NONE: Mapping[str, Data] = {}


def evaluate(
    function: Callable[..., Any], family: Family, *args: Any, like: Any, always_double: bool = False
) -> Any:
    """`function(family, *args)`, compiled, with results in the precision of `like`.

    This decides in which precision a family's functions run. It is float64, unless the family has
    `single_precision`. Even then it is if float32 would round parameters that are known now, or
    outside a transformation any input.
    """
    if family.single_precision and not always_double and not is_float64(like):
        known = (family, args) if is_eager(family, args) else like if is_concrete(like) else ()
        if not would_round(known):
            return compiled(function)(family, *args)
    return in_double(function, family, *args, like=like)


def map_examples(
    function: Callable[..., Any],
    family: Family,
    params: Mapping[str, Data] = _NONE,
    observations: Mapping[str, Data] = _NONE,
    scalars: Mapping[str, Data] = _NONE,
    *,
    always_double: bool = False,
) -> Any:
    """Apply `function(family, *params, *observations, *scalars)` to each example of a batch.

    The keys name the arguments in error messages. `params` set the dtype, or else `observations`.
    `always_double` is for solvers and integrals, as in `evaluate`.
    Outside `jit`, it warns of a NaN that comes from an `eta` outside the domain.
    `function` must be defined once, at module level or by `bind`, or each call compiles anew.
    """
    require_family(family)
    groups = (params, observations, scalars)
    values = [[as_parameters(*named) for named in params.items()]]
    values += [[as_numbers(*named) for named in group.items()] for group in groups[1:]]
    mapped = bind(_map_examples, function=function, names=tuple(map(tuple, groups)))
    result, is_spoilt = evaluate(
        mapped, family, values, like=values[0] or values[1], always_double=always_double
    )
    if is_spoilt is not None and is_eager(is_spoilt, family, values) and is_spoilt:
        named = zip(params, values[0], strict=True)
        warn_if_outside(family, {name: eta for name, eta in named if _is_natural(name)})
    return result


def as_parameters(name: str, value: Data) -> Any:
    """`as_numbers`, with a hint for what is often passed in place of parameters."""
    if isinstance(value, Mapping) or hasattr(value, "natural_params"):
        raise TypeError(
            f"`{name}` must be an array of parameters, not {type(value).__name__}. Pass an "
            "estimate's `natural_params`, convert textbook ones with `from_standard`, or "
            "flatten a structured one with `family.ravel`."
        )
    return as_numbers(name, value)


def warn_if_outside(family: Family, members: Mapping[str, Any]) -> bool:
    """Say why a result is NaN, and return true, if concrete parameters are outside the domain."""
    for name, eta in members.items():
        outside = map_examples(_is_outside, family, {name: eta})
        if count := int(jnp.sum(outside)):
            where = f" for {count} of {outside.size} members" if outside.ndim else ""
            advice = "with `from_standard`, and " if family.standard else "yourself, and "
            warn(
                f"`{name}` is outside the domain of the {family.name} family{where}, so the result "
                f"is NaN. It takes natural parameters: convert textbook ones {advice}a network's "
                "output with `from_unconstrained`."
            )
            return True
    return False


@jax.jit
def has_nan(tree: Any) -> Array:
    """Whether any leaf holds a NaN."""
    flags = [jnp.any(jnp.isnan(leaf)) for leaf in jax.tree.leaves(tree)]
    return functools.reduce(operator.or_, flags, jnp.asarray(False))


def _is_outside(family: Family, eta: Array) -> Array:
    return ~in_domain(family, eta) & ~jnp.any(jnp.isnan(eta))


def _is_natural(name: str) -> bool:
    return name.partition("_")[0] == "eta"


def _map_examples(
    family: Family,
    values: list[list[Any]],
    function: Callable[..., Any],
    names: tuple[tuple[str, ...], ...],
) -> tuple[Any, Array | None]:
    """Return the result and, for a function of natural parameters, whether it holds NaN."""
    dtype = float_dtype(*(values[0] or values[1]))
    family = cast_args(family, dtype)
    values[1] = [widen(family, name, x, dtype) for name, x in zip(names[1], values[1], strict=True)]
    operands = {
        name: (cast(value, dtype), shape)
        for group, group_values, shape in zip(
            names, values, (family.param_shape, family.event_shape, ()), strict=True
        )
        for name, value in zip(group, group_values, strict=True)
    }
    result = broadcast_over(function, family, operands)
    return result, has_nan(result) if any(map(_is_natural, names[0])) else None


def widen(family: Family, name: str, x: Any, dtype: Any) -> Array:
    """Cast observations. Those that a narrower dtype rounded off the support are put back on it."""
    given, x = jnp.result_type(x), cast(x, dtype)
    is_half = jnp.issubdtype(given, jnp.floating) and given.itemsize < 4
    if family.support is None or not (is_half or FOR_SINGLE.value):
        return x

    def repair(family: Family, x: Array) -> Array:
        return support_of(family)._repair(x, float(jnp.finfo(given if is_half else np.float32).eps))  # type: ignore[union-attr]

    return broadcast_over(repair, family, {name: (x, family.event_shape)})


def cast_args(family: Family, dtype: Any) -> Family:
    """The family with its `args` in the working dtype."""
    return with_args(family, [cast(arg, dtype) for arg in family.args])


def broadcast_over(
    function: Callable[..., Any], family: Family, operands: Mapping[str, tuple[Array, Shape]]
) -> Any:
    """Map `function(family, *operands)` over the broadcast batch axes of operands and `args`.

    Each operand comes with the shape of one example. An operand is not expanded along an axis on
    which it is constant, so `A(η)` is computed once for a million observations.
    """

    def one_example(*values: Array) -> Any:
        return function(with_args(family, values[len(operands) :]), *values[: len(operands)])

    with jax.default_matmul_precision("highest"):
        return map_batches(one_example, {**operands, **arg_operands(family)})


def arg_operands(family: Family) -> dict[str, tuple[Array, Shape]]:
    """The family's `args`, each with the shape of one example."""
    pairs = enumerate(zip(family.args, arg_batch_shapes(family), strict=True))
    return {f"family.args[{i}]": (arg, np.shape(arg)[len(batch) :]) for i, (arg, batch) in pairs}


def common_batch(operands: Mapping[str, tuple[Array, Shape]], advice: str = "") -> Shape:
    """The shape to which the operands' batch axes broadcast."""
    batches = {name: leading_shape(name, *operand) for name, operand in operands.items()}
    try:
        return np.broadcast_shapes(*batches.values())
    except ValueError:
        shapes = ", ".join(f"`{name}` {shape}" for name, shape in batches.items())
        raise ValueError(f"The batch axes do not broadcast: {shapes}.{advice}") from None


def map_batches(function: Callable[..., Any], operands: Mapping[str, tuple[Array, Shape]]) -> Any:
    """`broadcast_over` with no family, and in the caller's precision of products."""
    batches = [leading_shape(name, *operand) for name, operand in operands.items()]
    values, batch = [value for value, _ in operands.values()], common_batch(operands)
    for axis in range(-1, -len(batch) - 1, -1):
        in_axes = [0 if len(own) >= -axis and own[axis] != 1 else None for own in batches]
        function = jax.vmap(function, tuple(in_axes), axis_size=batch[axis])
    return function(
        *(
            jnp.squeeze(value, [axis for axis, size in enumerate(own) if size == 1])
            for value, own in zip(values, batches, strict=True)
        )
    )
