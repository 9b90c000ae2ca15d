"""A value of all parameters, and the loss near it as sums over rows."""

from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._responses._calculus import Derivatives, derivatives
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._solving._basis import Basis, View
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.tracing._static import pytree, static


@pytree
class Iterate:
    """Coefficients in a basis, and any auxiliary parameters, which can be taken as known."""

    basis: Basis
    gamma: Array
    auxiliary: Array | None = None
    holds_auxiliary: bool = static(default=False)

    @property
    def beta(self) -> Array:
        return self.basis.expand(self.gamma)

    @property
    def num_auxiliary(self) -> int:
        """The number of auxiliary parameters in the flat vector; 0 if they are held."""
        return 0 if self.auxiliary is None or self.holds_auxiliary else len(self.auxiliary)

    @property
    def vector(self) -> Array:
        """All parameters, flat."""
        return self.flat(self.gamma, self.auxiliary)

    def flat(self, coefficients: Array, auxiliary: Any = False) -> Array:
        """Values for the coefficients and for the auxiliary parameters as one vector."""
        if not self.num_auxiliary:
            return coefficients.ravel()
        xp = backend_of(coefficients, auxiliary).xp
        tail = xp.broadcast_to(xp.zeros((), coefficients.dtype) + auxiliary, (self.num_auxiliary,))
        return xp.concatenate([coefficients.ravel(), tail])

    def coefficients(self, vector: Array) -> Array:
        """The part of a flat vector that has the shape of `gamma`."""
        return vector[: self.gamma.size].reshape(self.gamma.shape)

    def rows_for_beta(self, matrix: Array) -> Array:
        """From a row for each entry of the flat vector to one for each of the flattened `beta`."""
        rows = matrix.swapaxes(0, -2)[: self.gamma.size]  # it may be a stack of matrices
        of_beta = self.basis.expand(rows.reshape(len(self.gamma), -1))
        return of_beta.reshape(rows.shape).swapaxes(0, -2)

    def rows_for_auxiliary(self, likelihood: Likelihood, matrix: Array) -> Array:
        """The same for the auxiliary parameters. Thresholds take up the shift of centring."""
        own = matrix[self.gamma.size :]
        return own if likelihood._has_intercept else own - self.rows_for_beta(matrix)[:1]

    def fitted(self, likelihood: Likelihood) -> Likelihood:
        """The likelihood with the auxiliary parameters that go with the user's columns."""
        assert self.auxiliary is not None
        shift = 0 if likelihood._has_intercept else self.beta[0]
        return likelihood._with_auxiliary(self.auxiliary - shift)

    def moved_to(self, vector: Array) -> "Iterate":
        auxiliary = vector[self.gamma.size :] if self.num_auxiliary else self.auxiliary
        return Iterate(self.basis, self.coefficients(vector), auxiliary, self.holds_auxiliary)

    def replace(self, **fields: Any) -> "Iterate":
        return Iterate(**(vars(self) | fields))

    def on(self, batch: Batch) -> tuple[View, Array]:
        """The rows in this basis and with these auxiliary parameters, and the linear predictor."""
        view = View(batch.with_auxiliary(self.auxiliary), self.basis)
        return view, view.predictor(self.gamma)

    def derivatives(self, batch: Batch) -> tuple[View, Derivatives]:
        """Each row's loss and its derivatives in what counts as a parameter."""
        view, z = self.on(batch)
        rows, size = view.batch.map_rows(derivatives, z), len(z) + self.num_auxiliary
        if size == len(rows.residual):
            return view, rows
        blocks: Any = (None if matrix is None else matrix[:size, :size] for matrix in rows[3:])
        return view, Derivatives(rows.loss, rows.size, rows.residual[:size], *blocks)


class Terms(NamedTuple):
    """The objective near a point, with derivatives in the flat vector."""

    value: Array
    size: Array  # the magnitude of the terms of `value`, which bounds its rounding
    gradient: Array
    # Σ w r² and Σ w tr h, for each row's gradient r and Hessian h. Their ratio estimates the
    # dispersion, and unlike Pearson's it is not dominated by a row of tiny variance.
    squared_residuals: Array
    curvature: Array
    expected: Array | None = None
    observed: Array | None = None  # None where it is `expected`


# Which Hessians a pass forms. A rough one is the observed information alone, summed in float32.
Hessians = Literal["both", "rough", None]


def summed_terms(batch: Batch, point: Iterate, hessians: Hessians = None) -> Terms:
    """The summed loss and gradient, and any `hessians`."""
    view, rows = point.derivatives(batch)
    predictors = range(point.gamma.shape[1])
    squares = sum((rows.residual[k] ** 2 for k in predictors[1:]), rows.residual[0] ** 2)
    trace = sum((rows.expected[k, k] for k in predictors[1:]), rows.expected[0, 0])
    value, size, squares, trace = batch.sum(rows.loss, rows.size, squares, trace)
    weights = [batch.weigh(w) for w in rows[3:] if hessians and w is not None]
    if hessians == "rough":
        weights = [weights[-1].astype(np.float32)]
    gradient = view.gradient(batch.weigh(rows.residual))
    return Terms(value, size, gradient, squares, trace, *map(view.hessian, weights))


def information(batch: Batch, point: Iterate, observed: bool = False) -> Array:
    """The summed expected or observed information."""
    view, rows = point.derivatives(batch)
    weights = rows.observed if observed and rows.observed is not None else rows.expected
    return view.hessian(batch.weigh(weights))
