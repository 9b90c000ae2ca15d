"""Divergences between members: KL, and those built on the Jensen gap.

With `η_α = α η_p + (1 − α) η_q` the gap is `J(α) = α A(η_p) + (1 − α) A(η_q) − A(η_α)`, and
`exp(−J) = ∫ p^α q^(1−α)`. It is computed as `α B_A(η_p, η_α) + (1 − α) B_A(η_q, η_α)`, which
inherits the accuracy of the KL divergence.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._duality import diverges, is_excluded, map_means
from jexpfam.core._family import Family
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._domain import can_reach
from jexpfam.core.solvers._moment_matching import match_moments
from jexpfam.numerics._arrays import Data, as_numbers, epsilon, float_dtype, nan_unless, unfused
from jexpfam.numerics._bregman import bregman, finite_difference
from jexpfam.numerics._linalg import total
from jexpfam.numerics._packing import join
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._implicit import only_derivative
from jexpfam.numerics.tracing._double import rounded_once
from jexpfam.numerics.tracing._static import bind

_MAX_CHERNOFF_STEPS = 100


def bregman_divergence(f: Callable[[Array], Array], a: Data, b: Data) -> Array:
    """`B_f(a, b) = f(a) − f(b) − (a − b)·∇f(b)`, for a convex `f`.

    `a` and `b` broadcast. `f` must reduce the trailing axes of one point and keep any batch axes,
    as `lambda v: jnp.sum(v**2, axis=-1)` does; the result has the shape of its output.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.bregman_divergence(lambda v: v @ v, [1.0, 2.0], [0.0, 0.0]))
        5.0
    """
    a, b = as_numbers("a", a), as_numbers("b", b)
    return rounded_once(bind(_bregman_formula, f=f), a, b, like=(a, b))


def _bregman_formula(a: Array, b: Array, f: Callable[[Array], Array]) -> Array:
    dtype = float_dtype(a, b)
    a, b = jnp.broadcast_arrays(jnp.asarray(a, dtype), jnp.asarray(b, dtype))
    value, slope = jax.jvp(f, (b,), (a - b,))
    return f(a) - value - slope


def kl_divergence(family: Family, eta_p: Data, eta_q: Data) -> Array:
    """`KL(p ‖ q) = B_A(η_q, η_p)`, from two of `batch + param_shape` to `batch`.

    It is never negative, and `inf` if `q` rules out an outcome of `p`. It keeps its digits for
    close pairs too, where the terms of the Bregman formula cancel.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.kl_divergence(jef.families.bernoulli(), 0.0, 1e-9))
        1.250000e-19
    """
    return map_examples(unbatched_kl, family, {"eta_p": eta_p, "eta_q": eta_q})


def dual_divergence(family: Family, mu_p: Data, mu_q: Data) -> Array:
    """`B_A*(μ_p, μ_q) = KL(p ‖ q)` in mean parameters, valid on the boundary too.

    With `mu_p = s(y)` it is half the unit deviance of a GLM. Shapes are as in `kl_divergence`.
    """
    return map_means(_dual_divergence, family, {"mu_p": mu_p, "mu_q": mu_q})


def renyi_divergence(family: Family, eta_p: Data, eta_q: Data, alpha: Data) -> Array:
    """`D_α(p ‖ q) = log ∫ p^α q^(1−α) / (α − 1)`, which is `KL(p ‖ q)` at `α = 1`.

    Args:
        family: The family.
        eta_p: Natural parameters, `batch + param_shape`.
        eta_q: Natural parameters, `batch + param_shape`.
        alpha: The order, finite and at least 0, of shape `batch`. The batch axes broadcast.

    Returns:
        Shape `batch`. It is `inf` where the integral diverges, which for `α > 1` happens when
        `α η_p + (1 − α) η_q` leaves the domain.

    Examples:
        >>> import jexpfam as jef
        >>> jef.renyi_divergence(jef.families.exponential(), -1.0, -2.0, [0.5, 1, 2]).tolist()
        [0.117783, 0.306853, inf]
    """
    alpha = ranges.require_unrounded("alpha", alpha, ranges.NON_NEGATIVE)
    return map_examples(_renyi, family, {"eta_p": eta_p, "eta_q": eta_q}, {}, {"alpha": alpha})


def hellinger_distance(family: Family, eta_p: Data, eta_q: Data) -> Array:
    """`H = √(1 − ∫ √(p q))`, from 0 to 1. Shapes are as in `kl_divergence`.

    Like any distance it has a kink at `p = q`, where the gradient is taken to be zero.
    """
    return map_examples(_hellinger, family, {"eta_p": eta_p, "eta_q": eta_q})


def chernoff_information(family: Family, eta_p: Data, eta_q: Data) -> Array:
    """`C = max_α −log ∫ p^α q^(1−α)` over `0 ≤ α ≤ 1`. Shapes are as in `kl_divergence`.

    The error of the best test between `p` and `q` from `N` observations falls as `exp(−N C)`.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.chernoff_information(jef.families.normal_known_scale(1.0), 0.0, 2.0))
        0.5
    """
    return map_examples(_chernoff, family, {"eta_p": eta_p, "eta_q": eta_q})


def unbatched_kl(family: Family, eta_p: Array, eta_q: Array) -> Array:
    """`kl_divergence` for one example."""
    if (formula := family.closed_forms.kl_divergence) is not None:
        value = jnp.asarray(formula(eta_p, eta_q, *family.args), eta_p.dtype)
        # Keeps XLA from fusing this into a later sum, which is slower.
        return unfused(nan_unless(_both_valid(family, eta_p, eta_q), value))
    if (factors := family._traits.factors) is not None:
        return jnp.sum(join(factors.map(unbatched_kl, family.args, eta_p, eta_q)))

    def screen() -> tuple[Array, Array]:
        return _both_valid(family, eta_p, eta_q), _excludes(family, eta_q, eta_p)

    centre = unbatched.member_centre(family, eta_p)
    p, q = (unbatched.shift(family, unbatched.saturate(family, v), centre) for v in (eta_p, eta_q))
    return bregman(lambda eta: unbatched.partition(family, eta), q, p, screen)


def _both_valid(family: Family, eta_p: Array, eta_q: Array) -> Array:
    """Whether two members are in the domain."""
    return unbatched.in_domain(family, eta_p) & unbatched.in_domain(family, eta_q)


def _excludes(family: Family, eta_q: Array, eta_p: Array) -> Array:
    """Whether an infinite entry of `η_q` rules out an outcome that `p` allows."""
    differs = jnp.isinf(eta_q) & (eta_q != eta_p)
    if not unbatched.may_forbid(family, eta_p):
        return total(differs) > 0
    # `p` may rule an entry out by way of others, as a chain does a state that none leads to. Then
    # no reward for that entry, however large, raises `A`.
    rewarded = jnp.where(jnp.isinf(eta_p), eta_p, differs * 1e9).astype(eta_p.dtype)
    is_unmoved = unbatched.partition(*jax.lax.stop_gradient((family, rewarded))) < 1e7
    return jnp.any(differs) & ~is_unmoved


def _dual_divergence(family: Family, mu_p: Array, mu_q: Array, rounding: float) -> Array:
    p, q = (match_moments(family, mu, rounding=rounding) for mu in (mu_p, mu_q))
    infinite = is_excluded(family, q, mu_q, mu_p, rounding) | diverges(family, p, mu_p, rounding)
    feasible = ~jnp.any(jnp.isnan(p.eta) | jnp.isnan(q.eta))
    limit = jnp.where(jnp.all(mu_p == mu_q), 0, jnp.inf).astype(mu_p.dtype)
    return jnp.where(infinite & feasible, limit, unbatched_kl(family, p.eta, q.eta))


def _between(eta_p: Array, eta_q: Array, alpha: Array) -> Array:
    """`η_α`. An outcome that either end rules out stays ruled out."""
    gap = finite_difference(eta_p, eta_q)
    finite = jnp.where(alpha < 0.5, eta_q + alpha * gap, eta_p + (alpha - 1) * gap)
    return jnp.where(jnp.isinf(eta_p), eta_p, jnp.where(jnp.isinf(eta_q), eta_q, finite))


def _overlap(family: Family, eta_p: Array, eta_q: Array, middle: Array) -> Array:
    """Whether `∫ p^α q^(1−α)` is positive and finite."""
    opposed = jnp.any(jnp.isinf(eta_p) & (eta_p == -eta_q))
    return unbatched.in_domain(family, middle) & ~opposed


def _to_ends(family: Family, eta_p: Array, eta_q: Array, middle: Array) -> Array:
    """The pair `B_A(η_p, η_α)`, `B_A(η_q, η_α)`."""
    return jax.vmap(lambda end: unbatched_kl(family, middle, end))(jnp.stack([eta_p, eta_q]))


def _curvature(family: Family, eta: Array, gap: Array) -> Array:
    return total(gap * unbatched.fisher_product(family, unbatched.saturate(family, eta), gap))


def _renyi(family: Family, eta_p: Array, eta_q: Array, alpha: Array) -> Array:
    middle, excluded = _between(eta_p, eta_q, alpha), _excludes(family, eta_q, eta_p)
    finite = _overlap(family, eta_p, eta_q, middle) & ~(excluded & (alpha >= 1))
    finite &= can_reach(family, eta_p, middle, finite & (alpha > 1))
    # The stand-in keeps NaN out of the gradients of infinite results.
    middle = jnp.where(finite, middle, eta_p)
    to_p, to_q = _to_ends(family, eta_p, eta_q, middle)

    # Near α = 1, `to_p / (1 − α)` is 0/0. A one-point rule for its integral form takes over.
    near_one = ((jnp.abs(1 - alpha) < epsilon(alpha) ** 0.5) & ~excluded) | (alpha == 1)
    node = _between(eta_p, eta_q, jnp.where(near_one, (1 + 2 * alpha) / 3, 1))
    limit = (1 - alpha) / 2 * _curvature(family, node, finite_difference(eta_p, eta_q))
    ratio = jnp.where(near_one, limit, to_p / jnp.where(near_one, 1, 1 - alpha))
    valid = _both_valid(family, eta_p, eta_q) & ~jnp.isnan(alpha)
    return nan_unless(valid, jnp.where(finite, to_q + alpha * ratio, jnp.inf))


def _jensen_gap(family: Family, eta_p: Array, eta_q: Array, alpha: Array) -> Array:
    middle = _between(eta_p, eta_q, alpha)
    finite = _overlap(family, eta_p, eta_q, middle)
    to_p, to_q = _to_ends(family, eta_p, eta_q, jnp.where(finite, middle, eta_p))
    return jnp.where(finite, alpha * to_p + (1 - alpha) * to_q, jnp.inf)


def _hellinger(family: Family, eta_p: Array, eta_q: Array) -> Array:
    square = -jnp.expm1(-_jensen_gap(family, eta_p, eta_q, jnp.asarray(0.5, eta_p.dtype)))
    distance = jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
    return nan_unless(_both_valid(family, eta_p, eta_q), distance)


def _chernoff(family: Family, eta_p: Array, eta_q: Array) -> Array:
    alpha, found = _best_order(*jax.lax.stop_gradient((family, eta_p, eta_q)))
    # Second derivatives depend on how the best α moves. A Newton step of size zero carries that.
    middle, gap = _between(eta_p, eta_q, alpha), finite_difference(eta_p, eta_q)
    slope = -jnp.diff(_to_ends(family, eta_p, eta_q, middle))[0]
    curvature = jax.lax.stop_gradient(_curvature(family, middle, gap))
    free = (alpha > 0) & (alpha < 1) & (curvature > np.finfo(alpha.dtype).tiny ** 0.5)
    nudge = jnp.where(free, only_derivative(slope), 0) / jnp.where(free, curvature, 1)
    value = _jensen_gap(family, eta_p, eta_q, alpha + nudge)
    return nan_unless(_both_valid(family, eta_p, eta_q) & (found | jnp.isinf(value)), value)


def _best_order(family: Family, eta_p: Array, eta_q: Array) -> tuple[Array, Array]:
    """Maximise the concave `J(α)` on [0, 1]. With infinite logits the best `α` may be an end."""
    eps, gap = epsilon(eta_p), finite_difference(eta_p, eta_q)

    def evaluate(alpha: Array) -> _newton.Point:
        to_p, to_q = _to_ends(family, eta_p, eta_q, _between(eta_p, eta_q, alpha))
        value = alpha * to_p + (1 - alpha) * to_q
        return _newton.Point(-value, eps**0.5 * value, to_q - to_p)

    def propose(alpha: Array, point: _newton.Point, memory: None) -> _newton.Step:
        curvature = jnp.maximum(_curvature(family, _between(eta_p, eta_q, alpha), gap), 0)
        newton = jnp.where(point.gradient == 0, 0, -point.gradient / curvature)
        step = jnp.clip(alpha + newton, 0, 1) - alpha
        slope = step * point.gradient
        return _newton.Step(step, slope, jnp.ones_like(step), -slope <= -eps * point.value, memory)

    start = jnp.asarray(0.5, eta_p.dtype)
    solution = _newton.minimize(evaluate, propose, start, None, _MAX_CHERNOFF_STEPS)
    return solution.x, solution.step.done | solution.stalled
