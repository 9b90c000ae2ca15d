"""Divergences built on the Jensen gap `J(α) = α A(η_p) + (1 − α) A(η_q) − A(η_α)`.

Here `η_α = α η_p + (1 − α) η_q`, and `exp(−J) = ∫ p^α q^(1−α)`. The gap is computed as
`α B_A(η_p, η_α) + (1 − α) B_A(η_q, η_α)`, which inherits the accuracy of the KL divergence.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._divergences import both_valid, excludes, unbatched_kl
from jexpfam.core._family import Family
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._domain import can_reach
from jexpfam.numerics._arrays import Data, epsilon, nan_unless
from jexpfam.numerics._bregman import finite_difference
from jexpfam.numerics._linalg import total
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._implicit import only_derivative

_MAX_CHERNOFF_STEPS = 100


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
    alpha = ranges.require("alpha", alpha, ranges.NON_NEGATIVE)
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
    middle, excluded = _between(eta_p, eta_q, alpha), excludes(eta_q, eta_p)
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
    valid = both_valid(family, eta_p, eta_q) & ~jnp.isnan(alpha)
    return nan_unless(valid, jnp.where(finite, to_q + alpha * ratio, jnp.inf))


def _jensen_gap(family: Family, eta_p: Array, eta_q: Array, alpha: Array) -> Array:
    middle = _between(eta_p, eta_q, alpha)
    finite = _overlap(family, eta_p, eta_q, middle)
    to_p, to_q = _to_ends(family, eta_p, eta_q, jnp.where(finite, middle, eta_p))
    return jnp.where(finite, alpha * to_p + (1 - alpha) * to_q, jnp.inf)


def _hellinger(family: Family, eta_p: Array, eta_q: Array) -> Array:
    square = -jnp.expm1(-_jensen_gap(family, eta_p, eta_q, jnp.asarray(0.5, eta_p.dtype)))
    distance = jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
    return nan_unless(both_valid(family, eta_p, eta_q), distance)


def _chernoff(family: Family, eta_p: Array, eta_q: Array) -> Array:
    alpha, found = _best_order(*jax.lax.stop_gradient((family, eta_p, eta_q)))
    # Second derivatives need that of the best α. A Newton step has it, and is zero at the optimum.
    middle, gap = _between(eta_p, eta_q, alpha), finite_difference(eta_p, eta_q)
    slope = -jnp.diff(_to_ends(family, eta_p, eta_q, middle))[0]
    curvature = jax.lax.stop_gradient(_curvature(family, middle, gap))
    free = (alpha > 0) & (alpha < 1) & (curvature > np.finfo(alpha.dtype).tiny ** 0.5)
    nudge = jnp.where(free, only_derivative(slope), 0) / jnp.where(free, curvature, 1)
    value = _jensen_gap(family, eta_p, eta_q, alpha + nudge)
    return nan_unless(both_valid(family, eta_p, eta_q) & (found | jnp.isinf(value)), value)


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
