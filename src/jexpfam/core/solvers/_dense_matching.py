"""Newton's method for `∇A(η) = μ`, with `F` formed and factored at each step."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.solvers._domain import curvature_change, safe_step_size
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import matmul, total, whiten
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._implicit import implicit_root
from jexpfam.numerics.solvers._status import Status, first_status

MAX_STEPS = 500
# A mean is on the boundary when its own rounding changes the curvature by this fraction.
BOUNDARY_CURVATURE_CHANGE = 0.05


class _Progress(NamedTuple):
    decrement: Array  # the squared residual in the metric F⁻¹
    setbacks: Array  # how often a tiny decrement failed to fall
    matched: Array  # whether the residual is as small as rounding explains
    ran_away: Array  # whether η is huge, and its mean still far from the target
    at_edge: Array  # whether the edge of the domain holds some entries of η


def objective(family: Family, mu: Array, eta: Array) -> _newton.Point:
    """`A(η) − η·μ` and its gradient."""
    value, mean = jax.value_and_grad(unbatched.partition, 1)(family, eta)
    rounding = 8 * epsilon(mu) * (1 + jnp.abs(value) + total(jnp.abs(eta * mu)))
    value = jnp.where(unbatched.in_domain(family, eta), value - total(eta * mu), jnp.nan)
    return _newton.Point(value, rounding, mean - mu)


def solve(
    family: Family, mu: Array, start: Array, inside: Array, allow_edge: bool
) -> tuple[Array, Array, Array]:
    """Minimise the `objective`. Return `η`, a status and the number of steps."""
    eps, target = epsilon(mu), mu.reshape(-1)
    spread = jnp.sqrt(jnp.diagonal(unbatched.fisher(family, inside)))  # typical, of each statistic

    def propose(eta: Array, point: _newton.Point, before: _Progress) -> _newton.Step:
        fisher = unbatched.fisher(family, eta)
        residual, at_edge = point.gradient.reshape(-1), jnp.asarray(False)
        if allow_edge:
            held = _held_at_edge(family, eta, fisher, residual)
            fisher = jnp.where(held[:, None] | held[None], 0, fisher)
            residual, at_edge = jnp.where(held, 0, residual), jnp.any(held)
        whitening = whiten(fisher)
        step = -whitening.solve(residual)
        decrement = -total(step * residual)

        rounding = eps * (jnp.abs(target) + matmul(jnp.abs(fisher), jnp.abs(eta.reshape(-1))))
        deviation = jnp.sqrt(jnp.maximum(jnp.diagonal(fisher), 0))
        # A target of zero has no scale of its own, so it borrows the statistic's.
        floor = jnp.where(target == 0, eps * (deviation + eps * spread), 0)
        exact = jnp.all(jnp.abs(residual) <= 2 * rounding + floor)
        # One setback may be an overshoot; more mean that only noise is left.
        setbacks = before.setbacks + ((decrement < eps**0.5) & (decrement >= before.decrement))

        # An infeasible mean also stops, but with a residual that no small step removes.
        left_over = jnp.where(decrement < eps**0.5, residual + matmul(fisher, step), residual)
        tolerance = 64 * (rounding + eps * (deviation + spread))
        # It can also drive η so far out that its rounding would excuse any residual.
        is_far = jnp.any(jnp.abs(residual) > eps**0.25 * (jnp.abs(target) + deviation + spread))
        ran_away = is_far & (total(jnp.abs(eta * (mu + point.gradient))) > eps**-0.5)
        matched = jnp.all(jnp.abs(left_over) <= tolerance) & ~is_far
        progress = _Progress(decrement, setbacks, matched, ran_away, at_edge)
        direction = step.reshape(eta.shape)
        max_size = safe_step_size(family, eta, direction, whitening)
        return _newton.Step(direction, -decrement, max_size, exact | (setbacks > 1), progress)

    no = jnp.asarray(False)
    progress = _Progress(jnp.full((), jnp.inf, mu.dtype), jnp.int32(0), no, no, no)
    evaluate = functools.partial(objective, family, mu)
    solution = _newton.minimize(evaluate, propose, start, progress, MAX_STEPS)
    status = first_status(
        (solution.step.memory.matched & solution.step.memory.at_edge, Status.BOUNDARY),
        (solution.step.memory.matched, Status.CONVERGED),
        (jnp.isnan(solution.value), Status.NON_FINITE),
        ((solution.num_steps >= MAX_STEPS) & ~solution.step.memory.ran_away, Status.MAX_STEPS),
        default=Status.INFEASIBLE,
    )
    return solution.x, status, solution.num_steps


def _held_at_edge(family: Family, eta: Array, fisher: Array, residual: Array) -> Array:
    """The entries of `η` that Newton's step would push over an edge that is all but reached.

    Distance is in the Fisher metric, in which an edge where `A` diverges is never near.
    """
    step = -whiten(fisher).solve(residual)
    reach = epsilon(eta) ** 0.5 * jax.lax.rsqrt(jnp.diagonal(fisher))
    nudges = jnp.diag(jnp.sign(step) * jnp.fmin(jnp.abs(step), reach)).reshape(-1, *eta.shape)
    return ~jax.vmap(lambda nudge: unbatched.in_domain(family, eta + nudge))(nudges)


def attach_derivative(family: Family, mu: Array, root: Array) -> Array:
    """The root, differentiable in `μ` and `args`."""
    return implicit_root(lambda eta: unbatched.mean_map(family, eta) - mu, root)


def on_boundary(family: Family, eta: Array, mu: Array, inside: Array) -> Array:
    """Whether `μ` cannot be told from a limit of the family.

    Towards a limit `F` loses rank, and until it does, each Newton step changes it by a constant
    factor. At an interior solution, a step as small as rounding leaves it alone.
    """
    full_rank = jnp.sum(whiten(unbatched.fisher(family, inside)).kept)
    whitening = whiten(unbatched.fisher(family, eta))
    gap = (mu - unbatched.mean_map(family, eta)).reshape(-1)
    flattest = whitening.basis[:, jnp.argmax(whitening.kept)]
    outwards = jnp.sign(flattest) * jnp.where(total(flattest * gap) < 0, -1, 1)
    step = whitening.solve(gap + 2 * epsilon(mu) * jnp.abs(mu.reshape(-1)) * outwards)
    change = curvature_change(family, eta, step.reshape(eta.shape), whitening)
    stable = jnp.max(jnp.abs(change)) < BOUNDARY_CURVATURE_CHANGE
    return jnp.any(jnp.isinf(eta)) | (jnp.sum(whitening.kept) < full_rank) | ~stable
