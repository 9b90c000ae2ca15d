"""Entropy and cross-entropy."""

import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.core._batching import map_examples
from jexpfam.core._divergences import kl_divergence
from jexpfam.core._family import Family
from jexpfam.core._numerical import density_of
from jexpfam.numerics._arrays import Data, nan_unless


def entropy(family: Family, eta: Data) -> Array:
    """`H = −A*(μ) − E[M(x)]`, from shape `batch + param_shape` to `batch`.

    The last term does not follow from `A`, so the family must name its support or have a closed
    form.
    """
    return map_examples(_entropy, family, {"eta": eta})


def cross_entropy(family: Family, eta_p: Data, eta_q: Data) -> Array:
    """`−E_p[log q(x)] = H(p) + KL(p ‖ q)`, from two of `batch + param_shape` to `batch`."""
    divergence = kl_divergence(family, eta_p, eta_q)
    return entropy(family, eta_p) + divergence


def _entropy(family: Family, eta: Array) -> Array:
    if family.closed_forms.entropy is None:
        field = "`closed_forms=jexpfam.ClosedForms(entropy=...)`"
        value = density_of(family, eta, "Entropy needs E[M(x)]", field).entropy()
    else:
        value = jnp.asarray(family.closed_forms.entropy(eta, *family.args), eta.dtype)
    return nan_unless(_single.in_domain(family, eta), value)
