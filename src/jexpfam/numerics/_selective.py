"""Ways to run a function of one example over `vmap` lanes, other than all lanes at once."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.numerics._parts import Take, map_in_parts
from jexpfam.numerics._sharding import is_sharded

# Flags are counted in groups, since a running sum over all would cost as much as a cheap formula.
_GROUP = 32
_CHUNK_LANES = 1024
_BLOCK_ENTRIES = 2**17
_ACCELERATOR_FACTOR = 256

Pure = Callable[..., Any]


def piece_size(on_cpu: int) -> int:
    """How much to work on at a time: what fits a CPU's cache, or what fills an accelerator."""
    return on_cpu if jax.default_backend() == "cpu" else on_cpu * _ACCELERATOR_FACTOR


def hoist(function: Callable[..., Any], *examples: Any) -> tuple[Pure, list[Any]]:
    """Split a closure into `pure(constants, *args)` and the arrays that it closes over.

    Custom rules need this. `jax.closure_convert` leaves behind what is batched but not perturbed.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    # `pure` outlives the trace in caches, so its jaxpr must not hold the traced constants.
    jaxpr = closed.replace(consts=[jax.typeof(value) for value in closed.consts]).jaxpr
    tree = jax.tree.structure(shapes)

    def pure(constants: list[Any], *args: Any) -> Any:
        return jax.tree.unflatten(
            tree, jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args))
        )

    return pure, list(closed.consts)


def compute_where(needed: Array, compute: Callable[[], Any], default: Any) -> Any:
    """`compute() if needed else default`, for one example. The result has no derivative.

    Under `vmap`, `lax.cond` does the work for every lane. Here the lanes that need it are gathered,
    so the cost follows their number. Small or sharded batches run whole, or not at all.
    """

    def run(pure: Pure, lanes: tuple[Array, Any], constants: list[Array]) -> Any:
        needed, default = lanes
        if needed.size > piece_size(_CHUNK_LANES) and not is_sharded(needed):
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
        most = piece_size(_BLOCK_ENTRIES) // max(size * math.prod(shape[1:]), 1)
        if not shape or any(map(is_sharded, constants)):
            return _all_lanes(pure, shape, constants)

        def of_block(take: Take, count: int) -> Any:
            return _all_lanes(pure, (count, *shape[1:]), [take(value) for value in constants])

        return map_in_parts(of_block, shape[0], most)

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
    chunk, bits = piece_size(_CHUNK_LANES), jnp.arange(_GROUP, dtype=jnp.uint32)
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
