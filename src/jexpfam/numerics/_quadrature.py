"""Adaptive summation and quadrature of `exp(c·y(x))`, differentiable to any order.

A search, which no derivative passes through, splits the worst panel until the error is small. A
second pass then sums over the panels that it found, and only that pass is differentiated.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.scipy.special import logsumexp

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._charts import IntegerChart
from jexpfam.numerics._integrand import Integrand, Values
from jexpfam.numerics._linalg import inner
from jexpfam.numerics._panels import NUM_NODES, Panel, nodes, split

_MAX_PANELS = {True: 64, False: 128}
# Rounding excuses at most this relative error; a rougher integrand is not resolved.
_MAX_NOISE = 0.05
# A local maximum that stands this far above a neighbour may be the foot of a higher peak.
_STEEP_DROP = 2.0


class Record(NamedTuple):
    """What the search knows of a panel."""

    side: Array
    left: Array
    width: Array
    log_mass: Array
    log_error: Array
    peak: Array  # the node with the highest density

    @property
    def panel(self) -> Panel:
        return Panel(self.side, self.left, self.width)


class Block(NamedTuple):
    """Weighted points: `exp(log_density + log_weight)` sums to about 1 over all blocks."""

    x: Array
    log_density: Array  # `c·y(x)`, less the rule's `log_scale`
    log_weight: Array

    @property
    def mass(self) -> Array:
        return jnp.exp(self.log_density + self.log_weight)


@dataclasses.dataclass(frozen=True)
class Rule:
    """Panels fitted to one integrand."""

    integrand: Integrand
    records: Record
    resolved: Array  # false if the integral diverges or its error is not known to be small
    mode: Array  # a point of high density
    centre: Array  # its terms; subtracting them keeps second derivatives from cancelling
    offset: Array

    @property
    def log_scale(self) -> Array:
        """The integral is `exp(log_scale)` times the total mass of the blocks."""
        return inner(self.integrand.coefficients, self.centre) + self.offset

    def block(self, panel: Panel) -> Block:
        """The weighted nodes of a finite panel."""
        t, weights, _ = nodes(panel, self.integrand.discrete)
        t, weights, chart = t[1:-1], weights[1:-1], self.integrand.chart
        x, terms, log_jacobian = self.integrand.at(panel.side, t)
        terms = terms - self.centre
        usable = jnp.isfinite(self.integrand.exponent(terms))
        if isinstance(chart, IntegerChart) and chart.is_bounded:
            usable &= t <= chart.high - chart.low
        log_density = self.integrand.exponent(jnp.where(usable[:, None], terms, 0)) - self.offset
        log_weight = jnp.log(weights * panel.width) + log_jacobian
        return Block(x, log_density, jnp.where(usable, log_weight, -jnp.inf))

    def sums(self, function: Callable[[Block], Any]) -> Any:
        """`function` of each panel's block, stacked. It must be zero for a block with no mass."""
        records = self.records
        negligible = jnp.max(records.log_mass) + 1.25 * math.log(epsilon(self.offset))
        live = (records.log_mass > negligible) & self.resolved
        heaviest = jnp.argmax(records.log_mass)
        panels = Panel(*(jnp.where(live, field, field[heaviest]) for field in records.panel))

        def evaluate(panel: Panel, is_live: Array) -> Any:
            block = self.block(panel)
            return function(
                block._replace(log_weight=jnp.where(is_live, block.log_weight, -np.inf))
            )

        shapes = jax.eval_shape(evaluate, Panel(*(field[0] for field in panels)), live[0])
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

        # Recomputing a panel in the backward pass keeps only one panel's nodes in memory.
        @jax.checkpoint
        def evaluate_if_needed(slot: tuple[Array, Panel, Array]) -> Any:
            return jax.lax.cond(slot[0], evaluate, lambda *_: zeros, *slot[1:])

        return jax.lax.map(evaluate_if_needed, (in_any_lane(live), panels, live))

    def total(self, function: Callable[[Block], Any]) -> Any:
        """The sum of `function` over the blocks."""
        return jax.tree.map(lambda sums: jnp.sum(sums, axis=0), self.sums(function))


@custom_vmap
def in_any_lane(flags: Array) -> Array:
    """The flags, or under `vmap` their union over lanes, on which `cond` really branches."""
    return flags


@in_any_lane.def_vmap
def _union(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any_lane(jnp.any(flags, axis=0)), False


def fit_rule(integrand: Integrand) -> Rule:
    """Find panels on which the integral is accurate, or report that there are none."""
    frozen = Integrand(
        type(integrand.chart)(*map(_freeze_bound, (integrand.chart.low, integrand.chart.high))),
        lambda x: jax.lax.stop_gradient(integrand.terms(x)),
        jax.lax.stop_gradient(integrand.coefficients),
    )
    ends = frozen.ends()
    frozen = frozen.continued(ends.heavy)
    records = _search(frozen, ends.decays)
    log_total, eps = logsumexp(records.log_mass), epsilon(records.log_mass)
    log_error = jnp.maximum(jnp.max(records.log_error), jnp.max(ends.log_error))
    accurate = log_error <= log_total + math.log(eps**0.5 / 4)
    resolved = ends.decays & jnp.isfinite(log_total) & accurate

    heaviest = jnp.argmax(records.log_mass)
    x, terms, _ = frozen.at(records.side[heaviest], records.peak[heaviest][None])
    centre = jnp.where(jnp.isfinite(terms[0]), terms[0], 0)
    offset = log_total - inner(frozen.coefficients, centre)
    return Rule(integrand.continued(ends.heavy, x[0]), records, resolved, x[0], centre, offset)


def _freeze_bound(bound: Any) -> Any:
    return jax.lax.stop_gradient(bound) if isinstance(bound, jax.core.Tracer) else bound


def _search(integrand: Integrand, wanted: Array) -> Record:
    """Split the panel with the largest error, again and again. Lanes share the loop's counter."""
    sides, size = integrand.chart.sides, _MAX_PANELS[integrand.discrete]
    dtype = integrand.coefficients.dtype
    log_tolerance = math.log(max(5e-11, 16 * float(jnp.finfo(dtype).eps)))
    start = np.tile(np.array(Record(1, 0, NUM_NODES, -np.inf, -np.inf, 0), dtype), (size, 1))  # type: ignore[arg-type]
    start[: len(sides)] = [[side, 0, np.inf, -np.inf, np.inf, 0] for side in sides]

    def refine(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        table, count, worst, running = state
        halves = split(Record(*table[worst]).panel, integrand.discrete)
        rows = jnp.stack(jax.vmap(lambda half: _assess(integrand, half))(halves), axis=1)
        table = table.at[jnp.where(running, jnp.stack([worst, count]), size)].set(rows, mode="drop")
        records = Record(*table.T)
        worst = jnp.argmax(records.log_error).astype(jnp.int32)
        running &= records.log_error[worst] > jnp.max(records.log_mass) + log_tolerance
        if integrand.discrete:
            running &= records.width[worst] > NUM_NODES
        return table, count + 1, worst, running

    state = jnp.asarray(start), jnp.int32(len(sides)), jnp.int32(0), wanted
    table = jax.lax.while_loop(lambda s: in_any_lane(s[3]) & (s[1] < size), refine, state)[0]
    return Record(*jax.lax.stop_gradient(table).T)


def _assess(integrand: Integrand, panel: Panel) -> Record:
    """A panel's mass, and a generous estimate of the error in it."""
    chart, eps = integrand.chart, epsilon(panel.left)
    t, weights, null_rules = nodes(panel, integrand.discrete)
    values = integrand.at(panel.side, t)
    heights = integrand.log_density(values)
    peak = jnp.argmax(heights[1:-1]) + 1
    top = jnp.where(heights[peak] > -jnp.inf, heights[peak], 0)
    density = jnp.exp(jnp.minimum(heights - top, 0))
    log_unit = top + jnp.log(panel.width)

    # Each term enters too, so that its moments are right even where its coefficient is zero.
    terms = jnp.where(jnp.isfinite(values.terms) & (density > 0)[:, None], values.terms, 0)
    factors = jnp.where(np.arange(terms.shape[1]) == terms.shape[1] - 1, 1, terms)
    factors = factors / jnp.maximum(jnp.max(jnp.abs(factors), axis=0), 1)
    roughness = jnp.max(jnp.abs(jnp.sum((null_rules * density)[:, :, None] * factors, axis=1)))
    magnitude = jax.vmap(inner, (None, 0))(jnp.abs(integrand.coefficients), jnp.abs(terms))
    noise = 4 * eps * jnp.sum(weights * density * (1 + magnitude))

    incomplete, exact = jnp.isinf(panel.width), jnp.asarray(False)
    if isinstance(chart, IntegerChart):
        exact = panel.width == NUM_NODES
        if chart.is_bounded:
            inside = t <= chart.high - chart.low
            density, incomplete = jnp.where(inside, density, 0), ~exact & ~inside[-2] | incomplete
    else:
        resolution = jnp.min(chart.resolution(panel.side, t, values.x))
        noise += jnp.sum(jnp.abs(jnp.diff(density))) * resolution / panel.width
    mass = jnp.sum(weights * density)
    roughness = jnp.where(roughness > jnp.minimum(noise, _MAX_NOISE * mass), roughness, 0)

    log_spans = jnp.log(jnp.where(jnp.isinf(panel.width), t, panel.width))
    log_error = jnp.maximum(
        jnp.where(incomplete, jnp.max((heights + log_spans)[1:]), log_unit + jnp.log(roughness)),
        jnp.max(_hidden_peaks(heights) + log_spans[1:-1]),
    )
    log_error = jnp.maximum(jnp.where(exact, -jnp.inf, log_error), _gap(integrand, values, heights))
    if isinstance(chart, IntegerChart) and chart.is_bounded:
        log_error = jnp.where(inside[1], log_error, -jnp.inf)
    log_mass = jnp.where(incomplete, -jnp.inf, log_unit + jnp.log(mass))
    return Record(*panel, log_mass, log_error, t[peak])


def _hidden_peaks(heights: Array) -> Array:
    """How high the log integrand may rise between the nodes around each steep local maximum."""
    before, middle, after = heights[:-2], heights[1:-1], heights[2:]
    drop = middle - jnp.minimum(before, after)
    is_peak = (middle > before) & (middle >= after) & (drop > _STEEP_DROP)
    return jnp.where(is_peak, middle + drop, -jnp.inf)


def _gap(integrand: Integrand, values: Values, heights: Array) -> Array:
    """The log integrand beside points at which it could not be computed, which may hide mass.

    Overflow must not pass for the end of the support, or a divergent integral would be finite.
    """
    exponent, chart = integrand.exponent(values.terms), integrand.chart
    undefined = ~(exponent < jnp.inf)
    broken = undefined | ~jnp.all(jnp.isfinite(values.terms), axis=1)
    log_gap = jnp.max(jnp.where(broken[1:-1] & broken[2:], heights[:-2], -jnp.inf))
    if not isinstance(chart, IntegerChart):
        return log_gap
    beside = jnp.where(undefined[1:-1], jnp.maximum(heights[:-2], heights[2:]), -jnp.inf)
    return jnp.maximum(jnp.max(beside), -jnp.inf if chart.is_bounded else log_gap)
