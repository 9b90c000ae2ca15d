"""The distribution function of a scalar observation, its tails and its quantiles."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._expectations import density_of
from jexpfam.core._family import Family
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.supports._entrywise import Support, real
from jexpfam.numerics._arrays import FOR_SINGLE, Data, epsilon, nan_unless, result_type, to_single
from jexpfam.numerics.solvers._implicit import implicit_root
from jexpfam.numerics.special._tails import Tails
from jexpfam.numerics.tracing._static import bind


def cdf(family: Family, eta: Data, x: Data) -> Array:
    """`P(X ≤ x)` for a scalar observation, and any real `x`.

    A family without a formula must name its support, over which the density is then summed or
    integrated. The result is differentiable in `eta`, and NaN outside the domain.

    Args:
        family: The family.
        eta: Natural parameters, `batch + param_shape`.
        x: Shape `batch`, which the result has too. The batch axes broadcast.

    Examples:
        >>> import jexpfam as jef
        >>> jef.cdf(jef.families.poisson(), 0.0, [-1, 0, 1.5]).tolist()
        [0.0, 0.367879, 0.735759]
    """
    return map_examples(_cdf, family, {"eta": eta}, scalars={"x": x}, always_double=True)


def log_cdf(family: Family, eta: Data, x: Data) -> Array:
    """`log P(X ≤ x)`, which keeps its digits far into both tails. Shapes are as in `cdf`."""
    return map_examples(
        bind(_log_tail, side=0), family, {"eta": eta}, scalars={"x": x}, always_double=True
    )


def log_survival(family: Family, eta: Data, x: Data) -> Array:
    """`log P(X > x)`, the log-likelihood of a value censored at `x`. Shapes are as in `cdf`.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.log_survival(jef.families.normal(), [0.0, -0.5], 100.0))
        -5005.524
    """
    return map_examples(
        bind(_log_tail, side=1), family, {"eta": eta}, scalars={"x": x}, always_double=True
    )


def quantile(family: Family, eta: Data, p: Data) -> Array:
    """The least `x` with `P(X ≤ x) ≥ p`, as a float. Shapes are as in `cdf`.

    0 and 1 give the ends of the support. For a continuous family the result is differentiable in
    `eta` and `p`. A `p` that is no probability raises outside `jit`, and gives NaN inside.

    Examples:
        >>> import jexpfam as jef
        >>> jef.quantile(jef.families.normal(), [0.0, -0.5], [0.025, 1.0]).tolist()
        [-1.959964, inf]
    """
    p = ranges.require_unrounded("p", p, ranges.PROBABILITY)
    return map_examples(_quantile, family, {"eta": eta}, scalars={"p": p}, always_double=True)


def _log_tail(family: Family, eta: Array, x: Array, side: int) -> Array:
    return cumulative(family, eta).log_tails(x)[side]


def _cdf(family: Family, eta: Array, x: Array) -> Array:
    return jnp.exp(_log_tail(family, eta, x, 0))


def _quantile(family: Family, eta: Array, p: Array) -> Array:
    return cumulative(family, eta).quantile(p)


class Cumulative(NamedTuple):
    """A distribution on the line.

    Attributes:
        tails: From any `x` to `log P(X ≤ x)` and `log P(X > x)`. Where the outer one is not known
            it is NaN, and the other is 0.
        low: The lower end of the support.
        high: The upper end.
        is_discrete: Whether the tails are steps.
        is_valid: Whether the parameters are.
    """

    tails: Callable[[Array], Tails]
    low: Any
    high: Any
    is_discrete: bool
    is_valid: Array

    def log_tails(self, x: Array) -> Tails:
        """`tails`, but NaN for invalid parameters, or if either is not known."""
        lower, upper = self.tails(x)
        return nan_unless(self.is_valid & ~jnp.isnan(x) & ~jnp.isnan(lower + upper), (lower, upper))

    def quantile(self, p: Array) -> Array:
        """The least `x` with `P(X ≤ x) ≥ p`, differentiable if the distribution is continuous."""
        is_inner, is_lower = (p > 0) & (p < 1), p <= 0.5
        share = jnp.where(is_inner, jnp.where(is_lower, p, 1 - p), 0.5)
        level = jnp.log(share)
        if self.is_discrete:  # a `p` that is a rounded value of the cdf gives that step
            is_single = FOR_SINGLE.value & (to_single(p) == p)
            eps = jnp.where(is_single, result_type(p).eps, epsilon(p)).astype(p.dtype)
            slack = jnp.where(is_lower, 0, eps / 4 / share) + eps**0.8 * (1 - level)
            level += jnp.where(is_lower, -slack, jnp.log1p(slack))

        def excess(tails: Tails) -> Array:
            return jnp.where(is_lower, tails[0] - level, level - tails[1])

        def is_reached(x: Array) -> tuple[Array, Array]:
            lower, upper = tails = jax.lax.stop_gradient(self.tails(x))
            is_sure = ~jnp.isnan(lower + upper)
            return jnp.where(is_sure, excess(tails) >= 0, jnp.isnan(upper)), is_sure

        x = _least_float(is_reached, p.dtype)
        if not self.is_discrete:
            x = implicit_root(lambda x: excess(self.tails(x)), x, _divide)
        end = jnp.where(is_lower, self.low, self.high).astype(p.dtype)
        return nan_unless(self.is_valid & (p >= 0) & (p <= 1), jnp.where(is_inner, x, end))


def cumulative(family: Family, eta: Array) -> Cumulative:
    """The member `eta`, by the family's formula or else from its support."""
    ends_of(family)  # which refuses observations that have no order
    support = unbatched.known_support(family) or real()
    return on_the_line(_inner_tails(family, eta), support, unbatched.in_domain(family, eta))


def on_the_line(inner: Callable[[Array], Tails], support: Support, is_valid: Array) -> Cumulative:
    """Extend tails that are written for points of the support below its upper end."""
    low, high = support._ends()  # type: ignore[misc]

    def tails(x: Array) -> Tails:
        x = jnp.floor(x) if support.holds_integers else support._repair(x, 0.0)
        below, above = (x < low) if support.is_discrete else (x <= low), x >= high
        # The stand-in keeps NaN out of the gradients of points that are off the support.
        lower, upper = inner(jnp.where(below | above | jnp.isnan(x), support.member(x), x))
        below |= x == -jnp.inf
        return (
            jnp.where(below, -jnp.inf, jnp.where(above, 0, lower)).astype(x.dtype),
            jnp.where(below, 0, jnp.where(above, -jnp.inf, upper)).astype(x.dtype),
        )

    return Cumulative(tails, low, high, support.is_discrete, is_valid)


def ends_of(family: Family) -> tuple[Any, Any]:
    """The ends of a family's support, or an error if its observations have no order."""
    support = unbatched.support_of(family)
    ends = (-math.inf, math.inf) if support is None else support._ends()
    if family.event_shape or ends is None:
        kind = f"have shape {family.event_shape}" if family.event_shape else f"lie on {support}"
        raise ValueError(
            f"Tails, quantiles and truncation need real scalar observations, but those of the "
            f"{family.name} family {kind}. For independent entries, use the family of one entry."
        )
    return ends


def _inner_tails(family: Family, eta: Array) -> Callable[[Array], Tails]:
    if (formula := family.closed_forms.log_tails) is not None:
        return lambda x: formula(eta, x, *family.args)
    field = "`closed_forms=jexpfam.ClosedForms(log_tails=...)`"
    return density_of(family, eta, "A tail needs a sum or an integral", field).log_tails


def _divide(product: Callable[[Array], Array], value: Array) -> Array:
    slope = product(jnp.ones_like(value))
    return jnp.where(slope > 0, value / jnp.where(slope > 0, slope, 1), 0)


def _least_float(test: Callable[[Array], tuple[Array, Array]], dtype: Any) -> Array:
    """The least float at which a rising predicate holds. Bisecting the bits needs no bracket.

    `test(x)` gives the predicate and whether it is sure. The result is NaN unless it is sure on
    both sides of the answer.
    """
    bits = 8 * np.dtype(dtype).itemsize
    integer = np.dtype(f"int{bits}")

    def as_float(rank: Array) -> Array:
        size = jax.lax.bitcast_convert_type(jnp.abs(rank), dtype)
        return jnp.where(size < jnp.finfo(dtype).tiny, 0, jnp.where(rank < 0, -size, size))

    def halve(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, low_is_sure, high_is_sure = state
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        holds, is_sure = test(as_float(middle))
        return (
            jnp.where(holds, low, middle),
            jnp.where(holds, middle, high),
            jnp.where(holds, low_is_sure, is_sure),
            jnp.where(holds, is_sure, high_is_sure),
        )

    infinity, yes = np.array(np.inf, dtype).view(integer), jnp.asarray(True)
    start = jnp.asarray(-infinity), jnp.asarray(infinity), yes, yes
    _, high, low_is_sure, high_is_sure = jax.lax.fori_loop(0, bits, halve, start)
    return jnp.where(low_is_sure & high_is_sure, as_float(high), jnp.nan)
