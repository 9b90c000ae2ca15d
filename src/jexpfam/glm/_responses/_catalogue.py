"""The catalogue of ready-made responses."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from jexpfam import families
from jexpfam.core._family import Family, with_args
from jexpfam.core._hooks import Function
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.glm._responses import _unit_families as unit
from jexpfam.glm._responses._links import Link, LinkLike, as_link, link_origin, to_linear, to_mean
from jexpfam.glm._responses._response import Formulas, Response, ready_made
from jexpfam.glm._responses._theta import EstimatedTheta, ModeratedTheta, UncertainTheta
from jexpfam.numerics._arrays import Data, as_numbers
from jexpfam.numerics._labels import keep_labels
from jexpfam.numerics.special._elementary import (
    LOG_ROOT_TWO_PI,
    log1m_exp,
    logit,
    sigmoid,
    softplus,
)
from jexpfam.numerics.special._gamma import gamma_excess
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import Structure, origin

_LOG = as_link("log")
_TWEEDIE_POWER = ranges.Range("0, or at least 1", lambda p: (p == 0) | ((p >= 1) & (p < jnp.inf)))
_THETA = ranges.Range("positive (inf is the Poisson limit)", lambda theta: theta > 0)


def gaussian(link: LinkLike = "identity") -> Response:
    """Normal errors, with variance `φ`."""
    return _scalar("gaussian", unit.NORMAL, link, _NORMAL, **_dispersed(_normal_peak))


def binomial(link: LinkLike = "logit", trials: Data = 1) -> Response:
    """`y` successes in `trials`, one number or one per row. Predictions are probabilities."""
    _require_link_first(link, trials)
    if isinstance(trials, int) and trials == 1:
        family = families.bernoulli()  # which has no binomial coefficient to compute
    else:
        family = with_args(families.binomial(2), [_fixed("trials", trials, ranges.COUNT)])
    advice = "`y` counts successes in `trials`. For proportions use `glm.quasi_binomial()`."
    scale = _BINOMIAL._replace(has_base_measure=bool(family.args))
    fields: Any = {
        "_advice": advice,
        "_from_trials": binomial,
        "_quasi": quasi_binomial,
        "variant": {"trials": 2 if family.args else 1},
    }
    return keep_labels(_scalar("binomial", family, link, scale, **fields), trials=trials)


def quasi_binomial(link: LinkLike = "logit", trials: Data = 1) -> Response:
    """The binomial's mean with `φ` times its variance; `y` is any number from 0 to `trials`."""
    _require_link_first(link, trials)
    family = with_args(unit.BINOMIAL, [_fixed("trials", trials, ranges.NON_NEGATIVE)])
    fields = _dispersed() | {"_from_trials": quasi_binomial}
    return keep_labels(_scalar("quasi_binomial", family, link, _BINOMIAL, **fields), trials=trials)


def poisson(link: LinkLike = "log") -> Response:
    """Counts with variance `μ`."""
    advice = "For rates use an `offset`, or `glm.quasi_poisson()`."
    return _scalar(
        "poisson", families.poisson(), link, _POISSON, _advice=advice, _quasi=quasi_poisson
    )


def quasi_poisson(link: LinkLike = "log") -> Response:
    """Variance `φ μ`, for any `y ≥ 0`."""
    return _scalar("quasi_poisson", unit.POISSON, link, _POISSON, **_dispersed())


def gamma(link: LinkLike = "inverse") -> Response:
    """Positive `y` with variance `φ μ²`."""
    advice = "`y` must be positive. `glm.tweedie(1.5)` allows zeros."
    return _scalar("gamma", unit.GAMMA, link, _GAMMA, **_dispersed(_gamma_peak), _advice=advice)


def inverse_gaussian(link: LinkLike = "inverse_squared") -> Response:
    """Positive `y` with variance `φ μ³`."""
    fields = _dispersed(_inverse_gaussian_peak)
    return _scalar("inverse_gaussian", unit.INVERSE_GAUSSIAN, link, _INVERSE_GAUSSIAN, **fields)


def tweedie(power: Data, link: LinkLike = "log") -> Response:
    """Variance `φ μ^power`, for a power of 0 or from 1 on. Below 2, `y` may hold exact zeros."""
    family = with_args(unit.TWEEDIE, [_fixed("power", power, _TWEEDIE_POWER)])
    if is_concrete(power) and np.all(np.asarray(power) == 0):
        return _scalar("tweedie", unit.NORMAL, link, _NORMAL, variant={"power": 0}, **_dispersed())
    scale = _MeanScale(unit.tweedie_natural, unit.tweedie_mean)
    return keep_labels(_scalar("tweedie", family, link, scale, **_dispersed()), power=power)


def negative_binomial(theta: Data | None = None, link: LinkLike = "log") -> Response:
    """Counts with variance `μ + μ²/θ`.

    `theta=None` estimates `θ` by maximum likelihood, as `Fit.auxiliary`. Data with no
    overdispersion then give `θ = inf` and the statistics of the Poisson fit. With the result of
    `moderated_theta`, tests and intervals allow for its error.
    """
    if isinstance(theta, ModeratedTheta):
        return uncertain_negative_binomial(link)._with_args([np.array(theta), theta.df])
    value = math.nan if theta is None else _fixed("theta", theta, _THETA)
    family = with_args(unit.negative_binomial(), [value])
    fields: Any = {"kind": EstimatedTheta} if theta is None else {"variant": {"theta": 1.0}}
    fields["_has_theta"] = True
    response = _scalar("negative_binomial", family, link, _NEGATIVE_BINOMIAL, **fields)
    return keep_labels(response, theta=theta)


def uncertain_negative_binomial(link: LinkLike) -> Response:
    """The response for a `ModeratedTheta`, with its `args` still to be set."""
    known = negative_binomial(1.0, link)
    call = origin("glm.negative_binomial with uncertain theta", link=link_origin(known.link))
    fields = {**known._structure.fields, "_arg_ndims": (0, 0)}
    return UncertainTheta.tree_unflatten((Structure(call, fields), ()), [1.0, math.inf])


def softmax(num_classes: int) -> Response:
    """Multinomial logistic regression of a class index `y`, with class 0 as the reference.

    There are `num_classes − 1` predictors, and a prediction holds `num_classes` probabilities.
    """
    size = ranges.require_size("num_classes", num_classes, least=2)
    return ready_made(
        "softmax",
        unit.categorical(size),
        _SOFTMAX_LINK,
        _SOFTMAX,
        static={"num_classes": size},
        predictor_shape=(size - 1,),
        _predictor_names=tuple(f"class {k}" for k in range(1, size)),
        _is_canonical=True,
        _advice="`y` holds class indices, counted from 0.",
    )


_SOFTMAX = Formulas(
    natural=lambda z: jnp.pad(z, (1, 0)),
    linear=lambda eta: eta[1:] - eta[0],
    mean=lambda z: jax.nn.softmax(jnp.pad(z, (1, 0))),
    has_base_measure=False,
)
_SOFTMAX_LINK = Link(lambda probs: jnp.log(probs[1:] / probs[0]), _SOFTMAX.mean, "logit")


def beta() -> Response:
    """Beta regression of `0 < y < 1`. The predictors are `logit E[y]` and the log precision."""
    return ready_made(
        "beta",
        families.beta(),
        Link(inverse=_BETA.mean, name="logit, log"),
        _BETA,
        static={},
        _predictor_names=("mean", "precision"),
        _has_deviance=False,
        _advice="`y` must lie strictly between 0 and 1.",
    )


_BETA = Formulas(
    natural=lambda z: jnp.exp(z[1]) * jnp.stack([sigmoid(z[0]), sigmoid(-z[0])]),
    linear=lambda eta: jnp.log(jnp.stack([eta[0] / eta[1], eta[0] + eta[1]])),
    mean=lambda z: sigmoid(z[0]),
)


def dirichlet(dim: int) -> Response:
    """Dirichlet regression of rows of `dim` shares. The predictors are the log concentrations."""
    formulas = Formulas(natural=jnp.exp, linear=jnp.log, mean=jax.nn.softmax)
    family, static = families.dirichlet(dim), {"dim": int(dim)}
    return ready_made("dirichlet", family, _LOG, formulas, static=static, _has_deviance=False)


def gaussian_location_scale() -> Response:
    """Normal errors whose mean and log standard deviation are the two predictors."""
    return ready_made(
        "gaussian_location_scale",
        families.normal(),
        Link(inverse=_LOCATION_SCALE.mean, name="identity, log"),
        _LOCATION_SCALE,
        static={},
        _predictor_names=("loc", "log scale"),
        _has_deviance=False,
    )


def _shift_to_zero(eta: Array, y: Array) -> tuple[Array, Array]:
    shift = jax.lax.stop_gradient(-eta[0] / (2 * eta[1]))
    return jnp.stack([eta[0] + 2 * eta[1] * shift, eta[1]]), y - shift


_LOCATION_SCALE = Formulas(
    natural=lambda z: jnp.stack([z[0], -0.5]) * jnp.exp(-2 * z[1]),
    linear=lambda eta: jnp.stack([-eta[0] / (2 * eta[1]), -0.5 * jnp.log(-2 * eta[1])]),
    mean=lambda z: z[0],
    recentre=_shift_to_zero,
)


class _MeanScale(NamedTuple):
    """How a scalar family's `η` and its prediction relate. Functions take its `args` last."""

    from_mean: Function
    mean_of: Function
    # With this link, `η = factor · z`.
    canonical: Link | None = None
    factor: float = 1.0
    # `η(z)` for the links at which the way through the mean would round.
    direct: Mapping[Link, Function] = {}
    recentre: Function | None = None
    has_base_measure: bool = True


def _scalar(
    name: str, family: Family, like: LinkLike, scale: _MeanScale, **fields: Any
) -> Response:
    """A response with one predictor."""
    link = as_link(like)
    natural = scale.direct.get(link, lambda z, *args: scale.from_mean(to_mean(link, z), *args))
    formulas = Formulas(
        natural,
        lambda eta, *args: to_linear(link, scale.mean_of(eta, *args)),
        lambda z: to_mean(link, z),
        scale.recentre,
        scale.has_base_measure,
    )
    if is_canonical := link == scale.canonical:
        formulas = dataclasses.replace(
            formulas,
            natural=lambda z, *_: scale.factor * z,
            linear=lambda eta, *_: eta / scale.factor,
        )
    fields |= {"_is_canonical": is_canonical, "_has_deviance": True}
    return ready_made(name, family, link, formulas, **fields)


def _require_link_first(link: Any, trials: Any) -> None:
    if not isinstance(link, str | Link) and not callable(link):
        raise TypeError(
            "The first argument of a binomial response is its link. Pass the numbers of trials by "
            "name, as in `glm.binomial(trials=10)`."
        )
    if isinstance(trials, str):
        raise ValueError(
            f"A response cannot read the column {trials!r}. Pass its name to the fit, as in "
            f"`glm.fit_formula(glm.binomial(), ..., trials={trials!r})`, or pass the column itself."
        )


def _dispersed(saturated_log_density: Function | None = None) -> dict[str, Any]:
    return {"estimate_dispersion": True, "_saturated_log_density": saturated_log_density}


def _fixed(name: str, value: Data, allowed: ranges.Range) -> Any:
    """Check a quantity such as `trials`. NumPy data stay NumPy's, so nothing rounds or compiles."""
    if not isinstance(value, Array) and is_concrete(value):
        with jax.enable_x64(True), np.errstate(invalid="ignore"):
            numbers = np.array(as_numbers(name, value), float)
            if np.all(allowed.test(numbers)):  # type: ignore[arg-type]
                return numbers if numbers.ndim else float(numbers)
    return ranges.require(name, value, allowed)


def _count_the_rarer(eta: Array, y: Array, trials: Array | int = 1) -> tuple[Array, Array]:
    # A probability near 0 keeps its digits and one near 1 does not, so count the rarer outcome.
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


def _negative_binomial_of_log(log_mean: Array, theta: Array) -> Array:
    return -softplus(jnp.log(unit.finite_theta(theta)) - log_mean)


def _normal_peak(y: Array, dispersion: Array) -> Array:
    return -0.5 * jnp.log(dispersion) - LOG_ROOT_TWO_PI


def _gamma_peak(y: Array, dispersion: Array) -> Array:
    return -gamma_excess(1 / dispersion) - jnp.log(y)


def _inverse_gaussian_peak(y: Array, dispersion: Array) -> Array:
    return _normal_peak(y, dispersion) - 1.5 * jnp.log(y)


_NORMAL = _MeanScale(jnp.asarray, jnp.asarray, as_link("identity"))
_POISSON = _MeanScale(jnp.log, jnp.exp, _LOG)
_GAMMA = _MeanScale(lambda mu: -1 / mu, lambda eta: -1 / eta, as_link("inverse"), -1.0)
_INVERSE_GAUSSIAN = _MeanScale(
    unit.inverse_gaussian_natural,
    lambda eta: jax.lax.rsqrt(-2 * eta),
    as_link("inverse_squared"),
    -0.5,
)
_BINOMIAL = _MeanScale(
    lambda p, *_: logit(p),
    lambda eta, *_: sigmoid(eta),
    as_link("logit"),
    direct=_LOG_ODDS,
    recentre=_count_the_rarer,
)
_NEGATIVE_BINOMIAL = _MeanScale(
    lambda mu, theta: _negative_binomial_of_log(jnp.log(mu), theta),
    lambda eta, theta: unit.finite_theta(theta) / jnp.expm1(-eta),
    direct={_LOG: _negative_binomial_of_log},
)
