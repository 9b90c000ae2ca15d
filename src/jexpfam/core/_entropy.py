"""Entropy and cross-entropy."""

import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.core._batching import map_examples
from jexpfam.core._divergences import kl_divergence
from jexpfam.core._family import Family
from jexpfam.numerics._arrays import Data, nan_unless


def entropy(family: Family, eta: Data) -> Array:
    """`H = −A*(μ) − E[M(x)]`, from shape `batch + param_shape` to `batch`.

    The last term does not follow from `A`, so the family must name its support.
    """
    return map_examples(_entropy, family, {"eta": eta})


def cross_entropy(family: Family, eta_p: Data, eta_q: Data) -> Array:
    """`−E_p[log q(x)] = H(p) + KL(p ‖ q)`, from two of `batch + param_shape` to `batch`."""
    divergence = kl_divergence(family, eta_p, eta_q)
    return entropy(family, eta_p) + divergence


def _entropy(family: Family, eta: Array) -> Array:
    if family.closed_forms.entropy is None:
        raise ValueError(
            "Entropy needs E[M(x)], which does not follow from the log partition. "
            "Add a support to the family, such as `support=jexpfam.supports.positive()`."
        )
    value = jnp.asarray(family.closed_forms.entropy(eta, *family.args), eta.dtype)
    return nan_unless(_single.in_domain(family, eta), value)
