"""Rows of a GLM, and functions of one row applied to all of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.glm._data._kernels import map_on_host, map_traced
from jexpfam.glm._data._layouts import Design
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.numerics._backend import HOST, Backend, backend_of
from jexpfam.numerics._masking import without_junk
from jexpfam.numerics._sizes import MAX_STACKED_ROWS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Rows, with everything that differs between them. `offset` has shape `(N, K)`.

    `groups` numbers each row's clusters, with a column for each term of the covariance.
    """

    likelihood: Likelihood
    design: Design
    y: Array
    weights: Array | None = None
    frequencies: Array | None = None
    offset: Array | None = None
    groups: Any = None

    @property
    def backend(self) -> Backend:
        return backend_of(self.y)

    @property
    def row_weights(self) -> Array | None:
        """`weights` times `frequencies`, by which each row enters the loss; `None` for all ones."""
        if self.weights is None or self.frequencies is None:
            return self.frequencies if self.weights is None else self.weights
        return self.weights * self.frequencies

    @property
    def used(self) -> Array | None:
        """Which rows have a nonzero weight; `None` if all are known to."""
        weights = self.row_weights
        if weights is None or (isinstance(weights, np.ndarray) and weights.all()):
            return None
        return weights != 0

    def weights_or_ones(self) -> Array:
        """`row_weights` as an array."""
        weights = self.row_weights
        return self.backend.xp.ones(len(self.y), self.y.real.dtype) if weights is None else weights

    def prior_weights(self) -> Array:
        """`weights` as an array."""
        return self.replace(frequencies=None).weights_or_ones()

    def repeats(self) -> Array:
        """How many observations each row stands for: its frequency, or 0 if it has no weight."""
        weights, xp = self.weights_or_ones(), self.backend.xp
        repeats = xp.ones_like(weights) if self.frequencies is None else self.frequencies
        return xp.where(weights != 0, repeats, 0)

    def replace(self, **fields: Any) -> "Batch":
        return Batch(**(vars(self) | fields))

    def select(self, pick: Callable[[Any], Any], design: Design) -> "Batch":
        """Apply `pick` to every per-row array but the design, which the caller supplies."""
        others = self.weights, self.frequencies, self.offset, self.groups
        picked = (None if values is None else pick(values) for values in others)
        return Batch(self.likelihood._map_row_args(pick), design, pick(self.y), *picked)

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return self.select(lambda values: values[rows], self.design._rows(rows))

    def only(self, chosen: Array) -> "Batch":
        """Give all other rows a frequency of zero."""
        repeats = chosen.astype(self.y.real.dtype) if self.frequencies is None else self.frequencies
        return self.replace(frequencies=self.backend.xp.where(chosen, repeats, 0))

    def map_rows(self, function: Callable[..., Any], *columns: Any) -> Any:
        """`function(likelihood, *columns, y)` for each row, with rows on the last axis throughout.

        A row of weight zero keeps its results where they are finite and gets zeros elsewhere, and
        no NaN flows back from it in a derivative. On the host a new closure would compile again.
        """
        used = self.used
        if self.backend is HOST:
            results = map_on_host(function, self.likelihood, columns, self.y)
        else:
            results = map_traced(function, self.likelihood, columns, self.y, used)
        if used is None:
            return results
        spread = functools.partial(self.backend.xp.broadcast_to, used)
        return jax.tree.map(lambda values: without_junk(values, spread(values.shape)), results)

    def weigh(self, values: Array) -> Array:
        """Multiply per-row results by the row weights."""
        weights = self.row_weights
        return values if weights is None else values * weights[(None,) * (values.ndim - 1)]

    def sum(self, *values: Array) -> tuple[Array, ...]:
        """The weighted sums of per-row results."""
        weighted = [self.weigh(value) for value in values]
        is_short = len(self.y) <= MAX_STACKED_ROWS and all(value.ndim == 1 for value in values)
        if self.backend is not HOST and len(values) > 1 and is_short:
            return tuple(jnp.sum(jnp.stack(weighted), axis=-1))
        return tuple(value.sum(axis=-1) for value in weighted)
