"""Pseudo-likelihood, for arrays of discrete entries."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._hooks import Function
from jexpfam.core.supports._entrywise import Finite, Support
from jexpfam.core.supports._integration import lay_out
from jexpfam.energy._local_fit import LocalEstimate, Method, fit_locally
from jexpfam.numerics._arrays import Data, result_type
from jexpfam.numerics._sizes import MAX_ENTRY_VALUES
from jexpfam.numerics.special._elementary import log_sum_exp


def pseudo_likelihood(
    statistic: Function,
    x: Data,
    support: Support,
    log_base_measure: Function | None = None,
    *,
    weights: Data | None = None,
) -> LocalEstimate:
    """Fit `p ∝ exp(η·s(x) + M(x))` to arrays of discrete entries, with no log partition.

    It maximises the mean of `Σ_j log p(x_j | the other entries)` (Besag, 1975), by Newton's method.
    The covariance needs many rows, so a single large image gives an estimate and no errors.

    Args:
        statistic: `s(x)`, as for a `Family`, with at most 8,192 entries.
        x: Observations along the first axis, each an array of any shape.
        support: The values of one entry, such as `finite([-1, 1])` or `integers(0, 2)`.
        log_base_measure: `M(x)`, or `None` for 0. It may be `−inf` for an impossible array.
        weights: Shape `(N,)`; they count as repeated rows.

    Examples:
        >>> import jexpfam as jef
        >>> pairs, spins = [[1, 1], [1, 1], [-1, -1], [1, -1]], jef.supports.finite([-1, 1])
        >>> float(jef.energy.pseudo_likelihood(lambda x: x[0] * x[1], pairs, spins).natural_params)
        0.549306
    """
    return fit_locally(_METHOD, statistic, x, support, log_base_measure, weights)


def _values(support: Support, dtype: Any) -> Array:
    is_scalar = not isinstance(support, Finite) or np.ndim(support.points) == 1
    values: Any = lay_out(support, ()) if is_scalar else None
    if np.ndim(values) != 1 or not 1 < len(values) <= MAX_ENTRY_VALUES:
        raise ValueError(
            f"`support` must list from 2 to {MAX_ENTRY_VALUES} values of one entry, as "
            f"`finite([-1, 1])` and `integers(0, 2)` do, but it is {support}. For continuous data, "
            "use `score_matching`."
        )
    return jnp.asarray(values, dtype)


def _contains(support: Support, x: Array) -> Array:
    values = _values(support, x.dtype)
    rounding = 0 if support.holds_integers else float(result_type(x).eps)
    return jnp.all(
        jnp.any(jnp.abs(x.reshape(-1, 1) - values[None]) <= rounding * abs(values[None]), axis=1)
    )


def _changes(support: Support, terms: Function, x: Array, entry: Array) -> Array:
    """How the terms change when one entry takes each of its other values."""
    values, is_entry = _values(support, x.dtype), (jnp.arange(x.size) == entry).reshape(x.shape)
    ranks = jnp.arange(len(values) - 1)
    others = values[ranks + (ranks >= jnp.argmin(jnp.abs(values - x.ravel()[entry])))]
    return jax.vmap(lambda value: terms(jnp.where(is_entry, value, x)) - terms(x))(others)


def _loss(changes: Array) -> Array:
    return log_sum_exp(jnp.pad(changes, (1, 0)))


_METHOD = Method("pseudo_likelihood", _changes, _loss, False, _contains)
