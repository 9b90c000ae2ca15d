"""Shortening a step to a given KL divergence."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# A step whose divergence is within this fraction below the bound is taken.
_SLACK = 0.01
_MAX_TRIES = 40


class _Bracket(NamedTuple):
    size: Array
    low: Array  # the largest size known to be allowed
    high: Array  # the least size known not to be
    tries: Array
    running: Array


def size_within(divergence: Callable[[Array], Array], bound: Array) -> Array:
    """1 if `divergence(1)` is at most `bound`, or else a size at which it is just below that."""

    def attempt(state: _Bracket) -> _Bracket:
        value = divergence(state.size)
        allowed = value <= bound
        low = jnp.where(allowed, state.size, state.low)
        high = jnp.where(allowed, state.high, state.size)
        # A short step's divergence is quadratic in its size. Bisection takes over where it is not.
        guess = state.size * jnp.sqrt(bound * (1 - _SLACK / 2) / value)
        trusted = (guess > low) & (guess < high) & ((state.tries < 3) | (low == 0))
        size = jnp.where(
            trusted, guess, jnp.where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), high / 16)
        )
        done = allowed & ((state.size == 1) | (value >= bound * (1 - _SLACK)))
        return _Bracket(size, low, high, state.tries + 1, ~done & (state.tries < _MAX_TRIES))

    one = jnp.ones_like(bound)
    start = _Bracket(one, 0 * one, one, jnp.int32(0), jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state.running, attempt, start).low
