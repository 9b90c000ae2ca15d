"""The routes from rows to a fit. A fast one falls back on the safe one if its checks fail."""

import math
from typing import Any

import jax
import numpy as np

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._running import OnHost, Runner, for_fitting, runner_for
from jexpfam.glm._data._sources import Source
from jexpfam.glm._inference._statistics import Described, describe
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._shortcut import has_shortcut, try_shortcut
from jexpfam.glm._solving._solver import Totals, solve, survey
from jexpfam.numerics._sizes import MAX_EXPANDED_COLUMNS, MAX_EXPANDED_ENTRIES
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._lanes import compute_in_blocks


def fit_batch(batch: Batch, spec: Specification) -> tuple[Runner, Described]:
    """Fit on the host or traced, whichever the data call for."""
    spec = spec.replace(differentiable=not is_eager(batch, spec))
    # Dense columns are aliased from left to right, which is wrong if a formula orders them anew.
    may_expand = spec.mixes_columns and spec.coefficients.order is None
    run = runner_for(batch, spec, prepare=conditioned if may_expand else for_fitting)
    described = _fit_by_size(run, spec)
    if isinstance(run, OnHost) and may_expand and _needs_dense_columns(run.batch, described):
        described = run(_fit_expanded, spec)
    return run, described


def _fit_by_size(run: Runner, spec: Specification) -> Described:
    """Try the fast path if there are many rows, and else take the safe one."""
    if not has_shortcut(run.batch, spec):
        return run(fit_safely, spec)
    totals = run(survey)
    optimum = run(try_shortcut, spec, totals)
    routes = lambda: run(describe, spec, totals, optimum), lambda: run(fit_safely, spec, totals)
    if is_concrete(optimum.status):
        return routes[int(optimum.status) != Status.CONVERGED]()  # the other is never compiled
    return jax.lax.cond(optimum.status == Status.CONVERGED.value, *routes)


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


def _can_expand(batch: Batch) -> bool:
    design = batch.design
    return design._num_dense < design.shape[1] and math.prod(design.shape) <= MAX_EXPANDED_ENTRIES


def conditioned(batch: Batch) -> Batch:
    """In float32, make a few indicator or sparse columns dense, so a basis can condition them."""
    is_narrow = batch.design.shape[1] <= MAX_EXPANDED_COLUMNS
    if batch.y.real.dtype == np.float32 and is_narrow and _can_expand(batch):
        batch = batch.replace(design=batch.design._expanded())
    return for_fitting(batch)


def _needs_dense_columns(batch: Batch, described: Described) -> bool:
    """Whether a Gram matrix of the raw columns may have cost the fit its digits, or a column."""
    if not _can_expand(batch):
        return False
    status, aliased = described.fields["status"], described.fields["aliased"]
    is_doubtful = described.ill_conditioned and status in (Status.CONVERGED, Status.MAX_STEPS)
    return bool(is_doubtful or (not batch.design._can_sample and aliased.any()))


def _fit_expanded(source: Source, spec: Specification) -> Described:
    batch = source.whole()
    return fit_safely(source.of(batch.replace(design=batch.design._expanded())), spec)
