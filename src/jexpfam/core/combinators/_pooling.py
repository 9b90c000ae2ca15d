"""One family for rows that share `η` but have their own `args`. Its `A` is the mean of theirs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import (
    Family,
    arg_batch_shapes,
    made_by,
    map_row_args,
    origin_of,
    per_row_args,
    with_args,
)
from jexpfam.core.combinators._inheritance import blank_family
from jexpfam.core.inputs._batching import broadcast_over
from jexpfam.core.solvers._domain import interior_point
from jexpfam.numerics._arrays import Shape
from jexpfam.numerics._linalg import inner
from jexpfam.numerics._masking import pick_row
from jexpfam.numerics.saving._format import builds
from jexpfam.numerics.tracing._static import origin


def partition_varies(family: Family) -> bool:
    """Whether rows have their own values of any of the `args` that `A` reads."""
    return any(per_row_args(family)[: family._traits.num_args])


def heaviest_row(family: Family, weights: Array) -> Family:
    """The family with the `args` of the row that has the most weight."""
    return map_row_args(lambda arg: pick_row(arg, jnp.argmax(weights) % len(arg)), family)


def pool(family: Family, weights: Array) -> Family:
    """The family of all rows together, as far as `A` goes."""
    if not partition_varies(family):
        return heaviest_row(family, weights)
    ndims = tuple(map(np.ndim, family.args))
    pooled = _pooled(jax.tree.structure(family), family.param_shape, ndims)
    return with_args(pooled, [weights / jnp.sum(weights), *family.args])


def pool_shared(family: Family, batch: Shape, dtype: Any) -> Family:
    """A family whose `args` broadcast to `batch`, by pooling the rows that share a member of it."""
    whole = np.broadcast_shapes(batch, family.batch_shape)
    own = (1,) * (len(whole) - len(batch)) + batch
    shared = [axis for axis, size in enumerate(own) if size != whole[axis]]

    def gather(arg: Array, leading: Shape) -> Array:
        value = arg.shape[len(leading) :]
        last = range(len(whole) - len(shared), len(whole))
        rows = jnp.moveaxis(jnp.broadcast_to(arg, whole + value), shared, last)
        return rows.reshape(*batch, -1, *value)

    if whole == batch:
        return family
    args = list(map(gather, family.args, arg_batch_shapes(family)))
    ndims, count = tuple(arg.ndim - len(batch) for arg in args), args[0].shape[len(batch)]
    pooled = _pooled(jax.tree.structure(family), family.param_shape, ndims)
    return with_args(pooled, [jnp.full(count, 1 / count, dtype), *args])


# Equal inputs must give the same functions, or every fit would compile its solver anew.
@functools.lru_cache(maxsize=256)
def _pooled(structure: Any, shape: Shape, ndims: tuple[int, ...]) -> Family:
    blank = blank_family(structure)

    def over_rows(function: Any, eta: Array, args: tuple[Array, ...]) -> Array:
        return broadcast_over(function, with_args(blank, args), {"eta": (eta, shape)})

    def log_partition(eta: Array, shares: Array, *args: Array) -> Array:
        return inner(shares, over_rows(unbatched.partition, eta, args))

    def domain(eta: Array, _: Array, *args: Array) -> Array:
        return jnp.all(over_rows(unbatched.in_domain, eta, args))

    def shared_point(shares: Array, *args: Array) -> Array:
        rows = with_args(blank, args)
        return broadcast_over(lambda row: interior_point(row, shares.dtype), rows, {})[0]

    family = Family(
        lambda x, *_: jnp.zeros(shape),
        lambda x, *_: 0.0,
        log_partition,
        args=tuple(np.zeros((1,) * ndim) for ndim in (1, *ndims)),
        arg_ndims=(1, *ndims),
        event_shape=blank.event_shape,
        domain=None if blank.domain is None else domain,
        interior_point=None if blank.interior_point is None else shared_point,
        name=blank.name,
        single_precision=blank.single_precision,
    )
    return made_by(origin("pooled", family=origin_of(blank), shape=shape, ndims=ndims), family)


@builds("pooled")
def _rebuild(family: Family, shape: Shape, ndims: tuple[int, ...]) -> Family:
    return _pooled(jax.tree.structure(family), shape, ndims)
