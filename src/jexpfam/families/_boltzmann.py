"""The fully visible Boltzmann machine, exact by enumeration."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core._family import Family
from jexpfam.core._hooks import ClosedForms, Parameterization
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports import _entrywise as supports
from jexpfam.families._common import ANY_ETA, factory
from jexpfam.numerics._arrays import epsilon
from jexpfam.numerics._linalg import matmul
from jexpfam.numerics._packing import packed_dim
from jexpfam.numerics._sizes import MAX_UNITS, TABLE_BLOCK_ROWS, TABLE_COLUMN_UNITS
from jexpfam.numerics.quadrature._hypercube import bits, log_sum_over_corners, map_corners
from jexpfam.numerics.special._logits import beyond_the_rest


def _is_couplings(matrix: Array) -> Array:
    upper, lower = jnp.triu(matrix, 1), jnp.tril(matrix, -1).mT
    mirrored = jnp.all(jnp.isclose(lower, upper, epsilon(matrix) ** 0.5), axis=(-2, -1))
    return (mirrored | jnp.all(lower == 0, axis=(-2, -1))) & jnp.all(upper < jnp.inf, axis=(-2, -1))


COUPLINGS = ranges.Range("symmetric or upper triangular, without NaN or +inf", _is_couplings)


@factory
def boltzmann(num_units: int) -> Family:
    """Binary units that interact in pairs: `log p = bias·x + Σ_{i<j} couplings_ij x_i x_j − A`.

    The sum in `A` has `2ⁿ` terms, and is taken in bounded memory for up to 24 units. Larger
    machines are in `jexpfam.energy`.

    - Observation: `n` zeros and ones
    - s: `(x, x_i x_j for i < j)`
    - M: `0`
    - A: `log Σ_x exp(η·s(x))`
    - Domain: any `η`
    - Standard: `bias`, and `couplings` of shape `(n, n)`, whose entries above the diagonal count
    """
    if num_units > MAX_UNITS:
        raise ValueError(
            f"`boltzmann` sums over all 2^n states, for up to {MAX_UNITS} units, but `num_units` "
            f"is {num_units}. Use `jexpfam.energy`, which fits larger machines by Gibbs sampling."
        )
    pairs = np.triu_indices(num_units, 1)

    def to_standard(eta: Array) -> dict[str, Array]:
        bias, upper = _split(eta)
        return {"bias": bias, "couplings": upper + upper.T}

    def mean(eta: Array) -> Array:
        return jax.grad(_log_partition)(eta)[:num_units]

    return Family(
        sufficient_statistic=lambda x: jnp.concatenate([x, x[pairs[0]] * x[pairs[1]]]),
        log_base_measure=lambda x: 0.0,
        log_partition=_log_partition,
        event_shape=(num_units,),
        support=supports.integers(0, 1),
        sampler=_sample,
        standard=Parameterization(
            to_standard,
            lambda bias, couplings: jnp.concatenate([bias, couplings[pairs]]),
            {"couplings": COUPLINGS},
        ),
        closed_forms=ClosedForms(
            entropy=_entropy, mean=mean, variance=lambda eta: mean(eta) * (1 - mean(eta))
        ),
        **ANY_ETA,
    )


def _split(eta: Array) -> tuple[Array, Array]:
    """The bias, and the couplings as an upper triangle."""
    size = packed_dim(len(eta))
    index = np.zeros((size, size), np.int32)
    index[np.triu_indices(size, 1)] = np.arange(size, len(eta))
    return eta[:size], jnp.where(index > 0, eta[index], 0)


class _Table:
    """`η·s(x)` as a table, with a row for each state of the last units, a column for the first.

    With the units split in two, the terms that join the halves are one matrix product for all.
    """

    def __init__(self, eta: Array):
        bias, upper = _split(jnp.where(eta < 0, beyond_the_rest(eta), eta))
        cut = min(len(bias) // 2, TABLE_COLUMN_UNITS)
        self.num_last = len(bias) - cut
        self.first = bits(jnp.arange(2**cut, dtype=jnp.int32), cut, eta.dtype)
        self._within_first = _within(self.first, bias[:cut], upper[:cut, :cut])
        self._between = upper[:cut, cut:].T
        self._last = bias[cut:], upper[cut:, cut:]

    def rows(self, last: Array) -> Array:
        across = matmul(matmul(last, self._between), self.first.T)
        return across + _within(last, *self._last)[..., None] + self._within_first


def _within(x: Array, bias: Array, upper: Array) -> Array:
    return jnp.sum(x * (bias + matmul(x, upper)), axis=-1)


def _log_partition(eta: Array) -> Array:
    table = _Table(eta)
    return log_sum_over_corners(table.rows, table.num_last, eta.dtype, TABLE_BLOCK_ROWS)


def _entropy(eta: Array) -> Array:
    """`A − η·μ` cancels for a nearly certain state, so logits are first taken from the largest."""
    table = _Table(eta)
    over_blocks = functools.partial(
        map_corners, num_units=table.num_last, dtype=eta.dtype, block_size=TABLE_BLOCK_ROWS
    )

    def sums(last: Array) -> Array:
        gap = table.rows(last) - largest
        rest = jnp.where(gap < 0, jnp.exp(gap), jnp.expm1(gap))
        return jnp.stack(
            [jnp.sum(gap >= 0, dtype=gap.dtype), rest.sum(), (gap * jnp.exp(gap)).sum()]
        )

    largest = jnp.max(over_blocks(lambda last: jnp.max(table.rows(last))))
    ties, rest, weighted_gap = jnp.sum(over_blocks(sums), axis=0)
    return jnp.log1p(ties - 1 + rest) - weighted_gap / (ties + rest)


def _sample(key: Array, eta: Array) -> Array:
    """Draw the last units from their marginal, which all draws share, and the first given them."""
    table, (last_key, first_key) = _Table(eta), jax.random.split(key)
    marginal = map_corners(
        lambda last: jax.nn.logsumexp(table.rows(last), axis=1),
        table.num_last,
        eta.dtype,
        TABLE_BLOCK_ROWS,
    ).reshape(-1)
    row = jax.random.choice(last_key, len(marginal), p=jax.nn.softmax(marginal))
    last = bits(row, table.num_last, eta.dtype)
    column = jax.random.choice(first_key, len(table.first), p=jax.nn.softmax(table.rows(last)))
    return jnp.concatenate([table.first[column], last])
