"""Three ways to normalise and sample a prior. Each function is for one example."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._expectations import mean
from jexpfam.core._family import Family
from jexpfam.core._hooks import ConjugatePair
from jexpfam.core._sampling import checked_draw
from jexpfam.core.solvers._domain import can_reach
from jexpfam.core.solvers._moment_matching import match_moments
from jexpfam.core.supports._integration import Integrated
from jexpfam.numerics._linalg import matmul, pseudo_inverse, whiten
from jexpfam.numerics.quadrature._charts import IntervalChart
from jexpfam.numerics.quadrature._integrand import Integrand
from jexpfam.numerics.quadrature._rule import fit_rule

# The integral over η stops where the log density has fallen by this much.
_NEGLIGIBLE_DROP = 50.0
_NUM_BISECTIONS = 60
# The ends are sought within 2 to this power of a standard deviation, in both directions.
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


def require_pair(family: Family) -> tuple[ConjugatePair, Family]:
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
    # Any θ would do. At the posterior's mean no term is large, so nothing cancels.
    pair, conjugate = require_pair(family)
    params = jax.vmap(lambda mu, n: pair.natural_params(mu, n, *family.args))(means, counts)
    theta = jax.lax.stop_gradient(mean(conjugate, params[1]))
    before, after = jax.vmap(unbatched.log_prob, (None, 0, None))(conjugate, params, theta)
    return pair.to_natural(theta, *family.args), before - after


def _exact_draw(key: Array, family: Family, mu: Array, count: Array) -> Array:
    pair, conjugate = require_pair(family)
    params = pair.natural_params(mu, count, *family.args)
    return pair.to_natural(checked_draw(conjugate, params, key), *family.args)


def _from_normalizer(
    log_normalizer: Callable[[Family, Array, Array, Array], Array],
) -> Callable[[Family, Array, Array], tuple[Array, Array]]:
    """A `log_ratio`, given the log integral of the density as a function of its mode too."""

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


METHODS = {
    "exact": Method(_exact_log_ratio, _exact_draw),
    "quadrature": Method(
        _from_normalizer(lambda *prior: _integrated(*prior).log_partition()), _quadrature_draw
    ),
    "laplace": Method(_from_normalizer(_laplace_log_normalizer), _laplace_draw),
}


def choose_method(family: Family, name: str | None) -> Method:
    """The named method, or else the first that is accurate. An approximation must be named."""
    if name is None:
        if family._traits.conjugate is not None:
            return METHODS["exact"]
        if family.param_shape in ((), (1,)):
            return METHODS["quadrature"]
        raise ValueError(
            f"The {family.name} family has no classical conjugate pair, and its η is a vector, so "
            'there is no exact method. Pass method="laplace" to accept an approximation.'
        )
    if name not in METHODS:
        raise ValueError(f"`method` must be None or one of {list(METHODS)}, not {name!r}.")
    return METHODS[name]
