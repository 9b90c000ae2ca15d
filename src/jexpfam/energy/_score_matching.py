"""Score matching, for continuous data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._hooks import Function
from jexpfam.core.supports._entrywise import Support
from jexpfam.energy._local_fit import LocalEstimate, Method, fit_locally
from jexpfam.numerics._arrays import Data, epsilon
from jexpfam.numerics.tracing._lanes import compute_where

# The search for a kink tries at least so many lines, and so many along each entry.
_LEAST_LINES, _LINES_PER_ENTRY, _NUM_HALVINGS = 64, 4, 40


def score_matching(
    statistic: Function,
    x: Data,
    support: Support,
    log_base_measure: Function | None = None,
    *,
    weights: Data | None = None,
) -> LocalEstimate:
    """Fit `p ∝ exp(η·s(x) + M(x))` to continuous data by one linear solve, with no log partition.

    It minimises the mean of `½‖∇ log p‖² + Δ log p` (Hyvärinen, 2005). On the half-line, an
    interval and the simplex the derivatives are in the logs or the logits of `x`, which weights
    them down at the boundary and so leaves no bias. On the sphere they are along it.

    Args:
        statistic: `s(x)`, as for a `Family`, with two derivatives and at most 8,192 entries.
        x: Observations along the first axis.
        support: `real()`, `positive()` or an `interval` for each entry; `simplex()`; `sphere()`.
        log_base_measure: `M(x)`, or `None` for 0.
        weights: Shape `(N,)`; they count as repeated rows.

    Examples:
        >>> import jexpfam as jef
        >>> x = [1.0, 2.0, 3.0, 6.0]  # with a mean of 3 and a variance of 3.5
        >>> normal = jef.energy.score_matching(lambda x: [x, x**2], x, jef.supports.real())
        >>> (7 * normal.natural_params).round(9).tolist()
        [6.0, -1.0]
    """
    return fit_locally(_METHOD, statistic, x, support, log_base_measure, weights)


def _expansion(support: Support, terms: Function, x: Array, entry: Array, z: Array) -> Array:
    """The terms and their first two derivatives, as one entry moves."""
    axis = (jnp.arange(x.size) == entry).reshape(x.shape).astype(x.dtype)

    def along(z: Array) -> Array:
        moved, log_volume = support._moved(x, z * axis)
        return terms(moved).at[-1].add(log_volume)

    one = jnp.ones_like(z)
    (value, slope), (_, curvature) = jax.jvp(lambda z: jax.jvp(along, (z,), (one,)), (z,), (one,))
    return jnp.stack([value, slope, curvature])


def _derivatives(support: Support, terms: Function, x: Array, entry: Array) -> Array:
    def beside() -> Array:
        size, limits = jnp.abs(x.ravel()[entry]), jnp.finfo(x.dtype)
        z = limits.eps**0.75 * jnp.minimum(size, limits.eps**-0.25) + limits.tiny**0.25
        return _expansion(support, terms, x, entry, z)[1:]

    # Autodiff can fail at single points, as for `x ** jnp.arange(3)` at zero.
    found = _expansion(support, terms, x, entry, jnp.zeros((), x.dtype))[1:]
    is_lost = jnp.isnan(found)
    return jnp.where(is_lost, compute_where(jnp.any(is_lost), beside, found), found)


def _loss(derivatives: Array) -> Array:
    return derivatives[0] ** 2 / 2 + derivatives[1]


def _is_smooth(terms: Function, x: Array, curvature: Array, support: Support) -> Array:
    """Autodiff misses the spike in a derivative at a jump or a kink, which would bias the fit.

    So one mixture of the terms is searched for either, on lines through some rows.
    """
    size, zero = x[0].size, jnp.zeros((), x.dtype)
    lines = np.arange(max(_LEAST_LINES, _LINES_PER_ENTRY * size), dtype=np.int32)
    rows = x[np.random.default_rng(0).integers(len(x), size=len(lines))]
    spreads, signs = jnp.std(rows, axis=0).ravel(), np.cos(np.arange(len(curvature)), dtype=x.dtype)

    def is_rough(line: tuple[Array, Array]) -> Array:
        row, entry = line
        # The line reaches about one deviation each way, over which each term changes by about 1.
        _, speeds, _ = _expansion(support, lambda x: jnp.pad(x.ravel(), (0, 1)), row, entry, zero)
        reach = jnp.minimum(spreads[entry] / jnp.abs(speeds[entry]), 2 + spreads[entry])
        mix = jnp.append(signs * jnp.where(curvature > 0, curvature**-0.5 / reach, 1), 1)
        weights = jnp.stack([mix, mix * reach, mix * reach**2])
        along = functools.partial(_expansion, support, terms, row, entry)
        return _has_break(lambda t: weights * along(reach * t), zero)

    return ~jnp.any(jax.lax.map(is_rough, (rows, lines % size), batch_size=_LEAST_LINES))


def _has_break(expansion: Function, centre: Array) -> Array:
    """Whether a sum jumps or has a kink within 1 of `centre`.

    `expansion(t)` gives the terms and their two derivatives. Bisection closes in on any change of
    the value or the slope that the trapezoid rule on the next derivative does not account for.
    """

    def halve(step: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        middle, width, _ = state
        table = jax.vmap(expansion)(middle + width * np.array([-1, 0, 1], centre.dtype))
        orders = jnp.sum(table, axis=2)  # a value, a slope and a curvature for each point
        expected = width * (orders[1:, 1:] + orders[:-1, 1:]) / 2
        missed = jnp.sum(jnp.abs(jnp.diff(orders[:, :2], axis=0) - expected), axis=1)
        missed /= 1 + epsilon(centre) ** 0.5 * jnp.sum(jnp.abs(table[1, 0])) + jnp.abs(orders[1, 1])
        towards_worse = jnp.where(missed[1] > missed[0], width, -width) / 2
        return middle + towards_worse, width / 2, missed.max()

    start = centre, jnp.ones_like(centre), jnp.zeros_like(centre)
    return jax.lax.fori_loop(0, _NUM_HALVINGS, halve, start)[2] > epsilon(centre) ** 0.25


_METHOD = Method(
    "score_matching", _derivatives, _loss, True, lambda support, x: support.contains(x), _is_smooth
)
