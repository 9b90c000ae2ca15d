"""Elementary special functions whose values and derivatives hold at the extremes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._linalg import inner
from jexpfam.numerics._sizes import MAX_UNROLLED_LOGITS

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
# Where |(m − a)/(m + a)| is below this, `a log(a/m) + m − a` cancels and a series takes over.
_SERIES_RADIUS = 0.25


def is_double(x: Array) -> bool:
    """Whether series for `x` need their long form."""
    return jnp.result_type(x) == jnp.float64


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """`Σ c_k x^k`, written out so that it fuses with the code around it."""
    return _horner(tuple(coefficients), x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _horner(coefficients: tuple[float, ...], x: Array) -> Array:
    value = jnp.full_like(x, coefficients[-1] if coefficients else 0)
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


@_horner.defjvp
def _horner_jvp(
    coefficients: tuple[float, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # Differentiating the steps one by one gives a program that takes minutes to compile at order 3.
    slopes = tuple(k * c for k, c in enumerate(coefficients))[1:]
    return _horner(coefficients, *primals), _horner(slopes, *primals) * tangents[0]


def softplus(x: Array) -> Array:
    """`log(1 + eˣ)`, with every derivative right at 0 and in both tails."""
    positive = x > 0
    return jnp.where(positive, x, 0) + jnp.log1p(jnp.exp(jnp.where(positive, -x, x)))


def sigmoid(x: Array) -> Array:
    """`1 / (1 + e⁻ˣ)`, whose derivatives keep their digits where it rounds to 1."""
    positive = x > 0
    odds = jnp.exp(jnp.where(positive, -x, x))
    lesser = odds / (1 + odds)
    return jnp.where(positive, 1 - lesser, lesser)


def logit(p: Array) -> Array:
    """`log(p / (1 − p))`, to full relative precision near one half too."""
    central = (p > 0.25) & (p < 0.75)
    middle = jnp.where(central, p, 0.5)
    return jnp.where(central, jnp.log1p((2 * middle - 1) / (1 - middle)), jnp.log(p / (1 - p)))


def log_sum_exp(x: Array) -> Array:
    """`log Σ eˣ` of a vector, with a Hessian that stays semidefinite at any gap."""
    largest, excess = split_log_sum_exp(x)
    return largest + excess


@jax.custom_jvp
def split_log_sum_exp(x: Array) -> tuple[Array, Array]:
    """The largest entry, and `log Σ eˣ` less that entry. Differentiate only their sum."""
    if not 1 < len(x) <= MAX_UNROLLED_LOGITS:
        return _split_by_reductions(x)
    (largest, *logits), others = x, []
    for value in logits:
        overtakes = value > largest
        others.append(jnp.where(overtakes, largest, value))
        largest = jnp.where(overtakes, value, largest)
    return largest, jnp.log1p(sum(jnp.exp(other - largest) for other in others))


def _marked_odds(x: Array, largest: Array) -> Array:
    """`exp(x − largest)`, negated at the largest entries. The sign saves an array of flags."""
    odds = jnp.exp(x - largest)
    return jnp.where(x == largest, -odds, odds)


@jax.custom_jvp
def _split_by_reductions(x: Array) -> tuple[Array, Array]:
    largest = jnp.max(x)
    marked = _marked_odds(x, largest)
    rest = jnp.sum(marked + jnp.abs(marked)) / 2
    ties = jnp.round(rest - jnp.sum(marked))
    return largest, jnp.log1p(rest + (ties - 1))


@_split_by_reductions.defjvp
def _split_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    """Credits a dominant entry's change to `largest`, so that no term is `1 − p` for `p ≈ 1`."""
    (x,), (change,) = primals, tangents
    largest, excess = _split_by_reductions(x)
    marked = _marked_odds(x, largest)
    is_dominant = (marked < 0) & (excess < 0.5)
    pivot = jnp.sum(jnp.where(is_dominant, change, 0))
    others = jnp.sum(jnp.where(marked < 0, jnp.where(is_dominant, 0, -marked), marked) * change)
    return (largest, excess), (pivot, jnp.exp(-excess) * others + jnp.expm1(-excess) * pivot)


split_log_sum_exp.defjvp(_split_jvp)


def log_softmax(x: Array) -> Array:
    """`x − log Σ eˣ`, to full relative precision for a near-certain entry too."""
    largest, excess = split_log_sum_exp(x)
    return below_largest(x, largest, excess) - excess


@jax.custom_jvp
def entry(x: Array, index: Array) -> Array:
    """`x[index]`. For a short vector its gradient is a mask, since XLA cannot fuse a scatter."""
    return x[index]


@entry.defjvp
def _entry_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    (x, index), change = primals, tangents[0]
    if len(x) > MAX_UNROLLED_LOGITS:
        return x[index], change[index]
    return x[index], jnp.sum(jnp.where(jnp.arange(len(x), dtype=index.dtype) == index, change, 0))


def softmax_entropy(x: Array) -> Array:
    """`−Σ p log p` for the probabilities whose logits are `x`."""
    largest, excess = split_log_sum_exp(x)

    def term(logits: Array) -> Array:
        log_probs = below_largest(logits, largest, excess) - excess
        return -inner(jnp.exp(log_probs), log_probs)

    return sum(map(term, x[1:]), term(x[0])) if len(x) <= MAX_UNROLLED_LOGITS else term(x)


def below_largest(x: Array, largest: Array, excess: Array) -> Array:
    """`x − largest`, but a constant 0 for a dominant entry, whose derivatives would cancel."""
    return jnp.where((x == largest) & (excess < 0.5), 0, x - largest)


def log_of_ratio(a: Array, b: Array | float) -> Array:
    """`log(a / b)` for numbers of one sign, even if the ratio is beyond the floats."""
    octaves = jnp.finfo(a.dtype).maxexp * 3 // 4
    huge, log_huge, one = np.array([2.0**octaves, octaves * math.log(2), 1], a.dtype)
    above, below = jnp.abs(a) > huge * jnp.abs(b), huge * jnp.abs(a) < jnp.abs(b)
    scale = jnp.where(above, 1 / huge, jnp.where(below, huge, one))
    return jnp.log(a * scale / b) + jnp.where(above, log_huge, jnp.where(below, -log_huge, 0 * one))


def log1m_exp(x: Array) -> Array:
    """`log(1 − eˣ)` for `x < 0`."""
    near = x > -math.log(2)
    close, far = jnp.where(near, x, -1), jnp.where(near, -1, x)
    # The second derivative of `log` divides by a square, so a tiny argument is scaled up first.
    root = float(jnp.finfo(close.dtype).tiny) ** 0.5
    is_tiny = close > -root
    logarithm = jnp.log(-jnp.expm1(close) * jnp.where(is_tiny, 1 / root, 1))
    logarithm += jnp.where(is_tiny, math.log(root), 0)
    return jnp.where(near, logarithm, jnp.log1p(-jnp.exp(far)))


def log1p_minus_x(x: Array) -> Array:
    """`log(1 + x) − x`, to full relative precision near 0."""
    return -half_deviance(jnp.ones_like(x), x, -jnp.log1p(x))


@jax.jit  # so that it is traced once for all its uses
def half_deviance(count: Array, gap: Array, log_ratio: Array) -> Array:
    """`a log(a/m) + m − a` for a count `a ≥ 0` and a mean `m`, with no cancellation when close.

    The caller passes `m − a` and `log(a/m)`, which it can often form better than `m` itself. The
    latter is ignored where the count is zero.
    """
    both = 2 * count + gap
    close = jnp.abs(gap) < _SERIES_RADIUS * both
    small_gap = jnp.where(close, gap, 0)
    v = small_gap / jnp.where(close, both, 1)
    # log(m/a) = 2 atanh v. Its first term nearly cancels m − a, so the two are merged.
    odd_terms = polynomial([1 / (2 * k + 3) for k in range(13 if is_double(v) else 6)], v * v)
    series = v * (small_gap - 2 * count * v * v * odd_terms)
    return jnp.where(close, series, count * jnp.where(count == 0, 0, log_ratio) + gap)


def log_or_zero(x: Array) -> Array:
    """`log x`, but 0 at 0: for a factor that the caller multiplies by zero there."""
    return jnp.log(jnp.where(x == 0, 1, x))
