"""Costly work on only those `vmap` lanes that need it. `lax.cond` would run it on all of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# Lanes are worked on this many at a time, which keeps a solver's state in the cache.
_CHUNK = 1024
# Flags are counted in groups, since a running sum over all would cost as much as a cheap formula.
_GROUP = 32


def hoist(function: Callable[..., Any], *examples: Any) -> tuple[Callable[..., Any], list[Any]]:
    """Split a closure into `pure(constants, *args)` and the arrays that it closes over.

    Custom rules need this. `jax.closure_convert` leaves behind what is batched but not perturbed.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    jaxpr, tree = closed.jaxpr, jax.tree.structure(shapes)

    def pure(constants: list[Any], *args: Any) -> Any:
        return tree.unflatten(jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args)))

    return pure, list(closed.consts)


def compute_where(needed: Array, compute: Callable[[], Any], default: Any) -> Any:
    """`compute() if needed else default`, for one example. The result has no derivative.

    Under any nest of `vmap`s the lanes that need the work are gathered, so its cost is in
    proportion to their number. Small or explicitly sharded batches run whole, or not at all.
    """
    pure, constants = hoist(compute)

    @jax.custom_batching.custom_vmap
    def select(needed: Array, default: Any, constants: list[Array]) -> Any:
        if needed.size <= _CHUNK or any(jax.typeof(needed).sharding.spec):
            return _all_lanes(pure, needed, default, constants)
        return _needy_lanes(pure, needed, default, constants)

    @select.def_vmap
    def add_axis(size: int, batched: list[Any], *operands: Any) -> tuple[Any, Any]:
        needed, default, constants = jax.tree.map(
            lambda value, has_axis: value if has_axis else value[None], list(operands), batched
        )
        needed, default = jax.tree.map(
            lambda value: jnp.broadcast_to(value, (size, *value.shape[1:])), (needed, default)
        )
        return select(needed, default, constants), jax.tree.map(lambda _: True, default)

    return select(*jax.lax.stop_gradient((needed, default, constants)))


def _all_lanes(pure: Callable[..., Any], needed: Array, default: Any, constants: list[Any]) -> Any:
    def lanes(needed: Array, default: Any, constants: list[Array]) -> Any:
        if needed.ndim == 0:
            return jax.tree.map(lambda a, b: jnp.where(needed, a, b), pure(constants), default)
        axes = [0 if len(value) == len(needed) else None for value in constants]
        constants = [v if axis == 0 else v[0] for v, axis in zip(constants, axes, strict=True)]
        return jax.vmap(lanes, (0, 0, axes))(needed, default, constants)

    return jax.lax.cond(jnp.any(needed), lambda: lanes(needed, default, constants), lambda: default)


def _needy_lanes(
    pure: Callable[..., Any], needed: Array, default: Any, constants: list[Any]
) -> Any:
    ndim = needed.ndim
    groups = jnp.pad(needed.reshape(-1), (0, -needed.size % _GROUP)).reshape(-1, _GROUP)
    words = jnp.sum(groups << jnp.arange(_GROUP, dtype=jnp.uint32), axis=1, dtype=jnp.uint32)
    counts = jnp.cumsum(jax.lax.population_count(words).astype(jnp.int32))
    axes = [None if value.shape[:ndim] == (1,) * ndim else 0 for value in constants]

    def gather(value: Array, index: tuple[Array, ...]) -> Array:
        return value[tuple(0 if n == 1 else i for n, i in zip(value.shape, index, strict=False))]

    def work(state: tuple[Array, Any]) -> tuple[Array, Any]:
        done, result = state
        # The last chunk is filled by repeating the last lane.
        ranks = jnp.minimum(done + jnp.arange(1, _CHUNK + 1, dtype=jnp.int32), counts[-1])
        group = jnp.searchsorted(counts, ranks)
        from_each_bit = words[group][:, None] >> jnp.arange(_GROUP, dtype=jnp.uint32)
        later = (counts[group] - ranks)[:, None].astype(jnp.uint32)
        bit = jnp.sum(jax.lax.population_count(from_each_bit) > later, axis=1) - 1
        index = jnp.unravel_index(group * _GROUP + bit, needed.shape)
        chunk = jax.vmap(pure, (axes,), axis_size=_CHUNK)([gather(v, index) for v in constants])
        return done + _CHUNK, jax.tree.map(lambda old, new: old.at[index].set(new), result, chunk)

    start = jnp.zeros_like(counts[-1]), default
    return jax.lax.while_loop(lambda state: state[0] < counts[-1], work, start)[1]
