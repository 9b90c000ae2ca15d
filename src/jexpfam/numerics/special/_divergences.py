"""Bregman divergences of elementary log partitions, accurate for close pairs and for far ones.

Each takes `p` first, as `KL(p ‖ q)` does, and is a sum of terms that are never negative.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._linalg import total
from jexpfam.numerics._sizes import MAX_UNROLLED_SHARES, MAX_UNROLLED_SUM
from jexpfam.numerics.special._elementary import (
    half_deviance,
    is_double,
    log_of_ratio,
    polynomial,
    softplus,
)

# Below this, `eˣ − 1 − x` cancels and a series takes over.
_SERIES_RADIUS = 0.5
# An exponent up to which a sum of exponentials cannot overflow.
_SAFE_EXPONENT = 40.0
# Stirling's remainder `G(y) + ½ log y` for `y ≥ 1`, less a constant, in powers of `2/y − 1` from
# the first on. They integrate a Chebyshev fit to `y³` times its second derivative.
# fmt: off
_REMAINDER_SINGLE = (
    4.07257244e-2, -8.57590709e-4, -1.92398746e-4, 4.99834704e-5, -3.41235756e-6, -2.3562817e-6,
    8.21309976e-7,
)
_REMAINDER_DOUBLE = (
    4.0725690922956368e-2, -8.5755722649824698e-4, -1.9216804436976731e-4,
    4.9753067363884071e-5, -3.833103158845198e-6, -1.9283358822775754e-6, 1.0599773462983478e-6,
    -2.7230444374191399e-7, 6.4188327696553645e-9, 3.5103259092847961e-8, -2.229980169774648e-8,
    8.1835737481521088e-9, -1.3599649011658909e-9, -4.4016951036018091e-10,
    5.9001852208422786e-10, -6.3350738088711105e-10, 4.0973249612935391e-10,
    -9.1376788409963429e-12, -1.1392760640057199e-10, 3.7696466030146214e-11,
)
# fmt: on


def exp_remainder(x: Array) -> Array:
    """`eˣ − 1 − x` within the series' radius."""
    terms = [1 / math.factorial(k) for k in range(2, 16 if is_double(x) else 9)]
    return x * x * polynomial(terms, x)


def of_exp(p: Array, q: Array) -> Array:
    """For `A = e^η`, at any `η < inf`."""
    empty = p == -jnp.inf
    gap = jnp.where(empty | (q == -jnp.inf), 0, q - p)
    close = (jnp.abs(gap) < _SERIES_RADIUS) & ~empty
    series = jnp.exp(p) * exp_remainder(jnp.where(close, gap, 0))
    value = jnp.where(close, series, jnp.exp(q) - jnp.exp(p) * (1 + gap))
    return jnp.where((q == -jnp.inf) & ~empty, jnp.inf, value)


@jax.custom_jvp
def of_log(p: Array, q: Array) -> Array:
    """For `A = −log |η|`: `r − 1 − log r` at `r = q / p`."""
    return half_deviance(jnp.ones_like(p), (q - p) / p, log_of_ratio(p, q))


of_log.defjvps(
    lambda tangent, _, p, q: tangent * ((p - q) / p / p),
    lambda tangent, _, p, q: tangent * ((q - p) / p / q),
)


def _largest(x: Array) -> Array:
    x = jax.lax.stop_gradient(x)
    return functools.reduce(jnp.maximum, x) if len(x) <= MAX_UNROLLED_SUM else jnp.max(x)


def _softmax_terms(p: Array, q: Array) -> tuple[Array, Callable[[], tuple[Array, Array]]]:
    """`log Σ π e^d` for `π = softmax(p)` and `d = q − p` less its mean, and its gradients."""
    top_p, top_q = _largest(p), _largest(q)
    odds = jnp.exp(p - top_p)
    # Measured from the largest logits, so that a near-certain class has a gap of exactly 0.
    gap = jnp.where(p == -jnp.inf, 0, (q - p) - (top_q - top_p))
    mass, drift = total(odds), total(odds * gap)
    excluded = ~jnp.isfinite(drift)
    drift = jnp.where(excluded, 0, drift) / mass
    d = jnp.where(excluded, 0, gap - drift)
    # `odds · e^d` is `exp(q − top_q − drift)`, which is scaled down if it might overflow.
    is_far = -drift > _SAFE_EXPONENT
    tilted = jnp.exp(q - top_q - jnp.where(is_far, 0, drift))
    close = (jnp.abs(d) < _SERIES_RADIUS) & (p > -jnp.inf)
    remainder = exp_remainder(jnp.where(close, d, 0))
    terms = jnp.where(close, odds * remainder, tilted - odds * (1 + d))
    rest = total(jnp.where(is_far, tilted, terms)) / mass
    value = jnp.where(is_far, jnp.log(jnp.where(is_far, rest, 1)) - drift, jnp.log1p(rest))

    def gradients() -> tuple[Array, Array]:
        change = jnp.where(close & ~is_far, odds * (remainder + d - rest), 0) + jnp.where(
            close & ~is_far, 0, tilted - odds * jnp.where(is_far, rest, 1 + rest)
        )
        scale = jnp.where(excluded, 0, 1 / (mass * jnp.where(is_far, rest, 1 + rest)))
        return odds * d * (-1 / mass), change * scale

    return jnp.where(excluded, jnp.inf, value), gradients


@jax.custom_jvp
def of_log_sum_exp(p: Array, q: Array) -> Array:
    """For `A = log Σ e^η`, where entries may be `−inf`."""
    return _softmax_terms(p, q)[0]


@of_log_sum_exp.defjvp
def _of_log_sum_exp_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    value, gradients = _softmax_terms(*primals)
    in_p, in_q = gradients()
    return value, total(in_p * tangents[0]) + total(in_q * tangents[1])


def of_softplus(p: Array, q: Array) -> Array:
    """For `A = log(1 + e^η)`, at any `η` and at `±inf`."""
    flip = p > 0  # works with the rarer outcome, since a chance near 1 has lost its digits
    p, q = jnp.where(flip, -p, p), jnp.where(flip, -q, q)
    odds, certain = jnp.exp(p), p == -jnp.inf
    chance, gap = odds / (1 + odds), jnp.where(certain | jnp.isinf(q), 0, q - p)
    close = (jnp.abs(gap) < _SERIES_RADIUS) & ~certain
    step = jnp.where(close, gap, 0)
    terms = chance * exp_remainder(step - chance * step) + (1 - chance) * exp_remainder(
        -chance * step
    )
    value = jnp.log1p(jnp.where(close, terms, odds))
    value = jnp.where(close, value, softplus(q) - value - chance * gap)
    return jnp.where(jnp.isinf(q) & (q != p), jnp.inf, value)


def _of_excess(p: Array, q: Array, gap: Array) -> Array:
    """For `G(x) = G(x + 1) + (x + 1) log(1 + 1/x) − 1`, the `gamma_excess`. `gap` is `q − p`."""
    at_p, at_q = 1 / (p + 1), 1 / (q + 1)
    step = half_deviance(q + 1, gap / p, jnp.log((q + 1) / q * (p * at_p)))
    leading = half_deviance(jnp.ones_like(p), gap * at_p, jnp.log((p + 1) * at_q)) / 2
    # Horner's rule, for the value and the slope at p and the second divided difference towards q.
    s_p, s_q = 2 * at_p - 1, 2 * at_q - 1
    *coefficients, last = _REMAINDER_DOUBLE if is_double(p) else _REMAINDER_SINGLE
    value, slope, bend = s_p * last + coefficients.pop(), jnp.full_like(p, last), jnp.zeros_like(p)
    for coefficient in [*coefficients[::-1], 0.0]:
        value, slope, bend = value * s_p + coefficient, slope * s_p + value, bend * s_q + slope
    remainder = 2 * (gap * at_p) * (gap * at_q) * at_p * (slope + 2 * at_q * bend)
    return step + leading + remainder


def _change_of_mean(p: Array, q: Array, scale_p: Array, scale_q: Array, scale_gap: Array) -> Array:
    """For `A = a log(a / |b|) − a`, with `a` from `p` to `q`, and `b` between the scales."""
    target = p * (scale_q / scale_p)  # the shape at which q would have the mean of p
    close = jnp.abs(scale_gap) < jnp.abs(scale_p) / 2
    gap = jnp.where(close, p * (scale_gap / scale_p) - (q - p), target - q)
    return half_deviance(q, gap, log_of_ratio(q / scale_q, p / scale_p))


def of_log_gamma_integral(p: Array, q: Array) -> Array:
    """For `A = log Γ(η₁) − η₁ log(−η₂)`."""
    return _of_excess(p[0], q[0], q[0] - p[0]) + _change_of_mean(
        p[0], q[0], p[1], q[1], q[1] - p[1]
    )


def of_log_beta(p: Array, q: Array) -> Array:
    """For `A = Σ log Γ(η) − log Γ(Σ η)`: that of independent gammas, less that of their sum."""
    sums = total(p), total(q), total(q - p)
    is_sum = np.arange(len(p) + 1) == len(p)
    entries = [*map(jnp.append, (p, q, q - p), sums), jnp.asarray(is_sum)]

    def term(p: Array, q: Array, gap: Array, is_sum: Array) -> Array:
        excess = _of_excess(p, q, gap)
        return jnp.where(is_sum, -excess, excess + _change_of_mean(p, q, *sums))

    if len(p) > MAX_UNROLLED_SHARES:
        value = jnp.sum(term(*entries))
    else:  # XLA vectorises the last axis, and with a loop over the entries that is the long batch
        value, _ = jax.lax.scan(lambda so_far, e: (so_far + term(*e), None), 0 * sums[0], entries)
    # Clips rounding at 0. `jnp.maximum` would halve the derivatives where the members are equal.
    return value - jax.lax.stop_gradient(jnp.minimum(value, 0))
