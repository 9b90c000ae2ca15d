"""The loop of EM, for a stack of restarts that advance together.

It is written for either backend, so Python can take the steps around a few small kernels.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core.combinators._pooling import heaviest_row
from jexpfam.mixture._expect import Expectation, Labels, Params, expect, lost_digits, rounding
from jexpfam.mixture._maximize import maximize
from jexpfam.mixture._rows import Rows, Survey
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics.solvers._implicit import implicit_root, only_derivative
from jexpfam.numerics.solvers._status import Status, first_status
from jexpfam.numerics.tracing._double import call_compiled, compiled
from jexpfam.numerics.tracing._lanes import map_in_turn

# A rounding error this large in a row's log-likelihood exceeds the gains of EM's late steps.
_COARSE = 1e-3


class Problem(NamedTuple):
    rows: Rows
    labels: Labels
    prior_count: Array | None


class Runs(NamedTuple):
    """Where each restart stands. Every array has one entry to a restart."""

    params: Params
    expectation: Expectation
    collapsed: Array
    unseeded: Array  # components whose seed was already too narrow
    history: Array
    num_steps: Array
    status: Array
    running: Array


def expect_each(problem: Problem, params: Params, running: Array) -> Expectation:
    """The E step of the runs that go on, with a second pass where the first lost digits."""
    rough, is_coarse = call_compiled(_passes, problem, params, None, running)

    def again() -> Expectation:
        accurate, _ = call_compiled(_passes, problem, params, rough.means, is_coarse)
        return _where(is_coarse, accurate, rough)

    return backend_of(running).cond_any(is_coarse.any(), again, lambda: rough)


def _passes(problem: Problem, params: Params, rough: Array | None, needed: Array) -> Any:
    @jax.jit
    def one(params: Params, rough: Array | None) -> tuple[Expectation, Array | None]:
        if rough is not None:
            return expect(*problem, params, jnp.nan_to_num(rough)), None
        result = expect(*problem, params)
        return result, lost_digits(problem.rows, params.eta, result)

    def if_needed(run: tuple[Array, Params, Array | None]) -> Any:
        blank = jax.tree.map(jnp.zeros_like, one.eval_shape(*run[1:]))
        return jax.lax.cond(run[0], lambda: one(*run[1:]), lambda: blank)

    return map_in_turn(if_needed, (needed, params, rough))  # a CPU skips the runs that have ended


def _where(chosen: Array, new: Any, old: Any) -> Any:
    """For each run, one of two trees."""
    xp = backend_of(chosen).xp
    return jax.tree.map(
        lambda new, old: xp.where(chosen.reshape(-1, *[1] * (new.ndim - 1)), new, old), new, old
    )


def iterate(
    problem: Problem,
    survey: Survey,
    params: Params,
    expectation: Expectation | None,
    tolerance: Array,
    max_steps: int,
) -> Runs:
    """Alternate the steps, from the `expectation` of seeds or else from `params`.

    The first M step is not counted.
    """
    backend, eps = backend_of(survey.total_weight), epsilon(params.eta)
    xp, family, is_seeded = backend.xp, problem.rows.family, expectation is not None

    def step(runs: Runs) -> Runs:
        params, collapsed = maximize(
            problem.rows, survey, runs.expectation, runs.params, runs.running
        )
        # A component whose seed collapsed starts at a shared fallback, so it stays flagged.
        unseeded = _where(runs.num_steps < 0, collapsed & is_seeded, runs.unseeded)
        collapsed = _where(runs.num_steps < 0, unseeded, collapsed | unseeded)
        after = expect_each(problem, params, runs.running)
        gain = (after.objective - runs.expectation.objective) / survey.total_weight
        # Only rounding can lower the objective, and a step that does is not taken.
        taken = runs.running & (gain >= 0)
        params, after = _where(taken, (params, after), (runs.params, runs.expectation))
        num_steps = runs.num_steps + taken
        place = xp.arange(len(taken)), xp.maximum(num_steps, 0)
        history = backend.with_entry(runs.history, place, after.objective)

        blurred = gain < -min(eps**0.25, _COARSE)
        if family.closed_forms.log_prob is None and after.centres is None:
            blurred |= rounding(params.eta, after.means) > _COARSE
        status = first_status(
            (xp.isnan(gain), Status.NON_FINITE),
            (collapsed.any(axis=1), Status.BOUNDARY),
            ((gain > tolerance) | blurred, Status.MAX_STEPS),
            xp=xp,
        )
        collapsed, status = _where(runs.running, (collapsed, status), (runs.collapsed, runs.status))
        running = taken & (gain > tolerance) & (num_steps < max_steps)
        return Runs(params, after, collapsed, unseeded, history, num_steps, status, running)

    running, none = xp.ones(len(params.eta), bool), xp.zeros(params.eta.shape[:2], bool)
    if expectation is None:
        # With no counts the first M step holds everything, so the E step is compiled only once.
        like, _ = compiled(_passes).eval_shape(problem, params, None, running)
        expectation = jax.tree.map(lambda leaf: xp.zeros(leaf.shape, leaf.dtype), like)
        expectation = expectation._replace(means=expectation.means + np.nan)
    lowest = xp.full_like(expectation.objective, -np.inf)
    history = xp.full((len(running), max_steps + 1), np.nan, lowest.dtype)
    num_steps, status = xp.full(len(running), -1, np.int32), xp.zeros(len(running), np.int32)
    expectation = expectation._replace(objective=lowest)
    runs = Runs(params, expectation, none, none, history, num_steps, status, running)
    return backend.while_loop(lambda runs: runs.running.any(), step, runs)


def best_of(runs: Runs) -> Runs:
    """The likeliest run, leaving out those that collapsed or failed unless all did.

    With data far from zero, rounding alone may flag a good run. Then the likeliest wins, and warns.
    """
    xp, objective = backend_of(runs.status).xp, runs.expectation.objective
    sound = (runs.status == Status.CONVERGED.value) | (runs.status == Status.MAX_STEPS.value)
    objective = xp.where(xp.isnan(objective), -np.inf, objective)
    best = xp.argmax(xp.where(sound, objective, -np.inf))
    is_far = rounding(runs.params.eta, runs.expectation.means)[best] > _COARSE
    is_far &= runs.expectation.centres is None
    best = xp.where(sound.any() & ~is_far, best, xp.argmax(objective))
    return jax.tree.map(lambda value: value[best], runs)


def with_derivative(problem: Problem, run: Runs) -> tuple[Params, Array]:
    """A run's parameters and log-likelihood, with the derivative that the optimum has.

    Each `η` is first moved to its component's centre, where the Hessian is well conditioned.
    """
    rows, (log_weights, eta) = jax.lax.stop_gradient(problem.rows), run.params
    family, centres = heaviest_row(rows.family, rows.weights), run.expectation.centres
    # With a frame, sums are taken around centres. The derivative does not depend on which.
    rough = None if centres is None else run.expectation.means

    def moved(move: Callable[..., Array], values: Array) -> Array:
        members = values.reshape(len(eta), *family.param_shape)
        return jax.vmap(functools.partial(move, family))(members, centres).reshape(eta.shape)

    def unpack(packed: Array) -> Params:
        changes, local = jnp.split(packed, [log_weights.size])
        logits = log_weights + changes.reshape(log_weights.shape)
        return Params(jax.nn.log_softmax(logits), moved(unbatched.unshift, local))

    def loss(packed: Array) -> Array:
        return -expect(*problem, unpack(packed), rough).objective

    packed = jnp.concatenate([jnp.zeros_like(log_weights), moved(unbatched.shift, eta)], axis=None)
    change = jax.tree.map(only_derivative, unpack(implicit_root(jax.grad(loss), packed)))
    params = jax.tree.map(jnp.add, run.params, change)
    gain = only_derivative(expect(*problem, params, rough).log_likelihood)
    return params, run.expectation.log_likelihood + gain
