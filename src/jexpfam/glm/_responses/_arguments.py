"""The values that a likelihood holds, such as `trials` or `θ`, which make it a pytree."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jexpfam.glm._responses._auxiliary import Auxiliary
from jexpfam.numerics._arrays import Shape
from jexpfam.numerics.tracing._static import Origin, Structure


class HasArgs:
    """Traced values beside a static structure. Every subclass is registered with JAX."""

    # The traced values, such as `trials`, and how many axes each has for one row. A further leading
    # axis runs over the rows.
    _args: tuple[Any, ...]
    _arg_ndims: tuple[int, ...]
    _structure: Structure
    # The shape of one row's `y`; None until a fit has seen one.
    _event_shape: Shape | None = None
    _auxiliary = Auxiliary()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        return self._args, (self._structure, self._event_shape)

    @classmethod
    def tree_unflatten(cls, static: Any, args: Sequence[Any]) -> Self:
        likelihood = object.__new__(cls)
        fields = {"_structure": static[0], "_event_shape": static[1], "_args": tuple(args)}
        vars(likelihood).update(static[0].fields, **fields)
        return likelihood

    def _made_by(self, call: Origin, **fields: Any) -> Self:
        """Record the public call that made this, by which it is then compared and stored."""
        structure = Structure(call, {**self._structure.fields, **fields})
        return self.tree_unflatten((structure, self._event_shape), self._args)

    def _with_args(self, args: Sequence[Any]) -> Self:
        return self.tree_unflatten((self._structure, self._event_shape), args)

    @functools.cached_property
    def _per_row(self) -> tuple[bool, ...]:
        """Which of `_args` have an axis of rows."""
        return tuple(np.ndim(a) > ndim for a, ndim in zip(self._args, self._arg_ndims, strict=True))

    def _map_row_args(self, function: Callable[[Any], Any]) -> Self:
        if not any(self._per_row):
            return self
        pairs = zip(self._args, self._per_row, strict=True)
        return self._with_args([function(arg) if per_row else arg for arg, per_row in pairs])

    def _with_last_arg(self, values: Any) -> Self:
        """Set the auxiliary parameters as users see them, such as `θ` and not `log θ`."""
        return self._with_args([*self._args[:-1], values])

    def _with_auxiliary(self, vector: Array) -> Self:
        """Set them as the solver moves them."""
        return self._with_last_arg(self._auxiliary.from_vector(vector))
