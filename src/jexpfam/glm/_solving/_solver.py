"""The safe path: a start, and a descent whose status can be trusted."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._sources import Source
from jexpfam.glm._responses import _calculus
from jexpfam.glm._solving._basis import Basis, View
from jexpfam.glm._solving._descent import Descent, descend
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Objective, Specification, attach_derivatives
from jexpfam.glm._solving._orthogonalize import (
    InitialBasis,
    dependent_columns,
    orthogonalize,
    scale_columns,
)
from jexpfam.glm._solving._penalty import Penalty
from jexpfam.glm._solving._survey import Totals, first_auxiliary
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.solvers._status import Status

_MAX_CORRECTIONS = 100
_MAX_BASES = 4
_STEPS_TO_SECOND_START = 6


def starting_point(objective: Objective, zero: Iterate, target: Array) -> Array:
    """A flat vector whose predictor is near `target` and valid in all rows, or `init` if better."""
    spec, basis, backend = objective.spec, zero.basis, objective.source.backend
    xp = backend.xp

    def with_coefficients(gamma: Array) -> Array:
        return zero.flat(xp.where(zero.coefficients(objective.free), gamma, 0), zero.auxiliary)

    init = None if spec.init is None else with_coefficients(basis.contract(spec.init))
    if init is not None and spec.trusts_init:
        return init
    if spec.coefficients.intercept and objective.source.batch.offset is None:
        is_intercept = np.arange(len(zero.gamma))[:, None] == 0
        gamma = xp.where(is_intercept, target[None] / basis.transform.ravel()[0], 0)
    else:
        gamma = _approach(objective, zero, target)
    # A NaN `target` marks invalid data. Spread it to the auxiliary parameters too, so that the
    # search ends at once even if only they are free.
    default = with_coefficients(gamma) + 0 * target.sum()
    if init is None:
        return default
    both = xp.stack([init, default])
    values = backend.map(lambda vector: objective.value(zero.moved_to(vector))[0], both)
    return xp.where(values[0] <= values[1], both[0], both[1])


def _approach(objective: Objective, zero: Iterate, target: Array) -> Array:
    """Move the predictor towards `target` in all rows, and then in those that are still invalid."""
    source, movable = objective.source, zero.coefficients(objective.free)
    xp = source.backend.xp
    if objective.spec.coefficients.intercept:
        movable = movable & (np.arange(len(movable)) == 0)[:, None]

    def correct(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        gamma, _, count = state
        aim = zero.replace(gamma=gamma), count == 0
        pull = source.total(_misfit, *aim, target)
        direction = xp.where(movable, pull, 0) / objective.total_weight
        length = source.backend.cond(
            (direction != 0).any(),
            lambda: source.total(_misfit_curvature, *aim, direction) / objective.total_weight,
            lambda: xp.zeros_like(direction[0]),
        )
        size = xp.where(length > 0, (direction**2).sum(axis=0) / length, 0)
        unfinished = (count == 0) | (size > 0).any()
        return gamma + size[None] * direction, unfinished & (count < _MAX_CORRECTIONS), count + 1

    start = zero.gamma, xp.asarray(True), xp.int32(0)
    return source.backend.while_loop(lambda state: state[1], correct, start)[0]


def _chosen(batch: Batch, point: Iterate, every_row: Array) -> tuple[Any, Array, Array]:
    xp, (view, z) = batch.backend.xp, point.on(batch)
    chosen = batch.backend.cond(
        every_row,
        lambda: xp.ones_like(z[0]) > 0,
        lambda: ~xp.isfinite(view.batch.map_rows(_calculus.derivatives, z).loss),
    )
    return view, z, xp.where(chosen, batch.weights_or_ones(), 0)[None]


def _misfit(batch: Batch, point: Iterate, every_row: Array, target: Array) -> Array:
    view, z, weights = _chosen(batch, point, every_row)
    return view.pull_back(batch.backend.xp.where(weights > 0, weights * (target[:, None] - z), 0))


def _misfit_curvature(batch: Batch, point: Iterate, every_row: Array, step: Array) -> Array:
    view, _, weights = _chosen(batch, point, every_row)
    return (weights * view.product(step) ** 2).sum(axis=1)


class Optimum(NamedTuple):
    """What a solver found. `free` marks the entries of the flat vector that it could move."""

    point: Iterate
    free: Array
    status: Array
    num_steps: Array
    hessians: tuple[Array, Array] | None  # of the objective, at the last two points
    ill_conditioned: Array
    loss: Array | None = None  # the mean, where a pass to find it again would be costly


class _Round(NamedTuple):
    point: Iterate
    descent: Descent
    moves_auxiliary: Array
    num_bases: Array
    first_scales: Array  # the diagonal of the first basis
    running: Array


def fixed_basis(source: Source, spec: Specification, weight: Array) -> InitialBasis:
    """The basis from the design alone, for a fit that keeps one."""
    initial = scale_columns(source, spec, weight)
    if not spec.mixes_columns:
        return initial
    return initial._replace(basis=orthogonalize(source, spec, initial, weight))


def solve(
    source: Source, spec: Specification, totals: Totals, initial: InitialBasis | None = None
) -> Optimum:
    """Minimise the objective. Rounds renew the basis, or free the auxiliary parameters.

    `initial` spares finding the `fixed_basis` again. If `spec.shares_basis`, an optimum that is
    `ill_conditioned` may be unfinished.
    """
    backend, weight, count = source.backend, totals.weight, totals.observations
    candidates = source.batch.likelihood._auxiliary.candidates
    xp, possible = backend.xp, spec.coefficients.free & ~_redundant(spec, totals)
    target = xp.where(totals.is_valid, totals.start.valid, np.nan)
    initial = initial or (scale_columns if spec.reweights else fixed_basis)(source, spec, weight)

    def objective_at(point: Iterate, moves_auxiliary: Any) -> Objective:
        free = point.flat(possible & ~point.basis.aliased[:, None], moves_auxiliary)
        return Objective(source, spec, weight, free)

    def prepare(point: Iterate, is_first: Any) -> Iterate:
        """Find a basis, and express in it the start, or in later rounds the current point."""
        old = point.basis
        if spec.reweights:
            basis = orthogonalize(source, spec, initial, weight, point, is_first)
            point = point.replace(basis=basis)

        def start() -> Array:
            return starting_point(objective_at(point, False), point, target)

        def carry_over() -> Array:
            return point.flat(point.basis.unmix(old.mix(point.gamma)), point.auxiliary)

        vector = start() if is_first is True else backend.cond(is_first, start, carry_over)
        return point.moved_to(vector)

    def one_round(state: _Round) -> _Round:
        point, descent, moves_auxiliary, num_bases, first_scales, _ = state
        if spec.reweights:
            is_first: Any = num_bases == 0
            if isinstance(is_first, np.bool_):  # known now, so `is True` can skip needless work
                is_first = bool(is_first)
            renews = descent.needs_basis | is_first
            point = backend.cond(renews, lambda: prepare(point, is_first), lambda: point)
            num_bases = num_bases + renews
            first_scales = xp.where(is_first, backend.diagonal(point.basis.transform), first_scales)
        objective = objective_at(point, moves_auxiliary)
        steps_left = spec.max_steps - descent.num_steps
        may_rebase = spec.reweights and num_bases < _MAX_BASES
        stretch = _stretch(point.basis, first_scales).max() if spec.reweights else 1
        descent = descend(
            *_applied(objective, point), count, steps_left, may_rebase, descent, stretch
        )
        point, running = point.moved_to(descent.vector), descent.needs_basis
        if len(candidates) > 1:
            chooses = ~moves_auxiliary & ~running & xp.isfinite(descent.value)
            point, beaten = backend.cond(
                chooses,
                lambda: _best_candidate(objective, point),
                lambda: (point, xp.asarray(False)),
            )
            moves_auxiliary, running = moves_auxiliary | beaten, running | beaten
        return _Round(point, descent, moves_auxiliary, num_bases, first_scales, running)

    gamma = xp.zeros(possible.shape, weight.dtype)
    point = Iterate(initial.basis, gamma, first_auxiliary(source.batch.likelihood, weight))
    if not spec.reweights:
        point = prepare(point, True)  # outside the loop, so that fits under `vmap` share a basis
    descent = Descent.at_start(objective_at(point, False), point.vector)
    moves_auxiliary, no_scales = xp.asarray(len(candidates) == 1), xp.zeros_like(initial.sizes)
    state = _Round(point, descent, moves_auxiliary, xp.int32(0), no_scales, xp.asarray(True))
    if spec.reweights or len(candidates) > 1:
        state = backend.while_loop(lambda state: state.running, one_round, state)
    else:
        state = one_round(state)

    point, descent = state.point, state.descent
    objective = objective_at(point, state.moves_auxiliary)
    if not spec.penalty.is_convex:
        descent = _from_second_start(*_applied(objective, point), count, descent)
    is_valid = totals.is_valid & xp.isfinite(initial.sizes).all()
    status = descent.status
    if spec.reweights:
        is_spoiled = _is_overstretched(_stretch(point.basis, state.first_scales))
        is_spoiled &= status == Status.CONVERGED.value
        status = xp.where(is_spoiled, np.int32(Status.MAX_STEPS), status)
    status = xp.where(is_valid, status, np.int32(Status.INVALID_DATA))
    found = point.moved_to(descent.vector), objective.free, status, descent.num_steps
    return Optimum(*found, descent.hessians, descent.ill_conditioned)


def _stretch(basis: Basis, first_scales: Array) -> Array:
    """How much longer each column is than in the first basis; 0 for an aliased one."""
    backend = backend_of(first_scales)
    return abs(backend.diagonal(basis.transform) / backend.xp.where(first_scales, first_scales, 1))


def _is_overstretched(stretch: Array) -> Array:
    """Whether the Fisher weights differ so widely that rounding the basis hides the optimum."""
    least = backend_of(stretch).xp.where(stretch > 0, stretch, np.inf).min()
    return (stretch * epsilon(stretch) ** (2 / 3) > least).any()


def _applied(objective: Objective, point: Iterate) -> tuple[Objective, Iterate]:
    """Transform the rows once for all steps, if they are few enough to copy."""
    basis = point.basis
    source = objective.source.transformed(basis.transform, lambda rows: View(rows, basis).design)
    if source is None:
        return objective, point
    return objective._replace(source=source), point.replace(basis=basis.replace(kind="applied"))


def _best_candidate(objective: Objective, point: Iterate) -> tuple[Iterate, Array]:
    """The best auxiliary parameters for these coefficients, and whether they beat the first."""
    backend, likelihood = objective.source.backend, objective.source.batch.likelihood
    xp = backend.xp

    def value_at(auxiliary: Array) -> Array:
        return xp.stack(objective.value(point.replace(auxiliary=auxiliary)))

    candidates = xp.asarray(likelihood._auxiliary.candidates, point.gamma.dtype)
    values, sizes = backend.map(value_at, candidates).T
    beaten = values.min() < values[0] - 16 * epsilon(values) * sizes[0]
    best = candidates[xp.where(beaten, values.argmin(), 0)]
    return point.replace(auxiliary=best), beaten


def _from_second_start(
    objective: Objective, point: Iterate, count: Array, first: Descent
) -> Descent:
    """Descend again from near the unpenalised optimum, and keep the better of the two optima."""
    spec, xp = objective.spec, objective.source.backend.xp
    convex = spec.replace(penalty=Penalty(spec.penalty.l1, spec.penalty.l2))
    outside = descend(objective._replace(spec=convex), point, count, _STEPS_TO_SECOND_START)
    second = descend(objective, point.moved_to(outside.vector), count, spec.max_steps, False, first)
    margin = epsilon(first.value) ** 0.75 * (1 + abs(first.value))
    is_better = (second.status == Status.CONVERGED.value) & (second.value < first.value - margin)
    return jax.tree.map(lambda new, old: xp.where(is_better, new, old), second, first)


def solve_null(source: Source, spec: Specification, totals: Totals, zero: Iterate) -> Iterate:
    """Fit only the intercept and the auxiliary parameters that `zero` moves; NaN if that fails."""
    xp, freeze = source.backend.xp, source.backend.stop_gradient
    coefficients = CoefficientMap(True, (0,), spec.coefficients.predictor_shape)
    null = Specification(coefficients, differentiable=spec.differentiable)
    fixed, start, max_steps = freeze((totals, zero, xp.maximum(spec.max_steps, 100)))
    movable = ~_redundant(null, fixed) & spec.coefficients.intercept
    free = xp.asarray(True) & start.flat(movable, True)
    objective = Objective(source.frozen(), null, fixed.weight, free)
    start = start.moved_to(starting_point(objective, start, fixed.start.valid))
    descent = descend(objective, start, fixed.observations, max_steps)
    optimum = zero.moved_to(descent.vector)
    point = attach_derivatives(Objective(source, null, totals.weight, free), optimum)
    found = (descent.status == Status.CONVERGED.value) | (descent.status == Status.BOUNDARY.value)
    return point.replace(gamma=xp.where(found, point.gamma, np.nan))


def _redundant(spec: Specification, totals: Totals) -> Any:
    """The unpenalised coefficients of redundant predictors, in a family that is not minimal."""
    shape, fisher = spec.coefficients.shape, totals.start.fisher
    if fisher is None:
        return np.zeros(shape, bool)
    ignored = dependent_columns(fisher, np.zeros(shape[1], bool))  # type: ignore[arg-type]
    return ignored[None] & ~spec.penalty.restrained(shape).any(axis=1, keepdims=True)
