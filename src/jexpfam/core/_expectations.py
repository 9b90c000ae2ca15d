"""Expectations that the log partition does not give: entropy, and the moments of `x` itself."""

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._divergences import kl_divergence
from jexpfam.core._family import Family, require_family
from jexpfam.core._unbatched import saturate, support_of
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.supports._integration import Enumerated, Integrated, UnnormalizedDensity, lay_out
from jexpfam.numerics._arrays import Data, cast, nan_unless
from jexpfam.numerics._sizes import MAX_ENUMERATED
from jexpfam.numerics.tracing._static import bind


def mean(family: Family, eta: Data) -> Array:
    """`E[x]`, from shape `batch + param_shape` to `batch + event_shape`.

    For the mean of the statistic, `E[s(x)]`, see `to_mean`. A family without a closed form must
    name its support; the result is then NaN if the integral diverges.
    """
    return _expected("mean", family, eta)


def variance(family: Family, eta: Data) -> Array:
    """`E[|x − E[x]|²]` of each entry, from shape `batch + param_shape` to `batch + event_shape`.

    For the covariance of the statistic, see `fisher_information`. A family without a closed form
    must name its support; the result is then NaN if the integral diverges.
    """
    return _expected("variance", family, eta)


def entropy(family: Family, eta: Data) -> Array:
    """`H = −A*(μ) − E[M(x)]`, from shape `batch + param_shape` to `batch`.

    The last term does not follow from `A`. Unless `M` is constant, the family must name its
    support or have a closed form.
    """
    return _expected("entropy", family, eta)


def cross_entropy(family: Family, eta_p: Data, eta_q: Data) -> Array:
    """`−E_p[log q(x)] = H(p) + KL(p ‖ q)`, from two of `batch + param_shape` to `batch`."""
    divergence = kl_divergence(family, eta_p, eta_q)
    return entropy(family, eta_p) + divergence


def _expected(name: str, family: Family, eta: Data) -> Array:
    """The quantity with that name in `ClosedForms`, by its formula or else derived."""
    require_family(family)
    is_derived = getattr(family.closed_forms, name) is None
    return map_examples(bind(_of_member, name=name), family, {"eta": eta}, always_double=is_derived)


def _of_member(family: Family, eta: Array, name: str) -> Array:
    field = f"`closed_forms=jexpfam.ClosedForms({name}=...)`"
    if (formula := getattr(family.closed_forms, name)) is not None:
        value = cast(formula(eta, *family.args), eta.dtype)
    elif name != "entropy":
        density = density_of(family, eta, f"The {name} of x needs a sum or an integral", field)
        value = density.moment(1 if name == "mean" else 2)
    elif not is_integrable(family) and (measure := _constant_measure(family, eta)) is not None:
        value = -_dual_at_mean(family, eta) - measure
    else:
        value = density_of(family, eta, "Entropy needs E[M(x)]", field).entropy()
    return nan_unless(unbatched.in_domain(family, eta), value)


def _dual_at_mean(family: Family, eta: Array) -> Array:
    """`A*(∇A(η))`, around the member if its frame moves `x` itself."""
    if family.frame is not None and family.frame.statistic is None:
        eta = unbatched.shift(family, eta, unbatched.member_centre(family, eta))
    return unbatched.dual_value(family, eta, unbatched.mean_map(family, saturate(family, eta)))


def _constant_measure(family: Family, eta: Array) -> Array | None:
    """`M`, if it does not read `x`. Only then can `vmap` give one value for many observations."""
    measure = jax.vmap(lambda x: unbatched.base_measure(family, x), out_axes=None)
    try:
        return measure(jnp.zeros((2, *family.event_shape), eta.dtype))
    except ValueError:
        return None


def is_integrable(family: Family) -> bool:
    """Whether the family, for one example, names a support that can be summed or integrated."""
    return lay_out(support_of(family), family.event_shape) is not None


def density_of(family: Family, eta: Array, need: str, field: str) -> Enumerated | Integrated:
    """The member `eta` laid out on its support, or an error that gives the `need` and the cure.

    `field` is the part of the declaration that would meet the need without a support.
    """
    if family.support is None:
        raise ValueError(
            f"{need}, which does not follow from the log partition. Add a support to the "
            f"{family.name} family, such as `support=jexpfam.supports.positive()`, or give {field}."
        )
    if not is_integrable(family):
        raise ValueError(
            f"{need}, and the support of the {family.name} family cannot be summed or integrated: "
            "that takes a scalar on an interval or the integers, a finite set, or a grid of at "
            f"most {MAX_ENUMERATED} integer vectors. Give {field}."
        )
    return laid_out(family, eta)


def laid_out(family: Family, eta: Array) -> Enumerated | Integrated:
    """`density_of`, for a family that `is_integrable`."""
    functions = family.sufficient_statistic, family.log_base_measure
    density = UnnormalizedDensity(*functions, family.support, family.event_shape)
    return density.member(saturate(family, eta), family.args)
