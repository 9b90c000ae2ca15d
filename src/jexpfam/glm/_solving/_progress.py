"""Judging Newton's steps: whether they near an optimum, or run off to the boundary.

At a finite optimum the steps shrink until they no longer change the Hessian. With separation, or a
mean on its limit, each step changes it by a constant factor however little is left to gain. That
drift is what tells the two apart, in any family and along any direction.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._solving._directions import Direction
from jexpfam.glm._solving._factor import least_lift
from jexpfam.glm._solving._iterate import Terms
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.solvers._newton import Solution
from jexpfam.numerics.solvers._status import Status, first_status

# Changes in the log determinant of the Hessian that count as none, and as a drift.
_SETTLED = 0.01
_DRIFTING = 0.1


class Scales(NamedTuple):
    """What counts as a small gain in the objective."""

    first_dispersion: Array
    unit: Array
    converged: Array
    negligible: Array


class Progress(NamedTuple):
    """What is known after proposing a step."""

    first_dispersion: Array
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
    def at_start(cls, vector: Array, was_regular: Any) -> "Progress":
        xp = backend_of(vector).xp
        unknown, no = xp.full((), np.nan, vector.dtype), xp.asarray(False)
        flags = no, no, no, no, no, no, no | was_regular
        return cls(unknown, unknown, xp.full_like(vector, np.nan), *flags)


def scales_at(
    terms: Terms, before: Progress, count: Array, power: float, has_dispersion: bool
) -> Scales:
    """The tolerances for `count` observations. A gain of `eps ** power` units ends the search."""
    xp, eps = backend_of(terms.value).xp, epsilon(terms.gradient)
    dispersion = terms.squared_residuals / terms.curvature
    dispersion = xp.where((dispersion >= 0) & (dispersion < np.inf), dispersion, 1)
    first = xp.where(xp.isnan(before.first_dispersion), dispersion, before.first_dispersion)
    unit = xp.maximum(dispersion, eps**power * first) if has_dispersion else xp.minimum(first, 1)
    return Scales(first, unit, eps**power * unit, eps**0.75 * unit / xp.sqrt(count))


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
    settled, drifting = direction.drift < _SETTLED, direction.drift > _DRIFTING
    converged = ((decrement <= scales.converged) | stuck) & settled & is_regular
    # The drift is that of the step before, so it counts only if that step gained little too.
    was_negligible = before.decrement <= scales.negligible
    is_negligible, has_vanished = decrement <= scales.negligible, singular & before.was_regular
    running_off = drifting & (was_negligible | (decrement > 1e-3 * before.decrement))
    running_off |= has_vanished & is_negligible
    return Progress(
        scales.first_dispersion,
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


def verdict(solution: Solution, progress: Progress, interrupted: Array) -> Array:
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
