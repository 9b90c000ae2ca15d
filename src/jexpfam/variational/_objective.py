"""The ELBO of one target: its gradient at each step, and its value at the end."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._expectations import laid_out
from jexpfam.core._family import Family
from jexpfam.core._hooks import Function
from jexpfam.core._sampled_means import Scored, take_draws
from jexpfam.core.supports._integration import lay_out
from jexpfam.numerics._arrays import cast
from jexpfam.numerics._sizes import ELBO_BLOCK_DRAWS, ELBO_DRAWS, MAX_DIFFERENTIATED_APPROXIMATION
from jexpfam.numerics.solvers._implicit import implicit_root, only_derivative
from jexpfam.numerics.tracing._static import pytree, static
from jexpfam.variational._ascent import Measured
from jexpfam.variational._pareto import pareto_shape
from jexpfam.variational._proposal import defensive_draws


class Assessment(NamedTuple):
    """The optimum and its ELBO, with their derivatives, and how far to trust them."""

    eta: Array
    elbo: Array
    elbo_std_error: Array
    pareto_k: Array


@pytree
class Objective:
    """`E_q[target − log q]`, summed on a finite support and sampled on any other."""

    key: Array
    family: Family
    target: Function
    scored: Scored = static()
    num_samples: int = static()

    @property
    def _points(self) -> Any:
        points = lay_out(unbatched.support_of(self.family), self.family.event_shape)
        return points if np.ndim(points) else None

    def estimate(self, step: Array, eta: Array, lead: Array) -> tuple[Array, Measured]:
        """Two estimates of the gradient of the ELBO less `lead · E[s]`, and the ELBO."""
        family, key = self.family, jax.random.fold_in(self.key, step)

        def terms(x: Array) -> Array:
            gap = self.target(x) - unbatched.unchecked_log_prob(family, eta, x)
            return jnp.stack([gap - unbatched.inner_product(family, lead, x), gap])

        def residual(moved: Array) -> tuple[Array, tuple[Measured, Array | None]]:
            if self._points is not None:
                member = laid_out(family, moved)
                (rest, elbo), variance = member.expect(terms), member.moment(2, terms)[1]
                return rest, (Measured(elbo, variance**0.5), None)
            draws = defensive_draws(key, family, moved, self.num_samples, self.scored)
            rests, gaps = jax.vmap(terms, out_axes=1)(draws.x)
            elbo = jnp.average(gaps, weights=draws.weights)
            spread = jnp.average((gaps - elbo) ** 2, weights=draws.weights) ** 0.5
            shares = jnp.full_like(rests, 1 / len(rests))
            by_score = None if any(self.scored.eta) else self._covariance(draws.x, shares, rests)
            return draws.mean(rests), (Measured(elbo, spread), by_score)

        gradient, (measured, by_score) = jax.grad(residual, has_aux=True)(eta)
        return jnp.stack([gradient, gradient if by_score is None else by_score]), measured

    def _covariance(self, x: Array, shares: Array, values: Array) -> Array:
        """`Cov[s, values]`, which is the gradient of their mean by the score."""
        for _ in range(2):  # far from zero, `s` magnifies what rounding leaves of the mean
            values -= jnp.sum(shares * values)
        along = jax.vmap(functools.partial(unbatched.inner_product, self.family), (None, 0))
        blank = jnp.zeros(self.family.param_shape, values.dtype)
        return jax.grad(lambda line: jnp.sum(shares * values * along(line, x)))(blank)

    def assess(self, step: int, eta: Array, is_differentiable: bool) -> Assessment:
        """From fresh draws. Reweighted, they also give the ELBO of members near the optimum."""
        family, key = self.family, jax.random.fold_in(self.key, step)
        over = functools.partial(jax.lax.map, batch_size=ELBO_BLOCK_DRAWS)

        def log_q(eta: Array) -> Array:
            return jax.vmap(functools.partial(unbatched.unchecked_log_prob, family, eta))(x)

        x = take_draws(key, jax.lax.stop_gradient(family), eta, ELBO_DRAWS, self.scored).x
        log_target, log_proposal = over(self.target, x), jax.lax.stop_gradient(log_q(eta))
        log_weights = jax.lax.stop_gradient(log_target) - log_proposal
        std_error = jnp.std(log_weights) / ELBO_DRAWS**0.5
        if self._points is not None:
            x = cast(self._points, eta.dtype)
            log_target, std_error = over(self.target, x), jnp.zeros_like(std_error)
            log_proposal = jnp.zeros_like(log_target)

        def shares_and_gaps(eta: Array) -> tuple[Array, Array]:
            return jax.nn.softmax((heights := log_q(eta)) - log_proposal), log_target - heights

        elbo = jnp.sum(jnp.multiply(*shares_and_gaps(eta)))
        if is_differentiable and eta.size <= MAX_DIFFERENTIATED_APPROXIMATION:
            eta = implicit_root(lambda eta: -self._covariance(x, *shares_and_gaps(eta)), eta)
        elif is_differentiable:
            eta += only_derivative(jnp.nan * elbo)
        return Assessment(eta, elbo, std_error, pareto_shape(log_weights))
