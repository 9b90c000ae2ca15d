"""Derivatives of a solver's answer by the implicit function theorem."""

from collections.abc import Callable

import jax
from jax import Array

from jexpfam.numerics._linalg import generalized_inverse, matmul

LinearSolve = Callable[[Callable[[Array], Array], Array], Array]


def _dense_solve(product: Callable[[Array], Array], vector: Array) -> Array:
    hessian = jax.jacfwd(product)(vector).reshape(vector.size, vector.size)
    return matmul(generalized_inverse(hessian), vector.reshape(-1)).reshape(vector.shape)


def implicit_root(
    gradient: Callable[[Array], Array], root: Array, solve: LinearSolve = _dense_solve
) -> Array:
    """Return `root`, differentiable to any order in whatever `gradient` closes over.

    `gradient(root)` must be zero. `solve(product, v)` solves `product(u) = v`, where `product`
    multiplies by the Jacobian of `gradient`.
    """
    return jax.lax.custom_root(gradient, jax.lax.stop_gradient(root), lambda _, x: x, solve)
