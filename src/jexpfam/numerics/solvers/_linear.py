"""Solving `H d = v` for a positive semidefinite `H`, with an account of how well that went."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import matmul, total, whiten

Product = Callable[[Array], Array]

# The preconditioner is refined in rounds, each of so many products with random signs.
_ROUNDS, _PROBES = 2, 6
# Rows whose norms differ from the typical one by less than this factor may do so by chance.
_PROBE_NOISE = 2.0


class Account(NamedTuple):
    """How a solve went. All are floats, as `custom_linear_solve` needs."""

    num_products: Array
    residual: Array  # ‖H d − v‖ / ‖v‖
    step_error: Array  # an estimate of the relative error of d
    num_dropped: Array  # directions in which H could not be told from zero


def rounding_error(vector: Array, solution: Array) -> Array:
    """How far the rounding of `v` alone may move `d`: what `v·d` loses to cancellation."""
    terms = jax.lax.stop_gradient(vector * solution)
    size, eps = total(jnp.abs(terms)), epsilon(terms)
    return jnp.where(size == 0, 0, eps * size / jnp.maximum(total(terms), eps * size))


def solve_dense(matrix: Array, vector: Array) -> tuple[Array, Account]:
    """`H⁻ v` by factoring `H`, differentiable in both."""
    frozen = jax.lax.stop_gradient(matrix)
    whitening, diagonal = whiten(frozen), jnp.diagonal(frozen)
    others = jnp.where(jnp.eye(len(matrix), dtype=bool), 0, frozen)
    spread = jnp.sqrt(jnp.where(diagonal > 0, diagonal, jnp.inf))
    is_loose = (matmul(jnp.abs(others), 1 / spread) < spread / 16) & jnp.isfinite(spread)

    def solve(_: Product, vector: Array) -> Array:
        # An entry with a tiny diagonal, such as a rare category, drowns in the rounding of the
        # eigenvectors. It is then hardly correlated with the rest, so its own row gives it.
        solution = whitening.solve(vector)
        return jnp.where(is_loose, (vector - matmul(others, solution)) / diagonal, solution)

    product = functools.partial(matmul, matrix)
    solution = jax.lax.custom_linear_solve(product, vector, solve, symmetric=True)
    # Squared, the longest column of the basis is the condition number at a unit diagonal.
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
    stop = epsilon(vector) ** (2 / 3) if tolerance is None else tolerance.astype(vector.dtype)
    limit = jnp.asarray(max_products, vector.dtype)

    def solve(product: Product, vector: Array) -> tuple[Array, Account]:
        # At unit size, squared lengths neither overflow nor vanish.
        scale = jnp.max(jnp.abs(vector))
        scale = jnp.where(scale > 0, scale, 1)
        solution, account = _conjugate_gradients(product, vector / scale, limit, stop)
        return scale * solution, account

    solution, account = jax.lax.custom_linear_solve(
        product, vector, solve, symmetric=True, has_aux=True
    )
    return solution, jax.lax.stop_gradient(account)


def _relative(error: Array, vector: Array) -> Array:
    scale = jnp.max(jnp.abs(vector))
    ratio = jnp.linalg.norm(error / scale) / jnp.linalg.norm(vector / scale)
    return jnp.where(scale == 0, 0, ratio)


def _signs(number: Array, like: Array) -> Array:
    """Signs that look random, from a hash that compiles far sooner than a PRNG."""
    bits = jnp.arange(like.size, dtype=jnp.uint32) + number.astype(jnp.uint32) * np.uint32(
        0x9E3779B9
    )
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


class _Iterate(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    square: Array  # the residual's squared length in the preconditioner's metric
    stiffest: Array
    softest: Array
    account: Account
    running: Array


def _conjugate_gradients(
    product: Product, target: Array, max_products: Array, tolerance: Any
) -> tuple[Array, Account]:
    """Unlike `jax.scipy.sparse.linalg.cg`, it stops at a direction with no curvature.

    Rounding would send the solution of a singular system along it to infinity.
    """
    # The probes may take a quarter of the products.
    rounds = jnp.minimum(max_products // (4 * _PROBES), _ROUNDS)
    weights, eps = _equilibrate(product, target, rounds) ** 2, epsilon(target)

    def iterate(state: _Iterate) -> _Iterate:
        image = product(state.direction)
        curvature = jnp.sum(state.direction * image)
        length = jnp.sum(state.direction**2 / weights)
        stiffest = jnp.maximum(state.stiffest, curvature / length)
        flat = curvature <= eps * stiffest * length
        size = jnp.where(flat, 0, state.square / curvature)
        softest = jnp.where(flat, state.softest, jnp.minimum(state.softest, curvature / length))
        solution, residual = state.solution + size * state.direction, state.residual - size * image
        square = jnp.sum(weights * residual**2)
        direction = weights * residual + square / state.square * state.direction
        # What is left to add, if the residual lay along the softest direction met so far.
        left = jnp.nan_to_num(_relative(weights * residual / softest, solution), nan=1)
        count, relative = state.account.num_products + 1, _relative(residual, target)
        error = jnp.maximum(left, eps * stiffest / softest)
        running = ~flat & (jnp.maximum(left, relative) > tolerance) & (count < max_products)
        account = Account(count, relative, error, flat.astype(count.dtype))
        return _Iterate(solution, residual, direction, square, stiffest, softest, account, running)

    square = jnp.sum(weights * target**2)
    zero = jnp.zeros_like(square)
    account = Account(rounds * _PROBES, zero * square, zero, zero)
    vectors = jnp.zeros_like(target), target, weights * target
    start = _Iterate(*vectors, square, zero, zero + jnp.inf, account, square > 0)
    end = jax.lax.while_loop(lambda state: state.running, iterate, start)
    return end.solution, end.account
