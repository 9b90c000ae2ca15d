"""Which parameters of a fit on the boundary have no finite estimate.

The information about them falls by a constant factor with each step, and that about the others has
settled. So they are those whose variance still grew in the last step.
"""

from typing import Any

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._solving._factor import factorize, least_lift
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._solver import Optimum
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of

_GROWTH = 1.03


def divergent_parameters(optimum: Optimum, runs_off: Array) -> Array:
    """A mask of the flattened `beta` and the auxiliary parameters; all false unless `runs_off`."""
    point, free, hessians = optimum.point, optimum.free, optimum.hessians
    backend, size = backend_of(point.gamma), point.gamma.size
    xp, none = backend.xp, backend.xp.zeros_like(free)
    if hessians is None:
        return none

    def variances(packed: Array) -> Array:
        """From a Hessian whose extra last row holds the lift of its diagonal."""
        root = factorize(packed[:-1], free, packed[-1, 0]).inverse_root() * free[None]
        return (xp.concatenate([point.rows_for_beta(root), root[size:]]) ** 2).sum(axis=1)

    def still_growing() -> Array:
        # Where rounding has already swallowed the information, the lift sets the variance. The
        # later Hessian gets the smaller lift, so that such a variance also grows.
        lifts = np.outer([16, 4], np.full(len(free), least_lift(hessians[0])))
        packed = xp.concatenate(
            [xp.stack(hessians), lifts[:, None].astype(hessians[0].dtype)], axis=1
        )
        before, after = backend.map(variances, packed)
        return free & ~(after <= _GROWTH * before) & runs_off

    return backend.cond_any(runs_off, still_growing, lambda: none)


def count_exact_rows(batch: Batch, point: Iterate, dispersion: Array, count: Array) -> Array:
    """The observations in which an outcome has become certain or impossible."""
    xp, size = batch.backend.xp, point.gamma.shape[1]
    expected = xp.moveaxis(point.derivatives(batch)[1].expected[:size, :size], -1, 0)
    least = abs(xp.linalg.eigvalsh(xp.nan_to_num(expected))).min(axis=1)
    return xp.where(least < least_information(point, dispersion, count), batch.repeats(), 0).sum()


def least_information(point: Iterate, dispersion: Any, count: Any) -> Any:
    """A row with less information than this has none in the limit, where the solver stops short."""
    eps, xp = epsilon(point.gamma), backend_of(count).xp
    return xp.maximum(eps**0.5, 4 * eps**0.75 * xp.sqrt(count)) * dispersion
