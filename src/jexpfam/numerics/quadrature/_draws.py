"""Random draws from a normalised integrand, given the panels that resolve it."""

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics._variates import choose_by
from jexpfam.numerics.quadrature._charts import IntegerChart
from jexpfam.numerics.quadrature._panels import Panel, nodes
from jexpfam.numerics.quadrature._rule import Rule, WeightedPoints
from jexpfam.numerics.solvers._implicit import only_derivative

# Between two nodes of a resolved panel, the density stays under this multiple of the higher one.
_HEADROOM = 1.25
_MAX_PROPOSALS = 200


def choose(key: Array, masses: Array) -> Array:
    """An index with probability proportional to `masses`."""
    return choose_by(jax.random.uniform(key, dtype=masses.dtype), masses)


def draw_from_rule(key: Array, rule: Rule) -> Array:
    """Pick a panel by its mass, then a point of it by rejection. It is NaN if not resolved.

    A continuous draw is reparameterised: it moves so that its quantile stays the same.
    """
    integrand, records = rule.integrand, rule.records
    panel_key, point_key = jax.random.split(key)
    index = choose(panel_key, jnp.exp(records.log_mass - jnp.max(records.log_mass)))
    panel = Panel(*(field[index] for field in records.panel))
    t = _point_in_panel(point_key, rule, panel)
    if not isinstance(integrand.chart, IntegerChart):
        t = jnp.minimum(t, integrand.chart.cut(panel.side)) + _drift(rule, panel, t)
    return integrand.chart.point(panel.side, t)


def _point_in_panel(key: Array, rule: Rule, panel: Panel) -> Array:
    integrand, chart = rule.integrand, rule.integrand.chart

    def log_density(t: Array) -> Array:
        height = integrand.log_density(integrand.at(panel.side, t))
        if isinstance(chart, IntegerChart) and chart.is_bounded:
            height = jnp.where(t <= chart.high - chart.low, height, -jnp.inf)
        return jax.lax.stop_gradient(height)

    edges = jnp.minimum(nodes(panel, integrand.discrete).t[1:], panel.left + panel.width)
    heights, widths = log_density(edges), jnp.diff(edges)
    ceilings = jnp.maximum(heights[:-1], heights[1:]) + jnp.log(_HEADROOM).astype(edges.dtype)
    if integrand.discrete:
        ceilings = jnp.where(widths == 1, heights[:-1], ceilings)
    masses = widths * jnp.exp(ceilings - jnp.max(jnp.where(widths > 0, ceilings, -jnp.inf)))
    masses = jnp.where(widths > 0, masses, 0)

    def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        cell_key, point_key = jax.random.split(jax.random.fold_in(key, state[0]))
        cell = choose(cell_key, masses)
        along, level = jax.random.uniform(point_key, (2,), edges.dtype)
        step = along * widths[cell]
        t = edges[cell] + (jnp.floor(step) if integrand.discrete else step)
        accepted = jnp.log(level) + ceilings[cell] < log_density(t[None])[0]
        return state[0] + 1, jnp.where(accepted, t, jnp.nan)

    def searching(state: tuple[Array, Array]) -> Array:
        return rule.resolved & jnp.isnan(state[1]) & (state[0] < _MAX_PROPOSALS)

    start = jnp.int32(0), jnp.full((), jnp.nan, edges.dtype)
    return jax.lax.stop_gradient(jax.lax.while_loop(searching, propose, start)[1])


def _drift(rule: Rule, panel: Panel, t: Array) -> Array:
    """Zero, with the derivative that keeps the probability beyond `t` constant."""
    integrand = rule.integrand

    def masses(points: WeightedPoints) -> Array:
        farther = (points.panel.side == panel.side) & (points.panel.left > panel.left)
        return jnp.sum(points.mass) * jnp.stack([farther, True])

    farther, total = rule.total(masses)
    rest = rule.points(Panel(panel.side, t, panel.left + panel.width - t))
    beyond = (farther + jnp.sum(rest.mass)) / total
    log_density = integrand.log_density(integrand.at(panel.side, t[None]))[0] - rule.log_scale
    return only_derivative(beyond * jax.lax.stop_gradient(total * jnp.exp(-log_density)))
