"""The M step: moment matching for each component, with a guard against collapse."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._duality import is_unbounded
from jexpfam.core._family import Family
from jexpfam.core.combinators._pooling import pool
from jexpfam.core.solvers._moment_matching import has_only_partition, member_with_mean
from jexpfam.mixture._expect import Expectation, Params
from jexpfam.mixture._rows import Rows, Survey
from jexpfam.numerics._arrays import epsilon, result_type
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._linalg import total
from jexpfam.numerics._sizes import MEMBERS_PER_CALL
from jexpfam.numerics.special._logits import nearly_certain
from jexpfam.numerics.tracing._double import call_compiled


def maximize(
    rows: Rows, survey: Survey, expectation: Expectation, before: Params, running: Array
) -> tuple[Params, Any]:
    """The next parameters of a stack of runs, and which components would have collapsed.

    Those stay as `before`. That cannot lower the likelihood, so the guard keeps EM monotone.
    """
    xp, counts = backend_of(running).xp, expectation.counts
    if xp is np and has_only_partition(rows.family):
        eta, collapsed = np.array(before.eta), np.zeros(before.eta.shape[:2], bool)
        means, starts = expectation.means[running], before.eta[running]
        eta[running], collapsed[running] = match_in_turn(rows.family, survey, means, starts)
    else:
        eta, collapsed = call_compiled(_match_all, rows, survey, expectation)
    # A chance of zero stays zero, and no other becomes it, in the result's precision either.
    totals = xp.sum(counts, axis=-1, keepdims=True)
    log_weights = xp.log(xp.maximum(counts / totals, float(result_type(counts).eps) ** 4))
    is_held = (before.log_weights == -np.inf) | (totals == 0)
    log_weights = xp.where(is_held, before.log_weights, log_weights)
    return Params(log_weights, xp.where(collapsed[..., None], before.eta, eta)), collapsed


def match_in_turn(family: Family, survey: Survey, means: Any, starts: Any = None) -> Any:
    """`η` for each of NumPy's `means`, and whether it collapsed.

    Newton's method is most of what a fit compiles. Here one copy serves any number of members.
    """
    flat = means.reshape(-1, means.shape[-1])
    near = np.broadcast_to(survey.inside if starts is None else starts, means.shape)
    lanes = np.full((len(flat) + -len(flat) % MEMBERS_PER_CALL, 2, flat.shape[1]), np.nan)
    lanes[: len(flat), 0], lanes[: len(flat), 1] = flat, near.reshape(flat.shape)
    chunks = lanes.astype(means.dtype).reshape(-1, MEMBERS_PER_CALL, *lanes.shape[1:])
    parts = [_match_chunk(family, survey, chunk) for chunk in chunks]
    eta, collapsed = (np.concatenate(values)[: len(flat)] for values in zip(*parts, strict=True))
    if starts is not None and collapsed.any():  # a saturated start may be at fault
        eta[collapsed], collapsed[collapsed] = match_in_turn(family, survey, flat[collapsed])
    return eta.reshape(means.shape), collapsed.reshape(means.shape[:-1])


@jax.jit
def _match_chunk(family: Family, survey: Survey, lanes: Array) -> tuple[Array, Array]:
    return jax.lax.map(lambda lane: _match(family, survey, lane[0], None, lane[1]), lanes)


def _match_all(rows: Rows, survey: Survey, expectation: Expectation) -> tuple[Array, Array]:
    def of_component(mu: Array, centre: Array | None, shares: Array | None) -> tuple[Array, Array]:
        model = pool(rows.family, rows.weights if shares is None else shares)
        return _match(model, survey, mu, centre, survey.inside)

    over_all = jax.vmap(jax.vmap(of_component))
    return over_all(expectation.means, expectation.centres, expectation.shares)


def _match(
    model: Family, survey: Survey, mu: Array, centre: Array | None, start: Array
) -> tuple[Array, Array]:
    eps, shape, forms = epsilon(mu), model.param_shape, model.closed_forms
    mu = _within_range(model, survey, mu, centre).reshape(shape)
    found = member_with_mean(model, mu, survey.inside.reshape(shape), start.reshape(shape))
    local = nearly_certain(found)  # the E step's product needs finite numbers
    eta = unbatched.unshift(model, local, centre)

    # Narrowing onto a point makes η·μ so large that rounding spoils the density. A closed form
    # stays accurate for longer than a solver, so its limit is higher.
    is_narrow = total(jnp.abs(local * mu)) > (
        eps**-0.75 if forms.from_mean is None else 1 / (16 * eps)
    )
    # On a point at the origin η·μ stays small, so η is also held against the data's extent.
    extent = jnp.maximum(jnp.abs(survey.low), jnp.abs(survey.high))
    reach = total(jnp.abs(eta).reshape(-1) * jnp.where(extent == 0, 1, extent))
    is_narrow |= reach > eps ** (-1.5 if centre is None else -1.75)
    if (forms.from_mean or forms.guess_from_mean) is None:
        # With no formula to start from, Newton's method gives up before it reaches those limits.
        is_narrow |= is_unbounded(model, found, mu)
    collapsed = is_narrow & survey.can_narrow
    if has_only_partition(model):  # the solver's η is in the domain, or NaN
        return eta.reshape(-1), collapsed | jnp.any(jnp.isnan(eta))
    # A formula's infinite η is a fine limit if the likelihood levels off there, as for a logit.
    further = jnp.where(jnp.isinf(found), 2 * local, local)
    gain = unbatched.dual_value(model, further, mu) - unbatched.dual_value(model, local, mu)
    return eta.reshape(-1), collapsed | (gain > 0.1) | ~unbatched.in_domain(model, eta)


def _within_range(model: Family, survey: Survey, mu: Array, centre: Array | None) -> Array:
    """Rounding in the sums must not carry a frequency to 1 or past it."""
    clipped = jnp.clip(mu, survey.low, survey.high - epsilon(mu) * jnp.abs(survey.high))
    if centre is None:
        return clipped
    # The range is that of the uncentred statistic, so entries that centring changes are not
    # clipped. They are those that the shift mixes with others, or that differ for one row.
    probe = jnp.linspace(1, 2, len(mu), dtype=mu.dtype).reshape(model.param_shape)
    pulled = jax.vjp(lambda eta: unbatched.shift(model, eta, centre), probe)[1](probe)[0]
    around = unbatched.statistic_around(model, survey.row, centre)
    is_moved = (pulled != probe) | (around != unbatched.statistic(model, survey.row))
    return jnp.where(is_moved.reshape(-1), mu, clipped)
