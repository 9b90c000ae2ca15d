"""Newton's method on a GLM's objective in one basis: its directions, and when to stop.

At a finite optimum the steps shrink until they no longer change the Hessian. With separation, or a
mean on its limit, each step changes it by a constant factor however little is left to gain. That
drift is what tells the two apart, in any family and along any direction.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._sources import Largest
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._solving._iterate import Iterate, Terms
from jexpfam.glm._solving._objective import Objective
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._factor import factorize, factorize_any, least_lift
from jexpfam.numerics.solvers._linear import ConjugateGradientState, conjugate_gradients
from jexpfam.numerics.solvers._status import Status, first_status

_MAX_CG_STEPS = 2000
_CG_TOLERANCE = 1e-3
# Changes in the log determinant of the Hessian that count as none, and as a drift.
_SETTLED = 0.01
DRIFTING = 0.1
# A gain is lost in the rounding of a step's predictors if it is within this many times of it. But
# one above this power of `eps` always counts, since a finite optimum may also lie far away.
_ROUNDINGS, _SUBSTANTIAL = 100, 0.4


class Direction(NamedTuple):
    """A step, and what was learnt about the information on the way to it."""

    step: Array
    log_determinant: Array
    drift: Array  # how much the logarithm of the information changes in one step
    condition: Array
    is_definite: Array


def dense_direction(
    objective: Objective, point: Iterate, terms: Terms, last_gain: Array, log_determinant: Array
) -> Direction:
    """The direction by Cholesky. `last_gain` and `log_determinant` are from the step before."""
    assert terms.expected is not None
    penalty, free, xp = objective.spec.penalty, objective.free, objective.source.backend.xp
    factor = factorize_any(terms.expected, penalty.without_kinks(point, free))
    hessian, solver = terms.expected, factor
    if terms.observed is not None:
        # The expected Hessian is safe far from the optimum, and keeps a mean off its limit. The
        # observed one converges faster near the optimum. So blend them, by how much is left to
        # gain.
        share = 0.5 * xp.fmin(xp.sqrt(last_gain), 1)
        blend = share * terms.expected + (1 - share) * terms.observed
        blended = factorize(blend, free)
        hessian = xp.where(blended.failed, hessian, blend)
        solver = jax.tree.map(lambda *both: xp.where(blended.failed, *both), factor, blended)
    step, own = penalty.step(point, terms.gradient, hessian, solver, free), factor.log_determinant()
    is_definite = factor.lift < max(200 * least_lift(hessian), 1e-8)
    return Direction(step, own, abs((own - log_determinant).sum()), factor.condition(), is_definite)


def wide_direction(objective: Objective, point: Iterate, terms: Terms) -> Direction:
    """By conjugate gradients on the expected information, in memory linear in the data."""
    penalty, batch = objective.spec.penalty, objective.source.whole()
    xp, size = batch.backend.xp, point.gamma.shape[1]
    view, rows = point.derivatives(batch)
    weights = batch.weigh(rows.expected) / objective.total_weight
    own = xp.diagonal(weights).T
    diagonal = point.flat(view.gram_diagonal(own[:size]), own[size:].sum(axis=1))
    diagonal = diagonal + penalty.curvature_diagonal(point)
    inverse = xp.where(objective.free & (diagonal > np.finfo(own.dtype).tiny), 1 / diagonal, 0)
    # Measured with the inverse diagonal, the residual does not depend on the columns' units.
    goal = _CG_TOLERANCE**2 * (inverse * terms.gradient * terms.gradient).sum()

    def product(vector: Array) -> Array:
        change = view.change(vector[:, None])[None, :, 0]
        of_loss = view.gradient((weights * change).sum(axis=1))
        return of_loss + penalty.curvature_product(point, vector)

    def is_unfinished(state: ConjugateGradientState) -> Array:
        return (state.residual_square > goal) & (state.num_steps < _MAX_CG_STEPS)

    step = conjugate_gradients(product, -terms.gradient, inverse, is_unfinished).solution
    # With no determinant, the largest change in any row's information stands in for its drift.
    moved = point.moved_to(point.vector + step).derivatives(batch)[1]
    before, after = xp.trace(rows.expected), xp.trace(moved.expected)
    change = xp.nan_to_num(abs(xp.log(after / before)), nan=1)
    drift = xp.where((before > 0) & (batch.weights_or_ones() > 0), change, 0).max()
    return Direction(step, xp.zeros_like(step), drift, xp.ones_like(drift), xp.asarray(np.True_))


def shortest_limit(batch: Batch, point: Iterate, step: Array) -> Largest:
    """The reciprocal of the largest multiple of `step` at which no row crosses a pole."""
    view, z = point.on(batch)
    change = view.product(point.coefficients(step))
    limits = view.batch.map_rows(type(batch.likelihood)._step_limit, z, change)
    return Largest(batch.backend.xp.where(batch.weights_or_ones() > 0, 1 / limits, 0).max())


class Scales(NamedTuple):
    """What counts as a small gain in the objective."""

    first_dispersion: Array
    unit: Array
    converged: Array
    negligible: Array


class Progress(NamedTuple):
    """What is known after proposing a step."""

    first_dispersion: Array
    unit: Array
    decrement: Array  # the squared length of the step in the Hessian's metric
    log_determinant: Array
    drifting: Array
    at_noise_level: Array
    running_off: Array  # drifting, and the gains do not shrink as near an optimum
    converged: Array
    on_boundary: Array
    ill_conditioned: Array
    # Some Hessian so far was regular, so a singular one now signals the boundary.
    was_regular: Array

    @classmethod
    def at_start(cls, vector: Array, earlier: "Descent") -> "Progress":
        xp = backend_of(vector).xp
        unknown, no = xp.full((), np.nan, vector.dtype), xp.asarray(False)
        flags = no, no, no, no, no, no, earlier.was_regular
        return cls(earlier.first_dispersion, unknown, unknown, xp.full_like(vector, np.nan), *flags)


def unit_of_gain(dispersion: Array, first: Array, least: float, likelihood: Likelihood) -> Array:
    """The scale of the loss, from its `dispersion`, but at `least` that share of the `first`."""
    xp = backend_of(dispersion).xp
    if likelihood.estimate_dispersion:
        return xp.maximum(dispersion, least * first)
    return xp.minimum(first, 1)


def scales_at(
    terms: Terms, before: Progress, count: Array, power: float, likelihood: Likelihood, move: Array
) -> Scales:
    """The tolerances for `count` observations. A gain of `eps ** power` units ends the search.

    `move` is the step's change of the predictors. Under a link with heavy tails it grows without
    bound on the boundary, until its rounding would make a false optimum.
    """
    xp, eps = backend_of(terms.value).xp, epsilon(terms.gradient)
    dispersion = terms.squared_residuals / terms.curvature
    dispersion = xp.where((dispersion >= 0) & (dispersion < np.inf), dispersion, 1)
    first = xp.where(xp.isnan(before.first_dispersion), dispersion, before.first_dispersion)
    unit = unit_of_gain(dispersion, first, eps**power, likelihood)
    lost = _ROUNDINGS * eps * move * xp.sqrt(terms.squared_residuals)
    negligible = xp.fmin(xp.fmax(lost, eps**0.75 * unit), eps**_SUBSTANTIAL * unit)
    return Scales(first, unit, eps**power * unit, negligible / xp.sqrt(count))


def assess(
    before: Progress,
    direction: Direction,
    decrement: Array,
    rounding: Array,
    scales: Scales,
    may_run_off: Array,
) -> Progress:
    """Judge a step. `rounding` is the objective's. `may_run_off` is false under a penalty."""
    singular = ~(direction.condition < 0.1 / least_lift(direction.step))
    is_regular = ~singular & direction.is_definite
    at_noise_level = (decrement <= rounding + scales.converged) & is_regular
    stuck = at_noise_level & (decrement >= before.decrement / 2)
    settled, drifting = direction.drift < _SETTLED, direction.drift > DRIFTING
    converged = ((decrement <= scales.converged) | stuck) & settled & is_regular
    # `drift` was measured over the previous step, so it is judged by that step's gain.
    was_negligible = before.decrement <= scales.negligible
    is_negligible, has_vanished = decrement <= scales.negligible, singular & before.was_regular
    running_off = drifting & (was_negligible | (decrement > 1e-3 * before.decrement))
    running_off |= has_vanished & is_negligible
    return Progress(
        scales.first_dispersion,
        scales.unit,
        decrement,
        direction.log_determinant,
        drifting,
        at_noise_level,
        running_off & may_run_off,
        converged,
        is_negligible & was_negligible & (drifting | has_vanished) & may_run_off,
        ~(direction.condition < epsilon(direction.step) ** -0.5),
        before.was_regular | is_regular,
    )


def verdict(solution: _newton.Solution, progress: Progress, interrupted: Array) -> Array:
    """The status at the end of a search."""
    xp = backend_of(solution.x).xp
    # Rounding may stop the line search before the tests of `assess` are met.
    stalled_at_optimum = solution.stalled & progress.at_noise_level & ~progress.running_off
    converged = (progress.converged | stalled_at_optimum) & ~interrupted
    against_limit = solution.blocked & (solution.stalled | converged)
    return first_status(
        (xp.isnan(solution.value), Status.NON_FINITE),
        (against_limit | progress.on_boundary, Status.BOUNDARY),
        (converged, Status.CONVERGED),
        (solution.stalled & progress.running_off, Status.BOUNDARY),
        default=Status.MAX_STEPS,
        xp=xp,
    )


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
    first_dispersion: Array  # which a later descent keeps, as its own may have run off to 0
    hessians: tuple[Array, Array] | None

    @classmethod
    def at_start(cls, objective: Objective, vector: Array) -> "Descent":
        xp = objective.source.backend.xp
        zero, no = xp.int32(0), xp.asarray(False)
        is_wide, shape = objective.spec.coefficients.is_wide, (len(vector),) * 2
        hessians = None if is_wide else (xp.zeros(shape, vector.dtype),) * 2
        unknown = xp.full((), np.nan, vector.dtype)
        return cls(vector, unknown, zero, zero, no, no, no, unknown, hessians)


def descend(
    objective: Objective,
    start: Iterate,
    count: Array,
    max_steps: Array | int,
    may_rebase: Any = False,
    earlier: Descent | None = None,
    stretch: Any = 1,
) -> Descent:
    """Minimise from `start`, on `count` observations, going on from an `earlier` descent.

    With `may_rebase` the caller can change the basis, so an ill-conditioned Hessian ends the run.
    `stretch` is the most that a unit step moves the predictors in this basis.
    """
    source, penalty, eps = objective.source, objective.spec.penalty, epsilon(start.gamma)
    xp, likelihood = source.backend.xp, source.batch.likelihood
    is_wide = objective.spec.coefficients.is_wide
    # The search ends at a gain of `eps ** power`. One more step follows, which squares the error if
    # it is exact. A wide model's steps are inexact, so it gets a tighter tolerance.
    power = 1.1 if is_wide else 0.75

    def evaluate(vector: Array) -> _newton.Point:
        point = start.moved_to(vector)
        terms = objective.terms(point, None if is_wide else "both")
        value, slope = penalty.nonsmooth(point)
        rounding = 8 * eps * (terms.size + value)
        return _newton.Point(terms.value + value, rounding, terms.gradient + slope, terms)

    def propose(vector: Array, at: _newton.Point, memory: tuple[Progress, Any]) -> _newton.Step:
        point, terms, (before, hessians) = start.moved_to(vector), at.extra, memory
        is_first = xp.isnan(before.decrement)
        if is_wide:
            direction = wide_direction(objective, point, terms)
        else:
            last_gain = xp.where(before.drifting, 1, before.decrement / before.unit)
            direction = dense_direction(objective, point, terms, last_gain, before.log_determinant)
            hessians = xp.where(is_first, terms.expected, hessians[1]), terms.expected
        step = direction.step
        scales = scales_at(terms, before, count, power, likelihood, stretch * abs(step).max())
        decrement = -(terms.gradient * step).sum() - penalty.nonsmooth_change(point, step)
        may_run_off = _may_run_off(objective, point, step)
        left = xp.maximum(decrement, penalty.least_gain(point, terms, objective.free))
        progress = assess(before, direction, left, at.rounding, scales, may_run_off)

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
    memory = Progress.at_start(start.vector, earlier), earlier.hessians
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
        progress.first_dispersion,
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
