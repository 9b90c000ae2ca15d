"""What one row contributes to a GLM, derived from its response.

Here `z` is the linear predictor as a vector of length `K`, and `args` are those of one row.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.core._domain import interior_point, safe_step_size
from jexpfam.core._duality import diverges
from jexpfam.core._family import Family
from jexpfam.core._moment_matching import match_moments
from jexpfam.glm._responses import _links
from jexpfam.glm._responses._response import Response
from jexpfam.numerics._arrays import epsilon, nan_unless
from jexpfam.numerics._linalg import generalized_inverse, inner, total, whiten

# The two-point Gauss rule for the weight 1 − t on [0, 1], as (node, weight).
_GAUSS_RULE = [((4 + sign * math.sqrt(6)) / 10, (9 - sign * math.sqrt(6)) / 36) for sign in (-1, 1)]
# Stands in for the infinite log odds of certain success.
_CERTAIN = 1024.0


def from_mean(family: Family, mu: Array) -> Array:
    """`η(μ)`, unchecked. Tracing a status that nobody reads would slow down every first fit."""
    if family.closed_forms.from_mean is None:
        return match_moments(family, mu).eta
    return jnp.asarray(family.closed_forms.from_mean(mu, *family.args), mu.dtype)


def natural(response: Response, z: Array) -> Array:
    """`η(z)`."""
    recipe, link, family = response._recipe, response.link, response.family
    is_bounded = recipe.recentre is not None or _single.is_discrete(family)
    if (
        link is None
        or family.param_shape
        or not is_bounded
        or (recipe.natural and _links.is_named(link))
    ):
        return _natural(response, z)
    # Far out, a user's link rounds the mean onto its limit. That must not act as a wall.
    rough, precision = _natural(*jax.lax.stop_gradient((response, z))), jnp.finfo(z.dtype)
    eta = _natural(response, jnp.where(jnp.isinf(rough), jax.lax.stop_gradient(z), z))
    limit = jnp.where(rough > 0, -jnp.log(precision.epsneg), jnp.log(precision.tiny))
    return jnp.where(jnp.isinf(rough), limit, eta)


def _natural(response: Response, z: Array) -> Array:
    family, z = response.family, z.reshape(response.predictor_shape)
    if response._recipe.natural is not None:
        return response._recipe.natural(z, *family.args)
    if response.link is None:
        return z
    return from_mean(family, _links.to_mean(response.link, z))


def linear(response: Response, eta: Array) -> Array:
    """The `z` for which `natural` gives `η`."""
    if response._recipe.linear is not None:
        z = response._recipe.linear(eta, *response.family.args)
    elif response.link is None:
        z = eta
    else:
        z = _links.to_linear(response.link, _single.mean_map(response.family, eta))
    return z.reshape(-1)


def mean(response: Response, z: Array) -> Array:
    """The prediction on the scale of the response; NaN for a `z` that the model rules out."""
    if response._recipe.mean is not None:
        return response._recipe.mean(z.reshape(response.predictor_shape))
    if response.link is not None:
        return _links.to_mean(response.link, z.reshape(response.predictor_shape))
    eta = natural(response, z)
    return nan_unless(
        _single.in_domain(response.family, eta), _single.mean_map(response.family, eta)
    )


def _pair(response: Response, z: Array, y: Array) -> tuple[Array, Array]:
    """`(η, y)`, or a better conditioned pair with the same density."""
    eta, recentre = natural(response, z), response._recipe.recentre
    return (eta, y) if recentre is None else recentre(eta, y, *response.family.args)


def loss_and_size(response: Response, z: Array, y: Array) -> tuple[Array, Array]:
    """`A(η) − η·s(y)`, and the size of its terms. It is not finite outside the domain."""
    family, (eta, y) = response.family, _pair(response, z, y)
    partition, terms = _single.partition(family, eta), eta * _single.statistic(family, y)
    value = _within_domain(family, eta, partition - total(terms))
    return value, jnp.abs(partition) + total(jnp.abs(terms))


def loss(response: Response, z: Array, y: Array) -> Array:
    """The negative log density at dispersion 1, without the base measure."""
    return loss_and_size(response, z, y)[0]


def residual(response: Response, z: Array, y: Array) -> Array:
    """The gradient of the loss in `z`, of shape `(K,)`; `μ − s(y)` for the canonical link."""
    return jax.grad(loss, 1)(response, z, y)


def observed_information(response: Response, z: Array, y: Array) -> Array:
    """The Hessian of the loss in `z`, of shape `(K, K)`."""
    return jax.jacfwd(residual, 1)(response, z, y)


def information(response: Response, z: Array, y: Array) -> Array:
    """The expected Hessian `JᵀF(η)J`, of shape `(K, K)`. `y` only serves to recentre."""
    eta, push_forward = jax.linearize(lambda z: _pair(response, z, y)[0], z)
    jacobian = jax.vmap(push_forward)(jnp.eye(len(z), dtype=z.dtype))
    products = jax.vmap(lambda v: _single.fisher_product(response.family, eta, v))(jacobian)
    return jax.vmap(lambda a: jax.vmap(lambda b: total(a * b))(products))(jacobian)


def log_prob(response: Response, z: Array, y: Array) -> Array:
    """`log p(y | η(z))` at dispersion 1, for a valid `y`."""
    if not response._recipe.has_base_measure:
        return -loss(response, z, y)
    family, (eta, y) = response.family, _pair(response, z, y)
    return _within_domain(family, eta, _single.unchecked_log_prob(family, eta, y))


def _within_domain(family: Family, eta: Array, value: Array) -> Array:
    """Apply `domain`. Where `A` is not finite neither is `value`, so that needs no second look."""
    if family.domain is None:
        return value
    return nan_unless(jnp.all(family.domain(eta, *family.args)), value)


def is_valid(response: Response, y: Array) -> Array:
    """Whether `y` can enter a fit."""
    if _single.is_discrete(response.family):
        return _single.on_support(response.family, y)  # which spares the base measure
    return _single.is_observable(response.family, y)


def is_informative(response: Response, y: Array) -> Array:
    """False for a row whose `args` leave nothing to chance, such as zero trials."""
    reference = interior_point(response.family, jnp.finfo(y.dtype).dtype)
    return jnp.trace(_single.fisher(response.family, reference)) != 0


def is_on_limit(response: Response, z: Array, size: Array, y: Array) -> Array:
    """Whether the valid predictors end next to `z`, which is a sum of terms of the given `size`."""
    family, eps = response.family, epsilon(z)
    nudge = 64 * eps * size
    if family.closed_forms.from_mean is not None:
        # Nothing repels the mean from an observation on the edge, so the solver only nears it.
        on_edge = jnp.any(jnp.isinf(from_mean(family, _single.statistic(family, y))))
        nudge = jnp.where(on_edge, eps**0.6 * size, nudge)
    nudged = jax.vmap(lambda z: natural(response, z))(jnp.stack([z - nudge, z + nudge]))
    return jnp.any(jnp.isnan(nudged))


def has_saturated_model(response: Response, y: Array) -> Array:
    """Whether the likelihood of `y` alone is bounded, which it is not if a variance is free."""
    statistic = _single.statistic(response.family, y)
    match = match_moments(response.family, statistic)
    return ~diverges(response.family, match, statistic) & ~jnp.any(jnp.isnan(match.eta))


def saturated(response: Response, z: Array, y: Array) -> Array:
    """The `η` that fits the recentred `y` exactly. As a maximiser it needs no derivative."""
    statistic = _single.statistic(response.family, _pair(response, z, y)[1])
    return from_mean(*jax.lax.stop_gradient((response.family, statistic)))


def deviance(response: Response, z: Array, y: Array, best: Array | None = None) -> Array:
    """The unit deviance `2 B_A*(s(y), μ)`, where a saturated model exists.

    Where the direct formula cancels, `η` is close to the saturated one, and a two-point rule for
    `∫ (1 − t) δᵀFδ dt` is accurate. That is cheaper by far than the adaptive `kl_divergence`.
    """
    family, (eta, y) = response.family, _pair(response, z, y)
    statistic = _single.statistic(family, y)
    best = saturated(response, z, y) if best is None else best
    is_limit = total(jnp.isinf(best) | jnp.isinf(eta)) > 0
    best, eta = (jnp.where(value == jnp.inf, _CERTAIN, value) for value in (best, eta))
    # A's derivative in `args` may be NaN at an infinite η, where the term is constant anyway.
    steady = jax.tree.map(lambda arg: jnp.where(is_limit, jax.lax.stop_gradient(arg), arg), family)
    at_best = _single.partition(steady, best)
    terms = _single.partition(family, eta), -inner(eta, statistic), -at_best, inner(best, statistic)
    direct = (terms[0] + terms[1]) + (terms[2] + terms[3])

    family, eta, gap = jax.lax.stop_gradient((family, eta, jnp.where(is_limit, 0, eta - best)))
    integral = sum(
        weight * total(gap * _single.fisher_product(family, eta - (1 - node) * gap, gap))
        for node, weight in _GAUSS_RULE
    )
    rounding = 8 * epsilon(z) * sum(map(jnp.abs, terms))
    value = jnp.where(~is_limit & (jnp.abs(integral - direct) <= rounding), integral, direct)
    return 2 * (
        jax.lax.stop_gradient(jnp.maximum(value, 0)) + (direct - jax.lax.stop_gradient(direct))
    )


def pearson_square(response: Response, z: Array, y: Array) -> Array:
    """The squared Pearson residual, `(s − μ)ᵀF⁻¹(s − μ)`."""
    r, h = residual(response, z, y), information(response, z, y)
    return total(r[:, None] * generalized_inverse(h) * r)


def step_limit(response: Response, z: Array, change: Array) -> Array:
    """The largest multiple of a change in `z` that cannot cross a pole, for the canonical link."""
    eta, direction = jax.jvp(lambda z: natural(response, z), (z,), (change,))
    whitening = whiten(_single.fisher(response.family, eta))
    return safe_step_size(response.family, eta, direction, whitening)
