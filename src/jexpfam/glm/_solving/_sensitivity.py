"""Derivatives of a fit in its data, weights and penalties, by the implicit function theorem."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from jexpfam.glm._data._batch import InMemory
from jexpfam.glm._solving._auxiliary import summed_loss
from jexpfam.glm._solving._objective import Objective, Point
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._implicit import implicit_root


def attach_derivatives(objective: Objective, point: Point, with_arg: bool = True) -> Point:
    """Make an optimum a differentiable function of what `objective` holds.

    The equations are the gradient's, so their Jacobian is the observed Hessian. Coefficients that
    are aliased or that the lasso holds at zero stay put, and `point.arg` too unless `with_arg`.
    """
    model, shape = objective.model, point.gamma.shape
    if not model.differentiable:
        return point
    moving, with_arg = objective.free, with_arg and point.arg is not None
    if model.l1 is not None:
        moving &= (point.gamma != 0) | (model.l1 == 0)
    root, moving = point.gamma.ravel(), moving.ravel()
    if with_arg:
        assert point.arg is not None
        is_finite = jnp.isfinite(point.arg)
        root = jnp.concatenate([root, jnp.log(jnp.where(is_finite, point.arg, 1))[None]])
        moving = jnp.concatenate([moving, is_finite[None]])

    def unpack(x: Array) -> Point:
        if not with_arg:
            return point.moved_to(x.reshape(shape))
        return Point(
            point.basis, x[:-1].reshape(shape), jnp.where(is_finite, jnp.exp(x[-1]), jnp.inf)
        )

    def equations(x: Array) -> Array:
        at = unpack(jnp.where(moving, x, root))
        gradient = objective.terms(at, hessian=False, light=True).gradient
        if model.l1 is not None:
            gradient += objective.lasso_weights(point.basis) * jnp.sign(point.gamma)
        gradient = gradient.ravel()
        if with_arg:
            slope = jax.grad(summed_loss, 2)(objective.source.example, at, x[-1])
            gradient = jnp.concatenate([gradient, slope[None] / objective.total_weight])
        return jnp.where(moving, gradient, x - root)

    if model.is_wide:
        return unpack(implicit_root(equations, root, _matrix_free_solve))
    return unpack(implicit_root(equations, root))


def frozen(objective: Objective) -> Objective:
    """The objective with no derivatives, for solvers whose loops cannot carry them."""
    source = objective.source
    if isinstance(source, InMemory):
        source = InMemory(jax.lax.stop_gradient(source.example))
    model, weight = jax.lax.stop_gradient((objective.model, objective.total_weight))
    return dataclasses.replace(objective, source=source, model=model, total_weight=weight)


def _matrix_free_solve(product: Callable[[Array], Array], vector: Array) -> Array:
    return cg(product, vector, tol=epsilon(vector) ** 0.6)[0]
