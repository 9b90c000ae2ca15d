"""From the functions that a user declares to those that the library calls.

The library holds `η` as one flat array and observations as floats. A declaration may work on the
structure that `s` returns, and on integers. Tracing finds that structure, and wrong shapes.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jexpfam.core._hooks import Function
from jexpfam.core.supports._integration import UnnormalizedDensity
from jexpfam.numerics._arrays import Shape, float_dtype
from jexpfam.numerics._layout import Layout
from jexpfam.numerics.saving._format import saved_as
from jexpfam.numerics.tracing._double import in_wide_mode
from jexpfam.numerics.tracing._jax_version import eagerly
from jexpfam.numerics.tracing._static import bind


class Role(enum.Enum):
    """What a declared function takes or returns, as far as it may need converting."""

    PARAM = "a natural, mean or unconstrained parameter, which is flat or structured"
    OBSERVATION = "an observation, of floats or of integers"
    OTHER = "anything else"


PARAM, OBSERVATION, OTHER = Role


class Signature(NamedTuple):
    """What a function takes before the family's `args`, and what it returns."""

    takes: tuple[Role, ...]
    returns: Role = OTHER


_OF_PARAM = Signature(takes=(PARAM,))
_OF_PARAM_AND_OBSERVATION = Signature(takes=(PARAM, OBSERVATION))
_PARAM_TO_PARAM = Signature(takes=(PARAM,), returns=PARAM)
_SIGNATURES = {
    "sufficient_statistic": Signature(takes=(OBSERVATION,), returns=PARAM),
    "log_base_measure": Signature(takes=(OBSERVATION,)),
    "log_partition": _OF_PARAM,
    "domain": _OF_PARAM,
    "interior_point": Signature(takes=(), returns=PARAM),
    "sampler": Signature(takes=(OTHER, PARAM)),
}
_HOOK_SIGNATURES = {
    "closed_forms": {
        **dict.fromkeys(["from_mean", "guess_from_mean"], _PARAM_TO_PARAM),
        **dict.fromkeys(["entropy", "mean", "variance", "in_domain"], _OF_PARAM),
        **dict.fromkeys(["log_prob", "inner_product", "log_tails"], _OF_PARAM_AND_OBSERVATION),
        "kl_divergence": Signature(takes=(PARAM, PARAM)),
        "solve_fisher": Signature(takes=(PARAM, PARAM, OTHER), returns=PARAM),
    },
    "frame": {
        "centre": _OF_PARAM,
        "shift": Signature(takes=(PARAM, OTHER), returns=PARAM),
        "statistic": Signature(takes=(OBSERVATION, OTHER), returns=PARAM),
    },
    "unconstrained": {"forward": _PARAM_TO_PARAM, "inverse": _PARAM_TO_PARAM},
    "standard": {"to_standard": _OF_PARAM, "from_standard": Signature(takes=(), returns=PARAM)},
}


def _layout_for(*args: Any, statistic: Function, event_shape: Shape) -> Layout:
    """From one example's `args`, whose shapes may matter, to the layout of `s`."""
    return traced_layout(statistic, event_shape, tuple(map(np.shape, args)))


@saved_as(lambda adapted: adapted.function)
@dataclasses.dataclass(frozen=True)
class _Adapted:
    """A declared function, behind the conversions that its `signature` calls for."""

    function: Function
    signature: Signature
    takes_integers: bool
    layout: Function | None

    def __call__(self, *values: Any, **params: Any) -> Any:
        takes, returns = self.signature
        args = values[len(takes) :]
        layout = self.layout and self.layout(*args)

        def convert(role: Role, value: Any) -> Any:
            if role is OBSERVATION and self.takes_integers:
                return jnp.asarray(value).astype(int)
            # A user's function that calls this one passes a parameter that is structured already.
            is_flat = layout and getattr(value, "shape", None) == layout.flat_shape
            return layout.unravel(value) if layout and role is PARAM and is_flat else value

        result = self.function(*map(convert, takes, values), *args, **params)
        return _flattened(layout, result) if layout and returns is PARAM else result


def adapted(fields: Mapping[str, Any], arg_shapes: tuple[Shape, ...]) -> dict[str, Any]:
    """A family's fields, whose functions all take a flat `η` and a float `x`."""
    fields, takes_integers = _map_functions(declared, fields), fields["event_dtype"] is int
    statistic, layout = fields["sufficient_statistic"], Layout.of(0.0)
    if takes_integers:
        statistic = _Adapted(statistic, Signature(takes=(OBSERVATION,)), True, None)
    layout_of = bind(_layout_for, statistic=statistic, event_shape=fields["event_shape"])
    # A family that is made from others is flat already, and its `args` are only stand-ins yet.
    if fields["_traits"].layout is None:
        # `replace` may still mend a wrong `event_shape`. If not, the first use reports it.
        with contextlib.suppress(UntraceableError):
            layout = traced_layout(statistic, fields["event_shape"], arg_shapes)

    def adapt(function: Function, signature: Signature) -> Function:
        casts = takes_integers and OBSERVATION in signature.takes
        ravels = not layout.is_flat and PARAM in (*signature.takes, signature.returns)
        if not (casts or ravels) or isinstance(function, UnnormalizedDensity):
            return function
        return _Adapted(function, signature, casts, layout_of if ravels else None)

    if not layout.is_flat and not callable(point := fields["interior_point"]) and point is not None:
        with eagerly():
            fields["interior_point"] = _flattened(layout, point)
    return _map_functions(adapt, fields)


def declared_layout(statistic: Function) -> Callable[..., Layout] | None:
    """From `args` to the structure that an adapted `s` was declared with, if it has one."""
    return statistic.layout if isinstance(statistic, _Adapted) else None


def declared(function: Any, *_: Signature) -> Any:
    """A function as the user gave it."""
    return function.function if isinstance(function, _Adapted) else function


def _flattened(layout: Layout, value: Any) -> Any:
    """A scalar, which stands for every entry, and a vector that is flat already pass unchanged."""
    is_numbers = type(value) in (list, tuple) and all(map(np.isscalar, value))
    if np.isscalar(value) or is_numbers or getattr(value, "shape", None) in ((), layout.flat_shape):
        return value
    return layout.ravel([jnp.asarray(leaf) for leaf in layout.leaves(value)])


def _map_functions(
    change: Callable[[Function, Signature], Function], fields: Mapping[str, Any]
) -> dict[str, Any]:
    def changed(values: Mapping[str, Any], signatures: Mapping[str, Signature]) -> dict[str, Any]:
        new = {n: change(values[n], s) for n, s in signatures.items() if callable(values[n])}
        return {name: function for name, function in new.items() if function is not values[name]}

    def changed_hook(hook: Any, signatures: Mapping[str, Signature]) -> Any:
        if isinstance(hook, tuple):
            return tuple(changed_hook(one, signatures) for one in hook)
        new = hook is not None and changed(vars(hook), signatures)
        return dataclasses.replace(hook, **new) if new else hook

    hooks = {name: changed_hook(fields[name], s) for name, s in _HOOK_SIGNATURES.items()}
    return {**fields, **changed(fields, _SIGNATURES), **hooks}


class UntraceableError(ValueError):
    """A declared function does not accept the shapes or the traced values that it is given."""


@functools.lru_cache(maxsize=512)
def traced_layout(statistic: Function, event_shape: Shape, arg_shapes: tuple[Shape, ...]) -> Layout:
    """Trace `s`, and return the structure of its output."""
    return _traced("sufficient_statistic", statistic, Layout.of, (event_shape, *arg_shapes))


@functools.lru_cache(maxsize=512)
def traced_param_shape(
    functions: tuple[Function, ...],
    event_shape: Shape,
    arg_shapes: tuple[Shape, ...],
    is_single: bool,
) -> Shape:
    """Trace `s`, and `M` and `A` if they follow it, and refuse outputs of the wrong shape."""
    statistic, *others = functions
    shape = traced_layout(statistic, event_shape, arg_shapes).flat_shape
    names = "log_base_measure", "log_partition"
    for name, function, argument in zip(names, others, (event_shape, shape), strict=False):
        with contextlib.nullcontext() if is_single else in_wide_mode():
            found = _traced(name, function, lambda v: jnp.asarray(v).shape, (argument, *arg_shapes))
        if found != ():
            raise ValueError(
                f"`{name}` must return a scalar for one input of shape {argument}, "
                f"but it returns shape {found}. Sum over the entries."
            )
    return shape


@functools.lru_cache(maxsize=512)
def is_stepwise(statistic: Function, shapes: tuple[Shape, ...]) -> bool:
    """Whether `s` has no slope in `x`, as counts have none. `shapes` are those of its inputs."""

    def slope(x: Any, *args: Any) -> Any:
        # Only a slope that ignores the direction can give one value for a batch of directions.
        along = jax.linearize(lambda x: statistic(x, *args), x)[1]
        return jax.vmap(along, out_axes=None)(x[None])

    try:
        jax.eval_shape(slope, *(jax.ShapeDtypeStruct(shape, float_dtype()) for shape in shapes))
    except (ValueError, TypeError, NotImplementedError):
        return False
    return True


def _traced(
    name: str, function: Function, describe: Callable[[Any], Any], shapes: tuple[Shape, ...]
) -> Any:
    found, inputs = [], [jax.ShapeDtypeStruct(shape, float_dtype()) for shape in shapes]
    try:
        jax.eval_shape(lambda *values: found.append(describe(function(*values))), *inputs)
    except (TypeError, ValueError, IndexError) as error:
        raise UntraceableError(
            f"`{name}` failed on float inputs of shapes {list(shapes)}: "
            f"{str(error).splitlines()[0]}\nIt must use jax.numpy with no Python `if` on "
            "values, and take the family's `args` after its first argument. Set `event_shape` "
            "if one observation is not a scalar, `event_dtype=int` if it is an index, and "
            "`arg_ndims` if one of `args` is not a scalar. It runs in float64, so take dtypes from "
            "its inputs, or set `single_precision=True`."
        ) from error
    return found[0]
