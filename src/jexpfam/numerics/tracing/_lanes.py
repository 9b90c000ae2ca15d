"""Running a function on only some lanes of a `vmap`, or in blocks. A lane is one batch entry."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics._sizes import (
    GATHERED_LANES,
    LANE_BLOCK_ENTRIES,
    piece_size,
)
from jexpfam.numerics.tracing._blocks import Block, map_blocks
from jexpfam.numerics.tracing._jax_version import Pure, hoist
from jexpfam.numerics.tracing._sharding import is_sharded

# Lanes' flags are packed into words of this many bits, since a cumulative sum over all is slow.
_GROUP = 32


@jax.custom_batching.custom_vmap
def largest_in_any_lane(value: Array) -> Array:
    """The value, or under `vmap` its maximum over lanes, so that a loop on it stays unbatched."""
    return value


@largest_in_any_lane.def_vmap
def _largest(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    largest = jnp.nanmax(value, axis=0) if size else jnp.zeros_like(value, shape=value.shape[1:])
    return largest_in_any_lane(largest), False


def with_lane_count(function: Callable[..., Any], count: int = 1) -> Callable[..., Any]:
    """Pass `function` first the number of `vmap` lanes around it, by which it can size its work."""
    plain = functools.partial(function, count)
    mapped = jax.custom_batching.custom_vmap(lambda *operands: plain(*operands))

    @mapped.def_vmap
    def add_axis(size: int, batched: list[Any], *operands: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(batched))

        def over_lanes(outer: int, *operands: Any) -> Any:
            return jax.vmap(functools.partial(function, outer * size), axes)(*operands)

        result = with_lane_count(over_lanes, count)(*operands)
        return result, jax.tree.map(lambda _: True, result)

    # A `custom_vmap` has no transpose, so derivatives go around it.
    differentiable = jax.custom_jvp(lambda *operands: mapped(*operands))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return differentiable


def map_in_turn(function: Callable[[Any], Any], inputs: Any) -> Any:
    """`vmap` on an accelerator. A CPU takes the lanes in turn, so each stays in its cache."""
    if jax.default_backend() == "cpu":
        return jax.lax.map(function, inputs)
    return jax.vmap(function)(inputs)


def compute_where(needed: Array, compute: Callable[[], Any], default: Any) -> Any:
    """`compute() if needed else default`, for one example. The result has no derivative.

    Under `vmap`, `lax.cond` does the work for every lane. Here the lanes that need it are gathered,
    so the cost follows their number. Small or sharded batches run whole, or not at all.
    """

    def run(pure: Pure, lanes: tuple[Array, Any], constants: list[Array]) -> Any:
        needed, default = lanes
        if needed.size > piece_size(GATHERED_LANES) and not is_sharded(needed):
            return _needy_lanes(pure, needed, default, constants)

        def choose(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(needed, range(needed.ndim, old.ndim)), new, old)

        def whole() -> Any:
            return jax.tree.map(choose, _all_lanes(pure, needed.shape, constants), default)

        return jax.lax.cond(jnp.any(needed), whole, lambda: default)

    return _with_lanes(run, compute, (needed, default))


def compute_in_blocks(compute: Callable[[], Any], size: int) -> Any:
    """`compute()`, for one example. The result has no derivative.

    Under `vmap` the lanes go in blocks, so that intermediates with `size` entries to a lane stay in
    the cache. That pays for functions with reductions, which XLA cannot fuse into one loop.
    """

    def run(pure: Pure, lanes: Array, constants: list[Array]) -> Any:
        shape = lanes.shape
        most = piece_size(LANE_BLOCK_ENTRIES) // max(size * math.prod(shape[1:]), 1)
        if not shape or any(map(is_sharded, constants)):
            return _all_lanes(pure, shape, constants)

        def of_block(block: Block) -> Any:
            return _all_lanes(pure, (block.size, *shape[1:]), list(map(block.take, constants)))

        return map_blocks(of_block, shape[0], most)

    return _with_lanes(run, compute, jnp.zeros((), bool))


def _with_lanes(run: Callable[..., Any], compute: Callable[[], Any], lanes: Any) -> Any:
    """Call `run(pure, lanes, constants)` once, with the axes of all enclosing `vmap`s in front.

    `lanes` are broadcast along them. The constants of `compute` have length 1 where not mapped.
    """
    pure, constants = hoist(compute)

    @jax.custom_batching.custom_vmap
    def call(lanes: Any, constants: list[Array]) -> Any:
        return run(pure, lanes, constants)

    @call.def_vmap
    def add_axis(size: int, batched: list[Any], *operands: Any) -> tuple[Any, Any]:
        lanes, constants = jax.tree.map(
            lambda value, has_axis: value if has_axis else value[None], list(operands), batched
        )
        lanes = jax.tree.map(lambda value: jnp.broadcast_to(value, (size, *value.shape[1:])), lanes)
        result = call(lanes, constants)
        return result, jax.tree.map(lambda _: True, result)

    return call(*jax.lax.stop_gradient((lanes, constants)))


def _all_lanes(pure: Pure, shape: tuple[int, ...], constants: list[Array]) -> Any:
    if not shape:
        return pure(constants)
    axes = [0 if len(value) == shape[0] else None for value in constants]
    constants = [v if axis == 0 else v[0] for v, axis in zip(constants, axes, strict=True)]
    return jax.vmap(lambda inner: _all_lanes(pure, shape[1:], inner), (axes,), axis_size=shape[0])(
        constants
    )


def _needy_lanes(pure: Pure, needed: Array, default: Any, constants: list[Array]) -> Any:
    """Gather the lanes that are `needed` in chunks, and write their results into `default`."""
    chunk, bits = piece_size(GATHERED_LANES), jnp.arange(_GROUP, dtype=jnp.uint32)
    groups = jnp.pad(needed.reshape(-1), (0, -needed.size % _GROUP)).reshape(-1, _GROUP)
    words = jnp.sum(groups << bits, axis=1, dtype=jnp.uint32)
    counts = jnp.cumsum(jax.lax.population_count(words).astype(jnp.int32))
    axes = [None if math.prod(value.shape[: needed.ndim]) == 1 else 0 for value in constants]

    def gather(value: Array, index: tuple[Array, ...]) -> Array:
        return value[tuple(0 if n == 1 else i for n, i in zip(value.shape, index, strict=False))]

    def work(state: tuple[Array, Any]) -> tuple[Array, Any]:
        done, result = state
        # The last chunk is filled by repeating the last lane.
        ranks = jnp.minimum(done + jnp.arange(1, chunk + 1, dtype=jnp.int32), counts[-1])
        group = jnp.searchsorted(counts, ranks)
        later = (counts[group] - ranks)[:, None].astype(jnp.uint32)
        bit = jnp.sum(jax.lax.population_count(words[group][:, None] >> bits) > later, axis=1) - 1
        index = jnp.unravel_index(group * _GROUP + bit, needed.shape)
        values = jax.vmap(pure, (axes,), axis_size=chunk)([gather(v, index) for v in constants])
        return done + chunk, jax.tree.map(lambda old, new: old.at[index].set(new), result, values)

    start = jnp.zeros_like(counts[-1]), default
    return jax.lax.while_loop(lambda state: state[0] < counts[-1], work, start)[1]
