"""Families of unbounded counts."""

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core._family import Family, with_args
from jexpfam.core._hooks import Bijection, ClosedForms, Parameterization
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.families._bounded import beta
from jexpfam.families._common import ANY_ETA, conjugate_to, factory
from jexpfam.families._gamma import gamma
from jexpfam.numerics import _count_variates as counts
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import Data, nan_unless
from jexpfam.numerics._linalg import inner
from jexpfam.numerics.special import _divergences as divergences
from jexpfam.numerics.special import _tails as tails
from jexpfam.numerics.special._bijections import from_positive, positive
from jexpfam.numerics.special._elementary import half_deviance, log1m_exp, log_or_zero, polynomial
from jexpfam.numerics.special._gamma import factorial_excess, gamma_excess, log_beta, log_gamma
from jexpfam.numerics.special._integrals import is_rare, log_gamma_gap


def _poisson_log_prob(eta: Array, x: Array) -> Array:
    return -half_deviance(x, jnp.exp(eta) - x, log_or_zero(x) - eta) - factorial_excess(x)


def _poisson_entropy(eta: Array) -> Array:
    rate = jnp.exp(eta)
    as_constant = factorial_excess(jnp.where(is_rare(rate), 1, rate))
    reference = jnp.where(is_rare(rate), rate - inner(rate, eta), as_constant)
    return reference + log_gamma_gap(rate, None, 1.0)


@factory
def poisson() -> Family:
    """The number of events that occur at a constant rate.

    - Observation: 0, 1, 2, ...
    - s: `x`
    - M: `−log x!`
    - A: `e^η`
    - Domain: any `η`, with `−inf` for a rate of 0
    - Standard: `rate = e^η`
    """
    return Family(
        sufficient_statistic=lambda x: x,
        log_base_measure=lambda x: -log_gamma(x + 1),
        log_partition=jnp.exp,
        support=supports.integers(),
        sampler=counts.CountSampler(lambda key, eta: counts.poisson.count(key, jnp.exp(eta))),
        standard=Parameterization(
            lambda eta: {"rate": jnp.exp(eta)},
            lambda rate: jnp.log(rate),
            {"rate": ranges.NON_NEGATIVE},
        ),
        closed_forms=ClosedForms(
            from_mean=jnp.log,
            log_prob=_poisson_log_prob,
            entropy=_poisson_entropy,
            mean=jnp.exp,
            variance=jnp.exp,
            kl_divergence=divergences.of_exp,
            log_tails=lambda eta, x: tails.gamma_tails(x + 1, jnp.exp(eta), eta)[::-1],
        ),
        **ANY_ETA,
        _traits=conjugate_to(gamma, lambda mu, n: {"concentration": n * mu, "rate": n}, jnp.log),
    )


_SUCCESS_PROBABILITY = Parameterization(
    lambda eta, *_: {"probs": -jnp.expm1(eta)},
    lambda *_, probs: jnp.log1p(-probs),
    {"probs": ranges.POSITIVE_PROBABILITY},
)
_BETA_PRIOR = conjugate_to(
    beta,
    lambda mu, n, successes=1: {"concentration1": n * successes + 1, "concentration0": n * mu},
    lambda probs, *_: jnp.log1p(-probs),
)


def _odds(eta: Array) -> Array:
    """The odds of failure, `e^η / (1 − e^η)`."""
    return -jnp.exp(eta) / jnp.expm1(eta)


def _from_odds(odds: Array) -> Array:
    return nan_unless(odds >= 0, -jnp.log1p(1 / odds))


_BY_ODDS = Bijection(
    lambda h, *_: -jnp.log1p(positive(-h)), lambda eta, *_: -from_positive(jnp.expm1(-eta))
)


def _failures(key: Array, eta: Array) -> Array:
    return jnp.floor(variates.exponential(key, eta) / -jax.lax.stop_gradient(eta))


@factory
def geometric() -> Family:
    """The number of failures before the first success.

    - Observation: 0, 1, 2, ...
    - s: `x`
    - M: `0`
    - A: `−log(1 − e^η)`
    - Domain: `η < 0`, with `−inf` for certain success
    - Standard: `probs = 1 − e^η`, of success
    """
    return Family(
        sufficient_statistic=lambda x: x,
        log_base_measure=lambda x: 0.0,
        log_partition=lambda eta: -log1m_exp(eta),
        support=supports.integers(),
        domain=lambda eta: eta < 0,
        interior_point=-1.0,
        sampler=_failures,
        standard=_SUCCESS_PROBABILITY,
        closed_forms=ClosedForms(
            from_mean=_from_odds,
            entropy=lambda eta: -log1m_exp(eta) - inner(eta, _odds(eta)),
            mean=_odds,
            variance=lambda eta: _odds(eta) * (1 + _odds(eta)),
            log_tails=lambda eta, x: (log1m_exp(eta * (x + 1)), eta * (x + 1)),
        ),
        unconstrained=_BY_ODDS,
        _traits=_BETA_PRIOR,
    )


def _negative_binomial_log_prob(eta: Array, x: Array, r: Array) -> Array:
    gap = -x * jnp.expm1(eta) - r * jnp.exp(eta)
    successes = half_deviance(r, gap, -jnp.log1p(x / r) - log1m_exp(eta))
    failures = half_deviance(x, -gap, -jnp.log1p(r / jnp.where(x == 0, 1, x)) - eta)
    excess = gamma_excess(x + r) - gamma_excess(r) - factorial_excess(x)
    return jnp.where(x == 0, r * log1m_exp(eta), excess - successes - failures)


def _negative_binomial_entropy(eta: Array, r: Array) -> Array:
    mean = r * _odds(eta)
    gap = log_gamma_gap(mean, -r, 1.0, less=r)
    as_coin = -inner(mean, eta + jnp.log(r)) - r * log1m_exp(eta)
    rare = is_rare(mean)
    as_constant = -_negative_binomial_log_prob(
        jnp.where(rare, -1, eta), jnp.where(rare, 1, mean), r
    )
    return gap + jnp.where(rare, as_coin, as_constant)


def _negative_binomial_draw(key: Array, eta: Array, r: Array) -> counts.Count:
    rate_key, count_key = variates.split(key, (2,))
    rate = variates.gamma(rate_key, jnp.asarray(r, eta.dtype)) * _odds(eta)
    return counts.poisson.count(count_key, rate)


_NEGATIVE_BINOMIAL = Family(
    sufficient_statistic=lambda x, r: x,
    log_base_measure=lambda x, r: jnp.where(
        x == 0, 0, -log_beta(jnp.stack([x + 1, r])) - jnp.log(x + r)
    ),
    log_partition=lambda eta, r: -r * log1m_exp(eta),
    args=(1.0,),
    support=supports.integers(),
    domain=lambda eta, r: (eta < 0) & (r > 0),
    interior_point=-1.0,
    sampler=counts.CountSampler(_negative_binomial_draw),
    standard=_SUCCESS_PROBABILITY,
    closed_forms=ClosedForms(
        from_mean=lambda mu, r: _from_odds(mu / r),
        log_prob=_negative_binomial_log_prob,
        entropy=_negative_binomial_entropy,
        mean=lambda eta, r: r * _odds(eta),
        variance=lambda eta, r: r * _odds(eta) * (1 + _odds(eta)),
        log_tails=lambda eta, x, r: tails.beta_tails(r, x + 1, log1m_exp(eta), eta),
    ),
    unconstrained=_BY_ODDS,
    _traits=_BETA_PRIOR,
)


@factory
def negative_binomial(total_count: Data) -> Family:
    """The number of failures before success number `r = total_count`, which need not be whole.

    - Observation: 0, 1, 2, ...
    - s: `x`
    - M: `log Γ(x + r) − log Γ(r) − log x!`
    - A: `−r log(1 − e^η)`
    - Domain: `η < 0`, with `−inf` for certain success
    - Standard: `probs = 1 − e^η`, of success
    """
    count = ranges.require_count("total_count", total_count, ranges.POSITIVE)
    return with_args(_NEGATIVE_BINOMIAL, [count])


def _logarithmic_log_partition(eta: Array) -> Array:
    # For a small θ = e^η, the variance of about θ/2 would be lost to rounding without the series.
    small = eta < -3
    theta = jnp.exp(jnp.where(small, eta, -3))
    series = jnp.log1p(theta * polynomial([1 / k for k in range(2, 16)], theta))
    return jnp.where(small, series, jnp.log(-log1m_exp(jnp.where(small, -3, eta))) - eta)


def _logarithmic_draw(key: Array, eta: Array) -> Array:
    """Kemp's mixture of geometric distributions."""
    mixing_key, count_key = jax.random.split(key)
    share = 1 - jax.random.uniform(mixing_key, (), eta.dtype)
    return 1 + _failures(count_key, log1m_exp(share * log1m_exp(eta)))


@factory
def logarithmic() -> Family:
    """Fisher's log-series distribution, with mass proportional to `θˣ/x`.

    The statistic counts from the least observation, so that `θ = 0` is an ordinary limit.

    - Observation: 1, 2, 3, ...
    - s: `x − 1`
    - M: `−log x`
    - A: `log(−log(1 − e^η)) − η`
    - Domain: `η < 0`, with `−inf` for a certain 1
    - Standard: `probs = θ = e^η`
    """
    excess = jax.grad(_logarithmic_log_partition)
    return Family(
        sufficient_statistic=lambda x: x - 1,
        log_base_measure=lambda x: -jnp.log(x),
        log_partition=_logarithmic_log_partition,
        support=supports.integers(1),
        domain=lambda eta: eta < 0,
        interior_point=-1.0,
        sampler=_logarithmic_draw,
        standard=Parameterization(
            lambda eta: {"probs": jnp.exp(eta)},
            lambda probs: jnp.log(probs),
            {"probs": ranges.PROBABILITY_BELOW_ONE},
        ),
        closed_forms=ClosedForms(
            guess_from_mean=lambda mu: _from_odds(mu * (2 + jnp.log1p(mu))),
            mean=lambda eta: 1 + excess(eta),
            variance=jax.grad(excess),
        ),
        unconstrained=_BY_ODDS,
    )


@factory
def conway_maxwell_poisson() -> Family:
    """Counts more (`ν < 1`) or less (`ν > 1`) dispersed than the Poisson's, which has `ν = 1`.

    `A` has no closed form, so it is summed, as are the moments and the entropy.

    - Observation: 0, 1, 2, ...
    - s: `(x, −log x!)`
    - M: `0`
    - A: `log Σ λˣ / x!^ν`, where `η = (log λ, ν)`
    - Domain: `ν > 0`, or `ν = 0` with `λ < 1`
    - Standard: `rate = λ`, `decay = ν`
    """
    return Family.from_support(
        sufficient_statistic=lambda x: jnp.stack([x, -log_gamma(x + 1)]),
        log_base_measure=lambda x: 0.0,
        support=supports.integers(),
        domain=lambda eta: eta[1] >= 0,
        interior_point=(0.0, 1.0),
        standard=Parameterization(
            lambda eta: {"rate": jnp.exp(eta[0]), "decay": eta[1]},
            lambda rate, decay: jnp.stack([jnp.log(rate), decay]),
            {"rate": ranges.NON_NEGATIVE, "decay": ranges.NON_NEGATIVE},
        ),
        closed_forms=ClosedForms(guess_from_mean=_guess_conway_maxwell_poisson),
        unconstrained=Bijection(
            lambda h: positive(h[1]) * jnp.stack([jnp.log(positive(h[0])), 1]),
            lambda eta: from_positive(jnp.stack([jnp.exp(eta[0] / eta[1]), eta[1]])),
        ),
    )


def _guess_conway_maxwell_poisson(mu: Array) -> Array:
    # E log x! exceeds log μ! by about half the variance over μ, and the variance is about μ/ν.
    decay = jnp.where(mu[0] > 2, 0.5 / (-mu[1] - log_gamma(mu[0] + 1)), 1)
    return jnp.stack([decay * jnp.log(mu[0]), decay])
