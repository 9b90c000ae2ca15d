"""The three declared functions in batched form, and the density that they define."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _single
from jexpfam.core._batching import leading_shape, map_examples
from jexpfam.core._family import Family, require_family
from jexpfam.core._rows import (
    as_weights,
    check_weights,
    fill_unused,
    fill_unused_args,
    valid_weights,
)
from jexpfam.numerics._arrays import Data, as_numbers, nan_unless, require_aligned


def sufficient_statistic(family: Family, x: Data) -> Array:
    """`s(x)`, from shape `batch + event_shape` to `batch + param_shape`."""
    return map_examples(_single.statistic, family, {}, {"x": x})


def log_partition(family: Family, eta: Data) -> Array:
    """`A(η)`, from shape `batch + param_shape` to `batch`. It is NaN outside the domain."""
    return map_examples(_log_partition, family, {"eta": eta})


def in_domain(family: Family, eta: Data) -> Array:
    """Whether `A(η)` is finite and the family's `domain` holds, with shape `batch`."""
    return map_examples(_single.in_domain, family, {"eta": eta})


def log_prob(family: Family, eta: Data, x: Data) -> Array:
    """`log p(x | η) = η·s(x) + M(x) − A(η)`.

    Args:
        family: The family.
        eta: Natural parameters, `batch + param_shape`.
        x: Observations, `batch + event_shape`. The batch axes broadcast.

    Returns:
        Shape `batch`. It is `−inf` off a known support, and NaN outside the domain.

    Examples:
        >>> import jexpfam as jef
        >>> jef.log_prob(jef.families.exponential(), -1.0, [2.0, -3.0]).tolist()
        [-2.0, -inf]
    """
    return map_examples(_single.log_prob, family, {"eta": eta}, {"x": x})


def score(family: Family, eta: Data, x: Data) -> Array:
    """`∇η log p(x | η) = s(x) − ∇A(η)`, of shape `batch + param_shape`; NaN off the support."""
    return map_examples(_score, family, {"eta": eta}, {"x": x})


def log_loss(family: Family, eta: Data, x: Data, weights: Data | None = None) -> Array:
    """`−Σ w log p(x | η) / Σ w` over the leading axis. Its gradient is `∇A(η) − s(D)`.

    Args:
        family: The family.
        eta: Natural parameters that broadcast against `x`: one for all rows, or one per row.
        x: Observations, `(N, ...) + event_shape`.
        weights: Shape `(N,)`. A row of weight zero is ignored, whatever it holds.

    Returns:
        The batch shape without its leading axis; a scalar for plain rows.
    """
    require_family(family)
    require_aligned(eta=eta, x=x, weights=weights)
    eta, x = as_numbers("eta", eta), as_numbers("x", x)
    batch = leading_shape("x", x, family.event_shape)
    if not batch or batch[0] == 0:
        raise ValueError(f"`x` has no rows to average over: its shape is {np.shape(x)}.")
    others = {"eta": leading_shape("eta", eta, family.param_shape), "args": family.batch_shape}
    for name, shape in others.items():
        if len(shape) > len(batch):
            raise ValueError(
                f"`{name}` has batch axes {shape}, more than the {batch} of `x`, so the leading "
                "axis would not be the rows of `x`. Drop a last axis of length 1 with "
                "`eta[:, 0]`; for several members use `x[:, None]` or `jax.vmap`."
            )
    weights = as_weights(weights, batch[0])
    check_weights(weights)
    return _log_loss(family, eta, x, weights)


@jax.jit
def _log_loss(family: Family, eta: Array, x: Array, weights: Array | None) -> Array:
    if weights is None:
        return -jnp.mean(log_prob(family, eta, x), axis=0)
    # A valid row stays even at weight zero, so that the derivative in its weight is its own.
    finite = jnp.isfinite(log_prob(*jax.lax.stop_gradient((family, eta, x))))
    kept = (weights != 0) | jnp.all(finite, axis=range(1, finite.ndim))
    if eta.ndim - len(family.param_shape) == finite.ndim and len(eta) > 1:
        eta = fill_unused(eta, kept)
    family = fill_unused_args(family, kept, finite.ndim)
    terms = jnp.moveaxis(log_prob(family, eta, fill_unused(x, kept)), 0, -1)
    weights = jnp.where(kept, weights.astype(terms.dtype), 0)
    loss = -jnp.sum(weights * jnp.where(kept, terms, 0), axis=-1) / jnp.sum(weights)
    return nan_unless(valid_weights(weights), loss)


def _log_partition(family: Family, eta: Array) -> Array:
    return nan_unless(_single.in_domain(family, eta), _single.partition(family, eta))


def _score(family: Family, eta: Array, x: Array) -> Array:
    defined = _single.in_domain(family, eta) & _single.on_support(family, x)
    return nan_unless(defined, _single.statistic(family, x) - _single.mean_map(family, eta))
