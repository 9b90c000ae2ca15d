"""The Newton step under a lasso penalty."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._solving._factor import factorize_any, restrict
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of


class _State(NamedTuple):
    point: Array
    slope: Array  # of the quadratic model
    running: Array
    rounds: Array


def lasso_step(hessian: Array, gradient: Array, start: Array, kinks: Array, free: Array) -> Array:
    """The `d` that minimises `g·d + ½ dᵀHd + Σ kinks |start + d|`, with exact zeros.

    Coordinate descent moves the coefficients that want to leave zero. A Newton step on the nonzero
    ones then ends the slow crawl that correlated columns would cause, as far as their signs allow.
    """
    backend, eps, hessian = backend_of(hessian), epsilon(start), restrict(hessian, free)
    xp = backend.xp
    diagonal = xp.maximum(backend.diagonal(hessian), np.finfo(start.dtype).tiny ** 0.5)

    def wants_to_leave(point: Array, slope: Array) -> Array:
        return (point == 0) & (kinks > 0) & (abs(slope) > kinks * (1 + 64 * eps))

    def release(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, slope, waiting = state
        j = xp.where(waiting, (abs(slope) - kinks) ** 2 / diagonal, -1).argmax()
        value = backend.entry((xp.sign(slope) * kinks - slope) / diagonal, j)
        point = backend.with_entry(point, j, value)
        slope = slope + value * backend.entry(hessian, j)
        return point, slope, backend.with_entry(waiting, j, False) & wants_to_leave(point, slope)

    def with_slope(point: Array) -> tuple[Array, Array, Array]:
        slope = gradient + backend.matmul(hessian, point - start)
        return point, slope, ((gradient + slope) * (point - start) / 2 + kinks * abs(point)).sum()

    def iterate(state: _State) -> _State:
        first: Any = state.point, state.slope, wants_to_leave(state.point, state.slope)
        point, slope, _ = backend.while_loop(lambda state: state[2].any(), release, first)
        active = free & ((point != 0) | (kinks == 0))
        force = xp.where(active, slope + kinks * xp.sign(point), 0)
        step = -factorize_any(hessian, active).solve(force)
        crossing = xp.where((kinks > 0) & (point * step < 0), -point / step, np.inf)
        size = xp.minimum(crossing.min(), 1)
        # Stopping at the first zero always gains, but dropping all that cross saves many rounds.
        stopped = with_slope(xp.where(crossing <= size, 0, point + size * step))
        dropped = with_slope(xp.where(crossing <= 1, 0, point + step))
        point, slope = (xp.where(dropped[2] < stopped[2], dropped[i], stopped[i]) for i in (0, 1))
        unfinished = (size < 1) | wants_to_leave(point, slope).any()
        unfinished &= (point != state.point).any() & (state.rounds < 50 + len(start))
        return _State(point, slope, unfinished, state.rounds + 1)

    state = _State(start, gradient, xp.asarray(True), xp.int32(0))
    return backend.while_loop(lambda state: state.running, iterate, state).point - start
