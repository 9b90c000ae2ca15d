"""Reading the labels of clusters, in one way or several."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jexpfam.numerics.tracing._jax_version import is_concrete

# Each one more doubles the number of terms in the covariance.
_MAX_WAYS = 4


def read_clusters(clusters: Any, num_rows: int) -> tuple[Any, tuple[tuple[int, int], ...]]:
    """Codes of shape `(N, T)` for the columns of labels and all their intersections.

    Also returns each term's bound on its codes, and its sign by inclusion and exclusion.
    """
    columns = [_codes(labels) for labels in _columns(clusters, num_rows)]
    if len(columns) > _MAX_WAYS:
        raise ValueError(f"`clusters` has {len(columns)} columns, and the limit is {_MAX_WAYS}.")
    codes, terms = [], []
    for count in range(1, len(columns) + 1):
        for chosen in itertools.combinations(columns, count):
            cells, bound = chosen[0]
            for other, levels in chosen[1:]:
                cells, bound = _intersect(cells, other, levels)
            codes.append(cells)
            terms.append((bound, 1 if count % 2 else -1))
    return (np if is_concrete(codes) else jnp).stack(codes, axis=1).astype(np.int32), tuple(terms)


def _columns(clusters: Any, num_rows: int) -> list[Any]:
    if isinstance(clusters, list | tuple) and clusters and np.ndim(clusters[0]) == 1:
        columns = list(clusters)
    elif np.ndim(clusters) == 2:
        columns = list((np.asarray(clusters) if is_concrete(clusters) else clusters).T)
    else:
        columns = [clusters]
    if not columns or any(np.shape(column) != (num_rows,) for column in columns):
        shapes = np.shape(columns[0]) if len(columns) == 1 else [np.shape(c) for c in columns]
        raise ValueError(
            f"`clusters` must have shape ({num_rows},), or be a list of such columns; not {shapes}."
        )
    return columns


def _codes(labels: Any) -> tuple[Any, int]:
    if not is_concrete(labels):
        bound = len(labels)
        return jnp.unique_inverse(jnp.asarray(labels), size=bound).inverse_indices, bound
    labels = np.asarray(labels)
    if labels.dtype.kind in "fOM" and any(
        v is None or str(v) in ("nan", "<NA>", "NaT") for v in set(labels.tolist())
    ):
        raise ValueError("`clusters` holds missing values. Give every row a label.")
    names, codes = np.unique(
        labels.astype(str) if labels.dtype == object else labels, return_inverse=True
    )
    if len(names) < 2:
        raise ValueError("`clusters` must name at least two clusters.")
    return codes, 1 << (len(names) - 1).bit_length()  # a power of two, so that few sizes compile


def _intersect(first: Any, second: Any, levels: int) -> tuple[Any, int]:
    if is_concrete(first, second):
        return _codes(first * levels + second)
    pairs = jnp.stack([first, second], axis=1)
    return jnp.unique(pairs, return_inverse=True, axis=0, size=len(pairs))[1].ravel(), len(pairs)
