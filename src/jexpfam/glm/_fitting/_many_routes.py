"""The routes of many responses on one design: direct, in turn, or in one traced program."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jexpfam.glm._data._batch import Batch, Stack, has_own_weights, map_arrays, member, select
from jexpfam.glm._data._layouts import Dense, Design
from jexpfam.glm._data._running import for_fitting, is_on_host, on_host, run_traced, to_host
from jexpfam.glm._fitting._routes import (
    conditioned,
    fit_batch,
    fit_safely,
    is_plain,
    is_small,
    with_dense_columns,
)
from jexpfam.glm._inference._statistics import Described, describe_direct
from jexpfam.glm._solving._direct import PATIENT, Patience, Problem
from jexpfam.glm._solving._frame import Frame
from jexpfam.glm._solving._objective import Specification
from jexpfam.numerics._backend import host_precision
from jexpfam.numerics._sizes import (
    ACCELERATOR_BLOCK_ENTRIES,
    HOST_RESPONSE_ENTRIES,
    MAX_FITS_IN_TURN,
    MAX_OUTER_PRODUCTS,
    MIN_COMPILED_ENTRIES,
    MIN_LONG_ROWS,
    RESPONSE_CHUNK_ENTRIES,
    RESPONSES_PER_STRAGGLER,
)
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._blocks import Block, map_blocks
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._sharding import is_sharded, with_auto_axes


def fit_responses(many: Batch, spec: Specification) -> Described:
    """On the host, by the direct path and then safely for what that leaves. Elsewhere, traced."""
    if not is_on_host(many, spec) or jax.default_backend() != "cpu":
        return _fit_traced(many, spec)
    with host_precision():
        many, spec = on_host(many), to_host(spec)
        if not is_plain(many, spec):
            return _each_safely(many, spec)
        many = with_dense_columns(many)
        fits, is_certified = _fit_many_directly(many, spec)
        if (rest := np.flatnonzero(~is_certified)).size:
            again = _each_safely(select(many, rest), spec)
            for old, new in zip(*map(jax.tree.leaves, (fits, again)), strict=True):
                old[rest] = new
        return fits


def _fit_many_directly(many: Batch, spec: Specification) -> tuple[Described, np.ndarray]:
    """The fits of all responses, and which of them are certified. The others are void."""
    chunks = Chunks(many, spec)
    tables: list[np.ndarray] = []

    def fill(chosen: np.ndarray, patience: Patience) -> tuple[Described, np.ndarray]:
        for rows, problem in chunks.of(chosen):
            found = describe_direct(problem, spec, *problem.solve(spec, patience))
            results, structure = jax.tree.flatten(found)
            tables[:] = tables or [np.empty((len(many.y), *v.shape[1:]), v.dtype) for v in results]
            for table, values in zip(tables, results, strict=True):
                table[rows] = values
        return jax.tree.unflatten(structure, tables)

    # Fitting the slowest of each chunk again together costs less than making all wait for them.
    stragglers = chunks.size // RESPONSES_PER_STRAGGLER
    fits, is_certified = fill(np.arange(len(many.y)), Patience(stragglers))
    if is_certified.all():
        return fits, is_certified
    return fill(np.flatnonzero(~is_certified), PATIENT)


class Chunks:
    """Responses in chunks of one size. With very many rows in all, whole passes are compiled."""

    def __init__(self, many: Batch, spec: Specification) -> None:
        shared, (count, num_rows) = member(many, 0), many.y.shape[:2]
        if has_own_weights(many):
            is_used = (np.asarray(many.row_weights) > 0).any(axis=0)
            shared = shared.replace(weights=1.0 * is_used, frequencies=None)
        self._many, self._frame = many, Frame.of(shared, spec, for_many=True)
        entries = num_rows * many.likelihood._row_entries + len(self._frame.free) ** 2
        self.size = math.ceil(count / math.ceil(count * entries / HOST_RESPONSE_ENTRIES))
        self._compiles = count * num_rows >= MIN_COMPILED_ENTRIES
        # Short chunks are filled up with repeats, as far as it takes to reuse what was compiled.
        self._least = self.size if self._compiles else min(self.size, MIN_LONG_ROWS // num_rows + 1)
        if self._compiles:
            design, products = jax.device_put((self._frame.design, self._frame.products))
            self._frame = self._frame._replace(design=design, products=products)

    def of(self, chosen: np.ndarray) -> Iterator[tuple[Any, Problem]]:
        """The `chosen` responses, and the indices of those in each chunk."""
        for start in range(0, len(chosen), self.size):
            rows: Any = chosen[start : start + self.size]
            rows = np.resize(rows, max(len(rows), self._least))
            if (np.diff(rows) == 1).all():  # which needs no copy
                rows = slice(rows[0], rows[-1] + 1)
            stack = for_fitting(Stack.of(select(self._many, rows), self._frame.design))
            yield rows, Problem(stack, self._frame, self._compiles)


def _each_safely(many: Batch, spec: Specification) -> Described:
    """In turn; or in one traced program, if so many small fits would take longer than compiling."""
    if len(many.y) > MAX_FITS_IN_TURN and is_small(many, spec):
        fits = jax.device_get(_fit_traced(with_dense_columns(many), spec))
        internals = dataclasses.replace(fits.internals, route=np.zeros_like(fits.internals.route))
        return fits._replace(internals=internals)  # in float64 and NumPy's, it counts as the host's
    fits = [fit_batch(member(many, i), spec, directly=False)[1] for i in range(len(many.y))]
    # Some may have had their factors expanded.
    num_dense = max(len(fit.internals.point.basis.centre) for fit in fits)

    def widened(fit: Described) -> Described:
        point = fit.internals.point
        point = point.replace(basis=point.basis.widened(num_dense))
        return fit._replace(internals=dataclasses.replace(fit.internals, point=point))

    return jax.tree.map(lambda *values: np.stack(values), *map(widened, fits))


def _fit_traced(batch: Batch, spec: Specification) -> Described:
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
    prepare = conditioned if spec.mixes_columns else for_fitting
    fit_one = functools.partial(run_traced, fit_safely, prepare)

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
    has_few_products = num_rows * (width + 1) ** 2 <= 2 * MAX_OUTER_PRODUCTS
    hessian = 0 if spec.coefficients.is_wide else (width * size) ** 2
    shares_rows = not spec.reweights and not has_own_weights(batch)
    if shares_rows and design._num_dense == width and has_few_products:
        # One table of the rows' outer products then gives the Hessians of all lanes.
        return Dense(design._dense(), shared=True), num_rows * size**2 + hessian
    return design, num_rows * size**2 * (1 + design._num_dense) + hessian


@jax.jit
def _put(fits: Described, chosen: jax.Array, again: Described) -> Described:
    return jax.tree.map(lambda old, new: old.at[chosen].set(new), fits, again)
