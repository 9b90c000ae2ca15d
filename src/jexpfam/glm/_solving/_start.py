"""A first look at the rows: their totals, their validity, and where the solver starts."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._kernels import call_once
from jexpfam.glm._data._sources import Source
from jexpfam.glm._responses import _calculus
from jexpfam.glm._responses._likelihood import Likelihood, Start
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Objective
from jexpfam.numerics._backend import backend_of

_MAX_CORRECTIONS = 100


class Totals(NamedTuple):
    """Sums over the rows that do not involve `X`, and the start that follows from them."""

    weight: Array
    observations: Array  # the sum of frequencies over the rows of nonzero weight
    is_valid: Array
    start: Start


def first_auxiliary(likelihood: Likelihood, like: Array) -> Array | None:
    """Where the auxiliary parameters start, if there are any."""
    candidates = likelihood._candidates
    return backend_of(like).xp.asarray(candidates[0], like.real.dtype) if candidates else None


def _unfitted(batch: Batch) -> Likelihood:
    first = first_auxiliary(batch.likelihood, batch.y)
    return batch.likelihood if first is None else batch.likelihood._with_auxiliary(first)


def survey(source: Source) -> Totals:
    """One pass over everything but the design."""
    weight, count, bad, statistic, *args = source.total(_row_totals, light=True)
    xp, means = source.backend.xp, (summed / weight for summed in args)
    typical = _unfitted(source.batch)._map_row_args(lambda _: next(means))
    is_valid = (bad == 0) & (weight > 0) & xp.isfinite(weight) & xp.isfinite(statistic).all()
    for arg in typical._args:
        is_valid &= ~xp.isnan(arg).any()
    start = call_once(type(typical)._start, typical, statistic / weight)
    return Totals(weight, count, is_valid, start)


def _row_totals(batch: Batch) -> tuple[Array, ...]:
    batch = batch.replace(likelihood=_unfitted(batch))
    xp, weights, likelihood = batch.backend.xp, batch.weights_or_ones(), batch.likelihood
    no_predictor = xp.zeros((likelihood._num_predictors, len(weights)), weights.dtype)
    rows, used = batch.map_rows(_calculus.basics, no_predictor), weights != 0
    valid = rows.is_valid
    if batch.offset is not None:
        valid = valid & xp.isfinite(batch.offset).all(axis=1)
    bad = used & ~valid
    for given in (batch.weights, batch.frequencies):
        if given is not None:
            bad |= ~(given >= 0)
    own = itertools.compress(likelihood._args, likelihood._per_row)
    args = [xp.moveaxis(arg, 0, -1) for arg in own]
    args = [xp.where(xp.broadcast_to(used, arg.shape), arg, 0) for arg in args]
    # These two do not depend on `y`. Summed on their own, they stay unbatched under `vmap` over it.
    shared = weights.sum(), batch.repeats().sum()
    return *shared, bad.sum(dtype=weights.dtype), *batch.sum(rows.statistic, *args)


def starting_point(objective: Objective, zero: Iterate, target: Array) -> Array:
    """A flat vector whose predictor is near `target` and valid in all rows, or `init` if better."""
    spec, basis, xp = objective.spec, zero.basis, objective.source.backend.xp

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
    values = objective.source.backend.map(
        lambda vector: objective.value(zero.moved_to(vector))[0], both
    )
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
