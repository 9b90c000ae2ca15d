"""What the transformations share: checks, maps over a batch, and wrapping another optimizer."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core.combinators._pooling import pool_shared
from jexpfam.core.inputs._batching import broadcast_over, cast_args, evaluate
from jexpfam.numerics._arrays import float_dtype, leading_shape
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import bind

_SEARCHES = optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState


def require_params(name: str, params: optax.Params | None) -> None:
    """Refuse an `update` that was not given the parameters."""
    if params is None:
        raise ValueError(
            f"`{name}` needs the current `params`. Call `update(grads, state, params)`."
        )


def require_non_negative(**settings: Any) -> None:
    """Refuse a setting that is known now and is not one finite number of at least 0."""
    for name, value in settings.items():
        if np.ndim(value) or (is_concrete(value) and not 0 <= np.asarray(value) < np.inf):
            raise ValueError(f"`{name}` must be one finite number, at least 0, but it is {value}.")


def scale_by_rate(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """`optax.scale_by_learning_rate`, but a wrong type fails now and not at the first update."""
    is_number = isinstance(learning_rate, numbers.Real | Array | np.ndarray)
    if not (is_number or callable(learning_rate)):
        raise TypeError(
            "`learning_rate` must be a number or a schedule, not of type "
            f"{type(learning_rate).__name__}."
        )
    return optax.scale_by_learning_rate(learning_rate)


def require_arguments(name: str, function: Any, *arguments: str) -> None:
    """Refuse anything that cannot be called with these positional arguments."""
    wanted = f"`{name}` must be a function of `({', '.join(arguments)})`"
    if not callable(function):
        raise TypeError(f"{wanted}, not {function!r}.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        signature.bind(*arguments)
    except ValueError:
        return  # Some compiled functions have no signature to read.
    except TypeError:
        raise TypeError(f"{wanted}, but it takes `({', '.join(signature.parameters)})`.") from None


def require_leaves(family: Family, params: optax.Params) -> None:
    """Refuse a list or a dict of single numbers where each leaf is to be a whole vector."""
    if family.param_shape and any(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(params)):
        raise ValueError(
            f"Each leaf of `params` is a parameter of the {family.name} family, so its last axes "
            f"must be {family.param_shape}, but one is a scalar. Make a list into an array, and "
            "textbook parameters into one with `jexpfam.from_standard`."
        )


def require_shapes(tree: Any, params: optax.Params, rule: str) -> None:
    """Refuse a pytree whose shapes are not those of `params`. `rule` begins the message."""
    chex.assert_trees_all_equal_shapes(
        tree, params, custom_message=f"{rule} of `params`.", exception_type=ValueError
    )


def like(tree: Any, params: optax.Params) -> Any:
    """Cast each leaf to the float dtype of its parameter, which a rate may have promoted."""

    def cast_leaf(leaf: Array, param: Array) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(param), jnp.floating)
        return leaf.astype(jnp.result_type(param)) if is_float else leaf

    return jax.tree.map(cast_leaf, tree, params)


def over_members(
    function: Callable[..., Any],
    family: Family,
    arrays: Mapping[str, Any],
    *settings: Array,
    always_double: bool = False,
) -> Any:
    """Map `function(family, *arrays, *settings)` over a batch of parameters, the first array.

    Rows of the family's `args` that share one parameter are pooled.
    """
    mapped, values = bind(_over_members, function=function, names=tuple(arrays)), [*arrays.values()]
    return evaluate(mapped, family, values, settings, like=values[0], always_double=always_double)


def _over_members(
    family: Family, arrays: list[Any], settings: Any, function: Any, names: tuple[str, ...]
) -> Any:
    dtype, shape = float_dtype(arrays[0]), family.param_shape
    members = pool_shared(
        cast_args(family, dtype), leading_shape(names[0], arrays[0], shape), dtype
    )
    operands = {name: (jnp.asarray(v, dtype), shape) for name, v in zip(names, arrays, strict=True)}
    settings = [jnp.asarray(setting, dtype) for setting in settings]
    return broadcast_over(lambda *values: function(*values, *settings), members, operands)


def with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """`optax.with_extra_args_support`, which alone would drop the extras of `optax.MultiSteps`."""
    parameters = inspect.signature(optimizer.update).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def holds(state: optax.OptState, kind: Any) -> bool:
    """Whether some part of an optimizer has a state of this kind."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return any(isinstance(part, kind) for part in parts)


def needs_true_gradient(state: optax.OptState) -> bool:
    """Whether the optimizer with this state needs the gradient, and not just a downhill direction.

    L-BFGS estimates curvature from what it is given. And an average over steps, such as Adam's,
    can turn other directions uphill, so that a line search after it stalls.
    """
    rest = [part for part in jax.tree.leaves(state, is_leaf=_is_search) if not _is_search(part)]
    remembers = any(jnp.issubdtype(jnp.result_type(part), jnp.inexact) for part in rest)
    return holds(state, optax.ScaleByLBFGSState) or (remembers and holds(state, _SEARCHES))


def without_cached_gradient(state: optax.OptState) -> optax.OptState:
    """Make `optax.value_and_grad_from_state` evaluate anew, as it does for an infinite value."""

    def forget(part: Any) -> Any:
        return part._replace(value=jnp.full_like(part.value, jnp.inf)) if _is_search(part) else part

    return jax.tree.map(forget, state, is_leaf=_is_search)


def _is_search(part: Any) -> bool:
    return isinstance(part, _SEARCHES)
