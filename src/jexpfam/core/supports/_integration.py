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

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """The mean of `f(x)`. It need not be finite at a point with no probability."""
        values = jax.vmap(f)(self.points)
        probs = jnp.expand_dims(jnp.exp(self.log_probs()), range(1, values.ndim))
        return jnp.sum(probs * without_junk(values, probs > 0), axis=0)

    def moment(self, order: int, f: Callable[[Array], Array] = jnp.asarray) -> Array:
        """The mean of `f(x)`, or for `order` 2 its variance."""
        mean = self.expect(f)
        if order == 1:
            return mean
        return self.expect(lambda x: jnp.real((f(x) - mean) * jnp.conj(f(x) - mean)))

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

    def expect(self, f: Callable[[Array], Array], is_smooth: bool = False) -> Array:
        """The mean of a real `f(x)`, with a rule for each of its entries; NaN if that diverges."""
        shape = jax.eval_shape(f, self.rule.mode).shape
        if not shape:
            return self._expect_scalar(f, is_smooth)
        of_entry = jax.vmap(
            lambda index: self._expect_scalar(lambda x: f(x).ravel()[index], is_smooth)
        )
        return of_entry(jnp.arange(math.prod(shape))).reshape(shape)

    def _expect_scalar(self, f: Callable[[Array], Array], is_smooth: bool) -> Array:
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
        rule = fit_rule(second, None if is_smooth else least_panels)
        shift = jnp.sum(integrand.coefficients * (rule.centre[1:] - first.centre))
        mean = jnp.exp(shift + rule.offset - first.offset) / mass * rule.total(share, True)
        return nan_unless(first.resolved & rule.resolved, mean)

    def moment(self, order: int, f: Callable[[Array], Array] = jnp.asarray) -> Array:
        """The mean of `f(x)`, or for `order` 2 its variance; NaN if that diverges."""
        centre = jax.lax.stop_gradient(f(self.rule.mode))
        if order == 1:
            return centre + self.expect(lambda x: f(x) - centre, is_smooth=True)
        shift, square = self.expect(
            lambda x: jnp.stack([gap := f(x) - centre, gap**2]), is_smooth=True
        )
        return square - shift**2

    def draw(self, key: Array) -> Array:
        return draw_from_rule(key, self.rule)
