"""Poisson, binomial and multinomial draws at any count. They have no derivative."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jexpfam.numerics._variates import blank_draw, first_accepted, split, uniform
from jexpfam.numerics.special._elementary import half_deviance, log_softmax
from jexpfam.numerics.special._gamma import factorial_excess
from jexpfam.numerics.special._logits import finite_logits
from jexpfam.numerics.tracing._lanes import largest_in_any_lane

# Hörmann's rejection method is valid from this mean on. Below it, a search is used.
_LEAST_MEAN_FOR_REJECTION = 10.0


def as_integer(x: Array) -> Array:
    """Whole floats as JAX's default integers; the most negative one for NaN or an overflow."""
    limits = jnp.iinfo(jnp.result_type(int))
    return jnp.where(jnp.abs(x) < float(limits.max), x.astype(limits.dtype), limits.min)


class Count(NamedTuple):
    """A count as a float, which skips whole numbers when large, and as an integer, which overflows.

    `exact` is negative where it has overflowed.
    """

    rounded: Array
    exact: Array

    @classmethod
    def of(cls, value: Any, dtype: Any) -> "Count":
        value = lax.stop_gradient(jnp.asarray(value))
        is_float = jnp.issubdtype(value.dtype, jnp.floating)
        return cls(value.astype(dtype), as_integer(value) if is_float else value.astype(int))

    def plus(self, change: Array) -> "Count":
        """The sum with a whole float."""
        rounded, exact = self.rounded + change, self.exact + change.astype(int)
        fits = (self.exact >= 0) & (exact >= 0) & ~jnp.isnan(change)
        return Count(
            jnp.where(fits, exact.astype(rounded.dtype), rounded),
            jnp.where(fits, exact, as_integer(rounded)),
        )


@dataclasses.dataclass(frozen=True)
class CountSampler:
    """A sampler of floats that can also give its draws as a `Count`, and takes integer `args`."""

    count: Callable[..., Count]

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        return self.count(*args, **kwargs).rounded


@CountSampler
def poisson(key: Array, rate: Array) -> Count:
    """A Poisson count."""
    rate = lax.stop_gradient(rate)
    base, offset = _draw(key, rate, 0.0, -rate, lambda k: rate / k, _log_poisson_mass)
    return Count.of(base, rate.dtype).plus(offset)


@CountSampler
def binomial(key: Array, eta: Array, n: Array) -> Count:
    """The successes in `n` trials with the logit `eta`."""
    return _successes_and_failures(key, lax.stop_gradient(eta), Count.of(n, eta.dtype))[0]


@CountSampler
def multinomial(key: Array, eta: Array, n: Array) -> Count:
    """The counts of classes with the logits `eta` in `n` trials."""

    def take(left: Count, step: tuple[Array, Array]) -> tuple[Count, Count]:
        taken, left = _successes_and_failures(*step, left)
        return left, taken

    log_probs = log_softmax(lax.stop_gradient(eta))
    # Each count is binomial against all later classes. Logits of −inf would give NaN in their sum.
    logits = log_probs[:-1] - lax.cumlogsumexp(finite_logits(log_probs), reverse=True)[1:]
    trials = Count.of(n, eta.dtype).plus(blank_draw(key, log_probs[0]))
    left, counts = lax.scan(take, trials, (split(key, logits.shape), logits))
    return Count(*map(jnp.append, counts, left))


def _successes_and_failures(key: Array, eta: Array, trials: Count) -> tuple[Count, Count]:
    """Draw the rarer outcome, whose chance keeps its digits, and subtract for the other."""
    n, odds = trials.rounded, jnp.exp(-jnp.abs(eta))
    chance = odds / (1 + odds)

    def log_mass(k: Array, mean: Array, gap: Array) -> Array:
        # Two Poisson counts with a given sum are binomial.
        return _log_poisson_mass(k, mean, gap) + _log_poisson_mass(n - k, n - mean, -gap)

    base, offset = _draw(
        key, n * chance, chance, -n * jnp.log1p(odds), lambda k: (n - k + 1) * odds / k, log_mass
    )
    rarer, other = Count.of(base, eta.dtype).plus(offset), trials.plus(-base).plus(-offset)
    return jax.tree.map(lambda a, b: jnp.where(eta > 0, b, a), (rarer, other), (other, rarer))


def _log_poisson_mass(k: Array, mean: Array, gap: Array) -> Array:
    """`gap` is `mean − k`, which is known better than `k`. It is NaN for a negative `k`."""
    return -half_deviance(k, gap, jnp.log(k / mean)) - factorial_excess(k)


def _draw(
    key: Array,
    mean: Array,
    chance: Array | float,
    log_mass_at_zero: Array,
    ratio: Callable[[Array], Array],
    log_mass: Callable[[Array, Array, Array], Array],
) -> tuple[Array, Array]:
    """A binomial count of that mean and chance, as the sum of two whole floats.

    A chance of 0 is the Poisson limit. `ratio(k)` is the mass at `k` over that at `k − 1`, and
    `log_mass(k, mean, mean − k)` may be off by a constant.
    """
    is_small = mean < _LEAST_MEAN_FOR_REJECTION
    base, spread = jnp.floor(mean), jnp.sqrt(mean * (1 - chance))
    fraction = mean - base

    def log_mass_at(offset: Array) -> Array:
        return log_mass(base + offset, mean, fraction - offset)

    # Hörmann's transformed rejection (1993). Counts are offsets from `base`, so none is skipped.
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * chance
    log_height = jnp.log((2.83 + 5.1 / b) * spread) + log_mass_at(jnp.floor(fraction + chance))

    def propose(below: Array, above: Array, _: Array) -> tuple[Array, Array]:
        edge = jnp.minimum(below, above)
        offset = jnp.floor((a / edge + b / 2) * (below - above) + fraction + 0.5)
        return offset, log_mass_at(offset) + jnp.log(a / edge**2 + b) - log_height

    by_rejection = first_accepted(key, propose, mean, ~is_small & jnp.isfinite(mean))
    level = jnp.where(is_small, uniform(key, mean)[1], jnp.inf)
    by_search = _search(level, log_mass_at_zero, ratio)
    return jnp.where(is_small, 0, base), jnp.where(is_small, by_search, by_rejection)


def _search(level: Array, log_mass_at_zero: Array, ratio: Callable[[Array], Array]) -> Array:
    """The least count beyond which the chance is at most `level`, for a falling `ratio`."""

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        k, count, mass, tail = state
        following = mass * ratio(k + 1)
        # Far out, `tail − mass` is mere rounding, so it is clipped to a geometric series' bounds.
        most = following / jnp.maximum(1 - ratio(k + 2), 1e-30)
        rest = jnp.clip(tail - mass, following, jnp.minimum(most, tail))
        return k + 1, jnp.where(level < tail, k, count), following, rest

    def searching(state: tuple[Array, ...]) -> Array:
        return largest_in_any_lane(level < state[3])

    one = jnp.ones((), level.dtype)
    mass, tail = jnp.exp(log_mass_at_zero) * ratio(one), -jnp.expm1(log_mass_at_zero)
    return lax.while_loop(searching, step, (one, jnp.zeros_like(level), mass, tail))[1]
