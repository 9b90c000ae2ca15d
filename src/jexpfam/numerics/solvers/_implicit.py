"""Derivatives of a solver's answer by the implicit function theorem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics._linalg import generalized_inverse, matmul

LinearSolve = Callable[[Callable[[Array], Array], Array], Array]


def dense_solve(product: Callable[[Array], Array], vector: Array) -> Array:
    """Solve `product(u) = v` by forming the matrix."""
    hessian = jax.jacfwd(product)(vector).reshape(vector.size, vector.size)
    return matmul(generalized_inverse(hessian), vector.reshape(-1)).reshape(vector.shape)


def implicit_root(
    gradient: Callable[[Array], Array], root: Array, solve: LinearSolve = dense_solve
) -> Array:
    """Return `root`, differentiable to any order in whatever `gradient` closes over.

    `gradient(root)` must be zero. `solve(product, v)` solves `product(u) = v`, where `product`
    multiplies by the Jacobian of `gradient`.
    """
    return jax.lax.custom_root(gradient, jax.lax.stop_gradient(root), lambda _, x: x, solve)


@jax.custom_jvp
def only_derivative(value: Array) -> Array:
    """Zero, with the derivative of `value`, which is not computed unless that is wanted."""
    # Plain zeros would have no batch axes under `vmap`, though their derivative has.
    return jnp.where(False, value, jnp.zeros_like(value))


@only_derivative.defjvp
def _only_derivative_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return only_derivative(*primals), tangents[0]
