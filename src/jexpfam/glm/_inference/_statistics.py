"""From an optimum to a `Fit`: deviances, likelihood, dispersion and covariance."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.glm._data._batch import Batch, Source, per_row_args
from jexpfam.glm._data._model import Model
from jexpfam.glm._inference._covariance import covariance_in_basis, inverse_root
from jexpfam.glm._inference._result import Fit, Internals
from jexpfam.glm._responses import _row
from jexpfam.glm._responses._response import Response, with_response_args
from jexpfam.glm._solving._basis import null_basis
from jexpfam.glm._solving._objective import Objective, Point
from jexpfam.glm._solving._sensitivity import attach_derivatives, frozen
from jexpfam.glm._solving._solver import Optimum, solve_null
from jexpfam.glm._solving._start import Census, pooled_predictor
from jexpfam.numerics._arrays import nan_unless
from jexpfam.numerics._status import Status


class _Sums(NamedTuple):
    deviance: Array
    null_deviance: Array
    pearson: Array
    log_likelihood: Array
    rows_on_limit: Array


def describe(source: Source, model: Model, census: Census, optimum: Optimum) -> Fit:
    """Compute every field of the fit, differentiably if the model asks for that."""
    response, layout, count = source.example.response, model.layout, census.observations
    recipe, nan = response._recipe, jnp.full_like(count, jnp.nan)
    objective = Objective(source, model, census.weight, optimum.free)
    point = attach_derivatives(objective, optimum.point)
    has_deviance = _has_deviance(source, census)
    null = None if recipe.has_deviance is False else _null_point(objective, census, point.arg)
    sums = source.total(
        _sums,
        point,
        null,
        has_deviance,
    )

    status = optimum.status
    status = jnp.where(
        (status == Status.CONVERGED) & (sums.rows_on_limit > 0), Status.BOUNDARY.value, status
    )
    converged = status == Status.CONVERGED
    has_answer = (status != Status.INVALID_DATA) & (status != Status.NON_FINITE)

    beta, lassoed = point.basis.expand(point.gamma), _is_active(model.l1)
    is_penalized = lassoed | _is_active(model.l2)
    if model.l1 is not None:
        objective = dataclasses.replace(
            objective, free=objective.free & ((beta != 0) | (model.l1 == 0))
        )
    rank = jnp.sum(objective.free, dtype=count.dtype)
    if not model.is_wide and (model.cov_type is not None or model.l2 is not None):
        root, effective_rank = inverse_root(objective, point, model.cov_type == "observed")
        rank = jnp.where(_is_active(model.l2), effective_rank, rank)

    dispersion, log_likelihood = jnp.ones_like(count), sums.log_likelihood
    if response.estimate_dispersion:
        spare = count * layout.num_predictors - rank
        dispersion = jnp.where(spare > 0, sums.pearson / jnp.where(spare > 0, spare, 1), nan)
    if recipe.saturated_log_density is not None:
        # As in R, the likelihood is taken at the dispersion deviance / n.
        peaks = source.total(_saturated_log_likelihood, sums.deviance / count, light=True)
        log_likelihood = jnp.where(sums.deviance > 0, peaks - count / 2, jnp.inf)
    num_params = rank + response.estimate_dispersion
    if point.arg is not None:
        num_params += jnp.isfinite(point.arg)
        response = with_response_args(response, [point.arg])

    unidentified = layout.free() & ~optimum.free
    for penalty in (model.l1, model.l2):
        if penalty is not None and not model.mixes_columns:
            # There only constant columns are held, and a penalty sets theirs to zero anyway.
            unidentified &= penalty == 0
    covariance = basis_covariance = None
    if model.cov_type is not None:
        basis_covariance = covariance_in_basis(objective, point, root, dispersion, count, rank)
        basis_covariance = jnp.where(converged & ~lassoed, basis_covariance, jnp.nan)
        covariance = layout.covariance_of_params(_expand(point, basis_covariance, unidentified))

    deviances = jnp.where(has_deviance, jnp.stack([sums.deviance, sums.null_deviance]), jnp.nan)
    numbers = {
        "params": layout.to_params(beta),
        "deviance": deviances[0],
        "null_deviance": deviances[1],
        "log_likelihood": log_likelihood,
        "aic": 2 * num_params - 2 * log_likelihood,
        "bic": jnp.log(count) * num_params - 2 * log_likelihood,
        "dispersion": dispersion,
        "df_residual": count - rank,
        "auxiliary": point.arg,
    }
    return Fit(
        **nan_unless(has_answer, numbers),
        response=response,
        covariance=covariance,
        aliased=layout.to_params(unidentified & has_answer, padding=False),
        num_observations=count,
        is_penalized=is_penalized,
        status=status,
        num_steps=optimum.num_steps,
        cov_type=model.cov_type,
        _internals=Internals(
            # Later users have the raw rows, and all routes then give one pytree.
            point.with_basis_kind("exact"),
            objective.free,
            basis_covariance,
            model.l2,
            layout,
            source.example.offset is not None,
            model.firth,
        ),
    )


def _is_active(penalty: Array | None) -> Array:
    return jnp.asarray(False) if penalty is None else jnp.any(penalty != 0)


def _expand(point: Point, covariance: Array, unidentified: Array) -> Array:
    """The covariance of `beta` from that of `gamma`."""
    for _ in range(2):
        covariance = (
            point.basis.expand(covariance.reshape(len(point.gamma), -1)).reshape(covariance.shape).T
        )
    missing = unidentified.ravel()
    return jnp.where(missing | missing[:, None], jnp.nan, covariance)


def _known_deviance(response: Response) -> bool | None:
    """Whether a saturated model exists, if that needs no search: probabilities are bounded."""
    known = response._recipe.has_deviance
    return True if known is None and _single.is_discrete(response.family) else known


def _has_deviance(source: Source, census: Census) -> Array:
    known = _known_deviance(census.typical)
    return (
        jnp.asarray(known)
        if known is not None
        else source.total(_unsaturated_rows, light=True) == 0
    )


def _unsaturated_rows(batch: Batch) -> Array:
    """Count rows with no saturated model. One such row spares the search in all the others."""
    batch = jax.lax.stop_gradient(batch)
    used = batch.weights_or_ones() != 0
    is_first = jnp.arange(len(used)) == jnp.argmax(used)

    def first_row(values: Array) -> Array:
        chosen = is_first.reshape(-1, *[1] * (values.ndim - 1))
        return jnp.sum(jnp.where(chosen, values, 0), axis=0, keepdims=True)

    first = batch.select(first_row, batch.design).map_rows(_row.has_saturated_model)[0]
    return jax.lax.cond(
        first | ~jnp.any(used),
        lambda: jnp.sum(used & ~batch.map_rows(_row.has_saturated_model), dtype=jnp.int32),
        lambda: jnp.int32(1),
    )


def _null_point(objective: Objective, census: Census, arg: Array | None) -> Point:
    """The null model: the intercept if there is one, and the offset."""
    batch, layout = objective.source.example, objective.model.layout
    basis = null_basis(census.weight.dtype)
    if not layout.intercept:
        return Point(basis, jnp.zeros((1, layout.num_predictors), census.weight.dtype), arg)
    if batch.offset is None and not any(per_row_args(batch.response)):
        return Point(basis, pooled_predictor(census)[None], arg)
    still, fixed = frozen(objective), jax.lax.stop_gradient((census, arg))
    null, optimum = solve_null(still.source, still.model, *fixed)
    found = (optimum.status == Status.CONVERGED) | (optimum.status == Status.BOUNDARY)
    null = dataclasses.replace(null, source=objective.source, total_weight=census.weight)
    point = attach_derivatives(null, dataclasses.replace(optimum.point, arg=arg), with_arg=False)
    return point.moved_to(jnp.where(found, point.gamma, jnp.nan))


def _sums(batch: Batch, point: Point, null: Point | None, has_deviance: Array) -> _Sums:
    batch, _, z = point.on(batch)
    response, used = batch.response, batch.weights_or_ones() != 0
    recipe, nan = response._recipe, jnp.full((), jnp.nan, z.dtype)

    def deviances() -> tuple[Array, Array]:
        assert null is not None
        return batch.sum(batch.map_rows(_both_deviances, z, null.on(batch)[2]))

    if (known := _known_deviance(response)) is None:
        both = jax.lax.cond(has_deviance, deviances, lambda: (nan, nan))
    else:
        both = deviances() if known else (nan, nan)
    pearson = (
        batch.sum(batch.map_rows(_row.pearson_square, z)) if response.estimate_dispersion else nan
    )
    has_own_density = recipe.has_density and not response.estimate_dispersion
    log_likelihood = batch.sum(batch.map_rows(_row.log_prob, z)) if has_own_density else nan

    on_limit = jnp.zeros_like(used)
    if not recipe.is_canonical and len(z) == 1:
        # A link whose range ends can put a mean on its limit with no drift to show for it.
        size = jnp.abs(point.gamma[0, 0] * point.basis.transform.ravel()[0]) + jnp.abs(z)
        on_limit = used & batch.map_rows(_row.is_on_limit, z, size)
    return _Sums(both[0], both[1], pearson, log_likelihood, jnp.sum(on_limit))


def _both_deviances(response: Response, z: Array, null_z: Array, y: Array) -> tuple[Array, Array]:
    best = _row.saturated(response, z, y)
    return _row.deviance(response, z, y, best), _row.deviance(response, null_z, y, best)


def _saturated_log_likelihood(batch: Batch, dispersion: Array) -> Array:
    density = batch.response._recipe.saturated_log_density
    assert density is not None
    used = batch.weights_or_ones() != 0
    prior = 1.0 if batch.weights is None else jnp.where(used, batch.weights, 1)
    values = density(jnp.where(used, batch.y, 1), dispersion / prior)
    return jnp.sum(
        jnp.where(used, values * (1.0 if batch.frequencies is None else batch.frequencies), 0)
    )
