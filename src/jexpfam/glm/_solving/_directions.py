"""Newton directions: from the Hessian, or for a wide model from its products alone."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._sources import Largest
from jexpfam.glm._solving._factor import factorize, factorize_any, least_lift
from jexpfam.glm._solving._iterate import Iterate, Terms
from jexpfam.glm._solving._objective import Objective
from jexpfam.numerics.solvers._linear import ConjugateGradientState, conjugate_gradients

_MAX_CG_STEPS = 2000
_CG_TOLERANCE = 1e-3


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
