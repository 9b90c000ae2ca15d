"""The one place that chooses a fit's route. A fast one hands over whatever it cannot certify."""

import dataclasses
import math

import jax
import numpy as np

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._running import (
    OnHost,
    Runner,
    for_fitting,
    is_on_host,
    on_host,
    runner_for,
    to_host,
)
from jexpfam.glm._data._sources import Source
from jexpfam.glm._data._stack import member, select
from jexpfam.glm._fitting._directly import fit_directly, fit_many_directly
from jexpfam.glm._fitting._many_traced import fit_traced
from jexpfam.glm._fitting._safely import can_expand, conditioned, fit_safely
from jexpfam.glm._inference._statistics import Described, describe
from jexpfam.glm._solving._objective import Specification
from jexpfam.glm._solving._shortcut import has_shortcut, try_shortcut
from jexpfam.glm._solving._survey import survey
from jexpfam.numerics._backend import host_precision
from jexpfam.numerics._sizes import MAX_FITS_IN_TURN, MAX_OUTER_PRODUCTS
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager


def fit_batch(batch: Batch, spec: Specification, directly: bool = True) -> tuple[Runner, Described]:
    """Fit one response, on the host or traced, whichever the data call for."""
    spec = spec.replace(differentiable=not is_eager(batch, spec))
    # Dense columns are aliased from left to right, which is wrong if a formula orders them anew.
    may_expand = spec.mixes_columns and spec.coefficients.order is None
    run = runner_for(batch, spec, prepare=conditioned if may_expand else for_fitting)
    directly = directly and isinstance(run, OnHost) and _is_plain(batch, spec)
    if has_shortcut(run.batch, spec):
        described = _from_a_sample(run, spec)
    elif directly and (found := run(fit_directly, spec)):
        return run, found
    else:
        described = run(fit_safely, spec)
    if isinstance(run, OnHost) and may_expand and _needs_dense_columns(run.batch, described):
        described = run(_fit_expanded, spec)
    return run, described


def fit_responses(many: Batch, spec: Specification) -> Described:
    """Fit many responses on one design."""
    if not is_on_host(many, spec) or jax.default_backend() != "cpu":
        return fit_traced(many, spec)
    with host_precision():
        many, spec = on_host(many), to_host(spec)
        if not _is_plain(many, spec):
            return _each_safely(many, spec)
        many = _with_dense_columns(many)
        fits, is_certified = fit_many_directly(many, spec)
        if (rest := np.flatnonzero(~is_certified)).size:
            again = _each_safely(select(many, rest), spec)
            for old, new in zip(*map(jax.tree.leaves, (fits, again)), strict=True):
                old[rest] = new
        return fits


def _is_small(batch: Batch, spec: Specification) -> bool:
    """Whether the outer products of all rows would fit in memory."""
    return batch.design.shape[0] * math.prod(spec.coefficients.shape) ** 2 <= 2 * MAX_OUTER_PRODUCTS


def _is_plain(batch: Batch, spec: Specification) -> bool:
    """Whether the direct path has all that the fit asks for."""
    is_smooth = spec.mixes_columns and spec.penalty.is_convex and not batch.likelihood._auxiliary
    return is_smooth and spec.cov_type in (None, "model", "observed") and _is_small(batch, spec)


def _from_a_sample(run: Runner, spec: Specification) -> Described:
    totals = run(survey)
    optimum = run(try_shortcut, spec, totals)
    routes = lambda: run(describe, spec, totals, optimum), lambda: run(fit_safely, spec, totals)
    if is_concrete(optimum.status):
        return routes[int(optimum.status) != Status.CONVERGED]()  # the other is never compiled
    return jax.lax.cond(optimum.status == Status.CONVERGED.value, *routes)


def _each_safely(many: Batch, spec: Specification) -> Described:
    """In turn; or in one traced program, if so many small fits would take longer than compiling."""
    if len(many.y) > MAX_FITS_IN_TURN and _is_small(many, spec):
        fits = jax.device_get(fit_traced(_with_dense_columns(many), spec))
        internals = dataclasses.replace(fits.internals, route=np.zeros_like(fits.internals.route))
        return fits._replace(internals=internals)  # in float64 and NumPy's, it counts as the host's
    fits = [fit_batch(member(many, i), spec, directly=False)[1] for i in range(len(many.y))]
    # Some may have had their factors expanded.
    num_dense = max(len(fit.internals.point.basis.centre) for fit in fits)

    def widened(fit: Described) -> Described:
        point = fit.internals.point
        point = point.replace(basis=point.basis.widened(num_dense))
        return fit._replace(internals=dataclasses.replace(fit.internals, point=point))

    return jax.tree.map(lambda *values: np.stack(values), *map(widened, fits))


def _needs_dense_columns(batch: Batch, described: Described) -> bool:
    """Whether a Gram matrix of the raw columns may have cost the fit its digits, or a column."""
    if not can_expand(batch):
        return False
    status, aliased = described.fields["status"], described.fields["aliased"]
    is_doubtful = described.ill_conditioned and status in (Status.CONVERGED, Status.MAX_STEPS)
    return bool(is_doubtful or (not batch.design._can_sample and aliased.any()))


def _with_dense_columns(batch: Batch) -> Batch:
    return batch.replace(design=batch.design._rows(slice(None))._expanded())


def _fit_expanded(source: Source, spec: Specification) -> Described:
    return fit_safely(source.of(_with_dense_columns(source.batch)), spec)
