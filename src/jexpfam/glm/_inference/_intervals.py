"""Confidence intervals for predictions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._inference._estimates import Internals, degrees_of_freedom
from jexpfam.glm._inference._predict import with_blank_outcomes
from jexpfam.glm._inference._tails import critical_value
from jexpfam.glm._responses._calculus import extend, mean_at
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import total


def prediction_intervals(batch: Batch, fit: Internals, df: Any, tail: Array, kind: str) -> Array:
    """Lower and upper limits, on the last axis."""
    assert fit.covariance is not None
    xp, (view, z) = batch.backend.xp, fit.point.on(batch)
    # The covariance is used as it is, since a robust one may have no Cholesky root.
    spread = view.spread(fit.covariance, xp.eye(len(fit.covariance), dtype=z.dtype))
    spread = critical_value(tail, degrees_of_freedom(*df)) ** 2 * spread
    if kind == "linear":
        reach = xp.sqrt(xp.maximum(xp.diagonal(spread)[:, : len(z)], 0))
        limits = xp.stack([z.T - reach, z.T + reach], axis=-1)
        return limits.reshape(-1, *batch.likelihood.predictor_shape, 2)
    one_row = _through_link if len(spread) == 1 else _delta_method
    return xp.moveaxis(with_blank_outcomes(view.batch, z).map_rows(one_row, z, spread), -1, 0)


def _delta_method(likelihood: Likelihood, z: Array, spread: Array, _: Any) -> Array:
    mean, values = functools.partial(mean_at, likelihood), extend(likelihood, z)[: len(spread)]
    slopes = jax.jacfwd(mean)(values)
    products = slopes[..., None] * slopes[..., None, :]
    variance = jnp.sum(products * jnp.broadcast_to(spread, products.shape), axis=(-2, -1))
    half_width = jnp.sqrt(jnp.maximum(variance, 0))
    return jnp.stack([mean(values) - half_width, mean(values) + half_width], axis=-1)


def _through_link(likelihood: Likelihood, z: Array, spread: Array, _: Any) -> Array:
    """Map the interval of the one predictor, cut where it leaves the link's range."""
    centre, slope = jax.jvp(likelihood._mean, (z,), (jnp.ones_like(z),))
    reach = jnp.sqrt(jnp.maximum(spread[0], 0)) * jnp.where(total(slope) < 0, -1, 1)

    def limit(side: Array) -> Array:
        share = _valid_share(*jax.lax.stop_gradient((likelihood, z, side * reach, centre, side)))
        value = likelihood._mean(z + share * side * reach)
        at_pole = (share < 1) & (jnp.abs(value) * epsilon(z) ** 0.5 > jnp.abs(centre))
        return jnp.where(at_pole, side * jnp.inf, value)

    return jax.vmap(limit, out_axes=-1)(jnp.array([-1, 1], z.dtype))


def _valid_share(
    likelihood: Likelihood, z: Array, step: Array, centre: Array, side: Array
) -> Array:
    """The share of `step` over which the mean stays valid and on its `side`; NaN if none is."""
    eps = epsilon(z)

    def is_valid(share: Array) -> Array:
        moved = z + share * step
        in_order = side * (likelihood._mean(moved) - centre) >= -8 * eps * jnp.abs(centre)
        return jnp.all(in_order) & ~jnp.any(jnp.isnan(likelihood._natural_params(moved)))

    def bisect(state: tuple[Array, Array]) -> tuple[Array, Array]:
        share, gap = state
        return jnp.where(is_valid(share + gap), share + gap, share), gap / 2

    whole = is_valid(jnp.ones((), z.dtype))
    start = whole.astype(z.dtype), jnp.where(whole, 0, 0.5).astype(z.dtype)
    share = jax.lax.while_loop(lambda state: state[1] > 4 * eps, bisect, start)[0]
    return jnp.where(share > 0, share, jnp.nan)
