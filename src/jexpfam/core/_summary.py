"""Data reduced to what a fit needs, in pieces that add up."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, require_family
from jexpfam.core._row_sums import are_observable, in_pieces, map_rows, mean_statistic
from jexpfam.core.combinators._pooling import heaviest_row, partition_varies
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import broadcast_over, cast_args, widen
from jexpfam.core.inputs._rows import (
    as_weights,
    check_observations,
    check_weights,
    count_rows,
    leave_out,
)
from jexpfam.numerics._arrays import (
    Data,
    Shape,
    as_numbers,
    epsilon,
    float_dtype,
    nan_unless,
)
from jexpfam.numerics._labels import require_aligned
from jexpfam.numerics._linalg import weighted_mean
from jexpfam.numerics._masking import pick_row
from jexpfam.numerics.saving._format import fields_of, saved
from jexpfam.numerics.tracing._double import KeepsDigits, in_double, is_in_memory, rounded_once
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._sharding import with_auto_axes
from jexpfam.numerics.tracing._static import pytree

_T = TypeVar("_T")


@saved("centred mean")
class Centred(NamedTuple):
    """Data around their own centre, which keeps the digits of a small spread far from zero.

    `mean` is that of `s(x − centre)`, and `row` is one of the observations.
    """

    mean: Array
    centre: Array
    row: Array

    def operands(self, family: Family, name: str) -> Mapping[str, tuple[Array, Shape]]:
        """The fields, each with the shape of one example, for `broadcast_over`."""
        batch_ndim = self.mean.ndim - len(family.param_shape)
        return {f"{name}.{key}": (v, v.shape[batch_ndim:]) for key, v in self._asdict().items()}


def mean_around(family: Family, data: Centred, centre: Array) -> Array:
    """The mean statistic around another centre, for one example.

    Moving the observations is an affine map of the statistic. Its linear part is the transpose of
    the frame's, and the one known row gives the constant.
    """
    gap = data.mean - unbatched.statistic_around(family, data.row, data.centre)
    _, pull = jax.vjp(
        lambda eta: unbatched.shift(family, eta, data.centre - centre), jnp.zeros_like(gap)
    )
    return unbatched.statistic_around(family, data.row, centre) + pull(gap)[0]


def best_known(family: Family, data: Centred, mu: Array) -> tuple[Array, Array]:
    """The centred mean and its centre; or `μ` and zero, if a user has replaced `μ` since."""
    zero = jnp.zeros_like(data.centre)
    frozen, still = jax.lax.stop_gradient((family, data))
    size = jnp.maximum(jnp.abs(mu), jnp.abs(unbatched.statistic(frozen, still.row)))
    agrees = jnp.max(jnp.abs(mean_around(frozen, still, zero) - mu)) <= 256 * epsilon(mu) * jnp.max(
        size
    )
    return jnp.where(agrees, data.mean, mu), jnp.where(agrees, data.centre, zero)


@saved("Summary")
@pytree
class Summary(KeepsDigits):
    """All that a fit needs of a data set. `a + b` is the summary of both sets together.

    `0.9 * a` has the same means and a smaller count, so `0.9 * a + b` forgets old data.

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
    _centred: Centred | None = dataclasses.field(default=None, repr=False, kw_only=True)
    _remainders: Any = dataclasses.field(default=..., repr=False, kw_only=True)
    _figures = ("count", "mean_statistic", "mean_log_base_measure", "_centred")

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        require_same_family(self.family, other.family)
        like = self.mean_statistic, other.mean_statistic
        return with_fields(in_double(_merge, self, other, like=like), family=self.family)

    def __mul__(self, factor: Data) -> "Summary":
        if isinstance(factor, Summary):
            return NotImplemented
        factor = ranges.require_unrounded("factor", factor, ranges.NON_NEGATIVE)
        if np.shape(factor) not in ((), np.shape(self.count)):
            raise ValueError(
                f"A summary is scaled by one number, or one for each `count`, which has shape "
                f"{np.shape(self.count)}. The factor has shape {np.shape(factor)}."
            )
        return with_fields(
            in_double(_scale, self, factor, like=self.mean_statistic), family=self.family
        )

    __rmul__ = __mul__
    __array_ufunc__ = None  # so that a NumPy factor on the left defers to `__rmul__`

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
    summary = with_fields(rounded_once(summarize_rows, family, x, weights, like=x), family=family)
    means = summary.mean_statistic, summary.mean_log_base_measure
    if is_concrete(means) and not all(np.isfinite(mean).all() for mean in means):
        explain_invalid_sample(family, x, weights)
    return summary


def with_fields(result: _T, **fields: Any) -> _T:
    """`dataclasses.replace`, without forming a field that waits until it is read.

    A result gets the caller's `family` back this way, since `jit` has rounded its `args`.
    """
    return type(result)(**(fields_of(result) | fields))


def as_sample(family: Family, x: Data, weights: Data | None) -> tuple[Any, Any]:
    """Read observations and weights as users hold them, and check their shapes."""
    require_family(family)
    require_aligned(x=x, weights=weights, family=family)
    numbers = as_numbers("x", x)
    return numbers, as_weights(weights, count_rows(family, "x", numbers))


def explain_invalid_sample(family: Family, x: Any, weights: Any) -> None:
    """Raise with the first bad row of concrete data that a fit found invalid."""
    check_weights(weights)
    check_observations(family, "x", x, True if weights is None else np.asarray(weights) != 0)
    raise ValueError("The sums over `x` overflow. Rescale `x`.")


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
    family = cast_args(family, dtype)
    x = widen(family, "x", x, dtype)
    if weights is None:
        return family, x, jnp.ones(len(x), dtype)
    sound = are_observable(family, x)
    weights, family, x = leave_out(weights.astype(dtype), sound, family, x)
    return family, x, weights


def summarize_rows(family: Family, x: Array, weights: Array | None) -> Summary:
    """`summarize` with no checks, for data in the working dtype; it also takes per-row `args`."""
    pieces = in_pieces(family, x, weights)
    if family.batch_shape or not is_in_memory(family, x, weights):
        return _summarize_piece(*next(pieces))
    summary: Any = None
    for piece in pieces:
        if summary is None:
            shapes = with_fields(_summarize_piece.eval_shape(*piece), family=None)
            summary = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
        summary = _with_piece(summary, *piece)
    return summary


@jax.jit
def _with_piece(summary: Summary, family: Family, x: Array, weights: Array) -> Summary:
    """The first piece is added to an empty summary too, so that a second compiles nothing."""
    return with_fields(_merge(_summarize_piece(family, x, weights), summary), family=None)


@jax.jit
@with_auto_axes
def _summarize_piece(family: Family, x: Array, weights: Array | None) -> Summary:
    row_family, x, weights = clean_rows(family, x, weights)
    measures, observable = map_rows(_row_terms, row_family, x)
    count = jnp.sum(weights)
    valid = jnp.all((observable | (weights == 0)) & (weights >= 0)) & jnp.isfinite(count)
    mu = mean_statistic(row_family, x, weights)
    measure = weighted_mean(
        weights / jnp.where(count > 0, count, 1), jnp.where(count > 0, measures, 0)
    )
    means = nan_unless(valid & jnp.all(jnp.isfinite(mu)), (jnp.where(count > 0, mu, 0), measure))
    if family.frame is None or partition_varies(family):
        return Summary(family, count, *means)
    with jax.default_matmul_precision("highest"):
        centre = unbatched.data_centre(heaviest_row(row_family, weights), mu)
    row = jax.lax.stop_gradient(pick_row(x, jnp.argmax(weights)))
    centred = Centred(mean_statistic(row_family, x, weights, centre), centre, row)  # type: ignore[arg-type]
    return Summary(family, count, *means, _centred=centred)


def _row_terms(family: Family, x: Array) -> tuple[Array, Array]:
    return unbatched.base_measure(family, x), unbatched.is_observable(family, x)


def _blend(counts: tuple[Array, Array], first: Array, second: Array) -> Array:
    count = counts[0] + counts[1]
    shape = count.shape + (1,) * (first.ndim - count.ndim)
    rest, share = ((part / jnp.where(count > 0, count, 1)).reshape(shape) for part in counts)
    # Moving from the heavier side keeps equal means exact and loses no digits.
    gap = second - first
    return jnp.where(share < 0.5, first + share * gap, second - rest * gap)


def _scale(summary: Summary, factor: Array) -> Summary:
    count = summary.count * factor.astype(summary.mean_statistic.dtype)
    return dataclasses.replace(summary, count=count)


def _merge(a: Summary, b: Summary) -> Summary:
    counts = a.count, b.count
    mu = _blend(counts, a.mean_statistic, b.mean_statistic)
    measure = _blend(counts, a.mean_log_base_measure, b.mean_log_base_measure)
    if a._centred is None or b._centred is None:
        return Summary(a.family, a.count + b.count, mu, measure)
    operands = {"a": (a.count, ()), "b": (b.count, ()), "mu": (mu, a.family.param_shape)}
    operands |= {**a._centred.operands(a.family, "a"), **b._centred.operands(a.family, "b")}
    centred = broadcast_over(_merge_centred, cast_args(a.family, mu.dtype), operands)
    return Summary(a.family, a.count + b.count, mu, measure, _centred=centred)


def _merge_centred(family: Family, a: Array, b: Array, mu: Array, *fields: Array) -> Centred:
    centre: Any = unbatched.data_centre(family, mu)
    first, second = Centred(*fields[:3]), Centred(*fields[3:])
    means = [
        jnp.where(count == 0, 0, mean_around(family, part, centre))
        for count, part in ((a, first), (b, second))
    ]
    return Centred(_blend((a, b), *means), centre, jnp.where(a < b, second.row, first.row))
