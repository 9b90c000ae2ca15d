"""Newton directions: by Cholesky, under a lasso penalty, and matrix-free."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.sparse.linalg import cg

from jexpfam.glm._data._batch import Batch, Largest
from jexpfam.glm._responses import _row
from jexpfam.glm._solving._objective import Objective, Point, diagonal_of, restrict
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import matmul

_MAX_CG_STEPS = 2000
_SMALL = 16


class Factor(NamedTuple):
    """The Cholesky factor of a Hessian scaled to a unit diagonal; NaN if it is indefinite."""

    root: Array
    scale: Array

    def solve(self, vector: Array) -> Array:
        """`H⁻¹ v`, for `v` of any shape."""
        return (self.scale * cho_solve((self.root, True), self.scale * vector.ravel())).reshape(
            vector.shape
        )

    def log_determinant(self) -> Array:
        return 2 * jnp.log(diagonal_of(self.root) / self.scale)

    def condition(self) -> Array:
        """An estimate of the scaled condition number, from the pivots and one fixed probe."""
        probe = np.cos(np.arange(1, len(self.scale) + 1) ** 2).astype(self.scale.dtype)
        probed = solve_triangular(self.root, probe, lower=True)
        return jnp.max(jnp.maximum(probed**2, diagonal_of(self.root) ** -2))


def ridge_floor(hessian: Array) -> float:
    """What is added to a unit diagonal so that a singular matrix still has a factor."""
    return 4 * len(hessian) ** 0.5 * epsilon(hessian)


def _library_cholesky(matrix: Array) -> Array:
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def _cholesky_by_columns(matrix: Array) -> Array:
    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, transposed = state
        column = jnp.where(jnp.arange(len(rest)) >= j, rest[j] * jax.lax.rsqrt(rest[j, j]), 0)
        return rest - column[:, None] * column, transposed.at[j].set(column)

    return jax.lax.fori_loop(0, len(matrix), eliminate, (matrix, jnp.zeros_like(matrix)))[1].T


_cholesky = jax.custom_batching.custom_vmap(_library_cholesky)


@_cholesky.def_vmap
def _many_choleskys(_: int, batched: list[bool], matrices: Array) -> tuple[Array, bool]:
    """For small matrices on a CPU, a loop over columns beats one LAPACK call for each."""
    library = jax.vmap(_library_cholesky)
    if matrices.shape[-1] > _SMALL:
        return library(matrices), True
    by_columns = jax.vmap(_cholesky_by_columns)
    return jax.lax.platform_dependent(matrices, cpu=by_columns, default=library), True


def factorize(
    hessian: Array, free: Array, ridge: Array | float | None = None, differentiable: bool = False
) -> Factor:
    """Factor the block of the `free` coefficients."""
    hessian = restrict(hessian, free)
    diagonal = diagonal_of(hessian)
    scale = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 1)
    lift = ridge_floor(hessian) if ridge is None else ridge
    unit = hessian * scale * scale[:, None] + lift * jnp.eye(len(scale), dtype=scale.dtype)
    return Factor((_library_cholesky if differentiable else _cholesky)(unit), scale)


def factorize_semidefinite(hessian: Array, free: Array) -> Factor:
    """`factorize`, with as large a ridge as rounding in a singular Hessian calls for."""

    def attempt(state: tuple[Factor, Array]) -> tuple[Factor, Array]:
        return factorize(hessian, free, state[1]), 100 * state[1]

    def failed(state: tuple[Factor, Array]) -> Array:
        return jnp.isnan(state[0].root[-1, -1]) & (state[1] < 100)

    nothing = Factor(jnp.full_like(hessian, jnp.nan), jnp.ones_like(hessian[0]))
    return jax.lax.while_loop(
        failed, attempt, (nothing, jnp.asarray(ridge_floor(hessian), hessian.dtype))
    )[0]


def lasso_step(hessian: Array, gradient: Array, gamma: Array, penalty: Array, free: Array) -> Array:
    """The `d` that minimises `g·d + ½ dᵀHd + Σ penalty |gamma + d|`, with exact zeros.

    A sweep of coordinate descent finds the signs. A Newton step on the nonzero coefficients then
    ends the slow crawl that correlated columns would cause, or stops where a sign would change.
    """
    shape, eps = gamma.shape, epsilon(gamma)
    hessian = restrict(hessian, free)
    gradient, gamma, penalty, free = (v.ravel() for v in (gradient, gamma, penalty, free))
    diagonal = jnp.maximum(jnp.diagonal(hessian), jnp.finfo(gamma.dtype).tiny ** 0.5)

    def update(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        point, slope = state
        pull = diagonal[j] * point[j] - slope[j]
        value = jnp.sign(pull) * jnp.maximum(jnp.abs(pull) - penalty[j], 0) / diagonal[j]
        return point.at[j].set(value), slope + (value - point[j]) * hessian[j]

    def iterate(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        point, slope = jax.lax.fori_loop(0, len(gamma), update, state[:2])
        active = free & ((point != 0) | (penalty == 0))
        force = jnp.where(active, slope + penalty * jnp.sign(point), 0)
        step = -factorize_semidefinite(hessian, active).solve(force)
        crossing = jnp.where((penalty > 0) & (point * step < 0), -point / step, jnp.inf)
        size = jnp.minimum(jnp.min(crossing), 1)
        point = jnp.where(crossing <= size, 0, point + size * step)
        slope = gradient + matmul(hessian, point - gamma)
        violated = (point == 0) & (jnp.abs(slope) > penalty * (1 + 64 * eps)) & (penalty > 0)
        unfinished = ((size < 1) | jnp.any(violated)) & jnp.any(point != state[0])
        return point, slope, unfinished & (state[3] < 50 + len(gamma)), state[3] + 1

    start = gamma, gradient, jnp.asarray(True), jnp.int32(0)
    return (jax.lax.while_loop(lambda state: state[2], iterate, start)[0] - gamma).reshape(shape)


def conjugate_gradient_step(objective: Objective, point: Point, gradient: Array) -> Array:
    """Solve with the expected information by its products alone, in memory linear in the data."""
    batch, view, z = point.on(objective.source.example)
    weights = batch.weigh(batch.map_rows(_row.information, z)) / objective.total_weight
    basis, l2 = point.basis, objective.model.l2
    diagonal = view.gram_diagonal(jnp.diagonal(weights).T)
    if l2 is not None:
        diagonal += basis._mix(basis._mix(l2))

    def product(vector: Array) -> Array:
        result = view.pull_back(jnp.sum(weights * view.product(vector), axis=1))
        if l2 is not None:
            result += basis.pull_back(l2 * basis.expand(vector))
        return jnp.where(objective.free, result, 0)

    # Scaling the system, and not only the residual, makes the stopping rule blind to units.
    scale = jnp.where(objective.free & (diagonal > 0), jax.lax.rsqrt(diagonal), 0)
    solution, _ = cg(
        lambda v: scale * product(scale * v), -scale * gradient, tol=1e-3, maxiter=_MAX_CG_STEPS
    )
    return scale * solution


def curvature_drift(batch: Batch, point: Point, step: Array) -> Largest:
    """The largest change in the logarithm of a row's information over a step."""
    batch, view, z = point.on(batch)
    before, after = (
        jnp.trace(batch.map_rows(_row.information, at)) for at in (z, z + view.product(step))
    )
    change = jnp.abs(jnp.log(after / before))
    relevant = (before > 0) & (batch.weights_or_ones() > 0)
    return Largest(jnp.max(jnp.where(relevant, jnp.nan_to_num(change, nan=1), 0)))
