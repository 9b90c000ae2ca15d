"""Fitting many responses together: in chunks, on every core or device.

Every array of a `Batch` here but the design has a leading axis of responses, or lanes. Its length
is 1 if they share the array.
"""

import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._design import is_on_cpu
from jexpfam.glm._data._layouts import Dense
from jexpfam.glm._data._model import Model
from jexpfam.glm._fitting._routes import solve_and_describe
from jexpfam.glm._inference._result import Fit
from jexpfam.numerics._parts import Take, equal_parts, map_in_parts, merge_parts
from jexpfam.numerics._selective import piece_size
from jexpfam.numerics._sharding import is_sharded, with_auto_axes
from jexpfam.numerics._status import is_concrete

# Rows times responses in a chunk that a CPU's cache holds.
_CHUNK = 1 << 15
# Rows times responses below which another thread does not pay.
_LEAST_PER_CORE = 1 << 17


def fit_lanes(batch: Batch, model: Model) -> Fit:
    """Fit in a shared basis, and again those whose Fisher weights vary too widely for that."""
    fits, is_rough = _on_all_cores(batch, dataclasses.replace(model, reweights=False))
    if not model.reweights:
        return fits
    if not is_concrete(is_rough):
        return jax.lax.cond(jnp.any(is_rough), lambda: _on_devices(batch, model)[0], lambda: fits)
    if is_sharded(is_rough):
        return _on_devices(batch, model)[0] if jnp.any(is_rough) else fits
    chosen = np.flatnonzero(is_rough)
    if not chosen.size:
        return fits
    # Repeats round the count up to a power of two, so that few shapes are compiled.
    chosen = np.resize(chosen, max(2, 1 << (chosen.size - 1).bit_length()))
    return _put(fits, chosen, _on_devices(_select(batch, chosen), model)[0])


def _map_arrays(function: Callable[[Any], Any], batch: Batch, design: Any) -> Batch:
    """Apply `function` to every array but the design, which the caller supplies."""
    mapped = jax.tree.map(function, dataclasses.replace(batch, design=None))  # type: ignore[arg-type]
    return dataclasses.replace(mapped, design=design)


def _select(batch: Batch, index: slice | np.ndarray) -> Batch:
    return _map_arrays(lambda v: v if len(v) == 1 else v[index], batch, batch.design)


def _on_all_cores(batch: Batch, model: Model) -> tuple[Fit, Array]:
    """XLA runs a chunk's small kernels on one core, so each core gets its own responses."""
    count = len(batch.y)
    workers = min(os.cpu_count() or 1, count * batch.design.shape[0] // _LEAST_PER_CORE, count // 2)
    if workers < 2 or model.differentiable or not is_on_cpu(batch.y):
        return _on_devices(batch, model)
    size, starts = equal_parts(count, workers)
    x64 = jax.config.jax_enable_x64

    def work(start: int) -> tuple[Fit, Array]:
        with jax.enable_x64(x64):  # the caller's setting may be local to its thread
            part = _select(batch, slice(start, start + size))
            return jax.block_until_ready(_on_devices(part, model))

    with ThreadPoolExecutor(workers) as pool:
        return _stack_parts(list(pool.map(work, starts)), count)


@jax.jit
def _on_devices(batch: Batch, model: Model) -> tuple[Fit, Array]:
    """All fits, and which of them need a basis of their own."""
    if not is_sharded(batch.y):
        return _in_chunks(batch, model)
    mesh = jax.typeof(batch.y).sharding.mesh
    if len(batch.y) % mesh.size:
        return with_auto_axes(_in_chunks)(batch, model)  # every device fits them all
    lanes, whole = PartitionSpec(mesh.axis_names), PartitionSpec()
    specs = _map_arrays(lambda values: whole if len(values) == 1 else lanes, batch, whole)

    def on_each_device(batch: Batch, model: Model) -> tuple[Fit, Array]:
        mesh = jax.typeof(batch.y).sharding.mesh
        return jax.shard_map(
            _in_chunks, mesh=mesh, in_specs=(specs, whole), out_specs=lanes, check_vma=False
        )(batch, model)

    return with_auto_axes(on_each_device, lanes)(batch, model)


def _in_chunks(batch: Batch, model: Model) -> tuple[Fit, Array]:
    design, (num_rows, width) = batch.design, batch.design.shape
    cost = num_rows * model.layout.num_predictors**2
    weights = [w for w in (batch.weights, batch.frequencies) if w is not None]
    is_shared = isinstance(design, Dense) and design.shared
    if model.reweights or not is_shared or any(len(w) > 1 for w in weights):
        # Each response then has a design of its own in memory, and no table of products is shared.
        cost *= 1 + design._num_dense
        design = Dense(design.rows) if isinstance(design, Dense) else design
    cost += 0 if model.is_wide else (width * model.layout.num_predictors) ** 2

    def of_chunk(take: Take, size: int) -> tuple[Fit, Array]:
        chunk = _map_arrays(lambda v: v[0] if len(v) == 1 else take(v), batch, design)
        axes = _map_arrays(lambda v: None if len(v) == 1 else 0, batch, None)
        return jax.vmap(solve_and_describe, (axes, None), axis_size=size)(chunk, model)

    return map_in_parts(of_chunk, len(batch.y), piece_size(_CHUNK) // cost)


@jax.jit(static_argnums=1)
def _stack_parts(parts: list[Any], count: int) -> Any:
    return merge_parts(jax.tree.map(lambda *values: jnp.stack(values), *parts), count)


@jax.jit
def _put(fits: Fit, chosen: Array, again: Fit) -> Fit:
    return jax.tree.map(lambda old, new: old.at[chosen].set(new), fits, again)
