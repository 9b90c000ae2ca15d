"""From an optimum to the numbers of a `Fit`."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jexpfam.glm._data._sources import Source
from jexpfam.glm._inference import _covariance
from jexpfam.glm._inference._estimates import Internals
from jexpfam.glm._inference._identification import divergent_parameters
from jexpfam.glm._inference._measures import criteria, measure
from jexpfam.glm._solving._objective import Objective, Specification, attach_derivatives
from jexpfam.glm._solving._solver import Optimum
from jexpfam.glm._solving._survey import Totals
from jexpfam.numerics._backend import HOST
from jexpfam.numerics.solvers._status import Status


class Described(NamedTuple):
    """The arrays of a `Fit`, by field, and whether another basis might do better."""

    fields: dict[str, Any]
    internals: Internals
    ill_conditioned: Array


def describe(source: Source, spec: Specification, totals: Totals, optimum: Optimum) -> Described:
    """Compute every field of the fit, differentiably if `spec` asks for that."""
    backend, likelihood, coefficients = source.backend, source.batch.likelihood, spec.coefficients
    xp, count, penalty = backend.xp, totals.observations, spec.penalty
    objective = Objective(source, spec, totals.weight, optimum.free)
    point = attach_derivatives(objective, optimum.point)
    point = point.replace(holds_auxiliary=likelihood._auxiliary.is_held)
    size = len(point.vector)
    objective = objective._replace(free=penalty.active(point, optimum.free[:size]))
    measured = measure(objective, totals, point, optimum.loss)
    ends_on_limit = (optimum.status == Status.CONVERGED.value) & measured.is_on_limit
    status = xp.where(ends_on_limit, np.int32(Status.BOUNDARY), optimum.status)
    runs_off = (status == Status.BOUNDARY.value) & ~measured.is_on_limit
    divergent = divergent_parameters(likelihood, optimum, runs_off)

    rank, restrained = objective.free.sum(dtype=count.dtype), penalty.restrained(coefficients.shape)
    if not coefficients.is_wide and (spec.cov_type is not None or penalty.l2 is not None):
        observed = spec.cov_type == "observed"
        inverse = _covariance.invert_information(objective, point, divergent.any(), observed)
        rank = rank if penalty.l2 is None else inverse.effective_rank
        if spec.cov_type is not None:
            is_spoiled = (
                inverse.is_spoiled & (status == Status.CONVERGED.value) & ~penalty.selects()
            )
            status = xp.where(is_spoiled, np.int32(Status.MAX_STEPS), status)

    aliased = coefficients.free & ~point.coefficients(optimum.free)
    if not spec.mixes_columns:
        # A basis that only rescales marks just constant columns as aliased. If such a column is
        # penalised, 0 is its true estimate.
        aliased &= ~restrained

    num_held = optimum.free[size:].sum(dtype=count.dtype)
    fields = criteria(likelihood, measured, count, rank, num_held)
    fields |= {"params": coefficients.to_params(point.beta), "auxiliary": None}
    dispersion = fields["dispersion"]
    if point.auxiliary is not None:
        likelihood = point.fitted(likelihood)
        fields["auxiliary"] = likelihood._args[-1]
    has_answer = (status != Status.INVALID_DATA.value) & (status != Status.NON_FINITE.value)
    fields = backend.nan_unless(has_answer, fields) | {
        "aliased": coefficients.to_params(aliased & has_answer, padding=False),
        "divergent": coefficients.to_params(point.coefficients(divergent), padding=False),
        "num_observations": count,
        "is_penalized": xp.asarray(restrained.any()),
        "status": status,
        "num_steps": optimum.num_steps,
        "covariance": None,
        "auxiliary_std_errors": None,
    }

    covariance = clusters = None
    if spec.cov_type is not None:
        parts = objective, point, inverse.root, dispersion, count, rank
        filling, clusters = _covariance.sandwich_filling(*parts)
        holds = ((status == Status.CONVERGED.value) | divergent.any()) & ~penalty.selects()
        covariance = xp.where(holds, _covariance.sandwich(inverse.root, filling), np.nan)
        missing = (aliased | point.coefficients(divergent)).ravel()
        # Transform the root, and not `covariance`, in which the rounding of divergent coefficients'
        # huge variances would spoil the others.
        of_beta = _covariance.sandwich(point.rows_for_beta(inverse.root), filling)
        of_beta = xp.where(missing[None] | missing[:, None] | ~holds, np.nan, of_beta)
        fields["covariance"] = coefficients.covariance_of_params(of_beta)
        if point.auxiliary is not None:
            known = holds & (optimum.free & ~divergent)[point.gamma.size :]
            errors = _covariance.auxiliary_errors(objective, point, inverse.root, filling)
            errors = xp.where(
                known, errors * likelihood._auxiliary.slopes(likelihood._args[-1]), np.nan
            )
            fields["auxiliary_std_errors"] = errors.reshape(fields["auxiliary"].shape)

    route = xp.int32(2 * (backend is not HOST) + (point.basis.kind == "lazy"))
    # Later calls pass raw rows, as an exact basis expects. Every route must return the same kind.
    point = point.replace(basis=point.basis.replace(kind="exact"))
    internals = Internals(point, objective.free, covariance, clusters, penalty, route)
    return Described(fields, internals, optimum.ill_conditioned)
