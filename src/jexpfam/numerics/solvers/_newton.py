"""The one safeguarded Newton iteration. Callers supply the objective and the linear solve."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jexpfam.numerics._backend import TRACED, Backend

_ARMIJO_FRACTION = 1e-4
_MAX_STEP_SIZE = 16.0
_MAX_REJECTIONS = 60


class Point(NamedTuple):
    """The objective at one point. A `value` that is not finite marks the point as off limits."""

    value: Array
    rounding: Array  # how far rounding may have moved `value`
    gradient: Array
    extra: Any = None  # by-products that the caller's `propose` can use


class Step(NamedTuple):
    """Where to go from an accepted point."""

    direction: Array
    slope: Array  # the derivative of the objective along `direction`
    max_size: Array  # the largest multiple of `direction` that is safe to try
    done: Array
    memory: Any  # handed to the next `propose`, with a fixed structure


class Solution(NamedTuple):
    """The last accepted point, and the step proposed there. `step.done` tells success."""

    x: Array
    value: Array  # NaN if even the start was off limits
    step: Step
    num_steps: Array
    stalled: Array  # no multiple of the direction was an improvement
    blocked: Array  # the last line search met a point that is off limits


class _Search(NamedTuple):
    solution: Solution
    rounding: Array
    size: Array
    rejections: Array
    running: Array


def minimize(
    evaluate: Callable[[Array], Point],
    propose: Callable[[Array, Point, Any], Step],
    start: Array,
    memory: Any,
    max_steps: int | Array,
    backend: Backend = TRACED,
) -> Solution:
    """Minimise by Newton steps with backtracking and step doubling.

    Steps and line search share one flat loop. Each callback is therefore compiled once, and under
    `vmap` no lane waits for another's line search. The loop is not differentiable: run it on
    `stop_gradient` inputs and attach the derivative with `implicit_root`.
    """
    xp = backend.xp

    def advance(search: _Search, x: Array, point: Point, slope: Array) -> _Search:
        before = search.solution
        step = propose(x, point, before.step.memory)
        # On a tail such as exp(−x) all Newton steps have one length, so doubling them saves steps.
        no_shorter = (slope < 0.4 * step.slope) & (slope > 1.25 * step.slope)
        size = xp.where(no_shorter & (search.size >= 1), 2 * search.size, 1)
        size = xp.minimum(size, xp.minimum(step.max_size, _MAX_STEP_SIZE))
        num_steps = before.num_steps + 1
        stalled = ~step.done & ~(step.slope < 0)
        running = ~step.done & ~stalled & (num_steps < max_steps)
        blocked = before.blocked & (search.rejections > 0)
        solution = Solution(x, point.value, step, num_steps, stalled, blocked)
        return _Search(solution, point.rounding, size, xp.int32(0), running)

    def retreat(search: _Search, x: Array, point: Point, slope: Array) -> _Search:
        solution = search.solution
        promised = -search.size * solution.step.slope
        parabola = 0.5 * promised / (point.value - solution.value + promised)
        shrink = xp.where(xp.isnan(parabola), 0.25, xp.clip(parabola, 0.1, 0.5))
        exhausted = (search.rejections >= _MAX_REJECTIONS) | (solution.num_steps < 0)
        stalled = exhausted | (x == solution.x).all()
        blocked = ~xp.isfinite(point.value) | (solution.blocked & (search.rejections > 0))
        return search._replace(
            solution=solution._replace(stalled=stalled, blocked=blocked),
            size=search.size * shrink,
            rejections=search.rejections + 1,
            running=~stalled,
        )

    def try_point(search: _Search) -> _Search:
        solution, step = search.solution, search.solution.step
        x = solution.x + search.size * step.direction
        point = evaluate(x)
        slope = backend.total(point.gradient * step.direction)
        change, rounding = point.value - solution.value, point.rounding + search.rounding
        decreased = change + rounding <= _ARMIJO_FRACTION * search.size * step.slope
        # Near the optimum, rounding hides the change in value, but the slope is still reliable.
        levelled = (change <= rounding) & (slope <= -0.5 * step.slope)
        is_start = solution.num_steps < 0
        moved = (x != solution.x).any()
        finite = xp.isfinite(point.value) & xp.isfinite(slope)
        accepted = finite & (is_start | (moved & (decreased | levelled)))
        return backend.cond(accepted, advance, retreat, search, x, point, slope)

    zero, no = xp.zeros((), start.dtype), xp.asarray(False)
    no_step = Step(xp.zeros_like(start), zero, zero, no, memory)
    unstarted = Solution(start, zero + xp.nan, no_step, xp.int32(-1), no, no)
    search = _Search(unstarted, zero, zero, xp.int32(0), ~no)
    # The condition only reads a flag: under `vmap`, a floating-point test there can loop for ever.
    solution = backend.while_loop(lambda search: search.running, try_point, search).solution
    return solution._replace(num_steps=xp.maximum(solution.num_steps, 0))
