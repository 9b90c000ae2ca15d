"""The numbers of a `Fit`: from an optimum, or from the direct path for one response or a stack."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._sources import Source
from jexpfam.glm._inference import _covariance, _measures
from jexpfam.glm._inference._estimates import Internals
from jexpfam.glm._inference._identification import GROWTH, divergent_parameters
from jexpfam.glm._responses._calculus import Measures
from jexpfam.glm._solving._direct import Found, Problem
from jexpfam.glm._solving._frame import predictor
from jexpfam.glm._solving._iterate import Iterate
from jexpfam.glm._solving._objective import Objective, Specification, attach_derivatives
from jexpfam.glm._solving._solver import Optimum
from jexpfam.glm._solving._survey import Totals
from jexpfam.numerics._backend import HOST, nan_where_it_fails, solve_definite
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._static import bind

# The share of a column's information below which a pivot is mostly rounding.
_LOST = 1e-14


class Described(NamedTuple):
    """The arrays that a `Fit` has, by field, and whether another basis might do better."""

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
    measured = _measures.measure(objective, totals, point, optimum.loss)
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
            is_checked = (status == Status.CONVERGED.value) & ~penalty.selects()
            status = xp.where(is_checked & inverse.is_spoiled, np.int32(Status.MAX_STEPS), status)

    aliased = coefficients.free & ~point.coefficients(optimum.free)
    if not spec.mixes_columns:
        # A basis that only rescales marks just constant columns as aliased. If such a column is
        # penalised, 0 is its true estimate.
        aliased &= ~restrained

    num_held = optimum.free[size:].sum(dtype=count.dtype)
    fields = _measures.criteria(likelihood, measured, count, rank, num_held)
    fields["params"] = coefficients.to_params(point.beta)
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
            slopes = likelihood._auxiliary.slopes(likelihood._args[-1])
            errors = xp.where(known, errors * slopes, np.nan)
            fields["auxiliary_std_errors"] = errors.reshape(fields["auxiliary"].shape)

    route = xp.int32(2 * (backend is not HOST) + (point.basis.kind == "lazy"))
    # Later calls pass raw rows, as an exact basis expects. Every route must return the same kind.
    point = point.replace(basis=point.basis.replace(kind="exact"))
    internals = Internals(point, objective.free, covariance, clusters, penalty, route)
    return Described(fields, internals, optimum.ill_conditioned)


def describe_direct(
    problem: Problem, spec: Specification, found: Found, null: Any
) -> tuple[Described, Any]:
    """What `describe` gives for fits that converged or ran off, and which of them are certified."""
    (zero, _, _, free, ridge), coefficients = problem.frame, spec.coefficients
    weight, count, lead = problem.totals.weight, problem.totals.observations, found.num_steps.shape
    measured, rank = _measure_direct(problem, found, null), free.sum()
    divergent = _divergent(problem, found)
    runs_off = divergent.any(axis=-1)
    is_certified = (found.is_certified | runs_off) & ~measured.is_on_limit
    if spec.cov_type is not None or ridge is not None:
        share = np.full(lead, 1.0 * (spec.cov_type != "observed"))
        root = _inverse_root(problem.terms(found.vectors, share, free).hessian, free)
        is_certified &= np.isfinite(root).all(axis=(-2, -1))
        if ridge is not None:
            rank = rank - weight * (root * (ridge @ root)).sum(axis=(-2, -1))

    fields = _measures.criteria(problem.batch.likelihood, measured, count, rank)
    aliased: Any = coefficients.free & ~zero.coefficients(free)
    index, shape = coefficients.flat_index, (*lead, *coefficients.params_shape)
    beta = zero.rows_for_beta(found.vectors[..., None])[..., 0]
    fields |= {
        "params": np.where(index < 0, 0, beta[..., index]).reshape(shape),
        "divergent": (divergent[..., index] & (index >= 0)).reshape(shape),
        "status": np.int32(np.where(runs_off, Status.BOUNDARY.value, Status.CONVERGED.value)),
        "num_observations": count,
        "num_steps": found.num_steps,
    }
    covariance = None
    if spec.cov_type is not None:
        dispersion, missing = fields["dispersion"][..., None, None], aliased.ravel() | divergent
        of_beta = np.where(missing[..., None], np.nan, zero.rows_for_beta(root))
        fields["covariance"] = coefficients.covariance_of_params(dispersion * of_beta @ of_beta.mT)
        covariance = dispersion * root @ root.mT

    flags = {
        "aliased": coefficients.to_params(aliased, padding=False),
        "is_penalized": spec.penalty.restrained(coefficients.shape).any(),
    }
    shared: Any = flags, zero.basis, free, spec.penalty, np.int32(0), np.False_
    if lead:
        shared = jax.tree.map(lambda v: np.broadcast_to(v, lead + np.shape(v)), shared)
    flags, basis, free, penalty, route, ill_conditioned = shared
    point = Iterate(basis, found.vectors.reshape(*lead, *coefficients.shape))
    if covariance is not None and np.count_nonzero(chosen := runs_off & is_certified):
        # Huge variances would round the finite ones away, so these fits get a basis of their own.
        point = _whitened(point, chosen, root[chosen])
        covariance[chosen] = dispersion[chosen] * np.diag(problem.frame.free)
    internals = Internals(point, free, covariance, None, penalty, route)
    return Described(fields | flags, internals, ill_conditioned), is_certified


def _inverse_root(hessian: Any, free: Any) -> Any:
    return nan_where_it_fails(np.linalg.inv, HOST.cholesky(hessian).mT) * free


def _whitened(point: Iterate, chosen: Any, roots: Any) -> Iterate:
    """The `chosen` fits in bases in which their information is the identity."""
    transform, gamma = np.array(point.basis.transform), np.array(point.gamma)
    transform[chosen] = transform[chosen] @ roots
    is_held = ~roots.any(axis=-1, keepdims=True)
    gamma[chosen] = np.linalg.solve(roots + is_held * np.eye(roots.shape[-1]), gamma[chosen])
    return point.replace(basis=point.basis.replace(transform=transform), gamma=gamma)


def _divergent(problem: Problem, found: Found) -> Any:
    """The entries of `beta` whose variance still grows, in fits whose gains have faded.

    Fits with a penalty or several predictors are left to the safe path.
    """
    zero, _, _, free, ridge = problem.frame
    if ridge is not None or zero.gamma.shape[1] > 1 or not np.count_nonzero(found.has_faded):
        return np.zeros(found.vectors.shape, bool)
    observed = np.zeros(found.num_steps.shape)
    at = problem.terms(found.vectors, observed, free)
    step, _ = solve_definite(at.hessian, -at.gradient)
    hessians = at.hessian, problem.terms(found.vectors + step, observed, free).hessian
    roots = [_inverse_root(hessian, free) for hessian in hessians]
    before, after = ((zero.rows_for_beta(root) ** 2).sum(axis=-1) for root in roots)
    inflation = (roots[1] ** 2).sum(axis=-1) * hessians[1].diagonal(0, -2, -1)
    is_resolved = found.has_faded & (inflation * _LOST < 1).all(axis=-1)
    return is_resolved[..., None] & free & (after > GROWTH * before)


def _summed_measures(batch: Batch, vectors: Array, with_deviance: bool) -> Measures:
    rows = _measures.measures_at(batch, predictor(batch, vectors), vectors[..., 0], with_deviance)
    # Fused into their sums, these terms are slower to compile and to run.
    return _measures.sum_measures(batch, batch.backend.unfused(rows))


def _measure_direct(problem: Problem, found: Found, null: Any) -> _measures.Measured:
    batch, likelihood, count = problem.batch, problem.batch.likelihood, problem.totals.observations
    if (has_deviance := likelihood._has_deviance) is None:
        has_deviance = bool(problem.total(_measures.first_row_has_deviance).value)
    sums = functools.partial(problem.total, bind(_summed_measures, with_deviance=has_deviance))
    fitted, null_deviance = sums(found.vectors), count * np.nan
    if has_deviance:
        if problem.frame.free[0]:
            null_deviance = _measures.null_deviance_from_losses(batch, problem.totals, fitted)
        if ((found.is_certified | found.has_faded) & np.isnan(null_deviance)).any():
            null_deviance = sums(null).deviance
    return _measures.as_measured(likelihood, fitted, null_deviance, count, problem.total)
