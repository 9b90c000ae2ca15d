"""Derivatives of a fit in its data, weights and penalties, by the implicit function theorem."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Objective
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics.solvers._implicit import implicit_root


def attach_derivatives(objective: Objective, point: Iterate) -> Iterate:
    """Make an optimum a differentiable function of what `objective` holds.

    The equations are the gradient's, so their Jacobian is the observed Hessian. Parameters that
    are not free, or that the penalty holds at zero, stay put.
    """
    spec, root = objective.spec, point.vector
    if not spec.differentiable:
        return point
    moving = spec.penalty.active(point, objective.free)

    def equations(x: Array) -> Array:
        at = point.moved_to(jnp.where(moving, x, root))
        gradient = objective.terms(at, hessian=False, light=True).gradient
        return jnp.where(moving, gradient + spec.penalty.nonsmooth(point)[1], x - root)

    if spec.coefficients.is_wide:
        solve = functools.partial(cg, tol=epsilon(root) ** 0.6)
        return point.moved_to(implicit_root(equations, root, lambda *system: solve(*system)[0]))
    return point.moved_to(implicit_root(equations, root))
