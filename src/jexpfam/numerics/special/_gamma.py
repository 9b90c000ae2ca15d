"""The log-gamma function and its kin, by Stirling's series after a shift.

All are built on the excess `G(x) = log Γ(x) − x log x + x`. The large terms that it leaves out
cancel in most formulas, so these never compute them. The functions are NaN for a negative argument.
Each derivative is a series of its own, so it is as cheap and as accurate as the value.
"""

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics._linalg import total
from jexpfam.numerics._sizes import MAX_UNROLLED_SHARES
from jexpfam.numerics.special._elementary import (
    LOG_ROOT_TWO_PI,
    is_double,
    log_of_ratio,
    log_or_zero,
    polynomial,
)


@functools.cache
def bernoulli_number(n: int) -> Fraction:
    """`B_n`, exactly."""
    earlier = sum(math.comb(n + 1, k) * bernoulli_number(k) for k in range(n))
    return Fraction(-earlier, n + 1) if n else Fraction(1)


def _shifted(x: Array, order: int) -> tuple[Array, int, Array]:
    """Where `x` is too small for the series, by how much it is then raised, and the result."""
    shift = (8 if is_double(x) else 4) + 2 * (order // 2)
    small = x < shift
    return small, shift, jnp.where(small, x + shift, x)


def _stirling_series(y: Array, order: int) -> Array:
    """The derivative of this order of `Σ B_2j / (2j (2j − 1) y^(2j − 1))`."""
    coefficients = [
        float((-1) ** order * bernoulli_number(n) * math.factorial(n + order - 2))
        / math.factorial(n)
        for n in range(2, 21 if is_double(y) else 11, 2)
    ]
    inverse = 1 / y
    return polynomial(coefficients, inverse * inverse) * inverse ** (order + 1)


def _rising(x: Array, shift: int) -> Array:
    """`x (x + 1) ... (x + shift − 1)`."""
    return functools.reduce(operator.mul, [x + k for k in range(1, shift)], x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@jax.jit(static_argnums=1, inline=True)
def _excess(x: Array, order: int) -> Array:
    small, shift, y = _shifted(x, order)
    value = _stirling_series(y, order)
    if order == 0:
        steps = jnp.where(small, x * jnp.log(y / x) - shift, 0)
        factor = jnp.where(small, _rising(x, shift) / y**shift, 1)
        value += LOG_ROOT_TWO_PI + steps - jnp.log(factor * jnp.sqrt(y))
    else:
        poles = sum(1 / (x + k) ** order for k in reversed(range(shift)))
        if order == 1:
            integral = jnp.log(y / x)
        else:
            integral = (1 / x ** (order - 1) - 1 / y ** (order - 1)) / (order - 1)
        steps = 0.5 / y**order + jnp.where(small, poles - integral, 0)
        value += float((-1) ** order * math.factorial(order - 1)) * steps
    return jnp.where(x > 0, value, jnp.nan)


@_excess.defjvp
def _excess_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _excess(*primals, order), _excess(*primals, order + 1) * tangents[0]


def gamma_excess(x: Array, order: int = 0) -> Array:
    """`G(x) = log Γ(x) − x log x + x`, or its derivative of that order; `G'(x) = ψ(x) − log x`."""
    return _excess(jnp.asarray(x, jnp.result_type(x, float)), order)


def factorial_excess(x: Array) -> Array:
    """`log x! − x log x + x` for `x ≥ 0`."""
    return jnp.where(x == 0, 0, gamma_excess(jnp.where(x == 0, 1, x)) + log_or_zero(x))


@jax.custom_jvp
def log_gamma(x: Array) -> Array:
    """`log Γ(x)` for `x > 0`."""
    small, shift, y = _shifted(x, 0)
    value = (y - 0.5) * (jnp.log(y) - 1) + (LOG_ROOT_TWO_PI - 0.5) + _stirling_series(y, 0)
    value -= jnp.log(jnp.where(small, _rising(x, shift), 1))
    return jnp.where((x == 1) | (x == 2), 0, jnp.where(x >= 0, value, jnp.nan))


log_gamma.defjvps(lambda tangent, _, x: tangent * digamma(x))


def digamma(x: Array) -> Array:
    """`ψ(x)` for `x > 0`."""
    return gamma_excess(x, 1) + jnp.log(x)


@jax.custom_jvp
def log_gamma_integral(shape: Array, rate: Array) -> Array:
    """`log ∫ x^(a − 1) e^(−b x) dx = log Γ(a) − a log b`."""
    return gamma_excess(shape) + shape * (log_of_ratio(shape, rate) - 1)


log_gamma_integral.defjvps(
    lambda tangent, _, shape, rate: tangent * (gamma_excess(shape, 1) + log_of_ratio(shape, rate)),
    lambda tangent, _, shape, rate: -tangent * (shape / rate),
)


def sum_of_others(x: Array) -> Array:
    """`Σx − x` for a non-negative vector, exact to rounding even where one entry dominates."""
    if len(x) == 2:
        return x[::-1]
    dominant = x > total(x) / 2
    return jnp.where(dominant, total(jnp.where(dominant, 0, x)), total(x) - x)


def log_shares(x: Array) -> Array:
    """`log(x / Σx)` for a positive vector."""
    return -jnp.log1p(sum_of_others(x) / x)


def sum_over_shares(term: Callable[..., Array], x: Array, *others: Array) -> Array:
    """`Σ term(x, log(x / Σx), *others)` over the entries of a positive vector."""
    if len(x) > MAX_UNROLLED_SHARES:
        return jnp.sum(term(x, log_shares(x), *others))
    entries = list(x)
    rests = (sum(entries[:i] + entries[i + 1 :]) for i in range(len(x)))
    rows = zip(entries, rests, *others, strict=True)
    return functools.reduce(
        operator.add, (term(entry, -jnp.log1p(rest / entry), *row) for entry, rest, *row in rows)
    )


def whole(x: Array) -> Array:
    """`Σx`, unrolled for the same lengths as `sum_over_shares`, so that XLA fuses the two."""
    return jnp.sum(x) if len(x) > MAX_UNROLLED_SHARES else functools.reduce(operator.add, x)


@jax.custom_jvp
def log_beta(x: Array) -> Array:
    """`Σ log Γ(x) − log Γ(Σx)` for a positive vector, however unequal its entries."""
    terms = sum_over_shares(lambda a, log_share: gamma_excess(a) + a * log_share, x)
    return terms - gamma_excess(whole(x))


def _log_beta_jvp(tangent: Array, _: Array, x: Array) -> Array:
    common = gamma_excess(whole(x), 1)
    return sum_over_shares(
        lambda a, log_share, change: change * (gamma_excess(a, 1) - common + log_share), x, tangent
    )


log_beta.defjvps(_log_beta_jvp)
