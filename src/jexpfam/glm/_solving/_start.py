"""A first look at the rows: their totals, their validity, and where the solver starts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.core._domain import interior_point
from jexpfam.core._moment_matching import match_moments
from jexpfam.glm._data._batch import Batch, Source, per_row_args, sum_rows
from jexpfam.glm._responses import _row
from jexpfam.glm._responses._response import Response, with_response_args
from jexpfam.glm._solving._objective import Objective, Point
from jexpfam.numerics._status import Status

_MAX_CORRECTIONS = 100


class Census(NamedTuple):
    """Totals that do not involve the design."""

    weight: Array
    observations: Array  # frequencies count, prior weights only if zero
    is_valid: Array
    mean_statistic: Array
    typical: Response  # with the mean of any `args` that differ per row


def take_census(source: Source) -> Census:
    """One pass over everything but the design."""
    weight, count, bad, statistic, args = source.total(_row_totals, light=True)
    response = source.example.response
    means = [
        arg if summed is None else summed / weight
        for arg, summed in zip(response.family.args, args, strict=True)
    ]
    if response._recipe.estimates_arg:
        means = [jnp.full_like(weight, jnp.inf)]
    is_valid = (bad == 0) & (weight > 0) & jnp.isfinite(weight)
    is_valid &= jnp.all(jnp.isfinite(statistic)) & _has_no_nan(means)
    return Census(weight, count, is_valid, statistic / weight, with_response_args(response, means))


def _has_no_nan(values: list[Array]) -> Array:
    return ~jnp.any(jnp.array([jnp.any(jnp.isnan(value)) for value in values], bool))


def _row_totals(batch: Batch) -> tuple[Any, ...]:
    weights, per_row = batch.weights_or_ones(), per_row_args(batch.response)
    used = weights != 0

    def of_row(response: Response, y: Array) -> tuple[Array, Array, list[Array | None]]:
        args = [
            arg if own else None for arg, own in zip(response.family.args, per_row, strict=True)
        ]
        return _row.is_valid(response, y), _single.statistic(response.family, y), args

    valid, statistic, args = batch.map_rows(of_row)
    if batch.offset is not None:
        valid &= jnp.all(jnp.isfinite(batch.offset), axis=1)
    bad = used & ~valid
    for given in (batch.weights, batch.frequencies):
        if given is not None:
            bad |= ~(given >= 0)
    count = jnp.where(used, 1 if batch.frequencies is None else batch.frequencies, 0)
    # These two are summed apart, so that under `vmap` over `y` they stay shared, and the basis too.
    shared = sum_rows((weights, count.astype(weights.dtype)))
    return *shared, *sum_rows((bad.astype(weights.dtype), *batch.weigh((statistic, args))))


@jax.jit
def pooled_predictor(census: Census) -> Array:
    """The predictor that fits all rows' mean statistic; infinite or NaN if none does."""
    eta = _row.from_mean(census.typical.family, census.mean_statistic)
    return _row.linear(census.typical, eta)


@jax.jit
def starting_predictor(census: Census) -> Array:
    """A predictor near `pooled_predictor` at which the loss is finite."""
    response, family, mean = census.typical, census.typical.family, census.mean_statistic
    reference = interior_point(family, mean.dtype)
    if family.closed_forms.from_mean is None:
        match = match_moments(family, mean)
        fitted = jnp.where(match.status == Status.CONVERGED, match.eta, jnp.nan)
    else:
        fitted = _row.from_mean(family, mean)
    # If the mean is on the boundary or out of the link's range, any valid point will do.
    if response._recipe.is_canonical:
        usable = jnp.all(jnp.isfinite(fitted)) & _single.in_domain(family, fitted)
        return _row.linear(response, jnp.where(usable, fitted, reference))
    candidates = jax.vmap(lambda eta: _row.linear(response, eta))(jnp.stack([fitted, reference]))
    candidates = jnp.concatenate(
        [candidates, jnp.ones_like(candidates[:1]) * jnp.array([[0.5], [-0.5]], mean.dtype)]
    )

    def is_usable(z: Array) -> Array:
        eta = _row.natural(response, z)
        return (
            jnp.all(jnp.isfinite(z)) & jnp.all(jnp.isfinite(eta)) & _single.in_domain(family, eta)
        )

    return candidates[jnp.argmax(jax.vmap(is_usable)(candidates))]


def starting_point(objective: Objective, zero: Point, target: Array) -> Array:
    """Coefficients whose predictor is near `target` and valid in every row, or `init` if better."""
    source, model, basis = objective.source, objective.model, zero.basis
    if model.layout.intercept and source.example.offset is None:
        gamma = zero.gamma.at[0].set(target / basis.transform.ravel()[0])
    else:
        gamma = _approach(objective, zero, target)
    gamma = jnp.where(objective.free, gamma, 0)
    if model.init is None:
        return gamma
    init = jnp.where(objective.free, basis.contract(model.init), 0)

    def value(gamma: Array) -> Array:
        result = objective.terms(zero.moved_to(gamma), hessian=False).value
        if model.l1 is not None:
            result += jnp.sum(objective.lasso_weights(basis) * jnp.abs(gamma))
        return jnp.where(jnp.isfinite(result), result, jnp.inf)

    return jnp.where(value(init) <= value(gamma), init, gamma)


def _approach(objective: Objective, zero: Point, target: Array) -> Array:
    """Move the predictor towards `target` in all rows, and then in those that are still invalid."""
    source, movable = objective.source, objective.free
    if objective.model.layout.intercept:
        movable = jnp.zeros_like(movable).at[0].set(movable[0])

    def correct(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        gamma, _, count = state
        aim = zero.moved_to(gamma), target, count == 0
        direction = jnp.where(movable, source.total(_misfit, *aim), 0) / objective.total_weight
        length = source.total(_misfit_curvature, *aim, direction) / objective.total_weight
        size = jnp.where(length > 0, jnp.sum(direction**2, axis=0) / length, 0)
        unfinished = (count == 0) | jnp.any(size > 0)
        return gamma + size * direction, unfinished & (count < _MAX_CORRECTIONS), count + 1

    start = zero.gamma, jnp.asarray(True), jnp.int32(0)
    return source.control.while_loop(lambda state: state[1], correct, start)[0]


def _chosen(batch: Batch, z: Array, every_row: Array) -> Array:
    invalid = ~jnp.isfinite(batch.map_rows(_row.loss, z))
    return jnp.where(every_row | invalid, batch.weights_or_ones(), 0)


def _misfit(batch: Batch, point: Point, target: Array, every_row: Array) -> Array:
    batch, view, z = point.on(batch)
    weights = _chosen(batch, z, every_row)
    return view.pull_back(jnp.where(weights > 0, weights * (target[:, None] - z), 0))


def _misfit_curvature(batch: Batch, point: Point, _: Array, every_row: Array, step: Array) -> Array:
    batch, view, z = point.on(batch)
    return jnp.sum(_chosen(batch, z, every_row) * view.product(step) ** 2, axis=1)
