"""The mean negative log density of observations or of soft targets, over any batch axes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._density import log_prob
from jexpfam.core._family import Family, require_family, with_args
from jexpfam.core.inputs._batching import evaluate, has_nan, map_examples, warn_if_outside
from jexpfam.core.inputs._rows import check_weights
from jexpfam.core.solvers._feasibility import may_be_mean
from jexpfam.numerics._arrays import (
    Data,
    Shape,
    as_numbers,
    float_dtype,
    leading_shape,
    nan_unless,
)
from jexpfam.numerics._labels import require_aligned
from jexpfam.numerics._linalg import total
from jexpfam.numerics._masking import pick_row, without_junk
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._static import bind

Axis = int | Sequence[int] | None
Gain = Callable[[Family, Array, Array], Array]


def log_loss(
    family: Family, eta: Data, x: Data, weights: Data | None = None, *, axis: Axis = 0
) -> Array:
    """`−Σ w log p(x | η) / Σ w` over some batch axes. Its gradient is `∇A(η) − s(D)`.

    It is `inf` for an `x` off the support. For soft targets, see `expected_log_loss`.

    Args:
        family: The family.
        eta: Natural parameters that broadcast against `x`: one for all rows, or one per row.
        x: Observations, `batch + event_shape`.
        weights: In the shape of `batch`, or of the averaged axes in their order there. An entry of
            weight zero is ignored, whatever it holds, so a mask is a weight.
        axis: The batch axes to average over: one, several, or `None` for all.

    Returns:
        The batch shape without those axes; a scalar for plain rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> logits, tokens = jnp.zeros((2, 3, 4)), jnp.array([[1, 3, 0], [2, -1, -1]])
        >>> vocabulary = jef.families.categorical(4)
        >>> float(jef.log_loss(vocabulary, logits, tokens, tokens >= 0, axis=(0, 1)))
        1.386294
    """
    require_family(family)
    return _checked_loss(log_prob, family, eta, ("x", x, family.event_shape), weights, axis)


def expected_log_loss(
    family: Family, eta: Data, mu: Data, weights: Data | None = None, *, axis: Axis = 0
) -> Array:
    """The weighted mean of `A(η) − η·μ`, for soft targets `μ`. Its gradient is `∇A(η) − μ`.

    That is the expected `log_loss` of data whose mean statistic is `μ`, less the constant
    `−E[M(x)]`. For the categorical and the Bernoulli it is the cross-entropy with probabilities.

    Args:
        family: The family.
        eta: Natural parameters that broadcast against `mu`.
        mu: Mean parameters, `batch + param_shape`, such as smoothed labels or a teacher's means.
        weights: As for `log_loss`.
        axis: As for `log_loss`.

    Raises:
        ValueError: Outside `jit`, for a `mu` beyond the family's range. Inside, the loss is NaN.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.expected_log_loss(jef.families.bernoulli(), 0.0, [0.25, 0.9]))
        0.693147
    """
    require_family(family)
    loss = _checked_loss(_soft_gain, family, eta, ("mu", mu, family.param_shape), weights, axis)
    if (
        is_eager(loss)
        and has_nan(loss)
        and not np.all(map_examples(may_be_mean, family, {"mu": mu}))
    ):
        raise ValueError(
            f"`mu` holds a mean statistic that no member of the {family.name} family has. Scale "
            "pixels to lie from 0 to 1, and class weights to sum to 1. For observations, use "
            "`log_loss`."
        )
    return loss


def _soft_gain(family: Family, eta: Array, mu: Array) -> Array:
    return map_examples(_expected_log_prob, family, {"eta": eta, "mu": jnp.asarray(mu, eta.dtype)})


def _expected_log_prob(family: Family, eta: Array, mu: Array) -> Array:
    finite, huge = unbatched.saturate(family, eta), float(jnp.finfo(eta.dtype).max)
    # Clipping η from below makes `0 · −inf` zero, and is faster than testing each entry.
    product = total(mu * jnp.maximum(finite, -huge))
    value = jnp.where(
        product < -(huge**0.5), -jnp.inf, product - unbatched.partition(family, finite)
    )
    if finite is not eta:
        certain = unbatched.mean_map(*jax.lax.stop_gradient((family, finite)))
        value = jnp.where(total((eta == jnp.inf) & (mu < certain)) > 0, -jnp.inf, value)
    return nan_unless(unbatched.in_domain(family, eta) & may_be_mean(family, mu), value)


def _checked_loss(
    gain: Gain, family: Family, eta: Data, given: tuple[str, Data, Shape], weights: Any, axis: Axis
) -> Array:
    name, target, shape = given
    require_aligned(eta=eta, **{name: target}, weights=weights, family=family)
    eta, target = as_numbers("eta", eta), as_numbers(name, target)
    batch = leading_shape(name, target, shape)
    others = {"eta": leading_shape("eta", eta, family.param_shape), "args": family.batch_shape}
    axes = _as_axes(axis, batch) if batch else ()
    if not batch or any(batch[i] == 0 for i in axes):
        raise ValueError(f"`{name}` has no rows to average over: its shape is {np.shape(target)}.")
    for other, own in others.items():
        if len(own) > len(batch):
            raise ValueError(
                f"`{other}` has batch axes {own}, more than the {batch} of `{name}`, so the "
                f"leading axis would not be the rows of `{name}`. Drop a last axis of length 1 "
                f"with `eta[:, 0]`; for several members use `{name}[:, None]` or `jax.vmap`."
            )
    if weights is not None:
        sizes = ((1,) * (len(batch) - len(own)) + own for own in others.values())
        whole = tuple(
            own if own != 1 else max(rest) for own, *rest in zip(batch, *sizes, strict=True)
        )
        weights = _as_weights(weights, whole, axes)
    mean = bind(_loss, gain=gain, axes=axes, ndim=len(batch))
    loss = evaluate(mean, family, eta, target, weights, like=eta)
    if is_eager(loss, family, eta) and has_nan(loss):
        warn_if_outside(family, {"eta": eta})
    return loss


def _as_axes(axis: Any, batch: Shape) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(len(batch)))
    try:
        given = [operator.index(i) for i in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        raise TypeError(
            f"`axis` must be an int, several, or None, and static under `jit`, not {axis!r}."
        ) from None
    axes = {i % len(batch) for i in given if -len(batch) <= i < len(batch)}
    if len(axes) != len(given):
        raise ValueError(
            f"`axis` must name distinct batch axes, but it is {axis} and the batch shape is "
            f"{batch}. The axes of one observation or parameter do not count."
        )
    return tuple(sorted(axes))


def _as_weights(weights: Data, batch: Shape, axes: tuple[int, ...]) -> Any:
    """Weights with an axis for each of the batch's."""
    weights, averaged = as_numbers("weights", weights), tuple(batch[i] for i in axes)
    if np.shape(weights) == averaged:
        weights = np.reshape(weights, [size if i in axes else 1 for i, size in enumerate(batch)])
    elif np.shape(weights) != batch:
        raise ValueError(
            f"`weights` must have shape {averaged}, one for each row that is averaged"
            f"{f', or the whole batch shape {batch}' * (batch != averaged)}, not "
            f"{np.shape(weights)}."
        )
    if is_concrete(weights):
        values = np.asarray(weights)
        check_weights(values.reshape(-1))
        if (empty := ~values.any(axis=axes)).any():
            raise ValueError(
                f"`weights` are all zero along `axis` at index {np.argwhere(empty)[0].tolist()}, "
                "so that mean has no data. Drop it, or average over more axes."
            )
    return weights


def _loss(
    family: Family,
    eta: Array,
    target: Array,
    weights: Array | None,
    gain: Gain,
    axes: tuple[int, ...],
    ndim: int,
) -> Array:
    eta = jnp.asarray(eta, float_dtype(eta))
    if weights is None:
        return -jnp.mean(gain(family, eta, target), axis=axes)
    # Entries of weight zero are dropped only if not finite, so a weight's derivative stays right.
    finite = jnp.isfinite(gain(*jax.lax.stop_gradient((family, eta, target))))
    kept = (weights != 0) | finite
    values = [eta, target, *family.args]
    trailing = [len(family.param_shape), target.ndim - ndim, *family.arg_ndims]
    values = [
        jnp.expand_dims(v, range(ndim + n - v.ndim)) for v, n in zip(values, trailing, strict=True)
    ]
    is_shared = any(value.shape[:ndim] != kept.shape for value in values)
    eta, target, *args = ((_overwritten if is_shared else _frozen)(v, kept) for v in values)

    terms = gain(with_args(family, args), eta, target)
    shares = jnp.where(kept, weights, 0).astype(terms.dtype)
    loss = -jnp.sum(shares * without_junk(terms, shares != 0), axis=axes) / jnp.sum(shares, axes)
    return nan_unless(jnp.all(jnp.isfinite(shares) & (shares >= 0), axis=axes), loss)


def _frozen(value: Array, kept: Array) -> Array:
    """Stop the NaN derivatives of entries that are not kept. This costs no pass over `value`."""
    spread = jnp.expand_dims(kept, range(kept.ndim, value.ndim))
    return jnp.where(spread, value, jax.lax.stop_gradient(value))


def _overwritten(value: Array, kept: Array) -> Array:
    """Replace entries that no kept term reads, before they spoil a shared operand's gradient."""
    own, rest = value.shape[: kept.ndim], value.shape[kept.ndim :]
    if math.prod(own) == 1:
        return value
    used = jnp.any(kept, [i for i, size in enumerate(own) if size == 1], keepdims=True)
    filler = pick_row(jax.lax.stop_gradient(value).reshape(-1, *rest), jnp.argmax(used))
    spread = jnp.expand_dims(used, range(kept.ndim, value.ndim))
    return jnp.where(spread, value, jnp.expand_dims(filler, range(kept.ndim)))
