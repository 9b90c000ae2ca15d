"""Families as users write them: three functions, with no support, domain, hint or guard."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp

import jexpfam as jef

POISSON = jef.Family(lambda x: x, lambda x: -gammaln(x + 1), jnp.exp)
BERNOULLI = jef.Family(lambda x: x, lambda x: 0.0, jax.nn.softplus)
CATEGORICAL = jef.Family(lambda x: x == np.arange(4), lambda x: 0.0, logsumexp)
EXPONENTIAL = jef.Family(lambda x: x, lambda x: 0.0, lambda eta: -jnp.log(-eta))
NORMAL = jef.Family(
    lambda x: [x, x**2],
    lambda x: -0.5 * np.log(2 * np.pi),
    lambda eta: -(eta[0] ** 2) / (4 * eta[1]) - 0.5 * jnp.log(-2 * eta[1]),
)
# `gammaln` and `slogdet` are finite outside the domain.
GAMMA = jef.Family(
    lambda x: jnp.stack([jnp.log(x), x]),
    lambda x: 0.0,
    lambda eta: gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1]),
)
CHI_SQUARED = jef.Family(
    jnp.log, lambda x: -x / 2, lambda eta: gammaln(eta + 1) + (eta + 1) * np.log(2)
)


def _bivariate_partition(eta):
    precision = -(eta[2:].reshape(2, 2) + eta[2:].reshape(2, 2).T)
    quadratic = eta[:2] @ jnp.linalg.solve(precision, eta[:2])
    return 0.5 * quadratic - 0.5 * jnp.linalg.slogdet(precision)[1]


# Its statistic holds the whole of x xᵀ, so it is not minimal.
BIVARIATE_NORMAL = jef.Family(
    lambda x: jnp.concatenate([x, jnp.outer(x, x).ravel()]),
    lambda x: -np.log(2 * np.pi),
    _bivariate_partition,
    event_shape=(2,),
)


def with_exposure(exposure):
    """Poisson counts with the rate `exposure · exp(η)`."""
    return jef.Family(*_EXPOSED, args=(exposure,))


_EXPOSED = (
    lambda x, t: x,
    lambda x, t: x * jnp.log(t) - gammaln(x + 1),
    lambda eta, t: t * jnp.exp(eta),
)


def gamma_eta(shape, scale):
    return np.stack(np.broadcast_arrays(shape - 1.0, -1 / scale), axis=-1)


def normal_eta(loc, scale):
    return np.stack(np.broadcast_arrays(loc / scale**2, -0.5 / scale**2), axis=-1)
