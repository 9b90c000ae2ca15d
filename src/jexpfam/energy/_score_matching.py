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


def _derivatives(
    terms: Function, support: Support, x: Array, entry: Array, z: Array | float = 0.0
) -> Array:
    """The first two derivatives of the terms, as one entry moves."""
    axis = (jnp.arange(x.size) == entry).reshape(x.shape).astype(x.dtype)

    def along(z: Array) -> Array:
        moved, log_volume = support._moved(x, z * axis)
        return terms(moved).at[-1].add(log_volume)

    def slope(z: Array) -> Array:
        return jax.jvp(along, (z,), (jnp.ones_like(z),))[1]

    z = jnp.asarray(z, x.dtype)
    return jnp.stack(jax.jvp(slope, (z,), (jnp.ones_like(z),)))


def _loss(derivatives: Array) -> Array:
    return derivatives[0] ** 2 / 2 + derivatives[1]


def _has_no_kink(terms: Function, x: Array, scales: Array, support: Support) -> Array:
    """Autodiff misses the spike in the second derivative at a kink, which would bias the fit.

    On lines through some rows, this closes in on any change of slope that the curvature does not
    account for.
    """
    size = x[0].size
    lines = np.arange(max(_LEAST_LINES, _LINES_PER_ENTRY * size), dtype=np.int32)
    rows = x[np.random.default_rng(0).integers(len(x), size=len(lines))]
    spreads = jnp.std(rows, axis=0).ravel()
    mix = jnp.append(scales * np.cos(np.arange(len(scales))), 1).astype(x.dtype)

    def has_kink(line: tuple[Array, Array]) -> Array:
        row, entry = line

        def halve(step: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            middle, width, _ = state
            points = middle + width * np.array([-1, 0, 1], x.dtype)
            table = jax.vmap(functools.partial(_derivatives, terms, support, row, entry))(points)
            slopes, curvatures = jnp.sum(table * mix[None, None], axis=2).T
            missed = jnp.abs(jnp.diff(slopes) - width * (curvatures[:-1] + curvatures[1:]) / 2)
            middle += jnp.where(missed[1] > missed[0], width, -width) / 2
            return middle, width / 2, jnp.max(missed) / (1 + jnp.max(jnp.abs(slopes)))

        # The line reaches about one deviation of the entry each way.
        speed = _derivatives(lambda x: jnp.pad(x.ravel(), (0, 1)), support, row, entry)[0, entry]
        reach, zero = jnp.minimum(spreads[entry] / jnp.abs(speed), 2 + spreads[entry]), 0 * speed
        missed = jax.lax.fori_loop(0, _NUM_HALVINGS, halve, (zero, reach, zero))[2]
        return missed > epsilon(x) ** 0.25

    return ~jnp.any(jax.lax.map(has_kink, (rows, lines % size), batch_size=_LEAST_LINES))


_METHOD = Method(
    "score_matching",
    _derivatives,
    _loss,
    True,
    lambda support, x: support.contains(x),
    _has_no_kink,
)
