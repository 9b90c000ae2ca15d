"""Families on the unit interval and on the simplex."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._family import Family, revised
from jexpfam.core._hooks import ClosedForms, Parameterization
from jexpfam.core.combinators._product import product
from jexpfam.core.combinators._transform import transform
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.core.supports._constrained import simplex
from jexpfam.families._common import (
    ABOVE_ZERO,
    ANY_ETA,
    LOGITS_OR_PROBABILITY,
    anywhere,
    factory,
    factory_from_dim_2,
    pole_at_zero,
)
from jexpfam.families._gamma import rough_inverse_digamma
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._linalg import total
from jexpfam.numerics.special import _divergences as divergences
from jexpfam.numerics.special import _tails as tails
from jexpfam.numerics.special._elementary import half_deviance, log_or_zero, log_sum_exp, polynomial
from jexpfam.numerics.special._gamma import (
    bernoulli_number,
    gamma_excess,
    log_beta,
    log_shares,
    sum_of_others,
    sum_over_shares,
    whole,
)


def _log_prob(eta: Array, x: Array, log_x: Array | None = None) -> Array:
    """The Dirichlet log density as a sum of deviances, since large `log Γ` terms would cancel.

    `log_x` may be given where it is known better than `x`. It must be 0 where `x` is 0.
    """

    def term(a: Array, log_share: Array, x: Array, *given: Array) -> Array:
        log_x = given[0] if given else log_or_zero(x)
        deviance = half_deviance(a, size * x - a, log_share - log_x)
        return pole_at_zero(x, a - 1) - gamma_excess(a) - deviance - log_x

    size, logs = whole(eta), () if log_x is None else (log_x,)
    return gamma_excess(size) + sum_over_shares(term, eta, x, *logs)


def _entropy(eta: Array) -> Array:
    def term(a: Array, log_share: Array) -> Array:
        return gamma_excess(a) + log_share - (a - 1) * (gamma_excess(a, 1) - common)

    common = gamma_excess(whole(eta), 1)
    return sum_over_shares(term, eta) - gamma_excess(whole(eta))


def _variance(eta: Array) -> Array:
    size = total(eta)
    return eta / size * (sum_of_others(eta) / size) / (size + 1)


def _guess(mu: Array) -> Array:
    """With `ψ(a) ≈ log(a − ½)`, how far `Σ e^μ` falls short of 1 gives the sum of `η`."""
    shortfall = -jnp.expm1(log_sum_exp(mu))
    return rough_inverse_digamma(mu + jnp.log((len(mu) - 1) / (2 * shortfall)))


def _in_domain(eta: Array) -> Array:
    return whole(jnp.where(eta > 0, eta, jnp.inf)) < jnp.inf


def _solve_fisher(eta: Array, v: Array, damping: Array) -> Array:
    """`F` is `diag ψ′(η)` less the constant `ψ′(Σ η)`, which suits Sherman and Morrison."""
    size = jnp.sum(eta)
    excess, common = gamma_excess(eta, 2) + damping, gamma_excess(size, 2)
    inverse = eta / (1 + eta * excess)
    # `1/ψ′(Σ η) − Σ inverse`. Both terms are near `Σ η`, so that is left out of each.
    slack = jnp.sum(eta * excess * inverse) - size * common * size / (1 + size * common)
    return inverse * (v + jnp.sum(inverse * v) / slack)


def _beta_log_prob(eta: Array, x: Array) -> Array:
    logs = jnp.stack([log_or_zero(x), jnp.log1p(-jnp.where(x == 1, 0, x))])
    return _log_prob(eta, jnp.stack([x, 1 - x]), logs)


@factory
def beta() -> Family:
    """A proportion.

    - Observation: `0 < x < 1`
    - s: `(log x, log(1 − x))`
    - M: `−log x − log(1 − x)`
    - A: `log Γ(η₁) + log Γ(η₂) − log Γ(η₁ + η₂)`
    - Domain: `η > 0`
    - Standard: `concentration1 = η₁`, `concentration0 = η₂`
    """
    return Family(
        sufficient_statistic=lambda x: jnp.stack([jnp.log(x), jnp.log1p(-x)]),
        log_base_measure=lambda x: -jnp.log(x) - jnp.log1p(-x),
        log_partition=log_beta,
        support=supports.interval(0.0, 1.0),
        domain=lambda eta: (eta[0] > 0) & (eta[1] > 0),
        interior_point=1.0,
        sampler=variates.beta,
        standard=Parameterization(
            lambda eta: {"concentration1": eta[0], "concentration0": eta[1]},
            lambda concentration1, concentration0: jnp.stack([concentration1, concentration0]),
            {"concentration1": ranges.POSITIVE, "concentration0": ranges.POSITIVE},
        ),
        closed_forms=ClosedForms(
            guess_from_mean=_guess,
            log_prob=_beta_log_prob,
            entropy=_entropy,
            mean=lambda eta: eta[0] / total(eta),
            variance=lambda eta: _variance(eta)[0],
            log_tails=lambda eta, x: tails.beta_tails(eta[0], eta[1], jnp.log(x), jnp.log1p(-x)),
            in_domain=_in_domain,
            kl_divergence=divergences.of_log_beta,
        ),
        unconstrained=ABOVE_ZERO,
    )


@factory_from_dim_2
def dirichlet(dim: int) -> Family:
    """`D = dim` proportions of a whole.

    - Observation: `D` positive numbers with a sum of 1
    - s: `log x`
    - M: `−Σ log x`
    - A: `Σ log Γ(η) − log Γ(Σ η)`
    - Domain: `η > 0`
    - Standard: `concentration = η`
    """
    return Family(
        sufficient_statistic=jnp.log,
        log_base_measure=lambda x: -total(jnp.log(x)),
        log_partition=log_beta,
        event_shape=(dim,),
        support=simplex(),
        domain=anywhere,
        interior_point=1.0,
        sampler=variates.dirichlet,
        standard=Parameterization(
            lambda eta: {"concentration": eta},
            lambda concentration: concentration,
            {"concentration": ranges.POSITIVE},
        ),
        closed_forms=ClosedForms(
            guess_from_mean=_guess,
            log_prob=_log_prob,
            entropy=_entropy,
            mean=lambda eta: eta / total(eta),
            variance=_variance,
            in_domain=_in_domain,
            kl_divergence=divergences.of_log_beta,
            solve_fisher=_solve_fisher,
        ),
        unconstrained=ABOVE_ZERO,
    )


def _break_stick(taken: Array, left: Array) -> Array:
    return jnp.append(taken, 1) * jnp.cumprod(jnp.concatenate([jnp.ones(1, left.dtype), left]))


def _stick_draw(key: Array, eta: Array) -> Array:
    # Draws `z` and `1 − z` as a pair, since the subtraction loses its digits for a `z` near 1.
    pairs = eta.reshape(-1, 2)
    shares, logs = jax.vmap(variates.dirichlet_and_log)(variates.split(key, (len(pairs),)), pairs)
    log_x = jnp.append(logs[:, 0], 0) + jnp.cumsum(jnp.pad(logs[:, 1], (1, 0)))
    return variates.above_zero(_break_stick(*shares.T), log_x)


def _stick_lengths(x: Array) -> Array:
    return jax.lax.cumsum(x, reverse=True)[:-1]


def _stick_statistic(x: Array) -> Array:
    # Takes `1 − z` from the sum of the later entries, which keeps its digits for a `z` near 1.
    rest = jax.lax.cumsum(x, reverse=True)[1:]
    return jax.vmap(log_shares)(jnp.stack([x[:-1], rest], axis=1)).reshape(-1)


def _stick_log_prob(eta: Array, x: Array) -> Array:
    lengths = _stick_lengths(x)
    rest = jnp.append(lengths[1:], x[-1])
    shares = jnp.stack([x[:-1], rest], axis=1) / lengths[:, None]
    terms = jax.vmap(_log_prob)(eta.reshape(-1, 2), shares)
    return jnp.sum(terms - jnp.log(lengths))


def _stick_mean(eta: Array) -> Array:
    sizes = eta[::2] + eta[1::2]
    return _break_stick(eta[::2] / sizes, eta[1::2] / sizes)


def _stick_variance(eta: Array) -> Array:
    a, b = eta[::2], eta[1::2]
    # The logs of E[z²]/E[z]² add up over independent factors.
    taken, left = jnp.log1p(b / a / (a + b + 1)), jnp.log1p(a / b / (a + b + 1))
    spread = jnp.pad(taken, (0, 1)) + jnp.pad(jnp.cumsum(left), (1, 0))
    return _stick_mean(eta) ** 2 * jnp.expm1(spread)


def _stick_entropy(eta: Array) -> Array:
    pairs = eta.reshape(-1, 2)
    log_left = jax.vmap(jax.grad(log_beta))(pairs)[:, 1]
    later = np.arange(len(pairs), dtype=eta.dtype)[::-1]
    return jnp.sum(jax.vmap(_entropy)(pairs) + later * log_left)


@factory_from_dim_2
def generalized_dirichlet(dim: int) -> Family:
    """`D = dim` proportions, each taking a beta share `z` of what those before it left.

    - Observation: `D` positive numbers with a sum of 1
    - s: `(log zᵢ, log(1 − zᵢ))` for `i < D`, where `zᵢ = xᵢ / (xᵢ + ... + x_D)`
    - M: `−Σ log x`
    - A: the sum of the betas'
    - Domain: `η > 0`
    - Standard: the betas' `concentration1` and `concentration0`, each of length `D − 1`
    """
    return revised(
        transform(
            product(*[beta()] * (dim - 1)),
            lambda z: jnp.maximum(_break_stick(z, 1 - z), jnp.finfo(z.dtype).tiny),
            lambda x: x[:-1] / _stick_lengths(x),
            log_det_jacobian=lambda x: -jnp.sum(jnp.log(_stick_lengths(x))),
            support=simplex(),
        ),
        sufficient_statistic=_stick_statistic,
        log_base_measure=lambda x: -jnp.sum(jnp.log(x)),
        standard=Parameterization(
            lambda eta: {"concentration1": eta[::2], "concentration0": eta[1::2]},
            lambda concentration1, concentration0: jnp.ravel(
                jnp.stack([concentration1, concentration0], axis=1)
            ),
            {"concentration1": ranges.POSITIVE, "concentration0": ranges.POSITIVE},
        ),
        sampler=_stick_draw,
        log_prob=_stick_log_prob,
        entropy=_stick_entropy,
        mean=_stick_mean,
        variance=_stick_variance,
    )


def _pivot(eta: Array) -> Array:
    """A point near the mass: 0, ½ or 1. About it, nothing in the density cancels."""
    return jnp.where(jnp.abs(eta) < 1, 0.5, (eta > 0).astype(eta.dtype))


def _pivoted_log_partition(eta: Array) -> Array:
    """`log ∫ exp(η (x − pivot)) dx` over the unit interval."""
    small = jnp.abs(eta) < 1
    square, size = jnp.where(small, eta, 0) ** 2, jnp.abs(jnp.where(small, 1, eta))
    terms = [float(bernoulli_number(n)) / (n * math.factorial(n)) for n in range(2, 29, 2)]
    series = square * polynomial(terms, square)
    return jnp.where(small, series, jnp.log1p(-jnp.exp(-size)) - jnp.log(size))


def _tilted_log_cdf(eta: Array, x: Array, rest: Array) -> Array:
    """`log x + A(η x) − A(η)`, for `rest = 1 − x`. The pivots go first, as they may cancel."""
    pivots = jnp.where(_pivot(eta * x) == 1, -rest, x * _pivot(eta * x) - _pivot(eta))
    return jnp.log(x) + eta * pivots + _pivoted_log_partition(eta * x) - _pivoted_log_partition(eta)


def _tilted_draw(key: Array, eta: Array) -> Array:
    u = jax.random.uniform(key, (), eta.dtype, minval=jnp.finfo(eta.dtype).epsneg)
    flat = jnp.abs(eta) < jnp.finfo(eta.dtype).eps ** (1 / 3)
    decay = -jnp.abs(jnp.where(flat, 1, eta))
    distance = jnp.log1p(jnp.where(eta > 0, 1 - u, u) * jnp.expm1(decay)) / decay
    series = u + eta * u * (1 - u) / 2 * (1 + eta * (1 - 2 * u) / 3)
    return jnp.clip(jnp.where(flat, series, jnp.where(eta > 0, 1 - distance, distance)), 0, 1)


@factory
def continuous_bernoulli() -> Family:
    """A number on the unit interval with density proportional to `e^(η x)`.

    - Observation: `0 ≤ x ≤ 1`
    - s: `x`
    - M: `0`
    - A: `log((e^η − 1)/η)`
    - Domain: any finite `η`
    - Standard: `logits = η` or `probs = 1/(1 + e^−η)`, which is not the mean
    """
    offset = jax.grad(_pivoted_log_partition)
    return Family(
        sufficient_statistic=lambda x: x,
        log_base_measure=lambda x: 0.0,
        log_partition=lambda eta: eta * _pivot(eta) + _pivoted_log_partition(eta),
        support=supports.interval(0.0, 1.0),
        sampler=_tilted_draw,
        standard=LOGITS_OR_PROBABILITY,
        closed_forms=ClosedForms(
            guess_from_mean=lambda mu: jnp.where((mu > 0) & (mu < 1), 1 / (1 - mu) - 1 / mu, 0),
            log_prob=lambda eta, x: eta * (x - _pivot(eta)) - _pivoted_log_partition(eta),
            entropy=lambda eta: _pivoted_log_partition(eta) - eta * offset(eta),
            mean=lambda eta: _pivot(eta) + offset(eta),
            variance=jax.grad(offset),
            log_tails=lambda eta, x: tails.from_smaller(
                _tilted_log_cdf(eta, x, 1 - x), _tilted_log_cdf(-eta, 1 - x, x)
            ),
        ),
        **ANY_ETA,
    )
