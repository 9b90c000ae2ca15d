"""Where the entries of a matrix or a pytree lie in one flat vector."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import Shape


@dataclasses.dataclass(frozen=True)
class Layout:
    """A pytree whose leaves have these shapes, flattened in order.

    With `copies`, each leaf has those axes in front, and the vector holds one tree after another.
    """

    tree: Any
    shapes: tuple[Shape, ...]
    copies: Shape = ()

    @classmethod
    def of(cls, value: Any) -> "Layout":
        """The layout of one example. A list or a plain tuple of scalars counts as a vector."""
        if type(value) in (list, tuple) and all(map(_is_scalar, value)):
            return cls.of(np.zeros(len(value)))
        leaves, tree = jax.tree.flatten(value)
        return cls(tree, tuple(map(np.shape, leaves)))

    @property
    def is_flat(self) -> bool:
        """Whether this is a scalar or a vector already."""
        is_array = jax.tree_util.treedef_is_leaf(self.tree) and len(self.shapes) == 1
        return is_array and len(self.copies + self.shapes[0]) <= 1

    @property
    def flat_shape(self) -> Shape:
        """`()` or `(K,)`."""
        if self.is_flat:
            return self.copies + self.shapes[0]
        return (math.prod(self.copies) * sum(map(math.prod, self.shapes)),)

    def ravel(self, leaves: list[Any]) -> Array:
        """Join the leaves, whose batch axes broadcast."""
        batches = []
        for leaf, shape in zip(leaves, self.shapes, strict=True):
            split = np.ndim(leaf) - len(own := self.copies + shape)
            if split < 0 or np.shape(leaf)[split:] != own:
                raise ValueError(
                    f"The parameters must have the last axes {self}, but their shapes are "
                    f"{self.tree.unflatten(map(np.shape, leaves))}."
                )
            batches.append(np.shape(leaf)[:split])
        leading = (batch := np.broadcast_shapes(*batches)) + self.copies
        rows = [
            jnp.broadcast_to(leaf, leading + shape).reshape(*leading, math.prod(shape))
            for leaf, shape in zip(leaves, self.shapes, strict=True)
        ]
        return jnp.concatenate(rows, axis=-1).reshape(batch + self.flat_shape)

    def unravel(self, flat: Array) -> Any:
        """The tree, with the batch axes of `flat` in front of each leaf."""
        sizes = list(map(math.prod, self.shapes))
        leading = flat.shape[: flat.ndim - len(self.flat_shape)] + self.copies
        pieces = jnp.split(flat.reshape(*leading, sum(sizes)), np.cumsum(sizes)[:-1], axis=-1)
        pairs = zip(pieces, self.shapes, strict=True)
        return self.tree.unflatten(piece.reshape(leading + shape) for piece, shape in pairs)

    def leaves(self, tree: Any) -> list[Any]:
        """The parts of `tree` in order. A part may be a nested list."""
        try:
            return self.tree.flatten_up_to(tree)
        except (TypeError, ValueError):
            raise ValueError(
                f"The parameters must have the structure of the sufficient statistic, {self}, not "
                f"{jax.tree.map(np.shape, tree)}."
            ) from None

    def __str__(self) -> str:
        return str(self.tree.unflatten(self.copies + shape for shape in self.shapes))


def _is_scalar(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "shape", None) == ()
