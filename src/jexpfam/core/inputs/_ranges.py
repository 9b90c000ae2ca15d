"""The values that a standard parameter or a fixed quantity may take."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics._arrays import Data, as_numbers, cast, epsilon, float_dtype, has_x64
from jexpfam.numerics.tracing._double import in_wide_mode, would_round
from jexpfam.numerics.tracing._jax_version import eagerly, is_concrete
from jexpfam.numerics.tracing._static import bind


class Range(NamedTuple):
    """A test that broadcasts over leading axes, and the words that finish "must be ..."."""

    description: str
    test: Callable[[Array], Array]


def _is_distribution(probs: Array) -> Array:
    sums_to_one = jnp.abs(jnp.sum(probs, axis=-1) - 1) <= 1e-5
    return jnp.all(probs >= 0, axis=-1) & sums_to_one


def _is_positive_definite(matrix: Array) -> Array:
    spread = jnp.sqrt(jnp.diagonal(matrix, axis1=-2, axis2=-1))
    tolerance = epsilon(matrix) ** 0.5 * spread[..., :, None] * spread[..., None, :]
    symmetric = jnp.abs(matrix - matrix.mT) <= tolerance
    return jnp.all(symmetric & jnp.isfinite(jnp.linalg.cholesky(matrix)), axis=(-2, -1))


def _is_cholesky_factor(matrix: Array) -> Array:
    is_lower = jnp.all(jnp.isfinite(matrix) & (jnp.triu(matrix, 1) == 0), axis=(-2, -1))
    return is_lower & jnp.all(jnp.diagonal(matrix, axis1=-2, axis2=-1) > 0, axis=-1)


FINITE = Range("real and finite", lambda v: jnp.isfinite(v) & jnp.isreal(v))
FINITE_COMPLEX = Range("finite", jnp.isfinite)
NOT_NAN = Range("a number, not NaN", lambda v: ~jnp.isnan(v))
POSITIVE = Range("positive and finite", lambda v: (v > 0) & jnp.isfinite(v))
NON_NEGATIVE = Range("finite and at least 0", lambda v: (v >= 0) & (v < np.inf))
COUNT = Range("a whole number, at least 0", lambda v: (v >= 0) & (v % 1 == 0))
PROBABILITY = Range("from 0 to 1", lambda v: (v >= 0) & (v <= 1))
POSITIVE_PROBABILITY = Range("above 0 and at most 1", lambda v: (v > 0) & (v <= 1))
PROBABILITY_BELOW_ONE = Range("at least 0 and below 1", lambda v: (v >= 0) & (v < 1))
DISTRIBUTION = Range("non-negative, with a sum of 1", _is_distribution)
UNIT_VECTOR = Range("of length 1", lambda v: jnp.abs(jnp.linalg.norm(v, axis=-1) - 1) <= 1e-5)
POSITIVE_DEFINITE = Range("symmetric and positive definite", _is_positive_definite)
CHOLESKY_FACTOR = Range("lower triangular, with a positive diagonal", _is_cholesky_factor)


def above(bound: float) -> Range:
    """The finite numbers above `bound`."""
    return Range(f"finite and above {bound}", bind(_is_above, bound=bound))


def _is_above(value: Array, bound: float) -> Array:
    return (value > bound) & jnp.isfinite(value)


def require(name: str, value: Data, allowed: Range) -> Array:
    """Return `value` as floats. Out of range, it raises if concrete and becomes NaN if traced."""
    value = as_numbers(name, value)
    checked, ok = _check(value, allowed)
    if is_concrete(value) and not is_concrete(ok):
        # A constant inside someone's `jit` can still be refused in words.
        with jax.ensure_compile_time_eval():
            _, ok = _check(value, allowed)
    if is_concrete(value, ok) and not np.asarray(ok).all():
        index = tuple(int(i) for i in np.argwhere(~np.asarray(ok))[0])
        where = f" at index {index[0] if len(index) == 1 else index}" if index else ""
        found = np.asarray(value)[index]
        raise ValueError(f"`{name}` must be {allowed.description}, but{where} it is {found}.")
    return checked


def require_unrounded(name: str, value: Data, allowed: Range) -> Any:
    """`require`, but NumPy and Python numbers that JAX would round stay NumPy's float64."""
    value = as_numbers(name, value)
    if has_x64() or not would_round(value):
        return require(name, value, allowed)
    with in_wide_mode(), eagerly():
        require(name, value, allowed)
    return np.array(value, np.result_type(value, np.float64))


def require_count(name: str, value: Data, allowed: Range = COUNT) -> Array:
    """`require_unrounded`, but integers stay integers, which no optimizer trains.

    A traced one cannot become NaN, so a family must refuse a negative count itself.
    """
    checked = require_unrounded(name, value, allowed)
    on_host = is_concrete(value) and not isinstance(value, Array)
    given: Any = np.asarray(value) if on_host else jnp.asarray(value)
    if given.dtype.kind not in "iu":
        return checked
    fits = not on_host or np.all(given <= np.iinfo(jnp.result_type(int)).max)
    return jnp.asarray(given, int if given.dtype.itemsize == 8 else None) if fits else checked


@jax.jit(static_argnums=1)
def _check(value: Any, allowed: Range) -> tuple[Array, Array]:
    # Adding 0.0 keeps a Python number weakly typed, so that it does not set the precision.
    weak = jax.typeof(value).weak_type
    value = value + 0.0 if weak else cast(value, float_dtype(value))
    ok = allowed.test(value)
    spread = ok.reshape(ok.shape + (1,) * (value.ndim - ok.ndim))
    return value * jnp.where(spread, jnp.ones_like(value), jnp.nan), ok


def require_size(name: str, value: int, least: int = 1) -> int:
    """Return a size that fixes shapes, and so must be a Python integer."""
    try:
        size = operator.index(value)
    except TypeError as error:
        raise TypeError(f"`{name}` sets a shape, so it must be an int, not {value!r}.") from error
    if size < least:
        raise ValueError(f"`{name}` must be at least {least}, but it is {size}.")
    return size
