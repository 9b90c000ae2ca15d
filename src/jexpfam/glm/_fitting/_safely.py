"""The whole fit on the safe path."""

import math
from typing import Any

import numpy as np

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._running import for_fitting
from jexpfam.glm._data._sources import Source
from jexpfam.glm._inference._statistics import Described, describe
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._solver import solve
from jexpfam.glm._solving._survey import Totals, survey
from jexpfam.numerics._sizes import MAX_EXPANDED_COLUMNS, MAX_EXPANDED_ENTRIES
from jexpfam.numerics.tracing._lanes import compute_in_blocks


def fit_safely(source: Source, spec: Specification, totals: Totals | None = None) -> Described:
    """The whole fit on the safe path."""
    totals, still = totals or survey(source), source.backend.stop_gradient
    arguments: Any = source.frozen(), *still((spec, totals))
    if spec.differentiable and not spec.shares_basis:
        # Under `vmap`, a few fits at a time keep their rows in the cache from step to step. The
        # blocks are larger than for one pass, since each step has many small kernels to amortise.
        entries = len(source.batch.y) * (1 + source.batch.design._num_dense)
        optimum = compute_in_blocks(lambda: solve(*arguments), entries // 2)
    else:
        optimum = solve(*arguments)
    return describe(source, spec, totals, still(optimum))


def can_expand(batch: Batch) -> bool:
    """Whether there are factors or sparse columns, and memory to make them dense."""
    design = batch.design
    return design._num_dense < design.shape[1] and math.prod(design.shape) <= MAX_EXPANDED_ENTRIES


def conditioned(batch: Batch) -> Batch:
    """In float32, make a few indicator or sparse columns dense, so a basis can condition them."""
    is_narrow = batch.design.shape[1] <= MAX_EXPANDED_COLUMNS
    if batch.y.real.dtype == np.float32 and is_narrow and can_expand(batch):
        batch = batch.replace(design=batch.design._expanded())
    return for_fitting(batch)
