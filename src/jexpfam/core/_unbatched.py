"""The defining quantities for one example: no batch axes, and `args` of the working dtype."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core.inputs._declaration import declared_layout, is_stepwise
from jexpfam.core.supports._entrywise import Interval, Support, integers
from jexpfam.numerics._arrays import FOR_SINGLE, cast, nan_unless, unfused
from jexpfam.numerics._linalg import inner, total
from jexpfam.numerics._packing import join
from jexpfam.numerics.special._logits import (
    SATURATED,
    cap_logits,
)


def statistic(family: Family, x: Array) -> Array:
    """`s(x)`."""
    return jnp.asarray(family.sufficient_statistic(x, *family.args), jnp.finfo(x.dtype).dtype)


def base_measure(family: Family, x: Array) -> Array:
    """`M(x)`."""
    return jnp.asarray(family.log_base_measure(x, *family.args), jnp.finfo(x.dtype).dtype)


def partition(family: Family, eta: Array) -> Array:
    """`A(η)` as declared, with no check of the domain."""
    if not may_forbid(family, eta):
        return jnp.asarray(family.log_partition(eta, *family.args), eta.dtype)
    # A log-sum-exp of nothing but −inf has a NaN gradient. With a finite stand-in it has no weight.
    huge, is_forbidden = float(jnp.finfo(eta.dtype).max) ** 0.5, eta == -jnp.inf

    def with_stand_in(size: float) -> Array:
        return family.log_partition(jnp.where(is_forbidden, -size, eta), *family.args)

    value = jnp.asarray(with_stand_in(huge), eta.dtype)
    if _is_sum(family):  # the stand-in then counts in full or not at all
        counts = jnp.abs(value) > huge**0.75
    else:
        counts = jnp.abs(value - with_stand_in(huge**0.75)) > 1e-3
    return jnp.where(jnp.any(is_forbidden) & counts, jnp.copysign(jnp.inf, value), value)


def may_forbid(family: Family, eta: Array) -> bool:
    """Whether `A` may be a sum over structured outcomes, some of which `−inf` rules out.

    A family with a formula for its density has seen to that itself, and a product's factors do.
    """
    if not eta.ndim or family.closed_forms.log_prob or family._traits.factors:
        return False
    is_structured = declared_layout(family.sufficient_statistic) is not None
    return _is_sum(family) or (family.support is None and is_structured)


def _is_sum(family: Family) -> bool:
    """Whether `A` is known to be a sum: the support says so, or else a statistic of counts does."""
    shapes = family.event_shape, *map(jnp.shape, family.args)
    is_bare = family.support is None and bool(family.event_shape)
    return is_discrete(family) or (is_bare and is_stepwise(family.sufficient_statistic, shapes))


def mean_map(family: Family, eta: Array) -> Array:
    """`∇A(η)`, with no check of the domain."""
    return jax.grad(partition, 1)(family, eta)


def fisher(family: Family, eta: Array) -> Array:
    """`∇²A(η)` as a matrix, `(1, 1)` for a scalar, with no check of the domain."""
    return jax.jacfwd(mean_map, 1)(family, eta).reshape(eta.size, eta.size)


def fisher_product(family: Family, eta: Array, vector: Array) -> Array:
    """`∇²A(η) v`, with no check of the domain."""
    return jax.jvp(lambda eta: centred_mean_map(family, eta), (eta,), (vector,))[1]


def centred_mean_map(family: Family, eta: Array) -> Array:
    """`∇A(η)` up to a constant, computed around the member so that its derivatives keep digits."""
    centre = member_centre(family, eta)
    return jax.grad(lambda eta: partition(family, shift(family, eta, centre)))(eta)


def data_centre(family: Family, mu: Array) -> Array | None:
    """The location of data with that mean statistic, as a constant; `None` without a frame."""
    if family.frame is None:
        return None
    family, mu = jax.lax.stop_gradient((family, mu))
    centre = cast(family.frame.centre(mu, *family.args), mu.dtype)  # type: ignore[union-attr]
    return jnp.where(jnp.isfinite(centre), centre, 0)


def member_centre(family: Family, eta: Array) -> Array | None:
    """`data_centre` for the member `η`."""
    if family.frame is None:
        return None
    family, eta = jax.lax.stop_gradient((family, eta))
    return data_centre(family, mean_map(family, saturate(family, eta)))


def shift(family: Family, eta: Array, centre: Array | None) -> Array:
    """The natural parameters of `x − centre`."""
    if family.frame is None or centre is None:
        return eta
    # Computed once: XLA would repeat the shift in each kernel, and each would round it differently.
    return unfused(jnp.asarray(family.frame.shift(eta, centre, *family.args), eta.dtype))


def unshift(family: Family, eta: Array, centre: Array | None) -> Array:
    """Invert `shift`."""
    return eta if centre is None else shift(family, eta, -centre)


def statistic_around(family: Family, x: Array, centre: Array | None) -> Array:
    """`s(x − centre)`."""
    if family.frame is None or centre is None:
        return statistic(family, x)
    if family.frame.statistic is None:
        return statistic(family, x - centre)
    return jnp.asarray(family.frame.statistic(x, centre, *family.args), jnp.finfo(x.dtype).dtype)


def inner_product_applies(family: Family, centre: Array | None) -> bool:
    """Whether `inner_product` has a formula, which needs the moved observation itself."""
    is_moved_otherwise = centre is not None and family.frame and family.frame.statistic
    return family.closed_forms.inner_product is not None and not is_moved_otherwise


def inner_product(family: Family, eta: Array, x: Array, centre: Array | None = None) -> Array:
    """`η·s(x − centre)` for a finite `η`."""
    formula = family.closed_forms.inner_product
    if formula is None or not inner_product_applies(family, centre):
        return total(eta * statistic_around(family, x, centre))
    return jnp.asarray(formula(eta, x if centre is None else x - centre, *family.args), eta.dtype)


def support_of(family: Family) -> Support | None:
    """The support for these `args`, if the family names one."""
    support = family.support
    return support if support is None or isinstance(support, Support) else support(*family.args)


def known_support(family: Family) -> Support | None:
    """A set that holds every observation: the support, or else what `event_dtype` tells."""
    return support_of(family) or (integers(None) if family.event_dtype is int else None)


def is_discrete(family: Family) -> bool:
    """Whether the family is known to have a discrete support."""
    support = known_support(family)
    return support is not None and support.is_discrete


def saturate(family: Family, eta: Array) -> Array:
    """Replace a scalar `η = +inf` of a discrete family, at which `A` is infinite too.

    On a bounded support that limit is a distribution: certain success, for a Bernoulli.
    """
    if (factors := family._traits.factors) is not None:
        return join(factors.map(saturate, family.args, eta))
    if eta.ndim or not is_discrete(family):
        return eta
    return cap_logits(eta)


def in_domain(family: Family, eta: Array, value: Array | None = None) -> Array:
    """Whether `A(η)` is finite and the family's `domain` holds. `value` is `A`, if known."""
    family, eta = jax.lax.stop_gradient((family, eta))
    if family.closed_forms.in_domain is not None:
        return jnp.asarray(family.closed_forms.in_domain(eta, *family.args))
    value = partition(family, saturate(family, eta)) if value is None else value
    return jnp.isfinite(value) & domain_holds(family, eta)


def domain_holds(family: Family, eta: Array) -> Any:
    """Whether the declared `domain` holds; true without one."""
    return family.domain is None or jnp.all(family.domain(eta, *family.args))


def guarded_partition(family: Family, eta: Array) -> Array:
    """`A(η)`, which is not finite outside the domain."""
    return nan_unless(domain_holds(family, eta), partition(family, eta))


def on_support(family: Family, x: Array) -> Array:
    """Whether `x` is on the support; true if nothing is known of that."""
    support = known_support(family)
    return jnp.asarray(True) if support is None else support.contains(x)


def is_observable(family: Family, x: Array) -> Array:
    """Whether `x` can enter a fit: it is on the support, with finite `s(x)` and `M(x)`."""
    small = jnp.full(family.param_shape, 2.0**-32, jnp.finfo(x.dtype).dtype)  # so no sum overflows
    finite = jnp.all(jnp.isfinite(x)) & jnp.isfinite(inner_product(family, small, x))
    return finite & jnp.isfinite(base_measure(family, x)) & on_support(family, x)


def unchecked_log_prob(family: Family, eta: Array, x: Array) -> Array:
    """`η·s(x) + M(x) − A(η)`, for `x` on the support and `η` in the domain."""
    return _log_prob_and_partition(family, eta, x)[0]


def _log_prob_and_partition(family: Family, eta: Array, x: Array) -> tuple[Array, Array | None]:
    """`A` comes too if it was computed, since an integral is too costly to compile twice."""
    if (formula := family.closed_forms.log_prob) is not None:
        return jnp.asarray(formula(eta, x, *family.args), eta.dtype), None
    if family.frame is not None and family.frame.statistic is None:
        centre = member_centre(family, eta)
        eta, x = shift(family, eta, centre), x - centre  # type: ignore[operator]
    finite_eta, s, measure = saturate(family, eta), statistic(family, x), base_measure(family, x)
    if FOR_SINGLE.value:  # a kernel with float64 sines is slow to compile, so one is enough
        s = unfused(s)
    normalizer = partition(family, finite_eta)
    value = inner(finite_eta, s) - normalizer + measure
    if isinstance(support_of(family), Interval):
        # At an end of the support, `s` and `M` may be infinities of opposite signs, such as log 0.
        clash = jnp.isnan(value) & (total(jnp.isinf(s)) > 0) & jnp.isfinite(normalizer)
        value = jnp.where(clash, -jnp.inf, value)
    if finite_eta is not eta:
        is_limit = total(eta == jnp.inf) > 0
        value = jnp.where(is_limit & (value < -SATURATED / 2), -jnp.inf, value)
    return value, normalizer


def log_prob(family: Family, eta: Array, x: Array) -> Array:
    """`log p(x | η)`: `−inf` off a known support, and NaN outside the domain or for NaN `x`."""
    support = known_support(family)
    if support is None:
        value, normalizer = _log_prob_and_partition(family, eta, x)
        return nan_unless(in_domain(family, eta, normalizer), value)
    inside = support.contains(x)
    # The stand-in keeps NaN out of the gradients of rows that are off the support.
    possible = jnp.where(inside, x, support.member(x))
    value, normalizer = _log_prob_and_partition(family, eta, possible)
    defined = in_domain(family, eta, normalizer) & ~jnp.any(jnp.isnan(x))
    return nan_unless(defined, jnp.where(inside, value, -jnp.inf))


def dual_value(family: Family, eta: Array, mu: Array) -> Array:
    """`η·μ − A(η)`, which is `A*(μ)` when `μ = ∇A(η)`."""
    eta = saturate(family, eta)
    return inner(eta, mu) - partition(family, eta)
