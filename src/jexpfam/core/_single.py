"""The defining quantities for one example: no batch axes, and `args` of the working dtype."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core._family import Family, Function
from jexpfam.core._supports import Interval, Support
from jexpfam.numerics._arrays import nan_unless
from jexpfam.numerics._linalg import inner, total

# Stands in for an infinite logit: exp(−1024) is 0, and products with a power of two are exact.
_SATURATED = 1024.0


@dataclasses.dataclass(frozen=True)
class SummedPartition:
    """The `A` of a product, with the function that applies `saturate` to each factor."""

    value: Function
    saturate: Function

    def __call__(self, eta: Array, *args: Array) -> Array:
        return self.value(eta, *args)


def statistic(family: Family, x: Array) -> Array:
    """`s(x)`."""
    return jnp.asarray(family.sufficient_statistic(x, *family.args), jnp.finfo(x.dtype).dtype)


def base_measure(family: Family, x: Array) -> Array:
    """`M(x)`."""
    return jnp.asarray(family.log_base_measure(x, *family.args), jnp.finfo(x.dtype).dtype)


def partition(family: Family, eta: Array) -> Array:
    """`A(η)` as declared, with no check of the domain."""
    return jnp.asarray(family.log_partition(eta, *family.args), eta.dtype)


def mean_map(family: Family, eta: Array) -> Array:
    """`∇A(η)`, with no check of the domain."""
    return jax.grad(partition, 1)(family, eta)


def fisher(family: Family, eta: Array) -> Array:
    """`∇²A(η)` as a matrix, `(1, 1)` for a scalar, with no check of the domain."""
    return jax.jacfwd(mean_map, 1)(family, eta).reshape(eta.size, eta.size)


def fisher_product(family: Family, eta: Array, vector: Array) -> Array:
    """`∇²A(η) v`, with no check of the domain."""
    return jax.jvp(lambda eta: mean_map(family, eta), (eta,), (vector,))[1]


def support_of(family: Family) -> Support | None:
    """The support for these `args`, if the family names one."""
    support = family.support
    return support if support is None or isinstance(support, Support) else support(*family.args)


def is_discrete(family: Family) -> bool:
    """Whether the family is known to have a discrete support."""
    support = support_of(family)
    return support is not None and support.is_discrete


def saturate(family: Family, eta: Array) -> Array:
    """Replace a scalar `η = +inf` of a discrete family, at which `A` is infinite too.

    On a bounded support that limit is a distribution: certain success, for a Bernoulli.
    """
    if isinstance(family.log_partition, SummedPartition):
        return family.log_partition.saturate(eta, *family.args)
    if eta.ndim or not is_discrete(family):
        return eta
    return jnp.where(eta == jnp.inf, _SATURATED, eta)


def in_domain(family: Family, eta: Array) -> Array:
    """Whether `A(η)` is finite and the family's `domain` holds."""
    family, eta = jax.lax.stop_gradient((family, eta))
    inside = jnp.isfinite(partition(family, saturate(family, eta)))
    if family.domain is not None:
        inside &= jnp.all(family.domain(eta, *family.args))
    return inside


def on_support(family: Family, x: Array) -> Array:
    """Whether `x` is on the support; true if the family names none."""
    support = support_of(family)
    return jnp.asarray(True) if support is None else support.contains(x)


def is_observable(family: Family, x: Array) -> Array:
    """Whether `x` can enter a fit: it is on the support, with finite `s(x)` and `M(x)`."""
    finite = jnp.all(jnp.isfinite(x)) & jnp.all(jnp.isfinite(statistic(family, x)))
    return finite & jnp.isfinite(base_measure(family, x)) & on_support(family, x)


def unchecked_log_prob(family: Family, eta: Array, x: Array) -> Array:
    """`η·s(x) + M(x) − A(η)`, for `x` on the support and `η` in the domain."""
    if family.closed_forms.log_prob is not None:
        return jnp.asarray(family.closed_forms.log_prob(eta, x, *family.args), eta.dtype)
    finite_eta, s, measure = saturate(family, eta), statistic(family, x), base_measure(family, x)
    normalizer = partition(family, finite_eta)
    value = inner(finite_eta, s) - normalizer + measure
    if isinstance(support_of(family), Interval):
        # At an end such as `log 0`, the terms may be infinities of both signs.
        clash = jnp.isnan(value) & (total(jnp.isinf(s)) > 0) & jnp.isfinite(normalizer)
        value = jnp.where(clash, -jnp.inf, value)
    if finite_eta is not eta:
        is_limit = total(eta == jnp.inf) > 0
        value = jnp.where(is_limit & (value < -_SATURATED / 2), -jnp.inf, value)
    return value


def log_prob(family: Family, eta: Array, x: Array) -> Array:
    """`log p(x | η)`: `−inf` off a known support, and NaN outside the domain or for NaN `x`."""
    support = support_of(family)
    if support is None:
        return nan_unless(in_domain(family, eta), unchecked_log_prob(family, eta, x))
    inside = support.contains(x)
    # The stand-in keeps NaN out of the gradients of rows that are off the support.
    value = unchecked_log_prob(family, eta, jnp.where(inside, x, support.member(x)))
    defined = in_domain(family, eta) & ~jnp.any(jnp.isnan(x))
    return nan_unless(defined, jnp.where(inside, value, -jnp.inf))


def dual_value(family: Family, eta: Array, mu: Array) -> Array:
    """`η·μ − A(η)`, which is `A*(μ)` when `μ = ∇A(η)`."""
    eta = saturate(family, eta)
    return inner(eta, mu) - partition(family, eta)
