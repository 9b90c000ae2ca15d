"""Solving `∇A(η) = μ` for one example, and telling how that ended."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.solvers import _dense_matching, _large_matching
from jexpfam.core.solvers._barrier import follow_barrier
from jexpfam.core.solvers._domain import interior_point
from jexpfam.numerics._arrays import nan_unless
from jexpfam.numerics._packing import join
from jexpfam.numerics.solvers._implicit import only_derivative
from jexpfam.numerics.solvers._status import Status, first_status
from jexpfam.numerics.tracing._lanes import compute_where


class Match(NamedTuple):
    """Natural parameters for a mean. They are NaN unless the status is CONVERGED or BOUNDARY."""

    eta: Array
    status: Array
    num_steps: Array
    is_interior: Array  # for each entry of η, whether its factor is CONVERGED


def match_moments(family: Family, mu: Array, allow_edge: bool = False) -> Match:
    """Invert the mean map, differentiably. What only `status` needs costs nothing if unused.

    With `allow_edge`, a mean that no member has gets the likeliest member, if that lies on an edge
    of the domain at which `A` stays finite. The status is then BOUNDARY.
    """
    forms, factors = family.closed_forms, family._traits.factors
    if factors is not None and forms.guess_from_mean is None:
        return _joined(
            factors.map(functools.partial(match_moments, allow_edge=allow_edge), family.args, mu)
        )
    frozen, target = jax.lax.stop_gradient((family, mu))
    inside = interior_point(frozen, mu.dtype)
    method = _large_matching if _large_matching.suits(family) else _dense_matching

    if forms.from_mean is not None:
        eta = jnp.asarray(forms.from_mean(mu, *family.args), mu.dtype)
        num_steps, matched = jnp.int32(0), unbatched.in_domain(family, eta) | _is_limit(eta)
        outcome = first_status((~matched, Status.INFEASIBLE))
    else:
        root, outcome, num_steps = compute_where(
            jnp.all(jnp.isfinite(target)),
            lambda: method.solve(
                frozen, target, _start(frozen, target, inside), inside, allow_edge
            ),
            (inside, first_status(default=Status.NON_FINITE), jnp.int32(0)),
        )
        eta = method.attach_derivative(family, mu, root)
        if allow_edge:  # a member on an edge solves no equation that would give its derivative
            eta = root + only_derivative(nan_unless(outcome != Status.BOUNDARY.value, eta))

    on_boundary = method.on_boundary(frozen, jax.lax.stop_gradient(eta), target, inside)
    status = jnp.where(
        outcome == Status.CONVERGED.value, first_status((on_boundary, Status.BOUNDARY)), outcome
    )
    is_interior = jnp.full(mu.shape, status == Status.CONVERGED.value)
    return Match(nan_unless(_is_answer(outcome), eta), status, num_steps, is_interior)


def rough_inverse(family: Family, mu: Array) -> Array:
    """An `η` whose mean is about `μ`, by the cheapest way that the family has."""
    formula = family.closed_forms.from_mean or family.closed_forms.guess_from_mean
    if formula is not None:
        return jnp.asarray(formula(mu, *family.args), mu.dtype)
    if (factors := family._traits.factors) is not None:
        return join(factors.map(rough_inverse, family.args, mu))
    return match_moments(family, mu).eta


def _is_answer(status: Array) -> Array:
    return (status == Status.CONVERGED.value) | (status == Status.BOUNDARY.value)


def _joined(parts: list[Match]) -> Match:
    eta, status, num_steps, is_interior = jax.tree.map(lambda *v: join(list(v)), *parts)
    failed = ~_is_answer(status)
    worst = jnp.max(jnp.where(failed | ~jnp.any(failed), status, 0))
    # By entry, so that a caller who wants no status need not compute it.
    return Match(nan_unless(~jnp.any(jnp.isnan(eta)), eta), worst, jnp.max(num_steps), is_interior)


def _is_limit(eta: Array) -> Array:
    return jnp.any(jnp.isinf(eta)) & ~jnp.any(jnp.isnan(eta))


def _start(family: Family, mu: Array, inside: Array) -> Array:
    """Where to start solving for `μ`, given a point `inside` the domain."""
    if family.closed_forms.guess_from_mean is not None:
        guess = jnp.asarray(family.closed_forms.guess_from_mean(mu, *family.args), mu.dtype)
    elif family._traits.edges is not None and mu.size > 1:
        guess = follow_barrier(family, mu, inside, *family._traits.edges(inside, *family.args))
    else:
        return inside
    return jnp.where(
        unbatched.in_domain(family, guess) & jnp.all(jnp.isfinite(guess)), guess, inside
    )
