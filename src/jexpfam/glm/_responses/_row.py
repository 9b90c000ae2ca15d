"""What the solver and the inference may ask of one row, whatever the response."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core.inputs import _ranges as ranges
from jexpfam.numerics._arrays import Shape
from jexpfam.numerics.tracing._static import Origin, Structure

# How much larger than a loss, or a difference of losses, its terms may be to leave it precise.
MOST_CANCELLED = 1e3


class Start(NamedTuple):
    """What the pooled rows say about the predictor, which has shape `(K,)`."""

    valid: Array  # a predictor at which the loss is finite
    pooled: Array | None  # the best one for all rows, if that has a formula
    fisher: Array | None  # `(K, K)`, if the predictors may not all be identified
    least_loss: Array | None = None  # the mean loss at `pooled`; NaN if it is not precise
    slopes: Array | None = None  # `_mean_slopes` at `valid`, if they were asked for


@dataclasses.dataclass(frozen=True)
class Auxiliary:
    """Describes the last of a likelihood's `args`, which the solver moves as a vector.

    Attributes:
        names: One for each parameter. With none, the object is false.
        candidates: Vectors to start from. With several, the first is a limiting model, such as the
            Poisson for `θ`. That is fitted first, and is kept unless another value beats it.
        is_held: Whether the deviance and the covariance take them as known, as R does with `θ`.
    """

    names: tuple[str, ...] = ()
    candidates: tuple[tuple[float, ...], ...] = ()
    is_held: bool = False

    allowed: ClassVar[ranges.Range] = ranges.FINITE
    # Said in a summary of a value that is infinite.
    limit_note: ClassVar[str] = ""
    # Whether they take the intercept's place, and enter only as `auxiliary − z`.
    are_thresholds: ClassVar[bool] = False

    def __len__(self) -> int:
        return len(self.names)

    def to_vector(self, value: Array) -> Array:
        """From what users see, such as `θ`, to what the solver moves, such as `log θ`."""
        return value

    def from_vector(self, vector: Array) -> Array:
        """Undo `to_vector`."""
        return vector

    def slopes(self, value: Array) -> Array | float:
        """The derivative of `from_vector`, where it gives `value`."""
        return 1.0

    def can_fit(self, statistic: Array) -> Any:
        """Whether valid rows with this summed statistic identify them."""
        return True

    def explain_no_fit(self) -> None:
        """Raise with the reason, for rows that are valid but fail `can_fit`."""


class RowModel:
    """Traced values beside a static structure. Every subclass is registered with JAX."""

    # The traced values, such as `trials`, and how many axes each has for one row. A further leading
    # axis runs over the rows.
    _args: tuple[Any, ...]
    _arg_ndims: tuple[int, ...]
    _structure: Structure
    # The shape of one row's `y`; None until a fit has seen one.
    _event_shape: Shape | None = None
    _auxiliary = Auxiliary()

    predictor_shape: Shape
    estimate_dispersion = False
    # Whether the observed information is the expected one.
    _is_canonical = False
    # Whether a step must be bounded by `_step_limit`.
    _has_poles = False
    # False if rows are to be computed in float64 when the fit is traced in float32.
    _single_precision = True
    # Whether `_log_prob` is a density. With an estimated dispersion it is none.
    _has_density = True
    # `(y, φ)` to `log p(y)` at a mean of `y`, where an estimated dispersion has a density.
    _saturated_log_density: Callable[..., Array] | None = None
    # Whether a saturated model exists. None leaves that to `_has_saturated_model`.
    _has_deviance: bool | None = False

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

    @functools.cached_property
    def _num_predictors(self) -> int:
        return math.prod(self.predictor_shape)

    @functools.cached_property
    def _row_entries(self) -> int:
        """The number of entries in one row's Hessian."""
        return (self._num_predictors + len(self._auxiliary)) ** 2

    # Functions of one row, in JAX, where `z` has shape `(K,)`. Those with a body are defaults.

    def _log_prob(self, z: Array, y: Array) -> Array:
        """`log p(y | z)` at dispersion 1, for a valid `y`."""
        raise NotImplementedError

    def _loss(self, z: Array, y: Array) -> tuple[Array, Array]:
        """`−log p` up to a constant, and the magnitude of its terms, which bounds its rounding."""
        value = -self._log_prob(z, y)
        return value, 1 + jnp.abs(value)

    def _moments(self, z: Array, y: Array) -> tuple[Array, Array] | None:
        """`y − E[y]` and `Var[y]`, if the Pearson residual is not the standardised score."""
        return None

    def _mean_slopes(self, z: Array) -> Array | None:
        """The first two derivatives of `E[y]`, if `y` is the statistic of one predictor."""
        return None

    def _natural_params(self, z: Array) -> Array:
        """Parameters that rise with the mean and are NaN where `z` is ruled out."""
        return z.reshape(self.predictor_shape)

    def _is_informative(self, y: Array) -> Array:
        """False for a row whose `_args` leave nothing to chance, such as zero trials."""
        return jnp.asarray(True)

    def _is_on_limit(self, z: Array, size: Array, y: Array) -> Array:
        """Whether `z`, a sum of terms of magnitude `size`, is within rounding of being invalid."""
        return jnp.asarray(False)

    def _has_saturated_model(self, y: Array) -> Array:
        raise NotImplementedError

    def _step_limit(self, z: Array, change: Array, y: Array) -> Array:
        raise NotImplementedError

    def _statistic(self, y: Array) -> Array:
        """What `_start` takes the mean of."""
        return y
