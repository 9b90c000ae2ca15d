"""A user's function, with all that it closes over, as an operand of a jitted function."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics.tracing._jax_version import Pure, hoist, steps_of


@dataclasses.dataclass(frozen=True)
class _Trace:
    """Equal to any other trace with the same `steps`."""

    pure: Pure = dataclasses.field(compare=False)
    steps: Any

    def __call__(self, *args: Any) -> Any:
        return self.pure(*args)


def as_operand(function: Pure, *examples: Any) -> jax.tree_util.Partial:
    """The function, for inputs like `examples`, as a pytree of the arrays that it closes over.

    `jit` remembers a function with the data that it first read, though a loop may since have
    changed them. This traces it each time, so that new arrays are seen, and compile nothing.
    """
    try:
        pure, constants = hoist(lambda *values: function(*values), *examples)
    except TypeError as error:
        if "float64" in str(error):
            error.add_note(
                "jexpfam calls this function in float64. Cast what it closes over, such as the "
                "carry of a `scan`, to the dtype of its input. Given a key, `expectation` and "
                "`variational.elbo` stay in float32."
            )
        raise
    return jax.tree_util.Partial(_Trace(pure, steps_of(pure)), constants)


def indexing_allowed(function: Callable[..., Any], is_whole: bool) -> Callable[..., Any]:
    """`function` of floats. Whole ones become integers if it needs that, as to index."""

    def call(x: Array, *rest: Any) -> Any:
        try:
            return function(x, *rest)
        except (TypeError, IndexError):
            if not is_whole:
                raise
            return function(jnp.asarray(x).astype(int), *rest)

    return call
