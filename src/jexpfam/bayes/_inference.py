"""What needs the prior's normalising constant: evidence, prediction and draws, in three ways."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.bayes._prior import Prior, add_observations, as_summary, require_prior
from jexpfam.core import _unbatched as unbatched
from jexpfam.core._expectations import mean
from jexpfam.core._family import Family
from jexpfam.core._hooks import ConjugatePair
from jexpfam.core._sampling import as_key, as_sample_shape, checked_draw, key_first
from jexpfam.core._summary import Summary
from jexpfam.core.inputs._batching import broadcast_over, cast_args, map_examples
from jexpfam.core.solvers._domain import can_reach
from jexpfam.core.solvers._moment_matching import match_moments
from jexpfam.core.supports._integration import Integrated
from jexpfam.numerics._arrays import Data, Shape, as_numbers, nan_unless
from jexpfam.numerics._linalg import matmul, pseudo_inverse, whiten
from jexpfam.numerics.quadrature._charts import IntervalChart
from jexpfam.numerics.quadrature._integrand import Integrand
from jexpfam.numerics.quadrature._rule import fit_rule
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.tracing._double import in_double
from jexpfam.numerics.tracing._static import bind

# The integral over η stops where the log density has fallen by this much.
_NEGLIGIBLE_DROP = 50.0
_NUM_BISECTIONS = 60
# Each end of that integral is sought from 2⁻ⁿ to 2ⁿ standard deviations away from the mode.
_OCTAVES = 60.0


class Method(NamedTuple):
    """A way to evaluate and to sample priors.

    Attributes:
        log_ratio: `(family, means, counts)`, each with the prior's and then the posterior's value,
            to some `η` and the log of their ratio of densities there. By Bayes's rule, adding the
            log likelihood at that `η` gives the log evidence.
        draw: `(key, family, mu, count)` to one `η`.
    """

    log_ratio: Callable[[Family, Array, Array], tuple[Array, Array]]
    draw: Callable[[Array, Family, Array, Array], Array]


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
    family = _require_pair(prior.family)[1]
    return Conjugate(family, in_double(_conjugate, prior, like=prior.mean_params))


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
    function = bind(_evidence, method=_choose_method(prior.family, method))
    return in_double(function, prior, summary, like=prior.mean_params)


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
    function = bind(_predictive, method=_choose_method(prior.family, method))
    return in_double(function, prior, as_numbers("x", x), like=prior.mean_params)


@key_first
def sample(
    key: Array, prior: Prior, sample_shape: int | Sequence[int] = (), *, method: str | None = None
) -> Array:
    """Draw natural parameters, with shape `sample_shape + batch + param_shape`.

    For `method`, see `log_evidence`. Laplace draws are normal, so some may leave the domain.
    """
    key = as_key(key)
    require_prior(prior)
    chosen = _choose_method(prior.family, method)
    function = bind(_sample, shape=as_sample_shape(sample_shape), method=chosen)
    return in_double(function, key, prior, like=prior.mean_params)


def _conjugate(prior: Prior) -> Array:
    means, counts = {"mean_params": prior.mean_params}, {"count": prior.count}
    return map_examples(_conjugate_params, prior.family, means, scalars=counts)


def _evidence(prior: Prior, summary: Summary, method: Method) -> Array:
    means = {"prior.mean_params": prior.mean_params, "mean_statistic": summary.mean_statistic}
    scalars = {
        "prior.count": prior.count,
        "count": summary.count,
        "mean_log_base_measure": summary.mean_log_base_measure,
    }
    function = bind(_log_evidence, method=method)
    return map_examples(function, prior.family, means, scalars=scalars)


def _predictive(prior: Prior, x: Array, method: Method) -> Array:
    means, counts = {"prior.mean_params": prior.mean_params}, {"prior.count": prior.count}
    return map_examples(bind(_log_predictive, method=method), prior.family, means, {"x": x}, counts)


def _conjugate_params(family: Family, mu: Array, count: Array) -> Array:
    return _require_pair(family)[0].natural_params(mu, count, *family.args)


def _log_ratio(
    family: Family, mu: Array, count: Array, statistic: Array, added: Array, method: Method
) -> tuple[Array, Array]:
    new_mu, new_count = add_observations(family, mu, statistic, count, added)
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


def _sample(key: Array, prior: Prior, shape: Shape, method: Method) -> Array:
    def draw(family: Family, mu: Array, count: Array, key: Array) -> Array:
        return nan_unless(count > 0, method.draw(key, family, mu, count))

    operands = {
        "mean_params": (prior.mean_params, prior.family.param_shape),
        "count": (prior.count, ()),
        "key": (jax.random.split(key, shape + prior.count.shape), ()),
    }
    return broadcast_over(draw, cast_args(prior.family, prior.mean_params.dtype), operands)


def _require_pair(family: Family) -> tuple[ConjugatePair, Family]:
    """The family's classical pair, or an error that names the other methods."""
    pair = family._traits.conjugate
    if pair is None:
        raise ValueError(
            f"The prior of the {family.name} family is not built in, so it has no exact form. "
            'Evidence, prediction and draws are still to be had: by method="quadrature" where η '
            'is a scalar, and approximately by method="laplace".'
        )
    return pair, pair.family()


def _exact_log_ratio(family: Family, means: Array, counts: Array) -> tuple[Array, Array]:
    # Bayes's rule holds at any θ. At the posterior's mean no term is large, so nothing cancels.
    pair, conjugate = _require_pair(family)
    params = jax.vmap(lambda mu, n: pair.natural_params(mu, n, *family.args))(means, counts)
    theta = jax.lax.stop_gradient(mean(conjugate, params[1]))
    before, after = jax.vmap(unbatched.log_prob, (None, 0, None))(conjugate, params, theta)
    return pair.to_natural(theta, *family.args), before - after


def _exact_draw(key: Array, family: Family, mu: Array, count: Array) -> Array:
    pair, conjugate = _require_pair(family)
    params = pair.natural_params(mu, count, *family.args)
    return pair.to_natural(checked_draw(conjugate, params, key), *family.args)


def _from_normalizer(
    log_normalizer: Callable[[Family, Array, Array, Array], Array],
) -> Callable[[Family, Array, Array], tuple[Array, Array]]:
    """A `log_ratio`, from `log_normalizer(family, mode, mu, count)`, the prior's log integral."""

    def log_ratio(family: Family, means: Array, counts: Array) -> tuple[Array, Array]:
        modes = jax.vmap(lambda mu: match_moments(family, mu).eta)(means)
        eta = jax.lax.stop_gradient(modes[1])

        def log_density(mode: Array, mu: Array, count: Array) -> Array:
            kernel = count * unbatched.dual_value(family, eta, mu)
            return kernel - log_normalizer(family, mode, mu, count)

        before, after = jax.vmap(log_density)(modes, means, counts)
        return eta, before - after

    return log_ratio


def _integrated(family: Family, mode: Array, mu: Array, count: Array) -> Integrated:
    """The prior of a scalar `η`, on the interval that holds its mass."""
    if mode.size != 1:
        raise ValueError(
            f"Quadrature needs a scalar η, but that of the {family.name} family has shape "
            f'{mode.shape}. Pass method="laplace" for an approximation.'
        )
    frozen = jax.lax.stop_gradient((family, mode, mu, count))
    low, high = jax.vmap(lambda side: _end(*frozen, side))(jnp.array([-1, 1], mode.dtype))

    def terms(eta: Array) -> Array:
        return jnp.stack([eta, unbatched.partition(family, eta.reshape(mode.shape))])

    coefficients = count * jnp.stack([mu.reshape(()), -1])
    return Integrated(fit_rule(Integrand(IntervalChart(low, high), terms, coefficients)))


def _end(family: Family, mode: Array, mu: Array, count: Array, side: Array) -> Array:
    """Where, on one side of the mode, the domain ends or the concave log density has faded."""
    deviation = jax.lax.rsqrt(count * unbatched.fisher(family, mode)[0, 0])
    floor = unbatched.dual_value(family, mode, mu) - _NEGLIGIBLE_DROP / count

    def point(octave: Array) -> Array:
        return mode + side * deviation * jnp.exp2(octave)

    def bisect(_: Array, bracket: Array) -> Array:
        middle = jnp.mean(bracket)
        eta = point(middle)
        inside = unbatched.in_domain(family, eta) & (unbatched.dual_value(family, eta, mu) > floor)
        inside &= can_reach(family, point(bracket[0]), eta, inside)
        return jnp.where(jnp.stack([inside, ~inside]), middle, bracket)

    bracket = jnp.array([-_OCTAVES, _OCTAVES], mode.dtype)
    return point(jax.lax.fori_loop(0, _NUM_BISECTIONS, bisect, bracket)[0]).reshape(())


def _quadrature_draw(key: Array, family: Family, mu: Array, count: Array) -> Array:
    mode = match_moments(family, mu).eta
    return _integrated(family, mode, mu, count).draw(key).reshape(mu.shape)


def _laplace_log_normalizer(family: Family, mode: Array, mu: Array, count: Array) -> Array:
    """`n A*(μ) − ½ log det(n F / 2π)`, over the directions in which `F` is not zero."""
    precision = count * unbatched.fisher(family, mode) / (2 * jnp.pi)
    null = jnp.eye(mode.size, dtype=mode.dtype) - matmul(precision, pseudo_inverse(precision))
    null = jnp.where(jnp.trace(null) > 0.5, null, 0)
    log_det = jnp.linalg.slogdet(precision + null).logabsdet
    return count * unbatched.dual_value(family, mode, mu) - log_det / 2


def _laplace_draw(key: Array, family: Family, mu: Array, count: Array) -> Array:
    mode = match_moments(family, mu).eta
    basis = whiten(unbatched.fisher(family, mode)).basis
    noise = matmul(basis, jax.random.normal(key, (mode.size,), mode.dtype)) / jnp.sqrt(count)
    return mode + noise.reshape(mode.shape)


_METHODS = {
    "exact": Method(_exact_log_ratio, _exact_draw),
    "quadrature": Method(
        _from_normalizer(lambda *prior: _integrated(*prior).log_partition()), _quadrature_draw
    ),
    "laplace": Method(_from_normalizer(_laplace_log_normalizer), _laplace_draw),
}


def _choose_method(family: Family, name: str | None) -> Method:
    """The named method, or else the first that is accurate. An approximation must be named."""
    if name is None:
        if family._traits.conjugate is not None:
            return _METHODS["exact"]
        if family.param_shape in ((), (1,)):
            return _METHODS["quadrature"]
        raise ValueError(
            f"The {family.name} family has no classical conjugate pair, and its η is a vector, so "
            'there is no exact method. Pass method="laplace" to accept an approximation.'
        )
    if name not in _METHODS:
        raise ValueError(f"`method` must be None or one of {list(_METHODS)}, not {name!r}.")
    return _METHODS[name]
