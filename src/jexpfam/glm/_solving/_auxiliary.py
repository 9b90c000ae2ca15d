"""Estimating a family's positive argument, such as the negative binomial's θ, at given means."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._responses import _row
from jexpfam.glm._solving._objective import Objective, Point
from jexpfam.numerics import _newton
from jexpfam.numerics._arrays import epsilon

# The likelihood need not be unimodal in the logarithm, so these are tried before the limit is kept.
_LOG_GRID = (-6.0, -3.0, -1.0, 0.5, 2.0, 4.0, 7.0, 11.0)


def summed_loss(batch: Batch, point: Point, log_arg: Array) -> Array:
    """The negative log-likelihood, with the base measure, which depends on the argument."""
    batch, _, z = dataclasses.replace(point, arg=jnp.exp(log_arg)).on(batch)
    return -batch.sum(batch.map_rows(_row.log_prob, z))


def _on_grid(batch: Batch, point: Point, log_args: Array) -> Array:
    return jax.lax.map(lambda log_arg: summed_loss(batch, point, log_arg), log_args)


def _with_derivatives(batch: Batch, point: Point, log_arg: Array) -> tuple[Array, Array, Array]:
    one = jnp.ones_like(log_arg)

    def with_slope(log_arg: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda a: summed_loss(batch, point, a), (log_arg,), (one,))

    (value, slope), (_, curvature) = jax.jvp(with_slope, (log_arg,), (one,))
    return value, slope, curvature


def update_arg(objective: Objective, point: Point) -> tuple[Array, Array]:
    """The best argument, `inf` if none beats that limit, and whether it moved noticeably."""
    assert point.arg is not None
    source, eps, before = objective.source, epsilon(point.gamma), jnp.log(point.arg)
    grid = jnp.concatenate([jnp.array([*_LOG_GRID, jnp.inf], before.dtype), before[None]])
    values = source.total(_on_grid, point, grid) / objective.total_weight
    start = grid[jnp.argmin(jnp.where(jnp.isinf(grid) | jnp.isnan(values), jnp.inf, values))]
    at_limit = values[-2]
    rounding = 16 * eps * (1 + jnp.abs(at_limit))

    def evaluate(log_arg: Array) -> _newton.Point:
        sums = source.total(_with_derivatives, point, log_arg)
        value, slope, curvature = (term / objective.total_weight for term in sums)
        return _newton.Point(value, 64 * eps * (1 + jnp.abs(value)), slope, curvature)

    def propose(log_arg: Array, at: _newton.Point, _: Array) -> _newton.Step:
        # No step is longer than 2, which also covers a curvature of the wrong sign.
        curvature = jnp.maximum(at.extra, jnp.abs(at.gradient) / 2)
        step = jnp.where(curvature > 0, -at.gradient / curvature, 0)
        gain = -step * at.gradient
        done = (jnp.abs(step) < eps**0.4) | (jnp.abs(at.value - at_limit) + gain < rounding)
        return _newton.Step(step, -gain, jnp.full_like(step, 2), done, curvature)

    solution = _newton.minimize(
        evaluate, propose, start, jnp.zeros_like(start), 100, source.control
    )
    is_finite = solution.value < at_limit - rounding
    after = jnp.where(
        is_finite, solution.x + jnp.where(solution.step.done, solution.step.direction, 0), jnp.inf
    )
    change = jnp.where(after == before, 0, after - before)
    moved = jnp.isinf(change) | (jnp.abs(change) * jnp.sqrt(solution.step.memory) > eps**0.6)
    return jnp.exp(after), moved
