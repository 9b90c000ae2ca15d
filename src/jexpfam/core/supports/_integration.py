"""What follows from `s`, `M` and a support, by summation or quadrature, for one example."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core.supports._entrywise import Finite, Integers, Interval, Support
from jexpfam.numerics._arrays import cast, epsilon, nan_unless
from jexpfam.numerics._linalg import inner
from jexpfam.numerics._masking import without_junk
from jexpfam.numerics._packing import join
from jexpfam.numerics._sizes import MAX_ENUMERATED
from jexpfam.numerics.quadrature._charts import Chart, IntegerChart, IntervalChart
from jexpfam.numerics.quadrature._draws import choose, draw_from_rule
from jexpfam.numerics.quadrature._integrand import Integrand
from jexpfam.numerics.quadrature._rule import EXTRA_PANELS, Rule, WeightedPoints, fit_rule
from jexpfam.numerics.quadrature._smooth import Grid, log_integral, smooth_grid
from jexpfam.numerics.special._elementary import (
    log1m_exp,
    log_softmax,
    log_sum_exp,
    softmax_entropy,
)
from jexpfam.numerics.special._tails import Tails, finite_tails, swapped_unless, with_complement
from jexpfam.numerics.tracing._jax_version import is_concrete


@dataclasses.dataclass(frozen=True)
class UnnormalizedDensity:
    """A family without its log partition. It compares by value, so `jit` can take it as static."""

    statistic: Callable[..., Any]
    base_measure: Callable[..., Any]
    support: Support | Callable[..., Support] | None
    event_shape: tuple[int, ...]

    def __call__(self, eta: Array, *args: Array) -> Array:
        """`A(η)`, and NaN where the integral diverges or is not resolved."""
        return _log_partition(self, eta, args)

    def member(self, eta: Array, args: tuple[Array, ...]) -> "Enumerated | Integrated":
        """The member `eta`, in the form that suits the support."""
        laid = self.lay_on_support(eta, args)
        return Integrated(fit_rule(laid)) if isinstance(laid, Integrand) else laid

    def lay_on_support(self, eta: Array, args: tuple[Array, ...]) -> "Enumerated | Integrand":
        """`exp(η·s(x) + M(x))` at every point, or as a function to be integrated."""
        support = self.support(*args) if callable(self.support) else self.support
        layout = require_layout(support, self.event_shape)

        terms, coefficients = functools.partial(self.terms, args=args), _coefficients(eta)
        if isinstance(layout, Chart):
            # An infinite η then acts as its limit, with no product of zero and infinity.
            huge = float(jnp.finfo(eta.dtype).max) ** 0.5
            coefficients = jnp.where(coefficients == -jnp.inf, -huge, coefficients)
            return Integrand(layout, terms, coefficients)
        points = cast(layout, eta.dtype)
        logits = jax.vmap(lambda x: inner(coefficients, terms(x)))(points)
        return Enumerated(points, logits)

    def terms(self, x: Array, args: tuple[Array, ...] = ()) -> Array:
        """`s(x)` and then `M(x)`, in one vector."""
        parts = self.statistic(x, *args), self.base_measure(x, *args)
        return join([jnp.asarray(part, jnp.finfo(x.dtype).dtype) for part in parts])


def _coefficients(eta: Array) -> Array:
    return jnp.concatenate([eta.reshape(-1), jnp.ones(1, eta.dtype)])


@functools.lru_cache(maxsize=256)
def _grid(density: UnnormalizedDensity, dtype: np.dtype) -> Grid | None:
    """The fixed rule of a density with no `args`, if it is smooth on a bounded interval."""
    support = density.support
    if not isinstance(support, Interval) or not is_concrete(support.low, support.high):
        return None
    low, high = float(support.low), float(support.high)
    return smooth_grid(density.terms, low, high, dtype) if math.isfinite(high - low) else None


def tail_edges(eta: Array, *args: Array, density: UnnormalizedDensity) -> tuple[Array, Array]:
    """`(a, b)`, with a row for each tail, which falls far out only if `a @ η + b > 0`."""
    laid = density.lay_on_support(eta, args)
    if isinstance(laid, Integrand):
        return laid.decay_rates()
    return jnp.zeros((0, eta.size), eta.dtype), jnp.zeros(0, eta.dtype)


def require_layout(support: Any, event_shape: tuple[int, ...]) -> Any:
    """`lay_out`, or an error that lists the supports that it handles."""
    layout = lay_out(support, event_shape)
    if layout is None:
        raise ValueError(
            f"No sum or integral can be taken over {support} with event shape {event_shape}. It "
            "takes a scalar on an interval or the integers, a finite set, or a grid of at most "
            f"{MAX_ENUMERATED} integer vectors."
        )
    return layout


def lay_out(support: Any, event_shape: tuple[int, ...]) -> Any:
    """A support as an array of all its points, or as a chart; `None` if it is neither."""
    if isinstance(support, Finite):
        if np.shape(support.points)[1:] != event_shape:
            raise ValueError(
                f"The support's points have shape {np.shape(support.points)[1:]}, but the "
                f"family's `event_shape` is {event_shape}."
            )
        return support.points
    if not isinstance(support, Integers | Interval) or np.ndim(support.low) + np.ndim(support.high):
        return None
    low, high = support.low, support.high
    if isinstance(support, Integers) and is_concrete(low, high):
        count, size = float(high) - float(low) + 1, math.prod(event_shape)
        if size * math.log2(count) <= math.log2(MAX_ENUMERATED):
            grid = np.indices((int(count),) * size).reshape(size, -1).T if size else np.zeros(1)
            return grid.reshape(-1, *event_shape) + float(low)
    if event_shape:
        return None
    return IntegerChart(low, high) if isinstance(support, Integers) else IntervalChart(low, high)


@jax.jit(static_argnums=0)
def _log_partition(density: UnnormalizedDensity, eta: Array, args: tuple[Array, ...]) -> Array:
    if not args and (grid := _grid(density, eta.dtype)) is not None:
        return log_integral(grid, _coefficients(eta))
    return density.member(eta, args).log_partition()


@dataclasses.dataclass(frozen=True)
class Enumerated:
    """A distribution on a list of points."""

    points: Array
    logits: Array

    @property
    def probs(self) -> Array:
        return jnp.exp(log_softmax(self.logits))

    def log_partition(self) -> Array:
        return log_sum_exp(self.logits)

    def entropy(self) -> Array:
        return softmax_entropy(self.logits)

    def log_tails(self, x: Array) -> Tails:
        return finite_tails(self.logits, self.points <= x)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """The mean of `f(x)`. It need not be finite at a point with no probability."""
        values = jax.vmap(f)(self.points)
        probs = jnp.expand_dims(self.probs, range(1, values.ndim))
        return jnp.sum(probs * without_junk(values, probs > 0), axis=0)

    def moment(self, order: int, f: Callable[[Array], Array] = jnp.asarray) -> Array:
        """The mean of `f(x)`, or for `order` 2 its variance."""
        mean = self.expect(f)
        if order == 1:
            return mean
        return self.expect(lambda x: jnp.real((f(x) - mean) * jnp.conj(f(x) - mean)))

    def draw(self, key: Array) -> Array:
        probs = self.probs
        return nan_unless(jnp.isfinite(jnp.sum(probs)), self.points[choose(key, probs)])


@dataclasses.dataclass(frozen=True)
class Integrated:
    """A distribution on an interval or a long run of integers. Results are NaN if not resolved."""

    rule: Rule

    def log_partition(self) -> Array:
        mass = self.rule.total(lambda points: jnp.sum(points.mass))
        return nan_unless(self.rule.resolved, self.rule.log_scale + jnp.log(mass))

    def entropy(self) -> Array:
        mass, log_density = self.rule.total(
            lambda points: jnp.stack([jnp.sum(points.mass), inner(points.mass, points.log_density)])
        )
        return nan_unless(self.rule.resolved, jnp.log(mass) - log_density / mass)

    def log_tails(self, x: Array) -> Tails:
        """The log chances up to `x` and beyond it, for an `x` inside the support.

        The tail without the mode gets a rule of its own, so it keeps its digits however far out it
        is. If that is not resolved it is NaN, and the other is 0, which still tells the side.
        """
        integrand, mode = self.rule.integrand, self.rule.mode
        is_lower = x < mode
        # Both tails are computed. The unused one starts at the mode, to keep derivatives finite.
        lower = _log_mass(integrand, high=jnp.where(is_lower, x, mode))
        upper = _log_mass(integrand, low=jnp.where(is_lower, mode, x + float(integrand.discrete)))
        tail, resolved = (jnp.where(is_lower, *pair) for pair in zip(lower, upper, strict=True))
        total = self.log_partition()
        steep, is_steep = _steep_tail(integrand, jnp.where(resolved, mode, x), is_lower, total)
        tail = jnp.where(resolved, tail - total, steep)
        unknown = swapped_unless(is_lower, (jnp.full_like(x, jnp.nan), jnp.zeros_like(x)))
        pairs = zip(with_complement(is_lower, tail), unknown, strict=True)
        return tuple(jnp.where(resolved | is_steep, *pair) for pair in pairs)  # type: ignore[return-value]

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """The mean of a real `f(x)`, with a rule for each of its entries; NaN if that diverges."""
        shape = jax.eval_shape(f, self.rule.mode).shape
        if not shape:
            return self._expect_scalar(f)
        of_entry = jax.vmap(lambda index: self._expect_scalar(lambda x: f(x).ravel()[index]))
        return of_entry(jnp.arange(math.prod(shape))).reshape(shape)

    def _expect_scalar(self, f: Callable[[Array], Array]) -> Array:
        """`|f| p` may lie where `p` is negligible, so a second rule is fitted to `p · envelope`."""
        first, integrand = self.rule, self.rule.integrand

        def magnitudes(points: WeightedPoints) -> Array:
            values = jnp.nan_to_num(jax.vmap(f)(points.x), posinf=0, neginf=0)
            parts = jnp.stack([jnp.maximum(values, 0), jnp.maximum(-values, 0)])
            return jax.lax.stop_gradient(jnp.sum(points.mass[None] * parts, axis=1))

        mass = first.total(lambda points: jnp.sum(points.mass))
        above, below = jax.lax.stop_gradient(first.total(magnitudes) / mass)
        # The envelope is `|f|`, in whose log a narrow peak shows from afar, but rounded off where
        # `f` changes sign. A log is no power law to continue past a cut, so its envelope is level.
        headroom = jnp.where(integrand.is_logarithmic(f), epsilon(mass) ** -0.4, 1)
        floor = jnp.where(headroom > 1, headroom * (above + below), jnp.minimum(above, below))
        floor += float(jnp.finfo(mass.dtype).tiny) ** 0.5

        def terms(x: Array) -> Array:
            envelope = jnp.hypot(floor, jax.lax.stop_gradient(value := f(x))) / headroom
            # As a term with a coefficient of zero, what is left of `f` gets resolved too.
            return join([value / envelope, integrand.terms(x).at[-1].add(jnp.log(envelope))])

        def share(points: WeightedPoints) -> Array:
            return jnp.sum(points.mass * (points.terms[0] + rule.centre[0]))

        second = Integrand(integrand.chart, terms, jnp.pad(integrand.coefficients, (1, 0)))
        least_panels = jnp.where(above + below == 0, EXTRA_PANELS, EXTRA_PANELS // 4)
        rule = fit_rule(second, least_panels)
        mean = _ratio_of_scales(rule, first) / mass * rule.total(share, True)
        return nan_unless(first.resolved & rule.resolved, mean)

    def moment(self, order: int, f: Callable[[Array], Array] = jnp.asarray) -> Array:
        """The mean of a smooth `f(x)`, or for `order` 2 its variance; NaN if that diverges.

        It is much cheaper than `expect`, since one rule, for `p · radius^order`, serves all powers.
        """
        first, centre = self.rule, jax.lax.stop_gradient(f(self.rule.mode))

        def gaps_at(points: WeightedPoints) -> Array:
            return without_junk(jax.vmap(f)(points.x) - centre, points.mass > 0)

        def magnitudes(points: WeightedPoints) -> Array:
            magnitude = jnp.sum(points.mass * jnp.abs(gaps_at(points)) ** order)
            return jnp.stack([jnp.sum(points.mass), jax.lax.stop_gradient(magnitude)])

        # At this scale the bulk and the tails of `p` weigh about the same in the second rule.
        mass, magnitude = first.total(magnitudes)
        scale = jax.lax.stop_gradient(jnp.where(magnitude > 0, magnitude / mass, 1)) ** (1 / order)

        def terms(x: Array) -> Array:
            radius = jnp.hypot(1, (f(x) - centre) / scale)
            return first.integrand.terms(x).at[-1].add(order * jnp.log(radius))

        def raw_moments(points: WeightedPoints) -> Array:
            gaps = gaps_at(points) / scale
            radii = jnp.hypot(1, gaps)
            powers = [(gaps / radii) ** k * radii ** (k - order) for k in range(1, order + 1)]
            return jnp.sum(points.mass[None] * jnp.stack(powers), axis=1)

        rule = fit_rule(Integrand(first.integrand.chart, terms, first.integrand.coefficients))
        means = _ratio_of_scales(rule, first) / mass * rule.total(raw_moments)
        value = centre + scale * means[0] if order == 1 else scale**2 * (means[1] - means[0] ** 2)
        return nan_unless(first.resolved & rule.resolved, value)

    def draw(self, key: Array) -> Array:
        return draw_from_rule(key, self.rule)


def _ratio_of_scales(rule: Rule, first: Rule) -> Array:
    """`exp` of the gap in `log_scale`, term by term. Any further terms of `rule` come first."""
    gaps = rule.centre[-len(first.centre) :] - first.centre
    return jnp.exp(jnp.sum(first.integrand.coefficients * gaps) + rule.offset - first.offset)


def _log_mass(whole: Integrand, **bound: Array) -> tuple[Array, Array]:
    """The log integral with one bound moved, and whether it is resolved."""
    chart = dataclasses.replace(whole.chart, **bound)
    rule = fit_rule(Integrand(chart, whole.terms, whole.coefficients))
    mass = rule.total(lambda points: jnp.where(rule.resolved, jnp.sum(points.mass), 0))
    return rule.log_scale + jnp.log(jnp.where(rule.resolved, mass, 1)), rule.resolved


def _steep_tail(integrand: Integrand, x: Array, is_lower: Array, total: Array) -> Tails:
    """The tail of a density that falls exponentially, and whether that is right to rounding.

    It serves so far out that the tail is narrower than the floats there can resolve.
    """
    outwards = jnp.where(is_lower, -1, 1).astype(x.dtype)

    def height(x: Array) -> Array:
        return integrand.exponent(integrand.tabulate(x[None]))[0] - total

    def fall(x: Array) -> Array:
        if integrand.discrete:
            return height(x) - height(x + outwards)
        return -jax.jvp(height, (x,), (outwards,))[1]

    x = x + (integrand.discrete & ~is_lower)
    top, rate = height(x), fall(x)
    is_falling = (rate > 0) & (rate < jnp.inf)
    rate = jnp.where(is_falling, rate, 1)
    width = -log1m_exp(-rate) if integrand.discrete else -jnp.log(rate)
    # How much the rate changes over the width of the tail bounds the error in its log.
    reach = jnp.ceil(1 / rate) if integrand.discrete else 1 / rate
    bend = jnp.abs(fall(x + outwards * reach) / rate - 1)
    is_remote = top < -math.log(float(jnp.finfo(x.dtype).max)) / epsilon(x) ** 0.6
    is_steep = is_falling & (bend < epsilon(x) ** 0.6 * -top)
    return top + jnp.where(is_falling, width, 0), is_steep | is_remote
