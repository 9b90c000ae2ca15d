"""The data as EM reads them: one observation to a row, checked once and visited in blocks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._family import Family, map_row_args
from jexpfam.core._summary import clean_rows
from jexpfam.core.combinators._pooling import heaviest_row, partition_varies, pool
from jexpfam.core.inputs._batching import broadcast_over, map_examples
from jexpfam.core.solvers._domain import interior_point
from jexpfam.numerics._masking import pick_row
from jexpfam.numerics._sizes import MIN_STATISTIC_BLOCK_ROWS, STATISTIC_BLOCK_ENTRIES, piece_size
from jexpfam.numerics.tracing._blocks import Block, stack_blocks


class Rows(NamedTuple):
    """Every array, and each of the family's per-row `args`, has one entry to a row."""

    family: Family
    x: Array
    weights: Array
    measure: Array  # M(x)

    def map(self, function: Callable[[Array], Array]) -> "Rows":
        """Apply `function` to each of those arrays."""

        def of_arg(arg: Array) -> Array:
            return function(jnp.broadcast_to(arg, (len(self.x), *arg.shape[1:])))

        return Rows(map_row_args(of_arg, self.family), *map(function, self[1:]))

    def statistics(self) -> Array:
        """`s(x)` as a matrix."""
        s = map_examples(unbatched.statistic, self.family, {}, {"x": self.x})
        return s.reshape(len(self.x), -1)

    def centres(self, means: Array) -> Array | None:
        """The locations that go with uncentred means; `None` unless the rows share a frame."""
        if self.family.frame is None or partition_varies(self.family):
            return None
        family = heaviest_row(self.family, self.weights)
        members = means.reshape(len(means), *family.param_shape)
        return jax.vmap(lambda mu: unbatched.data_centre(family, mu))(members)

    def in_blocks(self, visit: Callable[[Block, "Rows"], Any]) -> Any:
        """Stack the results for blocks of rows. A row in two blocks has weight in only one."""

        def of_block(block: Block) -> Any:
            part = self.map(block.take)
            weights = block.count_once(part.weights, part.weights.dtype)
            return visit(block, part._replace(weights=weights))

        width = max(math.prod(self.family.param_shape), 16)
        size = piece_size(max(STATISTIC_BLOCK_ENTRIES // width, MIN_STATISTIC_BLOCK_ROWS))
        return stack_blocks(of_block, len(self.x), size)


class Survey(NamedTuple):
    """What holds for all the rows that have any weight."""

    is_valid: Array
    can_narrow: Array  # a narrowing density has no bound, but a discrete chance stops at 1
    total_weight: Array
    low: Array  # the least value of each statistic
    high: Array
    row: Array  # one observation
    inside: Array  # a flat η in the domain


def read_rows(family: Family, x: Array, weights: Array | None) -> tuple[Rows, Survey]:
    """The rows in the working dtype, with those of weight zero made harmless."""
    family, x, weights = clean_rows(family, x, weights)
    rows = Rows(family, x, weights, map_examples(unbatched.base_measure, family, {}, {"x": x}))
    return rows, _survey(jax.lax.stop_gradient(rows))


def _survey(rows: Rows) -> Survey:
    def extremes(_: Block, part: Rows) -> tuple[Array, Array]:
        s, used = part.statistics(), part.weights[:, None] > 0
        s = jnp.where(jnp.isnan(s), jnp.inf, s)
        return jnp.min(jnp.where(used, s, jnp.inf), 0), jnp.max(jnp.where(used, s, -jnp.inf), 0)

    family, x, weights, measure = rows
    lows, highs = rows.in_blocks(extremes)
    low, high = jnp.min(lows, axis=0), jnp.max(highs, axis=0)
    on_support = map_examples(unbatched.on_support, family, {}, {"x": x})
    is_sound = on_support & jnp.isfinite(measure) & jnp.isfinite(weights) & (weights >= 0)
    # With no weight at all, `low` and `high` are infinite too.
    is_valid = jnp.all(is_sound) & jnp.all(jnp.isfinite(x)) & jnp.all(jnp.isfinite(high - low))
    inside = interior_point(pool(family, weights), weights.dtype).reshape(-1)
    is_discrete = broadcast_over(lambda one: jnp.bool(unbatched.is_discrete(one)), family, {})
    row = pick_row(x, jnp.argmax(weights))
    return Survey(is_valid, ~jnp.all(is_discrete), jnp.sum(weights), low, high, row, inside)
