"""The safe path: any design, any start, and a status that can be trusted."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.core._domain import interior_point
from jexpfam.glm import _orthogonalize
from jexpfam.glm._auxiliary import update_arg
from jexpfam.glm._basis import Basis, null_basis
from jexpfam.glm._batch import Source
from jexpfam.glm._descent import Descent, descend
from jexpfam.glm._model import Layout, Model
from jexpfam.glm._objective import Objective, Point
from jexpfam.glm._start import Census, starting_point, starting_predictor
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
    count: Array
    running: Array


def solve(source: Source, model: Model, census: Census) -> Optimum:
    """Minimise the objective. Rounds renew the basis or the auxiliary argument where needed."""
    weight, design, control = census.weight, source.example.design, source.control
    columns = _orthogonalize.scale_columns(source, model, weight)
    if model.mixes_columns:
        basis = dataclasses.replace(columns.basis, transform=jnp.diag(columns.basis.transform))
    else:
        basis = _orthogonalize.standardize(source, columns, weight)
    possible = model.layout.free() & ~_redundant(model, census)
    target = jnp.where(census.is_valid, starting_predictor(census), jnp.nan)

    def objective_in(basis: Basis) -> Objective:
        return Objective(source, model, weight, possible & ~basis.aliased[:, None])

    def renew_basis(point: Point, is_first: Array, needed: Array) -> Point:
        fitted = point.basis, point.gamma
        basis = _orthogonalize.orthogonalize(
            source, model, columns, weight, fitted, is_first, needed
        )
        if design._num_dense < design.shape[1]:
            basis = control.cond(
                is_first,
                lambda: _orthogonalize.alias_indicators(source, model, basis, weight),
                lambda: basis,
            )
        return Point(basis, _carry_over(point, basis), point.arg)

    def prepare(state: _Round, is_first: Array) -> Point:
        point = state.point
        if model.mixes_columns:
            point = renew_basis(point, is_first, is_first | state.descent.needs_basis)
        gamma = control.cond(
            is_first,
            lambda: starting_point(objective_in(point.basis), point, target),
            lambda: point.gamma,
        )
        return point.moved_to(gamma)

    def one_round(state: _Round) -> _Round:
        # Preparing inside the loop compiles it once; outside, fits under `vmap` share a basis.
        point = prepare(state, state.count == 0) if model.reweights else state.point
        objective, taken = objective_in(point.basis), state.descent.num_steps
        may_rebase = model.reweights & (state.num_bases < _MAX_BASES)
        descent = descend(objective, point, census.count, model.max_steps, may_rebase)
        descent = descent._replace(num_steps=taken + descent.num_steps)
        point, running = point.moved_to(descent.gamma), descent.needs_basis
        if point.arg is not None:
            arg, moved = update_arg(objective, point)
            going = (descent.status == Status.CONVERGED) | (descent.status == Status.BOUNDARY)
            # On the boundary one more round at the new argument is all that can help.
            moved &= going & ((descent.status == Status.CONVERGED) | (state.count < 3))
            exhausted = moved & (state.count >= _MAX_ALTERNATIONS)
            descent = descent._replace(
                status=jnp.where(exhausted, Status.MAX_STEPS.value, descent.status)
            )
            point, running = dataclasses.replace(point, arg=arg), running | (moved & ~exhausted)
        return _Round(
            point, descent, state.num_bases + descent.needs_basis, state.count + 1, running
        )

    gamma = jnp.zeros(possible.shape, design.dtype)
    arg = census.typical.family.args[0] if census.typical._recipe.estimates_arg else None
    hessian = None if model.is_wide else jnp.zeros((gamma.size, gamma.size), gamma.dtype)
    zero, no = jnp.int32(0), jnp.asarray(False)
    state = _Round(
        Point(basis, gamma, arg), Descent(gamma, zero, zero, no, no, hessian), zero + 1, zero, ~no
    )
    if not model.reweights:
        state = state._replace(point=prepare(state, ~no))
    if model.reweights or arg is not None:
        state = control.while_loop(lambda state: state.running, one_round, state)
    else:
        state = one_round(state)

    descent = state.descent
    is_valid = census.is_valid & jnp.all(jnp.isfinite(columns.sizes))
    status = jnp.where(is_valid, descent.status, Status.INVALID_DATA.value)
    free = objective_in(state.point.basis).free
    return Optimum(state.point, free, status, descent.num_steps, descent.hessian, descent.is_rough)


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
    descent = descend(objective, point, census.count, jnp.maximum(model.max_steps, 100), False)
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
    ignored = _orthogonalize.dependent_columns(_single.fisher(response.family, reference))
    redundant = jnp.broadcast_to(ignored, shape)
    for penalty in (model.l1, model.l2):
        if penalty is not None:
            redundant &= jnp.all(penalty == 0, axis=1, keepdims=True)
    return redundant
