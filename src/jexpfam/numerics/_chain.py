"""Sums, maxima and draws over the paths of a linear chain, in time and memory linear in its length.

A path `z` has the score `Σ_t unary[t, z_t] + Σ_t pair[z_t, z_{t+1}]`, and `−inf` forbids a choice.
Steps from `length` on are padding. They must be finite, and have no effect.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics.tracing._lanes import largest_in_any_lane


def log_sum_exp(scores: Array) -> Array:
    """Over the first axis. Where all are `−inf` the gradient is zero, and not NaN."""
    level = _level(scores)
    odds = jnp.sum(jnp.exp(scores - level[None]), axis=0)
    return jnp.where(odds == 0, -jnp.inf, level + jnp.log(jnp.where(odds == 0, 1, odds)))


def _level(scores: Array) -> Array:
    largest = jnp.max(jax.lax.stop_gradient(scores), axis=0)
    return jnp.where(jnp.isfinite(largest), largest, 0)


def _best(scores: Array) -> Array:
    return jnp.max(scores, axis=0)


def forward(
    unary: Array, pair: Array, combine: Callable[[Array], Array] = log_sum_exp
) -> tuple[Array, Array]:
    """The combined score of all paths up to each step and state, `(T, C)`, and `(T,)` levels.

    Each step's level is taken off its scores and off all later ones, so they keep their digits.
    """

    def step(arriving: Array, unary: Array) -> tuple[Array, tuple[Array, Array]]:
        level = _level(scores := arriving + unary)
        scores -= level
        return combine(scores[:, None] + pair), (scores, level)

    # A gradient repeats each step, which is faster than storing its `(C, C)` terms.
    repeated = jax.checkpoint(step, prevent_cse=False)
    return jax.lax.scan(repeated, jnp.zeros_like(unary[0]), unary)[1]


def log_total(unary: Array, pair: Array, length: Array | int) -> Array:
    """`log Σ_z exp(score)`. Its gradient is the expected count of each state and pair."""
    scores, levels = forward(unary, pair)
    levels = jnp.where(jnp.arange(len(unary)) < length, levels, 0)
    return jnp.sum(levels) + jnp.where(length > 0, log_sum_exp(scores[length - 1]), 0)


def expected_counts(
    initial: Array, unary: Array, pair: Array, length: Array
) -> tuple[Array, tuple[Array, Array]]:
    """`log_total` and its gradient, for log probabilities `pair` and `initial`.

    `initial` is added to the first step. Doing that here saves a copy of `unary`.
    """

    def by(method: Callable[..., Any]) -> Any:
        is_first = jnp.arange(len(unary))[:, None] == 0
        return method(unary + jnp.where(is_first, initial[None], 0), pair, length)

    # What underflows at one step can return only by outweighing every transition, so the faster
    # way, with no logarithms, is exact unless some transition is all but impossible.
    is_faint = largest_in_any_lane(jnp.min(pair) < np.log(jnp.finfo(pair.dtype).tiny) / 3)
    in_logs = jax.value_and_grad(log_total, (0, 1))
    return jax.lax.cond(is_faint, lambda: by(in_logs), lambda: by(_scaled_counts))


def _scaled_counts(unary: Array, pair: Array, length: Array) -> tuple[Array, tuple[Array, Array]]:
    chances, steps, levels = jnp.exp(pair), jnp.arange(len(unary)), _level(unary.T)

    def ahead(arriving: Array, odds: Array) -> tuple[Array, tuple[Array, Array]]:
        evidence = jnp.sum(joint := arriving * odds)
        filtered = joint / evidence
        return jnp.sum(filtered[:, None] * chances, axis=0), (filtered, evidence)

    def back(state: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[Any, Array]:
        (later, pairs), (filtered, is_last) = state, step
        joint = filtered[:, None] * chances
        joint *= (later / jnp.sum(joint, axis=0))[None]
        smoothed = jnp.where(is_last, filtered, jnp.sum(joint, axis=1))
        return (smoothed, pairs + joint), smoothed

    odds = jnp.exp(unary - levels[:, None])
    filtered, evidence = jax.lax.scan(ahead, jnp.ones_like(odds[0]), odds)[1]
    nothing, is_last = (jnp.zeros_like(odds[0]), jnp.zeros_like(pair)), steps == length - 1
    (_, pairs), smoothed = jax.lax.scan(back, nothing, (filtered, is_last), reverse=True)
    return jnp.sum(jnp.where(steps < length, levels + jnp.log(evidence), 0)), (smoothed, pairs)


def best_path(unary: Array, pair: Array, length: Array | int) -> Array:
    """The path of the highest score. It is −1 at the padding, and throughout if there is none."""
    return _trace_back(forward(unary, pair, _best)[0], pair, length)


def draw_path(key: Array, unary: Array, pair: Array) -> Array:
    """A path with a chance in proportion to `exp(score)`, drawn from the last step to the first."""
    noise = jax.random.gumbel(key, unary.shape, unary.dtype, mode="high")
    return _trace_back(forward(unary, pair)[0] + noise, pair, len(unary))


def _trace_back(scores: Array, pair: Array, length: Array | int) -> Array:
    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        scores, is_present = now
        state = jnp.argmax(scores + jnp.where(later < 0, 0, pair[:, later]))
        return (jnp.where(is_present, state, -1),) * 2

    present = (jnp.arange(len(scores)) < length) & jnp.isfinite(jnp.max(scores[length - 1]))
    return jax.lax.scan(step, jnp.asarray(-1, int), (scores, present), reverse=True)[1]
