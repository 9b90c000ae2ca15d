"""The integrand `exp(c·y(x))` on a chart, and what happens to it at the ends of the rays."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics.quadrature._charts import Chart, IntegerChart

# Where the ends are probed, in `t` from the cut. The first three measure the slope.
_PROBES = np.array([-2.0, -1, 0, 1, 2, 6, 12, 20, 40, 80, 160, 320, 600])
_FIRST_INTEGER_PROBE = 32.0
_DECAY_PROBES = (64.0, 32.0, 16.0, 8.0, 4.0)
# A tail that falls faster than this, in `t`, has no mass beyond the cut worth continuing.
_HEAVY_DECAY = 2.0


class Values(NamedTuple):
    """The integrand at some `t`."""

    x: Array
    terms: Array  # one row for each term
    log_jacobian: Array  # −inf where the ray has ended


class Ends(NamedTuple):
    """How the integrand behaves far out; all but `decays` have one entry for each side."""

    decays: Array  # whether it falls between all probes, as a convergent integral's does
    heavy: Array  # whether it is continued past the cut as a power law
    log_error: Array  # of the integral past the cut


@dataclasses.dataclass(frozen=True)
class Integrand:
    """`exp(coefficients · terms(x))` over a chart.

    Floats cannot follow a singularity such as `(1 − x)^−0.9` to its end, nor a heavy tail to
    infinity. Past the chart's cut the terms are therefore continued along `slopes`, linearly in
    `t`, which is exact for a power law and stays so under differentiation.
    """

    chart: Chart
    terms: Callable[[Array], Array]
    coefficients: Array
    heavy: Array | None = None
    slopes: Array | None = None

    @property
    def discrete(self) -> bool:
        return isinstance(self.chart, IntegerChart)

    def exponent(self, terms: Array) -> Array:
        """`c·y` for each column of `terms`, where a zero coefficient cancels an infinity."""
        coefficients = self.coefficients[:, None]
        return jnp.sum(
            coefficients * jnp.where(jnp.isinf(terms) & (coefficients == 0), 0, terms), 0
        )

    def tabulate(self, x: Array) -> Array:
        """The terms of each of `x`, as columns."""
        return jax.vmap(self.terms, out_axes=1)(x)

    def at(self, side: Array, t: Array) -> Values:
        """Evaluate at a vector of `t` on one side."""
        chart, log_jacobian = self.chart, self.chart.log_jacobian(side, t)
        if isinstance(chart, IntegerChart):
            x = chart.point(side, t)
            return Values(x, self.tabulate(x), log_jacobian)
        assert self.heavy is not None and self.slopes is not None
        reached = jnp.minimum(t, chart.cut(side))
        x = chart.point(side, reached)
        lag = jnp.where(t > 2, chart.lag(side, reached, x), 0) + t - reached
        slope = jnp.where(side > 0, self.slopes[1], self.slopes[0])
        continued = jnp.where(side > 0, self.heavy[1], self.heavy[0]) | (t == reached)
        terms = self.tabulate(x) + lag[None] * slope[:, None]
        return Values(x, terms, jnp.where(continued, log_jacobian, -jnp.inf))

    def log_density(self, values: Values) -> Array:
        """The log integrand per unit of `t`, and `−inf` where it could not be computed."""
        log_density = self.exponent(values.terms) + values.log_jacobian
        return jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf)

    def continued(self, heavy: Array, inside: Array | None = None) -> "Integrand":
        """The integrand with its `heavy` ends continued.

        A point `inside` stands in for the other ends, whose terms may overflow and would make
        derivatives NaN.
        """
        chart = self.chart
        if isinstance(chart, IntegerChart):
            return self

        def slope(side: Array, is_heavy: Array) -> Array:
            t = chart.cut(side) + _PROBES[1:3].astype(side.dtype)
            x = chart.point(side, t)
            t = t - chart.lag(side, t, x)
            terms = self.tabulate(x if inside is None else jnp.where(is_heavy, x, inside))
            slope = (terms[:, 1] - terms[:, 0]) / (t[1] - t[0])
            return jnp.where(is_heavy & jnp.isfinite(slope), slope, 0)

        slopes = jax.vmap(slope)(self.sides(), heavy)
        return dataclasses.replace(self, heavy=heavy, slopes=slopes)

    def is_logarithmic(self, f: Callable[[Array], Array]) -> Array:
        """Whether `f` grows as the log of the distance from a heavy end, and so linearly in `t`."""
        chart = self.chart
        if isinstance(chart, IntegerChart):
            return jnp.asarray(False)
        assert self.heavy is not None

        def is_straight(side: Array) -> Array:
            t = chart.cut(side) + _PROBES[:3].astype(side.dtype)
            x = chart.point(side, t)
            slopes = jnp.diff(jax.vmap(f)(x)) / jnp.diff(t - chart.lag(side, t, x))
            return jnp.abs(slopes[1] - slopes[0]) < epsilon(side) ** 0.4 * jnp.abs(slopes[1])

        return jnp.any(jax.vmap(is_straight)(self.sides()) & self.heavy)

    def sides(self) -> Array:
        """The chart's sides in the working dtype."""
        return jnp.asarray(self.chart.sides, self.coefficients.dtype)

    def decay_rates(self) -> tuple[Array, Array]:
        """`(a, b)`, a row to a side, where the log integrand falls by `a·c[:-1] + b` far out."""
        chart, dtype = self.chart, self.coefficients.dtype

        if isinstance(chart, IntegerChart) and chart.is_bounded:
            return jnp.zeros((0, len(self.coefficients) - 1), dtype), jnp.zeros(0, dtype)

        def drop(side: Array, t: Array) -> Array:
            if isinstance(chart, IntegerChart):
                t = t - np.array([1, 0], dtype)
                x, log_jacobian = chart.point(side, jnp.round(jnp.exp(t))), t
            else:
                t = jnp.minimum(t, chart.cut(side)) - np.array([1, 0], dtype)
                x, log_jacobian = chart.point(side, t), chart.log_jacobian(side, t)
            terms = self.tabulate(x).at[-1].add(log_jacobian)
            return terms[:, 0] - terms[:, 1]

        def farthest_drop(side: Array) -> Array:
            drops = jax.vmap(drop, (None, 0))(side, jnp.asarray(_DECAY_PROBES, dtype))
            usable = jnp.all(jnp.abs(drops) < float(jnp.finfo(dtype).max) ** 0.5, axis=1)
            return drops[jnp.argmax(usable)]

        drops = jax.vmap(farthest_drop)(self.sides())
        return drops[:, :-1], drops[:, -1]

    def ends(self) -> Ends:
        """Probe each ray as far as floats reach."""
        ends = jax.vmap(self._end)(self.sides())
        return ends._replace(decays=jnp.all(ends.decays))

    def _end(self, side: Array) -> Ends:
        chart, offsets, eps = self.chart, _PROBES.astype(side.dtype), epsilon(side)
        no, nothing = jnp.asarray(False), jnp.full_like(side, -jnp.inf)
        if isinstance(chart, IntegerChart):
            if chart.is_bounded:
                return Ends(~no, no, nothing)
            t = jnp.asarray(_FIRST_INTEGER_PROBE + offsets)
            x, log_jacobian = chart.point(side, jnp.round(jnp.exp(t))), t
        else:
            t = chart.cut(side) + offsets
            x = chart.point(side, t)
            t = t - chart.lag(side, t, x)
            log_jacobian = chart.log_jacobian(side, t)
        heights = self.exponent(self.tabulate(x)) + log_jacobian
        known = jnp.isfinite(heights) & jnp.isfinite(x) & (x != 0)
        drops, steps = heights[:-1] - heights[1:], t[1:] - t[:-1]
        rounding = 8 * eps * jnp.abs(heights[1:])
        decays = jnp.all((drops + rounding > eps**0.5 * steps) | ~(known[:-1] & known[1:]))
        if self.discrete:
            return Ends(decays, no, nothing)

        earlier, rate = drops[0] / steps[0], drops[1] / steps[1]
        heavy = known[0] & known[1] & known[2] & (rate > 0) & (rate < _HEAVY_DECAY)
        # The power law's error, relative to the density at the cut: from a change of its slope,
        # and from the probes farther out that it misses.
        bend = (jnp.abs(rate - earlier) + rounding[1] / 8) / rate**2
        misses = jnp.abs(jnp.exp(heights - heights[2]) - jnp.exp(-rate * (t - t[2])))[3:]
        error = bend + jnp.sum(jnp.where(known[3:], misses * steps[2:], 0))
        log_error = heights[2] + jnp.where(heavy, jnp.log(error), 0)
        return Ends(decays, heavy, jnp.where(known[2], log_error, -jnp.inf))
