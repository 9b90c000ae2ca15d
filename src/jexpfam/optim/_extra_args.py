"""Optimizers that take more than gradients: passing it on, and knowing which of them search."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax

_SEARCHES = optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState


def with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """`optax.with_extra_args_support`, which goes by type and so starves `optax.MultiSteps`."""
    parameters = inspect.signature(optimizer.update).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def needs_true_gradient(state: optax.OptState) -> bool:
    """Whether the optimizer with this state would be misled by another downhill direction.

    L-BFGS reads curvature from what it is given. Any other memory, such as Adam's, may turn a
    direction uphill for good, and a line search then stalls.
    """
    kinds = (*_SEARCHES, optax.ScaleByLBFGSState)
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kinds))
    rest = [part for part in parts if not _is_search(part)]
    if any(isinstance(part, optax.ScaleByLBFGSState) for part in rest):
        return True
    remembers = any(jnp.issubdtype(jnp.result_type(part), jnp.inexact) for part in rest)
    return remembers and any(map(_is_search, parts))


def without_cached_gradient(state: optax.OptState) -> optax.OptState:
    """Make `optax.value_and_grad_from_state` evaluate anew, as it does for an infinite value."""

    def forget(part: Any) -> Any:
        return part._replace(value=jnp.full_like(part.value, jnp.inf)) if _is_search(part) else part

    return jax.tree.map(forget, state, is_leaf=_is_search)


def _is_search(part: Any) -> bool:
    return isinstance(part, _SEARCHES)
