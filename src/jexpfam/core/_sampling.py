"""Random draws of the observation."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._expectations import density_of
from jexpfam.core._family import Family, require_family
from jexpfam.core.inputs._arguments import explain_arguments
from jexpfam.core.inputs._batching import (
    arg_operands,
    broadcast_over,
    cast_args,
    common_batch,
    has_nan,
    warn_if_outside,
)
from jexpfam.core.inputs._ranges import require_size
from jexpfam.core.solvers._domain import interior_point
from jexpfam.numerics import _count_variates as counts
from jexpfam.numerics import _variates as variates
from jexpfam.numerics._arrays import (
    Data,
    Shape,
    as_numbers,
    cast,
    float_dtype,
    leading_shape,
    nan_unless,
)
from jexpfam.numerics._sizes import MAX_UNROLLED_SUM
from jexpfam.numerics.tracing._double import compiled, in_double
from jexpfam.numerics.tracing._jax_version import is_eager
from jexpfam.numerics.tracing._sharding import with_auto_axes
from jexpfam.numerics.tracing._static import bind

key_first = explain_arguments("The PRNG key comes first, such as `jax.random.key(0)`.")


@key_first
def sample(key: Array, family: Family, eta: Data, sample_shape: int | Sequence[int] = ()) -> Array:
    """Draw observations, by the family's `sampler` or else from its support.

    Args:
        key: A JAX PRNG key, typed or raw, of any generator.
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
    eta = as_numbers("eta", eta)
    is_integrated = family.sampler is None
    draws_of = bind(_sample, shape=shape)
    if family.single_precision and not is_integrated:  # the same draws, inside `jit` and outside
        draws = compiled(draws_of)(family, key, eta)
    else:
        draws = in_double(draws_of, family, key, eta, like=eta)
    if not jnp.issubdtype(draws.dtype, jnp.integer):
        if is_eager(draws, family, eta) and has_nan(draws):
            warn_if_outside(family, {"eta": eta})
    elif is_eager(draws) and _has_marked_count(draws):
        index = np.argwhere(np.asarray(draws) == np.iinfo(draws.dtype).min)[0]
        member = tuple(index[len(shape) : draws.ndim - len(family.event_shape)].tolist())
        raise ValueError(
            f"`eta`{f' at index {member}' if member else ''} is outside the domain of the "
            f"{family.name} family, or its draws overflow {draws.dtype}. See `jexpfam.in_domain`, "
            "and convert textbook parameters with `from_standard`."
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
    """One typed Threefry key, from a typed or a raw key of any generator."""
    if getattr(key, "dtype", None) == np.uint32:
        key = jax.random.wrap_key_data(key)
    if not isinstance(key, Array) or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"`key` must be a PRNG key, such as `jax.random.key(0)`, not {key!r}. It comes first."
        )
    if key.ndim:
        raise ValueError(f"`key` must be a single key, not shape {key.shape}. Use `sample_shape`.")
    return variates.as_threefry(key)


@jax.jit
def _has_marked_count(draws: Array) -> Array:
    return jnp.any(draws == jnp.iinfo(draws.dtype).min)


def _sample(family: Family, key: Array, eta: Array, shape: Shape) -> Array:
    eta = cast(eta, float_dtype(eta))
    members = leading_shape("eta", eta, family.param_shape)
    shape += common_batch({"eta": (eta, family.param_shape), **arg_operands(family)})

    def all_draws(key: Array, family: Family, eta: Array) -> Array:
        operands = {"eta": (eta, family.param_shape), "key": (variates.split(key, shape), ())}
        return broadcast_over(checked_draw, family, operands)

    # On a mesh, the draws lie where their members do.
    axes = [None] * (len(shape) - len(members)) + list(jax.typeof(eta).sharding.spec)
    return with_auto_axes(all_draws, PartitionSpec(*axes[: len(shape)]))(key, family, eta)


def checked_draw(family: Family, eta: Array, key: Array) -> Array:
    """`sample` for one example. Its `args` may be uncast, so that a count keeps every digit."""
    given, family = family.args, cast_args(family, eta.dtype)
    inside = unbatched.in_domain(family, eta)
    # A rejection sampler may never stop outside the domain, so it is given a point inside.
    if family.sampler is not None:
        eta = _select(inside, eta, interior_point(family, eta.dtype))
    support = unbatched.known_support(family)
    if support is None or not support.holds_integers:
        return nan_unless(inside, draw(key, family, eta))
    if not isinstance(family.sampler, counts.CountSampler):
        return counts.as_integer(nan_unless(inside, draw(key, family, eta)))
    count = family.sampler.count(key, eta, *given).exact
    return jnp.where(inside, count, jnp.iinfo(count.dtype).min)


def _select(inside: Array, eta: Array, other: Array) -> Array:
    """`where`. A short vector goes entry by entry, so that XLA fuses it with the sampler."""
    if eta.ndim and len(eta) <= MAX_UNROLLED_SUM:
        return jnp.stack([jnp.where(inside, *pair) for pair in zip(eta, other, strict=True)])
    return jnp.where(inside, eta, other)
