"""Natural-gradient ascent of the ELBO, which sets its own rate and tells when it has converged.

The natural gradient points from `η` to the member whose log density best matches the target's
around `q`. A running estimate of that member moves at the rate, and `η` follows it as fast as the
noise allows. Only what the estimate leaves of the target is sampled, so the noise vanishes for a
conjugate target, however far or narrow it is.

The gradient is estimated through the draws and by the score. The score takes over if the two
differ, since only it sees a jump in the target, or if it is quieter once the ELBO has fallen, as
under a heavy tail.

Steps come in rounds of growing length. The answer is the mean `η` of the first round whose mean
natural gradient is small, and known to be so.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core.solvers._fisher import solve_fisher
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics.solvers._status import Status, first_status
from jexpfam.numerics.tracing._lanes import largest_in_any_lane
from jexpfam.optim._guard import allowed_size, is_reachable

_LARGEST_RATE, _FIRST_ROUND = 0.5, 32
# A start under which the target varies by more than this may be narrowed, by this factor at a time.
_WILD_SPREAD, _NARROWING, _MAX_NARROWINGS = 100, 16, 12


class Measured(NamedTuple):
    """The ELBO at a member, and the deviation of `log_density − log q` under it."""

    elbo: Array
    spread: Array


# From `(step, eta, lead)` to both gradients of `E[log_density − log q − lead·s]`, and the ELBO.
Estimator = Callable[[Array, Array, Array], tuple[Array, Measured]]


class _Position(NamedTuple):
    eta: Array  # the member to try next
    lead: Array  # from there to the running estimate
    accepted: Array  # the last member that did not lower the ELBO
    floor: Array  # the least ELBO that noise could explain; −inf if `eta` is that member
    trust: Array  # the share of `lead` that may be taken


class _Sums(NamedTuple):
    """Over the accepted steps of a round. Lengths are in the Fisher metric.

    The gradient, the direction and its length have a row for each estimate.
    """

    num_steps: Array
    elbo: Array
    eta: Array
    gradient: Array
    direction: Array
    squared_length: Array
    held_back: Array  # the share of `lead` that was not taken, and 1 for each rejection


class _Round(NamedTuple):
    end: Array
    length: Array
    rate: Array
    elbo: Array  # this and `error` are of the round before
    error: Array
    choice: Array  # the estimate that it follows


class Ascent(NamedTuple):
    """The state of the search. `answer` is the last round's mean."""

    position: _Position
    sums: _Sums
    round: _Round
    wider_spread: Array  # under the start before this one; 0 once the ascent has begun
    answer: Array
    num_steps: Array
    status: Array
    running: Array


def ascend(
    family: Family, estimate: Estimator, start: Array, tolerance: Array, max_steps: int
) -> tuple[Ascent, Array]:
    """Go on until a whole step would gain under `tolerance`. Return the ELBO of each step too."""
    zero, blank = jnp.zeros((), start.dtype), jnp.zeros_like(start)
    blanks, huge = jnp.stack([blank, blank]), jnp.finfo(zero.dtype).max ** 0.4
    no_sums = _Sums(zero, zero, blank, blanks, blanks, jnp.stack([zero, zero]), zero)

    def afresh(eta: Array, trust: Array) -> _Position:
        return _Position(eta, blank, eta, zero - jnp.inf, trust)

    def step(state: Ascent) -> tuple[Ascent, Array]:
        at, rate, num_steps = state.position, state.round.rate, state.num_steps + 1
        gradients, measured = estimate(state.num_steps, at.eta, at.lead)
        directions = jax.vmap(lambda row: solve_fisher(family, at.eta, row, zero)[0])(gradients)
        squared_lengths = _products(directions, gradients)
        is_finite = jnp.isfinite(measured.elbo + squared_lengths.sum())
        # For a target with no integral, `q` spreads until the solve underflows and finds no step.
        is_finite &= jnp.all(abs(gradients) < huge)
        spread = jnp.where(is_finite, measured.spread, jnp.inf)
        is_too_wide = _is_too_wide(spread, state.wider_spread) & (num_steps <= _MAX_NARROWINGS)
        is_accepted = is_finite & (measured.elbo > at.floor) & ~is_too_wide

        # The error of one step may move `q` by about its own width.
        share = at.trust * jnp.minimum(1, jax.lax.rsqrt(squared_lengths[state.round.choice]) / rate)
        lead = at.lead + rate * directions[state.round.choice]
        ahead, share = _advance(family, at, lead, share, measured, is_accepted)
        narrower, back = afresh(_NARROWING * at.eta, at.trust), afresh(at.accepted, at.trust / 8)
        retreat = optax.tree.where(is_too_wide, narrower, back)

        terms = _Sums(
            zero + 1, measured.elbo, at.eta, gradients, directions, squared_lengths, 1 - share
        )
        terms = optax.tree.where(is_accepted, terms, no_sums._replace(held_back=zero + 1))
        sums = optax.tree.add(state.sums, terms)

        is_over = (num_steps == state.round.end) | (num_steps == max_steps)
        following, is_steady, has_converged = _review(state.round, sums, tolerance)
        has_converged &= is_over
        has_failed = ~is_finite & (at.floor == -jnp.inf) & ~is_too_wide
        after = Ascent(
            optax.tree.where(is_accepted, ahead, retreat),
            optax.tree.where(is_over & ~is_steady, no_sums, sums),
            optax.tree.where(is_over, following, state.round),
            jnp.where(is_too_wide, spread, 0),
            jnp.where(is_over & (sums.num_steps > 0), sums.eta / sums.num_steps, state.answer),
            num_steps,
            first_status((has_failed, Status.NON_FINITE), (~has_converged, Status.MAX_STEPS)),
            ~has_failed & ~has_converged & (num_steps < max_steps),
        )
        return after, measured.elbo

    # Lanes share the counter, or `vmap` would copy the whole history at every step.
    def record(carry: tuple[Array, Ascent, Array]) -> tuple[Array, Ascent, Array]:
        index, state, history = carry
        after, elbo = step(state)
        history = history.at[index].set(jnp.where(state.running, elbo, jnp.nan))
        return index + 1, optax.tree.where(state.running, after, state), history

    none, length, inf = jnp.int32(0), jnp.int32(_FIRST_ROUND), zero + jnp.inf
    first = _Round(length, length, zero + _LARGEST_RATE, -inf, inf, none)
    state = Ascent(afresh(start, zero + 1), no_sums, first, inf, start, none, none, jnp.bool(True))
    carry = none, state, jnp.full(max_steps, jnp.nan, start.dtype)
    carry = jax.lax.while_loop(lambda carry: largest_in_any_lane(carry[1].running), record, carry)
    return carry[1:]


def _is_too_wide(spread: Array, wider_spread: Array) -> Array:
    """Whether the target grows faster than a square under the start, as `exp` does.

    One draw then decides the whole gradient. A multiple of `η` is a narrower member.
    """
    falls_fast = (4 * _NARROWING * spread <= wider_spread) | (spread == jnp.inf)
    return (wider_spread > 0) & (spread > _WILD_SPREAD) & falls_fast


def _advance(
    family: Family, at: _Position, lead: Array, share: Array, measured: Measured, is_wanted: Array
) -> tuple[_Position, Array]:
    """Take that share of `lead`, or as much of it as stays in the domain."""

    def is_allowed(size: Array) -> Array:
        return is_reachable(family, at.eta, at.eta + size * share * lead)

    taken = share * allowed_size(is_allowed, is_wanted, lead.dtype)
    trust = jnp.where(at.floor == -jnp.inf, at.trust, jnp.minimum(2 * at.trust, 1))
    floor = jnp.maximum(at.floor, measured.elbo - measured.spread - 1)
    return _Position(at.eta + taken * lead, (1 - taken) * lead, at.eta, floor, trust), taken


def _review(last: _Round, sums: _Sums, tolerance: Array) -> tuple[_Round, Array, Array]:
    """The next round, whether it should add to these sums, and whether they show the optimum."""
    drifts = _products(sums.direction, sums.gradient) / sums.num_steps**2
    noises = sums.squared_length / sums.num_steps**2
    gap = _products(*(jnp.diff(rows, axis=0) for rows in (sums.direction, sums.gradient)))[0]
    drift, noise = drifts[last.choice], noises[last.choice]
    error, is_by_score = (drift + noise) / 2, last.choice == 1
    # A jump in the target shows once the draws' own gradient has come to rest.
    differs = gap / sums.num_steps**2 > 16 * noises.sum() + tolerance
    has_jump = differs & (is_by_score | (error <= tolerance))
    elbo = sums.elbo / sums.num_steps
    is_quieter = (noises[1] < noises[0]) & (is_by_score | (elbo < last.elbo))
    choice = (has_jump | is_quieter).astype(jnp.int32)
    error = jnp.where(has_jump & ~is_by_score, jnp.inf, error)
    # While the error falls this fast there is no noise, and a few more steps give every digit.
    is_settled = (error > last.error / 1000) | (error < epsilon(error) ** 1.5)
    # The gradient is `lead` plus the direction, so the latter alone counts only if `η` kept up.
    has_converged = (error <= tolerance) & is_settled & (sums.held_back < sums.num_steps / 10)
    is_near = (tolerance < error) & (error < 4 * tolerance)
    is_steady = is_near & (drift < noise) & (choice == last.choice)
    rate = jnp.minimum(last.rate * jnp.where(drift > noise, 2, 2 / 3), _LARGEST_RATE)
    length = last.length + last.length // 2
    return _Round(last.end + length, length, rate, elbo, error, choice), is_steady, has_converged


def _products(directions: Array, gradients: Array) -> Array:
    return jnp.abs(jnp.sum((directions * gradients).reshape(len(gradients), -1), axis=1))
