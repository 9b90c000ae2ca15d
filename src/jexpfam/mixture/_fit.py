"""Fitting a mixture: checks, restarts and the result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._estimate import HasCriteria
from jexpfam.core._family import Family
from jexpfam.core._sampling import as_key, key_first
from jexpfam.core._summary import as_sample, clean_rows, explain_invalid_sample, with_fields
from jexpfam.core.combinators._pooling import heaviest_row
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.inputs._batching import map_examples
from jexpfam.core.solvers._domain import require_interior_point
from jexpfam.core.solvers._fisher import interior_rank
from jexpfam.mixture import _em
from jexpfam.mixture._model import Mixture, checked
from jexpfam.mixture._seeding import seeds
from jexpfam.numerics._arrays import Data, nan_unless, result_type
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.solvers._implicit import implicit_root, only_derivative
from jexpfam.numerics.solvers._status import HasStatus, Status, describe_status, report
from jexpfam.numerics.special._logits import nearly_certain
from jexpfam.numerics.tracing._double import compiled, estimated
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._static import bind, pytree

_ADVICE = {
    Status.BOUNDARY: (
        "A component emptied or narrowed onto a few points, where the likelihood "
        "has no maximum; see `collapsed`. Use fewer components or set `prior_count=1`. If the data "
        "lie far from zero for their spread, centre them."
    ),
    Status.MAX_STEPS: (
        "EM is slow when components overlap. Raise `max_steps` or `tolerance`, or go on from this "
        "result with `init=`. If it stopped short of `max_steps`, rounding hid its progress: "
        "centre the data."
    ),
    Status.NON_FINITE: "The likelihood was not finite. Check `init`, or rescale the data.",
}


@saved("mixture.Fit")
@pytree
class Fit(Mixture, HasStatus, HasCriteria):
    """A fitted `Mixture`: the best of the restarts.

    Attributes:
        log_likelihood: `Σ w log p(x)`.
        count: `Σ w`.
        collapsed: For each component, whether the guard holds it still because it emptied or was
            narrowing onto a few points. The status is then `BOUNDARY`.
        history: The log-likelihood, plus the log prior if there is one, at the start and after
            each step. It never falls. Its shape is `(max_steps + 1,)`, with NaN after `num_steps`.
        status: A `Status`, as an integer array.
        num_steps: EM steps taken.
    """

    log_likelihood: Array
    count: Array
    collapsed: Array
    history: Array
    status: Array
    num_steps: Array

    @property
    def num_params(self) -> Array:
        """The number of free parameters. Those that leave a distribution alone do not count."""
        rank = jnp.max(map_examples(interior_rank, self.family))
        return self.weights.shape[-1] * (rank + 1) - 1

    def __repr__(self) -> str:
        return (
            f"Fit({self.family}, weights={self.weights}, natural_params={self.natural_params!s}, "
            f"log_likelihood={self.log_likelihood!s}, status={describe_status(self.status)})"
        )


@key_first
def fit(
    key: Array,
    family: Family,
    x: Data,
    num_components: int,
    weights: Data | None = None,
    *,
    num_restarts: int = 6,
    max_steps: int = 1000,
    tolerance: float | None = None,
    prior_count: float = 0.0,
    init: Mixture | None = None,
) -> Fit:
    """Fit `Σ_k π_k p(x | η_k)` by EM, whose M step matches each component's weighted moments.

    Restarts run together, and the likeliest one in which nothing collapsed is returned. The result
    is differentiable in `x`, `weights` and `args`, as accurately as `tolerance` allows.

    Args:
        key: A JAX PRNG key, for the k-means++ seeding.
        family: The family of the components. Its `args` may differ per row.
        x: Observations of shape `(N,) + event_shape`. They set the precision, as in `jexpfam.fit`.
        num_components: `C`. Like `num_restarts` and `max_steps`, it is static under `jit`.
        weights: Shape `(N,)`; they count as repeated rows.
        num_restarts: How many seeds to try.
        max_steps: The most EM steps in each restart.
        tolerance: Stop once a step gains no more than this in log-likelihood per row. The default
            is 1e-8 in float64 and 1e-6 in float32.
        prior_count: Give each component this many rows' worth of all the data, as a conjugate
            prior. Any positive value keeps components from collapsing.
        init: A mixture to start from, in place of the restarts.

    Raises:
        ValueError: Outside `jit`, for invalid data. Inside, see `status`.

    Examples:
        >>> import jax
        >>> import jexpfam as jef
        >>> counts = [0, 1, 2, 1, 40, 50]
        >>> result = jef.mixture.fit(jax.random.key(0), jef.families.poisson(), counts, 2)
        >>> sorted(jef.to_mean(result.family, result.natural_params).tolist())
        [1.000, 45.000]
    """
    key = as_key(key)
    x, weights = as_sample(family, x, weights)
    sizes = (
        ranges.require_size("num_components", num_components),
        ranges.require_size("num_restarts", num_restarts),
        ranges.require_size("max_steps", max_steps),
    )
    if num_components > len(x):
        raise ValueError(f"`num_components` is {num_components}, but `x` has only {len(x)} rows.")
    if init is not None:
        init, shape = checked(init, "init"), (num_components, *family.param_shape)
        if init.natural_params.shape != shape or init.weights.ndim != 1:
            raise ValueError(
                f"`init` must have `natural_params` of shape {shape}, one for each component, "
                f"not {init.natural_params.shape}."
            )
    tolerance = None if tolerance is None else _require_scalar("tolerance", tolerance)
    prior_count = _require_scalar("prior_count", prior_count)

    function = compiled(bind(_fit_precisely, sizes=sizes))
    result = estimated(function, key, family, x, weights, init, tolerance, prior_count, like=x)
    if is_concrete(result.status):
        if result.status == Status.INVALID_DATA.value and is_concrete(x, weights):
            explain_invalid_sample(family, x, weights)
        if result.status == Status.NON_FINITE.value:
            require_interior_point(family)
        report(result.status, "mixture.fit", _ADVICE)
    return with_fields(result, family=family)


def _require_scalar(name: str, value: Any) -> Any:
    if np.ndim(value):
        raise ValueError(f"`{name}` must be one number, but it has shape {np.shape(value)}.")
    return ranges.require(name, value, ranges.NON_NEGATIVE)


def _fit_precisely(*inputs: Any, sizes: tuple[int, int, int]) -> Fit:
    with jax.default_matmul_precision("highest"):
        return _fit(*inputs, *sizes)  # type: ignore[call-arg]


def _fit(
    key: Array,
    family: Family,
    x: Array,
    weights: Array | None,
    init: Mixture | None,
    tolerance: Array | None,
    prior_count: Array,
    num_components: int,
    num_restarts: int,
    max_steps: int,
) -> Fit:
    row_family, x, weights = clean_rows(family, x, weights)
    measure = map_examples(unbatched.base_measure, row_family, {}, {"x": x})
    inside = map_examples(unbatched.on_support, row_family, {}, {"x": x}) & jnp.isfinite(measure)
    rows = _em.MixtureData(row_family, x, weights, measure)
    prior_count = prior_count.astype(weights.dtype)
    limit = max(1e-8, 8 * float(result_type(weights).eps)) if tolerance is None else tolerance

    frozen, init, frozen_prior, limit = jax.lax.stop_gradient((rows, init, prior_count, limit))
    bounds = _em.statistic_range(frozen)
    finite = jnp.all(jnp.isfinite(x)) & jnp.all(jnp.isfinite(jnp.stack(bounds)))
    has_weights = jnp.all(jnp.isfinite(weights) & (weights >= 0)) & jnp.any(weights > 0)
    valid = jnp.all(inside) & finite & has_weights
    iterate = functools.partial(
        _em.iterate,
        frozen,
        bounds=bounds,
        prior_count=frozen_prior,
        tolerance=jnp.where(valid, limit, jnp.inf).astype(weights.dtype),
        max_steps=max_steps,
    )
    if init is None:
        runs = jax.vmap(iterate)(*seeds(key, frozen, num_components, num_restarts))
        run = jax.tree.map(lambda value: value[_best(runs)], runs)
    else:
        eta = init.natural_params.reshape(num_components, -1).astype(weights.dtype)
        start = _em.Params(jnp.log(init.weights).astype(weights.dtype), nearly_certain(eta))
        run = iterate(start, _em.expect_accurately(frozen, start, frozen_prior))

    def at_answer(params: _em.Params) -> _em.Expectation:
        # With a frame, sums are taken around centres. The derivative does not depend on which.
        rough = None if run.expectation.centres is None else run.expectation.means
        return _em.expect(rows, params, prior_count, rough)

    params = _attach_derivative(lambda params: -at_answer(params).objective, frozen, run)
    status = jnp.where(valid, run.status, Status.INVALID_DATA.value)
    eta = params.eta.reshape(num_components, *family.param_shape)
    change = only_derivative(at_answer(params).log_likelihood)
    log_likelihood = run.expectation.log_likelihood + change
    answer = jnp.exp(params.log_weights), eta, log_likelihood
    shares, eta, log_likelihood = nan_unless(valid & (status != Status.NON_FINITE.value), answer)
    count, num_steps = jnp.sum(weights), jnp.maximum(run.num_steps, 0)
    return Fit(
        family, shares, eta, log_likelihood, count, run.collapsed, run.history, status, num_steps
    )


def _best(runs: _em.EMState) -> Array:
    """The likeliest run, leaving out those that collapsed or failed unless all did.

    With data far from zero, rounding alone may flag a good run. Then the likeliest wins, and warns.
    """
    sound = (runs.status == Status.CONVERGED.value) | (runs.status == Status.MAX_STEPS.value)
    objective = runs.expectation.objective
    objective = jnp.where(jnp.isnan(objective), -jnp.inf, objective)
    best = jnp.argmax(jnp.where(sound, objective, -jnp.inf))
    is_far = _em.rounding(runs.params.eta, runs.expectation.means)[best] > _em.COARSE
    is_far &= runs.expectation.centres is None
    return jnp.where(jnp.any(sound) & ~is_far, best, jnp.argmax(objective))


def _attach_derivative(
    loss: Callable[[_em.Params], Array], rows: _em.MixtureData, run: _em.EMState
) -> _em.Params:
    """The run's answer, with the derivative of the minimum of `loss`.

    Each `η` is first moved to its component's centre, where the Hessian is well conditioned.
    """
    family, centres = heaviest_row(rows.family, rows.weights), run.expectation.centres

    def moved(move: Callable[..., Array], eta: Array) -> Array:
        members = eta.reshape(len(eta), *family.param_shape)
        return jax.vmap(functools.partial(move, family))(members, centres).reshape(eta.shape)

    def unpack(packed: Array) -> _em.Params:
        return _em.Params(jax.nn.log_softmax(packed[:, 0]), moved(unbatched.unshift, packed[:, 1:]))

    packed = jnp.column_stack([run.params.log_weights, moved(unbatched.shift, run.params.eta)])
    answer = unpack(implicit_root(jax.grad(lambda packed: loss(unpack(packed))), packed))
    return answer._replace(eta=run.params.eta + only_derivative(answer.eta))
