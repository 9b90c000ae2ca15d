"""The safe path: any design, any start, and a status that can be trusted."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.core._domain import interior_point
from jexpfam.glm._data._batch import InMemory, Source, block_rows
from jexpfam.glm._data._model import Layout, Model
from jexpfam.glm._solving import _orthogonalize
from jexpfam.glm._solving._auxiliary import update_arg
from jexpfam.glm._solving._basis import Basis, View, null_basis
from jexpfam.glm._solving._descent import Descent, descend
from jexpfam.glm._solving._objective import Objective, Point
from jexpfam.glm._solving._start import Census, starting_point, starting_predictor
from jexpfam.numerics._newton import Control
from jexpfam.numerics._status import Status

_MAX_BASES = 4
_MAX_ALTERNATIONS = 100


class Optimum(NamedTuple):
    """What a solver found. `free` marks the coefficients that it could move."""

    point: Point
    free: Array
    status: Array
    num_steps: Array
    hessian: Array | None  # of the objective, near the optimum
    is_rough: Array  # the basis left the Hessian ill conditioned


class _Round(NamedTuple):
    point: Point
    descent: Descent
    num_bases: Array
    number: Array
    running: Array


def solve(source: Source, model: Model, census: Census, basis: Basis | None = None) -> Optimum:
    """Minimise the objective. Rounds renew the basis or the auxiliary argument where needed.

    A given `basis` is kept. If the model `reweights`, an optimum that `is_rough` is unfinished.
    """
    weight, dtype, control = census.weight, census.weight.dtype, source.control
    possible = model.layout.free() & ~_redundant(model, census)
    target = jnp.where(census.is_valid, starting_predictor(census), jnp.nan)
    is_valid, columns, renews = census.is_valid, None, model.reweights and basis is None
    if basis is None:
        columns = _orthogonalize.scale_columns(source, model, weight)
        is_valid &= jnp.all(jnp.isfinite(columns.sizes))
        if model.mixes_columns:
            basis = dataclasses.replace(columns.basis, transform=jnp.diag(columns.basis.transform))
        else:
            basis = _orthogonalize.standardize(source, columns, weight)

    def objective_in(basis: Basis) -> Objective:
        return Objective(source, model, weight, possible & ~basis.aliased[:, None])

    def prepare(point: Point, is_first: Array | bool, needs_basis: Array | bool) -> Point:
        if columns is not None and model.mixes_columns:
            point = _renew_basis(objective_in(point.basis), columns, point, is_first, needs_basis)
        objective = objective_in(point.basis)
        return point.moved_to(
            _when(control, is_first, lambda: starting_point(objective, point, target), point.gamma)
        )

    def one_round(state: _Round) -> _Round:
        point, is_first = state.point, state.number == 0
        may_rebase: Array | bool = model.reweights
        if renews:
            point = prepare(point, is_first, is_first | state.descent.needs_basis)
            may_rebase = state.num_bases < _MAX_BASES
        objective = objective_in(point.basis)
        steps_left = model.max_steps - (state.descent.num_steps if point.arg is None else 0)
        descent = descend(*_applied(objective, point), census.observations, steps_left, may_rebase)
        descent = descent._replace(num_steps=state.descent.num_steps + descent.num_steps)
        point, running = point.moved_to(descent.gamma), descent.needs_basis & renews
        if point.arg is not None:
            point, descent, moved = _alternate(objective, point, descent, state.number)
            running |= moved
        return _Round(
            point, descent, state.num_bases + descent.needs_basis, state.number + 1, running
        )

    gamma = jnp.zeros(possible.shape, dtype)
    arg = census.typical.family.args[0] if census.typical._recipe.estimates_arg else None
    point = Point(basis, gamma, arg)
    if not renews:
        point = prepare(point, True, True)  # outside the loop, so fits under `vmap` share a basis
    hessian = None if model.is_wide else jnp.zeros((gamma.size, gamma.size), dtype)
    zero, no = jnp.int32(0), jnp.asarray(False)
    state = _Round(point, Descent(gamma, zero, zero, no, no, hessian), zero + 1, zero, ~no)
    if renews or arg is not None:
        state = control.while_loop(lambda state: state.running, one_round, state)
    else:
        state = one_round(state)

    descent, free = state.descent, objective_in(state.point.basis).free
    status = jnp.where(is_valid, descent.status, Status.INVALID_DATA.value)
    return Optimum(state.point, free, status, descent.num_steps, descent.hessian, descent.is_rough)


def _applied(objective: Objective, point: Point) -> tuple[Objective, Point]:
    """Transform the rows once for all steps, if they are so few that a copy costs nothing."""
    source, basis = objective.source, point.basis
    if not isinstance(source, InMemory) or basis.kind != "exact":
        return objective, point
    batch = source.example
    if len(batch.y) > block_rows(batch.design.shape[1]):
        return objective, point
    source = InMemory(dataclasses.replace(batch, design=View(batch, basis).design))
    return dataclasses.replace(objective, source=source), point.with_basis_kind("applied")


def _when(control: Control, test: Array | bool, compute: Callable[[], Any], otherwise: Any) -> Any:
    return compute() if test is True else control.cond(test, compute, lambda: otherwise)


def _renew_basis(
    objective: Objective,
    columns: _orthogonalize.Columns,
    point: Point,
    is_first: Array | bool,
    needed: Array | bool,
) -> Point:
    source, model, weight = objective.source, objective.model, objective.total_weight
    flags, design = map(jnp.asarray, (is_first, needed)), source.example.design
    basis = _orthogonalize.orthogonalize(
        source, model, columns, weight, (point.basis, point.gamma), *flags
    )
    if design._num_dense < design.shape[1]:
        find = functools.partial(_orthogonalize.alias_indicators, source, model, basis, weight)
        basis = _when(source.control, is_first, find, basis)
    return Point(basis, point.gamma if is_first is True else _carry_over(point, basis), point.arg)


def _alternate(
    objective: Objective, point: Point, descent: Descent, count: Array
) -> tuple[Point, Descent, Array]:
    """Update the auxiliary argument, and say whether the coefficients must follow it."""
    arg, moved = update_arg(objective, point)
    # On the boundary the coefficients never settle, so a few rounds are all that can help.
    on_boundary = (descent.status == Status.BOUNDARY) & (count < 3)
    moved &= (descent.status == Status.CONVERGED) | on_boundary
    exhausted = moved & (count >= _MAX_ALTERNATIONS)
    descent = descent._replace(status=jnp.where(exhausted, Status.MAX_STEPS.value, descent.status))
    return dataclasses.replace(point, arg=arg), descent, moved & ~exhausted


def solve_null(
    source: Source, model: Model, census: Census, arg: Array | None
) -> tuple[Objective, Optimum]:
    """Fit the intercept alone, keeping the offset and the weights."""
    layout = Layout(True, (0,), model.layout.predictor_shape)
    null = Model(None, None, None, model.max_steps, layout, differentiable=model.differentiable)
    objective = Objective(source, null, census.weight, ~_redundant(null, census))
    dtype = census.weight.dtype
    point = Point(null_basis(dtype), jnp.zeros(objective.free.shape, dtype), arg)
    point = point.moved_to(starting_point(objective, point, starting_predictor(census)))
    descent = descend(
        objective, point, census.observations, jnp.maximum(model.max_steps, 100), False
    )
    point = point.moved_to(descent.gamma)
    return objective, Optimum(
        point, objective.free, descent.status, descent.num_steps, None, descent.is_rough
    )


def _carry_over(point: Point, basis: Basis) -> Array:
    """The same predictor in a new basis with the same centre, without passing through `beta`."""
    no_centre = jnp.zeros_like(basis.centre)
    old, new = (dataclasses.replace(b, centre=no_centre) for b in (point.basis, basis))
    unchanged = jnp.all(basis.transform == point.basis.transform)
    return jnp.where(unchanged, point.gamma, new.contract(old.expand(point.gamma)))


def _redundant(model: Model, census: Census) -> Array:
    """The unpenalised coefficients of predictors that a family that is not minimal ignores."""
    response, shape = census.typical, model.layout.free().shape
    if response.link is not None or shape[1] == 1:
        return jnp.zeros(shape, bool)
    reference = interior_point(response.family, census.weight.dtype)
    ignored = _orthogonalize.dependent_columns(
        _single.fisher(response.family, reference), jnp.zeros(shape[1], bool)
    )
    redundant = jnp.broadcast_to(ignored, shape)
    for penalty in (model.l1, model.l2):
        if penalty is not None:
            redundant &= jnp.all(penalty == 0, axis=1, keepdims=True)
    return redundant
