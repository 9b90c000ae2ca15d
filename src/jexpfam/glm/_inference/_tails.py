"""Two-sided tails and critical values of Student's t, with the normal as its limit `df = inf`.

With `w² = df/2 · log(1 + t²/df)`, the density of `w` is proportional to `exp(−w²) g(2w²/df)`, where
`g(s) = √(s / (1 − e⁻ˢ))`. That is smooth and nearly Gaussian for every `df`, so one Gauss rule
gives the tail to rounding, where the incomplete beta function loses digits as `df` grows.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from jexpfam.numerics._arrays import epsilon

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(40)
# The integral stops where `exp(−w²)` has fallen by this exponent.
_DEPTH = 42.0
_NEWTON_STEPS = 6


@jax.jit
def two_sided_tail(t: Array, df: Array) -> Array:
    """`P(|T| > |t|)`, with a small relative error however far out `t` is."""
    df = _bounded(df)
    ratio = jnp.maximum(jnp.abs(t) / jnp.sqrt(df), jnp.finfo(t.dtype).tiny ** 0.5 * 4)
    logarithm = jnp.where(ratio > 1e9, 2 * jnp.log(ratio), jnp.log1p(ratio**2))
    # The tail has underflowed long before this limit, which keeps an infinite `t` from giving NaN.
    w = jnp.minimum(jnp.sqrt(df / 2 * logarithm), 100)
    return jnp.minimum(jnp.exp(-(w**2)) * _scaled_tail(w, df) / _scaled_tail(0 * df, df), 1)


@jax.jit
def critical_value(tail: Array, df: Array) -> Array:
    """The `t` at which `two_sided_tail` equals `tail`."""
    df = _bounded(df)
    target = jnp.log(tail * _scaled_tail(0 * df, df))

    def newton_step(_: Array, w: Array) -> Array:
        # The log tail is concave and close to −w², so a fixed number of full steps is enough.
        scaled = _scaled_tail(w, df)
        return w + (jnp.log(scaled) - w**2 - target) * scaled / _stretch(w, df)

    start = -ndtri(tail / 2) / math.sqrt(2) + 0 * df
    w = jax.lax.fori_loop(0, _NEWTON_STEPS, newton_step, start)
    return jnp.sqrt(df * jnp.expm1(2 * w**2 / df))


def _bounded(df: Array) -> Array:
    """Stand in for `inf` with a value that rounding cannot tell from it; NaN unless positive."""
    return jnp.where(df > 0, jnp.minimum(df, 1e6 / epsilon(df)), jnp.nan)


def _stretch(w: Array, df: Array) -> Array:
    s = jnp.maximum(2 * w**2 / df, epsilon(w))
    return jnp.sqrt(-s / jnp.expm1(-s))


def _scaled_tail(w: Array, df: Array) -> Array:
    """`exp(w²) ∫ exp(−v²) g(2v²/df) dv` from `w` on."""
    w, df = w[..., None], df[..., None]
    half = _DEPTH / 2 / (jnp.sqrt(w**2 + _DEPTH) + w)
    gaps = half * (1 + _NODES).astype(w.dtype)
    values = jnp.exp(-gaps * (2 * w + gaps)) * _stretch(w + gaps, df)
    return jnp.sum(half * _WEIGHTS.astype(w.dtype) * values, axis=-1)
