"""The two ways in which one algorithm can run: traced by JAX, or in NumPy and Python's own loops.

Code that is written against a `Backend` uses only what both have. On the host nothing compiles, so
a new shape costs nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jexpfam.numerics._arrays import nan_unless
from jexpfam.numerics._linalg import matmul, total
from jexpfam.numerics._sizes import (
    HOST_GRAM_ENTRIES,
    MAX_BATCHED_CHOLESKY,
    MAX_DIRECT_TRIANGLE,
    MAX_PARTIAL_SUMS,
    MIN_SOLVES_PER_COLUMN,
    RUNNING_SUM_LENGTH,
)
from jexpfam.numerics.tracing._lanes import largest_in_any_lane

_HOST_TYPES = np.ndarray, np.generic


class Backend(NamedTuple):
    """An array module, control flow with the signatures of `jax.lax`, and linear algebra."""

    xp: Any
    while_loop: Callable[..., Any]
    fori_loop: Callable[..., Any]
    cond: Callable[..., Any]
    # A `cond` that under `vmap` takes its first branch for all lanes if any needs it.
    cond_any: Callable[..., Any]
    map: Callable[..., Any]
    stop_gradient: Callable[[Any], Any]
    # Keeps XLA from folding a transpose or a formula into a product, which slows the product.
    unfused: Callable[[Any], Any]
    with_entry: Callable[[Any, Any, Any], Any]  # a copy, with `array[index] = value`
    look_up: Callable[[Any, Any], Any]  # `table[:, codes]`; traced, a bad code gives NaN
    nan_unless: Callable[[Any, Any], Any]
    total: Callable[[Any], Any]
    matmul: Callable[[Any, Any], Any]
    # `(X, w, centre)` to `[1, X − centre]ᵀ diag(w) [1, X − centre]`, in the precision of `w`.
    gram: Callable[[Any, Any, Any], Any]
    sum_by: Callable[[Any, Any, int], Any]  # sums of rows, by group
    diagonal: Callable[[Any], Any]
    cholesky: Callable[[Any], Any]  # lower; NaN for an indefinite matrix
    quick_cholesky: Callable[[Any], Any]  # the same, with no derivative
    solve_triangular: Callable[..., Any]  # `(matrix, right, lower=False, trans=0)`


def backend_of(*values: Any) -> Backend:
    """`TRACED` if any of the values is a JAX array, and else `HOST`."""
    for value in values:
        if not isinstance(value, _HOST_TYPES) and isinstance(value, Array):
            return TRACED
    return HOST


def _traced_gram(columns: Array, weights: Array, centre: Array | None) -> Array:
    columns = columns if centre is None else columns - centre[None]
    columns = jnp.pad(columns.astype(weights.dtype), ((0, 0), (1, 0)), constant_values=1)
    return matmul((columns * weights[:, None]).T, columns)


def _traced_sum_by(values: Array, groups: Array, count: int) -> Array:
    """Sum rows by group. A long float32 sum gathers rounding, so it is done in parts."""
    parts = min(len(values) // RUNNING_SUM_LENGTH, MAX_PARTIAL_SUMS // count)
    if values.dtype != jnp.float32 or parts < 2:
        return jax.ops.segment_sum(values, groups, count)
    part = jnp.arange(len(values), dtype=jnp.int32) // -(-len(values) // parts)
    partial = jax.ops.segment_sum(values, part * count + groups, parts * count)
    return jnp.sum(partial.reshape(parts, count, *values.shape[1:]), axis=0)


def _strided_diagonal(matrix: Array) -> Array:
    """The diagonal as a slice, which XLA can fuse. `jnp.diagonal` is a gather, which is slower."""
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def _library_cholesky(matrix: Array) -> Array:
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def _cholesky_by_columns(matrix: Array) -> Array:
    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, transposed = state
        column = jnp.where(jnp.arange(len(rest)) >= j, rest[j] * jax.lax.rsqrt(rest[j, j]), 0)
        return rest - jnp.outer(column, column), transposed.at[j].set(column)

    return jax.lax.fori_loop(0, len(matrix), eliminate, (matrix, jnp.zeros_like(matrix)))[1].T


_quick_cholesky = jax.custom_batching.custom_vmap(_library_cholesky)


@_quick_cholesky.def_vmap
def _many_choleskys(_: int, batched: list[bool], matrices: Array) -> tuple[Array, bool]:
    """For small matrices on a CPU, a loop over columns beats one LAPACK call for each."""
    library = jax.vmap(_library_cholesky)
    if matrices.shape[-1] > MAX_BATCHED_CHOLESKY:
        return library(matrices), True
    by_columns = jax.vmap(_cholesky_by_columns)
    return jax.lax.platform_dependent(matrices, cpu=by_columns, default=library), True


TRACED = Backend(
    xp=jnp,
    while_loop=jax.lax.while_loop,
    fori_loop=jax.lax.fori_loop,
    cond=jax.lax.cond,
    cond_any=lambda test, *rest: jax.lax.cond(largest_in_any_lane(test), *rest),
    map=jax.lax.map,
    stop_gradient=jax.lax.stop_gradient,
    unfused=jax.lax.optimization_barrier,
    with_entry=lambda array, index, value: jnp.asarray(array).at[index].set(value),
    look_up=lambda table, codes: table.at[:, codes].get(mode="fill", wrap_negative_indices=False),
    nan_unless=nan_unless,
    total=total,
    matmul=matmul,
    gram=_traced_gram,
    sum_by=_traced_sum_by,
    diagonal=_strided_diagonal,
    cholesky=_library_cholesky,
    quick_cholesky=_quick_cholesky,
    solve_triangular=solve_triangular,
)


@contextlib.contextmanager
def host_precision() -> Iterator[None]:
    """Compute in float64 on the CPU, with NumPy as silent about overflow and NaN as JAX is."""
    with jax.enable_x64(True), jax.default_device(_cpu()), np.errstate(all="ignore"):
        yield


@functools.cache
def _cpu() -> Any:
    """The CPU device; `None` if `jax_platforms` leaves it out."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return jax.local_devices(backend="cpu")[0] if not platforms or "cpu" in platforms else None


def nan_where_it_fails(function: Callable[..., Any], *arrays: Any) -> Any:
    """A function of `numpy.linalg`, with NaN for each matrix of a stack on which it would raise."""
    try:
        return function(*arrays)
    except np.linalg.LinAlgError:
        if arrays[0].ndim == 2 or len(arrays[0]) == 1:
            return np.full_like(arrays[-1], np.nan)
    halves = zip(*(np.array_split(array, 2) for array in arrays), strict=True)
    return np.concatenate([nan_where_it_fails(function, *half) for half in halves])


def solve_definite(matrices: Any, vectors: Any) -> tuple[Any, Callable[[], Any]]:
    """`H⁻¹ v`, and a function for the diagonal of `H`'s Cholesky factor; NaN if it has none.

    For a stack of small matrices, a loop over the columns beats one LAPACK call for each.
    """
    size = vectors.shape[-1]
    if vectors.size < MIN_SOLVES_PER_COLUMN * size**2:
        solution = nan_where_it_fails(np.linalg.solve, matrices, vectors[..., None])
        return solution[..., 0], lambda: _host_cholesky(matrices).diagonal(0, -2, -1)
    # The stack is the last axis here. A further row, `v`, comes out as `L⁻¹ v`.
    root = np.concatenate([matrices.T, vectors.T[None]])
    for j in range(size):
        root[j:, j] -= np.einsum("ikg,kg->ig", root[j:, :j], root[j, :j])
        root[j:, j] /= np.sqrt(root[j, j])
    solution = root[-1]
    for j in reversed(range(size)):
        solution[j] /= root[j, j]
        solution[:j] -= root[j, :j] * solution[j]
    return solution.T, root.diagonal


def _host_while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any
) -> Any:
    while condition(state):
        state = body(state)
    return state


def _host_cond(test: Any, yes: Callable[..., Any], no: Callable[..., Any], *operands: Any) -> Any:
    return (yes if test else no)(*operands)


def _host_with_entry(array: Any, index: Any, value: Any) -> Any:
    array = array.copy()
    array[index] = value
    return array


def _host_gram(columns: Any, weights: Any, centre: Any) -> Any:
    width = columns.shape[1]
    if len(weights) > 2 * (size := max(HOST_GRAM_ENTRIES // max(width, 1), 16 * width)):
        pieces = (slice(start, start + size) for start in range(0, len(weights), size))
        return sum(_host_gram(columns[rows], weights[rows], centre) for rows in pieces)
    if centre is not None:
        # Rows that lie apart in memory are gathered fastest by a plain copy.
        columns = columns.copy(order="K")
        columns -= centre
    gram = np.empty((width + 1,) * 2, weights.dtype)
    if weights.min() >= 0:
        # NumPy sees the product of a matrix with its own transpose, and does half the work.
        factors, scaled = np.sqrt(weights), columns.astype(weights.dtype, copy=centre is None)
        scaled *= factors[:, None]
        edge, gram[1:, 1:] = factors @ scaled, scaled.T @ scaled
    else:
        columns = columns.astype(weights.dtype, copy=False)
        edge, gram[1:, 1:] = weights @ columns, (columns.T * weights) @ columns
    gram[0, 0], gram[0, 1:], gram[1:, 0] = weights.sum(), edge, edge
    return gram


def _host_sum_by(values: Any, groups: Any, count: int) -> Any:
    if values.ndim == 1:
        return np.bincount(groups, values, count)
    sums = [np.bincount(groups, column, count) for column in values.reshape(len(values), -1).T]
    return np.stack(sums, axis=1).reshape(count, *values.shape[1:])


_host_cholesky = functools.partial(nan_where_it_fails, np.linalg.cholesky)


def _host_solve_triangular(matrix: Any, right: Any, lower: bool = False, trans: int = 0) -> Any:
    """In NumPy, since scipy is slow to import and starts a second pool of BLAS threads."""
    if trans:
        matrix, lower = matrix.T, not lower
    if lower:
        return _solve_upper(matrix[::-1, ::-1], right[::-1])[::-1]
    return _solve_upper(matrix, right)


def _solve_upper(matrix: Any, right: Any) -> Any:
    if len(matrix) <= MAX_DIRECT_TRIANGLE:
        # An upper triangle needs no pivoting, so this is back substitution.
        return nan_where_it_fails(np.linalg.solve, matrix, right)
    half = len(matrix) // 2
    tail = _solve_upper(matrix[half:, half:], right[half:])
    rest = right[:half] - np.ascontiguousarray(matrix[:half, half:]) @ tail
    return np.concatenate([_solve_upper(matrix[:half, :half], rest), tail])


HOST = Backend(
    xp=np,
    while_loop=_host_while_loop,
    fori_loop=lambda start, stop, body, state: functools.reduce(
        lambda state, index: body(index, state), range(start, stop), state
    ),
    cond=_host_cond,
    cond_any=_host_cond,
    map=lambda function, values: np.stack([function(value) for value in values]),
    stop_gradient=lambda tree: tree,
    unfused=lambda values: values,
    with_entry=_host_with_entry,
    look_up=lambda table, codes: table.take(codes, axis=1),
    nan_unless=lambda ok, tree: jax.tree.map(lambda values: np.where(ok, values, np.nan), tree),
    total=lambda values: values.sum(),
    matmul=np.matmul,
    gram=_host_gram,
    sum_by=_host_sum_by,
    diagonal=lambda matrix: matrix.diagonal(),
    cholesky=_host_cholesky,
    quick_cholesky=_host_cholesky,
    solve_triangular=_host_solve_triangular,
)
