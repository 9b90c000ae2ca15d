"""Many responses on one design, fitted together."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jexpfam.core._family import Family, Shape
from jexpfam.core._rows import check_weights
from jexpfam.glm._batch import Batch
from jexpfam.glm._design import check_design, column_names, is_on_cpu, is_sharded
from jexpfam.glm._fit import finish, is_eager, read_model, report_fit, warn_if_rounded
from jexpfam.glm._inputs import read_design
from jexpfam.glm._layouts import Dense, Design
from jexpfam.glm._model import Model
from jexpfam.glm._response import Response, as_response, with_response_args
from jexpfam.glm._result import Fit
from jexpfam.glm._routes import solve_and_describe
from jexpfam.numerics._arrays import Data, as_numbers
from jexpfam.numerics._sharding import with_auto_axes
from jexpfam.numerics._status import is_concrete

# Rows times responses in one chunk: what a CPU's cache holds, and what keeps an accelerator busy.
_CPU_CHUNK = 1 << 15
_ACCELERATOR_CHUNK = 1 << 24
# Rows times responses below which another thread does not pay.
_LEAST_PER_CORE = 1 << 17
# The most entries in the table of the rows' outer products.
_MAX_OUTER_PRODUCTS = 1 << 24


def fit_many(
    response: Response | Family,
    X: Any,
    Y: Data,
    *,
    intercept: bool = True,
    weights: Data | None = None,
    frequencies: Data | None = None,
    offset: Data | None = None,
    l1: Data | None = None,
    l2: Data | None = None,
    init: Data | None = None,
    cov_type: str | None = "model",
    firth: bool = False,
    max_steps: int = 200,
) -> Fit:
    """Fit the same model to each of `G` responses, such as genes, neurons or voxels.

    Responses are fitted in chunks, so working memory does not grow with `G`. One that is invalid or
    has no optimum gets its own `status` and leaves the others alone; the call warns once. `Y` may
    be sharded over its first axis. The other arguments are those of `fit`.

    Args:
        response: A `Response` or a `Family`. Its `args` broadcast to `(G, N)`, so one value for
            each response has shape `(G, 1)`. An estimated `θ` is estimated for each response.
        X: The design that all responses share, of shape `(N, D)`.
        Y: Shape `(G, N) + event_shape`.
        weights: Shape `(N,)` or `(G, N)`.
        frequencies: Shape `(N,)` or `(G, N)`.
        offset: Shape `(N,)` or `(G, N)`, followed by `K` for `K` predictors.

    Returns:
        A `Fit` whose arrays have a leading axis of length `G`.

    Examples:
        >>> from jexpfam import glm
        >>> fits = glm.fit_many(glm.poisson(), [[0], [0], [1], [1]], [[1, 3, 5, 7], [2, 2, 1, 1]])
        >>> fits.params.shape
        (2, 2)
    """
    response = as_response(response)
    design, layout = read_design(response, X, intercept)
    warn_if_rounded(X)
    Y, num_rows = as_numbers("Y", Y), design.shape[0]
    rows = (num_rows, *response.family.event_shape)
    if np.shape(Y)[1:] != rows or len(Y) == 0:
        raise ValueError(
            f"`Y` must have shape (G, {', '.join(map(str, rows))}), a response to a row with an "
            f"entry for each row of `X`, but it has shape {np.shape(Y)}."
        )
    if cov_type == "cluster":
        raise ValueError('`fit_many` has no `cov_type="cluster"`. Use `jax.vmap` over `glm.fit`.')
    weights, frequencies, offset = (
        _read_rows(name, value, len(Y), shape)
        for name, value, shape in (
            ("weights", weights, (num_rows,)),
            ("frequencies", frequencies, (num_rows,)),
            ("offset", offset, (num_rows, *layout.predictor_shape)),
        )
    )
    offset = None if offset is None else offset.reshape(len(offset), num_rows, -1)
    batch = Batch(
        _lift_args(response, len(Y), num_rows), _shared(design), Y, weights, frequencies, offset
    )
    _check_shared(batch)
    model = read_model(batch, layout, l1, l2, init, cov_type, firth, max_steps)
    model = dataclasses.replace(model, differentiable=not is_eager(batch, model))

    fits, is_rough = _fit_on_all_cores(batch, dataclasses.replace(model, reweights=False))
    if model.reweights:
        fits = _refit(fits, is_rough, batch, model)
    fits = finish(fits, fits.response, column_names(X))
    if is_concrete(fits.status, fits.aliased) and fits.status.is_fully_addressable:
        report_fit(fits, "glm.fit_many")
    return fits


def _read_rows(name: str, value: Data | None, count: int, shape: Shape) -> Any:
    """Per-row values with a leading axis of responses, of length 1 if they share them."""
    if value is None:
        return None
    value = as_numbers(name, value)
    if np.shape(value) not in (shape, (count, *shape), (1, *shape)):
        raise ValueError(
            f"`{name}` must have shape {shape} or {(count, *shape)}, not {value.shape}."
        )
    return value[None] if value.shape == shape else value


def _lift_args(response: Response, count: int, num_rows: int) -> Response:
    """Give each of `args` an axis of responses, and an axis of rows only if it varies by row."""
    args = []
    for arg, ndim in zip(response.family.args, response.family.arg_ndims, strict=True):
        arg = arg if isinstance(arg, Array) else np.asarray(arg)
        batch, value = arg.shape[: arg.ndim - ndim], arg.shape[arg.ndim - ndim :]
        lanes, rows = (1, 1, *batch)[-2:]
        if len(batch) > 2 or lanes not in (1, count) or rows not in (1, num_rows):
            raise ValueError(
                f"The response's fixed quantities have batch shape {batch}, which must broadcast "
                f"to {(count, num_rows)}. One value for each response has shape ({count}, 1)."
            )
        args.append(arg.reshape(lanes, *([rows] if rows > 1 else []), *value))
    return with_response_args(response, args)


def _shared(design: Design) -> Design:
    rows, columns = design.shape
    if design._num_dense < columns or rows * (columns + 1) ** 2 > 2 * _MAX_OUTER_PRODUCTS:
        return design
    return Dense(design.rows if isinstance(design, Dense) else design._dense(), shared=True)


def _check_shared(batch: Batch) -> None:
    """A fault in what all responses share is the caller's, not one member's."""
    used = np.ones(batch.design.shape[0], bool)
    for name, weights in (("weights", batch.weights), ("frequencies", batch.frequencies)):
        if weights is not None and (len(weights) > 1 or not is_concrete(weights)):
            return
        if weights is not None:
            check_weights(weights[0], name)
            used &= np.asarray(weights[0]) != 0
    check_design(batch.design, used)


def _split(batch: Batch) -> tuple[dict[int, Any], Any]:
    """The arrays that differ between responses, and a function from one's share to its batch."""
    leaves, structure = jax.tree.flatten(dataclasses.replace(batch, design=None))  # type: ignore[arg-type]
    own = {i: leaf for i, leaf in enumerate(leaves) if len(leaf) == len(batch.y)}

    def rebuild(values: dict[int, Any], pick: Any = lambda leaf: leaf[0]) -> Batch:
        merged = [values[i] if i in values else pick(leaf) for i, leaf in enumerate(leaves)]
        return dataclasses.replace(jax.tree.unflatten(structure, merged), design=batch.design)

    return own, rebuild


def _in_chunks(batch: Batch, model: Model) -> tuple[Fit, Array]:
    own, rebuild = _split(batch)
    count, (num_rows, width) = len(batch.y), batch.design.shape
    cost = num_rows * model.layout.num_predictors**2
    weights = [w for w in (batch.weights, batch.frequencies) if w is not None]
    is_shared = isinstance(batch.design, Dense) and batch.design.shared
    if model.reweights or not is_shared or any(len(w) > 1 for w in weights):
        # Each response then has a design of its own in memory, and no table of products is shared.
        cost *= 1 + batch.design._num_dense
        if isinstance(batch.design, Dense):
            own, rebuild = _split(dataclasses.replace(batch, design=Dense(batch.design.rows)))
    cost += 0 if model.is_wide else (width * model.layout.num_predictors) ** 2
    budget = _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK
    size, starts = _equal_parts(count, -(-count // max(budget // cost, 1)))
    fit_chunk = jax.vmap(lambda values: solve_and_describe(rebuild(values), model))
    if size == count:
        return fit_chunk(own)

    stacked = jax.lax.map(
        lambda start: fit_chunk(
            jax.tree.map(lambda v: jax.lax.dynamic_slice_in_dim(v, start, size), own)
        ),
        starts,
    )
    return _merge_parts(stacked, count)


@jax.jit
def _fit_lanes(batch: Batch, model: Model) -> tuple[Fit, Array]:
    """All fits, and which of them need a basis of their own."""
    mesh = jax.typeof(batch.y).sharding.mesh
    if not is_sharded(batch.y):
        return _in_chunks(batch, model)
    if len(batch.y) % mesh.size:
        raise ValueError(
            f"Sharded `Y` needs a multiple of {mesh.size} responses, not {len(batch.y)}."
        )
    lanes = PartitionSpec(mesh.axis_names)

    def on_each_device(batch: Batch, model: Model) -> tuple[Fit, Array]:
        own, rebuild = _split(batch)
        specs: Any = rebuild(dict.fromkeys(own, lanes), lambda _: PartitionSpec())
        specs = dataclasses.replace(specs, design=PartitionSpec())
        mesh = jax.typeof(batch.y).sharding.mesh
        return jax.shard_map(
            _in_chunks,
            mesh=mesh,
            in_specs=(specs, PartitionSpec()),
            out_specs=lanes,
            check_vma=False,
        )(batch, model)

    return with_auto_axes(on_each_device, lanes)(batch, model)


def _fit_on_all_cores(batch: Batch, model: Model) -> tuple[Fit, Array]:
    """XLA runs a chunk's small kernels on one core, so each core gets its own responses."""
    count = len(batch.y)
    workers = min(os.cpu_count() or 1, count * batch.design.shape[0] // _LEAST_PER_CORE, count // 2)
    if workers < 2 or model.differentiable or not is_on_cpu(batch.y):
        return _fit_lanes(batch, model)
    size, starts = _equal_parts(count, workers)
    x64 = jax.config.jax_enable_x64

    def work(start: int) -> tuple[Fit, Array]:
        with jax.enable_x64(x64):  # the caller's setting may be local to its thread
            return jax.block_until_ready(
                _fit_lanes(_take(batch, slice(start, start + size)), model)
            )

    with ThreadPoolExecutor(workers) as pool:
        return _stack_parts(list(pool.map(work, starts)), count)


def _equal_parts(count: int, parts: int) -> tuple[int, np.ndarray]:
    """The size and starts of parts of one shape, which compile once. The last one reaches back."""
    size = -(-count // parts)
    return size, np.minimum(np.arange(0, count, size), count - size)


def _merge_parts(stacked: Any, count: int) -> Any:
    """Undo `_equal_parts` on results with a leading axis of parts."""

    def merge(values: Array) -> Array:
        head = values[:-1].reshape((len(values) - 1) * values.shape[1], *values.shape[2:])
        return jnp.concatenate([head, values[-1, len(head) - count :]])

    return jax.tree.map(merge, stacked)


@jax.jit(static_argnums=1)
def _stack_parts(parts: list[Any], count: int) -> Any:
    return _merge_parts(jax.tree.map(lambda *values: jnp.stack(values), *parts), count)


def _take(batch: Batch, index: slice | np.ndarray) -> Batch:
    """Some of the responses."""
    own, rebuild = _split(batch)
    return rebuild({i: values[index] for i, values in own.items()}, lambda shared: shared)


def _refit(fits: Fit, is_rough: Array, batch: Batch, model: Model) -> Fit:
    """Fit again, each in a basis of its own, the responses whose Fisher weights vary too widely."""
    if not is_concrete(is_rough):
        return jax.lax.cond(jnp.any(is_rough), lambda: _fit_lanes(batch, model)[0], lambda: fits)
    if is_sharded(is_rough):
        return _fit_lanes(batch, model)[0] if jnp.any(is_rough) else fits
    chosen = np.flatnonzero(is_rough)
    if not chosen.size:
        return fits
    # Repeats round the count up to a power of two, so that few shapes are compiled.
    chosen = np.resize(chosen, max(2, 1 << (chosen.size - 1).bit_length()))
    return _put(fits, chosen, _fit_lanes(_take(batch, chosen), model)[0])


@jax.jit
def _put(fits: Fit, chosen: Array, again: Fit) -> Fit:
    return jax.tree.map(lambda old, new: old.at[chosen].set(new), fits, again)
