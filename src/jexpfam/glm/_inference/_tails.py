"""Two-sided tails and critical values of Student's t, with the normal as its limit `df = inf`.

With `w² = df/2 · log(1 + t²/df)`, the density of `w` is proportional to `exp(−w²) g(2w²/df)`, where
`g(s) = √(s / (1 − e⁻ˢ))`. That is smooth and nearly Gaussian for every `df`, so one Gauss rule
gives the tail to rounding, where the incomplete beta function loses digits as `df` grows.
"""

import numpy as np
from jax import Array

from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(40)
# The integral stops where `exp(−w²)` has fallen by this exponent.
_DEPTH = 42.0
_NEWTON_STEPS = 8


def two_sided_tail(t: Array, df: Array) -> Array:
    """`P(|T| > |t|)`, with a small relative error however far out `t` is."""
    xp, df = backend_of(t, df).xp, _bounded(df)
    ratio = xp.maximum(xp.abs(t) / xp.sqrt(df), np.finfo(t.dtype).tiny ** 0.5 * 4)
    logarithm = xp.where(ratio > 1e9, 2 * xp.log(ratio), xp.log1p(ratio**2))
    # The tail has underflowed long before this limit, which keeps an infinite `t` from giving NaN.
    w = xp.minimum(xp.sqrt(df / 2 * logarithm), 100)
    return xp.minimum(xp.exp(-(w**2)) * _scaled_tail(w, df) / _scaled_tail(0 * df, df), 1)


def critical_value(tail: Array, df: Array) -> Array:
    """The `t` at which `two_sided_tail` equals `tail`."""
    backend, df = backend_of(tail, df), _bounded(df)
    xp = backend.xp
    target = xp.log(tail * _scaled_tail(0 * df, df))

    def newton_step(_: Array, w: Array) -> Array:
        # The log tail is concave and close to −w², so a fixed number of full steps is enough.
        scaled = _scaled_tail(w, df)
        return w + (xp.log(scaled) - w**2 - target) * scaled / _stretch(w, df)

    w = backend.fori_loop(0, _NEWTON_STEPS, newton_step, xp.sqrt(-xp.log(tail)) + 0 * df)
    return xp.sqrt(df * xp.expm1(2 * w**2 / df))


def _bounded(df: Array) -> Array:
    """Stand in for `inf` with a value that rounding cannot tell from it; NaN unless positive."""
    xp = backend_of(df).xp
    return xp.where(df > 0, xp.minimum(df, 1e6 / epsilon(df)), np.nan)


def _stretch(w: Array, df: Array) -> Array:
    xp = backend_of(w).xp
    s = xp.maximum(2 * w**2 / df, epsilon(w))
    return xp.sqrt(-s / xp.expm1(-s))


def _scaled_tail(w: Array, df: Array) -> Array:
    """`exp(w²) ∫ exp(−v²) g(2v²/df) dv` from `w` on."""
    xp, w, df = backend_of(w).xp, w[..., None], df[..., None]
    half = _DEPTH / 2 / (xp.sqrt(w**2 + _DEPTH) + w)
    nodes, weights = (np.array(v, w.dtype, ndmin=half.ndim) for v in (1 + _NODES, _WEIGHTS))
    gaps = half * nodes
    values = xp.exp(-gaps * (2 * w + gaps)) * _stretch(w + gaps, df)
    return xp.sum(half * weights * values, axis=-1)
