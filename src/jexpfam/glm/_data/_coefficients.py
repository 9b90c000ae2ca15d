"""Where each coefficient stands: for the user, and for the solver."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from jax import Array

from jexpfam.numerics._arrays import Shape
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._sizes import MAX_DENSE_COEFFICIENTS


@dataclasses.dataclass(frozen=True)
class CoefficientMap:
    """Between the user's `params` and the solver's `(P, K)` coefficients, with `P = 1 + Σ widths`.

    `widths` holds the number of columns of the one design, or of each predictor's own. Own designs
    stand side by side internally, and share the rows of `params`, padded with zeros. `order`
    holds the place in the design of each of the user's columns, where a formula's differs.
    `rounding` is the relative precision of the columns as they were given.
    """

    intercept: bool
    widths: tuple[int, ...]
    predictor_shape: Shape
    order: tuple[int, ...] | None = None
    rounding: float = 0.0

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        """`(P, K)`."""
        return 1 + sum(self.widths), math.prod(self.predictor_shape)

    @functools.cached_property
    def params_shape(self) -> Shape:
        return (self.intercept + max(self.widths), *self.predictor_shape)

    @property
    def is_wide(self) -> bool:
        """Whether the Hessian is too large to form."""
        return math.prod(self.params_shape) > MAX_DENSE_COEFFICIENTS

    def column_groups(self) -> np.ndarray:
        """The design that each internal row belongs to; −1 for the intercept."""
        return np.repeat(np.arange(-1, len(self.widths)), (1, *self.widths))

    @functools.cached_property
    def free(self) -> np.ndarray:
        """Which internal coefficients the model has."""
        groups = self.column_groups()[:, None]
        own = (groups == np.arange(self.shape[1])) | (len(self.widths) == 1)
        return np.where(groups < 0, self.intercept, own)

    def places(self) -> np.ndarray | None:
        """The internal rows in the user's order, if that differs."""
        return None if self.order is None else np.append(0, np.add(self.order, 1))

    @property
    def _is_plain(self) -> bool:
        return len(self.widths) == 1 and self.order is None

    @functools.cached_property
    def flat_index(self) -> np.ndarray:
        """The place of each of `params` in the coefficients, both flattened; −1 for padding."""
        size = self.shape[1]
        index = np.full((self.params_shape[0], size), -1, np.int32)
        places = self.places()
        for k, rows in enumerate(map(np.flatnonzero, self.free.T)):
            rows = rows if places is None else places[rows]
            index[: len(rows), k] = rows * size + k
        return index.ravel()

    def to_params(self, coefficients: Array, padding: Any = 0) -> Array:
        """From `(P, K)` to the shape of `params`."""
        if self._is_plain:
            return coefficients[1 - self.intercept :].reshape(self.params_shape)
        index, xp = self.flat_index, backend_of(coefficients).xp
        return xp.where(index < 0, padding, coefficients.ravel()[index]).reshape(self.params_shape)

    def from_params(self, params: Array) -> Array:
        """From the shape of `params` to `(P, K)`."""
        backend, rows = backend_of(params), params.reshape(len(params), self.shape[1])
        if self._is_plain:
            return rows if self.intercept else backend.xp.pad(rows, ((1, 0), (0, 0)))
        index, flat = self.flat_index, backend.xp.zeros(math.prod(self.shape), params.dtype)
        flat = backend.with_entry(flat, index[index >= 0], rows.ravel()[index >= 0])
        return flat.reshape(self.shape)

    def covariance_of_params(self, covariance: Array) -> Array:
        """From a covariance of the flattened coefficients to that of the flattened `params`."""
        if self._is_plain:
            first = 0 if self.intercept else self.shape[1]
            return covariance[..., first:, first:]
        index, xp = self.flat_index, backend_of(covariance).xp
        is_padding = (index < 0) | (index < 0)[:, None]
        return xp.where(is_padding, np.nan, covariance[..., index, :][..., index])
