"""Pieces that several declarations share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from jexpfam.core._arguments import explain_arguments
from jexpfam.core._family import ClosedForms, Family
from jexpfam.numerics._arrays import epsilon, nan_unless
from jexpfam.numerics._special import LOG_ROOT_TWO_PI

STANDARD_NORMAL_ENTROPY = LOG_ROOT_TWO_PI + 0.5

factory = explain_arguments(
    "A family takes only its fixed quantities. For the natural parameters of one member, call "
    "`jexpfam.from_standard(family, ...)` with its textbook parameters."
)


def anywhere(*_: Any) -> bool:
    """The `domain` of a family whose `A` is finite only where it is valid."""
    return True


def revised(family: Family, **changes: Any) -> Family:
    """A derived family with some of its fields, or of its closed forms, replaced."""
    names = {field.name for field in dataclasses.fields(ClosedForms)}
    forms = {name: changes.pop(name) for name in names & changes.keys()}
    closed_forms = dataclasses.replace(family.closed_forms, **forms)
    return dataclasses.replace(family, closed_forms=closed_forms, **changes)


def white_noise(key: Array, like: Array) -> Array:
    """Standard normal draws with the shape and dtype of `like`."""
    return jax.random.normal(key, like.shape, like.dtype)


def pole_at_zero(x: Array, exponent: Array) -> Array:
    """What `exponent · log x` adds at `x = 0`, for a formula that took `log 0` as 0."""
    limit = jnp.where(exponent > 0, -jnp.inf, jnp.inf)
    return jnp.where((x == 0) & (exponent != 0), limit, jnp.zeros_like(x))


def ratio_or_inf(numerator: Array, denominator: Array) -> Array:
    """A moment that is infinite unless `denominator` is positive."""
    exists = denominator > 0
    return jnp.where(exists, numerator / jnp.where(exists, denominator, 1), jnp.inf)


def resolvable(spread: Array, size: Array) -> Array:
    """A variance that was found by subtracting from `size`; NaN if negative beyond rounding.

    A variance of zero becomes the least that rounding can tell from it, which keeps `η` finite.
    """
    rounding = epsilon(size) * size
    least = jnp.maximum(rounding, float(jnp.finfo(size.dtype).tiny) ** 0.5)
    return nan_unless(spread >= -8 * rounding, jnp.where(spread > rounding, spread, least))


def natural_decay(shape: Array | float, mu: Array) -> Array:
    """`−shape / μ`, which inverts the mean map of `A = −shape · log(−η)`.

    `A` is infinite at `η = −inf`, so a mean of zero gets a finite `η` whose variance underflows.
    """
    steepest = float(jnp.finfo(mu.dtype).tiny) ** -0.75
    return jnp.where(mu == 0, -steepest, -shape / jnp.where(mu == 0, 1, mu))


def invert(matrix: Array) -> Array:
    """The inverse of a positive definite matrix; NaN for any other."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    inverse = cho_solve((jnp.linalg.cholesky(matrix), True), identity)
    return (inverse + inverse.T) / 2


def log_det(matrix: Array) -> Array:
    """The log determinant of a positive definite matrix; NaN for any other."""
    return 2 * jnp.sum(jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))))
