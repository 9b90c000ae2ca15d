"""Newton's step for `∇A(η) = μ`: with `F` formed and factored, or from its products alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core.solvers._domain import safe_step_size, whitened
from jexpfam.core.solvers._fisher import rank_at, solve_fisher
from jexpfam.core.solvers._partition import Partition
from jexpfam.numerics._arrays import epsilon, result_type
from jexpfam.numerics._linalg import matmul, total, whiten
from jexpfam.numerics._sizes import MAX_DENSE_COEFFICIENTS, MAX_DENSE_FISHER
from jexpfam.numerics.solvers._implicit import dense_solve

# A mean is on the boundary when its own rounding changes the curvature by this fraction.
_BOUNDARY_CURVATURE_CHANGE = 0.05


class Verdict(NamedTuple):
    """How near an `η` is to the solution."""

    decrement: Array  # the squared residual in the metric F⁻¹
    is_tiny: Array  # whether the decrement may be noise
    exact: Array  # whether no step could improve on it
    matched: Array  # whether the residual is as small as rounding explains
    nearly_matched: Array  # the same, for the rounding of the result's precision
    is_near: Array  # whether it is small, however large the variance is
    ran_away: Array  # whether η is huge, and its mean still far from the target
    at_edge: Array  # whether the edge of the domain holds some entries of η


def steps_for(
    partition: Partition, mu: Array, inside: Array, allow_edge: bool
) -> "DenseSteps | LargeSteps":
    """The way that suits the family. Only `F` itself can keep steps off the poles of a bare `A`."""
    family = partition.family
    most = MAX_DENSE_COEFFICIENTS if family.closed_forms.solve_fisher is None else MAX_DENSE_FISHER
    if math.prod(family.param_shape) > most and family.domain is not None:
        return LargeSteps(partition, mu)
    fisher = partition.fisher(inside)
    return DenseSteps(partition, mu, fisher, rank_at(partition, inside, fisher), allow_edge)


def _relative_error(mu: Array, rounding: float) -> float:
    """How far `μ` is moved to test for a boundary. All of `rounding` would flag usable means."""
    return 2 * epsilon(mu) + rounding / 16


class DenseSteps(NamedTuple):
    """Steps that form `F`."""

    partition: Partition
    mu: Array
    typical_fisher: Array  # `F` at any point of the domain
    full_rank: Array
    allow_edge: bool

    def propose(self, eta: Array, gap: Array) -> tuple[Array, Array, Verdict]:
        """For `gap = ∇A(η) − μ`: a step, its largest safe multiple, and a verdict on `η`."""
        partition, mu, eps, target = self.partition, self.mu, epsilon(self.mu), self.mu.reshape(-1)
        xp = partition.backend.xp
        spread = xp.sqrt(xp.diagonal(self.typical_fisher))
        fisher = partition.fisher(eta)
        residual, at_edge = gap.reshape(-1), xp.asarray(False)
        step = -whiten(fisher).solve(residual)
        # From Python, each entry would cost a call, so a step that stays inside is not looked into.
        if self.allow_edge and (
            xp is not np or xp.isnan(partition.values(eta.ravel() + step[None]))
        ):
            held = _held_at_edge(partition, eta, fisher, step)
            fisher = xp.where(held[:, None] | held[None], 0, fisher)
            residual, at_edge = xp.where(held, 0, residual), xp.any(held)
            step = -whiten(fisher).solve(residual)
        decrement = -total(step * residual)
        is_tiny = decrement < eps**0.5

        rounding = eps * (xp.abs(target) + matmul(xp.abs(fisher), xp.abs(eta.reshape(-1))))
        deviation = xp.sqrt(xp.maximum(xp.diagonal(fisher), 0))
        # A target of zero has no scale of its own, so the statistic's deviation serves.
        floor = xp.where(target == 0, eps * (deviation + eps * spread), 0)
        exact = xp.all(xp.abs(residual) <= 2 * rounding + floor)

        # Steps also become tiny for an infeasible mean, but leave a residual that is not.
        left_over = xp.where(is_tiny, residual + matmul(fisher, step), residual)
        tolerance = 64 * (rounding + eps * (deviation + spread))
        # Such a mean can also drive η so far out that its rounding would excuse any residual.
        is_far = xp.any(xp.abs(residual) > eps**0.25 * (xp.abs(target) + deviation + spread))
        is_near = xp.all(xp.abs(residual) <= eps**0.25 * (xp.abs(target) + spread))
        ran_away = is_far & (total(xp.abs(eta * (mu + gap))) > eps**-0.5)
        matched = xp.all(xp.abs(left_over) <= tolerance) & ~is_far
        # Rounding a mean to float32 may take it just out of reach, as when frequencies sum to 1.
        tolerance += 16 * float(result_type(mu).eps) * (xp.abs(target) + deviation)
        nearly_matched = xp.all(xp.abs(left_over) <= tolerance) & ~is_far
        step = step.reshape(eta.shape)
        verdict = Verdict(
            decrement, is_tiny, exact, matched, nearly_matched, is_near, ran_away, at_edge
        )
        return step, safe_step_size(partition, eta, step), verdict

    def solve(self, root: Array, product: Callable[[Array], Array], vector: Array) -> Array:
        """`F(root)⁻ v`, differentiable in all that `product`, which multiplies by `F`, reads."""
        return dense_solve(product, vector)

    def on_boundary(self, eta: Array, rounding: float) -> Array:
        """Whether `μ`, which `η` matches, cannot be told from a limit of the family.

        Towards a limit `F` loses rank, and until it does, each Newton step changes it by a constant
        factor. At an interior solution, a step as small as rounding leaves it alone. A `μ` that
        was given with a coarser `rounding` is on the boundary if that could have moved it off.
        """
        partition, mu, xp = self.partition, self.mu, self.partition.backend.xp
        whitening = whiten(partition.fisher(eta))
        gap = (mu - partition.value_and_mean(eta)[1]).reshape(-1)
        flattest = whitening.basis[:, xp.argmax(whitening.kept)]
        outwards = xp.sign(flattest) * xp.where(total(flattest * gap) < 0, -1, 1)
        error = _relative_error(mu, rounding) * xp.abs(mu.reshape(-1))
        step = whitening.solve(gap + error * outwards)
        change = whitened(partition.fisher_and_change(eta, step.reshape(eta.shape))[1], whitening)
        stable = xp.max(xp.abs(change)) < _BOUNDARY_CURVATURE_CHANGE
        return (xp.sum(whitening.kept) < self.full_rank) | ~stable


class LargeSteps(NamedTuple):
    """The methods of `DenseSteps`, where `F` is too large to form."""

    partition: Partition
    mu: Array

    def propose(self, eta: Array, gap: Array) -> tuple[Array, Array, Verdict]:
        eps, no = epsilon(self.mu), jnp.asarray(False)
        step = -self._inverse_times(eta, gap)
        decrement = -jnp.sum(step * gap)
        is_tiny = jnp.abs(decrement) < (eps * eta.size) ** 0.5
        is_near = jnp.max(jnp.abs(gap)) <= eps**0.5 * (1 + jnp.max(jnp.abs(self.mu)))
        exact = jnp.abs(decrement) < eps**2
        matched = is_tiny & is_near
        verdict = Verdict(decrement, is_tiny, exact, matched, matched, is_near, no, no)
        return step, jnp.full_like(decrement, jnp.inf), verdict

    def solve(self, root: Array, product: Callable[[Array], Array], vector: Array) -> Array:
        return jax.lax.custom_linear_solve(
            product, vector, lambda _, v: self._inverse_times(root, v), symmetric=True
        )

    def on_boundary(self, eta: Array, rounding: float) -> Array:
        gap = self.mu - unbatched.mean_map(self.partition.family, eta)
        error = _relative_error(gap, rounding) * jnp.abs(self.mu) * jnp.where(gap < 0, -1, 1)
        step = self._inverse_times(eta, gap + error)

        def curvature(eta: Array) -> Array:
            return jnp.sum(step * unbatched.fisher_product(self.partition.family, eta, step))

        level, change = jax.jvp(curvature, (eta,), (step,))
        return ~(jnp.abs(change) <= _BOUNDARY_CURVATURE_CHANGE * jnp.abs(level))

    def _inverse_times(self, eta: Array, vector: Array) -> Array:
        return solve_fisher(self.partition.family, eta, vector, jnp.zeros((), eta.dtype))[0]


def _held_at_edge(partition: Partition, eta: Array, fisher: Array, step: Array) -> Array:
    """The entries of `η` that Newton's step would push over an edge that is all but reached.

    Distance is in the Fisher metric, in which an edge where `A` diverges is never near.
    """
    xp = partition.backend.xp
    reach = xp.sqrt(epsilon(eta) / xp.diagonal(fisher))
    nudges = xp.diag(xp.sign(step) * xp.fmin(xp.abs(step), reach))
    return xp.isnan(partition.values(eta.reshape(1, -1) + nudges))
