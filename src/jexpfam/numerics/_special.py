"""Special functions whose values and derivatives hold at the extremes."""

import jax.numpy as jnp
from jax import Array


def softplus(x: Array) -> Array:
    """`log(1 + eˣ)`, with every derivative right at 0 and in both tails."""
    positive = x > 0
    return jnp.where(positive, x, 0) + jnp.log1p(jnp.exp(jnp.where(positive, -x, x)))


def log_sum_exp(x: Array) -> Array:
    """`log Σ eˣ` of a vector, with a Hessian that stays semidefinite at any gap.

    The largest entry is taken out with its gradient, so no derivative is a difference of two
    numbers near 1.
    """
    is_largest = jnp.arange(len(x)) == jnp.argmax(x)
    largest = jnp.sum(jnp.where(is_largest, x, 0))
    return largest + jnp.log1p(jnp.sum(jnp.exp(jnp.where(is_largest, -jnp.inf, x - largest))))
