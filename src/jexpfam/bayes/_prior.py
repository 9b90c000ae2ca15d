"""The conjugate prior, and what needs no normalising constant: its update and its mode."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._duality import from_mean
from jexpfam.core._family import Family, require_family
from jexpfam.core._summary import Summary, require_same_family, summarize, with_fields
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._domain import require_interior_point
from jexpfam.core.solvers._moment_matching import match_moments
from jexpfam.numerics._arrays import Data, as_numbers, cast, given_rounding, nan_unless
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._double import KeepsDigits, in_double, is_float64
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import bind, pytree

_PROPER_COUNT = ranges.Range(
    "positive and finite, or the prior is improper (it has no finite integral)",
    ranges.POSITIVE.test,
)


@saved("bayes.Prior")
@pytree
class Prior(KeepsDigits):
    """A conjugate prior or posterior, as made by `prior` and `update`.

    Attributes:
        family: The family of the observations.
        mean_params: The mean statistic of all observations so far, real or imagined, with shape
            `batch + param_shape`.
        count: Their number, with shape `batch`.
    """

    family: Family
    mean_params: Array
    count: Array
    _remainders: Any = dataclasses.field(default=..., kw_only=True)
    _figures = ("mean_params", "count")

    def __repr__(self) -> str:
        return f"Prior({self.family}, mean_params={self.mean_params!s}, count={self.count!s})"


def prior(family: Family, mean_params: Data, count: Data) -> Prior:
    """The prior with density `∝ exp(count · (mean_params·η − A(η)))` over `η`.

    It is worth `count` observations whose mean statistic is `mean_params`. For a family that is
    not minimal, the density is over the directions of `η` that change the distribution.

    Args:
        family: The family of the observations.
        mean_params: Shape `batch + param_shape`, strictly inside the family's means. It sets the
            dtype.
        count: Positive, with shape `batch`.

    Raises:
        ValueError: Outside `jit`, if the prior is improper. Inside, its fields are NaN.

    Examples:
        >>> from jexpfam import bayes, families
        >>> uniform = bayes.prior(families.bernoulli(), 0.5, 2)
        >>> round(float(bayes.update(uniform, [1, 1, 1]).mean_params), 6)
        0.8
    """
    count = ranges.require_unrounded("count", count, _PROPER_COUNT)
    require_family(family)
    mu = as_numbers("mean_params", mean_params)
    made, status = in_double(bind(_prior, rounding=given_rounding(mu)), family, mu, count, like=mu)
    if is_concrete(status) and np.any(status):
        _explain_improper(family, mean_params, np.asarray(status))
    return with_fields(made, family=family)


def update(prior: Prior, x: Data | Summary, weights: Data | None = None) -> Prior:
    """The posterior: `count` grows by `Σ w`, and `mean_params` becomes the pooled mean of `s(x)`.

    The order of the data, and how they are divided among calls, makes no difference.

    Args:
        prior: A prior, or an earlier posterior.
        x: Observations of shape `(N,) + event_shape`, or a `Summary`, which may have batch axes.
        weights: Shape `(N,)`; they count as repeated rows.
    """
    summary = as_summary(prior, x, weights)
    return with_fields(
        in_double(_update, prior, summary, like=prior.mean_params), family=prior.family
    )


def mode(prior: Prior) -> Array:
    """The most probable natural parameters, `from_mean(family, mean_params)`.

    They lie inside the domain, so a category that was never seen keeps a positive probability.
    """
    require_prior(prior)
    return in_double(_mode, prior, like=prior.mean_params)


def _prior(family: Family, mu: Array, count: Array, rounding: float) -> tuple[Prior, Array]:
    checked, means = bind(_checked, rounding=rounding), {"mean_params": mu}
    *fields, status = map_examples(checked, family, means, scalars={"count": count})
    return Prior(family, *fields), status


def _update(prior: Prior, summary: Summary) -> Prior:
    means = {"prior.mean_params": prior.mean_params, "mean_statistic": summary.mean_statistic}
    counts = {"prior.count": prior.count, "count": summary.count}
    return Prior(prior.family, *map_examples(add_observations, prior.family, means, scalars=counts))


def _mode(prior: Prior) -> Array:
    return from_mean(prior.family, prior.mean_params)


def require_prior(prior: Any) -> None:
    """Refuse anything but a `Prior`."""
    if not isinstance(prior, Prior):
        raise TypeError(
            f"`prior` must come from `bayes.prior`, but it is a {type(prior).__name__}."
        )


def as_summary(prior: Prior, x: Data | Summary, weights: Data | None) -> Summary:
    """Data as a summary. No rows at all are an empty summary."""
    require_prior(prior)
    family, dtype = prior.family, prior.mean_params.dtype
    if isinstance(x, Summary):
        require_same_family(family, x.family)
        if weights is not None:
            raise ValueError("A summary already holds its `weights`. Pass them to `summarize`.")
        return x
    if family.batch_shape:
        raise ValueError(
            "A prior is conjugate only to rows that share the family's `args`, but these have "
            f"batch shape {family.batch_shape}. For unequal trial counts, give a Bernoulli prior "
            "each outcome with its count as weight; for separate priors, use `jax.vmap`."
        )
    if np.shape(x := as_numbers("x", x))[:1] == (0,):
        zero = jnp.zeros((), dtype)
        return Summary(family, zero, jnp.zeros(family.param_shape, dtype), zero)
    return summarize(family, cast(x, dtype) if is_float64(prior.mean_params) else x, weights)


def add_observations(
    _: Family, mu: Array, statistic: Array, count: Array, added: Array
) -> tuple[Array, Array]:
    """The posterior's `mean_params` and `count`, for one example."""
    pooled = count + added
    return count / pooled * mu + added / pooled * statistic, pooled


def _checked(
    family: Family, mu: Array, count: Array, rounding: float
) -> tuple[Array, Array, Array]:
    status = match_moments(*jax.lax.stop_gradient((family, mu)), rounding=rounding).status
    proper = (status == Status.CONVERGED.value) & (count > 0)
    return nan_unless(proper, mu), nan_unless(proper, count), status


def _explain_improper(family: Family, mean_params: Data, status: np.ndarray) -> None:
    require_interior_point(family)
    index = tuple(np.argwhere(status)[0].tolist())
    if status[index] == Status.BOUNDARY:
        cause = "lie on the edge of the family's means, like a probability or a variance of 0"
    else:
        cause = f"are not the mean statistic of any member of the {family.name} family"
    shown = f"at index {index}" if index else f"= {mean_params}"
    raise ValueError(
        f"The prior is improper: `mean_params` {shown} {cause}, so its density has no finite "
        "integral. Take them from a typical member, as `jexpfam.to_mean(family, eta)`."
    )
