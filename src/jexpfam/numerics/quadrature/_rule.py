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

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics.quadrature._charts import IntegerChart
from jexpfam.numerics.quadrature._integrand import Integrand, Values
from jexpfam.numerics.quadrature._panels import NUM_NODES, Panel, nodes, split
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._lanes import largest_in_any_lane
from jexpfam.numerics.tracing._traced_sums import scan_terms, sum_terms

_MAX_PANELS = {True: 64, False: 128}
EXTRA_PANELS = 128
# The largest relative error that is put down to rounding; a rougher integrand is not resolved.
_MAX_NOISE = 0.05
_MIN_FLOATS = 1024
# A local maximum that stands this far above a neighbour may be the foot of a higher peak.
_STEEP_DROP = 2.0


class Record(NamedTuple):
    """What the search knows of a panel."""

    side: Array
    left: Array
    width: Array
    log_mass: Array
    log_error: Array
    peak: Array  # the `x` with the highest density

    @property
    def panel(self) -> Panel:
        return Panel(self.side, self.left, self.width)


class WeightedPoints(NamedTuple):
    """The nodes of one panel. Their `mass` sums to roughly 1 over all panels."""

    panel: Panel
    x: Array
    terms: Array  # `y(x)` in columns, less the rule's `centre`
    log_density: Array  # `c·y(x)`, less the rule's `log_scale`
    log_weight: Array

    @property
    def mass(self) -> Array:
        return jnp.exp(self.log_density + self.log_weight)


@dataclasses.dataclass(frozen=True)
class Rule:
    """Panels fitted to one integrand."""

    integrand: Integrand
    table: Array  # the fields of a `Record` for each panel, in rows
    count: Array  # how many rows are in use
    heaviest: Array  # the row with the most mass
    decays: Array  # false if the integral was seen to diverge
    resolved: Array  # false if the integral diverges or its error is not known to be small
    centre: Array  # the terms at `mode`; subtracting them keeps second derivatives from cancelling
    offset: Array

    @property
    def records(self) -> Record:
        return Record(*self.table.T)

    @property
    def mode(self) -> Array:
        """A point of high density."""
        return Record(*self.heaviest).peak

    @property
    def log_scale(self) -> Array:
        """The integral is `exp(log_scale)` times the total mass of the points."""
        return jnp.sum(self.integrand.coefficients * self.centre) + self.offset

    def points(self, panel: Panel) -> WeightedPoints:
        """The weighted nodes of a finite panel."""
        t, weights, _ = nodes(panel, self.integrand.discrete)
        t, weights, chart = t[1:-1], weights[1:-1], self.integrand.chart
        x, terms, log_jacobian = self.integrand.at(panel.side, t)
        terms = terms - self.centre[:, None]
        usable = jnp.isfinite(self.integrand.exponent(terms))
        if isinstance(chart, IntegerChart) and chart.is_bounded:
            usable &= t <= chart.high - chart.low
        terms = jnp.where(usable, terms, 0)
        log_density = self.integrand.exponent(terms) - self.offset
        log_weight = jnp.log(weights * panel.width) + log_jacobian
        return WeightedPoints(panel, x, terms, log_density, jnp.where(usable, log_weight, -jnp.inf))

    def total(self, function: Callable[[WeightedPoints], Array], reads_much: bool = False) -> Array:
        """The sum of `function` over the panels. It must be zero for points with no mass.

        With `reads_much`, the integrand may depend on many differentiated numbers.
        """
        negligible = Record(*self.heaviest).log_mass + 1.25 * math.log(epsilon(self.offset))

        def term(index: Array) -> Array:
            row = jax.lax.dynamic_index_in_dim(self.table, index, keepdims=False)
            live = Record(*row).log_mass > negligible
            points = self.points(Record(*jnp.where(live, row, self.heaviest)).panel)
            return function(
                points._replace(log_weight=jnp.where(live, points.log_weight, -jnp.inf))
            )

        if reads_much:
            return scan_terms(term, self.count, len(self.table))
        return sum_terms(term, self.count)


def fit_rule(integrand: Integrand, least_panels: Array | None = None) -> Rule:
    """Find panels on which the integral is accurate, or report that there are none.

    Up to `EXTRA_PANELS`, as `least_panels`, look for narrow features that leave no trace nearby.
    """
    frozen = Integrand(
        type(integrand.chart)(*map(_freeze_bound, (integrand.chart.low, integrand.chart.high))),
        lambda x: jax.lax.stop_gradient(integrand.terms(x)),
        jax.lax.stop_gradient(integrand.coefficients),
    )
    ends = frozen.ends()
    frozen = frozen.continued(ends.heavy)
    table, count = _search(frozen, ends.decays, least_panels)
    records = Record(*table.T)
    row = table[jnp.argmax(records.log_mass)]
    heaviest = Record(*row)
    log_error = jnp.maximum(jnp.max(records.log_error), jnp.max(ends.log_error))
    accurate = log_error <= heaviest.log_mass + math.log(_tolerances(table)[1])
    resolved = ends.decays & jnp.isfinite(heaviest.log_mass) & accurate

    terms = frozen.terms(heaviest.peak)
    centre = jnp.where(jnp.isfinite(terms), terms, 0)
    offset = heaviest.log_mass - jnp.sum(frozen.coefficients * centre)
    integrand = integrand.continued(ends.heavy, heaviest.peak)
    return Rule(integrand, table, count, row, ends.decays, resolved, centre, offset)


def _tolerances(like: Array) -> tuple[float, float]:
    """The estimated relative error of a panel to aim for, and the largest to accept."""
    return (5e-11, 8e-9) if epsilon(like) < 1e-10 else (2e-6, 1e-3)


def _freeze_bound(bound: Any) -> Any:
    return bound if is_concrete(bound) else jax.lax.stop_gradient(bound)


def _search(integrand: Integrand, wanted: Array, least: Array | None) -> tuple[Array, Array]:
    """Split the panel with the largest error, again and again. Lanes share the loop's counter."""
    sides, size = (
        integrand.chart.sides,
        _MAX_PANELS[integrand.discrete] + EXTRA_PANELS * (least is not None),
    )
    dtype = integrand.coefficients.dtype
    log_tolerance = math.log(_tolerances(integrand.coefficients)[0])
    start = np.tile(np.array(Record(1, 0, NUM_NODES, -np.inf, -np.inf, 0), dtype), (size, 1))  # type: ignore[arg-type]
    start[: len(sides)] = [[side, 0, np.inf, -np.inf, np.inf, 0] for side in sides]

    def refine(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        table, count, worst, running = state
        halves = split(Record(*table[worst]).panel, integrand.discrete)
        rows = jnp.stack(jax.vmap(lambda half: _assess(integrand, half))(halves), axis=1)
        table = table.at[jnp.where(running, jnp.stack([worst, count]), size)].set(rows, mode="drop")
        records = Record(*table.T)
        worst = jax.lax.argmax(records.log_error, 0, jnp.int32)
        is_rough = records.log_error[worst] > jnp.max(records.log_mass) + log_tolerance
        if least is not None:
            # Nodes then get as dense as the root of the integrand, so tails are not neglected.
            is_divisible = records.width > NUM_NODES * integrand.discrete
            sparsity = jnp.where(is_divisible, records.log_mass + jnp.log(records.width), -jnp.inf)
            widest = jax.lax.argmax(jnp.nan_to_num(sparsity, nan=-jnp.inf), 0, jnp.int32)
            worst, is_rough = jnp.where(is_rough, worst, widest), is_rough | (count < least)
        record = Record(*table[worst])
        running &= is_rough
        # Splitting any further would merge nodes, and make the error look like zero.
        finest = NUM_NODES if integrand.discrete else _MIN_FLOATS * epsilon(table) * record.left
        running &= record.width > finest
        return table, count + 1, worst, running

    state = jnp.asarray(start), jnp.int32(len(sides)), jnp.int32(0), wanted
    state = jax.lax.while_loop(lambda s: largest_in_any_lane(s[3]) & (s[1] < size), refine, state)
    return jax.lax.stop_gradient(state[0]), state[1]


def _assess(integrand: Integrand, panel: Panel) -> Record:
    """A panel's mass, and a generous estimate of the error in it."""
    chart, eps = integrand.chart, epsilon(panel.left)
    t, weights, null_rules = nodes(panel, integrand.discrete)
    values = integrand.at(panel.side, t)
    heights = integrand.log_density(values)
    inner_heights = jnp.where(weights > 0, heights, -jnp.inf)
    top = jnp.max(inner_heights, initial=jnp.finfo(t.dtype).min)
    density = jnp.exp(inner_heights - top)
    peak = jnp.max(jnp.where(density == 1, values.x, -jnp.inf))
    log_unit = top + jnp.log(panel.width)

    incomplete, exact = jnp.isinf(panel.width), jnp.asarray(False)
    inside: Any = np.ones(len(t), bool)
    jitter: Any = 0
    if isinstance(chart, IntegerChart):
        exact = panel.width == NUM_NODES
        if chart.is_bounded:
            inside = t <= chart.high - chart.low
            density, incomplete = jnp.where(inside, density, 0), ~exact & ~inside[-2] | incomplete
    else:
        # Rounding a node moves the density by its slope, and a resolved panel's slope is bounded.
        jitter = NUM_NODES * chart.resolution(panel.side, panel.left, values.x[1]) / panel.width

    # The rule must also resolve each statistic times the density, or its mean could be wrong.
    terms = jnp.where(jnp.isfinite(values.terms) & (density[None] > 0), values.terms, 0)
    sizes = jnp.max(jnp.abs(terms), axis=1)
    is_last = np.arange(len(terms))[:, None] == len(terms) - 1
    factors = jnp.where(is_last, 1, terms / jnp.maximum(sizes, 1)[:, None])
    probes = (null_rules * density[None])[:, None] * factors[None]
    roughness = jnp.max(jnp.abs(jnp.sum(probes, axis=2)))
    noise = 4 * eps * jnp.sum(jnp.abs(integrand.coefficients) * sizes) + jitter
    mass = jnp.sum(weights * density)
    roughness = jnp.where(roughness > mass * jnp.minimum(noise, _MAX_NOISE), roughness, 0)

    # A bound stands in for the error of a panel that has no rule, or may hide a peak. In a very
    # narrow panel, a steep rise is a jump.
    peaks = jnp.where(panel.width > eps**0.6 * panel.left, _hidden_peaks(heights), -jnp.inf)
    bounds = jnp.maximum(peaks, jnp.where(incomplete, heights[1:-1], -jnp.inf))
    bounds += jnp.log(jnp.where(jnp.isinf(panel.width), t[2:], panel.width))
    bounds = jnp.maximum(jnp.where(exact, -jnp.inf, bounds), _gaps(integrand, values, heights))
    log_error = jnp.where(incomplete | exact, -jnp.inf, log_unit + jnp.log(roughness))
    log_error = jnp.where(inside[1], jnp.maximum(log_error, jnp.max(bounds)), -jnp.inf)
    log_mass = jnp.where(incomplete, -jnp.inf, log_unit + jnp.log(mass))
    return Record(*panel, log_mass, log_error, peak)


def _hidden_peaks(heights: Array) -> Array:
    """How high the log integrand may rise between the nodes around each steep local maximum."""
    before, middle, after = heights[:-2], heights[1:-1], heights[2:]
    drop = middle - jnp.minimum(before, after)
    is_peak = (middle > before) & (middle >= after) & (drop > _STEEP_DROP)
    return jnp.where(is_peak, middle + drop, -jnp.inf)


def _gaps(integrand: Integrand, values: Values, heights: Array) -> Array:
    """The log integrand beside points at which it could not be computed, which may hide mass.

    Overflow must not pass for the end of the support, or a divergent integral would be finite.
    """
    exponent, chart = integrand.exponent(values.terms), integrand.chart
    undefined = ~(exponent < jnp.inf)
    broken = undefined | ~jnp.all(jnp.isfinite(values.terms), axis=0)
    log_gap = jnp.where(broken[1:-1] & broken[2:], heights[:-2], -jnp.inf)
    if not isinstance(chart, IntegerChart):
        return log_gap
    beside = jnp.where(undefined[1:-1], jnp.maximum(heights[:-2], heights[2:]), -jnp.inf)
    return beside if chart.is_bounded else jnp.maximum(beside, log_gap)
