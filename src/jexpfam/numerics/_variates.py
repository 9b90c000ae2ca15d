"""Random draws for one example that hold at the extremes, and compile to few kernels.

The bits are those of `jax.random`. On a CPU it runs its hash as a loop, which takes several
kernels at each use and fuses with nothing. Here the hash is written out, so that splitting a key
for each member and drawing from it are one kernel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jexpfam.numerics._arrays import Shape, epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.solvers._implicit import only_derivative
from jexpfam.numerics.special._elementary import is_double, polynomial, sigmoid
from jexpfam.numerics.special._gamma import digamma
from jexpfam.numerics.special._integrals import mills_ratio
from jexpfam.numerics.tracing._lanes import largest_in_any_lane

_THREEFRY = "threefry2x32"
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)
_MAX_PROPOSALS = 200
# For a relative step below this, the gamma's test of acceptance cancels and a series takes over.
_SERIES_RADIUS = 1 / 16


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
    # These are the leading bits that `jax.random` uses, so a key gives its draws up to rounding.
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
    # Keeps XLA from fusing the hash with the caller's code, which triples the time to compile.
    return lax.optimization_barrier(normal_quantile(*uniform(key, like)))


def exponential(key: Array, like: Array) -> Array:
    """Positive exponential draws of rate 1, with the shape and dtype of `like`."""
    below, above = uniform(key, like)
    return jnp.log1p(below / above)


def bernoulli(key: Array, eta: Array) -> Array:
    """Successes of trials with the logits `eta`, as floats."""
    (below, above), rarer = uniform(key, eta), sigmoid(-jnp.abs(eta))
    return jnp.where(eta > 0, above > rarer, below < rarer).astype(eta.dtype)


def choose_by(draws: Array, masses: Array) -> Array:
    """Indices in proportion to `masses`, from uniform `draws`, on either backend."""
    xp = backend_of(draws, masses).xp
    running = xp.cumsum(masses)
    # The level is in (0, total], so an entry with no mass is never chosen.
    return xp.minimum(xp.searchsorted(running, (1 - draws) * running[-1]), len(masses) - 1)


def blank_draw(key: Array, like: Array) -> Array:
    """Zeros to start a loop of draws. `shard_map` needs them to depend on the key, as draws do."""
    return jnp.zeros_like(like + jax.random.key_data(key)[0].astype(like.dtype))


def first_accepted(
    key: Array, propose: Callable[..., tuple[Array, Array]], like: Array, needed: Array
) -> Array:
    """Draw by rejection where `needed`, and give 0 elsewhere. The result has no derivative.

    `propose(u, 1 − u, attempt)` gives a draw and the log of the chance to keep it; NaN rejects.
    It must not close over a value that is being differentiated. Attempt `k ≥ 1` uses stream `k`.
    """

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, kept = state
        high, low = _digits(key, like, count)
        below, above = _fraction(high, low, like.dtype), _fraction(~high, ~low, like.dtype)
        draw, log_chance = propose(below, above, count)
        # The low word moves the proposal by under 2⁻³², so it can serve as the test's own uniform.
        accepted = jnp.log(_fraction(low, jnp.zeros_like(low), like.dtype)) <= log_chance
        return count + 1, jnp.where(jnp.isnan(kept) & accepted, draw, kept)

    def searching(state: tuple[Array, Array]) -> Array:
        return largest_in_any_lane(jnp.any(jnp.isnan(state[1]))) & (state[0] <= _MAX_PROPOSALS)

    start = jnp.uint32(1), jnp.where(needed, jnp.nan, blank_draw(key, like))
    return lax.while_loop(searching, attempt, start)[1]


def above_zero(x: Array, log_x: Array, least: Any = None) -> Array:
    """Raise a draw to `least`, so that its log is finite. The default leaves room for `c / x`.

    Its derivative comes from `log_x`, so that a raised draw still moves as its log does.
    """
    least = _least_draw(x, 1.0) if least is None else least
    return jnp.maximum(*lax.stop_gradient((x, least))) * jnp.exp(only_derivative(log_x))


def _least_draw(like: Array, rate: Array | float) -> Array:
    limits = jnp.finfo(like.dtype)
    return jnp.clip(limits.eps**2 / rate, limits.tiny, limits.tiny / limits.eps)


def gamma(key: Array, shape: Array, rate: Array | float = 1.0) -> Array:
    """Positive gamma draws, with the shape of `shape`."""
    factor, exponent = _factored(key, shape)
    x = factor * jnp.exp(exponent) / rate
    return above_zero(x, exponent - jnp.log(rate), _least_draw(x, rate))


def dirichlet(key: Array, concentration: Array) -> Array:
    """A point of the simplex with no zero entry."""
    return above_zero(*dirichlet_and_log(key, concentration))


def dirichlet_and_log(key: Array, concentration: Array) -> tuple[Array, Array]:
    """A point of the simplex, whose entries may underflow, and their logs, which do not."""
    factor, exponent = _factored(key, concentration)
    exponent -= exponent[jnp.argmax(exponent)]
    parts = factor * jnp.exp(exponent)
    return parts / jnp.sum(parts), exponent + jnp.log(factor) - jnp.log(jnp.sum(parts))


def beta(key: Array, concentration: Array) -> Array:
    """A number strictly between 0 and 1. Near 1, its derivative is that of its distance from 1."""
    (x, rest), (log_x, log_rest) = dirichlet_and_log(key, concentration)
    from_one = 1 - above_zero(rest, log_rest, jnp.finfo(x.dtype).epsneg)
    return jnp.where(x < 0.5, above_zero(x, log_x), from_one)


@jax.custom_jvp
def _factored(key: Array, shape: Array) -> tuple[Array, Array]:
    """A gamma draw as `factor · e^exponent`, by Marsaglia and Tsang's rejection.

    The draw itself underflows for a small shape, and its log loses the spread of a large one.
    """
    is_small, valid = shape < 1, (shape > 0) & (shape < jnp.inf)
    centre = jnp.where(is_small, shape + 2 / 3, shape - 1 / 3)
    width = lax.rsqrt(centre) / 3

    def propose(below: Array, above: Array, _: Array) -> tuple[Array, Array]:
        z = normal_quantile(below, above)
        t = width * z
        near, rise = jnp.abs(t) < _SERIES_RADIUS, t * (3 + t * (3 + t))
        terms = [(-1) ** (k + 1) / (3 * k) for k in range(4, 14 if is_double(t) else 8)]
        series = (z * t) ** 2 * polynomial(terms, t)
        log_chance = jnp.where(near, series, z * z / 2 + centre * (3 * jnp.log1p(t) - rise))
        return jnp.where(near, centre + centre * rise, centre * (1 + t) ** 3), log_chance

    factor = first_accepted(key, propose, shape, valid)
    exponent = jnp.maximum(-exponential(key, shape) / shape, jnp.finfo(shape.dtype).min)
    return jnp.where(valid, factor, jnp.nan), jnp.where(is_small, exponent, 0)


@_factored.defjvp
def _factored_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    factor, exponent = _factored(*primals)
    slope = _slope_of_log(primals[1], factor * jnp.exp(exponent), jnp.log(factor) + exponent)
    return (factor, exponent), (jnp.zeros_like(factor), slope * tangents[1])


def _slope_of_log(shape: Array, x: Array, log_x: Array) -> Array:
    """`∂ log x / ∂a` at a fixed quantile."""
    # JAX's series fails where x underflows, and is slow and inexact for a large shape.
    is_tiny, is_large = x < epsilon(x), shape > epsilon(x) ** -0.5
    usual = ~is_tiny & ~is_large
    by_series = lax.random_gamma_grad(jnp.where(usual, shape, 1), jnp.where(usual, x, 1)) / x
    # For a tiny x the distribution function is xᵃ/Γ(a + 1). For a large shape it is nearly normal.
    near_zero = jnp.minimum((digamma(shape + 1) - log_x) / shape, jnp.finfo(x.dtype).max)
    gap = (x - shape) / shape
    far_out = (jnp.where(gap == 0, 1, jnp.log1p(gap) / gap) + 1 / (6 * shape)) / shape
    return jnp.where(usual, by_series, jnp.where(is_tiny, near_zero, far_out))


@jax.custom_jvp
def inverse_gaussian(key: Array, concentration: Array) -> Array:
    """An inverse Gaussian draw of mean 1; differentiable, through its distribution function."""
    y = normal(key, concentration) ** 2 / (2 * concentration)
    root = 1 + y + jnp.sqrt(y) * jnp.sqrt(y + 2)
    larger = uniform(key, concentration, stream=1)[0] * (1 + root) < 1
    return jnp.where(larger, root, 1 / root)


def _inverse_gaussian_jvp(tangent: Array, x: Array, key: Array, concentration: Array) -> Array:
    tail = mills_ratio(jnp.sqrt(concentration / x) * (x + 1))
    return tangent * x * (1 / concentration - 2 * tail * jnp.sqrt(x / concentration))


inverse_gaussian.defjvps(None, _inverse_gaussian_jvp)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def polar_angle(dim: int, key: Array, kappa: Array) -> Array:
    """An angle from 0 to π with density `∝ exp(κ cos θ) sin^(dim − 2) θ`, by Wood's rejection.

    It is differentiable in `κ`, through its distribution function.
    """
    half = (dim - 1) / 2
    b = half / (kappa + jnp.hypot(kappa, half))

    def propose(below: Array, above: Array, attempt: Array) -> tuple[Array, Array]:
        if dim == 2:
            odds = (jnp.sin(np.pi / 2 * below) / jnp.sin(np.pi / 2 * above)) ** 2
        elif dim == 3:
            odds = below / above
        else:
            pair = gamma(jax.random.fold_in(key, attempt), jnp.full(2, half, kappa.dtype))
            odds = pair[0] / pair[1]
        # Wood's test, rearranged to avoid `1 − cos θ`, which rounds to 0 for a large κ.
        drop = 2 * b * (1 - odds) / ((1 + b) * (1 + b * odds))
        ratio = (1 + b) * (1 + odds) / (2 * (1 + b * odds))
        log_chance = kappa * drop + 2 * half * jnp.log(ratio)
        return 2 * jnp.arctan(jnp.sqrt(b * odds)), log_chance

    return first_accepted(key, propose, kappa, jnp.isfinite(kappa))


@polar_angle.defjvp
def _polar_angle_jvp(
    dim: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    key, kappa = primals
    angle = polar_angle(dim, key, kappa)
    nodes, weights = (v.astype(kappa.dtype) for v in np.polynomial.legendre.leggauss(64))
    reach = 12 * lax.rsqrt(lax.stop_gradient(kappa) + dim)

    def moments(low: Array, high: Array) -> tuple[Array, Array]:
        """Mass, and the integral of `cos t − cos θ`, in units of the density at the draw."""
        t = low + (high - low) * (nodes + 1) / 2
        rise = 2 * jnp.sin((angle + t) / 2) * jnp.sin((angle - t) / 2)
        log_density = kappa * rise + (dim - 2) * jnp.log(jnp.sin(t) / jnp.sin(angle))
        mass = (high - low) / 2 * weights * jnp.exp(log_density)
        return jnp.sum(mass), jnp.sum(mass * rise)

    below, rise = moments(jnp.maximum(angle - reach, 0), angle)
    above, fall = moments(angle, jnp.minimum(angle + reach, np.pi - 1e-6))
    return angle, tangents[1] * (fall * below - rise * above) / (below + above)
