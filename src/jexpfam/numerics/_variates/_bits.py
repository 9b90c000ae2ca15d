"""From a key to uniform draws, and the draws that are one formula away from those.

The bits are those of `jax.random`. On a CPU it runs its hash as a loop, which takes several
kernels at each use and fuses with nothing. Written out, a key for each member and its draw are
one kernel.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jexpfam.numerics._arrays import Shape
from jexpfam.numerics.special._elementary import is_double, sigmoid
from jexpfam.numerics.tracing._lanes import largest_in_any_lane

_THREEFRY = "threefry2x32"
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)
_MAX_PROPOSALS = 200


@jax.jit
def _hash(key0: Array, key1: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), of the counter `(x, y)`."""
    schedule = key0, key1, key0 ^ key1 ^ _KEY_PARITY
    x, y = jnp.broadcast_arrays(x + key0, y + key1)
    for block in range(1, 6):
        for turn in _ROTATIONS[(block - 1) % 2]:
            x = lax.add(x, y)
            left = lax.shift_left(y, np.uint32(turn))
            right = lax.shift_right_logical(y, np.uint32(32 - turn))
            y = lax.bitwise_xor(lax.bitwise_or(left, right), x)
        x = lax.add(x, schedule[block % 3])
        y = lax.add(y, lax.add(schedule[(block + 1) % 3], np.uint32(block)))
    return x, y


def _key_words(key: Array) -> tuple[Array, Array]:
    """The two words of a Threefry key. Those of a longer key are hashed down to two."""
    data = jax.random.key_data(key)
    first, second, *rest = jnp.unstack(jnp.pad(data, (0, 1)) if len(data) % 2 else data)
    for pair in zip(rest[::2], rest[1::2], strict=True):
        first, second = _hash(first, second, *pair)
    return first, second


def _words(key: Array, shape: Shape, stream: Array | int = 0) -> tuple[Array, Array]:
    index = lax.iota(np.uint32, math.prod(shape)).reshape(shape) if shape else np.uint32(0)
    return _hash(*_key_words(key), jnp.asarray(stream, np.uint32), index)


def _as_keys(words: tuple[Array, Array]) -> Array:
    return jax.random.wrap_key_data(jnp.stack(words, axis=-1), impl=_THREEFRY)


def as_threefry(key: Array) -> Array:
    """One key as a Threefry key, whose draws under `vmap` depend on their own lane's key alone.

    A batch of `rbg` keys draws from its first key only, which stalls a rejection loop.
    """
    return key if jax.random.key_impl(key) == _THREEFRY else _rehashed(key)


@jax.jit
def _rehashed(key: Array) -> Array:
    return _as_keys(_key_words(key))


def split(key: Array, shape: Shape) -> Array:
    """Independent Threefry keys of that shape."""
    if math.prod(shape) > 2**32:
        return jax.random.split(as_threefry(key), shape)
    return _as_keys(_words(key, shape))


def _fraction(high: Array, low: Array, dtype: np.dtype) -> Array:
    return (high.astype(dtype) + (low.astype(dtype) + 0.5) * 2.0**-32) * 2.0**-32


def _digits(key: Array, like: Array, stream: Array | int) -> tuple[Array, Array]:
    high, low = _words(key, like.shape, stream)
    # With these leading digits, a key gives the draws that `jax.random` does, up to rounding.
    return high if is_double(like) else high ^ low, low


def uniform(key: Array, like: Array, stream: Array | int = 0) -> tuple[Array, Array]:
    """Uniform draws `u` with the shape and dtype of `like`, and `1 − u`. Streams are independent.

    Neither is ever 0, and each keeps its digits when small. On the even grid of `jax.random`, an
    event of any chance under 1e-7 happens with that chance in float32, or never.
    """
    high, low = _digits(key, like, stream)
    return _fraction(high, low, like.dtype), _fraction(~high, ~low, like.dtype)


def normal_quantile(below: Array, above: Array) -> Array:
    """The standard normal value with these chances on either side."""
    most = 1 - float(jnp.finfo(below.dtype).epsneg)
    return math.sqrt(2) * lax.erf_inv(jnp.clip(below - above, -most, most))


def normal(key: Array, like: Array) -> Array:
    """Standard normal draws with the shape and dtype of `like`."""
    # Fused with slices of the parameters, this much code takes XLA three times as long to compile.
    return lax.optimization_barrier(normal_quantile(*uniform(key, like)))


def exponential(key: Array, like: Array) -> Array:
    """Positive exponential draws of rate 1, with the shape and dtype of `like`."""
    below, above = uniform(key, like)
    return jnp.log1p(below / above)


def bernoulli(key: Array, eta: Array) -> Array:
    """Successes of trials with the logits `eta`, as floats."""
    (below, above), rarer = uniform(key, eta), sigmoid(-jnp.abs(eta))
    return jnp.where(eta > 0, above > rarer, below < rarer).astype(eta.dtype)


def blank_draw(key: Array, like: Array) -> Array:
    """Zeros to start a loop of draws. Under `shard_map`, they must vary as the draws do."""
    return jnp.zeros_like(like + jax.random.key_data(key)[0].astype(like.dtype))


def first_accepted(
    key: Array, propose: Callable[..., tuple[Array, Array]], like: Array, needed: Array
) -> Array:
    """Draw by rejection where `needed`, and give 0 elsewhere. The result has no derivative.

    `propose(u, 1 − u, attempt)` gives a draw and the log of the chance to keep it; NaN rejects.
    It must close over no derivative. The attempts use the streams from 1 on.
    """

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, kept = state
        high, low = _digits(key, like, count)
        below, above = _fraction(high, low, like.dtype), _fraction(~high, ~low, like.dtype)
        draw, log_chance = propose(below, above, count)
        # The second word moves the proposal by under 2⁻³², so it is free to decide on it.
        accepted = jnp.log(_fraction(low, jnp.zeros_like(low), like.dtype)) <= log_chance
        return count + 1, jnp.where(jnp.isnan(kept) & accepted, draw, kept)

    def searching(state: tuple[Array, Array]) -> Array:
        return largest_in_any_lane(jnp.any(jnp.isnan(state[1]))) & (state[0] <= _MAX_PROPOSALS)

    start = jnp.uint32(1), jnp.where(needed, jnp.nan, blank_draw(key, like))
    return lax.while_loop(searching, attempt, start)[1]
