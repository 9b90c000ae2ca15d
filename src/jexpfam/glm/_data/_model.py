"""What is fitted to the rows: the arrangement of the coefficients, penalties and options."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._family import Shape
from jexpfam.numerics._arrays import nan_unless
from jexpfam.numerics._static import static

# Past this many coefficients no Hessian is formed.
MAX_DENSE_COEFFICIENTS = 4096


@dataclasses.dataclass(frozen=True)
class Layout:
    """Between the user's `params` and the internal `(P, K)` coefficients, with `P = 1 + Σ widths`.

    `widths` holds the number of columns of the one design, or of each predictor's own. Own designs
    stand side by side internally, and share the rows of `params`, padded with zeros.
    """

    intercept: bool
    widths: tuple[int, ...]
    predictor_shape: Shape

    @property
    def num_predictors(self) -> int:
        return math.prod(self.predictor_shape)

    @property
    def num_rows(self) -> int:
        return 1 + sum(self.widths)

    @property
    def params_shape(self) -> Shape:
        return (self.intercept + max(self.widths), *self.predictor_shape)

    def column_groups(self) -> np.ndarray:
        """The design that each internal row belongs to; −1 for the intercept."""
        return np.repeat(np.arange(-1, len(self.widths)), (1, *self.widths))

    def free(self) -> np.ndarray:
        """Which internal coefficients the model has."""
        groups = self.column_groups()[:, None]
        own = (groups == np.arange(self.num_predictors)) | (len(self.widths) == 1)
        return np.where(groups < 0, self.intercept, own)

    def flat_index(self) -> np.ndarray:
        """The place of each of `params` in the coefficients, both flattened; −1 for padding."""
        size = self.num_predictors
        index = np.full((self.params_shape[0], size), -1, np.int32)
        for k, rows in enumerate(map(np.flatnonzero, self.free().T)):
            index[: len(rows), k] = rows * size + k
        return index.ravel()

    def to_params(self, coefficients: Array, padding: Any = 0) -> Array:
        """From `(P, K)` to the shape of `params`."""
        if len(self.widths) == 1:
            return coefficients[1 - self.intercept :].reshape(self.params_shape)
        index = self.flat_index()
        return jnp.where(index < 0, padding, coefficients.ravel()[index]).reshape(self.params_shape)

    def from_params(self, params: Array) -> Array:
        """From the shape of `params` to `(P, K)`."""
        size = self.num_predictors
        if len(self.widths) == 1:
            return jnp.pad(params.reshape(-1, size), ((1 - self.intercept, 0), (0, 0)))
        index = self.flat_index()
        flat = jnp.zeros(self.num_rows * size, params.dtype)
        return flat.at[index[index >= 0]].set(params.ravel()[index >= 0]).reshape(-1, size)

    def covariance_of_params(self, covariance: Array) -> Array:
        """From a covariance of the flattened coefficients to that of the flattened `params`."""
        index = self.flat_index()
        return jnp.where((index < 0) | (index < 0)[:, None], jnp.nan, covariance[index][:, index])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Everything about a fit but its rows. The arrays have shape `(P, K)`.

    Attributes:
        reweights: Whether the solver may change its basis to suit the Fisher weights.
        differentiable: Whether to attach implicit derivatives, which cost time to trace.
        max_clusters: A bound on the number of clusters.
    """

    l1: Array | None
    l2: Array | None
    init: Array | None
    max_steps: Array | int
    layout: Layout = static()
    cov_type: str | None = static(None)
    firth: bool = static(False)
    reweights: bool = static(False)
    differentiable: bool = static(False)
    max_clusters: int = static(0)

    @property
    def is_wide(self) -> bool:
        """Whether the Hessian is too large to form."""
        return math.prod(self.layout.params_shape) > MAX_DENSE_COEFFICIENTS

    @property
    def mixes_columns(self) -> bool:
        """Whether the basis may combine columns, and not only rescale them."""
        return self.l1 is None and not self.is_wide


def in_internal_shapes(model: Model, dtype: np.dtype) -> Model:
    """Bring the penalties and the start to shape `(P, K)` and to the working dtype."""
    layout = model.layout

    def spread(penalty: Array | None) -> Array | None:
        if penalty is None:
            return None
        penalty = jnp.asarray(penalty, dtype)
        shape = (max(layout.widths), layout.num_predictors)
        coef = jnp.broadcast_to(nan_unless(penalty >= 0, penalty), shape)
        return layout.from_params(jnp.pad(coef, ((layout.intercept, 0), (0, 0))))

    init = None if model.init is None else layout.from_params(jnp.asarray(model.init, dtype))
    return dataclasses.replace(model, l1=spread(model.l1), l2=spread(model.l2), init=init)
