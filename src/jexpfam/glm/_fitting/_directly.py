"""The whole fit on the direct path, for one response or for many in chunks."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jexpfam.glm._data._batch import Batch
from jexpfam.glm._data._running import for_fitting
from jexpfam.glm._data._sources import Source
from jexpfam.glm._data._stack import Stack, has_own_weights, member, select
from jexpfam.glm._inference import _statistics
from jexpfam.glm._inference._estimates import Internals
from jexpfam.glm._inference._statistics import Described, Measured
from jexpfam.glm._responses._calculus import Measures
from jexpfam.glm._solving._direct import Found, Frame, Problem, on_rows, predictor
from jexpfam.glm._solving._objective import Specification
from jexpfam.numerics._backend import HOST, nan_where_it_fails
from jexpfam.numerics._sizes import (
    HOST_RESPONSE_ENTRIES,
    MIN_COMPILED_ENTRIES,
    RESPONSES_PER_STRAGGLER,
)
from jexpfam.numerics.solvers._status import Status
from jexpfam.numerics.tracing._static import bind

_NULL_STEPS = 100


def fit_directly(source: Source, spec: Specification) -> Described | None:
    """One fit; `None` unless it is certified."""
    batch = source.whole()
    frame = Frame.of(batch, spec, for_many=False)
    # Dense columns are aliased from left to right, which is wrong if a formula orders them anew.
    if spec.coefficients.order is not None and frame.zero.basis.aliased[1:].any():
        return None
    problem = Problem(batch.replace(design=frame.design), frame)
    found, null = _solve(problem, spec)
    if not found.is_certified:
        return None
    described, is_certified = _describe(problem, spec, found, null)
    return described if is_certified else None


def fit_many_directly(many: Batch, spec: Specification) -> tuple[Described, np.ndarray]:
    """The fits of all responses, and which of them are certified. The others are void."""
    chunks, tables = Chunks(many, spec), []

    def fill(chosen: np.ndarray, stragglers: int) -> tuple[Described, np.ndarray]:
        for rows, problem in chunks.of(chosen):
            found = _describe(problem, spec, *_solve(problem, spec, stragglers))
            results, structure = jax.tree.flatten(found)
            tables[:] = tables or [np.empty((len(many.y), *v.shape[1:]), v.dtype) for v in results]
            for table, values in zip(tables, results, strict=True):
                table[rows] = values
        return structure.unflatten(tables)

    # Fitting the slowest of each chunk again together costs less than making all wait for them.
    stragglers = chunks.size // RESPONSES_PER_STRAGGLER * (len(many.y) > chunks.size)
    fits, is_certified = fill(np.arange(len(many.y)), stragglers)
    if stragglers and not is_certified.all():
        return fill(np.flatnonzero(~is_certified), 0)
    return fits, is_certified


class Chunks:
    """Responses in chunks of one size. With very many rows in all, whole passes are compiled."""

    def __init__(self, many: Batch, spec: Specification) -> None:
        shared, (count, num_rows) = member(many, 0), many.y.shape[:2]
        if has_own_weights(many):
            is_used = (many.row_weights > 0).any(axis=0)  # type: ignore[operator]
            shared = shared.replace(weights=1.0 * is_used, frequencies=None)
        self._many, self._frame = many, Frame.of(shared, spec, for_many=True)
        entries = num_rows * many.likelihood._row_entries + len(self._frame.free) ** 2
        self.size = math.ceil(count / math.ceil(count * entries / HOST_RESPONSE_ENTRIES))
        self._compiles = count * num_rows >= MIN_COMPILED_ENTRIES
        if self._compiles:
            design, products = jax.device_put((self._frame.design, self._frame.products))
            self._frame = self._frame._replace(design=design, products=products)

    def of(self, chosen: np.ndarray) -> Iterator[tuple[Any, Problem]]:
        """The `chosen` responses, and the indices of those in each chunk."""
        for start in range(0, len(chosen), self.size):
            rows: Any = chosen[start : start + self.size]
            rows = np.resize(rows, self.size) if self._compiles else rows
            if (np.diff(rows) == 1).all():  # which needs no copy
                rows = slice(rows[0], rows[-1] + 1)
            stack = for_fitting(Stack.of(select(self._many, rows), self._frame.design))
            yield rows, Problem(stack, self._frame, self._compiles)


def _solve(problem: Problem, spec: Specification, stragglers: int = 0) -> tuple[Found, Found]:
    """The model and the null model. The first is certified only if both are."""
    batch, totals, free = problem.batch, problem.totals, problem.frame.free
    start, first_step = problem.start(), None
    if not free[0] or batch.likelihood._has_deviance is False:
        null = Found(np.zeros_like(start), 0, True)
    elif _statistics.is_pooled(batch, totals):
        null, first_step = (
            Found(problem.with_intercept(totals.start.pooled), 0, True),
            problem.first_step(),
        )
    else:
        null = problem.descend(start, problem.is_intercept, _NULL_STEPS, stragglers)
        start = null.vectors
    if spec.init is not None:
        init = free * problem.frame.zero.basis.contract(spec.init).ravel()
        both = np.broadcast_to(init, start.shape), start
        given, default = (problem.terms(v, 0 * totals.weight, free).value for v in both)
        start, first_step = np.where((given <= np.fmin(default, np.inf))[..., None], *both), None
    found = problem.descend(start, free, spec.max_steps, stragglers, first_step)
    return found._replace(is_certified=found.is_certified & null.is_certified), null


def _summed_measures(batch: Batch, vectors: Array, with_deviance: bool) -> Measures:
    rows = _statistics.measures_at(batch, predictor(batch, vectors), vectors[..., 0], with_deviance)
    # Fused into their sums, these terms are slower to compile and to run.
    return _statistics.sum_measures(batch, batch.backend.unfused(rows))


def _measure(problem: Problem, found: Found, null: Found) -> Measured:
    batch, likelihood, count = problem.batch, problem.batch.likelihood, problem.totals.observations
    if (has_deviance := likelihood._has_deviance) is None:
        has_deviance = bool(on_rows(_statistics.first_row_has_deviance, batch).value)
    sums = functools.partial(on_rows, bind(_summed_measures, with_deviance=has_deviance), batch)
    fitted, null_deviance = sums(found.vectors), count * np.nan
    if has_deviance:
        if problem.frame.free[0]:
            null_deviance = _statistics.null_deviance_from_losses(batch, problem.totals, fitted)
        if (found.is_certified & np.isnan(null_deviance)).any():
            null_deviance = sums(null.vectors).deviance
    return _statistics.as_measured(
        likelihood, fitted, null_deviance, count, lambda f, *rest: on_rows(f, batch, *rest)
    )


def _describe(
    problem: Problem, spec: Specification, found: Found, null: Found
) -> tuple[Described, Any]:
    """What `describe` gives for a converged fit, with any leading axis; and which are certified."""
    (zero, _, _, free, ridge), coefficients = problem.frame, spec.coefficients
    weight, count, lead = problem.totals.weight, problem.totals.observations, found.num_steps.shape
    measured, rank = _measure(problem, found, null), free.sum()
    is_certified = found.is_certified & ~measured.is_on_limit

    def for_each(shared: Any) -> Any:
        return (
            jax.tree.map(lambda v: np.broadcast_to(v, lead + np.shape(v)), shared)
            if lead
            else shared
        )

    def for_beta(matrix: np.ndarray) -> np.ndarray:
        rows = matrix.swapaxes(0, -2)
        return zero.rows_for_beta(rows.reshape(len(rows), -1)).reshape(rows.shape).swapaxes(0, -2)

    if spec.cov_type is not None or ridge is not None:
        share = np.full(lead, 1.0 * (spec.cov_type != "observed"))
        lower = HOST.cholesky(problem.terms(found.vectors, share, free).hessian)
        root = nan_where_it_fails(np.linalg.inv, lower.mT) * free
        is_certified &= np.isfinite(root).all(axis=(-2, -1))
        if ridge is not None:
            rank = rank - weight * (root * (ridge @ root)).sum(axis=(-2, -1))
    fields = _statistics.criteria(problem.batch.likelihood, measured, count, rank)
    aliased, index = coefficients.free & ~zero.coefficients(free), coefficients.flat_index
    params = np.where(index < 0, 0, for_beta(found.vectors[..., None])[..., index, 0])
    covariance = of_params = None
    if spec.cov_type is not None:
        root = root * np.sqrt(fields["dispersion"])[..., None, None]
        of_beta = np.where(aliased.reshape(-1, 1), np.nan, for_beta(root))
        covariance, of_params = (
            root @ root.mT,
            coefficients.covariance_of_params(of_beta @ of_beta.mT),
        )
    fields |= {
        "params": params.reshape(*lead, *coefficients.params_shape),
        "covariance": of_params,
        "num_observations": count,
        "num_steps": found.num_steps,
        "auxiliary": None,
        "auxiliary_std_errors": None,
    } | for_each(
        {
            "aliased": coefficients.to_params(aliased, padding=False),
            "divergent": np.zeros(coefficients.params_shape, bool),
            "is_penalized": spec.penalty.restrained(coefficients.shape).any(),
            "status": np.int32(Status.CONVERGED),
        }
    )
    basis, free, penalty, route, no = for_each(
        (zero.basis, free, spec.penalty, np.int32(0), np.False_)
    )
    point = zero.replace(basis=basis, gamma=found.vectors.reshape(*lead, *coefficients.shape))
    return Described(
        fields, Internals(point, free, covariance, None, penalty, route), no
    ), is_certified
