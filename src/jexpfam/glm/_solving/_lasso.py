"""The minimum of a quadratic plus a lasso term, by an active-set method.

A Newton step moves the nonzero coefficients, as far as their signs allow, and drops those that
reach zero. Only when they are at their best do others leave zero. Letting them in sooner makes
the same few enter and leave by ever shorter steps, if there are more columns than rows.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import HOST, backend_of
from jexpfam.numerics.solvers._factor import factorize_any, restrict

_ROUNDS_PER_COEFFICIENT = 20
# Once coefficients have been dropped, one enters only with this share of the strongest pull.
_LEAST_PULL = 0.25


class _State(NamedTuple):
    point: Array
    slope: Array  # of the quadratic
    best: Array  # the value when the nonzero coefficients were last at their best
    least_pull: Array  # by how much a slope must exceed its kink to leave zero in this round
    has_dropped: Array
    running: Array
    rounds: Array


def lasso_step(hessian: Array, gradient: Array, start: Array, kinks: Array, free: Array) -> Array:
    """The `d` that minimises `g·d + ½ dᵀHd + Σ kinks |start + d|`, with exact zeros."""
    backend, hessian = backend_of(hessian), restrict(hessian, free)
    xp, diagonal, limits = backend.xp, _diagonal(hessian), kinks * (1 + 64 * epsilon(start))

    def pull(point: Array, slope: Array) -> Array:
        return xp.where((point == 0) & (kinks > 0), abs(slope) - limits, 0)

    def with_slope(point: Array) -> tuple[Array, Array, Array]:
        slope = gradient + backend.matmul(hessian, point - start)
        change = (gradient + slope) * (point - start) / 2 + kinks * (abs(point) - abs(start))
        return point, slope, change.sum()

    def iterate(state: _State) -> _State:
        def release(inner: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """A step of coordinate descent, for the zero that gains most."""
            point, slope, waiting = inner
            j = xp.where(waiting, (abs(slope) - kinks) ** 2 / diagonal, -1).argmax()
            value = ((xp.sign(slope) * kinks - slope) / diagonal)[j]
            point = backend.with_entry(point, j, value)
            slope = slope + value * hessian[j]
            waiting = backend.with_entry(waiting, j, False)
            return point, slope, waiting & (pull(point, slope) > state.least_pull)

        first: Any = state.point, state.slope, pull(state.point, state.slope) > state.least_pull
        point, slope, _ = backend.while_loop(lambda inner: inner[2].any(), release, first)

        active = free & ((point != 0) | (kinks == 0))
        step = -_solve_among(active, hessian, slope + kinks * xp.sign(point))
        crossing = xp.where((kinks > 0) & (point * step < 0), -point / step, np.inf)
        size = xp.minimum(crossing.min(), 1)
        # Stopping at the first zero always gains, but dropping all that cross saves many rounds.
        stopped = with_slope(xp.where(crossing <= size, 0, point + size * step))
        dropped = with_slope(xp.where(crossing <= 1, 0, point + step))
        point, slope, value = (
            xp.where(dropped[2] < stopped[2], *both) for both in zip(dropped, stopped, strict=True)
        )

        is_cut, strongest = size < 1, pull(point, slope).max()
        running = is_cut | ((strongest > 0) & (value < state.best))
        return _State(
            point,
            slope,
            xp.where(is_cut, state.best, value),
            xp.where(is_cut, np.inf, _LEAST_PULL * strongest * state.has_dropped),
            state.has_dropped | is_cut,
            running & (state.rounds < _ROUNDS_PER_COEFFICIENT * len(start)),
            state.rounds + 1,
        )

    zero, no = xp.zeros((), start.dtype), xp.asarray(False)
    state = _State(start, gradient, zero + np.inf, zero, no, ~no, xp.int32(0))
    return backend.while_loop(lambda state: state.running, iterate, state).point - start


def coordinate_gain(hessian: Array, gradient: Array, start: Array, kinks: Array) -> Array:
    """The most that moving one coefficient gains. It is zero only at the optimum."""
    xp, diagonal = backend_of(hessian).xp, _diagonal(hessian)
    target = start * diagonal - gradient
    step = xp.sign(target) * xp.maximum(abs(target) - kinks, 0) / diagonal - start
    change = step * (gradient + diagonal * step / 2) + kinks * (abs(start + step) - abs(start))
    return -change.min()


def _diagonal(hessian: Array) -> Array:
    backend = backend_of(hessian)
    return backend.xp.maximum(abs(backend.diagonal(hessian)), np.finfo(hessian.dtype).tiny ** 0.5)


def _solve_among(active: Array, hessian: Array, force: Array) -> Array:
    """`H⁻¹ force` in the `active` coefficients. On the host, the others cost nothing."""
    backend = backend_of(hessian)
    if backend is not HOST or not active.any():
        return factorize_any(hessian, active).solve(backend.xp.where(active, force, 0))
    factor = factorize_any(hessian[active][:, active], active[active])
    return backend.with_entry(np.zeros(len(force)), active, factor.solve(force[active]))
