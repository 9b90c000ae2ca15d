"""Counts with more zeros than their family allows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._response import Response, as_likelihood
from jexpfam.glm._responses._row import Auxiliary, Start
from jexpfam.numerics._labels import keep_labels
from jexpfam.numerics.special._elementary import logit, sigmoid, softplus


def zero_inflated(response: Likelihood | Family) -> Likelihood:
    """A zero with probability `π`, and otherwise a count from `response`, as in `pscl::zeroinfl`.

    The two predictors are the counts' and `logit π`; a formula gives each its terms as
    `"y ~ x | z"`. A prediction is `(1 − π) μ`. Errors come from the observed information, and allow
    for an estimated `θ`.

    Examples:
        >>> from jexpfam import glm
        >>> fit = glm.fit(glm.zero_inflated(glm.poisson()), [[]] * 6, [0, 0, 0, 4, 5, 6])
        >>> fit.predict([[]]).round(6).tolist()
        [2.5]
    """
    counts = as_likelihood(response)
    is_count = not isinstance(counts, Response) or (
        counts.family.event_shape == ()
        and unbatched.is_discrete(counts._map_row_args(lambda arg: arg[0]).family)
    )
    if counts.predictor_shape or not counts._has_density or not is_count:
        raise ValueError(
            f"`zero_inflated` needs a distribution of counts with one predictor, such as "
            f"`glm.poisson()` or `glm.negative_binomial()`, not {counts}."
        )
    return keep_labels(_ZeroInflated.tree_unflatten(None, [counts]), response=counts)


def _of_counts(name: str) -> Any:
    return property(lambda self: getattr(self.counts, name))


class _ZeroInflated(Likelihood):
    counts: Likelihood
    predictor_shape, _predictor_names = (2,), ("count", "zero")
    _event_shape, _has_information, _offset_shares = (), False, (1.0, 0.0)
    _single_precision, _trials = map(_of_counts, ("_single_precision", "_trials"))
    _dispersion_df = _of_counts("_dispersion_df")

    # Its fixed quantities, any θ and its valid observations are those of the counts.
    link, _args, _arg_ndims = map(_of_counts, ("link", "_args", "_arg_ndims"))
    _is_valid, _is_informative = map(_of_counts, ("_is_valid", "_is_informative"))
    _explain_invalid, _needs_row_args = map(_of_counts, ("_explain_invalid", "_needs_row_args"))

    def tree_flatten(self) -> tuple[tuple[Likelihood], None]:
        return (self.counts,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Self:
        likelihood = object.__new__(cls)
        likelihood.counts = children[0]
        return likelihood

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"zero-inflated {self.counts.name}"

    @property
    def _auxiliary(self) -> Auxiliary:  # type: ignore[override]
        return dataclasses.replace(self.counts._auxiliary, is_held=False)

    def _with_args(self, args: Sequence[Any]) -> Self:
        return self.tree_unflatten(None, [self.counts._with_args(args)])

    def _with_trials(self, trials: Any) -> Self:
        return self.tree_unflatten(None, [self.counts._with_trials(trials)])

    def _for_observations(self, name: str, shape: tuple[int, ...]) -> Self:
        return self.tree_unflatten(None, [self.counts._for_observations(name, shape)])

    def _log_prob(self, z: Array, y: Array) -> Array:
        own, odds = self.counts._log_prob(z[:1], y), z[1]
        either = jnp.where(odds > own, odds + softplus(own - odds), own + softplus(odds - own))
        return jnp.where(y == 0, either, own) - softplus(odds)

    def _mean(self, z: Array) -> Array:
        return sigmoid(-z[1]) * self.counts._mean(z[:1])

    def _moments(self, z: Array, y: Array) -> tuple[Array, Array] | None:
        """Those of the counts' statistic, which is `y` itself in the catalogue."""
        if not isinstance(counts := self.counts, Response):
            return None
        eta, zero, share = counts._natural(z[:1]), counts._statistic(0 * y), sigmoid(-z[1])
        mean = unbatched.mean_map(counts.family, eta) - zero
        variance = unbatched.fisher(counts.family, eta)[0, 0] + sigmoid(z[1]) * mean**2
        return counts._statistic(y) - zero - share * mean, share * variance

    def _natural_params(self, z: Array) -> Array:
        return jnp.append(self.counts._natural_params(z[:1]), z[1])

    def _statistic(self, y: Array) -> Array:
        return jnp.stack([self.counts._statistic(y).reshape(()), y == 0])

    def _start(self, mean: Array) -> Start:
        """Start as if half of the zeros came from the inflation, and half from the counts."""
        share = jnp.maximum(mean[1] / 2, np.float32(0.01))
        counts = self.counts._start(mean[0] / (1 - share)).valid
        return Start(jnp.append(counts, logit(share)), None, None)
