"""Solving `∇A(η) = μ` for one example, and telling how that ended."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.solvers._domain import interior_point, point_inside
from jexpfam.core.solvers._matching_steps import DenseSteps, LargeSteps, Verdict, steps_for
from jexpfam.core.solvers._partition import Partition
from jexpfam.numerics._arrays import epsilon, nan_unless
from jexpfam.numerics._linalg import matmul, total, whiten
from jexpfam.numerics._packing import join
from jexpfam.numerics.solvers import _newton
from jexpfam.numerics.solvers._implicit import implicit_root, only_derivative
from jexpfam.numerics.solvers._status import Status, first_status
from jexpfam.numerics.tracing._lanes import compute_where

_MAX_STEPS = 500
_MAX_BARRIER_STEPS = 100
# The barrier's weight is divided by the first in each round, until it reaches the second.
_SHRINK, _LAST_WEIGHT = 30.0, 1e-6


class Match(NamedTuple):
    """Natural parameters for a mean. They are NaN unless the status is CONVERGED or BOUNDARY."""

    eta: Array
    status: Array
    num_steps: Array
    is_interior: Array  # for each entry of η, whether its factor is CONVERGED


def match_moments(
    family: Family, mu: Array, allow_edge: bool = False, rounding: float = 0.0
) -> Match:
    """Invert the mean map, differentiably. What only `status` needs costs nothing if unused.

    With `allow_edge`, a mean that no member has gets the likeliest member, if that lies on an edge
    of the domain at which `A` stays finite. The status is then BOUNDARY, as it is for a `μ` that
    only the relative `rounding` with which it was given keeps off the boundary.
    """
    forms, factors = family.closed_forms, family._traits.factors
    if factors is not None and forms.guess_from_mean is None:
        return _joined(
            factors.map(
                functools.partial(match_moments, allow_edge=allow_edge, rounding=rounding),
                family.args,
                mu,
            )
        )
    frozen, target = jax.lax.stop_gradient((family, mu))
    inside = interior_point(frozen, mu.dtype)
    steps = steps_for(Partition(frozen), target, inside, allow_edge)

    if forms.from_mean is not None:
        eta = jnp.asarray(forms.from_mean(mu, *family.args), mu.dtype)
        num_steps, matched = jnp.int32(0), unbatched.in_domain(family, eta) | _is_limit(eta)
        outcome = first_status((~matched, Status.INFEASIBLE))
    else:
        root, outcome, num_steps = compute_where(
            jnp.all(jnp.isfinite(target)),
            lambda: _solve(steps, inside),
            (inside, first_status(default=Status.NON_FINITE), jnp.int32(0)),
        )
        solve = functools.partial(steps.solve, root)
        eta = implicit_root(lambda eta: unbatched.mean_map(family, eta) - mu, root, solve)
        if allow_edge:  # a member on an edge solves no equation that would give its derivative
            eta = root + only_derivative(nan_unless(outcome != Status.BOUNDARY.value, eta))

    return _judged(steps, eta, outcome, num_steps, rounding)


def member_with_mean(family: Family, mu: Array, inside: Array, start: Array) -> Array:
    """The `η` of `match_moments` alone, which is far less to trace. It has no derivative.

    `inside` is an ordinary point of the domain, and `start` any other that may be nearer.
    """
    if family.closed_forms.from_mean or family._traits.factors:
        return match_moments(family, mu).eta
    eta, outcome, _ = _solve(steps_for(Partition(family), mu, inside, False), start)
    return nan_unless(_is_answer(outcome), eta)


def has_only_partition(family: Family) -> bool:
    """Whether one `A` is all that there is to go by, so that Newton's method does all the work."""
    forms = family.closed_forms
    has_help = forms.from_mean or forms.guess_from_mean or family.frame or family._traits.factors
    return not (has_help or family.batch_shape)


def descend(partition: Partition, mu: Array, allow_edge: bool = False) -> Match:
    """`match_moments` by Newton's method alone, on either backend and with no derivative."""
    inside = point_inside(partition, mu.dtype)
    steps = steps_for(partition, mu, inside, allow_edge)
    return _judged(steps, *_solve(steps, inside))


def _judged(
    steps: DenseSteps | LargeSteps,
    eta: Array,
    outcome: Array,
    num_steps: Array,
    rounding: float = 0.0,
) -> Match:
    backend, xp = steps.partition.backend, steps.partition.backend.xp
    on_boundary = xp.any(xp.isinf(eta)) | steps.on_boundary(backend.stop_gradient(eta), rounding)
    is_limit = (outcome == Status.CONVERGED.value) & on_boundary
    status = xp.where(is_limit, np.int32(Status.BOUNDARY), outcome)
    is_interior = xp.full(eta.shape, status == Status.CONVERGED.value)
    return Match(backend.nan_unless(_is_answer(outcome), eta), status, num_steps, is_interior)


def rough_inverse(family: Family, mu: Array) -> Array:
    """An `η` whose mean is about `μ`, by the cheapest way that the family has."""
    formula = family.closed_forms.from_mean or family.closed_forms.guess_from_mean
    if formula is not None:
        return jnp.asarray(formula(mu, *family.args), mu.dtype)
    if (factors := family._traits.factors) is not None:
        return join(factors.map(rough_inverse, family.args, mu))
    return match_moments(family, mu).eta


def _solve(steps: DenseSteps | LargeSteps, inside: Array) -> tuple[Array, Array, Array]:
    """Minimise `A(η) − η·μ`. Return `η`, a status and the number of steps."""
    partition, mu, xp = steps.partition, steps.mu, steps.partition.backend.xp

    def evaluate(eta: Array) -> _newton.Point:
        value, mean = partition.value_and_mean(eta)
        rounding = 8 * epsilon(mu) * (1 + xp.abs(value) + total(xp.abs(eta * mu)))
        return _newton.Point(value - total(eta * mu), rounding, mean - mu)

    def propose(eta: Array, point: _newton.Point, memory: tuple[Verdict, Array]) -> _newton.Step:
        (before, setbacks), (step, max_size, now) = memory, steps.propose(eta, point.gradient)
        # A tiny decrement may rise once by overshooting. A second rise means that it is rounding.
        setbacks = setbacks + (now.is_tiny & (now.decrement >= before.decrement))
        done = now.exact | (setbacks > 1)
        return _newton.Step(step, -now.decrement, max_size, done, (now, setbacks))

    no = xp.asarray(False)
    unseen = Verdict(xp.full((), xp.inf, mu.dtype), *[no] * 7)
    start, memory = _start(partition, mu, inside), (unseen, xp.int32(0))
    solution = _newton.minimize(evaluate, propose, start, memory, _MAX_STEPS, partition.backend)
    last, _ = solution.step.memory
    # At an edge where the variance is infinite, any residual is small beside it.
    is_free = last.is_near | ~(solution.blocked | (solution.step.max_size < 1))
    is_root = last.matched | (last.nearly_matched & last.is_tiny)
    status = first_status(
        (is_free & is_root & ~last.at_edge, Status.CONVERGED),
        (is_free & last.nearly_matched, Status.BOUNDARY),
        (xp.isnan(solution.value), Status.NON_FINITE),
        ((solution.num_steps >= _MAX_STEPS) & ~last.ran_away, Status.MAX_STEPS),
        default=Status.INFEASIBLE,
        xp=xp,
    )
    return solution.x, status, solution.num_steps


def _is_answer(status: Array) -> Array:
    return (status == Status.CONVERGED.value) | (status == Status.BOUNDARY.value)


def _joined(parts: list[Match]) -> Match:
    eta, status, num_steps, is_interior = jax.tree.map(lambda *v: join(list(v)), *parts)
    failed = ~_is_answer(status)
    worst = jnp.max(jnp.where(failed | ~jnp.any(failed), status, 0))
    # A failure is told by its NaN and not by `status`, which XLA can then drop if it is unused.
    return Match(nan_unless(~jnp.any(jnp.isnan(eta)), eta), worst, jnp.max(num_steps), is_interior)


def _is_limit(eta: Array) -> Array:
    return jnp.any(jnp.isinf(eta)) & ~jnp.any(jnp.isnan(eta))


def _start(partition: Partition, mu: Array, inside: Array) -> Array:
    """Where to start solving for `μ`, given a point `inside` the domain."""
    family, xp = partition.family, partition.backend.xp
    if family.closed_forms.guess_from_mean is not None:
        guess = xp.asarray(family.closed_forms.guess_from_mean(mu, *family.args), mu.dtype)
    elif family._traits.edges is not None and mu.size > 1:
        guess = _follow_barrier(partition, mu, inside, *partition.call(_edges, inside))
    else:
        return inside
    is_valid = ~xp.isnan(partition.values(guess.reshape(1, -1))[0]) & xp.all(xp.isfinite(guess))
    return xp.where(is_valid, guess, inside)


def _edges(family: Family, eta: Array) -> tuple[Array, Array]:
    return family._traits.edges(eta, *family.args)  # type: ignore[misc]


def _follow_barrier(
    partition: Partition, mu: Array, start: Array, slopes: Array, intercepts: Array
) -> Array:
    """Roughly minimise `A(η) − η·μ − w Σ log(slopes @ η + intercepts)`, as `w` falls from 1.

    `A` can stay finite at the edge of its domain, as it does for `exp(η₁x² + η₂x⁴)` at `η₂ = 0`,
    and Newton's method then jams against that edge. The logarithms keep the iterates off it.
    """
    backend, xp = partition.backend, partition.backend.xp

    def propose(eta: Array, point: _newton.Point, weight: Array) -> _newton.Step:
        direction = -whiten(point.extra).solve(point.gradient)
        slope = xp.sum(direction * point.gradient)
        return _newton.Step(
            direction, slope, xp.full_like(slope, xp.inf), -slope < weight / 100, weight
        )

    def one_round(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        eta, weight, _ = state

        def evaluate(eta: Array) -> _newton.Point:
            (value, mean), fisher = partition.value_and_mean(eta), partition.fisher(eta)
            rates = matmul(slopes, eta) + intercepts
            pushes = slopes / rates[:, None]
            return _newton.Point(
                value - xp.sum(eta * mu) - weight * xp.sum(xp.log(rates)),
                8 * epsilon(mu) * (1 + xp.abs(value) + xp.sum(xp.abs(eta * mu))),
                mean - mu - weight * xp.sum(pushes, axis=0),
                fisher + weight * matmul(pushes.T, pushes),
            )

        solution = _newton.minimize(evaluate, propose, eta, weight, _MAX_BARRIER_STEPS, backend)
        return solution.x, weight / _SHRINK, solution.step.done & (weight > 2 * _LAST_WEIGHT)

    state = start, xp.ones((), mu.dtype), xp.asarray(True)
    return backend.while_loop(lambda state: state[2], one_round, state)[0]
