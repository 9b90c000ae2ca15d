"""The coordinates in which a fit is solved, and the design as seen in them.

Coefficients here have shape `(P, K)` with `P = 1 + D`; the first row is the intercept's, whether or
not the model has one. `beta` is in the user's coordinates and `gamma` in those of a basis.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._layouts import Dense, Design
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics._packing import triangle
from jexpfam.numerics._static import static

Kind = Literal["exact", "lazy", "applied", "null"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Basis:
    """The dense columns become `[1, X − centre] @ transform`; the others stay as they are.

    Attributes:
        centre: Shape `(dense columns,)`.
        transform: Upper triangular, or a vector for a diagonal. Aliased columns are zero.
        aliased: Shape `(P,)`; the intercept counts as aliased in a model without one.
        kind: `exact` transforms the rows before any sum, which is what keeps an ill-conditioned
            design accurate. `lazy` transforms the sums. `applied` goes with rows that are already
            transformed. `null` ignores the design, with `P = 1`.
    """

    centre: Array
    transform: Array
    aliased: Array
    kind: Kind = static("exact")

    def _mix(self, values: Array, transpose: bool = False) -> Array:
        transform, size = self.transform.astype(values.dtype), len(self.transform)
        if transform.ndim == 1:
            mixed = transform[:, None] * values[:size]
        else:
            mixed = matmul(transform.T if transpose else transform, values[:size])
        return jnp.concatenate([mixed, values[size:]])

    def _shift(self, values: Array) -> Array:
        return jnp.sum(self.centre[:, None] * values[1 : len(self.transform)], axis=0)

    def expand(self, gamma: Array) -> Array:
        """`beta` from `gamma`."""
        centred = self._mix(gamma)
        return _add_to_intercept(centred, -self._shift(centred))

    def contract(self, beta: Array) -> Array:
        """`gamma` from `beta`, dropping aliased coefficients."""
        beta, size = jnp.where(self.aliased[:, None], 0, beta), len(self.transform)
        centred = _add_to_intercept(beta, self._shift(beta))[:size]
        if self.transform.ndim == 1:
            head = centred / jnp.where(self.aliased[:size], 1, self.transform)[:, None]
        else:
            head = solve_triangular(self.transform + jnp.diag(self.aliased[:size]), centred)
        return jnp.concatenate([head, beta[size:]])

    def pull_back(self, gradient: Array) -> Array:
        """A gradient in `gamma` from one in `beta`: the transpose of `expand`."""
        centred = gradient.at[1 : len(self.transform)].add(-self.centre[:, None] * gradient[0])
        return self._mix(centred, transpose=True)


def _add_to_intercept(values: Array, shift: Array) -> Array:
    return values + jnp.where(np.arange(len(values))[:, None] == 0, shift, 0)


def null_basis(dtype: np.dtype) -> Basis:
    """The basis of the model with only an intercept."""
    return Basis(jnp.zeros(0, dtype), jnp.ones(1, dtype), jnp.zeros(1, bool), "null")


class View:
    """The design of a batch with its intercept, in a basis or else in the user's coordinates."""

    def __init__(self, batch: Batch, basis: Basis | None = None) -> None:
        self.batch, self.basis = batch, basis
        design, weights = batch.design, batch.row_weights
        # The constant that fills the intercept's column, if the basis is already applied.
        self.one: Array | float = 1.0
        if basis is not None and basis.kind == "null":
            design, self.basis = Dense(jnp.zeros((len(batch.y), 0), design.dtype)), None
        elif basis is not None and basis.kind == "applied":
            self.basis, self.one = None, basis.transform.ravel()[0]
        elif weights is not None and (basis is None or basis.kind == "exact"):
            design = design._without_junk(weights != 0)
        if basis is not None and basis.kind == "exact":
            centred, transform = design._dense() - basis.centre, basis.transform
            if transform.ndim == 1:
                columns = centred * transform[1:]
            else:
                columns = matmul(centred, transform[1:, 1:]) + transform[0, 1:]
            design, self.basis, self.one = design._with_dense(columns), None, transform.ravel()[0]
        self.design: Design = design

    def product(self, gamma: Array) -> Array:
        """The design times coefficients, from `(P, K)` to `(K, N)`."""
        beta = gamma if self.basis is None else self.basis.expand(gamma)
        return self.design._matvec(beta[1:]) + self.one * beta[0][:, None]

    def predictor(self, gamma: Array) -> Array:
        """The linear predictor, with the offset."""
        z = self.product(gamma)
        return z if self.batch.offset is None else z + self.batch.offset.T

    def pull_back(self, values: Array) -> Array:
        """The transpose of `product`."""
        sums = jnp.concatenate(
            [self.one * jnp.sum(values, axis=1)[None], self.design._rmatvec(values)]
        )
        return sums if self.basis is None else self.basis.pull_back(sums)

    def gram(self, weights: Array) -> Array:
        """`Σ weights · x xᵀ` in the precision of `weights`, from `(N,)` to `(P, P)`."""
        columns = self.design._dense()
        if self.basis is not None:
            columns = columns - self.basis.centre
        gram = self.design._with_dense(columns.astype(weights.dtype))._gram(weights)
        gram = gram.astype(columns.dtype)
        if self.basis is not None:
            return self.basis._mix(self.basis._mix(gram, transpose=True).T, transpose=True)
        if isinstance(self.one, float):
            return gram
        scale = jnp.where(np.arange(len(gram)) == 0, self.one, 1)
        return gram * scale * scale[:, None]

    def block_gram(self, weights: Array) -> Array:
        """`Σ x xᵀ ⊗ weights` for symmetric `(K, K, N)` weights, over the flattened coefficients."""
        size = len(weights)
        if size == 1:
            return self.gram(weights[0, 0])
        first, second, index = triangle(size)
        grams = jax.lax.map(self.gram, weights[first, second])[index]
        return grams.transpose(2, 0, 3, 1).reshape(size * grams.shape[-1], -1)

    def gram_diagonal(self, weights: Array) -> Array:
        """`Σ weights · x²`, from `(K, N)` to `(P, K)`. The basis must not be lazy."""
        constant = self.one**2 * jnp.sum(weights, axis=1)
        return jnp.concatenate([constant[None], self.design._squared()._rmatvec(weights)])
