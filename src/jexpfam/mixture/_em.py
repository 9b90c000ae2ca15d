"""The two steps of EM, and the loop over them. Parameters are flat here: `η` is `(C, K)`."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _single
from jexpfam.core._batching import broadcast_over, map_examples
from jexpfam.core._duality import diverges
from jexpfam.core._estimation import pool
from jexpfam.core._family import Family, with_args
from jexpfam.core._moment_matching import match_moments
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import matmul, total
from jexpfam.numerics._selective import compute_where, piece_size
from jexpfam.numerics._status import Status, first_status

# Statistics are formed anew for each block of rows, so they stay in the cache and are never stored.
_BLOCK_ENTRIES = 2**16
_MIN_BLOCK_ROWS = 256
# An error of this size in each row's log-likelihood hides the steps that EM has left to take.
COARSE = 1e-3


class Rows(NamedTuple):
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
    means: Array
    shares: Array | None  # `(C, N)` row weights, kept only where `args` differ per row


class Run(NamedTuple):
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
    return map_examples(_single.statistic, family, {}, {"x": x}).reshape(len(x), -1)


def map_rows(function: Any, rows: Rows) -> Rows:
    """Apply `function` to every array that has one entry to a row."""
    family, size = rows.family, len(rows.x)
    args = [
        function(jnp.broadcast_to(arg, (size, *arg.shape[1:]))) if arg.ndim > ndim else arg
        for arg, ndim in zip(family.args, family.arg_ndims, strict=True)
    ]
    return Rows(with_args(family, args), *map(function, rows[1:]))


def rounding(eta: Array, means: Array) -> Array:
    """The largest error in any component's `η·s(x)`, which grows with its distance from zero."""
    return epsilon(eta) * jnp.max(jnp.nansum(jnp.abs(eta * means), axis=-1), axis=-1)


def expect_accurately(rows: Rows, params: Params, prior_count: Array) -> Expectation:
    """The E step, with a second pass if the first lost half its digits. It has no derivative."""
    rough = expect(rows, params, prior_count)
    return compute_where(
        rounding(params.eta, rough.means) > epsilon(params.eta) ** 0.5,
        lambda: expect(rows, params, prior_count, jnp.nan_to_num(rough.means)),
        rough,
    )


def expect(
    rows: Rows, params: Params, prior_count: Array, centres: Array | None = None
) -> Expectation:
    """The E step. The prior gives each component `prior_count` rows' worth of all the data.

    Given rough means as `centres`, it sums around them and uses the family's own `log_prob`. That
    is slower than two matrix products, but does not cancel.
    """
    prior_share = prior_count / jnp.sum(rows.weights)

    def visit(block: Rows) -> tuple[Any, ...]:
        def partition(eta: Array) -> Array:
            operand = eta.reshape(block.family.param_shape), block.family.param_shape
            return broadcast_over(_single.partition, block.family, {"eta": operand}).reshape(-1)

        def log_prob(eta: Array) -> Array:
            member = {"eta": eta.reshape(block.family.param_shape)}
            return map_examples(_single.unchecked_log_prob, block.family, member, {"x": block.x})

        s = statistics(block.family, block.x)
        if centres is None:
            log_probs = matmul(params.eta, s.T) - jax.vmap(partition)(params.eta) + block.measure
        else:
            log_probs = jax.vmap(log_prob)(params.eta)
        joint = log_probs + params.log_weights[:, None]
        largest = jax.lax.stop_gradient(jnp.max(joint, axis=0))
        odds = jnp.exp(joint - largest)
        evidence = jnp.sum(odds, axis=0)
        members = odds * (block.weights / evidence)
        shares = members + prior_share * block.weights
        log_likelihood = jnp.sum(block.weights * (largest + jnp.log(evidence)))
        log_prior = prior_share * jnp.sum(block.weights * log_probs)
        if centres is None:
            totals = matmul(shares, s)
        else:
            totals = jnp.sum(shares[:, :, None] * (s - centres[:, None]), axis=1)
        sums = log_prior, log_likelihood, jnp.sum(members, axis=1), totals
        return sums, shares if rows.family.batch_shape else None

    sums, shares = _map_blocks(visit, rows)
    log_prior, log_likelihood, counts, totals = (jnp.sum(value, axis=0) for value in sums)
    if shares is not None:
        whole = jnp.moveaxis(shares[:-1], 0, 1).reshape(len(counts), -1)
        shares = jnp.concatenate([whole, shares[-1, :, whole.shape[1] - len(rows.x) :]], axis=1)
    means = totals / (counts + prior_count)[:, None]
    means = means if centres is None else centres + means
    return Expectation(log_likelihood + log_prior, log_likelihood, counts, means, shares)


def statistic_range(rows: Rows) -> tuple[Array, Array]:
    """The least and greatest value of each statistic, over the rows with any weight.

    They are infinite if any value is not finite.
    """

    def visit(block: Rows) -> tuple[Array, Array]:
        s, used = statistics(block.family, block.x), block.weights[:, None] > 0
        s = jnp.where(jnp.isnan(s), jnp.inf, s)
        return jnp.min(jnp.where(used, s, jnp.inf), 0), jnp.max(jnp.where(used, s, -jnp.inf), 0)

    low, high = _map_blocks(visit, rows)
    return jnp.min(low, axis=0), jnp.max(high, axis=0)


def _map_blocks(visit: Any, rows: Rows) -> Any:
    """Stack the results for blocks of rows. The last block overlaps the one before it."""
    num_rows = len(rows.x)
    width = max(math.prod(rows.family.param_shape), 16)
    size = piece_size(max(_BLOCK_ENTRIES // width, _MIN_BLOCK_ROWS))
    if num_rows <= size:
        return jax.tree.map(lambda value: value[None], visit(rows))

    def visit_at(start: Array) -> Any:
        overlap = jnp.maximum(start + size - num_rows, 0)
        block = map_rows(lambda v: jax.lax.dynamic_slice_in_dim(v, start - overlap, size), rows)
        weights = jnp.where(jnp.arange(size) < overlap, 0, block.weights)
        return visit(block._replace(weights=weights))

    return jax.lax.map(visit_at, jnp.arange(0, num_rows, size))


def finite_logits(eta: Array) -> Array:
    """A probability of 0 or 1 is a fair answer, but the E step's product needs finite numbers."""
    return jnp.where(jnp.isinf(eta), -2 * math.log(epsilon(eta)) * jnp.sign(eta), eta)


def maximize(
    family: Family, expectation: Expectation, before: Array, bounds: tuple[Array, Array]
) -> tuple[Params, Array]:
    """The M step, and which components it left as `before` because they would have collapsed.

    Leaving a component alone cannot lower the likelihood, so the guard keeps EM monotone.
    """
    eps, shape = epsilon(before), family.param_shape
    low, high = bounds
    extent = jnp.maximum(jnp.abs(low), jnp.abs(high))
    extent = jnp.where(extent == 0, 1, extent)
    # A probability is at most 1, so narrowing gains a discrete component nothing unbounded.
    can_narrow = ~jnp.all(
        broadcast_over(lambda row: jnp.bool(_single.is_discrete(row)), family, {})
    )

    def component(mu: Array, shares: Array | None) -> tuple[Array, Array]:
        model = family if shares is None else pool(family, shares)
        # Rounding in the sums must not carry a frequency to 1 or past it.
        mu = jnp.clip(mu, low, high - eps * jnp.abs(high)).reshape(shape)
        match = match_moments(model, mu)
        eta = finite_logits(match.eta)
        further = jnp.where(jnp.isinf(match.eta), 2 * eta, eta)
        gain = _single.dual_value(model, further, mu) - _single.dual_value(model, eta, mu)
        collapsed = gain > 0.1  # unlike a logit, such an η raises the likelihood without bound
        # Narrowing onto a point makes η·s large, until rounding spoils the density. At the origin
        # that shows only against the extent of the data. A formula gets further than a solver.
        limit = eps**-0.75 if model.closed_forms.from_mean is None else 1 / (16 * eps)
        collapsed |= can_narrow & (total(jnp.abs(eta * mu)) > limit)
        collapsed |= can_narrow & (total(jnp.abs(eta).reshape(-1) * extent) > eps**-1.5)
        if (model.closed_forms.from_mean or model.closed_forms.guess_from_mean) is None:
            # Newton's method alone stops short of such sizes.
            collapsed |= diverges(model, match, mu)
        return eta.reshape(-1), collapsed | ~_single.in_domain(model, eta)

    eta, collapsed = jax.vmap(component)(expectation.means, expectation.shares)
    weights = jnp.maximum(
        expectation.counts / jnp.sum(expectation.counts), jnp.finfo(eta.dtype).tiny
    )
    return Params(jnp.log(weights), jnp.where(collapsed[:, None], before, eta)), collapsed


def iterate(
    rows: Rows,
    params: Params,
    expectation: Expectation,
    bounds: tuple[Array, Array],
    prior_count: Array,
    tolerance: Array,
    max_steps: int,
) -> Run:
    """Alternate the steps. An `expectation` whose objective is `−inf` is a seed, and not a step."""
    count, eps = jnp.sum(rows.weights), epsilon(params.eta)

    def step(run: Run) -> Run:
        params, collapsed = maximize(rows.family, run.expectation, run.params.eta, bounds)
        # Without their seeds, components start alike and would settle on one shared answer.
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
        if rows.family.closed_forms.log_prob is None:
            blurred |= rounding(params.eta, after.means) > COARSE
        status = first_status(
            (jnp.isnan(gain), Status.NON_FINITE),
            (jnp.any(collapsed), Status.BOUNDARY),
            ((gain > tolerance) | blurred, Status.MAX_STEPS),
        )
        running = (gain > tolerance) & (num_steps < max_steps)
        return Run(params, after, collapsed, unseeded, history, num_steps, status, running)

    is_seed = expectation.objective == -jnp.inf
    history = jnp.full(max_steps + 1, jnp.nan, count.dtype).at[0].set(expectation.objective)
    none = jnp.zeros(len(params.eta), bool)
    num_steps = -is_seed.astype(jnp.int32)
    run = Run(params, expectation, none, none, history, num_steps, first_status(), jnp.bool(1))
    return jax.lax.while_loop(lambda run: run.running, step, run)
