"""Newton's method on a GLM's objective, in one basis."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._solving._directions import dense_direction, shortest_limit, wide_direction
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Objective
from jexpfam.glm._solving._progress import Progress, assess, scales_at, verdict
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._status import Status


class Descent(NamedTuple):
    """Where Newton's method ended.

    `hessians` are the expected ones at the last two points. `ill_conditioned` speaks of the last,
    and `needs_basis` says that the method stopped early for that reason.
    """

    vector: Array
    value: Array
    status: Array
    num_steps: Array
    needs_basis: Array
    ill_conditioned: Array
    was_regular: Array
    hessians: tuple[Array, Array] | None

    @classmethod
    def at_start(cls, objective: Objective, vector: Array) -> "Descent":
        xp = objective.source.backend.xp
        zero, no = xp.int32(0), xp.asarray(False)
        is_wide, shape = objective.spec.coefficients.is_wide, (len(vector),) * 2
        hessians = None if is_wide else (xp.zeros(shape, vector.dtype),) * 2
        return cls(vector, xp.zeros((), vector.dtype), zero, zero, no, no, no, hessians)


def descend(
    objective: Objective,
    start: Iterate,
    count: Array,
    max_steps: Array | int,
    may_rebase: Any = False,
    earlier: Descent | None = None,
) -> Descent:
    """Minimise from `start`, on `count` observations, going on from an `earlier` descent.

    With `may_rebase` the caller can change the basis, so an ill-conditioned Hessian ends the run.
    """
    source, penalty, eps = objective.source, objective.spec.penalty, epsilon(start.gamma)
    xp, likelihood = source.backend.xp, source.batch.likelihood
    is_wide = objective.spec.coefficients.is_wide
    # The search ends at a gain of `eps ** power`. One more step follows, which squares the error if
    # it is exact. A wide model's steps are inexact, so it gets a tighter tolerance.
    power = 1.1 if is_wide else 0.75

    def evaluate(vector: Array) -> _newton.Point:
        point = start.moved_to(vector)
        terms, (value, slope) = objective.terms(point, not is_wide), penalty.nonsmooth(point)
        rounding = 8 * eps * (terms.size + value)
        return _newton.Point(terms.value + value, rounding, terms.gradient + slope, terms)

    def propose(vector: Array, at: _newton.Point, memory: tuple[Progress, Any]) -> _newton.Step:
        point, terms, (before, hessians) = start.moved_to(vector), at.extra, memory
        scales = scales_at(terms, before, count, power, likelihood.estimate_dispersion)
        is_first = xp.isnan(before.decrement)
        if is_wide:
            direction = wide_direction(objective, point, terms)
        else:
            last_gain = xp.where(before.drifting, 1, before.decrement / scales.unit)
            direction = dense_direction(objective, point, terms, last_gain, before.log_determinant)
            hessians = xp.where(is_first, terms.expected, hessians[1]), terms.expected
        step = direction.step
        decrement = -(terms.gradient * step).sum() - penalty.nonsmooth_change(point, step)
        may_run_off = _may_run_off(objective, point, step)
        progress = assess(before, direction, decrement, at.rounding, scales, may_run_off)

        # Along a drift the gain falls by `e` with each unit step. Limit the doubling of steps, so
        # that the drift is detected before the gain is lost in rounding.
        reach = xp.log(decrement / scales.negligible) if penalty.is_smooth else 0 * decrement
        max_size = xp.fmax(reach, 1)
        if likelihood._has_poles:
            max_size = xp.minimum(max_size, 1 / source.total(shortest_limit, point, step).value)
        gives_up = progress.ill_conditioned & may_rebase & ~is_first
        done = progress.converged | progress.on_boundary | gives_up
        return _newton.Step(step, -decrement, max_size, done, (progress, hessians))

    earlier = earlier or Descent.at_start(objective, start.vector)
    memory = Progress.at_start(start.vector, earlier.was_regular), earlier.hessians
    solution = _newton.minimize(evaluate, propose, start.vector, memory, max_steps, source.backend)
    progress, hessians = solution.step.memory
    needs_basis = progress.ill_conditioned & may_rebase
    status = verdict(solution, progress, needs_basis)
    last_step = xp.where(status == Status.CONVERGED.value, solution.step.direction, 0)
    return Descent(
        solution.x + last_step,
        solution.value,
        status,
        earlier.num_steps + solution.num_steps,
        needs_basis,
        progress.ill_conditioned,
        progress.was_regular,
        hessians,
    )


def _may_run_off(objective: Objective, point: Iterate, step: Array) -> Any:
    """Whether the step may lead to infinity: not if it moves penalised coefficients."""
    penalty = objective.spec.penalty
    if not penalty.is_convex or not penalty.sizes():
        return np.bool_(penalty.is_convex)
    xp, basis, step = objective.source.backend.xp, point.basis, point.coefficients(step)
    restrained = basis.unmix(xp.where(penalty.restrained(step.shape), basis.mix(step), 0))
    return ~((restrained**2).sum() / (step**2).sum() > 1e-3)
