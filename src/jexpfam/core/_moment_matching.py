"""Solving `∇A(η) = μ` for one example, and telling how that ended."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.core._domain import curvature_change, interior_point, safe_step_size
from jexpfam.core._family import Family
from jexpfam.numerics import _newton
from jexpfam.numerics._arrays import epsilon, float_dtype, nan_unless
from jexpfam.numerics._implicit import implicit_root
from jexpfam.numerics._linalg import matmul, total, whiten
from jexpfam.numerics._selective import compute_where
from jexpfam.numerics._status import Status, first_status

_MAX_STEPS = 500
# A mean is on the boundary when its own rounding changes the curvature by this fraction.
_BOUNDARY_CURVATURE_CHANGE = 0.05


class Match(NamedTuple):
    """Natural parameters for a mean. They are NaN unless the status is CONVERGED or BOUNDARY."""

    eta: Array
    status: Array
    num_steps: Array


def match_moments(family: Family, mu: Array) -> Match:
    """Invert the mean map, differentiably. What only `status` needs costs nothing if unused."""
    frozen, target = jax.lax.stop_gradient((family, mu))
    reference = interior_point(frozen, mu.dtype)
    reference_fisher = _single.fisher(frozen, reference)
    spread = jnp.sqrt(jnp.diagonal(reference_fisher))

    if family.closed_forms.from_mean is not None:
        eta = jnp.asarray(family.closed_forms.from_mean(mu, *family.args), mu.dtype)
        num_steps, matched = jnp.int32(0), _single.in_domain(family, eta) | _is_limit(eta)
        failure = first_status(default=Status.INFEASIBLE)
    else:
        unsolved = Match(reference, first_status(default=Status.NON_FINITE), jnp.int32(0))
        root, failure, num_steps = compute_where(
            jnp.all(jnp.isfinite(target)),
            lambda: _solve(frozen, target, _start(frozen, target, reference), spread),
            unsolved,
        )
        eta = implicit_root(lambda eta: _single.mean_map(family, eta) - mu, root)
        matched = failure == Status.CONVERGED.value

    rank = jnp.sum(whiten(reference_fisher).kept)
    on_boundary = _on_boundary(frozen, jax.lax.stop_gradient(eta), target, rank)
    status = jnp.where(matched, first_status((on_boundary, Status.BOUNDARY)), failure)
    return Match(nan_unless(matched, eta), status, num_steps)


def interior_rank(family: Family) -> Array:
    """The rank of `F` inside the domain: how many directions of `η` change the distribution."""
    dtype = float_dtype(*family.args)
    return jnp.sum(whiten(_single.fisher(family, interior_point(family, dtype))).kept)


def _is_limit(eta: Array) -> Array:
    return jnp.any(jnp.isinf(eta)) & ~jnp.any(jnp.isnan(eta))


def _start(family: Family, mu: Array, fallback: Array) -> Array:
    if family.closed_forms.guess_from_mean is None:
        return fallback
    guess = jnp.asarray(family.closed_forms.guess_from_mean(mu, *family.args), mu.dtype)
    return jnp.where(
        _single.in_domain(family, guess) & jnp.all(jnp.isfinite(guess)), guess, fallback
    )


class _Progress(NamedTuple):
    decrement: Array  # the squared residual in the metric F⁻¹
    setbacks: Array  # how often a tiny decrement failed to fall
    matched: Array  # whether the residual is as small as rounding explains
    ran_away: Array  # whether η is huge, and its mean still far from the target


def _solve(family: Family, mu: Array, start: Array, spread: Array) -> Match:
    """Minimise `A(η) − η·μ`. `spread` is a typical standard deviation of each statistic."""
    eps, target = epsilon(mu), mu.reshape(-1)

    def evaluate(eta: Array) -> _newton.Point:
        value, mean = jax.value_and_grad(_single.partition, 1)(family, eta)
        rounding = 8 * eps * (1 + jnp.abs(value) + total(jnp.abs(eta * mu)))
        value = jnp.where(_single.in_domain(family, eta), value - total(eta * mu), jnp.nan)
        return _newton.Point(value, rounding, mean - mu)

    def propose(eta: Array, point: _newton.Point, before: _Progress) -> _newton.Step:
        fisher = _single.fisher(family, eta)
        whitening, residual = whiten(fisher), point.gradient.reshape(-1)
        step = -whitening.solve(residual)
        decrement = -total(step * residual)

        rounding = eps * (jnp.abs(target) + matmul(jnp.abs(fisher), jnp.abs(eta.reshape(-1))))
        deviation = jnp.sqrt(jnp.maximum(jnp.diagonal(fisher), 0))
        # A target of zero has no scale of its own, so it borrows the statistic's.
        floor = jnp.where(target == 0, eps * (deviation + eps * spread), 0)
        exact = jnp.all(jnp.abs(residual) <= 2 * rounding + floor)
        # One setback may be an overshoot; more mean that only noise is left.
        setbacks = before.setbacks + ((decrement < eps**0.5) & (decrement >= before.decrement))

        # An infeasible mean also stops, but with a residual that no small step removes.
        left_over = jnp.where(decrement < eps**0.5, residual + matmul(fisher, step), residual)
        tolerance = 64 * (rounding + eps * (deviation + spread))
        # It can also drive η so far out that its rounding would excuse any residual.
        is_far = jnp.any(jnp.abs(residual) > eps**0.25 * (jnp.abs(target) + deviation + spread))
        ran_away = is_far & (total(jnp.abs(eta * (mu + point.gradient))) > eps**-0.5)
        matched = jnp.all(jnp.abs(left_over) <= tolerance) & ~is_far
        progress = _Progress(decrement, setbacks, matched, ran_away)
        direction = step.reshape(eta.shape)
        max_size = safe_step_size(family, eta, direction, whitening)
        return _newton.Step(direction, -decrement, max_size, exact | (setbacks > 1), progress)

    no = jnp.asarray(False)
    progress = _Progress(jnp.full((), jnp.inf, mu.dtype), jnp.int32(0), no, no)
    solution = _newton.minimize(evaluate, propose, start, progress, _MAX_STEPS)
    status = first_status(
        (solution.step.memory.matched, Status.CONVERGED),
        (jnp.isnan(solution.value), Status.NON_FINITE),
        ((solution.num_steps >= _MAX_STEPS) & ~solution.step.memory.ran_away, Status.MAX_STEPS),
        default=Status.INFEASIBLE,
    )
    return Match(solution.x, status, solution.num_steps)


def _on_boundary(family: Family, eta: Array, mu: Array, full_rank: Array) -> Array:
    """Whether `μ` cannot be told from a limit of the family.

    Towards a limit `F` loses rank, and until it does, each Newton step changes it by a constant
    factor. At an interior solution, a step as small as rounding leaves it alone.
    """
    whitening = whiten(_single.fisher(family, eta))
    gap = (mu - _single.mean_map(family, eta)).reshape(-1)
    flattest = whitening.basis[:, jnp.argmax(whitening.kept)]
    outwards = jnp.sign(flattest) * jnp.where(total(flattest * gap) < 0, -1, 1)
    step = whitening.solve(gap + 2 * epsilon(mu) * jnp.abs(mu.reshape(-1)) * outwards)
    change = curvature_change(family, eta, step.reshape(eta.shape), whitening)
    stable = jnp.max(jnp.abs(change)) < _BOUNDARY_CURVATURE_CHANGE
    return jnp.any(jnp.isinf(eta)) | (jnp.sum(whitening.kept) < full_rank) | ~stable
