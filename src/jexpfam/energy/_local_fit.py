"""What the fits with no log partition share: reading their data, and their result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._hooks import Function
from jexpfam.core.inputs._rows import as_weights, check_weights, refuse_rows
from jexpfam.core.supports._entrywise import Support
from jexpfam.energy._local_loss import LocalLoss, minimize
from jexpfam.numerics._arrays import Data, as_numbers, cast, epsilon, float_dtype, nan_unless
from jexpfam.numerics._labels import require_aligned
from jexpfam.numerics._layout import Layout
from jexpfam.numerics._masking import fill_unused
from jexpfam.numerics._packing import join
from jexpfam.numerics._report import describe_result
from jexpfam.numerics._sizes import (
    MAX_LOCAL_STATISTICS,
    MIN_SPARSE_STATISTICS,
    MIN_STATISTIC_BLOCK_ROWS,
)
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.solvers._status import HasStatus, Status, first_status, report, warn
from jexpfam.numerics.tracing._closures import as_operand, indexing_allowed
from jexpfam.numerics.tracing._double import estimated
from jexpfam.numerics.tracing._jax_version import is_concrete, is_eager
from jexpfam.numerics.tracing._static import pytree

_ADVICE = {
    Status.BOUNDARY: (
        "The loss falls for ever along some direction, as when an entry never changes or there are "
        "too few rows, so there is no estimate. Drop such statistics, or add data. If `x` is far "
        "from zero for its spread, centre it."
    ),
    Status.NON_FINITE: (
        "The statistic and the log base measure must be finite at every value of an entry, and for "
        "score matching have two derivatives. A step has not, nor has a kink, as of `abs`: round "
        "it off."
    ),
}


@saved("energy.LocalEstimate")
@pytree
class LocalEstimate(HasStatus):
    """Natural parameters that were found with no log partition. Outside `jit` they are float64.

    Attributes:
        natural_params: `η̂`, of shape `()` or `(K,)`, in the order of `Family.ravel`.
        structured_params: The same in the structure of the statistic.
        covariance: The sandwich covariance of `η̂`, which takes the rows to be independent.
        aliased: Which statistics the data cannot tell from a constant and the earlier ones. Their
            parameters are held at 0, and their covariance is NaN.
        status: A `Status`. `BOUNDARY` means that there is no finite estimate.
        num_steps: How many linear systems were solved.
    """

    natural_params: Array
    structured_params: Any
    covariance: Array
    aliased: Array
    status: Array
    num_steps: Array

    @property
    def std_errors(self) -> Array:
        """The roots of the diagonal of `covariance`, in the shape of `natural_params`."""
        is_scalar = self.covariance.ndim == self.natural_params.ndim
        return (self.covariance if is_scalar else self.covariance.diagonal(0, -2, -1)) ** 0.5

    def __repr__(self) -> str:
        return describe_result(self, "natural_params", "std_errors")


class Method(NamedTuple):
    """A way to fit. `terms` gives `s(x)` and then `M(x)` in one vector.

    Attributes:
        design: From `(support, terms, x, entry)` to the design of a `LocalLoss`.
        contains: From `(support, x)` to whether a row is on the support.
        applies: From `(terms, x, curvature, support)` to whether the method suits these terms.
    """

    name: str
    design: Callable[..., Array]
    loss: Callable[[Array], Array]
    is_quadratic: bool
    contains: Callable[[Any, Array], Array]
    applies: Callable[..., Any] = lambda *_: True


def fit_locally(
    method: Method,
    statistic: Function,
    x: Data,
    support: Support,
    log_base_measure: Function | None,
    weights: Data | None,
) -> LocalEstimate:
    """Check the input, fit, and report."""
    if not callable(statistic) or not (log_base_measure is None or callable(log_base_measure)):
        raise TypeError("`statistic` and `log_base_measure` must be functions of one observation.")
    if not isinstance(support, Support):
        raise TypeError(f"`support` must come from `jexpfam.supports`, not {support!r}.")
    require_aligned(x=x, weights=weights)
    x = as_numbers("x", x)
    if not np.ndim(x) or not np.size(x):
        raise ValueError(f"`x` must have one observation to a row, but it has shape {np.shape(x)}.")
    check_weights(weights := as_weights(weights, len(x)))
    run = functools.partial(_start, method, statistic, log_base_measure, support)
    result, is_bad = estimated(run, x, weights, like=x)
    if is_concrete(result):
        problem = f"it must be on {support}, with a finite statistic and log base measure."
        refuse_rows("x", x, is_bad, problem)
        report(result.status, method.name, _ADVICE)
        if result.converged and (aliased := np.flatnonzero(result.aliased)).size:
            warn(
                f"{method.name}: the data do not identify the statistics at {aliased}. Each is "
                "constant, or a combination of earlier ones, so its parameter is held at 0. Drop "
                "them, or if `x` is far from zero for its spread, centre it."
            )
    return result


def _start(
    method: Method,
    statistic: Function,
    measure: Function | None,
    support: Support,
    x: Any,
    weights: Any,
) -> tuple[LocalEstimate, Array]:
    x = cast(x, float_dtype(x))
    row, layouts = jax.ShapeDtypeStruct(x.shape[1:], x.dtype), []

    def flat_statistic(x: Array) -> Array:
        layouts.append(Layout.of(value := statistic(x)))
        return join([cast(leaf, row.dtype) for leaf in jax.tree.leaves(value)])

    def flat_measure(x: Array) -> Array:
        if (value := cast(measure(x) if measure else 0, row.dtype)).shape:
            raise ValueError(f"`log_base_measure` must return a scalar, not shape {value.shape}.")
        return value

    def joined(x: Array) -> Array:
        return jnp.append(flat_statistic(x), flat_measure(x))

    terms = as_operand(indexing_allowed(joined, support.holds_integers), row)
    shape = layouts[-1].flat_shape
    if (size := int(np.prod(shape))) > MAX_LOCAL_STATISTICS:
        raise ValueError(
            f"`{method.name}` takes at most {MAX_LOCAL_STATISTICS} statistics, not {size}. "
            "Keep each pair once, or use `energy.fit`."
        )
    problem, columns = (method, support, terms, x, weights), None
    is_final = is_eager(terms, x, weights)
    if is_final and size >= MIN_SPARSE_STATISTICS:
        is_changed = np.asarray(_changed_statistics(*problem)) > 0
        columns = np.argsort(~is_changed, axis=1, stable=True)[:, : max(is_changed.sum(1).max(), 1)]
    return _fit(*problem, columns, layouts[-1], is_final)


def _as_loss(
    method: Method, support: Support, terms: Function, x: Array, weights: Array | None, columns: Any
) -> tuple[LocalLoss, Array, Array]:
    """The loss of the sound rows, the size of each statistic, and which used rows are not sound."""

    def inspect(row: Array) -> tuple[Array, Array]:
        values = jax.lax.stop_gradient(terms(row))
        return method.contains(support, row) & jnp.all(jnp.isfinite(values)), values[:-1]

    is_sound = jax.lax.map(lambda row: inspect(row)[0], x, batch_size=MIN_STATISTIC_BLOCK_ROWS)
    weights = jnp.ones(len(x), x.dtype) if weights is None else cast(weights, x.dtype)
    x = fill_unused(x, is_sound)
    sizes = jnp.max(jnp.abs(jax.vmap(inspect)(x[:MIN_STATISTIC_BLOCK_ROWS])[1]), axis=0)
    design = jax.tree_util.Partial(functools.partial(method.design, support), terms)
    loss = LocalLoss(
        design, x, weights / jnp.sum(weights), columns, method.loss, method.is_quadratic
    )
    return loss, sizes, ~(weights >= 0) | (~is_sound & (weights != 0))


@jax.jit(static_argnums=(0, 1))
def _changed_statistics(
    method: Method, support: Support, terms: Function, x: Array, weights: Array | None
) -> Array:
    return _as_loss(method, support, terms, x, weights, None)[0].changed_statistics()


@jax.jit(static_argnums=(0, 1, 6, 7))
@jax.default_matmul_precision("highest")
def _fit(
    method: Method,
    support: Support,
    terms: Function,
    x: Array,
    weights: Array | None,
    columns: Array | None,
    layout: Layout,
    is_final: bool,
) -> tuple[LocalEstimate, Array]:
    loss, sizes, is_bad = _as_loss(method, support, terms, x, weights, columns)
    # A constant statistic, such as `x·x` on the sphere, changes by no more than its rounding.
    rounding = 64 * epsilon(x) * sizes / jnp.maximum(jnp.max(jnp.abs(loss.x)), 1)
    found = minimize(loss, jax.lax.stop_gradient(rounding) ** 2, not is_final)
    curvature = jnp.where(found.curvature > rounding**2, found.curvature, 0)
    applies = method.applies(*jax.lax.stop_gradient((terms, loss.x, curvature)), support)
    is_invalid = jnp.any(is_bad) | ~jnp.all(jnp.isfinite(loss.shares))
    status = first_status(
        (is_invalid, Status.INVALID_DATA), (jnp.logical_not(applies), Status.NON_FINITE)
    )
    status = jnp.where(status == Status.CONVERGED.value, found.status, status)

    shape, count = layout.flat_shape, len(x) if weights is None else jnp.sum(weights)
    has_spread = jnp.sum(loss.shares > 0) > 1  # the gradient of a single row is zero
    is_known = ~found.aliased & has_spread & (status == Status.CONVERGED.value)
    covariance = jnp.where(is_known[None] & is_known[:, None], found.covariance / count, jnp.nan)
    has_failed = (status == Status.INVALID_DATA.value) | (status == Status.NON_FINITE.value)
    eta = nan_unless(~has_failed, found.eta).reshape(shape)
    fields = eta, layout.unravel(eta), covariance.reshape(shape * 2), found.aliased.reshape(shape)
    return LocalEstimate(*fields, status, found.num_steps), is_bad
