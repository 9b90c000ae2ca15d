"""The derivatives of the log partition: mean map, Fisher information and cumulants."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.inputs._ranges import require_size
from jexpfam.core.inputs._rows import as_rows
from jexpfam.core.solvers._domain import require_interior_point
from jexpfam.core.solvers._fisher import interior_rank
from jexpfam.numerics._arrays import Data, as_numbers, float_dtype, nan_unless
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import bind


def to_mean(family: Family, eta: Data) -> Array:
    """Mean parameters `μ = E[s(x)] = ∇A(η)`, with the shape of `eta`.

    Examples:
        >>> import jexpfam as jef
        >>> float(jef.to_mean(jef.families.bernoulli(), 0.0))
        0.5
    """
    return cumulant(family, eta, 1)


def fisher_information(family: Family, eta: Data) -> Array:
    """`F(η) = ∇²A(η) = Cov[s(x)]`, of shape `batch + param_shape + param_shape`."""
    return cumulant(family, eta, 2)


def cumulant(family: Family, eta: Data, order: int) -> Array:
    """The cumulant of `s(x)` of the given order, which is that derivative of `A` at `η`.

    The shape is `batch` followed by `order` copies of `param_shape`. From order 4 on, cumulants
    differ from central moments.
    """
    return map_examples(bind(_cumulant, order=require_size("order", order)), family, {"eta": eta})


def fisher_vector_product(family: Family, eta: Data, v: Data) -> Array:
    """`F(η) v` without forming `F`. `eta`, `v` and the result have shape `batch + param_shape`."""
    return map_examples(_fisher_vector_product, family, {"eta": eta, "v": v})


def pullback_fisher(family: Family, natural_fn: Callable[[Any], Array], theta: Any) -> Array:
    """`JᵀF(η)J`, the Fisher information of `θ` for `η = natural_fn(θ)` with Jacobian `J`.

    Args:
        family: The family.
        natural_fn: From `theta` to `batch + param_shape`. The result is the mean over the batch.
        theta: An array, or any pytree.

    Returns:
        Shape `theta.shape + theta.shape` for an array. For a pytree it is square, in the order of
        `jax.flatten_util.ravel_pytree`.
    """
    flat, unflatten, shape = _flatten(theta)

    def natural_params(flat: Array) -> Array:
        return jnp.asarray(natural_fn(unflatten(flat)), flat.dtype)

    with jax.default_matmul_precision("highest"):
        eta, push_forward = jax.linearize(natural_params, flat)

        def columns(tangent: Array) -> tuple[Array, Array]:
            column = push_forward(tangent)
            product = fisher_vector_product(family, eta, column)
            return jnp.broadcast_to(column, product.shape).reshape(-1), product.reshape(-1)

        jacobian, products = jax.vmap(columns)(jnp.eye(flat.size, dtype=flat.dtype))
    batch_size = products.shape[1] // math.prod(family.param_shape)
    return (matmul(jacobian, products.T) / batch_size).reshape(shape + shape)


def score_covariance(log_prob_fn: Callable[[Any, Any], Array], theta: Any, samples: Any) -> Array:
    """`mean(g gᵀ)` for `g = ∇θ log_prob_fn(θ, x)`: the Fisher information of any model.

    Args:
        log_prob_fn: The log density of one sample, as a function of `(theta, x)`.
        theta: An array, or any pytree.
        samples: Draws from the model at `theta`, along the leading axis. The score then has mean
            zero, so none is subtracted.

    Returns:
        The same shape as `pullback_fisher`.
    """
    flat, unflatten, shape = _flatten(theta)
    draws = as_rows("samples", samples, is_array=lambda part: isinstance(part, list))
    gradient = jax.grad(lambda flat, x: log_prob_fn(unflatten(flat), x))
    with jax.default_matmul_precision("highest"):
        scores = jax.vmap(gradient, (None, 0))(flat, draws)
    return (matmul(scores.T, scores) / len(scores)).reshape(shape + shape)


def is_minimal(family: Family) -> bool | Array:
    """Whether `F` is positive definite, so that each distribution has only one `η`.

    The answer is a Python bool, or a boolean array under `jit`.

    Examples:
        >>> import jexpfam as jef
        >>> jef.is_minimal(jef.families.normal()), jef.is_minimal(jef.families.categorical(3))
        (True, False)
    """
    require_interior_point(family)
    minimal = jnp.all(map_examples(interior_rank, family) == math.prod(family.param_shape))
    return bool(minimal) if is_concrete(minimal) else minimal


def _cumulant(family: Family, eta: Array, order: int) -> Array:
    derivative = unbatched.mean_map
    for _ in range(order - 1):
        derivative = jax.jacfwd(derivative, 1)
    return nan_unless(unbatched.in_domain(family, eta), derivative(family, eta))


def _fisher_vector_product(family: Family, eta: Array, v: Array) -> Array:
    return nan_unless(unbatched.in_domain(family, eta), unbatched.fisher_product(family, eta, v))


def _flatten(theta: Any) -> tuple[Array, Callable[[Array], Any], tuple[int, ...]]:
    """Return `theta` as a float vector, the way back, and the shape that it has in results."""
    entries = jax.tree.leaves(theta, is_leaf=lambda entry: not isinstance(entry, list))
    if hasattr(theta, "__array__") or (isinstance(theta, list) and all(map(np.isscalar, entries))):
        theta = as_numbers("theta", theta)
    dtype = float_dtype(*jax.tree.leaves(theta))
    theta = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), theta)
    flat, unflatten = ravel_pytree(theta)
    return flat, unflatten, theta.shape if isinstance(theta, Array) else flat.shape
