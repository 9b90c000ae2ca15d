"""The fast path for many rows: few passes over the data, and a certificate or nothing.

A strided sample is fitted on the safe path, which gives a start and a basis. A third of the rows
improves the start, and its float32 Hessian then steers the steps on all. If the sample has full
rank and a finite optimum then so have all rows, and if the steps shrink fast down to the tolerance
then rounding has not interfered. Anything else goes to the safe path.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._sources import Source
from jexpfam.glm._responses._calculus import loss_and_residual
from jexpfam.glm._solving._basis import View
from jexpfam.glm._solving._objective import Objective, Specification
from jexpfam.glm._solving._solver import Optimum, solve
from jexpfam.glm._solving._survey import Totals, survey
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._sizes import MIN_SAMPLE_ROWS, START_ROWS_PER_COEFFICIENT
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._factor import factorize
from jexpfam.numerics.solvers._status import Status, first_status

_MAX_STEPS = 12
# The error that may be left in a coefficient of the basis. Passes over few columns are cheap, so
# below this many it is smaller in proportion.
_LEFT, _FEW_COEFFICIENTS = 3e-9, 50
# The most that a step may gain beside the one before it.
_SHRINKING = 0.04
# The condition number up to which a float32 Hessian can steer.
_MOST_CONDITION = 1e5
# The error of a gradient that float32 may have, in units of its rounding.
_MOST_ROUNDINGS = 100
# The strides of two steps between the sample and all rows. The second forms the Hessian.
_GRADIENT_STRIDE, _STEERING_STRIDE = 11, 3
# A sample of more than one row in this many would save no time.
_LEAST_STRIDE = 5


class _Steering(NamedTuple):
    hessian: Array
    vector: Array
    gradient: Array
    decrement: Array
    factor: Array  # of `decrement` to the one before it
    steps: Array

    def corrected(self, vector: Array, gradient: Array) -> Array:
        """The Hessian, made to agree with the last change of the gradient, as in BFGS."""
        backend, step, change = backend_of(vector), vector - self.vector, gradient - self.gradient
        guess, outer = backend.matmul(self.hessian, step), backend.xp.outer
        real, guessed = (step * change).sum(), (step * guess).sum()
        hessian = self.hessian + outer(change, change) / real - outer(guess, guess) / guessed
        return backend.xp.where(real > 0, hessian, self.hessian)


def has_shortcut(batch: Batch, spec: Specification) -> bool:
    """Whether the fast path is worth a try."""
    applies = spec.mixes_columns and spec.penalty.is_convex and batch.design._can_sample
    return len(batch.y) > MIN_SAMPLE_ROWS and applies and _stride(batch, spec) > 0


def _stride(batch: Batch, spec: Specification) -> int:
    """The sample's, or 0. It is a prime, so as not to fall in step with the period of a panel."""
    wanted = max(MIN_SAMPLE_ROWS, START_ROWS_PER_COEFFICIENT * spec.coefficients.free.size)
    strides = range(len(batch.y) // wanted, _LEAST_STRIDE - 1, -1)
    return next((n for n in strides if all(n % k for k in range(2, math.isqrt(n) + 1))), 0)


def try_shortcut(source: Source, spec: Specification, totals: Totals) -> Optimum:
    """Return an optimum whose status is `CONVERGED` only if it is certified."""
    backend, eps = source.backend, epsilon(totals.weight)
    source, (spec, totals) = source.frozen(), backend.stop_gradient((spec, totals))
    xp, has_dispersion = backend.xp, source.batch.likelihood.estimate_dispersion

    def sample(stride: int) -> Source:
        return source.of(source.batch.take(slice(None, None, stride)))

    few = sample(_stride(source.batch, spec))
    first = solve(few, spec.replace(shares_basis=True, max_steps=30), survey(few))
    start = first.point.replace(basis=first.point.basis.replace(kind="lazy"))

    def rough_terms(rows: Source, vector: Array) -> Any:
        objective = Objective(rows, spec, _weight(rows), first.free)
        return objective.terms(start.moved_to(vector), "rough")

    def slope_on(rows: Source, vector: Array) -> tuple[Array, Array]:
        point, weight = start.moved_to(vector), totals.weight if rows is source else _weight(rows)
        loss, sums = rows.total(_summed_slope, point.beta, point.auxiliary)
        of_gamma = point.basis.pull_back(point.coefficients(sums))
        gradient = point.flat(of_gamma, sums[of_gamma.size :])
        value, pull = spec.penalty.ridge(point)
        return loss / weight + value, xp.where(first.free, gradient / weight + pull, 0)

    def evaluate(vector: Array) -> _newton.Point:
        value, gradient = slope_on(source, vector)
        return _newton.Point(value, 8 * eps * third.size, gradient)

    def propose(vector: Array, at: _newton.Point, before: _Steering) -> _newton.Step:
        def newton_step(hessian: Array) -> tuple[Array, Array]:
            step = -factorize(hessian, first.free).solve(at.gradient)
            return step, -(step * at.gradient).sum()

        dispersion = third.squared_residuals / third.curvature
        unit = dispersion if has_dispersion else xp.minimum(dispersion, 1)
        step, decrement = newton_step(hessian := before.corrected(vector, at.gradient))
        # The gains shrink by a fairly steady factor, which tells what this step will leave.
        factor = xp.where(before.steps > 0, decrement / before.decrement, 0)
        left = _LEFT * min(len(vector) / _FEW_COEFFICIENTS, 1)
        is_spent = xp.maximum(factor, before.factor) * decrement < len(vector) * left**2 * unit
        is_spent |= decrement < (300 * eps) ** 2 * unit
        done = (before.steps > 1) & (factor < _SHRINKING) & is_spent

        def renewed() -> tuple[Array, Array, Array]:
            hessian = rough_terms(source, vector).expected
            return hessian, *newton_step(hessian)

        is_slow = ~(factor < _SHRINKING)
        hessian, step, decrement = backend.cond(
            is_slow, renewed, lambda: (hessian, step, decrement)
        )
        steering = _Steering(hessian, vector, at.gradient, decrement, factor, before.steps + 1)
        return _newton.Step(step, -decrement, xp.ones_like(decrement), done, steering)

    # The first of these steps brings the Hessian of the second close to the optimum's.
    assert first.hessians is not None
    gradient = xp.nan_to_num(slope_on(sample(_GRADIENT_STRIDE), start.vector)[1])
    vector = start.vector - factorize(first.hessians[1], first.free).solve(gradient)
    third = rough_terms(sample(_STEERING_STRIDE), vector)
    # In a panel of that period, such as three shifts, the third may lack whole columns.
    factor = factorize(third.expected, first.free)
    is_whole = factor.condition() < _MOST_CONDITION
    hessian = xp.where(is_whole, third.expected, first.hessians[1])
    vector = vector - xp.where(is_whole, factor.solve(third.gradient), 0)
    vector = xp.where(_is_promising(first, spec) & totals.is_valid, vector, np.nan)
    zero = xp.zeros_like(totals.weight)
    steering = _Steering(hessian, vector, gradient, zero, zero, xp.int32(0))
    max_steps = xp.minimum(_MAX_STEPS, spec.max_steps)
    solution = _newton.minimize(evaluate, propose, vector, steering, max_steps, backend)
    status = first_status((~solution.step.done | solution.blocked, Status.MAX_STEPS), xp=xp)
    point = start.moved_to(solution.x + solution.step.direction)
    loss = solution.value + solution.step.slope / 2 - spec.penalty.ridge(point)[0]
    found = point, first.free, status, solution.num_steps + 1
    optimum = Optimum(*found, None, xp.asarray(False), loss)
    return backend.stop_gradient(optimum)


def _weight(rows: Source) -> Array:
    weights = rows.batch.row_weights
    return len(rows.batch.y) if weights is None else weights.sum()  # type: ignore[return-value]


def _summed_slope(batch: Batch, beta: Array, auxiliary: Array | None) -> tuple[Array, Array]:
    """The loss and its gradient in the user's coordinates, which spares each block the basis."""
    batch = batch.with_auxiliary(auxiliary)
    view = View(batch)
    loss, residual = batch.map_rows(loss_and_residual, view.predictor(beta))
    return batch.sum(loss)[0], view.gradient(batch.weigh(residual))


def _is_promising(sample: Optimum, spec: Specification) -> Array:
    basis, backend = sample.point.basis, backend_of(sample.status)
    promising = (sample.status == Status.CONVERGED.value) & ~sample.ill_conditioned
    promising &= ~basis.aliased[1:].any() & sample.free[sample.point.gamma.size :].all()
    if not len(basis.centre):
        return promising
    # This path sums the raw columns. Their distance from 0 multiplies the rounding of a gradient.
    transform, eps = basis.transform[1:, 1:], epsilon(basis.centre)
    distance = backend.matmul(abs(basis.centre), abs(transform))
    promising &= (distance * eps < max(_LEFT, _MOST_ROUNDINGS * eps)).all()
    if spec.cov_type is None:
        return promising
    # For the covariance, it also squares their condition number.
    identity = backend.xp.eye(len(transform), dtype=transform.dtype)
    inverse = backend.solve_triangular(transform, identity)
    inflation = (transform**2).sum(axis=1) * (inverse**2).sum(axis=0)
    return promising & (inflation < eps**-0.4).all()
