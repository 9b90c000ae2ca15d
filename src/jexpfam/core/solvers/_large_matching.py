"""Newton's method for `∇A(η) = μ` where `F` is too large to form. It mirrors `_dense_matching`."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.solvers._dense_matching import BOUNDARY_CURVATURE_CHANGE, MAX_STEPS, objective
from jexpfam.core.solvers._fisher import solve_fisher
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._sizes import MAX_DENSE_COEFFICIENTS, MAX_DENSE_FISHER
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._implicit import implicit_root
from jexpfam.numerics.solvers._status import Status, first_status


def suits(family: Family) -> bool:
    """Whether to take this way. Only `F` itself can keep steps off the poles of a bare `A`."""
    most = MAX_DENSE_COEFFICIENTS if family.closed_forms.solve_fisher is None else MAX_DENSE_FISHER
    return math.prod(family.param_shape) > most and family.domain is not None


def solve(family: Family, mu: Array, start: Array, *_: object) -> tuple[Array, Array, Array]:
    """Minimise `A(η) − η·μ`. Return `η`, a status and the number of steps."""
    noise = epsilon(mu) ** 0.5 * mu.size**0.5

    def propose(eta: Array, point: _newton.Point, before: tuple[Array, Array]) -> _newton.Step:
        step = -_solve(family, eta, point.gradient)
        decrement = -jnp.sum(step * point.gradient)
        # One setback may be an overshoot; more mean that only noise is left.
        setbacks = before[1] + ((decrement < noise) & (decrement >= before[0]))
        done = (setbacks > 1) | (jnp.abs(decrement) < epsilon(mu) ** 2)
        return _newton.Step(
            step, -decrement, jnp.full_like(decrement, jnp.inf), done, (decrement, setbacks)
        )

    memory = jnp.full((), jnp.inf, mu.dtype), jnp.int32(0)
    evaluate = functools.partial(objective, family, mu)
    solution = _newton.minimize(evaluate, propose, start, memory, MAX_STEPS)
    residual = jnp.max(jnp.abs(unbatched.mean_map(family, solution.x) - mu))
    is_near = residual <= epsilon(mu) ** 0.5 * (1 + jnp.max(jnp.abs(mu)))
    status = first_status(
        ((jnp.abs(solution.step.slope) < noise) & is_near, Status.CONVERGED),
        (jnp.isnan(solution.value), Status.NON_FINITE),
        (solution.num_steps >= MAX_STEPS, Status.MAX_STEPS),
        default=Status.INFEASIBLE,
    )
    return solution.x, status, solution.num_steps


def attach_derivative(family: Family, mu: Array, root: Array) -> Array:
    """The root, differentiable in `μ` and `args`."""
    solve_at_root = functools.partial(_solve, jax.lax.stop_gradient(family), root)

    def linear_solve(product: Callable[[Array], Array], vector: Array) -> Array:
        return jax.lax.custom_linear_solve(
            product, vector, lambda _, v: solve_at_root(v), symmetric=True
        )

    return implicit_root(lambda eta: unbatched.mean_map(family, eta) - mu, root, linear_solve)


def on_boundary(family: Family, eta: Array, mu: Array, _: Array) -> Array:
    """Whether a step as small as the rounding of `μ` changes the curvature along itself."""
    gap = mu - unbatched.mean_map(family, eta)
    step = _solve(family, eta, gap + 2 * epsilon(mu) * jnp.abs(mu) * jnp.where(gap < 0, -1, 1))

    def curvature(eta: Array) -> Array:
        return jnp.sum(step * unbatched.fisher_product(family, eta, step))

    level, change = jax.jvp(curvature, (eta,), (step,))
    return jnp.any(jnp.isinf(eta)) | ~(
        jnp.abs(change) <= BOUNDARY_CURVATURE_CHANGE * jnp.abs(level)
    )


def _solve(family: Family, eta: Array, vector: Array) -> Array:
    return solve_fisher(family, eta, vector, jnp.zeros((), eta.dtype))[0]
