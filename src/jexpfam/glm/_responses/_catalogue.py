"""The catalogue of ready-made responses."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from jexpfam import families
from jexpfam.core import _ranges as ranges
from jexpfam.core._family import Function, with_args
from jexpfam.glm._responses import _unit_families as unit
from jexpfam.glm._responses._links import Link, LinkLike, as_link, to_linear, to_mean
from jexpfam.glm._responses._response import Recipe, Response, ready_made
from jexpfam.numerics._arrays import Data
from jexpfam.numerics._special import LOG_ROOT_TWO_PI, log1m_exp, logit, sigmoid, softplus
from jexpfam.numerics._special_gamma import gamma_excess
from jexpfam.numerics._static import bind
from jexpfam.numerics._status import is_concrete

_IDENTITY, _LOG, _LOGIT = as_link("identity"), as_link("log"), as_link("logit")
_TWEEDIE_POWER = ranges.Range("0, or at least 1", lambda p: (p == 0) | ((p >= 1) & (p < jnp.inf)))
_THETA = ranges.Range("positive (inf is the Poisson limit)", lambda theta: theta > 0)


def gaussian(link: LinkLike = "identity") -> Response:
    """Normal errors, with variance `φ`."""
    recipe = _scalar(as_link(link), _same, _same, _IDENTITY, saturated_log_density=_normal_peak)
    return ready_made("gaussian", unit.NORMAL, as_link(link), recipe, True)


def binomial(link: LinkLike = "logit", trials: Data = 1) -> Response:
    """`y` successes in `trials`, one number or one per row. Predictions are probabilities."""
    if isinstance(trials, int) and trials == 1:
        family = families.bernoulli()  # whose base measure costs nothing
    else:
        family = families.binomial(ranges.require("trials", trials, ranges.COUNT))
    advice = "`y` counts successes in `trials`. For proportions use `glm.quasi_binomial()`."
    recipe = _binomial(as_link(link), advice=advice, has_base_measure=bool(family.args))
    return ready_made("binomial", family, as_link(link), recipe)


def quasi_binomial(link: LinkLike = "logit", trials: Data = 1) -> Response:
    """The binomial's mean with `φ` times its variance; `y` is any number from 0 to `trials`."""
    family = with_args(unit.BINOMIAL, [ranges.require("trials", trials, ranges.NON_NEGATIVE)])
    recipe = _binomial(as_link(link), has_density=False)
    return ready_made("quasi_binomial", family, as_link(link), recipe, True)


def poisson(link: LinkLike = "log") -> Response:
    """Counts with variance `μ`."""
    advice = "For rates use an `offset`, or `glm.quasi_poisson()`."
    recipe = _scalar(as_link(link), _log, _exp, _LOG, advice=advice)
    return ready_made("poisson", families.poisson(), as_link(link), recipe)


def quasi_poisson(link: LinkLike = "log") -> Response:
    """Variance `φ μ`, for any `y ≥ 0`."""
    recipe = _scalar(as_link(link), _log, _exp, _LOG, has_density=False)
    return ready_made("quasi_poisson", unit.POISSON, as_link(link), recipe, True)


def gamma(link: LinkLike = "inverse") -> Response:
    """Positive `y` with variance `φ μ²`."""
    recipe = _scalar(
        as_link(link),
        _negative_inverse,
        _negative_inverse,
        as_link("inverse"),
        -1.0,
        saturated_log_density=_gamma_peak,
        advice="`y` must be positive. `glm.tweedie(1.5)` allows zeros.",
    )
    return ready_made("gamma", unit.GAMMA, as_link(link), recipe, True)


def inverse_gaussian(link: LinkLike = "inverse_squared") -> Response:
    """Positive `y` with variance `φ μ³`."""
    recipe = _scalar(
        as_link(link),
        unit.inverse_gaussian_natural,
        _inverse_gaussian_mean,
        as_link("inverse_squared"),
        -0.5,
        saturated_log_density=_inverse_gaussian_peak,
    )
    return ready_made("inverse_gaussian", unit.INVERSE_GAUSSIAN, as_link(link), recipe, True)


def tweedie(power: Data, link: LinkLike = "log") -> Response:
    """Variance `φ μ^power`, for a power of 0 or from 1 on. Below 2, `y` may hold exact zeros."""
    family = with_args(unit.TWEEDIE, [ranges.require("power", power, _TWEEDIE_POWER)])
    if is_concrete(power) and np.all(np.asarray(power) == 0):
        recipe = _scalar(as_link(link), _same, _same, _IDENTITY, has_density=False)
        return ready_made("tweedie", unit.NORMAL, as_link(link), recipe, True)
    recipe = _scalar(as_link(link), unit.tweedie_natural, unit.tweedie_mean, has_density=False)
    return ready_made("tweedie", family, as_link(link), recipe, True)


def negative_binomial(theta: Data | None = None, link: LinkLike = "log") -> Response:
    """Counts with variance `μ + μ²/θ`.

    `theta=None` estimates `θ` by maximum likelihood, as `Fit.auxiliary`. Data with no
    overdispersion then give `θ = inf` and the statistics of the Poisson fit.
    """
    value = math.nan if theta is None else ranges.require("theta", theta, _THETA)
    recipe = _scalar(
        as_link(link),
        _negative_binomial_natural,
        _negative_binomial_mean,
        estimates_arg=theta is None,
    )
    if as_link(link) == _LOG:
        recipe = dataclasses.replace(recipe, natural=_negative_binomial_of_log)
    family = with_args(unit.negative_binomial(), [value])
    return ready_made("negative_binomial", family, as_link(link), recipe)


def softmax(num_classes: int) -> Response:
    """Multinomial logistic regression of a class index `y`, with class 0 as the reference.

    There are `num_classes − 1` predictors, and a prediction holds `num_classes` probabilities.
    """
    return _softmax(ranges.require_size("num_classes", num_classes, least=2))


@functools.cache
def _softmax(size: int) -> Response:
    recipe = Recipe(
        natural=lambda z: jnp.pad(z, (1, 0)),
        linear=lambda eta: eta[1:] - eta[0],
        mean=lambda z: jax.nn.softmax(jnp.pad(z, (1, 0))),
        predictor_shape=(size - 1,),
        predictor_names=tuple(f"class {k}" for k in range(1, size)),
        is_canonical=True,
        has_base_measure=False,
        has_deviance=True,
        advice="`y` holds class indices, counted from 0.",
    )
    link = Link(lambda probs: jnp.log(probs[1:] / probs[0]), recipe.mean, "logit")
    return ready_made("softmax", unit.categorical(size), link, recipe)


def beta() -> Response:
    """Beta regression of `0 < y < 1`. The predictors are `logit E[y]` and the log precision."""
    return _beta()


@functools.cache
def _beta() -> Response:
    recipe = Recipe(
        natural=lambda z: jnp.exp(z[1]) * jnp.stack([sigmoid(z[0]), sigmoid(-z[0])]),
        linear=lambda eta: jnp.log(jnp.stack([eta[0] / eta[1], eta[0] + eta[1]])),
        mean=lambda z: sigmoid(z[0]),
        predictor_names=("mean", "precision"),
        has_deviance=False,
        advice="`y` must lie strictly between 0 and 1.",
    )
    return ready_made("beta", families.beta(), Link(inverse=recipe.mean, name="logit, log"), recipe)


def dirichlet(dim: int) -> Response:
    """Dirichlet regression of rows of `dim` shares. The predictors are the log concentrations."""
    return ready_made("dirichlet", families.dirichlet(dim), _LOG, _DIRICHLET)


_DIRICHLET = Recipe(natural=jnp.exp, linear=jnp.log, mean=jax.nn.softmax, has_deviance=False)


def gaussian_location_scale() -> Response:
    """Normal errors whose mean and log standard deviation are the two predictors."""
    link = Link(inverse=_LOCATION_SCALE.mean, name="identity, log")
    return ready_made("gaussian_location_scale", families.normal(), link, _LOCATION_SCALE)


def _shift_to_zero(eta: Array, y: Array) -> tuple[Array, Array]:
    shift = jax.lax.stop_gradient(-eta[0] / (2 * eta[1]))
    return jnp.stack([eta[0] + 2 * eta[1] * shift, eta[1]]), y - shift


_LOCATION_SCALE = Recipe(
    natural=lambda z: jnp.stack([z[0], -0.5]) * jnp.exp(-2 * z[1]),
    linear=lambda eta: jnp.stack([-eta[0] / (2 * eta[1]), -0.5 * jnp.log(-2 * eta[1])]),
    mean=lambda z: z[0],
    predictor_names=("loc", "log scale"),
    recentre=_shift_to_zero,
    has_deviance=False,
)


@functools.lru_cache(maxsize=256)
def _scalar(
    link: Link,
    from_mean: Function,
    mean_of: Function,
    canonical: Link | None = None,
    factor: float = 1.0,
    **fields: Any,
) -> Recipe:
    """The recipe for one predictor. With the `canonical` link, `η = factor · z`."""
    recipe = Recipe(
        natural=lambda z, *args: from_mean(to_mean(link, z), *args),
        linear=lambda eta, *args: to_linear(link, mean_of(eta, *args)),
        mean=lambda z: to_mean(link, z),
        predictor_shape=(),
        has_deviance=True,
        **fields,
    )
    if link != canonical:
        return recipe
    natural, linear = bind(_times, factor=factor), bind(_times, factor=1 / factor)
    return dataclasses.replace(recipe, natural=natural, linear=linear, is_canonical=True)


def _binomial(link: Link, **fields: Any) -> Recipe:
    recipe = _scalar(link, _logit, _sigmoid, _LOGIT, recentre=_count_the_rarer, **fields)
    return dataclasses.replace(recipe, natural=_LOG_ODDS.get(link, recipe.natural))


def _count_the_rarer(eta: Array, y: Array, trials: Array | int = 1) -> tuple[Array, Array]:
    # Floats tell a probability from 0 far longer than from 1.
    flip = 2 * y > trials
    return jnp.where(flip, -eta, eta), jnp.where(flip, trials - y, y)


def _cloglog_odds(z: Array, *_: Array) -> Array:
    hazard = jnp.exp(jnp.clip(z, -40, 40))
    return jnp.where(z <= -40, z, hazard + log1m_exp(-hazard))


# Log odds that hold where the probability itself rounds to 0 or 1.
_LOG_ODDS: dict[Link, Function] = {
    as_link("probit"): lambda z, *_: log_ndtr(z) - log_ndtr(-z),
    as_link("cloglog"): _cloglog_odds,
    as_link("cauchit"): lambda z, *_: jnp.log(jnp.arctan2(1, -z) / jnp.arctan2(1, z)),
    _LOG: lambda z, *_: z - log1m_exp(z),
}


def _times(value: Array, *_: Array, factor: float) -> Array:
    return factor * value


def _ignoring_args(function: Function) -> Function:
    return lambda value, *_: function(value)


_same, _log, _exp = _ignoring_args(jnp.asarray), _ignoring_args(jnp.log), _ignoring_args(jnp.exp)
_logit, _sigmoid = _ignoring_args(logit), _ignoring_args(sigmoid)


def _negative_inverse(value: Array) -> Array:
    return -1 / value


def _inverse_gaussian_mean(eta: Array) -> Array:
    return jax.lax.rsqrt(-2 * eta)


def _negative_binomial_of_log(log_mean: Array, theta: Array) -> Array:
    return -softplus(jnp.log(unit.finite_theta(theta)) - log_mean)


def _negative_binomial_natural(mu: Array, theta: Array) -> Array:
    return _negative_binomial_of_log(jnp.log(mu), theta)


def _negative_binomial_mean(eta: Array, theta: Array) -> Array:
    return unit.finite_theta(theta) / jnp.expm1(-eta)


def _normal_peak(y: Array, dispersion: Array) -> Array:
    return -0.5 * jnp.log(dispersion) - LOG_ROOT_TWO_PI


def _gamma_peak(y: Array, dispersion: Array) -> Array:
    return -gamma_excess(1 / dispersion) - jnp.log(y)


def _inverse_gaussian_peak(y: Array, dispersion: Array) -> Array:
    return _normal_peak(y, dispersion) - 1.5 * jnp.log(y)
