"""Giving host data one of a few shapes, so that similar sizes share one compiled fit."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jexpfam.glm._data._batch import Batch, block_rows
from jexpfam.glm._data._blocked import Borrowed
from jexpfam.glm._data._design import is_on_cpu
from jexpfam.glm._data._layouts import Dense

# JAX reads a NumPy buffer in place only if it starts on such a boundary.
_ALIGNMENT = 64


def on_host(batch: Batch) -> Batch | None:
    """The batch as NumPy arrays, if it is dense and that takes no transfer."""
    arrays = [leaf for leaf in jax.tree.leaves(batch) if isinstance(leaf, jax.Array)]
    # A few fixed quantities on an accelerator are no reason to give up.
    if not isinstance(batch.design, Dense) or any(a.ndim and not is_on_cpu(a) for a in arrays):
        return None
    if not arrays:
        return batch
    return batch.select(np.asarray, Dense(np.asarray(batch.design.rows)))  # type: ignore[arg-type]


def pad(batch: Batch) -> Batch:
    """Add rows of frequency zero. On a CPU, a large `X` is not copied."""
    num_rows, width = batch.design.shape
    if num_rows <= 4096:
        return pad_to(batch, max(64, 1 << (num_rows - 1).bit_length()))
    block = block_rows(width)
    if num_rows <= 4 * block:
        return pad_to(batch, -(-num_rows // 2048) * 2048)
    if jax.default_backend() != "cpu" or not width:
        return pad_to(batch, -(-num_rows // block) * block)
    return _borrow(batch, block)


def _borrow(batch: Batch, block: int) -> Batch:
    """Read whole blocks of `X` in place. The rows before and after them move to the end."""
    assert isinstance(batch.design, Dense)
    X, margin = np.ascontiguousarray(batch.design.rows), Borrowed.MARGIN
    (num_rows, width), unaligned = X.shape, -X.ctypes.data % _ALIGNMENT // X.itemsize
    count = (num_rows - 2 * margin) // block * block
    window = X.ravel()[unaligned:][: (count + margin) * width].reshape(-1, width)

    def from_row(start: int, values: Any) -> np.ndarray:
        filler = np.repeat(values[:1], count + 2 * block - num_rows, axis=0)
        return np.concatenate([values[start:], values[:margin], filler])

    skip: Any = np.int32(margin * width - unaligned)
    design = Borrowed(jax.device_put(window), skip, jax.device_put(from_row(margin + count, X)))
    return _ignore_padding(batch.select(functools.partial(from_row, margin), design), num_rows)


def pad_to(batch: Batch, size: int) -> Batch:
    """Extend a dense host batch to `size` rows."""
    assert isinstance(batch.design, Dense)
    design = dataclasses.replace(batch.design, rows=_extend(batch.design.rows, size))
    return _ignore_padding(batch.select(lambda values: _extend(values, size), design), len(batch.y))


def _extend(values: Any, size: int) -> Any:
    if len(values) == size:
        return values
    return np.concatenate([values, values[:1].repeat(size - len(values), axis=0)])


def _ignore_padding(batch: Batch, num_rows: int) -> Batch:
    """Also give `y` the working dtype, so that its own does not cause another compilation."""
    frequencies: Any = np.zeros(len(batch.y), batch.design.dtype)
    frequencies[:num_rows] = 1 if batch.frequencies is None else batch.frequencies[:num_rows]
    y = batch.y if np.iscomplexobj(batch.y) else batch.y.astype(batch.design.dtype, copy=False)
    return dataclasses.replace(batch, y=y, frequencies=frequencies)
