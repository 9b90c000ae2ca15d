"""Families of trials with finitely many outcomes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core._family import Family, with_args
from jexpfam.core._hooks import ClosedForms, Parameterization, Traits
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.core.supports._constrained import Counts
from jexpfam.families._bounded import beta, dirichlet
from jexpfam.families._common import (
    ANY_ETA,
    LOGITS,
    LOGITS_OR_PROBABILITY,
    conjugate_to,
    factory,
)
from jexpfam.numerics import _count_variates as counts
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import Data, nan_unless, result_type
from jexpfam.numerics._linalg import inner, total
from jexpfam.numerics.special import _divergences as divergences
from jexpfam.numerics.special import _tails as tails
from jexpfam.numerics.special._elementary import (
    below_largest,
    entry,
    half_deviance,
    log_or_zero,
    log_softmax,
    log_sum_exp,
    logit,
    sigmoid,
    softmax_entropy,
    softplus,
    split_log_sum_exp,
)
from jexpfam.numerics.special._gamma import factorial_excess, log_gamma, sum_of_others
from jexpfam.numerics.special._integrals import is_rare, log_gamma_gap

_LOGITS_OR_DISTRIBUTION = (
    LOGITS,
    Parameterization(
        lambda eta, *_: {"probs": _softmax(eta)},
        lambda *_, probs: jnp.log(probs),
        {"probs": ranges.DISTRIBUTION},
    ),
)
_BETA_PRIOR = conjugate_to(
    beta,
    lambda mu, n, trials=1: {"concentration1": n * mu, "concentration0": n * (trials - mu)},
    lambda probs, *_: jnp.log(probs) - jnp.log1p(-probs),
)


def _dirichlet_prior(size: int) -> Traits:
    return conjugate_to(
        lambda: dirichlet(size),
        lambda mu, n, *_: {"concentration": n * mu},
        lambda probs, *_: jnp.log(probs),
    )


def _softmax(eta: Array) -> Array:
    return jnp.exp(log_softmax(eta))


def _solve_fisher(eta: Array, v: Array, damping: Array, n: Array | float = 1.0) -> Array:
    """`F` is `n (diag p − p pᵀ)`, so Sherman and Morrison's formula applies."""
    probs = jax.nn.softmax(eta)
    inverse = 1 / jnp.maximum(n * probs + damping, jnp.finfo(eta.dtype).tiny)
    # The formula's denominator `1 − n Σ p² inverse` would cancel. As `Σ p = 1`, it equals this.
    slack = damping * jnp.sum(probs * inverse)
    common = jnp.where(damping > 0, jnp.sum(n * probs * inverse * v), 0) / jnp.where(
        damping > 0, slack, 1
    )
    return inverse * (v + probs * common)


def _log_probs(mu: Array) -> Array:
    return nan_unless(jnp.abs(jnp.sum(mu) - 1) <= result_type(mu).eps ** 0.5, jnp.log(mu))


@factory
def bernoulli() -> Family:
    """One trial that succeeds or fails.

    - Observation: 0 or 1
    - s: `x`
    - M: `0`
    - A: `log(1 + e^η)`
    - Domain: any `η`, with `±inf` for certainty
    - Standard: `logits = η` or `probs`
    """
    return Family(
        sufficient_statistic=lambda x: x,
        log_base_measure=lambda x: 0.0,
        log_partition=softplus,
        support=supports.integers(0, 1),
        sampler=variates.bernoulli,
        standard=LOGITS_OR_PROBABILITY,
        closed_forms=ClosedForms(
            from_mean=logit,
            log_prob=lambda eta, x: -softplus(jnp.where(x == 1, -eta, eta)),
            entropy=lambda eta: (
                inner(sigmoid(eta), softplus(-eta)) + inner(sigmoid(-eta), softplus(eta))
            ),
            mean=sigmoid,
            variance=lambda eta: sigmoid(eta) * sigmoid(-eta),
            in_domain=lambda eta: ~jnp.isnan(eta),
            kl_divergence=divergences.of_softplus,
            log_tails=lambda eta, x: (-softplus(eta), -softplus(-eta)),
        ),
        **ANY_ETA,
        _traits=_BETA_PRIOR,
    )


_WITH_TRIALS: dict[str, Any] = ANY_ETA | {"domain": lambda eta, n: n >= 0}


def _per_trial(mu: Array, n: Array, default: float) -> Array:
    """`μ / n`. With no trials, every probability has the mean zero."""
    empty = (n == 0) & (mu == 0)
    return jnp.where(empty, default, mu / jnp.where(empty, 1, n))


def _log_choose(x: Array, n: Array) -> Array:
    # Three log factorials would cancel from a size of n log n, so their large parts are merged.
    fewer = jnp.where(2 * x < n, x, n - x)
    share = fewer / jnp.where(n == 0, 1, n)
    leading = -fewer * log_or_zero(share) - (n - fewer) * jnp.log1p(-share)
    return leading + _choose_excess(x, n)


def _choose_excess(x: Array, n: Array) -> Array:
    excess = factorial_excess(n) - factorial_excess(x) - factorial_excess(n - x)
    return jnp.where((x == 0) | (x == n), 0, excess)


def _binomial_log_prob(eta: Array, x: Array, n: Array) -> Array:
    gap, trials = (n - x) * sigmoid(eta) - x * sigmoid(-eta), jnp.where(n == 0, 1, n)
    successes = half_deviance(x, gap, log_or_zero(x / trials) + softplus(-eta))
    failures = half_deviance(n - x, -gap, log_or_zero((n - x) / trials) + softplus(eta))
    return _choose_excess(x, n) - successes - failures


def _binomial_entropy(eta: Array, n: Array) -> Array:
    eta = jnp.where(eta > 0, -eta, eta)
    mean, size = n * sigmoid(eta), jnp.maximum(n, 1)
    gap = log_gamma_gap(mean, size, 1.0) + log_gamma_gap(mean, size, n + 1, -1)
    as_coin = inner(mean, -eta - jnp.log(size)) + n * softplus(eta)
    rare = is_rare(mean)
    as_constant = -_binomial_log_prob(jnp.where(rare, 0, eta), jnp.where(rare, 0, mean), n)
    return gap + jnp.where(rare, as_coin, as_constant)


_BINOMIAL = Family(
    sufficient_statistic=lambda x, n: x,
    log_base_measure=_log_choose,
    log_partition=lambda eta, n: n * softplus(eta),
    args=(1.0,),
    support=lambda n: supports.integers(0, n),
    sampler=counts.binomial,
    standard=LOGITS_OR_PROBABILITY,
    closed_forms=ClosedForms(
        from_mean=lambda mu, n: logit(_per_trial(mu, n, 0.5)),
        log_prob=_binomial_log_prob,
        entropy=_binomial_entropy,
        mean=lambda eta, n: n * sigmoid(eta),
        variance=lambda eta, n: n * sigmoid(eta) * sigmoid(-eta),
        kl_divergence=lambda p, q, n: inner(n, divergences.of_softplus(p, q)),
        log_tails=lambda eta, x, n: tails.beta_tails(
            jnp.maximum(n - x, 1), x + 1, -softplus(eta), -softplus(-eta)
        ),
    ),
    **_WITH_TRIALS,
    _traits=_BETA_PRIOR,
)


@factory
def binomial(total_count: Data) -> Family:
    """The number of successes in `n = total_count` trials.

    - Observation: an integer from 0 to `n`
    - s: `x`
    - M: `log C(n, x)`
    - A: `n log(1 + e^η)`
    - Domain: any `η`, with `±inf` for certainty
    - Standard: `logits = η` or `probs`
    """
    return with_args(_BINOMIAL, [ranges.require_count("total_count", total_count)])


@factory
def categorical(num_categories: int) -> Family:
    """One of `K = num_categories` classes. Adding a constant to all logits changes nothing.

    `mean` and `variance` are those of the class index. The class probabilities are `to_mean`, and
    `multinomial(1, K)` has one-hot observations.

    - Observation: a class index from 0 to `K − 1`
    - s: `onehot(x)`
    - M: `0`
    - A: `log Σ e^η`
    - Domain: any `η`, with `−inf` for an empty class
    - Standard: `logits = η` or `probs`
    """

    def classes(like: Array) -> Array:
        return jnp.arange(num_categories, dtype=like.dtype)

    def log_prob(eta: Array, x: Array) -> Array:
        largest, excess = split_log_sum_exp(eta)
        return below_largest(entry(eta, x.astype(jnp.int32)), largest, excess) - excess

    def draw(key: Array, eta: Array) -> Array:
        # One uniform and a running sum cost less than a Gumbel draw for each class.
        running = jnp.cumsum(jnp.exp(eta - jnp.max(eta)))
        level = (1 - jax.random.uniform(key, (), eta.dtype)) * running[-1]
        return jnp.argmax((running >= level) & (eta > -jnp.inf)).astype(eta.dtype)

    def mean(eta: Array) -> Array:
        return jnp.sum(_softmax(eta) * classes(eta))

    return Family(
        sufficient_statistic=lambda x: x == classes(x),
        log_base_measure=lambda x: 0.0,
        log_partition=log_sum_exp,
        support=supports.integers(0, num_categories - 1),
        sampler=draw,
        standard=_LOGITS_OR_DISTRIBUTION,
        closed_forms=ClosedForms(
            from_mean=_log_probs,
            log_prob=log_prob,
            entropy=softmax_entropy,
            mean=mean,
            variance=lambda eta: jnp.sum(_softmax(eta) * (classes(eta) - mean(eta)) ** 2),
            in_domain=lambda eta: jnp.isfinite(jnp.max(eta)),
            kl_divergence=divergences.of_log_sum_exp,
            solve_fisher=_solve_fisher,
            inner_product=lambda eta, x: eta[x.astype(jnp.int32)],
            log_tails=lambda eta, x: tails.finite_tails(eta, classes(x) <= x),
        ),
        **ANY_ETA,
        _traits=_dirichlet_prior(num_categories),
    )


@factory
def multinomial(total_count: Data, num_categories: int) -> Family:
    """The counts of `K = num_categories` classes in `n = total_count` trials.

    - Observation: `K` counts with a sum of `n`
    - s: `x`
    - M: `log n! − Σ log x!`
    - A: `n log Σ e^η`
    - Domain: any `η`, with `−inf` for an empty class
    - Standard: `logits = η` or `probs`
    """
    count = ranges.require_count("total_count", total_count)
    return with_args(_multinomial(num_categories), [count])


def _multinomial_log_prob(eta: Array, x: Array, n: Array) -> Array:
    log_ratios = log_or_zero(x / jnp.where(n == 0, 1, n)) - log_softmax(eta)
    excess = jnp.where(jnp.any(x == n), 0, factorial_excess(n) - total(factorial_excess(x)))
    return excess - total(half_deviance(x, n * _softmax(eta) - x, log_ratios))


def _multinomial_entropy(eta: Array, n: Array) -> Array:
    """`Σ E log x! − log n! − n Σ p log p`.

    A class with a chance above ½ is counted as `n` less the others, whose mean keeps its digits.
    """
    size, log_probs = jnp.maximum(n, 1), log_softmax(eta)
    is_likely = log_probs > -jnp.log(2)
    probs = jnp.exp(log_probs)
    means = n * jnp.where(is_likely, sum_of_others(probs), probs)
    rare, usual = is_rare(means), jnp.where(is_rare(means), 1, means)

    gaps = jax.vmap(lambda mean: log_gamma_gap(mean, size, 1.0))(means)
    own = gaps + jnp.where(rare, means * (1 - log_or_zero(means)), factorial_excess(usual))

    missed = jnp.sum(jnp.where(is_likely, means, 0))
    as_coin = -(n - missed) * jnp.log1p(-missed / size) - missed
    as_constant = factorial_excess(n - missed) - factorial_excess(n)
    likely = log_gamma_gap(missed, size, n + 1, -1) + jnp.where(
        is_rare(missed), as_coin, as_constant
    )
    return jnp.sum(jnp.where(is_likely, 0, own)) + jnp.where(
        jnp.any(is_likely), likely, -factorial_excess(n)
    )


@functools.cache
def _multinomial(size: int) -> Family:
    return Family(
        sufficient_statistic=lambda x, n: x,
        log_base_measure=lambda x, n: log_gamma(n + 1) - total(log_gamma(x + 1)),
        log_partition=lambda eta, n: n * log_sum_exp(eta),
        args=(1.0,),
        event_shape=(size,),
        support=Counts,
        sampler=counts.multinomial,
        standard=_LOGITS_OR_DISTRIBUTION,
        closed_forms=ClosedForms(
            from_mean=lambda mu, n: _log_probs(_per_trial(mu, n, 1 / mu.size)),
            log_prob=_multinomial_log_prob,
            entropy=_multinomial_entropy,
            mean=lambda eta, n: n * _softmax(eta),
            variance=lambda eta, n: n * _softmax(eta) * sum_of_others(_softmax(eta)),
            kl_divergence=lambda p, q, n: inner(n, divergences.of_log_sum_exp(p, q)),
            solve_fisher=_solve_fisher,
        ),
        **_WITH_TRIALS,
        _traits=_dirichlet_prior(size),
    )
