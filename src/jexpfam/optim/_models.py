"""A model from another library, split into the arrays to train and the rest."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jexpfam.numerics._arrays import float_dtype
from jexpfam.numerics.tracing._static import pytree, static

_ARRAYS = jax.Array | np.ndarray | np.generic


@pytree
class Frozen:
    """What is not trained: `arrays` are traced, and `others`, such as functions, are static."""

    arrays: list[Any]
    others: tuple[Any, ...] = static()
    tree: Any = static()

    def around(self, trained: Any) -> Any:
        """The whole model again."""
        rows = zip(self.tree.flatten_up_to(trained), self.arrays, self.others, strict=True)
        return self.tree.unflatten(next(leaf for leaf in row if leaf is not None) for row in rows)


def split_model(params: Any) -> tuple[Any, Frozen]:
    """The trained leaves as floats, with `None` in place of the others; and those others.

    Numbers are trained, but in an equinox module only float arrays are, as in equinox itself.
    """
    tree: Any
    leaves, tree = jax.tree.flatten(params)
    marks = jax.tree.leaves(jax.tree.map(_marks, params, is_leaf=_is_module))
    if leaves and not any(marks):
        raise TypeError(
            f"`params` holds no numbers to train: it is {type(params).__name__}, whose leaves are "
            f"{sorted({type(leaf).__name__ for leaf in leaves})}. Pass a pytree of arrays. Split a "
            "flax model with `nnx.split`, and merge it again inside `loss_fn`."
        )
    pairs = list(zip(leaves, marks, strict=True))
    rest = [None if is_trained else leaf for leaf, is_trained in pairs]
    others = tuple(None if isinstance(leaf, _ARRAYS) else leaf for leaf in rest)
    try:
        hash(others)
    except TypeError as error:
        raise TypeError(
            f"A part of `params` that is not an array must be hashable ({error}). Split the model, "
            "as with `eqx.partition(model, eqx.is_inexact_array)`, and combine it in `loss_fn`."
        ) from None
    trained = tree.unflatten(_as_floats(leaf) if is_trained else None for leaf, is_trained in pairs)
    return trained, Frozen(
        [leaf if isinstance(leaf, _ARRAYS) else None for leaf in rest], others, tree
    )


def _is_module(node: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "equinox" for kind in type(node).__mro__)


def _marks(node: Any) -> Any:
    if _is_module(node):
        return [
            isinstance(leaf, _ARRAYS) and jnp.issubdtype(leaf.dtype, jnp.inexact)
            for leaf in jax.tree.leaves(node)
        ]
    if isinstance(node, _ARRAYS):
        return not jnp.issubdtype(node.dtype, jax.dtypes.prng_key)
    return isinstance(node, numbers.Number) or hasattr(node, "__array__")


def _as_floats(leaf: Any) -> jax.Array:
    dtype = jnp.result_type(leaf)
    return jnp.asarray(leaf, dtype if jnp.issubdtype(dtype, jnp.inexact) else float_dtype())
