"""All that leans on one version of JAX or XLA. `test_jax_version.py` pins each assumption."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

Pure = Callable[..., Any]

# Each shortens compiling at some cost in running time. XLA adds and drops such options freely.
QUICK_COMPILE = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
}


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


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for a program that runs too briefly to repay optimising its machine code."""

    @functools.cache
    def jitted() -> Callable[..., Any]:
        return jax.jit(function, compiler_options=_known_options(tuple(QUICK_COMPILE.items())))

    # Only the outermost `jit` may have options.
    return functools.wraps(function)(lambda *args: (jitted() if is_eager() else function)(*args))


@functools.cache
def _known_options(options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    """Those that this XLA has. It offers no list of them, and an unknown one is an error."""
    nothing = jax.jit(lambda x: x).lower(np.float32(0))
    known = {}
    for name, value in options:
        try:
            nothing.compile({name: value})
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known
