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
from jexpfam.numerics._arrays import cast, nan_unless
from jexpfam.numerics._linalg import inner
from jexpfam.numerics._packing import join
from jexpfam.numerics._sizes import MAX_ENUMERATED
from jexpfam.numerics.quadrature._charts import Chart, IntegerChart, IntervalChart
from jexpfam.numerics.quadrature._draws import choose, draw_from_rule
from jexpfam.numerics.quadrature._integrand import Integrand
from jexpfam.numerics.quadrature._rule import Rule, WeightedPoints, fit_rule
from jexpfam.numerics.quadrature._smooth import Grid, log_integral, smooth_grid
from jexpfam.numerics.special._elementary import log_sum_exp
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

    def log_partition(self) -> Array:
        return log_sum_exp(self.logits)

    def log_probs(self) -> Array:
        # Subtracting the largest first keeps the digits of a near-certain outcome.
        shifted = self.logits - self.logits[jnp.argmax(self.logits)]
        return shifted - log_sum_exp(shifted)

    def entropy(self) -> Array:
        log_probs = self.log_probs()
        return -inner(jnp.exp(log_probs), log_probs)

    def moment(self, order: int, f: Callable[[Array], Array] = jnp.asarray) -> Array:
        """The mean of `f(x)`, or for `order` 2 its variance."""
        values = jax.vmap(f)(self.points)
        probs = jnp.expand_dims(jnp.exp(self.log_probs()), range(1, values.ndim))
        mean = jnp.sum(probs * values, axis=0)
        gaps = values - mean[None]
        return mean if order == 1 else jnp.sum(probs * jnp.real(gaps * jnp.conj(gaps)), axis=0)

    def draw(self, key: Array) -> Array:
        probs = jnp.exp(self.log_probs())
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

    def moment(self, order: int, f: Callable[[Array], Array] = jnp.asarray) -> Array:
        """The mean of `f(x)`, or for `order` 2 its variance; NaN if that diverges.

        The tails of `|f(x)|^order p(x)` reach farther than those of `p`. So a second rule is fitted
        to `p` times a factor that grows as fast, and its weights are divided by that factor.
        """
        first, centre = self.rule, f(self.rule.mode)
        least = 1.0 if first.integrand.discrete else float(jnp.finfo(first.mode.dtype).tiny) ** 0.5

        def log_distance(points: WeightedPoints) -> Array:
            gaps = jnp.where(points.mass > 0, jnp.abs(jax.vmap(f)(points.x) - centre), 0)
            masses = jnp.where(gaps > 0, points.mass, 0)
            return jnp.stack([jnp.sum(masses), jnp.sum(masses * jnp.log(gaps + least))])

        # The geometric mean of the distance is a scale even where no moment is finite.
        mass, log_sum = jax.lax.stop_gradient(first.total(log_distance))
        scale = jnp.exp(jnp.where(mass > 0, log_sum / mass, 0))

        def scaled_gap(x: Array) -> Array:
            return (f(x) - centre) / scale

        def terms(x: Array) -> Array:
            return first.integrand.terms(x).at[-1].add(order * jnp.log(jnp.hypot(1, scaled_gap(x))))

        def raw_moments(points: WeightedPoints) -> Array:
            gap = jnp.where(points.mass > 0, jax.vmap(scaled_gap)(points.x), 0)
            radius = jnp.hypot(1, gap)
            powers = [(gap / radius) ** k * radius ** (k - order) for k in range(order + 1)]
            return jnp.sum(points.mass[None] * jnp.stack(powers), axis=1)

        rule = fit_rule(Integrand(first.integrand.chart, terms, first.integrand.coefficients))
        sums = rule.total(raw_moments)
        shift, square = sums[1] / sums[0], sums[-1] / sums[0]
        value = centre + scale * shift if order == 1 else scale**2 * (square - shift**2)
        return nan_unless(first.resolved & rule.resolved, value)

    def draw(self, key: Array) -> Array:
        return draw_from_rule(key, self.rule)
