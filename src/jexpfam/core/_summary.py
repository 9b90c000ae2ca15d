"""Data reduced to what a fit needs, in pieces that add up."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _single
from jexpfam.core._batching import cast_args, map_examples
from jexpfam.core._family import Family, require_family
from jexpfam.core._rows import (
    as_weights,
    check_observations,
    check_weights,
    count_rows,
    fill_unused,
    fill_unused_args,
)
from jexpfam.numerics._arrays import (
    Data,
    as_numbers,
    cast,
    float_dtype,
    nan_unless,
    require_aligned,
    warn_if_truncated,
)
from jexpfam.numerics._linalg import weighted_mean
from jexpfam.numerics._sharding import with_auto_axes
from jexpfam.numerics._status import is_concrete


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """All that a fit needs of a data set. `a + b` is the summary of both sets together.

    Under `jit`, invalid data make the means NaN, and a fit then has status `INVALID_DATA`.

    Attributes:
        family: The family whose statistic was taken.
        count: `Σ w`.
        mean_statistic: `Σ w s(x) / Σ w`, of shape `param_shape`.
        mean_log_base_measure: `Σ w M(x) / Σ w`.
    """

    family: Family
    count: Array
    mean_statistic: Array
    mean_log_base_measure: Array

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        require_same_family(self.family, other.family)
        return _merge(self, other)

    def __radd__(self, other: int) -> "Summary":
        # The built-in `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented


def summarize(family: Family, x: Data, weights: Data | None = None) -> Summary:
    """Reduce data to a `Summary`, whose size does not depend on the number of rows.

    Args:
        family: The family. Its `args` must be the same for every row.
        x: Observations, `(N,) + event_shape`.
        weights: Shape `(N,)`; they count as repeated rows, and may all be zero.

    Examples:
        >>> import jexpfam as jef
        >>> poisson = jef.families.poisson()
        >>> both = jef.summarize(poisson, [1, 2]) + jef.summarize(poisson, [6])
        >>> float(jef.fit(poisson, both).mean_params)
        3.0
    """
    x, weights = as_sample(family, x, weights)
    if family.batch_shape:
        raise ValueError(
            "`summarize` needs the same `args` for every row, but they have batch shape "
            f"{family.batch_shape}. Pass the data to `fit` itself."
        )
    summary = summarize_rows(family, x, weights)
    if is_concrete(summary) and np.isnan(summary.mean_log_base_measure):
        explain_invalid_sample(family, x, weights)
    return summary


def as_sample(family: Family, x: Data, weights: Data | None) -> tuple[Any, Any]:
    """Read observations and weights as users hold them, and check their shapes."""
    require_family(family)
    require_aligned(x=x, weights=weights)
    numbers = as_numbers("x", x)
    if hasattr(x, "__array__"):
        warn_if_truncated("x", numbers)
    return numbers, as_weights(weights, count_rows(family, "x", numbers))


def explain_invalid_sample(family: Family, x: Any, weights: Any) -> None:
    """Raise with the first bad row of concrete data that a fit found invalid."""
    check_weights(weights)
    check_observations(family, "x", x, True if weights is None else np.asarray(weights) != 0)
    raise ValueError("The sums over `x` overflow in this precision. Rescale `x`, or enable x64.")


def require_same_family(first: Family, second: Family) -> None:
    """Raise unless two families have the same statistic and, as far as can be seen, `args`."""
    same = (first.sufficient_statistic, first.log_base_measure, len(first.args)) == (
        second.sufficient_statistic,
        second.log_base_measure,
        len(second.args),
    )
    if same and is_concrete(first, second):
        pairs = zip(first.args, second.args, strict=True)
        same = all(_are_close(a, b) for a, b in pairs)
    if not same:
        raise ValueError(
            f"A summary made for {second} cannot be used with {first}. Summarize the data with "
            "that family, and with the same `args`."
        )


def _are_close(a: Any, b: Any) -> bool:
    """Whether two values agree to float32 rounding. `vmap` may have given one leading axes."""
    fits = all(m == n for m, n in zip(np.shape(a)[::-1], np.shape(b)[::-1], strict=False))
    return fits and bool(np.allclose(a, b, rtol=2e-7, atol=0))


def clean_rows(family: Family, x: Array, weights: Array | None) -> tuple[Family, Array, Array]:
    """Cast to the dtype of `x`, and make rows of weight zero harmless."""
    dtype = float_dtype(x)
    family, x = cast_args(family, dtype), cast(x, dtype)
    if weights is None:
        return family, x, jnp.ones(len(x), dtype)
    # A valid row stays even at weight zero, so that the derivative in its weight is its own.
    kept = (weights != 0) | map_examples(_single.is_observable, family, {}, {"x": x})
    weights = jnp.where(kept, weights.astype(dtype), 0)
    return fill_unused_args(family, kept), fill_unused(x, kept), weights


@jax.jit
@with_auto_axes
def summarize_rows(family: Family, x: Array, weights: Array | None) -> Summary:
    """The traced part of `summarize`; it also takes per-row `args`."""
    row_family, x, weights = clean_rows(family, x, weights)
    statistics, measures, observable = map_examples(_row_terms, row_family, {}, {"x": x})
    count = jnp.sum(weights)
    valid = jnp.all((observable | (weights == 0)) & (weights >= 0)) & jnp.isfinite(count)
    shares = weights / jnp.where(count > 0, count, 1)

    def average(values: Array) -> Array:
        return weighted_mean(shares, jnp.where(count > 0, jnp.moveaxis(values, 0, -1), 0))

    means = average(statistics), average(measures)
    return Summary(family, count, *nan_unless(valid & jnp.all(jnp.isfinite(means[0])), means))


def _row_terms(family: Family, x: Array) -> tuple[Array, Array, Array]:
    observable = _single.is_observable(family, x)
    return _single.statistic(family, x), _single.base_measure(family, x), observable


@jax.jit
def _merge(a: Summary, b: Summary) -> Summary:
    count = a.count + b.count

    def blend(first: Array, second: Array) -> Array:
        shape = count.shape + (1,) * (first.ndim - count.ndim)
        share = (b.count / jnp.where(count > 0, count, 1)).reshape(shape)
        rest = (a.count / jnp.where(count > 0, count, 1)).reshape(shape)
        # Moving from the heavier side keeps equal means exact and loses no digits.
        gap = second - first
        return jnp.where(share < 0.5, first + share * gap, second - rest * gap)

    measure = blend(a.mean_log_base_measure, b.mean_log_base_measure)
    return Summary(a.family, count, blend(a.mean_statistic, b.mean_statistic), measure)
