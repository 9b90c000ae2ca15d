"""What needs the prior's normalising constant: evidence, prediction and draws."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.bayes._methods import Method, choose_method, require_pair
from jexpfam.bayes._prior import Prior, add_observations, as_summary, require_prior
from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core._sampling import as_key, as_sample_shape, key_first
from jexpfam.core._summary import Summary
from jexpfam.core.inputs._batching import broadcast_over, cast_args, map_examples
from jexpfam.numerics._arrays import Data, Shape, nan_unless
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.tracing._static import bind


@saved("bayes.Conjugate")
class Conjugate(NamedTuple):
    """A prior as a member of a built-in family, over the likelihood's textbook parameters."""

    family: Family
    natural_params: Array


def conjugate(prior: Prior) -> Conjugate:
    """The prior as a beta, Dirichlet, gamma, normal, normal-gamma or normal-Wishart distribution.

    Its observations are the likelihood's probabilities, rate, mean, or mean and precision.

    Raises:
        ValueError: If the family is not one of the classical pairs.

    Examples:
        >>> import jexpfam as jef
        >>> posterior = jef.bayes.update(jef.bayes.prior(jef.families.poisson(), 2.0, 1), [3, 7])
        >>> standard = jef.to_standard(*jef.bayes.conjugate(posterior))
        >>> round(float(standard["concentration"]), 6), float(standard["rate"])
        (12.0, 3.0)
    """
    require_prior(prior)
    family = require_pair(prior.family)[1]
    means, counts = {"mean_params": prior.mean_params}, {"count": prior.count}
    return Conjugate(family, map_examples(_conjugate_params, prior.family, means, scalars=counts))


def log_evidence(
    prior: Prior, x: Data | Summary, weights: Data | None = None, *, method: str | None = None
) -> Array:
    """`log ∫ Π p(x_i | η) p(η) dη`, the marginal likelihood of all rows together.

    Args:
        prior: The prior, with batch shape `batch`.
        x: Observations of shape `(N,) + event_shape`, or a `Summary`.
        weights: Shape `(N,)`; they count as repeated rows.
        method: `"exact"`, for the classical pairs; `"quadrature"`, for a scalar `η`; or
            `"laplace"`, an approximation that needs a large `count` in the prior too. The default
            is the first of the former two that applies.

    Returns:
        Shape `batch`.
    """
    summary = as_summary(prior, x, weights)
    means = {"prior.mean_params": prior.mean_params, "mean_statistic": summary.mean_statistic}
    scalars = {
        "prior.count": prior.count,
        "count": summary.count,
        "mean_log_base_measure": summary.mean_log_base_measure,
    }
    function = bind(_log_evidence, method=choose_method(prior.family, method))
    return map_examples(function, prior.family, means, scalars=scalars)


def log_predictive(prior: Prior, x: Data, *, method: str | None = None) -> Array:
    """`log ∫ p(x | η) p(η) dη`, for each observation by itself; `−inf` off a known support.

    `x` has shape `batch + event_shape` and broadcasts against the prior. For `method`, see
    `log_evidence`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jexpfam import bayes, families
        >>> posterior = bayes.update(bayes.prior(families.bernoulli(), 0.5, 2), [1, 1, 1])
        >>> round(float(jnp.exp(bayes.log_predictive(posterior, 0))), 6)
        0.2
    """
    require_prior(prior)
    function = bind(_log_predictive, method=choose_method(prior.family, method))
    means, counts = {"prior.mean_params": prior.mean_params}, {"prior.count": prior.count}
    return map_examples(function, prior.family, means, {"x": x}, counts)


@key_first
def sample(
    key: Array, prior: Prior, sample_shape: int | Sequence[int] = (), *, method: str | None = None
) -> Array:
    """Draw natural parameters, with shape `sample_shape + batch + param_shape`.

    For `method`, see `log_evidence`. Laplace draws are normal, so some may leave the domain.
    """
    key = as_key(key)
    require_prior(prior)
    chosen = choose_method(prior.family, method)
    return _sample(key, prior, as_sample_shape(sample_shape), chosen)


def _conjugate_params(family: Family, mu: Array, count: Array) -> Array:
    return require_pair(family)[0].natural_params(mu, count, *family.args)


def _log_ratio(
    family: Family, mu: Array, count: Array, statistic: Array, added: Array, method: Method
) -> tuple[Array, Array]:
    new_mu, new_count = add_observations(mu, count, statistic, added)
    return method.log_ratio(family, jnp.stack([mu, new_mu]), jnp.stack([count, new_count]))


def _log_evidence(
    family: Family,
    mu: Array,
    statistic: Array,
    count: Array,
    added: Array,
    measure: Array,
    method: Method,
) -> Array:
    eta, log_ratio = _log_ratio(family, mu, count, statistic, added, method)
    return added * (unbatched.dual_value(family, eta, statistic) + measure) + log_ratio


def _log_predictive(family: Family, mu: Array, x: Array, count: Array, method: Method) -> Array:
    support = unbatched.support_of(family)
    possible = x if support is None else jnp.where(support.contains(x), x, support.member(x))
    statistic = unbatched.statistic(family, possible)
    eta, log_ratio = _log_ratio(family, mu, count, statistic, jnp.ones_like(count), method)
    return unbatched.log_prob(family, eta, x) + log_ratio


@jax.jit(static_argnums=(2, 3))
def _sample(key: Array, prior: Prior, shape: Shape, method: Method) -> Array:
    def draw(family: Family, mu: Array, count: Array, key: Array) -> Array:
        return nan_unless(count > 0, method.draw(key, family, mu, count))

    operands = {
        "mean_params": (prior.mean_params, prior.family.param_shape),
        "count": (prior.count, ()),
        "key": (jax.random.split(key, shape + prior.count.shape), ()),
    }
    return broadcast_over(draw, cast_args(prior.family, prior.mean_params.dtype), operands)
