"""`log ∫ exp(c·y(x)) dx` over a bounded interval on which `y` is smooth.

One fixed rule comes first, whose table of `y` all values of `c` share. It can fail only by a narrow
peak, so the refinement needs none of the adaptive rule's care for ends, and compiles far sooner.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon, nan_unless
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics.quadrature._panels import NUM_NODES, unit_rule
from jexpfam.numerics.tracing._jax_version import evaluate_now
from jexpfam.numerics.tracing._lanes import largest_in_any_lane
from jexpfam.numerics.tracing._traced_sums import sum_terms, term_where

# The rule has this many equal panels. It may be applied again to any of them, so many times in all.
_NUM_PANELS, _MAX_RULES = 8, 96
# Between the nodes of a panel, a smooth function exceeds them by less than this share of its range.
_OVERSHOOT = 0.25
# A panel counts once it comes this near to the highest point, in the log.
_DEPTH = 36
# On a panel of a second rule `y` is nearly quadratic. The log of its relative error is then less
# than the range of `c·y` over it, minus this.
_RESOLVED_RANGE = 54


class Grid(NamedTuple):
    """An interval, and `y − centre` at its nodes, with a column for each."""

    terms: Callable[[Array], Array]
    low: float
    width: float
    centre: np.ndarray
    table: Any


def smooth_grid(
    terms: Callable[[Array], Array], low: float, high: float, dtype: np.dtype
) -> Grid | None:
    """Tabulate `y = terms`, if it is known now, and a polynomial on each panel to rounding."""
    x = np.clip(low + (high - low) * _positions(dtype), low, high)
    if (table := evaluate_now(lambda: jax.vmap(terms)(jnp.asarray(x)))) is None:
        return None
    table = table.T
    with np.errstate(all="ignore"):
        sizes = np.abs(table).max(axis=1)[:, None, None]
        roughness = np.abs(table.reshape(len(table), -1, NUM_NODES) @ unit_rule(dtype).null_rules.T)
    if not np.all(np.isfinite(sizes) & (roughness <= 64 * epsilon(table) * sizes)):
        return None
    centre = table[:, len(x) // 2]
    return Grid(terms, low, high - low, centre, table - centre[:, None])


def log_integral(grid: Grid, coefficients: Array) -> Array:
    """The log integral for one `c`, differentiable to any order; NaN if it is not resolved."""
    _, weights, null_rules = unit_rule(coefficients.dtype)
    heights = matmul(coefficients, grid.table).reshape(_NUM_PANELS, NUM_NODES)
    tops, ranges = _extent(heights)
    sums = matmul(jnp.exp(heights - tops[:, None]), np.vstack([weights, null_rules]).T)  # type: ignore[arg-type]
    top = jnp.max(tops)
    log_mass = top + jnp.log(jnp.sum(sums[:, 0] * jnp.exp(tops - top)))
    log_errors = tops + _OVERSHOOT * ranges + jnp.log(jnp.abs(sums[:, 1]) + jnp.abs(sums[:, 2]))
    # These are a panel's highest coefficients. The error of the rule is nearer to their square.
    needed = jnp.max(log_errors) > log_mass - (18 if top.dtype == np.float64 else 9)
    value = log_mass + math.log(grid.width / _NUM_PANELS) + jnp.sum(coefficients * grid.centre)
    refined = term_where(needed, lambda: _refined(grid, coefficients, needed))
    return jnp.where(needed, refined, value)


def _positions(dtype: np.dtype) -> np.ndarray:
    """The nodes of all panels, on `[0, 1]`."""
    return (np.arange(_NUM_PANELS, dtype=dtype)[:, None] + unit_rule(dtype).t).ravel() / _NUM_PANELS


def _extent(heights: Array) -> tuple[Array, Array]:
    """The highest node of each panel, and how far below it the lowest is."""
    heights = jax.lax.stop_gradient(heights).reshape(_NUM_PANELS, NUM_NODES)
    return jnp.max(heights, axis=1), jnp.ptp(heights, axis=1)


class _Search(NamedTuple):
    intervals: Array  # a row `(left, width)` for each use of the rule
    log_errors: Array  # of each of its panels; −inf for one that has a rule of its own
    top: Array
    peak: Array  # a point near the highest
    worst: Array  # the panel to refine next
    num_rules: Array
    running: Array


def _refined(grid: Grid, coefficients: Array, needed: Array) -> Array:
    """Apply the rule to the worst panel until all are accurate, and then sum over them."""
    still, dtype = jax.lax.stop_gradient(coefficients), coefficients.dtype
    rules = np.arange(_MAX_RULES, dtype=np.int32)[:, None]
    panels = _NUM_PANELS * rules + np.arange(_NUM_PANELS, dtype=np.int32)

    @jax.jit
    def tabulate(interval: Array) -> Array:
        return jax.vmap(grid.terms)(interval[0] + interval[1] * _positions(dtype))

    def refine(old: _Search) -> _Search:
        left, width = _row(old.intervals, jax.lax.div(old.worst, np.int32(_NUM_PANELS)))
        width /= _NUM_PANELS
        left += width * jax.lax.rem(old.worst, np.int32(_NUM_PANELS)).astype(dtype)
        interval = jnp.stack([left, width])
        tops, ranges = _extent(jnp.sum(tabulate(interval) * still[None], axis=1))
        bounds, is_first = _OVERSHOOT * ranges, old.num_rules == 0
        new = tops + jnp.where(is_first, bounds, jnp.minimum(bounds, ranges - _RESOLVED_RANGE))
        log_errors = jnp.where(old.running & (panels == old.worst), -jnp.inf, old.log_errors)
        log_errors = jnp.where(old.running & (rules == old.num_rules), new[None], log_errors)
        intervals = jnp.where(rules == old.num_rules, interval[None], old.intervals)
        top = jnp.maximum(old.top, jnp.max(tops))
        peak = jnp.where(old.running & (jnp.max(tops) > top - 1), left + width / 2, old.peak)
        worst = jax.lax.argmax(log_errors.ravel(), 0, jnp.int32)
        running = jnp.max(log_errors) > top - _DEPTH
        return _Search(intervals, log_errors, top, peak, worst, old.num_rules + 1, running)

    # The whole interval starts as the first panel of a wider one.
    wider = np.tile(np.array([grid.low, _NUM_PANELS * grid.width], dtype), (_MAX_RULES, 1))
    start: Any = wider, np.full(panels.shape, -np.inf, dtype), *np.array([-np.inf, grid.low], dtype)
    end = jax.lax.while_loop(
        lambda state: largest_in_any_lane(state.running) & (state.num_rules < _MAX_RULES),
        refine,
        _Search._make([*start, np.int32(0), np.int32(0), needed]),
    )
    # Terms are taken around the peak, or second derivatives would cancel.
    centre = grid.terms(end.peak)
    offset = end.top - jnp.sum(centre * still)

    def mass(index: Array) -> Array:
        interval, is_used = _row(end.intervals, index), _row(end.log_errors, index) > -jnp.inf
        heights = jnp.sum((tabulate(interval) - centre[None]) * coefficients[None], axis=1) - offset
        density = jnp.exp(jnp.where(is_used[:, None], heights.reshape(_NUM_PANELS, -1), -jnp.inf))
        return interval[1] / _NUM_PANELS * jnp.sum(density * unit_rule(dtype).weights[None])

    value = jnp.sum(centre * coefficients) + offset + jnp.log(sum_terms(mass, end.num_rules))
    return nan_unless(~end.running, value)


def _row(table: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(table, index, keepdims=False)
