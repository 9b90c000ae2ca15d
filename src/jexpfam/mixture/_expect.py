"""The E step. A model says only how its hidden labels are distributed. `η` is flat: `(C, K)`."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family
from jexpfam.core._row_sums import sum_statistics
from jexpfam.core.combinators._pooling import heaviest_row, partition_varies
from jexpfam.core.inputs._batching import broadcast_over, map_examples
from jexpfam.core.solvers._moment_matching import rough_inverse
from jexpfam.mixture._rows import Rows
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._backend import backend_of
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics.special._logits import nearly_certain
from jexpfam.numerics.tracing._blocks import Block, merge_blocks


class Params(NamedTuple):
    log_weights: Array  # distributions of a label, along the last axis
    eta: Array


class Expectation(NamedTuple):
    """What a pass over the data gives."""

    objective: Array  # the log-likelihood plus the log prior
    log_likelihood: Array
    counts: Array  # how often each of `log_weights` is used
    means: Array  # of each component's statistic, around its centre
    centres: Array | None  # only for a family with a frame
    shares: Array | None  # `(C, N)` row weights, kept only where `A` differs per row


# From a block, its rows and their `(C, n)` log densities to each component's part of each row's
# weight, and what the block adds to the log-likelihood and to the counts.
Assignment = Callable[[Block, Rows, Array], tuple[Array, Array, Array]]


class Labels(Protocol):
    """How the hidden labels are distributed: independently, or as a Markov chain."""

    # How much of all the data a soft seed takes in, as a multiple of its own part.
    overlap: ClassVar[float]

    def as_rows(self, family: Family, x: Array, weights: Any) -> tuple[Family, Array, Any]:
        """The data, with one observation to a row."""

    def first_counts(self, shares: Array, restart: Array, draws: Array) -> Array:
        """Counts to start from, given each label's share of the data and some uniform draws."""

    def assign(
        self, log_weights: Array, weights: Array, log_probs: Callable[[], Array]
    ) -> Assignment:
        """The labels given the data. `log_probs()` gives the `(N, C)` log densities of all rows."""


def expect(
    rows: Rows,
    labels: Labels,
    prior_count: Array | None,
    params: Params,
    rough: Array | None = None,
) -> Expectation:
    """The E step. The prior gives each component `prior_count` rows' worth of all the data.

    Without `rough`, it takes two matrix products. Given the `rough` means of such a pass, it sums
    differences from them and uses the family's own `log_prob`: slower, but nothing cancels.
    """
    centres = rows.centres(jnp.zeros_like(params.eta) if rough is None else rough)
    if rough is None:
        centres = jax.tree.map(jnp.zeros_like, centres)
    guesses = jnp.zeros_like(params.eta) if rough is None or centres is not None else rough
    log_probs_of = _quick_log_probs if rough is None else _accurate_log_probs

    def all_log_probs() -> Array:
        stacked = rows.in_blocks(lambda _, part: log_probs_of(part, params.eta).T)
        return merge_blocks(stacked, len(rows.x))

    assignment = labels.assign(params.log_weights, rows.weights, all_log_probs)

    def visit(block: Block, part: Rows) -> tuple[Any, ...]:
        log_probs, log_prior = log_probs_of(part, params.eta), jnp.zeros((), params.eta.dtype)
        shares, log_likelihood, counts = assignment(block, part, log_probs)
        if prior_count is not None:
            prior_shares = part.weights[None] * (prior_count / jnp.sum(rows.weights))
            shares, log_prior = shares + prior_shares, jnp.sum(prior_shares * log_probs)
        if rough is None:
            totals = matmul(shares, part.statistics())
        else:
            totals = sums_around(part, shares, centres, guesses)
        sums = log_prior, log_likelihood, counts, jnp.sum(shares, axis=1), totals
        return sums, shares if partition_varies(rows.family) else None

    sums, shares = rows.in_blocks(visit)
    log_prior, log_likelihood, counts, sizes, totals = (jnp.sum(value, axis=0) for value in sums)
    if shares is not None:
        shares = merge_blocks(shares.mT, len(rows.x)).T
    means = guesses + totals / sizes[:, None]
    return Expectation(log_likelihood + log_prior, log_likelihood, counts, means, centres, shares)


def sums_around(rows: Rows, weights: Array, centres: Array | None, guesses: Array) -> Array:
    """`Σ w (s(x − centre) − guess)` for each component, given `(C, N)` weights."""

    def of_component(weights: Array, centre: Array | None, guess: Array) -> Array:
        guess = guess.reshape(rows.family.param_shape)
        return sum_statistics(rows.family, rows.x, weights, centre, guess).reshape(-1)

    return jax.vmap(of_component)(weights, centres, guesses)


def rounding(eta: Array, means: Array) -> Array:
    """The largest error in any component's `η·s(x)`, which grows with its distance from zero."""
    xp = backend_of(eta, means).xp
    return epsilon(eta) * xp.max(xp.nansum(xp.abs(eta * means), axis=-1), axis=-1)


def lost_digits(rows: Rows, eta: Array, rough: Expectation) -> Array:
    """Whether a pass without `rough` means must be made again with them."""
    if rough.centres is None:
        return rounding(eta, rough.means) > epsilon(eta) ** 0.5
    # The next η counts too, since one step can narrow a component by any factor.
    family = heaviest_row(rows.family, rows.weights)
    means = rough.means.reshape(len(eta), *family.param_shape)
    ahead = nearly_certain(jax.vmap(lambda mu: rough_inverse(family, mu))(means))
    loss = rounding(jnp.stack([eta, ahead.reshape(eta.shape)]), rough.means[None])
    return jnp.any(loss > epsilon(eta) ** 0.6) | jnp.any(jnp.isnan(ahead))


def _quick_log_probs(rows: Rows, eta: Array) -> Array:
    return kernels(rows.family, eta, rows.statistics()) + rows.measure[None]


def kernels(family: Family, eta: Array, statistics: Array) -> Array:
    """`η·s − A(η)` for `C` members and `N` rows, of shape `(C, N)`."""
    members = eta.reshape(len(eta), 1, *family.param_shape), family.param_shape
    return matmul(eta, statistics.T) - broadcast_over(unbatched.partition, family, {"eta": members})


def _accurate_log_probs(rows: Rows, eta: Array) -> Array:
    members = {"eta": eta.reshape(len(eta), 1, *rows.family.param_shape)}
    return map_examples(unbatched.unchecked_log_prob, rows.family, members, {"x": rows.x})
