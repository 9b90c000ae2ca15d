"""The routes from rows to one fit. A fast one hands over whatever it cannot certify."""

import math
from typing import Any

import jax
import numpy as np

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._coefficients import CoefficientMap
from jexpfam.glm._data._layouts import Dense, Design
from jexpfam.glm._data._running import OnHost, Runner, for_fitting, runner_for
from jexpfam.glm._data._sources import Source
from jexpfam.glm._data._structured import Coded
from jexpfam.glm._inference._statistics import Described, describe, describe_direct
from jexpfam.glm._solving._direct import Patience, Problem
from jexpfam.glm._solving._frame import Frame
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._shortcut import has_shortcut, try_shortcut
from jexpfam.glm._solving._solver import solve
from jexpfam.glm._solving._survey import Totals, survey
from jexpfam.numerics._sizes import MAX_EXPANDED_COLUMNS, MAX_EXPANDED_ENTRIES, MAX_OUTER_PRODUCTS
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._lanes import compute_in_blocks


def fit_batch(batch: Batch, spec: Specification, directly: bool = True) -> tuple[Runner, Described]:
    """Fit one response, on the host or traced, whichever the data call for."""
    spec = spec.replace(differentiable=not is_eager(batch, spec))
    # Dense columns are aliased from left to right, which is wrong if a formula orders them anew.
    may_expand = spec.mixes_columns and spec.coefficients.order is None
    run = runner_for(batch, spec, prepare=conditioned if may_expand else for_fitting)
    directly = directly and isinstance(run, OnHost) and is_plain(batch, spec)
    if has_shortcut(run.batch, spec):
        described = _from_a_sample(run, spec)
    elif directly and (found := run(_fit_directly, spec)):
        return run, found
    else:
        described = run(fit_safely, spec)
    if isinstance(run, OnHost) and may_expand and _needs_dense_columns(run.batch, described):
        described = run(_fit_expanded, spec)
    return run, described


def _fit_directly(source: Source, spec: Specification) -> Described | None:
    """One fit; `None` unless it is certified."""
    batch = source.whole()
    frame = Frame.of(batch, spec, for_many=False)
    # Dense columns are aliased from left to right, which is wrong if a formula orders them anew.
    if spec.coefficients.order is not None and frame.zero.basis.aliased[1:].any():
        return None
    problem = Problem(batch.replace(design=frame.design), frame)
    found, null = problem.solve(spec, Patience())
    if not found.is_certified:
        return None
    described, is_certified = describe_direct(problem, spec, found, null)
    return described if is_certified else None


def fit_safely(source: Source, spec: Specification, totals: Totals | None = None) -> Described:
    """Solve with every safeguard, and describe the optimum."""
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
    """Whether there are factors or sparse columns, and memory to make them dense."""
    design = batch.design
    return design._num_dense < design.shape[1] and math.prod(design.shape) <= MAX_EXPANDED_ENTRIES


def conditioned(batch: Batch) -> Batch:
    """In float32, make a few indicator or sparse columns dense, so a basis can condition them."""
    is_narrow = batch.design.shape[1] <= MAX_EXPANDED_COLUMNS
    if batch.y.real.dtype == np.float32 and is_narrow and _can_expand(batch):
        batch = batch.replace(design=batch.design._expanded())
    return for_fitting(batch)


def is_small(batch: Batch, spec: Specification) -> bool:
    """Whether the outer products of all rows would fit in memory."""
    return batch.design.shape[0] * math.prod(spec.coefficients.shape) ** 2 <= 2 * MAX_OUTER_PRODUCTS


def is_plain(batch: Batch, spec: Specification) -> bool:
    """Whether the direct path has all that the fit asks for."""
    is_smooth = spec.mixes_columns and spec.penalty.is_convex and not batch.likelihood._auxiliary
    return is_smooth and spec.cov_type in (None, "model", "observed") and is_small(batch, spec)


def _from_a_sample(run: Runner, spec: Specification) -> Described:
    totals = run(survey)
    optimum = run(try_shortcut, spec, totals)
    routes = lambda: run(describe, spec, totals, optimum), lambda: run(fit_safely, spec, totals)
    if is_concrete(optimum.status):
        return routes[int(optimum.status) != Status.CONVERGED]()  # the other is never compiled
    return jax.lax.cond(optimum.status == Status.CONVERGED.value, *routes)


def _needs_dense_columns(batch: Batch, described: Described) -> bool:
    """Whether a Gram matrix of the raw columns may have cost the fit its digits, or a column."""
    if not _can_expand(batch):
        return False
    status, aliased = described.fields["status"], described.fields["aliased"]
    is_doubtful = described.ill_conditioned and status in (Status.CONVERGED, Status.MAX_STEPS)
    return bool(is_doubtful or (not batch.design._can_sample and aliased.any()))


def with_dense_columns(batch: Batch) -> Batch:
    return batch.replace(design=batch.design._rows(slice(None))._expanded())


def _fit_expanded(source: Source, spec: Specification) -> Described:
    return fit_safely(source.of(with_dense_columns(source.batch)), spec)


def fit_without(batch: Batch, coefficients: CoefficientMap, mask: Any) -> tuple[Runner, Described]:
    """The fit, with no penalty, that lacks the columns of the `params` that `mask` marks."""
    keep = np.ones(coefficients.shape[0], bool)
    keep[coefficients.flat_index[np.ravel(mask)] // coefficients.shape[1]] = False
    groups, design = coefficients.column_groups()[keep], _only(batch.design, keep[1:])
    widths = tuple(int(np.sum(groups == k)) for k in range(len(coefficients.widths)))
    # A model needs a column, so give it one of zeros.
    if not design.shape[1] and not coefficients.intercept:
        design, widths = Dense(np.zeros((len(batch.y), 1))), (1,)  # type: ignore[arg-type]
    smaller = CoefficientMap(coefficients.intercept, widths, coefficients.predictor_shape)
    return fit_batch(batch.replace(design=design), Specification(smaller))


def _only(design: Design, keep: np.ndarray) -> Design:
    """Some of the columns. Factors stay codes, and a level that is left out joins the first."""
    if not isinstance(design, Coded):
        return Dense(design._expanded()._dense()[:, keep])
    dense, *parts = np.split(keep, np.cumsum([design._num_dense, *np.add(design.levels, -1)])[:-1])
    columns = Dense(design._dense()[:, dense])
    factors = [
        (np.append(0, part.cumsum() * part)[codes], 1 + int(part.sum()))
        for codes, part in zip(design.codes, parts, strict=True)
        if part.any()
    ]
    return Coded(columns, *zip(*factors, strict=True)) if factors else columns
