"""Entropy and cross-entropy."""

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._divergences import kl_divergence
from jexpfam.core._expectations import density_of, is_integrable
from jexpfam.core._family import Family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.numerics._arrays import Data, nan_unless


def entropy(family: Family, eta: Data) -> Array:
    """`H = −A*(μ) − E[M(x)]`, from shape `batch + param_shape` to `batch`.

    The last term does not follow from `A`. Unless `M` is constant, the family must name its
    support or have a closed form.
    """
    return map_examples(_entropy, family, {"eta": eta})


def cross_entropy(family: Family, eta_p: Data, eta_q: Data) -> Array:
    """`−E_p[log q(x)] = H(p) + KL(p ‖ q)`, from two of `batch + param_shape` to `batch`."""
    divergence = kl_divergence(family, eta_p, eta_q)
    return entropy(family, eta_p) + divergence


def _entropy(family: Family, eta: Array) -> Array:
    if family.closed_forms.entropy is not None:
        value = jnp.asarray(family.closed_forms.entropy(eta, *family.args), eta.dtype)
    elif not is_integrable(family) and (measure := _constant_measure(family, eta)) is not None:
        local = eta
        if family.frame is not None and family.frame.statistic is None:
            local = unbatched.shift(family, eta, unbatched.member_centre(family, eta))
        mu = unbatched.mean_map(family, unbatched.saturate(family, local))
        value = -unbatched.dual_value(family, local, mu) - measure
    else:
        field = "`closed_forms=jexpfam.ClosedForms(entropy=...)`"
        value = density_of(family, eta, "Entropy needs E[M(x)]", field).entropy()
    return nan_unless(unbatched.in_domain(family, eta), value)


def _constant_measure(family: Family, eta: Array) -> Array | None:
    """`M`, if it does not read `x`. Only then can `vmap` give one value for many observations."""
    measure = jax.vmap(lambda x: unbatched.base_measure(family, x), out_axes=None)
    try:
        return measure(jnp.zeros((2, *family.event_shape), eta.dtype))
    except ValueError:
        return None
