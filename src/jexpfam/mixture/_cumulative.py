"""The distribution function of a mixture of scalars, its tails and its quantiles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core._tails import Cumulative, cumulative, ends_of
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.mixture._model import Mixture, checked, explain_nan, log_mean_exp, over_mixtures
from jexpfam.numerics._arrays import Data, as_numbers
from jexpfam.numerics.special._tails import Tails, from_smaller


def cdf(mixture: Mixture, x: Data) -> Array:
    """`Σ_k π_k P(X ≤ x | η_k)`, for scalar observations `x` of shape `batch`.

    Examples:
        >>> import jexpfam as jef
        >>> waits = jef.mixture.Mixture(jef.families.exponential(), [0.5, 0.5], [-1.0, -2.0])
        >>> float(jef.mixture.cdf(waits, 1.0))
        0.748393
    """
    return jnp.exp(log_cdf(mixture, x))


def log_cdf(mixture: Mixture, x: Data) -> Array:
    """`log P(X ≤ x)`, which keeps its digits far into both tails. Shapes are as in `cdf`."""
    return _evaluate(Cumulative.log_tails, mixture, "x", as_numbers("x", x))[0]


def log_survival(mixture: Mixture, x: Data) -> Array:
    """`log P(X > x)`. Shapes are as in `cdf`."""
    return _evaluate(Cumulative.log_tails, mixture, "x", as_numbers("x", x))[1]


def quantile(mixture: Mixture, p: Data) -> Array:
    """The least `x` with `P(X ≤ x) ≥ p`, as for `jexpfam.quantile`."""
    return _evaluate(Cumulative.quantile, mixture, "p", ranges.require("p", p, ranges.PROBABILITY))


def _evaluate(method: Callable[..., Any], mixture: Mixture, name: str, value: Any) -> Any:
    mixture = checked(mixture)
    result = _compiled(method, name, mixture, value)
    explain_nan(mixture, result)
    return result


@jax.jit(static_argnums=(0, 1))
def _compiled(method: Callable[..., Any], name: str, mixture: Mixture, value: Array) -> Any:
    def of_one(family: Family, weights: Array, eta: Array, value: Array) -> Any:
        return method(_mixed(family, weights, eta), value)

    return over_mixtures(of_one, mixture, name, value, ())


def _mixed(family: Family, weights: Array, eta: Array) -> Cumulative:
    def tails(x: Array) -> Tails:
        parts = jax.vmap(lambda eta: cumulative(family, eta).tails(x))(eta)
        lower, upper = (log_mean_exp(weights, part) for part in parts)
        is_known = ~jnp.isnan(lower + upper)
        sharp = from_smaller(lower, upper)
        return jnp.where(is_known, sharp[0], lower), jnp.where(is_known, sharp[1], upper)

    inside = jax.vmap(lambda eta: unbatched.in_domain(family, eta))(eta)
    is_valid = jnp.all(inside & (weights >= 0))
    return Cumulative(tails, *ends_of(family), unbatched.is_discrete(family), is_valid)
