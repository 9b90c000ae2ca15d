"""Random draws of the observation."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _single
from jexpfam.core._arguments import explain_arguments
from jexpfam.core._batching import broadcast_over, cast_args, leading_shape
from jexpfam.core._domain import interior_point
from jexpfam.core._family import Family, Shape, require_family
from jexpfam.core._numerical import density_of
from jexpfam.core._ranges import require_size
from jexpfam.numerics._arrays import Data, as_numbers, cast, float_dtype, nan_unless
from jexpfam.numerics._status import is_concrete

key_first = explain_arguments("The PRNG key comes first, such as `jax.random.key(0)`.")


@key_first
def sample(key: Array, family: Family, eta: Data, sample_shape: int | Sequence[int] = ()) -> Array:
    """Draw observations, by the family's `sampler` or else from its support.

    Args:
        key: A JAX PRNG key.
        family: The family.
        eta: Natural parameters, `batch + param_shape`. They broadcast against the family's `args`.
        sample_shape: How many independent draws to take of each member.

    Returns:
        Shape `sample_shape + batch + event_shape`. Draws on a support of whole numbers have JAX's
        default integer dtype, so they serve as indices and counts. All others have the precision
        of `eta`, and are NaN outside the domain.

    Raises:
        ValueError: Outside `jit`, for an integer draw whose `eta` is outside the domain or which
            overflows. Inside, such a draw is the most negative integer.

    Examples:
        >>> import jax
        >>> import jexpfam as jef
        >>> jef.sample(jax.random.key(0), jef.families.poisson(), [0.0, 1.0], (5,)).shape
        (5, 2)
    """
    key = as_key(key)
    require_family(family)
    shape = as_sample_shape(sample_shape)
    draws, failed = _sample(key, family, as_numbers("eta", eta), shape)
    if failed is not None and is_concrete(failed) and failed:
        index = np.argwhere(np.asarray(draws) == np.iinfo(draws.dtype).min)[0]
        member = tuple(index[len(shape) : draws.ndim - len(family.event_shape)].tolist())
        raise ValueError(
            f"`eta`{f' at index {member}' if member else ''} is outside the domain of the "
            f"{family.name} family, or its draws overflow {draws.dtype}. See `jexpfam.in_domain`."
        )
    return draws


def draw(key: Array, family: Family, eta: Array) -> Array:
    """One observation as floats, for one example, with no check of the domain."""
    if family.sampler is None:
        need = "Sampling needs to know where x lies"
        return density_of(family, eta, need, "a `sampler`").draw(key)
    x = cast(family.sampler(key, eta, *family.args), eta.dtype)
    if x.shape != family.event_shape:
        raise ValueError(
            f"`sampler` must return one observation of shape {family.event_shape}, not {x.shape}."
        )
    return x


def as_sample_shape(sample_shape: int | Sequence[int]) -> Shape:
    """A tuple of sizes, from one size or several."""
    sizes = sample_shape if isinstance(sample_shape, Sequence) else (sample_shape,)
    return tuple(require_size("sample_shape", size, 0) for size in sizes)


def as_key(key: Array) -> Array:
    """One typed PRNG key, from a typed or a raw one."""
    if getattr(key, "dtype", None) == np.uint32:
        key = jax.random.wrap_key_data(key)
    if not isinstance(key, Array) or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"`key` must be a PRNG key, such as `jax.random.key(0)`, not {key!r}. It comes first."
        )
    if key.ndim:
        raise ValueError(f"`key` must be a single key, not shape {key.shape}. Use `sample_shape`.")
    return key


@jax.jit(static_argnums=3)
def _sample(key: Array, family: Family, eta: Array, shape: Shape) -> tuple[Array, Array | None]:
    """Return the draws and, for integers, whether any of them failed."""
    dtype = float_dtype(eta)
    batch = leading_shape("eta", eta, family.param_shape)
    try:
        batch = np.broadcast_shapes(batch, family.batch_shape)
    except ValueError:
        raise ValueError(
            f"The batch axes do not broadcast: `eta` {batch}, `family.args` {family.batch_shape}."
        ) from None
    keys = jax.random.split(key, shape + batch)
    operands = {"eta": (cast(eta, dtype), family.param_shape), "key": (keys, ())}
    draws = broadcast_over(checked_draw, cast_args(family, dtype), operands)
    if not jnp.issubdtype(draws.dtype, jnp.integer):
        return draws, None
    return draws, jnp.any(draws == jnp.iinfo(draws.dtype).min)


def checked_draw(family: Family, eta: Array, key: Array) -> Array:
    """`sample` for one example."""
    inside = _single.in_domain(family, eta)
    # A rejection sampler may never stop outside the domain, so it is given a point inside.
    if family.sampler is not None:
        eta = jnp.where(inside, eta, interior_point(family, eta.dtype))
    x = nan_unless(inside, draw(key, family, eta))
    support = _single.support_of(family)
    if support is None or not support.holds_integers:
        return x
    limits = jnp.iinfo(jnp.result_type(int))
    return jnp.where(jnp.abs(x) < float(limits.max), x.astype(limits.dtype), limits.min)
