"""Families of trials with finitely many outcomes."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _ranges as ranges
from jexpfam.core import _supports as supports
from jexpfam.core._family import ClosedForms, Family, Parameterization, with_args
from jexpfam.core._shaped_supports import Counts
from jexpfam.families._common import anywhere, factory
from jexpfam.numerics._arrays import Data, epsilon, nan_unless
from jexpfam.numerics._linalg import inner, total
from jexpfam.numerics._special import (
    below_largest,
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
from jexpfam.numerics._special_gamma import factorial_excess, log_gamma, sum_of_others
from jexpfam.numerics._special_integrals import is_rare, log_gamma_gap

_LOGITS = Parameterization(lambda eta, *_: {"logits": eta}, lambda *_, logits: logits)
LOGITS_OR_PROBABILITY = (
    _LOGITS,
    Parameterization(
        lambda eta, *_: {"probs": sigmoid(eta)},
        lambda *_, probs: logit(probs),
        {"probs": ranges.PROBABILITY},
    ),
)
_LOGITS_OR_DISTRIBUTION = (
    _LOGITS,
    Parameterization(
        lambda eta, *_: {"probs": _softmax(eta)},
        lambda *_, probs: jnp.log(probs),
        {"probs": ranges.DISTRIBUTION},
    ),
)


def _softmax(eta: Array) -> Array:
    return jnp.exp(log_softmax(eta))


def _log_probs(mu: Array) -> Array:
    return nan_unless(jnp.abs(jnp.sum(mu) - 1) <= epsilon(mu) ** 0.5, jnp.log(mu))


@factory
@functools.cache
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
        domain=anywhere,
        interior_point=0.0,
        sampler=lambda key, eta: jax.random.bernoulli(key, sigmoid(eta)).astype(eta.dtype),
        standard=LOGITS_OR_PROBABILITY,
        closed_forms=ClosedForms(
            from_mean=logit,
            log_prob=lambda eta, x: -softplus(jnp.where(x == 1, -eta, eta)),
            entropy=lambda eta: (
                inner(sigmoid(eta), softplus(-eta)) + inner(sigmoid(-eta), softplus(eta))
            ),
            mean=sigmoid,
            variance=lambda eta: sigmoid(eta) * sigmoid(-eta),
        ),
        name="bernoulli",
    )


def _per_trial(mu: Array, n: Array, default: float) -> Array:
    """`μ / n`. With no trials, every probability has the mean zero."""
    empty = (n == 0) & (mu == 0)
    return jnp.where(empty, default, mu / jnp.where(empty, 1, n))


def _log_choose(x: Array, n: Array) -> Array:
    # With the large terms cancelled on paper, the error does not grow with n log n.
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


def _binomial_draw(key: Array, eta: Array, n: Array) -> Array:
    fewer = jax.random.binomial(key, n, sigmoid(-jnp.abs(eta)), dtype=eta.dtype)
    return jax.lax.stop_gradient(jnp.where(eta > 0, n - fewer, fewer))


_BINOMIAL = Family(
    sufficient_statistic=lambda x, n: x,
    log_base_measure=_log_choose,
    log_partition=lambda eta, n: n * softplus(eta),
    args=(1.0,),
    support=lambda n: supports.integers(0, n),
    domain=anywhere,
    interior_point=0.0,
    sampler=_binomial_draw,
    standard=LOGITS_OR_PROBABILITY,
    closed_forms=ClosedForms(
        from_mean=lambda mu, n: logit(_per_trial(mu, n, 0.5)),
        log_prob=_binomial_log_prob,
        entropy=_binomial_entropy,
        mean=lambda eta, n: n * sigmoid(eta),
        variance=lambda eta, n: n * sigmoid(eta) * sigmoid(-eta),
    ),
    name="binomial",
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
    return with_args(_BINOMIAL, [ranges.require("total_count", total_count, ranges.COUNT)])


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
    return _categorical(ranges.require_size("num_categories", num_categories))


@functools.cache
def _categorical(size: int) -> Family:
    def classes(like: Array) -> Array:
        return jnp.arange(size, dtype=like.dtype)

    def log_prob(eta: Array, x: Array) -> Array:
        largest, excess = split_log_sum_exp(eta)
        return below_largest(eta[x.astype(jnp.int32)], largest, excess) - excess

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
        support=supports.integers(0, size - 1),
        domain=anywhere,
        interior_point=0.0,
        sampler=draw,
        standard=_LOGITS_OR_DISTRIBUTION,
        closed_forms=ClosedForms(
            from_mean=_log_probs,
            log_prob=log_prob,
            entropy=softmax_entropy,
            mean=mean,
            variance=lambda eta: jnp.sum(_softmax(eta) * (classes(eta) - mean(eta)) ** 2),
        ),
        name="categorical",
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
    family = _multinomial(ranges.require_size("num_categories", num_categories))
    return with_args(family, [ranges.require("total_count", total_count, ranges.COUNT)])


def _multinomial_log_prob(eta: Array, x: Array, n: Array) -> Array:
    log_ratios = log_or_zero(x / jnp.where(n == 0, 1, n)) - log_softmax(eta)
    excess = jnp.where(jnp.any(x == n), 0, factorial_excess(n) - total(factorial_excess(x)))
    return excess - total(half_deviance(x, n * _softmax(eta) - x, log_ratios))


def _log_masses_from(eta: Array) -> Array:
    """`log Σ e^η` over each class and those after it; an empty class counts as a remote one."""
    return jax.lax.cumlogsumexp(jnp.maximum(log_softmax(eta), -1e4), reverse=True)


def _multinomial_draw(key: Array, eta: Array, n: Array) -> Array:
    def take(left: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        count = _binomial_draw(*step, left)
        return left - count, count

    eta = jax.lax.stop_gradient(eta)
    logits = log_softmax(eta)[:-1] - _log_masses_from(eta)[1:]
    left, counts = jax.lax.scan(take, n, (jax.random.split(key, len(logits)), logits))
    return jnp.append(counts, left)


def _multinomial_entropy(eta: Array, n: Array) -> Array:
    """`Σ E log x! − log n! − n Σ p log p`, with the likeliest class told by what it misses."""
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
        domain=anywhere,
        interior_point=0.0,
        sampler=_multinomial_draw,
        standard=_LOGITS_OR_DISTRIBUTION,
        closed_forms=ClosedForms(
            from_mean=lambda mu, n: _log_probs(_per_trial(mu, n, 1 / mu.size)),
            log_prob=_multinomial_log_prob,
            entropy=_multinomial_entropy,
            mean=lambda eta, n: n * _softmax(eta),
            variance=lambda eta, n: n * _softmax(eta) * sum_of_others(_softmax(eta)),
        ),
        name="multinomial",
    )
