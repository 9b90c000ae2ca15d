"""Nodes and weights for one panel `[left, left + width)` of a ray, for integrals and for sums.

A sum over a long run of integers is taken like an integral, by Lobatto's rule for the counting
measure with its nodes rounded to integers. The summand is therefore never evaluated in between.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

# A run of this many integers is summed exactly. With a node beyond each end that makes 32 values,
# the most that XLA reduces in one kernel.
NUM_NODES = 30
_NUM_LEVELS = 46
_FIRST_WIDTH = 4.0


class Panel(NamedTuple):
    """A stretch of the ray on one `side`, ±1. An infinite `width` stands for the rest of it."""

    side: Array
    left: Array
    width: Array


class Nodes(NamedTuple):
    """A panel's nodes. The first and last lie just outside it, with no weight, to detect peaks."""

    t: Array
    weights: Array  # they sum to 1
    null_rules: Array  # two rows, which give the interpolant's highest orthonormal coefficients


def nodes(panel: Panel, discrete: bool) -> Nodes:
    """The rule of a panel. For an infinite one only `t` counts, a geometric series of probes."""
    table = jnp.asarray(_tables(discrete), panel.left.dtype)
    if discrete:
        level = jnp.clip(jnp.round(jnp.log2(panel.width / NUM_NODES)), 0, _NUM_LEVELS - 1)
        rule = table[level.astype(jnp.int32)]
    else:
        rule = table[0]
    growth = 2.0 ** (np.arange(-1, NUM_NODES + 1) * (1 if discrete else 0.25))
    t = jnp.where(
        jnp.isinf(panel.width),
        panel.left * growth.astype(rule.dtype),
        panel.left + panel.width * rule[0],
    )
    return Nodes(jnp.round(t) if discrete else t, rule[1], rule[2:])


def unit_rule(dtype: np.dtype) -> Nodes:
    """The rule of an integral over `[0, 1]` in NumPy, without the two outer nodes."""
    rule: Any = _tables(False)[0, :, 1:-1].astype(dtype)
    return Nodes(rule[0], rule[1], rule[2:])


def split(panel: Panel, discrete: bool) -> Panel:
    """Two panels in one: the halves, or the next stretch of an infinite panel and the rest."""
    if discrete:
        stretch = jnp.maximum(panel.left, NUM_NODES)
    else:
        stretch = jnp.maximum(3 * panel.left, _FIRST_WIDTH)
    first = jnp.where(jnp.isinf(panel.width), stretch, panel.width / 2)
    is_first = np.array([True, False])
    return Panel(
        jnp.broadcast_to(panel.side, 2),
        jnp.where(is_first, panel.left, panel.left + first),
        jnp.where(is_first, first, panel.width - first),
    )


@functools.cache
def _tables(discrete: bool) -> np.ndarray:
    sizes = NUM_NODES * 2.0 ** np.arange(_NUM_LEVELS) if discrete else [math.inf]
    return np.array([_table(size) for size in sizes])


def _table(size: float) -> np.ndarray:
    """Rows of positions in `[0, 1]`, weights and two null rules, for `size` equal steps."""
    degrees = np.arange(1, NUM_NODES)
    # The recurrence of the Gram polynomials on (−½, ½), which tend to Legendre's.
    links = np.sqrt(degrees**2 * (1 - (degrees / size) ** 2) / (16 * degrees**2 - 4))
    end = 0.5 - 0.5 / size

    def polynomials(points: np.ndarray) -> np.ndarray:
        rows = [np.zeros_like(points), np.ones_like(points)]
        for link, before in zip(links, [0, *links], strict=False):
            rows.append((points * rows[-1] - before * rows[-2]) / link)
        return np.array(rows[1:])

    if size == NUM_NODES:
        positions = np.arange(NUM_NODES) / size
        rules = np.zeros((3, NUM_NODES))
        rules[0] = 1 / size
    else:
        # Golub's change to the last link puts a node on each end.
        before, last = polynomials(np.array(end))[-2:]
        pinned = [*links[:-1], math.sqrt(end * links[-1] * last / before)]
        positions = np.clip(np.linalg.eigvalsh(np.diag(pinned, -1)) + end, 0, 2 * end)
        positions[[0, -1]] = 0, 2 * end
        if math.isfinite(size):
            positions = np.round(positions * size) / size
        rules = np.linalg.inv(polynomials(positions - end).T)[[0, -2, -1]]
    padded = np.concatenate([[-positions[1]], positions, [2 * end + positions[1]]])
    return np.vstack([padded, np.pad(rules, ((0, 0), (1, 1)))])
