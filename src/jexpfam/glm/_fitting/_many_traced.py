"""Fitting many responses in one traced program: in chunks, on every device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._layouts import Dense, Design
from jexpfam.glm._data._running import for_fitting, run_traced
from jexpfam.glm._data._stack import has_own_weights, map_arrays, select
from jexpfam.glm._fitting._safely import conditioned, fit_safely
from jexpfam.glm._inference._statistics import Described
from jexpfam.glm._solving._objective import Specification
from jexpfam.numerics._sizes import (
    ACCELERATOR_BLOCK_ENTRIES,
    MAX_OUTER_PRODUCTS,
    RESPONSE_CHUNK_ENTRIES,
)
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._blocks import Block, map_blocks
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._sharding import is_sharded, with_auto_axes


def fit_traced(batch: Batch, spec: Specification) -> Described:
    """Fit in a shared basis, and again those whose Fisher weights vary too widely for that."""
    spec = spec.replace(differentiable=not is_eager(batch, spec))
    fits = _on_devices(batch, spec.replace(shares_basis=True))
    if not spec.reweights:
        return fits
    if not is_concrete(fits.ill_conditioned) or is_sharded(fits.ill_conditioned):
        needed, again = jnp.any(_needs_own_basis(fits)), lambda: _on_devices(batch, spec)
        if is_concrete(needed):
            return again() if needed else fits
        return jax.lax.cond(needed, again, lambda: fits)
    if not (chosen := np.flatnonzero(_needs_own_basis(fits))).size:
        return fits
    # Repeated up to a power of two, so that few shapes are compiled.
    chosen = np.resize(chosen, max(2, 1 << (chosen.size - 1).bit_length()))
    return _put(fits, chosen, _on_devices(select(batch, chosen), spec))


def _needs_own_basis(fits: Described) -> Any:
    """Which fits another basis may help. One that diverges is ill conditioned in any basis."""
    runs_off = fits.fields["divergent"].any(axis=tuple(range(1, fits.fields["divergent"].ndim)))
    return fits.ill_conditioned & ~(runs_off & (fits.fields["status"] == Status.BOUNDARY.value))


@jax.jit
def _on_devices(batch: Batch, spec: Specification) -> Described:
    if not is_sharded(batch.y):
        return _in_chunks(batch, spec)
    mesh = jax.typeof(batch.y).sharding.mesh
    if len(batch.y) % mesh.size:
        return with_auto_axes(_in_chunks)(batch, spec)  # every device fits them all
    lanes, whole = PartitionSpec(mesh.axis_names), PartitionSpec()
    specs = map_arrays(lambda values: whole if len(values) == 1 else lanes, batch, whole)

    def on_each_device(batch: Batch, spec: Specification) -> Described:
        mesh = jax.typeof(batch.y).sharding.mesh
        return jax.shard_map(
            _in_chunks, mesh=mesh, in_specs=(specs, whole), out_specs=lanes, check_vma=False
        )(batch, spec)

    return with_auto_axes(on_each_device, lanes)(batch, spec)


def _in_chunks(batch: Batch, spec: Specification) -> Described:
    design, cost = _design_and_cost(batch, spec)
    fit_one = functools.partial(
        run_traced, fit_safely, conditioned if spec.mixes_columns else for_fitting
    )

    def of_chunk(block: Block) -> Described:
        chunk = map_arrays(lambda v: v[0] if len(v) == 1 else block.take(v), batch, design)
        axes = map_arrays(lambda v: None if len(v) == 1 else 0, batch, None)
        return jax.vmap(fit_one, (axes, None), axis_size=block.size)(chunk, (spec,))

    # A chunk stays in a CPU's cache, or fills an accelerator.
    sizes = [
        min(max(n // cost, 1), len(batch.y))
        for n in (RESPONSE_CHUNK_ENTRIES, ACCELERATOR_BLOCK_ENTRIES)
    ]
    on_cpu, elsewhere = (functools.partial(map_blocks, of_chunk, len(batch.y), n) for n in sizes)
    if sizes[0] == sizes[1] or not spec.differentiable:
        return on_cpu() if jax.default_backend() == "cpu" else elsewhere()
    return jax.lax.platform_dependent(cpu=on_cpu, default=elsewhere)


def _design_and_cost(batch: Batch, spec: Specification) -> tuple[Design, int]:
    """The design for one lane, and the entries that a lane holds in memory."""
    design, (num_rows, width), size = batch.design, batch.design.shape, spec.coefficients.shape[1]
    is_small = num_rows * (width + 1) ** 2 <= 2 * MAX_OUTER_PRODUCTS
    hessian = 0 if spec.coefficients.is_wide else (width * size) ** 2
    if (
        design._num_dense == width
        and is_small
        and not spec.reweights
        and not has_own_weights(batch)
    ):
        # One table of the rows' outer products then gives the Hessians of all lanes.
        return Dense(design._dense(), shared=True), num_rows * size**2 + hessian
    return design, num_rows * size**2 * (1 + design._num_dense) + hessian


@jax.jit
def _put(fits: Described, chosen: jax.Array, again: Described) -> Described:
    return jax.tree.map(lambda old, new: old.at[chosen].set(new), fits, again)
