"""The classical conjugate pairs: built-in families whose prior is another built-in family.

The prior is flat in `η` before its exponential tilt, so each row carries the Jacobian from `η` to
the textbook parameter `θ`. That is the source of the added constants, as in `n + 1`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam import families
from jexpfam.core._family import Family, Parameterization
from jexpfam.core._product import product
from jexpfam.core._standard import parameterizations
from jexpfam.numerics._packing import pack, unpack


class Pair(NamedTuple):
    """How a prior on `η` reads as a distribution of `θ`. Functions are for one example.

    Attributes:
        likelihood: From the dimension to the built-in family that the pair is for.
        conjugate: From the dimension to the family of `θ`.
        natural_params: `(conjugate, mean_params, count, *args)` to the natural parameters of `θ`.
        to_natural: `(theta, *args)` to `η`.
    """

    likelihood: Callable[[int], Family]
    conjugate: Callable[[int], Family]
    natural_params: Callable[..., Array]
    to_natural: Callable[..., Array]


def _standard(family: Family, **params: Any) -> Array:
    form: Parameterization = parameterizations(family)[0]
    return form.from_standard(**params)


def _beta(family: Family, successes: Array, failures: Array) -> Array:
    return _standard(family, concentration1=successes, concentration0=failures)


def _successes(likelihood: Callable[[int], Family]) -> Pair:
    """`θ` is the probability of success in each of a fixed number of trials."""
    return Pair(
        likelihood,
        lambda _: families.beta(),
        lambda family, mu, n, trials=1: _beta(family, n * mu, n * (trials - mu)),
        lambda p, *_: jnp.log(p) - jnp.log1p(-p),
    )


def _failures(likelihood: Callable[[int], Family]) -> Pair:
    """`θ` is the probability of success in trials that stop at a fixed number of successes."""
    return Pair(
        likelihood,
        lambda _: families.beta(),
        lambda family, mu, n, successes=1: _beta(family, n * successes + 1, n * mu),
        lambda p, *_: jnp.log1p(-p),
    )


def _classes(likelihood: Callable[[int], Family]) -> Pair:
    """`θ` is the vector of class probabilities."""
    return Pair(
        likelihood,
        families.dirichlet,
        lambda family, mu, n, *_: _standard(family, concentration=n * mu),
        lambda probs, *_: jnp.log(probs),
    )


def _waiting_times(likelihood: Callable[[int], Family]) -> Pair:
    """`θ` is the rate of a gamma with a fixed shape."""
    return Pair(
        likelihood,
        lambda _: families.gamma(),
        lambda family, mu, n, shape=1: _standard(family, concentration=n * shape + 1, rate=n * mu),
        lambda rate, *_: -rate,
    )


def _normal_gamma(mu: Array, n: Array) -> Array:
    """For each pair `(x, x²)` in `mu`, the natural parameters of a mean and a precision."""
    loc, square = mu.reshape(-1, 2).T
    n = jnp.broadcast_to(n, loc.shape)
    params = {
        "loc": loc,
        "count": n,
        "concentration": (n + 3) / 2,
        "rate": n * (square - loc**2) / 2,
    }
    return _standard(families.normal_gamma(), **params).T.reshape(-1)


def _normals(likelihood: Callable[[int], Family], conjugate: Callable[[int], Family]) -> Pair:
    """`θ` is a mean and a precision, for each independent normal."""

    def to_natural(theta: Array) -> Array:
        loc, precision = theta.reshape(-1, 2).T
        return jnp.stack([precision * loc, -precision / 2], axis=1).reshape(-1)

    return Pair(likelihood, conjugate, lambda _, mu, n: _normal_gamma(mu, n), to_natural)


def _normal_wishart(family: Family, mu: Array, n: Array) -> Array:
    dim = family.event_shape[1]
    loc = mu[:dim]
    scale = jnp.linalg.inv(n * (unpack(mu[dim:]) - jnp.outer(loc, loc)))
    return _standard(family, loc=loc, count=n, df=n + dim + 2, scale=(scale + scale.T) / 2)


_PAIRS = {
    "bernoulli": _successes(lambda _: families.bernoulli()),
    "binomial": _successes(lambda _: families.binomial(1)),
    "geometric": _failures(lambda _: families.geometric()),
    "negative_binomial": _failures(lambda _: families.negative_binomial(1)),
    "categorical": _classes(families.categorical),
    "multinomial": _classes(lambda size: families.multinomial(1, size)),
    "poisson": Pair(
        lambda _: families.poisson(),
        lambda _: families.gamma(),
        lambda family, mu, n: _standard(family, concentration=n * mu, rate=n),
        jnp.log,
    ),
    "exponential": _waiting_times(lambda _: families.exponential()),
    "gamma_known_shape": _waiting_times(lambda _: families.gamma_known_shape(1)),
    "normal": _normals(lambda _: families.normal(), lambda _: families.normal_gamma()),
    "log_normal": _normals(lambda _: families.log_normal(), lambda _: families.normal_gamma()),
    "diagonal_normal": _normals(
        families.diagonal_normal, lambda dim: product(*[families.normal_gamma()] * dim)
    ),
    "normal_known_scale": Pair(
        lambda _: families.normal_known_scale(1),
        lambda _: families.normal(),
        lambda family, mu, n, scale: _standard(family, loc=mu, scale=scale / jnp.sqrt(n)),
        lambda loc, scale: loc / scale**2,
    ),
    "multivariate_normal_known_covariance": Pair(
        lambda dim: families.multivariate_normal_known_covariance(jnp.eye(dim)),
        families.multivariate_normal,
        lambda family, mu, n, covariance: _standard(family, loc=mu, covariance=covariance / n),
        lambda loc, covariance: jnp.linalg.solve(covariance, loc),
    ),
    "multivariate_normal": Pair(
        families.multivariate_normal,
        families.normal_wishart,
        _normal_wishart,
        lambda theta: jnp.concatenate([theta[1:] @ theta[0], pack(-theta[1:] / 2)]),
    ),
}


def find_pair(family: Family) -> tuple[Pair, Family] | None:
    """The family's pair and its conjugate family, if the catalogue has them."""
    dim = (*family.event_shape, *family.param_shape, 1)[0]
    # Anyone may reuse a name. The log partition alone decides what the prior is.
    if family.name not in _PAIRS or _log_partition(family.name, dim) != family.log_partition:
        return None
    return _PAIRS[family.name], _PAIRS[family.name].conjugate(dim)


@functools.cache
def _log_partition(name: str, dim: int) -> Callable[..., Array]:
    with jax.ensure_compile_time_eval():
        return _PAIRS[name].likelihood(dim).log_partition
