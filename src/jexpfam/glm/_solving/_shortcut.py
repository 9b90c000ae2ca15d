"""The fast path for many rows: few passes over the data, and a certificate or nothing.

A strided sample is fitted on the safe path, which gives a start, a basis and a Hessian. Gradients
from all rows then finish the fit, steered by one float32 Gram matrix. If the sample has full rank
and a finite optimum then so have all rows, and if the steps shrink fast down to the tolerance then
rounding has not interfered. Anything else goes to the safe path.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._sources import Source
from jexpfam.glm._solving._factor import factorize
from jexpfam.glm._solving._iterate import information
from jexpfam.glm._solving._objective import Objective, Specification
from jexpfam.glm._solving._solver import Optimum, solve
from jexpfam.glm._solving._survey import Totals, survey
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._sizes import (
    MIN_SAMPLE_ROWS,
    START_ROWS_PER_COEFFICIENT,
    STEERING_ROWS_PER_COEFFICIENT,
)
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._status import Status, first_status
from jexpfam.numerics.tracing._static import bind

_MAX_STEPS = 10
# Primes, so that a stride does not fall in step with the period of a panel.
_STRIDES = (5, 7, 11, 17, 23, 37, 47, 59, 83, 127, 179, 251, 359, 509, 719, 1021, 2039, 4093)


class _Steering(NamedTuple):
    hessian: Array
    decrement: Array
    steps: Array


def has_shortcut(batch: Batch, spec: Specification) -> bool:
    """Whether the fast path is worth a try."""
    applies = spec.mixes_columns and spec.penalty.is_convex and batch.design._can_sample
    return applies and _stride(batch, spec, START_ROWS_PER_COEFFICIENT) is not None


def _stride(batch: Batch, spec: Specification, rows_per_coefficient: int) -> int | None:
    wanted = max(MIN_SAMPLE_ROWS, rows_per_coefficient * spec.coefficients.free.size)
    return max((stride for stride in _STRIDES if stride * wanted <= len(batch.y)), default=None)


def try_shortcut(source: Source, spec: Specification, totals: Totals) -> Optimum:
    """Return an optimum whose status is `CONVERGED` only if it is certified."""
    backend, eps = source.backend, epsilon(totals.weight)
    source, (spec, totals) = source.frozen(), backend.stop_gradient((spec, totals))
    xp, has_dispersion = backend.xp, source.batch.likelihood.estimate_dispersion

    def sample(rows_per_coefficient: int) -> Source | None:
        stride = _stride(source.batch, spec, rows_per_coefficient)
        return None if stride is None else source.of(source.batch.take(slice(None, None, stride)))

    few = sample(START_ROWS_PER_COEFFICIENT)
    assert few is not None
    first = solve(few, spec.replace(shares_basis=True, max_steps=30), survey(few))
    start = first.point.replace(basis=first.point.basis.of_kind("lazy"))
    objective = Objective(source, spec, totals.weight, first.free)

    def evaluate(vector: Array) -> _newton.Point:
        terms = objective.terms(start.moved_to(vector), hessian=False)
        return _newton.Point(terms.value, 8 * eps * terms.size, terms.gradient, terms)

    def hessian_of(rows: Source, vector: Array) -> Array:
        summed = rows.total(
            bind(information, observed=True, in_float32=True), start.moved_to(vector)
        )
        return spec.penalty.add_curvature(summed / rows.batch.weights_or_ones().sum(), start)

    def better_hessian(vector: Array, before: _Steering, shrinking: Array) -> Array:
        """Renew the Hessian after the first step, which moves furthest, and when steps stall."""
        hessian, is_slow = before.hessian, (before.steps > 1) & ~shrinking
        if _stride(source.batch, spec, STEERING_ROWS_PER_COEFFICIENT) is None:
            is_slow |= before.steps == 1
        else:
            hessian = backend.cond(
                before.steps == 1,
                lambda: hessian_of(sample(STEERING_ROWS_PER_COEFFICIENT), vector),  # type: ignore[arg-type]
                lambda: before.hessian,
            )
        return backend.cond(is_slow, lambda: hessian_of(source, vector), lambda: hessian)

    def propose(vector: Array, at: _newton.Point, before: _Steering) -> _newton.Step:
        def newton_step(hessian: Array) -> tuple[Array, Array]:
            step = -factorize(hessian, first.free).solve(at.gradient)
            return step, -(step * at.gradient).sum()

        dispersion = at.extra.squared_residuals / at.extra.curvature
        unit = dispersion if has_dispersion else xp.minimum(dispersion, 1)
        decrement = newton_step(before.hessian)[1]
        shrinking = decrement < 0.01 * before.decrement
        done = (before.steps > 1) & shrinking & (decrement < max(1e-7, 300 * eps) ** 2 * unit)
        hessian = better_hessian(vector, before, shrinking)
        step, decrement = newton_step(hessian)
        steering = _Steering(hessian, decrement, before.steps + 1)
        return _newton.Step(step, -decrement, xp.ones_like(decrement), done, steering)

    assert first.hessians is not None
    steering = _Steering(first.hessians[1], xp.zeros_like(totals.weight), xp.int32(0))
    vector = xp.where(_is_promising(first, spec) & totals.is_valid, start.vector, np.nan)
    max_steps = xp.minimum(_MAX_STEPS, spec.max_steps)
    solution = _newton.minimize(evaluate, propose, vector, steering, max_steps, backend)
    status = first_status((~solution.step.done | solution.blocked, Status.MAX_STEPS), xp=xp)
    point = start.moved_to(solution.x + solution.step.direction)
    optimum = Optimum(point, first.free, status, solution.num_steps + 1, None, xp.asarray(False))
    return backend.stop_gradient(optimum)


def _is_promising(sample: Optimum, spec: Specification) -> Array:
    basis, backend = sample.point.basis, backend_of(sample.status)
    promising = (sample.status == Status.CONVERGED.value) & ~sample.ill_conditioned
    promising &= ~basis.aliased[1:].any() & sample.free[sample.point.gamma.size :].all()
    if spec.cov_type is None or not len(basis.centre):
        return promising
    # This path forms the covariance from the raw columns, which squares their condition number.
    transform = basis.transform[1:, 1:]
    inverse = backend.solve_triangular(
        transform, backend.xp.eye(len(transform), dtype=transform.dtype)
    )
    inflation = (transform**2).sum(axis=1) * (inverse**2).sum(axis=0)
    return promising & (inflation < epsilon(transform) ** -0.4).all()
