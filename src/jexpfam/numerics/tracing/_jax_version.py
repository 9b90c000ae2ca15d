"""All that leans on one version of JAX or XLA. `test_jax_version.py` pins each assumption."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

Pure = Callable[..., Any]


def is_concrete(*trees: Any) -> bool:
    """Whether every leaf has a value that Python can read now."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_eager(*trees: Any) -> bool:
    """Whether the leaves are concrete and no transformation, which may stage constants, is on."""
    return is_concrete(trees) and get_opaque_trace_state() == _top_level()


def eagerly() -> AbstractContextManager[Any]:
    """A context in which concrete values are computed at once, inside someone's `jit` too."""
    return jax.core.eval_context()


@functools.cache
def _top_level() -> object:
    with eagerly():
        return get_opaque_trace_state()


def hoist(function: Callable[..., Any], *examples: Any) -> tuple[Pure, list[Any]]:
    """Split a closure into `pure(constants, *args)` and the arrays that it closes over.

    Custom rules need this. `jax.closure_convert` leaves behind what is batched but not perturbed.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    # `pure` outlives the trace in caches, so it must not hold the traced constants. Older releases
    # keep them in a wrapper around the jaxpr, and newer ones in the jaxpr itself.
    jaxpr = closed.with_consts([]) if hasattr(closed, "with_consts") else closed.jaxpr
    tree = jax.tree.structure(shapes)

    def pure(constants: list[Any], *args: Any) -> Any:
        return jax.tree.unflatten(
            tree, jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args))
        )

    return pure, list(closed.consts)
