"""Giving host data one of a few shapes, so that similar sizes share one compiled fit."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jexpfam.glm._batch import Batch, block_rows
from jexpfam.glm._design import is_on_cpu
from jexpfam.glm._layouts import Dense

# JAX reads a NumPy buffer in place only if it starts on such a boundary.
_ALIGNMENT = 64
_MAX_SKIPPED_ROWS = 16


def on_host(batch: Batch) -> Batch | None:
    """The batch as NumPy arrays, if it is dense and that takes no transfer."""
    arrays = [leaf for leaf in jax.tree.leaves(batch) if isinstance(leaf, jax.Array)]
    # A few fixed quantities on an accelerator are no reason to give up.
    if not isinstance(batch.design, Dense) or any(a.ndim and not is_on_cpu(a) for a in arrays):
        return None
    return batch.select(np.asarray, Dense(np.asarray(batch.design.rows)))  # type: ignore[arg-type]


def pad(batch: Batch) -> Batch:
    """Add rows of frequency zero. A large `X` is not copied: its end rows move to a small array."""
    assert isinstance(batch.design, Dense)
    X = np.asarray(batch.design.rows)
    num_rows, block = len(X), block_rows(X.shape[1])
    if num_rows <= 4 * block:
        size = (
            max(64, 1 << (num_rows - 1).bit_length())
            if num_rows <= 4096
            else -(-num_rows // 2048) * 2048
        )
        return pad_to(batch, size)

    starts = (k for k in range(_MAX_SKIPPED_ROWS) if X[k:].ctypes.data % _ALIGNMENT == 0)
    start = next(starts, 0) if X.flags.c_contiguous else 0
    stop = start + (num_rows - _MAX_SKIPPED_ROWS) // block * block
    size = stop - start + 2 * block

    def rearranged(values: Any) -> np.ndarray:
        values = np.asarray(values)
        return _extend(np.concatenate([values[start:], values[:start]]), size)

    extra_rows = _extend(np.concatenate([X[stop:], X[:start]]), 2 * block)
    padded = batch.select(rearranged, Dense(jax.device_put(X[start:stop]), extra_rows))
    return _ignore_padding(padded, num_rows)


def pad_to(batch: Batch, size: int) -> Batch:
    """Extend a dense host batch to `size` rows."""
    assert isinstance(batch.design, Dense)
    design = dataclasses.replace(batch.design, rows=_extend(batch.design.rows, size))
    return _ignore_padding(batch.select(lambda values: _extend(values, size), design), len(batch.y))


def _extend(values: Any, size: int) -> Any:
    values = np.asarray(values)
    return np.concatenate([values, np.repeat(values[:1], size - len(values), axis=0)])


def _ignore_padding(batch: Batch, num_rows: int) -> Batch:
    """Also give `y` the working dtype, so that its own does not cause another compilation."""
    frequencies: Any = np.zeros(len(batch.y), batch.design.dtype)
    frequencies[:num_rows] = 1 if batch.frequencies is None else batch.frequencies[:num_rows]
    y = batch.y if np.iscomplexobj(batch.y) else batch.y.astype(batch.design.dtype, copy=False)
    return dataclasses.replace(batch, y=y, frequencies=frequencies)
