"""What a fit asks of one row, from any likelihood.

On the host each of these functions is compiled once for a likelihood. So they are few, and each
serves many callers. Under `jit`, XLA drops what is not read.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._row import Start
from jexpfam.numerics._arrays import nan_unless
from jexpfam.numerics._backend import TRACED
from jexpfam.numerics._linalg import generalized_inverse, total, two_derivatives


class Derivatives(NamedTuple):
    """The loss, with derivatives in the predictors and then in the auxiliary parameters."""

    loss: Array
    size: Array  # the magnitude of the terms of `loss`, which bounds its rounding
    residual: Array  # the gradient; `μ − s(y)` for the canonical link
    expected: Array
    observed: Array | None  # None where it is `expected`


class Measures(NamedTuple):
    """How well a row is fitted. What the likelihood does not have is `None`."""

    deviance: Array | None
    log_prob: Array | None
    pearson: Array | None
    is_on_limit: Array | None
    loss: Array | None


def observed(likelihood: Likelihood, y: Array) -> tuple[Array, Array]:
    """Whether an observation is valid, and its statistic."""
    return likelihood._is_valid(y), likelihood._statistic(y)


def predictions(likelihood: Likelihood, z: Array, y: Array) -> tuple[Array, Array]:
    """The mean and the natural parameters."""
    return likelihood._mean(z), likelihood._natural_params(z)


def start(likelihood: Likelihood, mean: Array, *, with_slopes: bool) -> Start:
    """What the `mean` statistic says. The slopes take long to trace, and few fits need them."""
    found = likelihood._start(mean)
    return found._replace(slopes=likelihood._mean_slopes(found.valid)) if with_slopes else found


def extend(likelihood: Likelihood, z: Array) -> Array:
    """The predictors, followed by any auxiliary parameters."""
    if not likelihood._auxiliary:
        return z
    return jnp.concatenate([z, likelihood._auxiliary.to_vector(likelihood._args[-1])])


def split(likelihood: Likelihood, values: Array) -> tuple[Likelihood, Array]:
    """Undo `extend`. Predictors alone leave the likelihood as it is."""
    size = likelihood._num_predictors
    if len(values) == size:
        return likelihood, values
    return likelihood._with_auxiliary(values[size:]), values[:size]


def mean_at(likelihood: Likelihood, values: Array) -> Array:
    """The prediction as a function of what `extend` returns."""
    moved, z = split(likelihood, values)
    return moved._mean(z)


@jax.jit  # so that a fit traces it once
def derivatives(likelihood: Likelihood, z: Array, y: Array) -> Derivatives:
    """The loss and both derivatives from one trace, so that they share the costly functions."""

    def loss(values: Array) -> tuple[Array, Array]:
        moved, z = split(likelihood, values)
        return moved._loss(z, y)

    (value, size), residual, hessian = two_derivatives(loss, extend(likelihood, z), has_aux=True)
    expected = None if likelihood._is_canonical else likelihood._information(z, y, residual)
    hessians = (hessian, None) if expected is None else (expected, hessian)
    # A likelihood may subtract terms that `size` does not see, such as `y z` and `exp(z)`. The
    # curvature times `z` estimates their magnitude.
    reach = jnp.minimum(z**2, jnp.abs(z))
    hidden = total(reach * jnp.abs(TRACED.diagonal(hessians[0])[: len(z)]))
    return Derivatives(value, size + jnp.nan_to_num(hidden, posinf=0), residual, *hessians)


def loss_and_residual(likelihood: Likelihood, z: Array, y: Array) -> tuple[Array, Array]:
    """The loss and its gradient alone, for a pass that needs no Hessian."""
    row = derivatives(likelihood, z, y)
    return row.loss, row.residual


@jax.jit(static_argnames="with_deviance")
def measures(
    likelihood: Likelihood, z: Array, intercept: Array, y: Array, *, with_deviance: bool
) -> Measures:
    """How well one row is fitted. The `intercept` in `z` tells how far `z` may be rounded."""
    deviance = likelihood._deviance(z, y) if with_deviance else None
    if with_deviance and likelihood._has_deviance is None:
        deviance = nan_unless(likelihood._has_saturated_model(y), deviance)
    # Under a link such as a binomial's `log`, the mean reaches its limit at a finite `z`. The
    # solver sees no coefficient run off there, so each row is checked.
    may_end = not likelihood._is_canonical and len(z) == 1
    return Measures(
        deviance,
        likelihood._log_prob(z, y) if likelihood._has_density else None,
        pearson_square(likelihood, z, y) if likelihood.estimate_dispersion else None,
        likelihood._is_on_limit(z, abs(intercept) + abs(z), y) if may_end else None,
        likelihood._loss(z, y)[0] if with_deviance else None,
    )


def pearson_square(likelihood: Likelihood, z: Array, y: Array) -> Array:
    """The squared Pearson residual, `(s − μ)ᵀF⁻¹(s − μ)`."""
    row, size = derivatives(likelihood, z, y), len(z)
    residual, information = row.residual[:size], row.expected[:size, :size]
    return total(residual[:, None] * generalized_inverse(information) * residual[None])


def information_slopes(
    likelihood: Likelihood, z: Array, spread: Array, y: Array
) -> tuple[Array, Array]:
    """The derivative in `z` of the information `W`, and the Hessian of `tr(W · spread)`."""

    def with_slopes(z: Array) -> tuple[Array, Array]:
        slopes = jax.jacfwd(lambda z: derivatives(likelihood, z, y).expected)(z)
        return jnp.sum(slopes * spread[..., None], axis=(0, 1)), slopes

    return jax.jacfwd(with_slopes, has_aux=True)(z)[::-1]


def is_informative(likelihood: Likelihood, y: Array) -> tuple[Array, Array]:
    """Whether the row says anything about the predictor, and whether it is valid."""
    return likelihood._is_informative(y), likelihood._is_valid(y)


def saturated_log_density(likelihood: Likelihood, dispersion: Array, y: Array) -> Array:
    """`log p(y)` at a mean of `y`."""
    assert likelihood._saturated_log_density is not None
    return likelihood._saturated_log_density(y, dispersion)
