"""The first pass of a fit: are the rows valid, and where should the search start?"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._sources import Source
from jexpfam.glm._responses._calculus import observed, start
from jexpfam.glm._responses._likelihood import Likelihood
from jexpfam.glm._responses._row import Start
from jexpfam.numerics._backend import HOST, backend_of
from jexpfam.numerics._sizes import MIN_SAMPLE_ROWS
from jexpfam.numerics.tracing._static import bind


class Totals(NamedTuple):
    """Sums over the rows that do not involve `X`, and the start that follows from them."""

    weight: Array
    observations: Array  # the sum of frequencies over the rows of nonzero weight
    is_valid: Array
    start: Start
    tally: Batch | None = None  # each value of `y` once, for many rows of small counts


def first_auxiliary(likelihood: Likelihood, like: Array) -> Array | None:
    """Where the auxiliary parameters start, if there are any."""
    candidates = likelihood._auxiliary.candidates
    return backend_of(like).xp.asarray(candidates[0], like.real.dtype) if candidates else None


def survey(source: Source) -> Totals:
    """One pass over everything but the design."""
    batch, is_host = source.batch, source.backend is HOST
    is_small = len(batch.y) < MIN_SAMPLE_ROWS
    tally = _tally(source) if is_host and not is_small else None
    if tally is not None and batch.row_weights is None and batch.offset is None:
        sums = row_totals(tally)
    else:
        sums = source.total(row_totals, light=True)
    # With the slopes, a small fit reuses what the direct path compiled.
    return totals_from(batch, sums, with_slopes=is_host and is_small)._replace(tally=tally)


def _tally(source: Source) -> Batch | None:
    """The counts up to 255, each with the weight of its rows; `None` if `y` holds anything else."""
    batch, counts = source.batch, HOST.xp.arange(256.0)

    def of_block(rows: Any) -> tuple[Any, Any]:
        codes = rows.y.real.astype(np.uint8)
        return np.bincount(codes, rows.row_weights, len(counts)), np.count_nonzero(codes != rows.y)

    if batch.y.ndim > 1 or any(batch.likelihood._per_row) or batch.y[0] not in counts:
        return None
    frequencies, num_others = source.total(of_block)
    tally = Batch(batch.likelihood, batch.design, counts, frequencies=1.0 * frequencies)
    return None if num_others else tally


def totals_from(batch: Batch, sums: tuple[Array, ...], with_slopes: bool) -> Totals:
    """From the `row_totals` of all rows."""
    (weight, count, bad, statistic, *args), batch = sums, _unfitted(batch)
    xp, likelihood = batch.backend.xp, batch.likelihood
    has_weight = (weight > 0) & xp.isfinite(weight)
    is_valid = (bad == 0) & has_weight & likelihood._auxiliary.can_fit(statistic)
    for faults in (~xp.isfinite(statistic), *map(xp.isnan, args)):
        is_valid &= ~faults.reshape(-1, *weight.shape).any(axis=0)
    for arg, per_row in zip(likelihood._args, likelihood._per_row, strict=True):
        is_valid &= per_row or ~xp.isnan(arg).any()
    mean, *args = (v / weight[(None,) * (v.ndim - weight.ndim)] for v in (statistic, *args))
    found = batch.once(bind(start, with_slopes=with_slopes), mean, args)
    return Totals(weight, count, is_valid, found)


def row_totals(batch: Batch) -> tuple[Array, ...]:
    """The sums of the weights, observations, invalid rows, statistics and per-row `args`."""
    batch = _unfitted(batch)
    xp, weights, likelihood = batch.backend.xp, batch.weights_or_ones(), batch.likelihood
    (valid, statistic), used = batch.map_rows(observed), weights != 0
    if batch.offset is not None:
        valid = valid & xp.isfinite(batch.offset).all(axis=1)
    bad = used & ~valid
    for given in (batch.weights, batch.frequencies):
        if given is not None:
            bad |= ~(given >= 0)
    own = itertools.compress(likelihood._args, likelihood._per_row)
    args = [xp.moveaxis(arg, 0, -1) for arg in own]
    args = [xp.where(xp.broadcast_to(used, arg.shape), arg, 0) for arg in args]
    # The first two do not depend on `y`. Summed apart, they stay unbatched under `vmap` over it.
    counts = map(batch.add_up, (weights, batch.repeats(), bad.astype(weights.dtype)))
    return *counts, *batch.sum(statistic, *args)


def is_pooled(batch: Batch, totals: Totals) -> bool:
    """Whether the best intercept alone is `totals.start.pooled`."""
    are_alike = batch.offset is None and not any(batch.likelihood._per_row)
    return are_alike and totals.start.pooled is not None and not batch.likelihood._auxiliary


def _unfitted(batch: Batch) -> Batch:
    return batch.with_auxiliary(first_auxiliary(batch.likelihood, batch.y))
