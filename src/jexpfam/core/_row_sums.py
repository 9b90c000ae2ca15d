"""Sums of the statistic over rows, in blocks, so that rows × statistics are never held at once."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, map_row_args
from jexpfam.core.inputs._batching import broadcast_over, cast_args, widen
from jexpfam.numerics._arrays import float_dtype
from jexpfam.numerics._masking import without_junk
from jexpfam.numerics._sizes import (
    MIN_IMPLICIT_STATISTICS,
    PIECE_ROWS,
    RUNNING_SUM_LENGTH,
    SUMMARY_BLOCK_ENTRIES,
    piece_size,
)
from jexpfam.numerics.tracing._blocks import Block, map_blocks, sum_blocks
from jexpfam.numerics.tracing._double import is_in_memory
from jexpfam.numerics.tracing._sharding import is_sharded


def in_pieces(family: Family, x: Any, weights: Any) -> Iterator[tuple[Family, Any, Any]]:
    """The rows as `(family, x, weights)`: whole, or if NumPy holds them, in pieces of one length.

    The last is filled with weightless rows, so data of a new length compile nothing. Rows with
    their own `args` make one piece, whose length is a power of two.
    """
    if not is_in_memory(family, x, weights):
        yield family, x, weights
        return
    (family, x), count = jax.tree.map(np.asarray, (family, x)), len(x)
    weights = np.ones(count) if weights is None else np.asarray(weights, float)
    if family.batch_shape:
        size = max(1 << (count - 1).bit_length(), PIECE_ROWS)
    else:
        size = min(PIECE_ROWS, _block_rows(family, x), max(SUMMARY_BLOCK_ENTRIES // x[0].size, 1))

    def filled(values: Any, filler: Any) -> Any:
        rest = np.full((size - len(values), *values.shape[1:]), filler, values.dtype)
        return np.concatenate([values, rest]) if len(rest) else values

    family = map_row_args(lambda arg: arg if len(arg) == 1 else filled(arg, arg[0]), family)
    for rows in (slice(start, start + size) for start in range(0, count, size)):
        yield family, filled(x[rows], x[0]), filled(weights[rows], 0)


def map_rows(function: Callable[[Family, Array], Any], family: Family, x: Array) -> Any:
    """`function(family, x)` for each row, where that may form the row's statistic."""

    def of_block(block: Block) -> Any:
        return _each_row(function, map_row_args(block.take, family), block.take(x))

    return map_blocks(of_block, len(x), _block_rows(family, x))


def are_observable(family: Family, x: Array) -> Array:
    """For each row, whether it can enter a fit."""
    dtype = float_dtype(x)
    family = cast_args(family, dtype)
    return map_rows(unbatched.is_observable, family, widen(family, "x", x, dtype))


def mean_statistic(family: Family, x: Array, weights: Array, centre: Array | None = None) -> Array:
    """`Σ w s(x − centre) / Σ w`, and zero if there is no weight.

    A second pass mends the rounding of the first. The mean of equal values is then exact, so a
    boundary stays a boundary.
    """
    count, size = jnp.sum(weights), _block_rows(family, x)
    # Scaled by a power of two, sums cannot overflow and counts stay exact.
    unit = jnp.ldexp(jnp.ones_like(count), -jnp.frexp(jax.lax.stop_gradient(count))[1])

    def mean_gap(guess: Array) -> Array:
        @jax.checkpoint
        def of_rows(family: Family, x: Array, weights: Array) -> Array:
            return sum_statistics(family, x, weights, centre, guess)

        def of_block(block: Block) -> Array:
            shares = block.count_once(block.take(weights), weights.dtype) * unit
            return of_rows(map_row_args(block.take, family), block.take(x), shares)

        return sum_blocks(of_block, len(x), size) / jnp.where(count > 0, count * unit, 1)

    rough = jax.lax.stop_gradient(mean_gap(jnp.zeros(family.param_shape, weights.dtype)))
    return rough + mean_gap(rough)


def sum_statistics(
    family: Family, x: Array, weights: Array, centre: Array | None, guess: Array
) -> Array:
    """`Σ w (s(x − centre) − guess)` for one block of rows."""
    if _is_implicit(family, centre):

        def weighted(eta: Array) -> Array:
            rows = _each_row(lambda row, x: unbatched.inner_product(row, eta, x, centre), family, x)
            return jnp.sum(weights * rows)

        with jax.default_matmul_precision("highest"):
            return jax.grad(weighted)(jnp.zeros_like(guess)) - jnp.sum(weights) * guess
    gaps = _each_row(lambda row, x: unbatched.statistic_around(row, x, centre) - guess, family, x)
    gaps, weights = jnp.moveaxis(gaps, 0, -1), jnp.expand_dims(weights, range(guess.ndim))
    return jnp.sum(weights * without_junk(gaps, weights != 0), axis=-1)


def _each_row(function: Callable[[Family, Array], Any], family: Family, x: Array) -> Any:
    return broadcast_over(function, family, {"x": (x, family.event_shape)})


def _is_implicit(family: Family, centre: Array | None = None) -> bool:
    is_long = math.prod(family.param_shape) >= MIN_IMPLICIT_STATISTICS
    return is_long and unbatched.inner_product_applies(family, centre)


def _block_rows(family: Family, x: Array) -> int:
    if is_sharded(x):
        return len(x)  # a slice would gather the rows
    rows = max(piece_size(SUMMARY_BLOCK_ENTRIES) // math.prod(family.param_shape), 1)
    # Summing by `inner_product` forms no statistics, but adds terms one by one, which drifts over
    # many rows. A frame with a statistic of its own cannot use it.
    is_formed = family.frame is not None and family.frame.statistic is not None
    return piece_size(RUNNING_SUM_LENGTH) if _is_implicit(family) and not is_formed else rows
