"""Families on the integers."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jexpfam.core import _ranges as ranges
from jexpfam.core import _supports as supports
from jexpfam.core._family import ClosedForms, Family, Parameterization, with_args
from jexpfam.numerics._arrays import Data, epsilon, nan_unless
from jexpfam.numerics._linalg import inner
from jexpfam.numerics._special import log_sum_exp, softplus

_LOGITS = Parameterization(lambda eta, *_: {"logits": eta}, lambda *_, logits: logits)
_SUCCESS_PROBS = Parameterization(
    lambda eta, *_: {"probs": jax.nn.sigmoid(eta)},
    lambda *_, probs: jnp.log(probs) - jnp.log1p(-probs),
    {"probs": ranges.PROBABILITY},
)


def _log_choose(x: Array, n: Array) -> Array:
    return gammaln(n + 1) - gammaln(x + 1) - gammaln(n - x + 1)


_BERNOULLI = Family(
    sufficient_statistic=lambda x: x,
    log_base_measure=lambda x: 0.0,
    log_partition=softplus,
    support=supports.integers(0, 1),
    domain=lambda eta: True,
    interior_point=0.0,
    standard=(_LOGITS, _SUCCESS_PROBS),
    closed_forms=ClosedForms(
        from_mean=lambda mu: jnp.log(mu) - jnp.log1p(-mu),
        log_prob=lambda eta, x: -softplus(jnp.where(x == 1, -eta, eta)),
    ),
    name="bernoulli",
)


def bernoulli() -> Family:
    """`s = x`, `M = 0`, `A = log(1 + e^η)` on {0, 1}; any `η`. Standard: `logits` or `probs`."""
    return _BERNOULLI


_BINOMIAL = Family(
    sufficient_statistic=lambda x, n: x,
    log_base_measure=_log_choose,
    log_partition=lambda eta, n: n * softplus(eta),
    args=(1.0,),
    support=lambda n: supports.integers(0, n),
    domain=lambda eta, n: True,
    interior_point=0.0,
    standard=(_LOGITS, _SUCCESS_PROBS),
    closed_forms=ClosedForms(
        from_mean=lambda mu, n: jnp.log(mu) - jnp.log(n - mu),
        log_prob=lambda eta, x, n: (
            _log_choose(x, n) - inner(x, softplus(-eta)) - inner(n - x, softplus(eta))
        ),
    ),
    name="binomial",
)


def binomial(total_count: Data) -> Family:
    """`s = x`, `M = log C(n, x)`, `A = n log(1 + e^η)`; any `η`. Standard: `logits` or `probs`."""
    return with_args(_BINOMIAL, [ranges.require("total_count", total_count, ranges.COUNT)])


def categorical(num_categories: int) -> Family:
    """`s = onehot(x)`, `M = 0`, `A = log Σ e^η`; any `η`. Standard: `logits` or `probs`."""
    return _categorical(ranges.require_size("num_categories", num_categories))


@functools.cache
def _categorical(size: int) -> Family:
    def from_mean(mu: Array) -> Array:
        return nan_unless(jnp.abs(jnp.sum(mu) - 1) <= epsilon(mu) ** 0.5, jnp.log(mu))

    probs = Parameterization(
        lambda eta: {"probs": jax.nn.softmax(eta)},
        lambda probs: jnp.log(probs),
        {"probs": ranges.DISTRIBUTION},
    )
    return Family(
        sufficient_statistic=lambda x: x == jnp.arange(size, dtype=x.dtype),
        log_base_measure=lambda x: 0.0,
        log_partition=log_sum_exp,
        support=supports.integers(0, size - 1),
        domain=lambda eta: True,
        interior_point=0.0,
        standard=(_LOGITS, probs),
        closed_forms=ClosedForms(from_mean=from_mean),
        name="categorical",
    )


_POISSON = Family(
    sufficient_statistic=lambda x: x,
    log_base_measure=lambda x: -gammaln(x + 1),
    log_partition=jnp.exp,
    support=supports.integers(),
    domain=lambda eta: True,
    interior_point=0.0,
    standard=Parameterization(
        lambda eta: {"rate": jnp.exp(eta)},
        lambda rate: jnp.log(rate),
        {"rate": ranges.NON_NEGATIVE},
    ),
    closed_forms=ClosedForms(from_mean=jnp.log),
    name="poisson",
)


def poisson() -> Family:
    """`s = x`, `M = −log x!`, `A = e^η` on the counts; any `η`. Standard: `rate`."""
    return _POISSON
