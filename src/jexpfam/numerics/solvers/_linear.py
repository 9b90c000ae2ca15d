"""Solving `H d = v` for a positive semidefinite `H`, with an account of how well that went."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon, result_type
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._linalg import matmul, total, whiten

Product = Callable[[Array], Array]

# The preconditioner is refined in rounds, each of so many products with random signs.
_ROUNDS, _PROBES = 2, 6
# Rows whose norms differ from the typical one by less than this factor may do so by chance.
_PROBE_NOISE = 2.0


class Account(NamedTuple):
    """The cost and accuracy of a solve. Counts are floats too, as `custom_linear_solve` needs."""

    num_products: Array
    residual: Array  # ‖H d − v‖ / ‖v‖
    step_error: Array  # an estimate of the relative error of d
    num_dropped: Array  # directions in which H could not be told from zero


def rounding_error(vector: Array, solution: Array) -> Array:
    """How far the rounding of `v` alone may move `d`: what `v·d` loses to cancellation."""
    terms = jax.lax.stop_gradient(vector * solution)
    size, eps = total(jnp.abs(terms)), float(result_type(terms).eps)
    return jnp.where(size == 0, 0, eps * size / jnp.maximum(total(terms), eps * size))


def solve_dense(matrix: Array, vector: Array) -> tuple[Array, Account]:
    """`H⁻ v` by factoring `H`, differentiable in both."""
    frozen = jax.lax.stop_gradient(matrix)
    whitening, diagonal = whiten(frozen), jnp.diagonal(frozen)
    others = jnp.where(jnp.eye(len(matrix), dtype=bool), 0, frozen)
    spread = jnp.sqrt(jnp.where(diagonal > 0, diagonal, jnp.inf))
    is_loose = (matmul(jnp.abs(others), 1 / spread) < spread / 16) & jnp.isfinite(spread)

    def solve(_: Product, vector: Array) -> Array:
        # An entry with a tiny diagonal, such as a rare category, is lost in the rounding of the
        # eigenvectors. If it is hardly correlated with the others, its own equation gives it.
        solution = whitening.solve(vector)
        return jnp.where(is_loose, (vector - matmul(others, solution)) / diagonal, solution)

    product = functools.partial(matmul, matrix)
    solution = jax.lax.custom_linear_solve(product, vector, solve, symmetric=True)
    # The squared length of the longest column estimates the condition number of the scaled matrix.
    condition = jnp.max(jnp.sum(diagonal[:, None] * whitening.basis**2, axis=0))
    account = Account(
        jnp.full((), len(matrix), vector.dtype),
        _relative(matmul(matrix, solution) - vector, vector),
        epsilon(vector) * condition,
        jnp.sum(~whitening.kept, dtype=vector.dtype),
    )
    return solution, jax.lax.stop_gradient(account)


def solve_iteratively(
    product: Product, vector: Array, max_products: Array | int, tolerance: Array | None = None
) -> tuple[Array, Account]:
    """`H⁻ v` by preconditioned conjugate gradients, differentiable in both.

    It stops when both the residual and the estimated error of `d` are within the relative
    `tolerance`. The residual alone says little of the directions with little curvature.
    """
    eps, limit = epsilon(vector), jnp.asarray(max_products, vector.dtype)
    default = float(result_type(vector).eps) ** (2 / 3)
    stop = default if tolerance is None else tolerance.astype(vector.dtype)
    # Finding the preconditioner may take a quarter of the products.
    rounds = jnp.minimum(limit // (4 * _PROBES), _ROUNDS)

    def solve(product: Product, vector: Array) -> tuple[Array, Account]:
        # At unit size, squared lengths neither overflow nor vanish.
        scale = jnp.max(jnp.abs(vector))
        scale = jnp.where(scale > 0, scale, 1)
        target = vector / scale
        weights = _equilibrate(product, target, rounds) ** 2

        def errors(state: ConjugateGradientState) -> tuple[Array, Array]:
            """Of the equations, and of `d` if the residual lay along the softest direction."""
            missing = _relative(weights * state.residual / state.softest, state.solution)
            return _relative(state.residual, target), jnp.nan_to_num(missing, nan=1)

        def is_unfinished(state: ConjugateGradientState) -> Array:
            has_products = rounds * _PROBES + state.num_steps < limit
            return (jnp.maximum(*errors(state)) > stop) & has_products

        end = conjugate_gradients(product, target, weights, is_unfinished)
        (residual, error), count = errors(end), rounds * _PROBES + end.num_steps
        error = jnp.maximum(error, eps * end.stiffest / end.softest)
        return scale * end.solution, Account(
            count, residual, error, end.is_flat.astype(count.dtype)
        )

    solution, account = jax.lax.custom_linear_solve(
        product, vector, solve, symmetric=True, has_aux=True
    )
    return solution, jax.lax.stop_gradient(account)


def _relative(error: Array, vector: Array) -> Array:
    scale = jnp.max(jnp.abs(vector))
    ratio = jnp.linalg.norm(error / scale) / jnp.linalg.norm(vector / scale)
    return jnp.where(scale == 0, 0, ratio)


def _signs(number: Array, like: Array) -> Array:
    """Pseudo-random signs, from a hash, which compiles much faster than `jax.random`."""
    seed = number.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    bits = jnp.arange(like.size, dtype=jnp.uint32) + seed
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * np.uint32(0x2C1B3C6D)
    return 1 - 2 * (bits >> 31).astype(like.dtype)


def _equilibrate(product: Product, like: Array, rounds: Array) -> Array:
    """`s` such that the rows of `diag(s) H diag(s)` have norms of about one size.

    The mean square of a row's products with random signs is its squared norm. A matrix that is
    well scaled as it is stays so, which keeps any cluster of its eigenvalues together.
    """

    def refine(number: Array, scale: Array) -> Array:
        def probe(index: Array, norms: Array) -> Array:
            signs = _signs(number * _PROBES + index + 1, like)
            return jnp.hypot(norms, scale * product(scale * signs))

        norms = jax.lax.fori_loop(0, _PROBES, probe, jnp.zeros_like(like))
        seen = (norms > 0) & jnp.isfinite(norms)
        logs = jnp.log(jnp.where(seen, norms, 1))
        logs -= jnp.sum(logs) / jnp.maximum(jnp.sum(seen, dtype=like.dtype), 1)
        excess = logs - jnp.clip(logs, -math.log(_PROBE_NOISE), math.log(_PROBE_NOISE))
        return scale * jnp.exp(jnp.where(seen, -excess / 2, 0))

    return jax.lax.fori_loop(jnp.int32(0), rounds.astype(jnp.int32), refine, jnp.ones_like(like))


class ConjugateGradientState(NamedTuple):
    """The state of `conjugate_gradients`. Lengths are in the metric of the preconditioner."""

    solution: Array
    residual: Array
    direction: Array
    residual_square: Array
    direction_square: Array
    # The largest and the least curvature along any direction so far.
    stiffest: Array
    softest: Array
    is_flat: Array  # the last direction had no curvature
    num_steps: Array
    running: Array


def conjugate_gradients(
    product: Product,
    target: Array,
    preconditioner: Array,
    is_unfinished: Callable[[ConjugateGradientState], Array],
) -> ConjugateGradientState:
    """Solve `H d = target`, traced or on the host. `preconditioner` approximates `1 / diag(H)`.

    Unlike `jax.scipy.sparse.linalg.cg`, it stops at a direction with no curvature, along which
    rounding would send the solution of a singular system to infinity.
    """
    backend, eps = backend_of(target), epsilon(target)
    xp = backend.xp

    def iterate(old: ConjugateGradientState) -> ConjugateGradientState:
        image = product(old.direction)
        energy = (old.direction * image).sum()
        curvature = energy / old.direction_square
        stiffest = xp.maximum(old.stiffest, curvature)
        is_flat = curvature <= eps * stiffest
        softest = xp.where(is_flat, old.softest, xp.minimum(old.softest, curvature))
        size = xp.where(is_flat, 0, old.residual_square / energy)
        solution, residual = old.solution + size * old.direction, old.residual - size * image
        descent = preconditioner * residual
        square = (descent * residual).sum()
        ratio = square / old.residual_square
        vectors = solution, residual, descent + ratio * old.direction
        # The new residual is orthogonal to the old direction, so their squared lengths add.
        squares = square, square + ratio**2 * old.direction_square
        new = ConjugateGradientState(
            *vectors, *squares, stiffest, softest, is_flat, old.num_steps + 1, old.running
        )
        return new._replace(running=~is_flat & is_unfinished(new))

    vectors = xp.zeros_like(target), target, preconditioner * target
    square = (vectors[2] * target).sum()
    zero, no = xp.zeros_like(square), xp.asarray(False)
    start = ConjugateGradientState(
        *vectors, square, square, zero, zero + np.inf, no, zero, square > 0
    )
    return backend.while_loop(lambda state: state.running, iterate, start)
