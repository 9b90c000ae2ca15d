"""Newton's step for `∇A(η) = μ`: with `F` formed and factored, or from its products alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.solvers._domain import curvature_change, safe_step_size
from jexpfam.core.solvers._fisher import solve_fisher
from jexpfam.numerics._arrays import epsilon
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
    ran_away: Array  # whether η is huge, and its mean still far from the target
    at_edge: Array  # whether the edge of the domain holds some entries of η


def steps_for(
    family: Family, mu: Array, inside: Array, allow_edge: bool
) -> "DenseSteps | LargeSteps":
    """The way that suits the family. Only `F` itself can keep steps off the poles of a bare `A`."""
    most = MAX_DENSE_COEFFICIENTS if family.closed_forms.solve_fisher is None else MAX_DENSE_FISHER
    if math.prod(family.param_shape) > most and family.domain is not None:
        return LargeSteps(family, mu)
    return DenseSteps(family, mu, unbatched.fisher(family, inside), allow_edge)


class DenseSteps(NamedTuple):
    """Steps that form `F`."""

    family: Family
    mu: Array
    typical_fisher: Array  # `F` at any point of the domain
    allow_edge: bool

    def propose(self, eta: Array, gap: Array) -> tuple[Array, Array, Verdict]:
        """For `gap = ∇A(η) − μ`: a step, its largest safe multiple, and a verdict on `η`."""
        family, mu, eps, target = self.family, self.mu, epsilon(self.mu), self.mu.reshape(-1)
        spread = jnp.sqrt(jnp.diagonal(self.typical_fisher))
        fisher = unbatched.fisher(family, eta)
        residual, at_edge = gap.reshape(-1), jnp.asarray(False)
        if self.allow_edge:
            held = _held_at_edge(family, eta, fisher, residual)
            fisher = jnp.where(held[:, None] | held[None], 0, fisher)
            residual, at_edge = jnp.where(held, 0, residual), jnp.any(held)
        whitening = whiten(fisher)
        step = -whitening.solve(residual)
        decrement = -total(step * residual)
        is_tiny = decrement < eps**0.5

        rounding = eps * (jnp.abs(target) + matmul(jnp.abs(fisher), jnp.abs(eta.reshape(-1))))
        deviation = jnp.sqrt(jnp.maximum(jnp.diagonal(fisher), 0))
        # A target of zero has no scale of its own, so the statistic's deviation serves.
        floor = jnp.where(target == 0, eps * (deviation + eps * spread), 0)
        exact = jnp.all(jnp.abs(residual) <= 2 * rounding + floor)

        # Steps also become tiny for an infeasible mean, but leave a residual that is not.
        left_over = jnp.where(is_tiny, residual + matmul(fisher, step), residual)
        tolerance = 64 * (rounding + eps * (deviation + spread))
        # Such a mean can also drive η so far out that its rounding would excuse any residual.
        is_far = jnp.any(jnp.abs(residual) > eps**0.25 * (jnp.abs(target) + deviation + spread))
        ran_away = is_far & (total(jnp.abs(eta * (mu + gap))) > eps**-0.5)
        matched = jnp.all(jnp.abs(left_over) <= tolerance) & ~is_far
        step = step.reshape(eta.shape)
        verdict = Verdict(decrement, is_tiny, exact, matched, ran_away, at_edge)
        return step, safe_step_size(family, eta, step, whitening), verdict

    def solve(self, root: Array, product: Callable[[Array], Array], vector: Array) -> Array:
        """`F(root)⁻ v`, differentiable in all that `product`, which multiplies by `F`, reads."""
        return dense_solve(product, vector)

    def on_boundary(self, eta: Array) -> Array:
        """Whether `μ`, which `η` matches, cannot be told from a limit of the family.

        Towards a limit `F` loses rank, and until it does, each Newton step changes it by a constant
        factor. At an interior solution, a step as small as rounding leaves it alone.
        """
        family, mu = self.family, self.mu
        full_rank = jnp.sum(whiten(self.typical_fisher).kept)
        whitening = whiten(unbatched.fisher(family, eta))
        gap = (mu - unbatched.mean_map(family, eta)).reshape(-1)
        flattest = whitening.basis[:, jnp.argmax(whitening.kept)]
        outwards = jnp.sign(flattest) * jnp.where(total(flattest * gap) < 0, -1, 1)
        step = whitening.solve(gap + 2 * epsilon(mu) * jnp.abs(mu.reshape(-1)) * outwards)
        change = curvature_change(family, eta, step.reshape(eta.shape), whitening)
        stable = jnp.max(jnp.abs(change)) < _BOUNDARY_CURVATURE_CHANGE
        return (jnp.sum(whitening.kept) < full_rank) | ~stable


class LargeSteps(NamedTuple):
    """The methods of `DenseSteps`, where `F` is too large to form."""

    family: Family
    mu: Array

    def propose(self, eta: Array, gap: Array) -> tuple[Array, Array, Verdict]:
        eps, no = epsilon(self.mu), jnp.asarray(False)
        step = -self._inverse_times(eta, gap)
        decrement = -jnp.sum(step * gap)
        is_tiny = jnp.abs(decrement) < (eps * eta.size) ** 0.5
        is_near = jnp.max(jnp.abs(gap)) <= eps**0.5 * (1 + jnp.max(jnp.abs(self.mu)))
        exact = jnp.abs(decrement) < eps**2
        verdict = Verdict(decrement, is_tiny, exact, is_tiny & is_near, no, no)
        return step, jnp.full_like(decrement, jnp.inf), verdict

    def solve(self, root: Array, product: Callable[[Array], Array], vector: Array) -> Array:
        return jax.lax.custom_linear_solve(
            product, vector, lambda _, v: self._inverse_times(root, v), symmetric=True
        )

    def on_boundary(self, eta: Array) -> Array:
        gap = self.mu - unbatched.mean_map(self.family, eta)
        rounding = 2 * epsilon(gap) * jnp.abs(self.mu) * jnp.where(gap < 0, -1, 1)
        step = self._inverse_times(eta, gap + rounding)

        def curvature(eta: Array) -> Array:
            return jnp.sum(step * unbatched.fisher_product(self.family, eta, step))

        level, change = jax.jvp(curvature, (eta,), (step,))
        return ~(jnp.abs(change) <= _BOUNDARY_CURVATURE_CHANGE * jnp.abs(level))

    def _inverse_times(self, eta: Array, vector: Array) -> Array:
        return solve_fisher(self.family, eta, vector, jnp.zeros((), eta.dtype))[0]


def _held_at_edge(family: Family, eta: Array, fisher: Array, residual: Array) -> Array:
    """The entries of `η` that Newton's step would push over an edge that is all but reached.

    Distance is in the Fisher metric, in which an edge where `A` diverges is never near.
    """
    step = -whiten(fisher).solve(residual)
    reach = epsilon(eta) ** 0.5 * jax.lax.rsqrt(jnp.diagonal(fisher))
    nudges = jnp.diag(jnp.sign(step) * jnp.fmin(jnp.abs(step), reach)).reshape(-1, *eta.shape)
    return ~jax.vmap(lambda nudge: unbatched.in_domain(family, eta + nudge))(nudges)
