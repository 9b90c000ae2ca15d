"""A start for moment matching, for a family that declares the `edges` of its domain.

Its `A` can stay finite at the edge of its domain, as it does for `exp(η₁x² + η₂x⁴)` at
`η₂ = 0`, and Newton's method then jams against that edge. The edge is where a tail stops falling,
which is a linear condition on `η`, so a logarithmic barrier keeps the iterates off it.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import matmul, whiten
from jexpfam.numerics.solvers import _newton

_SHRINK = 30.0
_LAST_WEIGHT = 1e-6
_MAX_STEPS = 100


def follow_barrier(
    family: Family, mu: Array, start: Array, slopes: Array, intercepts: Array
) -> Array:
    """Roughly minimise `A(η) − η·μ − w Σ log(slopes @ η + intercepts)`, as `w` falls from 1."""

    def mean_map(eta: Array) -> tuple[Array, tuple[Array, Array]]:
        value, mean = jax.value_and_grad(unbatched.partition, 1)(family, eta)
        return mean, (value, mean)

    def propose(eta: Array, point: _newton.Point, weight: Array) -> _newton.Step:
        direction = -whiten(point.extra).solve(point.gradient)
        slope = jnp.sum(direction * point.gradient)
        return _newton.Step(
            direction, slope, jnp.full_like(slope, jnp.inf), -slope < weight / 100, weight
        )

    def descend(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        eta, weight, _ = state

        def evaluate(eta: Array) -> _newton.Point:
            fisher, (value, mean) = jax.jacfwd(mean_map, has_aux=True)(eta)
            rates = matmul(slopes, eta) + intercepts
            pushes = slopes / rates[:, None]
            return _newton.Point(
                value - jnp.sum(eta * mu) - weight * jnp.sum(jnp.log(rates)),
                8 * epsilon(mu) * (1 + jnp.abs(value) + jnp.sum(jnp.abs(eta * mu))),
                mean - mu - weight * jnp.sum(pushes, axis=0),
                fisher + weight * matmul(pushes.T, pushes),
            )

        solution = _newton.minimize(evaluate, propose, eta, weight, _MAX_STEPS)
        return solution.x, weight / _SHRINK, solution.step.done & (weight > 2 * _LAST_WEIGHT)

    state = start, jnp.ones((), mu.dtype), jnp.asarray(True)
    return jax.lax.while_loop(lambda state: state[2], descend, state)[0]
