"""A fit by EM from start to end: options, seeds, the best restart and its status."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jexpfam.core._estimate import HasCriteria
from jexpfam.core._family import Family
from jexpfam.core._sampling import as_key
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._domain import require_interior_point
from jexpfam.core.solvers._fisher import interior_rank
from jexpfam.core.solvers._moment_matching import has_only_partition
from jexpfam.mixture import _em
from jexpfam.mixture._expect import Labels, Params
from jexpfam.mixture._rows import Rows, Survey, read_rows
from jexpfam.mixture._seeding import seeds
from jexpfam.numerics._arrays import result_type
from jexpfam.numerics._backend import HOST, TRACED
from jexpfam.numerics.solvers._status import HasStatus, Status, report
from jexpfam.numerics.special._logits import nearly_certain
from jexpfam.numerics.tracing._double import call_compiled, compiled, estimated, is_in_memory
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._static import bind, pytree

_ADVICE = {
    Status.BOUNDARY: (
        "A component or state emptied or narrowed onto a few points, where the likelihood has no "
        "maximum; see `collapsed`. Use fewer of them or set `prior_count=1`. If the data lie far "
        "from zero for their spread, centre them."
    ),
    Status.MAX_STEPS: (
        "EM is slow when components or states overlap. Raise `max_steps` or `tolerance`, or go on "
        "from this result with `init=`. If it stopped short of `max_steps`, rounding hid its "
        "progress: centre the data."
    ),
    Status.NON_FINITE: "The likelihood was not finite. Check `init`, or rescale the data.",
}


@pytree
class Outcome(HasStatus, HasCriteria):
    """The fields that a fit by EM adds to its model."""

    log_likelihood: Array
    count: Array
    collapsed: Array
    history: Array
    status: Array
    num_steps: Array


class Sizes(NamedTuple):
    num_labels: int
    num_restarts: int
    max_steps: int


def free_emissions(family: Family, num_labels: int) -> Array:
    """How many parameters the members have. Those that leave a distribution alone do not count."""
    return num_labels * map_examples(interior_rank, family).max()


def fit_by_em(
    caller: str,
    key: Array,
    data: tuple[Family, Any, Any],
    labels: Labels,
    init: tuple[Any, Any] | None,
    sizes: dict[str, int],
    tolerance: float | None,
    prior_count: float,
    explain_invalid: Callable[[], None],
) -> tuple[Array, Array, dict[str, Array]]:
    """The labels' probabilities, `η`, and the fields of an `Outcome`.

    `data` are the family, `x` and the weights, and `init` the probabilities and `η` to start from.
    `sizes` has the entries of `Sizes`, under the names by which the user knows them.
    """
    counts, family = Sizes(*(ranges.require_size(*named) for named in sizes.items())), data[0]
    if init is not None and np.shape(init[1]) != (shape := (counts[0], *family.param_shape)):
        raise ValueError(
            f"`init` must have `natural_params` of shape {shape}, one for each component or "
            f"state, not {np.shape(init[1])}."
        )
    tolerance = None if tolerance is None else _require_scalar("tolerance", tolerance)
    has_prior = not (np.isscalar(prior_count) and prior_count == 0)
    prior = _require_scalar("prior_count", prior_count) if has_prior else None
    inputs = as_key(key), data, labels, init, tolerance, prior
    on_host = is_eager(inputs) and is_in_memory(inputs) and jax.default_backend() == "cpu"
    function = bind(_fit, sizes=counts)
    weights, eta, outcome = estimated(
        function if on_host else compiled(function), *inputs, like=data[1]
    )
    if is_concrete(outcome.status):
        if outcome.status == Status.INVALID_DATA.value and is_concrete(data, labels):
            explain_invalid()
        if outcome.status == Status.NON_FINITE.value:
            require_interior_point(family)
        report(outcome.status, caller, _ADVICE)
    return weights, eta, vars(outcome)


def _require_scalar(name: str, value: Any) -> Any:
    if np.ndim(value):
        raise ValueError(f"`{name}` must be one number, but it has shape {np.shape(value)}.")
    return ranges.require(name, value, ranges.NON_NEGATIVE)


@jax.jit
def _read(labels: Labels, data: tuple[Family, Array, Any]) -> tuple[Rows, Survey]:
    return read_rows(*labels.as_rows(*data))


@np.errstate(all="ignore")
@jax.default_matmul_precision("highest")
def _fit(
    key: Array,
    data: tuple[Family, Array, Any],
    labels: Labels,
    init: tuple[Array, Array] | None,
    tolerance: Any,
    prior_count: Any,
    sizes: Sizes,
) -> tuple[Array, Array, Outcome]:
    rows, survey = _read(labels, data)
    backend, dtype = HOST if is_eager(survey) else TRACED, survey.total_weight.dtype
    xp, survey = backend.xp, jax.tree.map(backend.xp.asarray, survey)
    prior_count = None if prior_count is None else xp.asarray(prior_count, dtype)
    problem = _em.Problem(rows, labels, prior_count)
    if tolerance is None:
        tolerance = max(1e-8, 8 * float(result_type(survey.total_weight).eps))
    tolerance = xp.where(survey.is_valid, xp.asarray(tolerance, dtype), np.inf)

    frozen, init, tolerance = backend.stop_gradient((problem, init, tolerance))
    expectation = None
    if init is None:
        start, expectation = seeds(key, frozen.rows, survey, frozen.labels, *sizes[:2])
    else:
        weights, eta = (xp.asarray(value, dtype)[None] for value in init)
        start = Params(xp.log(weights), nearly_certain(eta).reshape(1, sizes.num_labels, -1))
    iterate = bind(_em.iterate, max_steps=sizes.max_steps)
    # Where Newton's method must be compiled, Python takes the steps and seeds share its kernel.
    if not has_only_partition(rows.family):
        iterate = functools.partial(call_compiled, iterate)
    run = _em.best_of(iterate(frozen, survey, start, expectation, tolerance))

    params, log_likelihood, count = run.params, run.expectation.log_likelihood, survey.total_weight
    if backend is TRACED:
        (params, log_likelihood), count = _em.with_derivative(problem, run), rows.weights.sum()
    status = xp.where(survey.is_valid, run.status, np.int32(Status.INVALID_DATA))
    eta = params.eta.reshape(sizes.num_labels, *rows.family.param_shape)
    weights, eta, log_likelihood = backend.nan_unless(
        survey.is_valid & (status != Status.NON_FINITE.value),
        (xp.exp(params.log_weights), eta, log_likelihood),
    )
    num_steps = xp.maximum(run.num_steps, 0)
    outcome = Outcome(log_likelihood, count, run.collapsed, run.history, status, num_steps)
    return weights, eta, outcome
