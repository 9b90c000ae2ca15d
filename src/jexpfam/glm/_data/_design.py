"""From `X` as users hold it to a `Design`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jexpfam.core.inputs._ranges import require_size
from jexpfam.core.inputs._rows import check_finite, refuse_rows
from jexpfam.glm._data._layouts import Dense, Design, Tiled
from jexpfam.glm._data._running import in_numpy_if_near
from jexpfam.glm._data._structured import Coded, Sparse
from jexpfam.numerics._arrays import Data, aligned_copy, as_numbers, float_dtype
from jexpfam.numerics._labels import column_names, named_parts, require_aligned, row_labels
from jexpfam.numerics._sizes import MAX_TILES, TILE_BYTES
from jexpfam.numerics.tracing._blocks import block_starts
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._sharding import is_on_cpu, is_sharded


def design(X: Data | None, categories: Sequence[tuple[Data, int]] | None = None) -> Design:
    """Lay `X` out once, for the fastest `log_loss`, `log_loss_and_grad`, `predict` and `fit`.

    Args:
        X: Shape `(N, D)`, with no column for the intercept: an array, a data frame or a
            scipy.sparse matrix, which stays sparse. It may be `None` if there are `categories`.
        categories: Factors as `(codes, num_levels)`, with codes of shape `(N,)` counted from 0.
            They are never expanded. Level 0 is the reference, so a factor adds `num_levels − 1`
            coefficients, after those of `X` and in the order given.

    Examples:
        >>> from jexpfam import glm
        >>> glm.design([[0.5], [1.5], [2.0]], categories=[([0, 2, 1], 3)])
        Design(3 rows, 3 columns, float64)
    """
    given = lay_out(X, categories)
    check_design(given)
    prepared = jax.tree.map(_to_device, _tile(given) if isinstance(given, Dense) else given)
    leaves = jax.tree.leaves(given)
    if leaves[0].dtype != prepared.dtype and all(isinstance(v, np.ndarray) for v in leaves):
        vars(prepared)["_unrounded"] = jax.tree.map(np.copy, given)
    parts = named_parts({"X": X, "categories": [codes for codes, _ in categories or ()]})
    require_aligned(**parts)
    if names := column_names(X):
        names += tuple(f"x{index}" for index in range(len(names), given.shape[1]))
    rows = next((own for own in map(row_labels, parts.values()) if own is not None), None)
    vars(prepared)["_labels"] = rows, names
    return prepared


def lay_out(X: Data | None, categories: Sequence[tuple[Data, int]] | None) -> Design:
    """Like `design`, but for a single call: nothing is copied or moved to a device."""
    factors = [_read_factor(index, factor) for index, factor in enumerate(categories or ())]
    if not factors:
        return as_design(X)
    dense = as_design(np.zeros((len(factors[0][0]), 0)) if X is None else X)
    if not isinstance(dense, Dense):
        raise ValueError("`categories` go with a dense `X`, not a sparse or prepared one.")
    for index, (codes, _) in enumerate(factors):
        if len(codes) != dense.shape[0]:
            raise ValueError(
                f"`categories[{index}]` has {len(codes)} codes for {dense.shape[0]} rows."
            )
    sharded = dense.sharded or any(is_sharded(codes) for codes, _ in factors)
    return Coded(Dense(dense.rows, sharded=sharded), *zip(*factors, strict=True))


def read_numbers(name: str, value: Data) -> Any:
    """`as_numbers`, with every digit of host data kept."""
    if isinstance(value, jax.Array) or not is_concrete(value):
        return as_numbers(name, value)
    with jax.enable_x64(True):
        return as_numbers(name, value)


def as_design(X: Any, name: str = "X") -> Design:
    """Wrap `X` with no copy, unless its dtype must change. NumPy data stay on the host."""
    if isinstance(X, Design):
        return X
    if hasattr(X, "tocsr"):
        return _read_sparse(X)
    try:
        rows = read_numbers(name, X)
    except ValueError as error:
        raise ValueError(
            f"{error} For a formula, or to encode factors, use `glm.fit_formula`."
        ) from None
    if np.ndim(rows) != 2:
        hint = f" For one column use `{name}[:, None]`, and for one row `{name}[None]`."
        hint = hint if np.ndim(rows) == 1 else ""
        raise ValueError(f"`{name}` must have shape (rows, columns), not {np.shape(rows)}.{hint}")
    if len(rows) == 0:
        raise ValueError(f"`{name}` has no rows.")
    if rows.dtype.kind == "c":
        raise ValueError(f"`{name}` must be real, but its dtype is {rows.dtype}.")
    if rows.dtype not in (np.float32, np.float64):
        is_float = jnp.issubdtype(rows.dtype, jnp.floating)
        if isinstance(rows := in_numpy_if_near(rows), np.ndarray):
            rows = rows.astype(np.float32 if is_float else np.float64)
        else:
            rows = rows.astype(float_dtype(rows))
    return Dense(rows, sharded=is_sharded(rows))


def check_design(laid_out: Design, used: Any = True) -> None:
    """Raise for the first used row of a concrete design that is not finite."""
    if not is_concrete(laid_out):
        return
    if isinstance(laid_out, Sparse):
        values, sums = np.asarray(laid_out.values), np.zeros(laid_out.shape[0])
        np.add.at(sums, np.asarray(laid_out.row_index), np.where(np.isfinite(values), 0, values))
        check_finite("X", sums, used)
    elif isinstance(laid_out, Coded):
        check_design(laid_out.columns, used)
    elif isinstance(laid_out, Dense) and laid_out.shape[1]:
        # The sum is finite if all entries are. It is cheap, and works on rows that are sharded over
        # several processes, which NumPy cannot read.
        rows = in_numpy_if_near(laid_out.rows)
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            if not math.isfinite(rows.sum()):
                check_finite("X", rows, used)


def split_designs(X: Any) -> tuple[Any, ...]:
    """The designs of a tuple that has one for each predictor; `()` for any other `X`."""
    if isinstance(X, tuple) and all(isinstance(part, Design) or np.ndim(part) == 2 for part in X):
        return X
    return ()


def _to_device(values: Any) -> Any:
    """Copy a NumPy array, which the caller may change later. Unlike `jnp`, this never compiles."""
    if not isinstance(values, np.ndarray):
        return values
    return jax.device_put(aligned_copy(values, jax.dtypes.canonicalize_dtype(values.dtype)))


def _tile(dense: Dense) -> Design:
    """Cut rows that will be used on a CPU into tiles, if they fill at least two."""
    if isinstance(dense.rows, np.ndarray):
        for_cpu = jax.default_backend() == "cpu"
    else:
        for_cpu = is_concrete(dense.rows) and is_on_cpu(dense.rows)
    if not for_cpu:
        return dense
    rows = np.asarray(dense.rows)
    count = min(rows.nbytes // TILE_BYTES, MAX_TILES, len(rows) // 1024)
    if count < 2:
        return dense
    # An odd number of cache lines, or the columns of a tile would compete for the same cache sets.
    size = 16 * (math.ceil(len(rows) / count / 16) | 1)
    starts = block_starts(len(rows), size)
    tiles: Any = tuple(rows[start : start + size].T for start in starts)
    return Tiled(tiles, len(rows))


def _read_sparse(matrix: Any) -> Sparse:
    if matrix.ndim != 2 or matrix.shape[0] == 0:
        raise ValueError(f"`X` must have shape (rows, columns) with some rows, not {matrix.shape}.")
    matrix = matrix.tocsr(copy=True)
    matrix.sum_duplicates()
    lengths = np.diff(matrix.indptr)
    rows: Any = np.repeat(np.arange(matrix.shape[0], dtype=np.int32), lengths)
    return Sparse(
        matrix.data.astype(np.float32 if matrix.dtype == np.float32 else np.float64),
        rows,
        matrix.indices.astype(np.int32),
        (int(matrix.shape[0]), int(matrix.shape[1])),
        int(lengths.max()),
    )


def _read_factor(index: int, factor: tuple[Data, int]) -> tuple[Any, int]:
    name = f"categories[{index}]"
    if not isinstance(factor, tuple | list) or len(factor) != 2:
        raise TypeError(f"`{name}` must be a pair `(codes, num_levels)`.")
    codes, levels = factor[0], require_size("num_levels", factor[1])
    # Integer codes skip `read_numbers`, whose conversion to floats costs a pass over the rows.
    if not (isinstance(codes, np.ndarray) and codes.dtype.kind in "iu"):
        codes = in_numpy_if_near(read_numbers(name, codes))
    if np.ndim(codes) != 1:
        raise ValueError(f"The codes of `{name}` must have shape (rows,), not {np.shape(codes)}.")
    if is_eager(codes) or isinstance(codes, np.ndarray):
        is_whole = codes.dtype.kind != "f" or (codes % 1 == 0).all()
        if not (is_whole and codes.min(initial=0) >= 0 and codes.max(initial=0) < levels):
            bad = (codes < 0) | (codes >= levels) | (codes % 1 != 0)
            refuse_rows(name, codes, bad, f"codes must be whole numbers from 0 to {levels - 1}.")
    return codes.astype(np.int32), levels
