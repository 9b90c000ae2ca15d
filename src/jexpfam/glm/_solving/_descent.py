"""Newton's method on a GLM's objective in one basis, and the verdict on where it ended.

At a finite optimum the steps shrink until they no longer change the Hessian. With separation, or a
mean on its limit, each step changes it by a constant factor however little is left to gain. That
drift is what tells the two apart, in any family and along any direction.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.glm._data._batch import Batch, Largest
from jexpfam.glm._responses import _row
from jexpfam.glm._solving import _directions
from jexpfam.glm._solving._objective import Objective, Point, Terms
from jexpfam.numerics import _newton
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._status import Status, first_status

# Changes in the log determinant of the Hessian that count as none, and as a drift.
_SETTLED = 0.01
_DRIFTING = 0.1


class Descent(NamedTuple):
    """Where Newton's method ended.

    `is_rough` says that the Hessian is ill conditioned in this basis, and `needs_basis` that the
    method stopped early for that reason.
    """

    gamma: Array
    status: Array
    num_steps: Array
    needs_basis: Array
    is_rough: Array
    hessian: Array | None


class _Progress(NamedTuple):
    decrement: Array  # the squared length of the step in the Hessian's metric
    log_determinant: Array  # as one term per coefficient, so that differences keep their digits
    drift: Array
    first_dispersion: Array
    at_noise_level: Array
    running_off: Array  # drifting, with none of the fast convergence of a finite optimum
    converged: Array
    on_boundary: Array
    needs_basis: Array
    is_rough: Array
    hessian: Array | None


def descend(
    objective: Objective,
    start: Point,
    count: Array,
    max_steps: Array | int,
    may_rebase: Array | bool,
) -> Descent:
    """Minimise from `start`, on `count` observations.

    With `may_rebase` the caller can change the basis, so an ill-conditioned Hessian ends the run.
    """
    source, model, eps = objective.source, objective.model, epsilon(start.gamma)
    response = source.example.response
    lasso = None if model.l1 is None else objective.lasso_weights(start.basis)
    # The last step is taken unchecked, which squares the error if it is a true Newton step.
    tolerance = eps ** (1.1 if model.is_wide else 0.75)

    def evaluate(gamma: Array) -> _newton.Point:
        terms = objective.terms(start.moved_to(gamma), hessian=not model.is_wide)
        value, size, gradient = terms.value, terms.size, terms.gradient
        if lasso is not None:
            penalty = jnp.sum(lasso * jnp.abs(gamma))
            value, size, gradient = (
                value + penalty,
                size + penalty,
                gradient + lasso * jnp.sign(gamma),
            )
        return _newton.Point(value, 8 * eps * size, gradient, terms)

    def propose(gamma: Array, at: _newton.Point, before: _Progress) -> _newton.Step:
        point, terms = start.moved_to(gamma), at.extra
        dispersion = jnp.nan_to_num(terms.squared_residuals / terms.curvature, nan=1, posinf=1)
        first = jnp.where(jnp.isnan(before.first_dispersion), dispersion, before.first_dispersion)
        # The unit in which a gain in the objective is large or small.
        unit = (
            jnp.maximum(dispersion, tolerance * first)
            if response.estimate_dispersion
            else jnp.minimum(first, 1)
        )

        if model.is_wide:
            step = _directions.conjugate_gradient_step(objective, point, terms.gradient)
            drift = source.total(_directions.curvature_drift, point, step).value
            log_determinant, condition = before.log_determinant, jnp.ones_like(drift)
        else:
            last_gain = jnp.where(before.drift > _DRIFTING, 1, before.decrement / unit)
            step, log_determinant, condition = _dense_step(
                terms, gamma, objective.free, lasso, last_gain, may_rebase is True
            )
            drift = jnp.abs(jnp.sum(log_determinant - before.log_determinant))
        decrement = -jnp.sum(terms.gradient * step)
        if lasso is not None:
            decrement -= jnp.sum(lasso * (jnp.abs(gamma + step) - jnp.abs(gamma)))

        negligible = eps**0.75 * unit / jnp.sqrt(count)
        singular = ~(condition < 0.01 / (4 * gamma.size**0.5 * eps))
        is_rough = ~(condition < eps**-0.5)
        needs_basis = may_rebase & is_rough
        at_noise_level = (decrement <= at.rounding + tolerance * unit) & ~singular
        stuck = at_noise_level & (decrement >= before.decrement / 2)
        converged = ((decrement <= tolerance * unit) | stuck) & (drift < _SETTLED) & ~singular
        # The drift is that of the step before, so it counts only if that step gained little too.
        was_negligible = before.decrement <= negligible
        on_boundary = (decrement <= negligible) & (
            singular | (was_negligible & (drift > _DRIFTING))
        )
        running_off = (drift > _DRIFTING) & (was_negligible | (decrement > 1e-3 * before.decrement))
        if model.firth:
            on_boundary = jnp.asarray(False)

        # Doubling must not carry a drift past the point where it can still be seen.
        max_size = (
            jnp.fmax(jnp.log(decrement / negligible), 1) if lasso is None else jnp.ones_like(unit)
        )
        if response.family.domain is None and response._recipe.is_canonical:
            max_size = jnp.minimum(max_size, 1 / source.total(_shortest_limit, point, step).value)
        progress = _Progress(
            decrement,
            log_determinant,
            drift,
            first,
            at_noise_level,
            running_off,
            converged,
            on_boundary,
            needs_basis,
            is_rough,
            terms.expected,
        )
        done = converged | on_boundary | needs_basis
        return _newton.Step(step, -decrement, max_size, done, progress)

    size, no = start.gamma.size, jnp.asarray(False)
    unknown = jnp.full((), jnp.nan, start.gamma.dtype)
    hessian = None if model.is_wide else jnp.zeros((size, size), unknown.dtype)
    progress = _Progress(
        unknown, jnp.full(size, unknown), unknown, unknown, no, no, no, no, no, no, hessian
    )
    return _verdict(
        _newton.minimize(evaluate, propose, start.gamma, progress, max_steps, source.control)
    )


@jax.jit(static_argnums=5)
def _dense_step(
    terms: Terms, gamma: Array, free: Array, lasso: Array | None, last_gain: Array, may_fail: bool
) -> tuple[Array, Array, Array]:
    """The step, and the log determinant and condition of the expected information."""
    assert terms.expected is not None
    # Only a direction without a lasso penalty can run off.
    factorize = _directions.factorize if may_fail else _directions.factorize_semidefinite
    factor = factorize(terms.expected, free if lasso is None else free & (lasso == 0))
    hessian, solver = terms.expected, factor
    if terms.observed is not None:
        # Fisher scoring is safe far out and repels a mean from its limit; Newton ends fast.
        share = 0.5 * jnp.fmin(jnp.sqrt(last_gain), 1)
        blend = share * terms.expected + (1 - share) * terms.observed
        blended = _directions.factorize(blend, free)
        usable = ~jnp.isnan(blended.root[-1, -1])
        hessian, solver = jax.tree.map(
            lambda a, b: jnp.where(usable, a, b), (blend, blended), (hessian, solver)
        )
    if lasso is None:
        step = -solver.solve(terms.gradient)
    else:
        step = _directions.lasso_step(hessian, terms.gradient, gamma, lasso, free)
    return step, factor.log_determinant(), factor.condition()


@jax.jit
def _verdict(solution: _newton.Solution) -> Descent:
    progress = solution.step.memory
    # Rounding may stop the line search before the tests of `propose` are met.
    stalled_at_optimum = solution.stalled & progress.at_noise_level & ~progress.running_off
    converged = (progress.converged | stalled_at_optimum) & ~progress.needs_basis
    against_limit = solution.blocked & (solution.stalled | converged)
    status = first_status(
        (jnp.isnan(solution.value), Status.NON_FINITE),
        (against_limit | progress.on_boundary, Status.BOUNDARY),
        (converged, Status.CONVERGED),
        (solution.stalled & progress.running_off, Status.BOUNDARY),
        default=Status.MAX_STEPS,
    )
    gamma = jnp.where(status == Status.CONVERGED, solution.x + solution.step.direction, solution.x)
    return Descent(
        gamma, status, solution.num_steps, progress.needs_basis, progress.is_rough, progress.hessian
    )


def _shortest_limit(batch: Batch, point: Point, step: Array) -> Largest:
    """The reciprocal of the largest multiple of `step` at which no row crosses a pole."""
    batch, view, z = point.on(batch)
    limits = batch.map_rows(lambda r, z, dz, _: _row.step_limit(r, z, dz), z, view.product(step))
    return Largest(jnp.max(jnp.where(batch.weights_or_ones() > 0, 1 / limits, 0)))
