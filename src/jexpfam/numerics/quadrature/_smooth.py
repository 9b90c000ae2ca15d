"""`log ∫ exp(c·y(x)) dx` over a bounded interval on which `y` is smooth.

One fixed rule comes first, whose table of `y` all values of `c` share. It can fail only by a narrow
peak, so the refinement needs none of the adaptive rule's care for ends, and compiles far sooner.
"""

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
# The largest relative error that is put down to rounding; a rougher integrand is not resolved.
_MAX_NOISE = 0.05


class Grid(NamedTuple):
    """An interval, and `y − centre` at its nodes, with a column for each."""

    terms: Callable[[Array], Array]
    low: float
    width: float
    centre: np.ndarray
    table: np.ndarray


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
    tops, masses, log_errors = _assess(matmul(coefficients, grid.table), grid.width, 0)
    top = jnp.max(tops)
    value = top + jnp.log(jnp.sum(masses * jnp.exp(tops - top)))
    needed = jnp.max(log_errors) > value + _log_tolerance(value)
    refined = term_where(needed, lambda: _refined(grid, coefficients, needed))
    return jnp.where(needed, refined, value + jnp.sum(coefficients * grid.centre))


def _positions(dtype: np.dtype) -> np.ndarray:
    """The nodes of all panels, on `[0, 1]`."""
    return (np.arange(_NUM_PANELS, dtype=dtype)[:, None] + unit_rule(dtype).t).ravel() / _NUM_PANELS


def _log_tolerance(like: Array) -> float:
    """For the highest coefficients of a panel. The error of the rule is nearer to their square."""
    return -18.0 if like.dtype == np.float64 else -9.0


def _assess(heights: Array, width: Any, noise: Any) -> tuple[Array, Array, Array]:
    """For each panel, its highest node, its mass in units of that, and the log of its error."""
    _, weights, null_rules = unit_rule(heights.dtype)
    heights = heights.reshape(_NUM_PANELS, NUM_NODES)
    still = jax.lax.stop_gradient(heights)
    tops, rules = jnp.max(still, axis=1), np.vstack([weights, null_rules]).T / _NUM_PANELS
    sums = width * matmul(jnp.exp(heights - tops[:, None]), rules)
    masses, roughness = sums[:, 0], jnp.abs(sums[:, 1]) + jnp.abs(sums[:, 2])
    log_errors = tops + _OVERSHOOT * (tops - jnp.min(still, axis=1)) + jnp.log(roughness)
    is_noise = roughness <= (noise + 64 * epsilon(heights)) * masses
    return tops, masses, jax.lax.stop_gradient(jnp.where(is_noise, -jnp.inf, log_errors))


class _Search(NamedTuple):
    """Arrays have a row for each use of the rule, and a column for each of its panels."""

    left: Array
    width: Array
    log_mass: Array  # −inf once a panel has a rule of its own
    log_error: Array
    count: Array
    next_left: Array
    next_width: Array
    running: Array


def _refined(grid: Grid, coefficients: Array, needed: Array) -> Array:
    """Apply the rule to the worst panel until all are accurate, and then sum over them."""
    still, dtype = jax.lax.stop_gradient(coefficients), coefficients.dtype
    sizes = np.abs(grid.table).max(axis=1) + np.abs(grid.centre)
    noise = jnp.minimum(4 * epsilon(still) * jnp.sum(jnp.abs(still) * sizes), _MAX_NOISE)
    places = np.arange(_MAX_RULES * _NUM_PANELS, dtype=np.int32).reshape(_MAX_RULES, -1)

    @jax.jit
    def tabulate(left: Array, width: Array) -> Array:
        return jax.vmap(grid.terms)(left + width * _positions(dtype))

    def refine(old: _Search) -> _Search:
        heights = jnp.sum(tabulate(old.next_left, old.next_width) * still[None], axis=1)
        tops, masses, log_errors = _assess(heights, old.next_width, noise)
        step = old.next_width / _NUM_PANELS
        lefts = old.next_left + step * np.arange(_NUM_PANELS, dtype=dtype)
        is_new = old.running & (places // _NUM_PANELS == old.count)
        rows = lefts[None], step, (tops + jnp.log(masses))[None], log_errors[None]
        left, width, log_mass, log_error = map(jnp.where, [is_new] * 4, rows, old[:4])
        running = jnp.max(log_error) > jnp.max(log_mass) + _log_tolerance(left)
        is_next = running & (places == jax.lax.argmax(log_error.ravel(), 0, jnp.int32))
        following = (jnp.sum(jnp.where(is_next, ends, 0)) for ends in (left, width))
        logs = (jnp.where(is_next, -jnp.inf, values) for values in (log_mass, log_error))
        return _Search(left, width, *logs, old.count + 1, *following, running)  # type: ignore[call-arg]

    blank = [np.full(places.shape, value, dtype) for value in (grid.low, 0, -np.inf, -np.inf)]
    start: Any = *blank, np.int32(0), dtype.type(grid.low), dtype.type(grid.width), needed
    end = jax.lax.while_loop(
        lambda state: largest_in_any_lane(state.running) & (state.count < _MAX_RULES),
        refine,
        _Search(*start),
    )
    # Terms are taken around the peak, or second derivatives would cancel.
    top = jnp.max(end.log_mass)
    centre = grid.terms(jnp.max(jnp.where(end.log_mass == top, end.left, grid.low)))
    offset = top - jnp.sum(centre * still)

    def mass(index: Array) -> Array:
        left, width, log_mass = (
            jax.lax.dynamic_index_in_dim(values, index, keepdims=False) for values in end[:3]
        )
        terms = tabulate(left[0], _NUM_PANELS * width[0]) - centre[None]
        heights = jnp.sum(terms * coefficients[None], axis=1).reshape(_NUM_PANELS, -1) - offset
        density = jnp.exp(jnp.where(log_mass[:, None] > -jnp.inf, heights, -jnp.inf))
        return width[0] * jnp.sum(density * unit_rule(dtype).weights[None])

    value = jnp.sum(centre * coefficients) + offset + jnp.log(sum_terms(mass, end.count))
    return nan_unless(~end.running, value)
