"""Families on the real line, and the normal's exponential and its labelled mixture."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core._family import Family, revised, with_args
from jexpfam.core._hooks import Bijection, ClosedForms, Frame, Parameterization, Traits
from jexpfam.core.combinators._transform import transform
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.core.supports._constrained import Joint
from jexpfam.families._common import (
    NEGATIVE_ETA,
    STANDARD_NORMAL_ENTROPY,
    anywhere,
    conjugate_to,
    factory,
    natural_decay,
    resolvable,
)
from jexpfam.families._conjugate import normal_gamma
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import Data, nan_unless
from jexpfam.numerics._linalg import inner
from jexpfam.numerics.special import _divergences as divergences
from jexpfam.numerics.special import _tails as tails
from jexpfam.numerics.special._bijections import from_positive, positive
from jexpfam.numerics.special._elementary import LOG_ROOT_TWO_PI, logit, sigmoid, softplus
from jexpfam.numerics.special._logits import (
    nearly_certain,
)


def _loc(eta: Array) -> Array:
    return eta[0] / (-2 * eta[1])


def _variance(eta: Array) -> Array:
    return -0.5 / eta[1]


def natural_normal(loc: Array, variance: Array) -> Array:
    """`(m/σ², −1/(2σ²))` along a new last axis. One rounded `1/σ²` keeps their ratio true."""
    precision = 1 / variance
    return jnp.stack([loc * precision, -precision / 2], axis=-1)


def _entropy(eta: Array) -> Array:
    return STANDARD_NORMAL_ENTROPY - jnp.log(-2 * eta[1]) / 2


def _in_domain(eta: Array) -> Array:
    # Tests that `η₂ < 0` and that `η₁² / (−2η₂)` is finite. XLA would not fuse a division here.
    scaled = eta[0] * float(jnp.finfo(eta.dtype).max) ** -0.5
    return (scaled * scaled < -2 * eta[1]) & (eta[1] > -jnp.inf)


def location_gap(p: Array, q: Array, square_p: Array, square_q: Array) -> Array:
    """`(m_q − m_p) / σ_q²`, from the coefficients of `x` and of `x²` in two normals."""
    close = jnp.abs(square_q - square_p) < -square_p / 2
    linear, square = jnp.where(close, q - p, q), jnp.where(close, square_q - square_p, square_q)
    return linear + 2 * square * (p * (-0.5 / square_p))


@jax.custom_jvp
def _kl_divergence(p: Array, q: Array) -> Array:
    gap = location_gap(p[0], q[0], p[1], q[1])
    return (divergences.of_log(p[1], q[1]) + gap * (gap * _variance(q))) / 2


def _slope_in_p(tangent: Array, _: Array, p: Array, q: Array) -> Array:
    """`F(η_p)(η_p − η_q)`, with its large terms cancelled."""
    variance, (linear, square) = _variance(p), jnp.unstack(tangent)
    pull = location_gap(p[0], q[0], p[1], q[1]) * variance
    return -pull * linear - 2 * (p[0] * pull + variance * (q[1] - p[1])) * variance * square


def _slope_in_q(tangent: Array, _: Array, p: Array, q: Array) -> Array:
    """`μ_q − μ_p`, with its large terms cancelled."""
    variance, (linear, square) = _variance(q), jnp.unstack(tangent)
    push = location_gap(p[0], q[0], p[1], q[1]) * variance
    widening = 2 * _variance(p) * (q[1] - p[1]) * variance
    return push * linear + ((2 * p[0] * _variance(p) + push) * push + widening) * square


_kl_divergence.defjvps(_slope_in_p, _slope_in_q)


def _solve_fisher(eta: Array, v: Array, damping: Array) -> Array:
    """Cramer's rule, divided through by the variance."""
    loc, variance = _loc(eta), _variance(eta)
    centred, ratio = v[1] - 2 * loc * v[0], damping / variance
    determinant = 2 * variance**2 + damping * (1 + 4 * loc**2 + 2 * variance + ratio)
    first = (2 * variance + ratio) * v[0] - 2 * loc * centred
    return jnp.stack([first, centred + ratio * v[1]]) / determinant


_NORMAL_GAMMA_PRIOR = conjugate_to(
    normal_gamma,
    lambda mu, n: {
        "loc": mu[0],
        "count": n,
        "concentration": (n + 3) / 2,
        "rate": n * (mu[1] - mu[0] ** 2) / 2,
    },
    lambda theta: jnp.stack([theta[1] * theta[0], -theta[1] / 2]),
)


@factory
def normal() -> Family:
    """The normal family with a free mean and variance.

    - Observation: any real `x`
    - s: `(x, x²)`
    - M: `−½ log 2π`
    - A: `−η₁²/(4η₂) − ½ log(−2η₂)`
    - Domain: `η₂ < 0`
    - Standard: `loc = −η₁/(2η₂)`, `scale = 1/√(−2η₂)`
    """
    return Family(
        sufficient_statistic=lambda x: jnp.stack([x, x**2]),
        log_base_measure=lambda x: -LOG_ROOT_TWO_PI,
        log_partition=lambda eta: (eta[0] * _loc(eta) - jnp.log(-2 * eta[1])) / 2,
        support=supports.real(),
        domain=lambda eta: eta[1] < 0,
        interior_point=(0.0, -0.5),
        sampler=lambda key, eta: (
            _loc(eta) + jnp.sqrt(_variance(eta)) * variates.normal(key, eta[0])
        ),
        standard=Parameterization(
            lambda eta: {"loc": _loc(eta), "scale": jnp.sqrt(_variance(eta))},
            lambda loc, scale: natural_normal(loc, scale**2),
            {"loc": ranges.FINITE, "scale": ranges.POSITIVE},
        ),
        closed_forms=ClosedForms(
            from_mean=lambda mu: natural_normal(mu[0], resolvable(mu[1] - mu[0] ** 2, mu[1])),
            log_prob=lambda eta, x: (
                eta[1] * (x - _loc(eta)) ** 2 + jnp.log(-2 * eta[1]) / 2 - LOG_ROOT_TWO_PI
            ),
            entropy=_entropy,
            mean=_loc,
            variance=_variance,
            in_domain=_in_domain,
            kl_divergence=_kl_divergence,
            solve_fisher=_solve_fisher,
            log_tails=lambda eta, x: tails.normal_tails((x - _loc(eta)) * jnp.sqrt(-2 * eta[1])),
        ),
        unconstrained=Bijection(
            lambda h: natural_normal(h[0], positive(h[1]) ** 2),
            lambda eta: jnp.stack([_loc(eta), from_positive(jnp.sqrt(_variance(eta)))]),
        ),
        frame=Frame(lambda mu: mu[0], lambda eta, c: jnp.stack([eta[0] + 2 * c * eta[1], eta[1]])),
        _traits=_NORMAL_GAMMA_PRIOR,
    )


@factory
def log_normal() -> Family:
    """The exponential of a normal variable.

    - Observation: `x > 0`
    - s: `(log x, log² x)`
    - M: `−log x − ½ log 2π`
    - A: `−η₁²/(4η₂) − ½ log(−2η₂)`
    - Domain: `η₂ < 0`
    - Standard: `loc` and `scale` of `log x`
    """
    return revised(
        transform(
            normal(),
            jnp.exp,
            jnp.log,
            log_det_jacobian=lambda x: -jnp.log(x),
            support=supports.positive(),
        ),
        entropy=lambda eta: _entropy(eta) + _loc(eta),
        mean=lambda eta: jnp.exp(_loc(eta) + _variance(eta) / 2),
        variance=lambda eta: jnp.expm1(_variance(eta)) * jnp.exp(2 * _loc(eta) + _variance(eta)),
    )


def _centred_log_prob(x: Array, scale: Array) -> Array:
    return -0.5 * (x / scale) ** 2 - jnp.log(scale) - LOG_ROOT_TWO_PI


_NORMAL_KNOWN_SCALE = Family(
    sufficient_statistic=lambda x, scale: x,
    log_base_measure=_centred_log_prob,
    log_partition=lambda eta, scale: 0.5 * (scale * eta) ** 2,
    args=(1.0,),
    support=supports.real(),
    domain=anywhere,
    interior_point=0.0,
    sampler=lambda key, eta, scale: eta * scale**2 + scale * variates.normal(key, eta),
    standard=Parameterization(
        lambda eta, scale: {"loc": eta * scale**2},
        lambda scale, loc: loc / scale**2,
        {"loc": ranges.FINITE},
    ),
    closed_forms=ClosedForms(
        from_mean=lambda mu, scale: mu / scale**2,
        log_prob=lambda eta, x, scale: _centred_log_prob(x - eta * scale**2, scale),
        entropy=lambda eta, scale: STANDARD_NORMAL_ENTROPY + jnp.log(scale),
        mean=lambda eta, scale: eta * scale**2,
        variance=lambda eta, scale: scale**2,
        kl_divergence=lambda p, q, scale: 0.5 * (scale * (q - p)) ** 2,
        log_tails=lambda eta, x, scale: tails.normal_tails((x - eta * scale**2) / scale),
    ),
    unconstrained=Bijection(lambda h, scale: h / scale**2, lambda eta, scale: eta * scale**2),
    _traits=conjugate_to(
        normal,
        lambda mu, n, scale: {"loc": mu, "scale": scale / jnp.sqrt(n)},
        lambda loc, scale: loc / scale**2,
    ),
)


@factory
def normal_known_scale(scale: Data) -> Family:
    """The normal family with its standard deviation fixed at `σ = scale`.

    - Observation: any real `x`
    - s: `x`
    - M: `−x²/(2σ²) − log(σ √2π)`
    - A: `σ²η²/2`
    - Domain: any `η`
    - Standard: `loc = σ²η`
    """
    return with_args(
        _NORMAL_KNOWN_SCALE, [ranges.require_unrounded("scale", scale, ranges.POSITIVE)]
    )


_LAPLACE = Family(
    sufficient_statistic=lambda x, loc: jnp.abs(x - loc),
    log_base_measure=lambda x, loc: -math.log(2),
    log_partition=lambda eta, loc: -jnp.log(-eta),
    args=(0.0,),
    support=supports.real(),
    sampler=lambda key, eta, loc: loc - jax.random.laplace(key, (), eta.dtype) / eta,
    standard=Parameterization(
        lambda eta, loc: {"scale": -1 / eta},
        lambda loc, scale: -1 / scale,
        {"scale": ranges.POSITIVE},
    ),
    closed_forms=ClosedForms(
        from_mean=lambda mu, loc: natural_decay(1.0, mu),
        entropy=lambda eta, loc: 1 - jnp.log(-eta / 2),
        mean=lambda eta, loc: loc,
        variance=lambda eta, loc: 2 / eta**2,
        kl_divergence=lambda p, q, loc: divergences.of_log(p, q),
        log_tails=lambda eta, x, loc: tails.with_complement(
            x < loc, eta * jnp.where(x < loc, loc - x, x - loc) - math.log(2)
        ),
    ),
    **NEGATIVE_ETA,
)


@factory
def laplace(loc: Data) -> Family:
    """The double exponential around a fixed centre `m = loc`.

    - Observation: any real `x`
    - s: `abs(x − m)`
    - M: `−log 2`
    - A: `−log(−η)`
    - Domain: `η < 0`
    - Standard: `scale = −1/η`
    """
    return with_args(_LAPLACE, [ranges.require_unrounded("loc", loc, ranges.FINITE)])


def _label_logit(eta: Array, scale: Array) -> Array:
    return eta[0] + scale**2 / 2 * (eta[2] - eta[1]) * (eta[2] + eta[1])


def _label_probs(eta: Array, scale: Array) -> Array:
    return sigmoid(jnp.array([-1, 1], eta.dtype) * _label_logit(eta, scale))


def _labelled_natural(scale: Array, logits: Array, loc: Array) -> Array:
    # A certain label gets a finite logit, since `A` is infinite at `+inf`.
    logits = nearly_certain(logits)
    offset = logits - (loc[1] - loc[0]) * (loc[1] + loc[0]) / (2 * scale**2)
    return jnp.concatenate([offset[None], loc / scale**2])


def _labelled_from_mean(mu: Array, scale: Array) -> Array:
    shares = jnp.stack([1 - mu[0], mu[0]])
    eta = _labelled_natural(scale, logit(mu[0]), mu[1:] / jnp.where(shares == 0, 1, shares))
    return nan_unless(jnp.all((shares > 0) | (mu[1:] == 0)), eta)


def _labelled_log_prob(eta: Array, x: Array, scale: Array) -> Array:
    label = -softplus((1 - 2 * x[0]) * _label_logit(eta, scale))
    return label + _centred_log_prob(x[1] - scale**2 * jnp.where(x[0] == 1, eta[2], eta[1]), scale)


def _labelled_draw(key: Array, eta: Array, scale: Array) -> Array:
    label_key, value_key = jax.random.split(key)
    label = variates.bernoulli(label_key, _label_logit(eta, scale))
    loc = scale**2 * jnp.where(label, eta[2], eta[1])
    return jnp.stack([label, loc + scale * variates.normal(value_key, loc)])


def _labelled_entropy(eta: Array, scale: Array) -> Array:
    surprises = softplus(jnp.array([1, -1], eta.dtype) * _label_logit(eta, scale))
    return inner(_label_probs(eta, scale), surprises) + STANDARD_NORMAL_ENTROPY + jnp.log(scale)


def _labelled_mean(eta: Array, scale: Array) -> Array:
    probs = _label_probs(eta, scale)
    return jnp.stack([probs[1], scale**2 * inner(probs, eta[1:])])


def _labelled_variance(eta: Array, scale: Array) -> Array:
    label = jnp.prod(_label_probs(eta, scale))
    return jnp.stack([label, scale**2 + label * (scale**2 * (eta[2] - eta[1])) ** 2])


def _labelled_shift(eta: Array, centre: Array, scale: Array) -> Array:
    return jnp.append(eta[0] + centre[1] * (eta[2] - eta[1]), eta[1:] - centre[1] / scale**2)


_BERNOULLI_NORMAL = Family(
    sufficient_statistic=lambda x, scale: jnp.stack([x[0], (1 - x[0]) * x[1], x[0] * x[1]]),
    log_base_measure=lambda x, scale: _centred_log_prob(x[1], scale),
    log_partition=lambda eta, scale: (scale * eta[1]) ** 2 / 2 + softplus(_label_logit(eta, scale)),
    args=(1.0,),
    event_shape=(2,),
    support=Joint(((supports.integers(0, 1), (1,)), (supports.real(), (1,)))),
    domain=anywhere,
    interior_point=0.0,
    sampler=_labelled_draw,
    standard=(
        Parameterization(
            lambda eta, scale: {"logits": _label_logit(eta, scale), "loc": scale**2 * eta[1:]},
            _labelled_natural,
            {"loc": ranges.FINITE},
        ),
        Parameterization(
            lambda eta, scale: {"probs": _label_probs(eta, scale)[1], "loc": scale**2 * eta[1:]},
            lambda scale, probs, loc: _labelled_natural(scale, logit(probs), loc),
            {"probs": ranges.PROBABILITY},
        ),
    ),
    closed_forms=ClosedForms(
        from_mean=_labelled_from_mean,
        log_prob=_labelled_log_prob,
        entropy=_labelled_entropy,
        mean=_labelled_mean,
        variance=_labelled_variance,
    ),
    unconstrained=Bijection(
        lambda h, scale: _labelled_natural(scale, h[0], h[1:]),
        lambda eta, scale: jnp.append(_label_logit(eta, scale), scale**2 * eta[1:]),
    ),
    frame=Frame(lambda mu, scale: jnp.stack([0, mu[1] + mu[2]]), _labelled_shift),
    _traits=Traits(smooth_draws=False),  # the value jumps with its label
)


@factory
def bernoulli_normal(scale: Data) -> Family:
    """A label `z`, and a normal value `y` of fixed `σ = scale` whose mean depends on the label.

    - Observation: `(z, y)`, with `z` 0 or 1
    - s: `(z, (1 − z) y, z y)`
    - M: `−y²/(2σ²) − log(σ √2π)`
    - A: `log(exp(σ²η₂²/2) + exp(η₁ + σ²η₃²/2))`
    - Domain: any `η`
    - Standard: `logits` or `probs` of `z = 1`, and `loc = σ²(η₂, η₃)`, the two means
    """
    return with_args(_BERNOULLI_NORMAL, [ranges.require_unrounded("scale", scale, ranges.POSITIVE)])
