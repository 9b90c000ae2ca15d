"""The one safeguarded Newton iteration. Callers supply the objective and the linear solve."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics._linalg import total

_ARMIJO_FRACTION = 1e-4
_MAX_STEP_SIZE = 16.0
_MAX_REJECTIONS = 60


class Control(NamedTuple):
    """The control flow of a solver: compiled, or Python's own for data that come from a stream."""

    while_loop: Callable[..., Any]
    cond: Callable[..., Any]


def _python_while(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    while condition(state):
        state = body(state)
    return state


def _python_cond(test: Any, yes: Callable[..., Any], no: Callable[..., Any], *args: Any) -> Any:
    return yes(*args) if test else no(*args)


COMPILED = Control(jax.lax.while_loop, jax.lax.cond)
ON_HOST = Control(_python_while, _python_cond)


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
    control: Control = COMPILED,
) -> Solution:
    """Minimise by Newton steps with backtracking and step doubling.

    Steps and line search share one flat loop. Each callback is therefore compiled once, and under
    `vmap` no lane waits for another's line search. The loop is not differentiable: run it on
    `stop_gradient` inputs and attach the derivative with `implicit_root`.
    """

    def advance(search: _Search, x: Array, point: Point, slope: Array) -> _Search:
        before = search.solution
        step = propose(x, point, before.step.memory)
        # On a tail such as exp(−x) the Newton step never shortens, so doubling it pays.
        no_shorter = (slope < 0.4 * step.slope) & (slope > 1.25 * step.slope)
        size = jnp.where(no_shorter & (search.size >= 1), 2 * search.size, 1)
        size = jnp.minimum(size, jnp.minimum(step.max_size, _MAX_STEP_SIZE))
        num_steps = before.num_steps + 1
        stalled = ~step.done & ~(step.slope < 0)
        running = ~step.done & ~stalled & (num_steps < max_steps)
        blocked = before.blocked & (search.rejections > 0)
        solution = Solution(x, point.value, step, num_steps, stalled, blocked)
        return _Search(solution, point.rounding, size, jnp.int32(0), running)

    def retreat(search: _Search, x: Array, point: Point, slope: Array) -> _Search:
        solution = search.solution
        promised = -search.size * solution.step.slope
        parabola = 0.5 * promised / (point.value - solution.value + promised)
        shrink = jnp.where(jnp.isnan(parabola), 0.25, jnp.clip(parabola, 0.1, 0.5))
        exhausted = (search.rejections >= _MAX_REJECTIONS) | (solution.num_steps < 0)
        stalled = exhausted | jnp.all(x == solution.x)
        blocked = ~jnp.isfinite(point.value) | (solution.blocked & (search.rejections > 0))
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
        slope = total(point.gradient * step.direction)
        change, rounding = point.value - solution.value, point.rounding + search.rounding
        decreased = change + rounding <= _ARMIJO_FRACTION * search.size * step.slope
        # Near the optimum, rounding hides the change in value, but the slope is still reliable.
        levelled = (change <= rounding) & (slope <= -0.5 * step.slope)
        is_start = solution.num_steps < 0
        moved = jnp.any(x != solution.x)
        finite = jnp.isfinite(point.value) & jnp.isfinite(slope)
        accepted = finite & (is_start | (moved & (decreased | levelled)))
        return control.cond(accepted, advance, retreat, search, x, point, slope)

    zero, no = jnp.zeros((), start.dtype), jnp.asarray(False)
    no_step = Step(jnp.zeros_like(start), zero, zero, no, memory)
    unstarted = Solution(start, zero + jnp.nan, no_step, jnp.int32(-1), no, no)
    search = _Search(unstarted, zero, zero, jnp.int32(0), ~no)
    # The flag is carried because a floating-point test in the condition can hang under `vmap`.
    solution = control.while_loop(lambda search: search.running, try_point, search).solution
    return solution._replace(num_steps=jnp.maximum(solution.num_steps, 0))
