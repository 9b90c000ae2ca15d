"""What the solver and the inference may ask of one row, whatever the response."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jexpfam.glm._responses._arguments import HasArgs
from jexpfam.numerics._arrays import Shape

# How much larger than a loss, or a difference of losses, its terms may be to leave it precise.
MOST_CANCELLED = 1e3


class Start(NamedTuple):
    """What the pooled rows say about the predictor, which has shape `(K,)`."""

    valid: Array  # a predictor at which the loss is finite
    pooled: Array | None  # the best one for all rows, if that has a formula
    fisher: Array | None  # `(K, K)`, if the predictors may not all be identified
    least_loss: Array | None = None  # the mean loss at `pooled`; NaN if it is not precise
    slopes: Array | None = None  # `_mean_slopes` at `valid`, if they were asked for


class RowModel(HasArgs):
    """Functions of one row, in JAX, where `z` has shape `(K,)`. Those with a body are defaults."""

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

    @functools.cached_property
    def _num_predictors(self) -> int:
        return math.prod(self.predictor_shape)

    @functools.cached_property
    def _row_entries(self) -> int:
        """The number of entries in one row's Hessian."""
        return (self._num_predictors + len(self._auxiliary)) ** 2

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
