"""Fitting many responses on the host, where the solver runs on `Lanes` and compiles nothing.

As in the traced form, every array of a `Batch` but the design has a leading axis of responses.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._host import NUM_THREADS, map_on_cores
from jexpfam.glm._data._running import for_fitting, on_host, to_host
from jexpfam.glm._data._sources import HostRows
from jexpfam.glm._fitting._many_traced import map_arrays, needs_own_basis, select
from jexpfam.glm._fitting._routes import fit_batch, fit_safely
from jexpfam.glm._inference._statistics import Described
from jexpfam.glm._solving._objective import Specification
from jexpfam.numerics._sizes import HOST_RESPONSE_ENTRIES, MAX_OUTER_PRODUCTS, MIN_LANES
from jexpfam.numerics.lanes._array import Lanes, in_full
from jexpfam.numerics.lanes._control import running


def fit_on_host(batch: Batch, spec: Specification) -> Described:
    """Fit in a shared basis, and again those whose Fisher weights vary too widely for that."""
    (num_rows, width), spec = batch.design.shape, to_host(spec)
    is_large = MIN_LANES * _lane_entries(batch, False) > HOST_RESPONSE_ENTRIES
    if is_large or num_rows * (width + 1) ** 2 > 2 * MAX_OUTER_PRODUCTS:
        return _in_turn(batch, spec)
    batch = on_host(batch)
    fits = in_lanes(fit_safely, batch, spec.replace(shares_basis=True))
    if spec.reweights and (chosen := np.flatnonzero(needs_own_basis(fits))).size:
        _put(fits, chosen, in_lanes(fit_safely, select(batch, chosen), spec))
    return fits


def _in_turn(batch: Batch, spec: Specification) -> Described:
    """For fits that are large enough to keep BLAS busy one at a time."""
    fits = [fit_batch(member(batch, i), spec)[1] for i in range(len(batch.y))]
    # Some may have had their factors expanded.
    num_dense = max(len(fit.internals.point.basis.centre) for fit in fits)

    def widened(fit: Described) -> Described:
        point = fit.internals.point
        point = point.replace(basis=point.basis.widened(num_dense))
        return fit._replace(internals=dataclasses.replace(fit.internals, point=point))

    return jax.tree.map(lambda *values: np.stack(values), *map(widened, fits))


def _lane_entries(batch: Batch, has_own_basis: bool) -> int:
    """About how many numbers one response holds in each of its larger arrays."""
    num_rows, size = batch.design.shape[0], 1 + batch.design.shape[1]
    return (
        num_rows + 2 * size**2
    ) * batch.likelihood._row_entries + num_rows * size * has_own_basis


def member(batch: Batch, index: int) -> Batch:
    """The rows of one response."""
    return map_arrays(lambda values: values[index % len(values)], batch, batch.design)


def in_lanes(function: Callable[..., Any], batch: Batch, spec: Specification) -> Any:
    """`function(source, spec)` for each response, stacked. Chunks of them go to every core."""
    batch = batch.replace(design=batch.design._rows(slice(None))._expanded())
    own_weights = any(w is not None and len(w) > 1 for w in (batch.weights, batch.frequencies))
    count, entries = len(batch.y), _lane_entries(batch, spec.reweights or own_weights)
    chunks = min(-(-count * entries // HOST_RESPONSE_ENTRIES), count)
    size = -(-count // (chunks - chunks % NUM_THREADS or chunks))

    def of_chunk(start: int) -> tuple[Any, np.ndarray]:
        chunk = select(batch, slice(start, start + size))
        with running(len(chunk.y)) as abandoned:
            rows = for_fitting(map_arrays(_as_lanes, chunk, batch.design))
            if isinstance(rows.frequencies, Lanes) and not own_weights:
                rows = rows.replace(frequencies=_shared_if_equal(rows.frequencies))
            result = function(HostRows(rows), spec)
        stacked = jax.tree.map(lambda v: np.moveaxis(in_full(v, len(chunk.y)), -1, 0), result)
        return stacked, abandoned

    parts = map_on_cores(of_chunk, range(0, count, size))
    results, abandoned = jax.tree.map(lambda *values: np.concatenate(values), *parts)
    if (chosen := np.flatnonzero(abandoned)).size:
        _put(results, chosen, in_lanes(function, select(batch, chosen), spec))
    return results


def _as_lanes(values: np.ndarray) -> Any:
    return (
        values[0] if len(values) == 1 else Lanes(np.ascontiguousarray(np.moveaxis(values, 0, -1)))
    )


def _shared_if_equal(lanes: Lanes) -> Any:
    """A plain array if all lanes are equal, as for zero trials, so that they can share a basis."""
    first = lanes.values[..., :1]
    return first[..., 0] if (lanes.values == first).all() else lanes


def _put(results: Any, chosen: np.ndarray, again: Any) -> None:
    for old, new in zip(*map(jax.tree.leaves, (results, again)), strict=True):
        old[chosen] = new
