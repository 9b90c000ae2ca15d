"""The objective of a fit and its derivatives, as sums over rows in a basis."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.glm._data._batch import Batch, Source
from jexpfam.glm._data._model import Model
from jexpfam.glm._responses import _row
from jexpfam.glm._responses._response import Response, with_response_args
from jexpfam.glm._solving._basis import Basis, Kind, View
from jexpfam.numerics._linalg import matmul, total
from jexpfam.numerics._static import bind


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    """Coefficients in a basis, and the family's argument if that is being estimated."""

    basis: Basis
    gamma: Array
    arg: Array | None = None

    def on(self, batch: Batch) -> tuple[Batch, View, Array]:
        """The batch with this argument, its design in this basis, and the linear predictor."""
        if self.arg is not None:
            batch = dataclasses.replace(
                batch, response=with_response_args(batch.response, [self.arg])
            )
        view = View(batch, self.basis)
        return batch, view, view.predictor(self.gamma)

    def moved_to(self, gamma: Array) -> "Point":
        return Point(self.basis, gamma, self.arg)

    def with_basis_kind(self, kind: Kind) -> "Point":
        return Point(dataclasses.replace(self.basis, kind=kind), self.gamma, self.arg)


class Terms(NamedTuple):
    """The objective near a point. Hessians are over the flattened coefficients."""

    value: Array
    size: Array  # of the numbers that were rounded for `value`
    gradient: Array
    # Σ w r² and Σ w tr h, whose ratio is a dispersion that no single row can blow up.
    squared_residuals: Array
    curvature: Array
    expected: Array | None = None
    observed: Array | None = None


def _row_terms(response: Response, z: Array, y: Array, observed: bool) -> tuple[Any, ...]:
    def with_residual(z: Array) -> tuple[Array, Any]:
        sums, residual = jax.value_and_grad(_row.loss_and_size, 1, has_aux=True)(response, z, y)
        return residual, (sums, residual)

    # One trace gives the loss and both derivatives, so that they share the costly functions.
    is_canonical = response._recipe.is_canonical
    if observed or is_canonical:
        hessian, (sums, residual) = jax.jacfwd(with_residual, has_aux=True)(z)
    else:
        sums, residual = with_residual(z)[1]
    expected = hessian if is_canonical else _row.information(response, z, y)
    scalars = *sums, total(residual**2), total(diagonal_of(expected))
    return scalars, residual, expected, hessian if observed else None


def summed_terms(batch: Batch, point: Point, hessian: bool) -> Terms:
    """The summed loss and gradient; with `hessian` the expected information, and the observed one
    if that differs."""
    batch, view, z = point.on(batch)
    observed = hessian and not batch.response._recipe.is_canonical
    scalars, residual, *weights = batch.map_rows(bind(_row_terms, observed=observed), z)
    value, size, squares, curvature = batch.sum(scalars)
    hessians = jax.tree.map(view.block_gram, batch.weigh(weights)) if hessian else ()
    return Terms(value, size, view.pull_back(batch.weigh(residual)), squares, curvature, *hessians)


def information(batch: Batch, point: Point, observed: bool = False, rough: bool = False) -> Array:
    """The summed expected or observed information; `rough` does the products in float32."""
    batch, view, z = point.on(batch)
    of_row = _row.observed_information if observed else _row.information
    weights = batch.weigh(batch.map_rows(of_row, z))
    return view.block_gram(weights.astype(jnp.float32) if rough else weights)


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean loss plus penalties, over the coefficients that are `free`."""

    source: Source
    model: Model
    total_weight: Array
    free: Array

    def terms(self, point: Point, hessian: bool, light: bool = False) -> Terms:
        """The smooth part of the objective: all but the lasso."""
        sums = self.source.total(bind(summed_terms, hessian=hessian), point, light=light)
        terms = jax.tree.map(lambda value: value / self.total_weight, sums)
        if self.model.l2 is not None:
            beta = point.basis.expand(point.gamma)
            penalty = jnp.sum(self.model.l2 * beta**2) / 2
            gradient = terms.gradient + point.basis.pull_back(self.model.l2 * beta)
            terms = terms._replace(
                value=terms.value + penalty, size=terms.size + penalty, gradient=gradient
            )
        if hessian:
            terms = terms._replace(
                expected=self.with_ridge(terms.expected, point.basis),
                observed=None
                if terms.observed is None
                else self.with_ridge(terms.observed, point.basis),
            )
        if self.model.firth:
            terms = self._with_jeffreys_prior(terms, point, hessian)
        return terms._replace(gradient=jnp.where(self.free, terms.gradient, 0))

    def with_ridge(self, hessian: Array, basis: Basis) -> Array:
        """Add the Hessian of the ridge penalty to that of the mean loss."""
        if self.model.l2 is None:
            return hessian
        rows, size = self.free.shape
        expansion = basis.expand(jnp.eye(rows, dtype=hessian.dtype))
        blocks = jax.vmap(lambda l2: matmul(expansion.T * l2, expansion), 1, 1)(self.model.l2)
        spread = blocks[..., None] * jnp.eye(size, dtype=hessian.dtype)[:, None, :]
        return hessian + spread.reshape(hessian.shape)

    def lasso_weights(self, basis: Basis) -> Array:
        """The lasso penalty on each of `gamma`, in a basis that only rescales."""
        assert self.model.l1 is not None
        return jnp.where(self.free, basis._mix(self.model.l1), 0)

    def _with_jeffreys_prior(self, terms: Terms, point: Point, hessian: bool) -> Terms:
        """Subtract `½ log det I`, which is Firth's correction for a canonical link."""

        def penalty(gamma: Array) -> Array:
            summed = self.source.total(information, point.moved_to(gamma), light=True)
            root = jnp.linalg.cholesky(restrict(summed / self.total_weight, self.free))
            return -jnp.sum(jnp.log(jnp.diagonal(root))) / self.total_weight

        value, gradient = jax.value_and_grad(penalty)(point.gamma)
        size = terms.size + jnp.abs(value) + self.free.size / self.total_weight
        terms = terms._replace(
            value=terms.value + value, size=size, gradient=terms.gradient + gradient
        )
        if not hessian:
            return terms
        _, product = jax.linearize(jax.grad(penalty), point.gamma)
        # One column at a time, since each takes as much memory as X.
        directions = jnp.eye(self.free.size, dtype=value.dtype).reshape(-1, *self.free.shape)
        curvature = jax.lax.map(product, directions).reshape(self.free.size, -1)
        base = terms.expected if terms.observed is None else terms.observed
        return terms._replace(observed=base + curvature)


def diagonal_of(matrix: Array) -> Array:
    """The diagonal as a strided slice, which XLA fuses; `jnp.diagonal` is a gather."""
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def restrict(hessian: Array, free: Array) -> Array:
    """Replace the rows and columns of coefficients that are not free with those of the identity."""
    free = free.ravel()
    return jnp.where(free & free[:, None], hessian, jnp.eye(len(free), dtype=hessian.dtype))
