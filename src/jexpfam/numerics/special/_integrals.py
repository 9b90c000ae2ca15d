"""Special functions that are integrals over the half-line, by the trapezoid rule in `log t`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.numerics.special._elementary import is_double, log1p_minus_x


def integrate_log(integrand: Callable[[Array], Array], low: Array, decay: Array | float) -> Array:
    """`∫ f(t) dt/t`, for `f` proportional to `t` below `low` and falling as `exp(−decay t)`."""
    low, decay = jax.lax.stop_gradient((low, decay))
    size, depth = (144, 40.0) if is_double(low) else (72, 20.0)
    # The substitution t = low·exp(u − e⁻ᵘ) passes quickly over the range in which f is linear.
    first, last = -math.log(depth), jnp.log(depth / decay) - jnp.log(low) + 0.1
    step = (last - first) / (size - 1)
    u = first + step * np.arange(size, dtype=low.dtype)
    t = jnp.exp(jnp.log(low) + u - jnp.exp(-u))
    # Nodes that underflow would divide zero by zero, and carry no weight.
    usable = t > float(jnp.finfo(t.dtype).tiny) ** 0.8
    return step * jnp.sum(
        jnp.where(usable, integrand(jnp.where(usable, t, low)), 0) * (1 + jnp.exp(-u))
    )


def scaled_exp1(z: Array) -> Array:
    """`eᶻ E₁(z)` for `z > 0`."""
    return integrate_log(lambda t: t * jnp.exp(-t) / (z + t), jnp.minimum(z, 1), 1.0)


def mills_ratio(z: Array) -> Array:
    """`Φ(−z) / φ(z)` of the standard normal, for `z ≥ 0`."""
    return integrate_log(lambda t: t * jnp.exp(-t * (z + t / 2)), 1 / (1 + z), 1 + z)


def is_rare(mean: Array) -> Array:
    """Whether at this mean the `Y` of `log_gamma_gap` is 0 or 1, and not a constant."""
    return mean < 0.5


def log_gamma_gap(
    mean: Array, size: Array | None, shift: Array | float, sign: int = 1, less: Array | None = None
) -> Array:
    """`E log Γ(shift + sign·X) − E log Γ(shift + sign·Y)` for a count `X` of the given mean.

    `X` is binomial with `size` trials and a chance of at most one half, negative binomial with
    `−size` successes, or Poisson if `size` is None. `Y` has the same mean: it is constant, or 0
    or 1 if `is_rare(mean)`. Malmstén's integral turns the difference into one of two Laplace
    transforms, so the cost does not depend on the mean and nothing large cancels. With `less`,
    the gap at that second shift is subtracted, inside the integral.
    """
    rare = is_rare(mean)
    other = shift if less is None else less
    ordered = shift <= other
    low, high = jnp.where(ordered, shift, other), jnp.where(ordered, other, shift)

    def integrand(t: Array) -> Array:
        e = jnp.expm1(-sign * t)
        gentle = jnp.where(t < 1, e, 0)
        cumulant, centred = mean * e, -mean * log1p_minus_x(gentle)
        if size is not None:
            cumulant = size * jnp.log1p(mean / size * e)
            centred += size * log1p_minus_x(mean / size * gentle)
        above_constant = jnp.where(t < 1, centred, cumulant + sign * mean * t)
        above_coin = cumulant - jnp.log1p(jnp.where(rare, mean, 0) * e)
        excess = jnp.where(rare, above_coin, above_constant)
        value = jnp.exp(cumulant - low * t) * (jnp.expm1(-excess) / jnp.expm1(-t))
        if less is None:
            return value
        return jnp.where(ordered, -value, value) * jnp.expm1((low - high) * t)

    scale = 1 + mean + high + (0 if size is None else jnp.abs(mean / size))
    return integrate_log(integrand, 1 / scale, jnp.minimum(low, 1))
