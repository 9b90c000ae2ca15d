"""The two steps of EM, and the loop over them. Parameters are flat here: `η` is `(C, K)`."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._duality import diverges
from jexpfam.core._family import Family, map_row_args
from jexpfam.core._row_sums import sum_statistics
from jexpfam.core.combinators._pooling import heaviest_row, partition_varies, pool
from jexpfam.core.inputs._batching import broadcast_over, map_examples
from jexpfam.core.solvers._moment_matching import match_moments, rough_inverse
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import matmul, total
from jexpfam.numerics._masking import pick_row
from jexpfam.numerics._sizes import MIN_STATISTIC_BLOCK_ROWS, STATISTIC_BLOCK_ENTRIES, piece_size
from jexpfam.numerics.solvers._status import Status, first_status
from jexpfam.numerics.special._logits import nearly_certain
from jexpfam.numerics.tracing._blocks import Block, merge_blocks, stack_blocks
from jexpfam.numerics.tracing._lanes import compute_where

# A rounding error this large in a row's log-likelihood exceeds the gains of EM's late steps.
COARSE = 1e-3


class MixtureData(NamedTuple):
    """The data. Every array, and each of the family's per-row `args`, has one entry to a row."""

    family: Family
    x: Array
    weights: Array
    measure: Array  # M(x)


class Params(NamedTuple):
    log_weights: Array
    eta: Array


class Expectation(NamedTuple):
    """What a pass over the data gives."""

    objective: Array  # the log-likelihood plus the log prior
    log_likelihood: Array
    counts: Array
    means: Array  # of each component's statistic, around its centre
    centres: Array | None  # only for a family with a frame
    shares: Array | None  # `(C, N)` row weights, kept only where `A` differs per row


class EMState(NamedTuple):
    """Where one restart stands."""

    params: Params
    expectation: Expectation
    collapsed: Array
    unseeded: Array  # components whose seed was already too narrow
    history: Array
    num_steps: Array
    status: Array
    running: Array


def statistics(family: Family, x: Array) -> Array:
    """`s(x)` as a matrix."""
    return map_examples(unbatched.statistic, family, {}, {"x": x}).reshape(len(x), -1)


def map_rows(function: Any, rows: MixtureData) -> MixtureData:
    """Apply `function` to every array that has one entry to a row."""

    def of_arg(arg: Array) -> Array:
        return function(jnp.broadcast_to(arg, (len(rows.x), *arg.shape[1:])))

    return MixtureData(map_row_args(of_arg, rows.family), *map(function, rows[1:]))


def rounding(eta: Array, means: Array) -> Array:
    """The largest error in any component's `η·s(x)`, which grows with its distance from zero."""
    return epsilon(eta) * jnp.max(jnp.nansum(jnp.abs(eta * means), axis=-1), axis=-1)


def centres_of(rows: MixtureData, means: Array) -> Array | None:
    """The components' locations, from their uncentred means; `None` unless rows share a frame."""
    if rows.family.frame is None or partition_varies(rows.family):
        return None
    family = heaviest_row(rows.family, rows.weights)
    return jax.vmap(lambda mu: unbatched.data_centre(family, mu.reshape(family.param_shape)))(means)


def sums_around(rows: MixtureData, weights: Array, centres: Array | None, guesses: Array) -> Array:
    """`Σ w (s(x − centre) − guess)` for each component, given `(C, N)` weights."""

    def of_component(weights: Array, centre: Array | None, guess: Array) -> Array:
        guess = guess.reshape(rows.family.param_shape)
        return sum_statistics(rows.family, rows.x, weights, centre, guess).reshape(-1)

    return jax.vmap(of_component)(weights, centres, guesses)


def expect_accurately(rows: MixtureData, params: Params, prior_count: Array) -> Expectation:
    """The E step, with a second pass if the first lost too many digits. It has no derivative."""
    rough = expect(rows, params, prior_count)
    loss, eps = rounding(params.eta, rough.means), epsilon(params.eta)
    if rough.centres is None:
        needed = loss > eps**0.5
    else:
        # The next η counts too, since one step can narrow a component by any factor.
        needed = ~(jnp.maximum(loss, _next_rounding(rows, rough.means)) <= eps**0.6)
    return compute_where(
        needed, lambda: expect(rows, params, prior_count, jnp.nan_to_num(rough.means)), rough
    )


def _next_rounding(rows: MixtureData, means: Array) -> Array:
    family = heaviest_row(rows.family, rows.weights)

    def of_component(mu: Array) -> Array:
        eta = rough_inverse(family, mu.reshape(family.param_shape))
        return jnp.sum(jnp.abs(nearly_certain(eta).reshape(-1) * mu))

    return epsilon(means) * jnp.max(jax.vmap(of_component)(means))


def expect(
    rows: MixtureData, params: Params, prior_count: Array, rough: Array | None = None
) -> Expectation:
    """The E step. The prior gives each component `prior_count` rows' worth of all the data.

    Without `rough`, it takes two matrix products. Given the `rough` means of such a pass, it sums
    differences from them and uses the family's own `log_prob`: slower, but nothing cancels.
    """
    centres = centres_of(rows, jnp.zeros_like(params.eta) if rough is None else rough)
    if rough is None:
        centres = jax.tree.map(jnp.zeros_like, centres)
    guesses = jnp.zeros_like(params.eta) if rough is None or centres is not None else rough
    prior_share = prior_count / jnp.sum(rows.weights)

    def visit(block: MixtureData) -> tuple[Any, ...]:
        def partition(eta: Array) -> Array:
            operand = eta.reshape(block.family.param_shape), block.family.param_shape
            return broadcast_over(unbatched.partition, block.family, {"eta": operand}).reshape(-1)

        def log_prob(eta: Array) -> Array:
            member = {"eta": eta.reshape(block.family.param_shape)}
            return map_examples(unbatched.unchecked_log_prob, block.family, member, {"x": block.x})

        s = statistics(block.family, block.x)
        if rough is None:
            partitions = jax.vmap(partition)(params.eta)
            log_probs = matmul(params.eta, s.T) - partitions + block.measure[None]
        else:
            log_probs = jax.vmap(log_prob)(params.eta)
        joint, weights = log_probs + params.log_weights[:, None], block.weights[None]
        largest = jax.lax.stop_gradient(jnp.max(joint, axis=0, keepdims=True))
        odds = jnp.exp(joint - largest)
        evidence = jnp.sum(odds, axis=0, keepdims=True)
        members = odds * (weights / evidence)
        shares = members + prior_share * weights
        log_likelihood = jnp.sum(weights * (largest + jnp.log(evidence)))
        log_prior = prior_share * jnp.sum(weights * log_probs)
        totals = (
            matmul(shares, s) if rough is None else sums_around(block, shares, centres, guesses)
        )
        sums = log_prior, log_likelihood, jnp.sum(members, axis=1), totals
        return sums, shares if partition_varies(rows.family) else None

    sums, shares = _map_blocks(visit, rows)
    log_prior, log_likelihood, counts, totals = (jnp.sum(value, axis=0) for value in sums)
    if shares is not None:
        shares = merge_blocks(shares.mT, len(rows.x)).T
    means = guesses + totals / (counts + prior_count)[:, None]
    return Expectation(log_likelihood + log_prior, log_likelihood, counts, means, centres, shares)


def statistic_range(rows: MixtureData) -> tuple[Array, Array]:
    """The least and greatest value of each statistic, over the rows with any weight.

    They are infinite if any value is not finite.
    """

    def visit(block: MixtureData) -> tuple[Array, Array]:
        s, used = statistics(block.family, block.x), block.weights[:, None] > 0
        s = jnp.where(jnp.isnan(s), jnp.inf, s)
        return jnp.min(jnp.where(used, s, jnp.inf), 0), jnp.max(jnp.where(used, s, -jnp.inf), 0)

    low, high = _map_blocks(visit, rows)
    return jnp.min(low, axis=0), jnp.max(high, axis=0)


def _map_blocks(visit: Any, rows: MixtureData) -> Any:
    """Stack the results for blocks of rows."""

    def of_block(block: Block) -> Any:
        part = map_rows(block.take, rows)
        return visit(part._replace(weights=block.count_once(part.weights, part.weights.dtype)))

    width = max(math.prod(rows.family.param_shape), 16)
    size = piece_size(max(STATISTIC_BLOCK_ENTRIES // width, MIN_STATISTIC_BLOCK_ROWS))
    return stack_blocks(of_block, len(rows.x), size)


def maximize(
    rows: MixtureData, expectation: Expectation, before: Array, bounds: tuple[Array, Array]
) -> tuple[Params, Array]:
    """The M step, and which components it left as `before` because they would have collapsed.

    Leaving a component alone cannot lower the likelihood, so the guard keeps EM monotone.
    """
    family, eps, shape = rows.family, epsilon(before), rows.family.param_shape
    row = pick_row(rows.x, jnp.argmax(rows.weights))
    low, high = bounds
    extent = jnp.maximum(jnp.abs(low), jnp.abs(high))
    extent = jnp.where(extent == 0, 1, extent)
    # A narrowing density grows without bound, but a discrete component's probability stops at 1.
    can_narrow = ~jnp.all(
        broadcast_over(lambda row: jnp.bool(unbatched.is_discrete(row)), family, {})
    )

    def component(mu: Array, centre: Array | None, shares: Array | None) -> tuple[Array, Array]:
        model = pool(family, rows.weights if shares is None else shares)
        # Rounding in the sums must not carry a frequency to 1 or past it.
        clipped = jnp.clip(mu, low, high - eps * jnp.abs(high))
        if centre is not None:
            # `bounds` hold for the uncentred statistic, so entries that centring changes are not
            # clipped. They are those that the shift mixes with others, or that differ for one row.
            probe = jnp.linspace(1, 2, len(mu), dtype=mu.dtype).reshape(shape)
            pulled = jax.vjp(lambda eta: unbatched.shift(model, eta, centre), probe)[1](probe)[0]
            around = unbatched.statistic_around(model, row, centre)
            is_moved = ((pulled != probe) | (around != unbatched.statistic(model, row))).reshape(-1)
            clipped = jnp.where(is_moved, mu, clipped)
        mu = clipped.reshape(shape)
        match = match_moments(model, mu)
        eta = nearly_certain(match.eta)  # the E step's product needs finite numbers
        # An infinite η is a fine limit if the likelihood levels off there, as for a logit.
        further = jnp.where(jnp.isinf(match.eta), 2 * eta, eta)
        gain = unbatched.dual_value(model, further, mu) - unbatched.dual_value(model, eta, mu)
        collapsed = gain > 0.1
        # Narrowing onto a point makes η·μ so large that rounding spoils the density. A closed form
        # stays accurate for longer than a solver, so its limit is higher.
        limit = eps**-0.75 if model.closed_forms.from_mean is None else 1 / (16 * eps)
        collapsed |= can_narrow & (total(jnp.abs(eta * mu)) > limit)
        # On a point at the origin η·μ stays small, so η is also held against the data's extent.
        eta = unbatched.unshift(model, eta, centre)
        limit = eps ** (-1.5 if centre is None else -1.75)
        collapsed |= can_narrow & (total(jnp.abs(eta).reshape(-1) * extent) > limit)
        if (model.closed_forms.from_mean or model.closed_forms.guess_from_mean) is None:
            # With no formula to start from, Newton's method gives up before it reaches the limits.
            collapsed |= diverges(model, match, mu)
        return eta.reshape(-1), collapsed | ~unbatched.in_domain(model, eta)

    eta, collapsed = jax.vmap(component)(expectation.means, expectation.centres, expectation.shares)
    weights = jnp.maximum(
        expectation.counts / jnp.sum(expectation.counts), jnp.finfo(eta.dtype).tiny
    )
    return Params(jnp.log(weights), jnp.where(collapsed[:, None], before, eta)), collapsed


def iterate(
    rows: MixtureData,
    params: Params,
    expectation: Expectation,
    bounds: tuple[Array, Array],
    prior_count: Array,
    tolerance: Array,
    max_steps: int,
) -> EMState:
    """Alternate the steps. A seed has the objective `−inf`, and its M step is not counted."""
    count, eps = jnp.sum(rows.weights), epsilon(params.eta)

    def step(run: EMState) -> EMState:
        params, collapsed = maximize(rows, run.expectation, run.params.eta, bounds)
        # A component whose seed collapsed starts at a shared fallback, so it stays flagged.
        unseeded = jnp.where(run.num_steps < 0, collapsed, run.unseeded)
        collapsed |= unseeded
        after = expect_accurately(rows, params, prior_count)
        gain = (after.objective - run.expectation.objective) / count
        num_steps = run.num_steps + 1
        history = run.history.at[num_steps].set(after.objective)
        # Only rounding can lower the objective, and a step that does is not taken.
        params, after, history, num_steps = jax.tree.map(
            lambda new, old: jnp.where(gain >= 0, new, old),
            (params, after, history, num_steps),
            (run.params, run.expectation, run.history, run.num_steps),
        )
        blurred = gain < -min(eps**0.25, COARSE)
        if rows.family.closed_forms.log_prob is None and after.centres is None:
            blurred |= rounding(params.eta, after.means) > COARSE
        status = first_status(
            (jnp.isnan(gain), Status.NON_FINITE),
            (jnp.any(collapsed), Status.BOUNDARY),
            ((gain > tolerance) | blurred, Status.MAX_STEPS),
        )
        running = (gain > tolerance) & (num_steps < max_steps)
        return EMState(params, after, collapsed, unseeded, history, num_steps, status, running)

    is_seed = expectation.objective == -jnp.inf
    history = jnp.full(max_steps + 1, jnp.nan, count.dtype).at[0].set(expectation.objective)
    none = jnp.zeros(len(params.eta), bool)
    num_steps = -is_seed.astype(jnp.int32)
    run = EMState(params, expectation, none, none, history, num_steps, first_status(), jnp.bool(1))
    return jax.lax.while_loop(lambda run: run.running, step, run)
