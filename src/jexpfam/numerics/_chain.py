"""Sums, maxima and draws over the paths of a linear chain, in time and memory linear in its length.

A path `z` has the score `Σ_t unary[t, z_t] + Σ_t pair[z_t, z_{t+1}]`, and `−inf` forbids a choice.
Steps from `length` on are padding. They must be finite, and have no effect.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import result_type
from jexpfam.numerics.tracing._lanes import largest_in_any_lane


def _log_sum(scores: Array) -> Array:
    """`log Σ exp` over the first axis. Where all are `−inf` the gradient is zero, and not NaN."""
    level = _level(scores)
    odds = jnp.sum(jnp.exp(scores - level[None]), axis=0)
    return jnp.where(odds == 0, -jnp.inf, level + jnp.log(jnp.where(odds == 0, 1, odds)))


def _level(scores: Array) -> Array:
    largest = jnp.max(jax.lax.stop_gradient(scores), axis=0)
    return jnp.where(jnp.isfinite(largest), largest, 0)


def _best(scores: Array) -> Array:
    return jnp.max(scores, axis=0)


def forward(unary: Array, pair: Array, combine: Callable[[Array], Array] = _log_sum) -> Array:
    """The combined score of all paths up to each step and state, `(T, C)`.

    A step's largest score is taken off all later ones, so they keep their digits.
    """

    def step(arriving: Array, unary: Array) -> tuple[Array, Array]:
        scores = arriving + unary
        return combine((scores - _level(scores))[:, None] + pair), scores

    # A gradient repeats each step, which is faster than storing its `(C, C)` terms.
    repeated = jax.checkpoint(step, prevent_cse=False)
    return jax.lax.scan(repeated, jnp.zeros_like(unary[0]), unary)[1]


def log_total(unary: Array, pair: Array, length: Array | int) -> Array:
    """`log Σ_z exp(score)`. Its gradient is the expected count of each state and pair."""
    return _total_of(forward(unary, pair), length)


def _total_of(scores: Array, length: Array | int) -> Array:
    taken_off = jnp.where(jnp.arange(len(scores)) < length - 1, _level(scores.T), 0)
    return jnp.sum(taken_off) + jnp.where(length > 0, _log_sum(scores[length - 1]), 0)


def expected_counts(
    initial: Array, unary: Array, pair: Array, length: Array
) -> tuple[Array, Array, Array]:
    """`log_total` and its two gradients, for log probabilities `pair` and `initial`.

    `initial` is added to the first step. Doing that here saves a copy of `unary`.
    """

    def by(method: Callable[..., Any]) -> Any:
        is_first = jnp.arange(len(unary))[:, None] == 0
        return method(unary + jnp.where(is_first, initial[None], 0), pair, length)

    # What underflows at one step can return only by outweighing every transition, so the faster
    # way, with no logarithms, is exact unless some transition is all but impossible.
    is_faint = largest_in_any_lane(jnp.min(pair) < np.log(jnp.finfo(pair.dtype).tiny) / 3)
    return jax.lax.cond(is_faint, lambda: by(_in_logs), lambda: by(_scaled))


def _in_logs(unary: Array, pair: Array, length: Array) -> tuple[Array, Array, Array]:
    def odds(scores: Array) -> Array:
        joint = scores[:, None] + pair
        return jnp.exp(joint - _level(joint)[None])

    scores = forward(unary, pair)
    last = jax.nn.softmax(scores[length - 1])
    return _total_of(scores, length), *_smooth(scores, odds, last, length)


def _scaled(unary: Array, pair: Array, length: Array) -> tuple[Array, Array, Array]:
    chances, levels = jnp.exp(pair), _level(unary.T)

    def odds(filtered: Array) -> Array:
        return filtered[:, None] * chances

    def step(arriving: Array, likelihoods: Array) -> tuple[Array, tuple[Array, Array]]:
        evidence = jnp.sum(joint := arriving * likelihoods)
        return jnp.sum(odds(joint / evidence), axis=0), (joint / evidence, evidence)

    likelihoods = jnp.exp(unary - levels[:, None])
    filtered, evidence = jax.lax.scan(step, jnp.ones_like(levels, shape=len(pair)), likelihoods)[1]
    terms = jnp.where(jnp.arange(len(unary)) < length, levels + jnp.log(evidence), 0)
    return jnp.sum(terms), *_smooth(filtered, odds, filtered[length - 1], length)


def _smooth(
    messages: Array, odds: Callable[[Array], Array], last: Array, length: Array
) -> tuple[Array, Array]:
    """The chances of each step's states, and the expected counts of pairs, from the `last` step's.

    Column `j` of `odds(message)` is in proportion to a state's chances, given that `j` follows it.
    """

    def step(state: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Array]:
        (later, pairs), joint = state, odds(now[0])
        joint *= (later / jnp.maximum(jnp.sum(joint, axis=0), jnp.finfo(joint.dtype).tiny))[None]
        smoothed = jnp.where(now[1], last, jnp.sum(joint, axis=1))
        return (smoothed, pairs + joint), smoothed

    nothing = jnp.zeros_like(last), jnp.zeros_like(last, shape=last.shape * 2)
    is_last = jnp.arange(len(messages)) == length - 1
    (_, pairs), smoothed = jax.lax.scan(step, nothing, (messages, is_last), reverse=True)
    return smoothed, pairs


def slopes_in_chances(
    initial: Array, pair: Array, unary: Array, length: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """`log_total`, and its derivatives in `exp(initial)`, in `exp(pair)` and in `unary`.

    `expected_counts` is several times as fast, but its counts hold no slope for a chance of zero.
    """

    def slopes(gains: Array, own: Array) -> Array:
        # A forbidden choice may gain more than a float holds, and a mask's 0 · inf would be NaN.
        most = 0.75 * math.log(result_type(unary).max)
        return jnp.exp(jnp.where(own == -jnp.inf, jnp.minimum(gains, most), gains))

    def as_divisor(scores: Array) -> Array:
        """Their log sum. Where no path is possible it is infinite, so that all slopes are zero."""
        return jnp.where((whole := _log_sum(scores)) == -jnp.inf, jnp.inf, whole)

    def step(state: tuple[Array, Array], now: tuple[Array, Array, Array]) -> tuple[Any, Array]:
        (later, sums), (before, unary, has_next) = state, now
        after = jnp.where(has_next, _log_sum(later[:, None] + pair.T), 0)
        before -= as_divisor(before + after)
        sums += slopes(jnp.where(has_next, before[:, None] + later[None], -jnp.inf), pair)
        return (unary + after - _level(after), sums), jnp.exp(before + after)

    scores, steps = forward(unary.at[0].add(initial), pair), jnp.arange(len(unary))
    start, has_next = (jnp.zeros_like(initial), jnp.zeros_like(pair)), steps < length - 1
    (first, of_pair), smoothed = jax.lax.scan(step, start, (scores, unary, has_next), reverse=True)
    of_initial = slopes(first - as_divisor(initial + first), initial) * (length > 0)
    of_unary = jnp.where(steps[:, None] < length, smoothed, 0)
    return _total_of(scores, length), (of_initial, of_pair, of_unary)


def best_path(unary: Array, pair: Array, length: Array | int) -> Array:
    """The path of the highest score. It is −1 at the padding, and throughout if there is none."""
    return _trace_back(forward(unary, pair, _best), pair, length)


def draw_path(key: Array, unary: Array, pair: Array) -> Array:
    """A path with a chance in proportion to `exp(score)`, drawn from the last step to the first."""
    noise = jax.random.gumbel(key, unary.shape, unary.dtype, mode="high")
    return _trace_back(forward(unary, pair) + noise, pair, len(unary))


def _trace_back(scores: Array, pair: Array, length: Array | int) -> Array:
    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        scores, is_present = now
        state = jnp.argmax(scores + jnp.where(later < 0, 0, pair[:, later]))
        return (jnp.where(is_present, state, -1),) * 2

    present = (jnp.arange(len(scores)) < length) & jnp.isfinite(jnp.max(scores[length - 1]))
    return jax.lax.scan(step, jnp.asarray(-1, int), (scores, present), reverse=True)[1]
