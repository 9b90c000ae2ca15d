"""Which parameters of a fit on the boundary have no finite estimate.

The information about them falls by a constant factor with each step, and that about the others has
settled. So they are those whose variance still grew in the last step.
"""

from typing import Any

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._sources import Source
from jexpfam.glm._solving._factor import factorize, least_lift
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of

_GROWTH = 1.03


def divergent_parameters(point: Iterate, free: Array, hessians: tuple[Array, Array]) -> Array:
    """A mask of the flattened `beta` and the auxiliary parameters, from the last two Hessians."""
    backend, size = backend_of(*hessians), point.gamma.size

    def variances(both: Array) -> Array:
        root = factorize(both[:-1], free, both[-1, 0]).inverse_root() * free[None]
        return (backend.xp.concatenate([point.rows_for_beta(root), root[size:]]) ** 2).sum(axis=1)

    # Where the information is already lost in rounding, the smaller lift makes the variance grow.
    lifts = np.outer([16, 4], np.full(len(free), least_lift(hessians[0]))).astype(hessians[0].dtype)
    stacked = backend.xp.concatenate([backend.xp.stack(hessians), lifts[:, None]], axis=1)
    before, after = backend.map(variances, stacked)
    return free & ~(after <= _GROWTH * before)


def count_exact_rows(source: Source, point: Iterate, dispersion: Array, count: Array) -> Array:
    """The rows in which an outcome has become certain or impossible."""
    return source.total(_without_information, point, least_information(point, dispersion, count))


def least_information(point: Iterate, dispersion: Any, count: Any) -> Any:
    """Below this, the information of a row is what the solver left of none."""
    eps, xp = epsilon(point.gamma), backend_of(count).xp
    return xp.maximum(eps**0.5, 4 * eps**0.75 * xp.sqrt(count)) * dispersion


def _without_information(batch: Batch, point: Iterate, tolerance: Array) -> Array:
    xp, size = batch.backend.xp, point.gamma.shape[1]
    expected = xp.moveaxis(point.derivatives(batch)[1].expected[:size, :size], -1, 0)
    least = abs(xp.linalg.eigvalsh(xp.nan_to_num(expected))).min(axis=1)
    repeats = 1 if batch.frequencies is None else batch.frequencies
    return xp.where((least < tolerance) & (batch.weights_or_ones() != 0), repeats, 0).sum(
        dtype=least.dtype
    )
