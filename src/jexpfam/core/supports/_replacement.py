"""Whether a log partition still holds when the support is replaced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core.supports._entrywise import Support
from jexpfam.core.supports._integration import UnnormalizedDensity, lay_out
from jexpfam.numerics._arrays import Shape, cast
from jexpfam.numerics.quadrature._charts import Chart, IntegerChart
from jexpfam.numerics.tracing._jax_version import evaluate_now, is_concrete

# Nodes on each ray of a chart, and their spacing on an interval.
_NUM_NODES, _STEP = 1024, 1 / 32
_NUM_MEMBERS, _TOLERANCE = 64, 1e-5


def fits_support(
    density: UnnormalizedDensity,
    log_partition: Callable[..., Any],
    args: Sequence[Any],
    old: Support | None,
    shape: Shape,
) -> bool:
    """Whether `log_partition` may go with the support of `density`, which replaces `old`.

    It must be the log of the integral, but for a constant, at some random `η` of that `shape` for
    which a fixed rule resolves it. Where nothing can be tried, only a first support is trusted.
    """
    new: Any = density.support(*args) if callable(density.support) else density.support
    if new == old:
        return True
    ends: Any = old and old._ends(), new._ends()
    if (
        all(ends)
        and is_concrete(ends)
        and np.any((ends[1][0] > ends[0][0]) | (ends[1][1] < ends[0][1]))
    ):
        return False
    layout = lay_out(new, density.event_shape)
    members = np.random.default_rng(0).uniform(-3, 3, (_NUM_MEMBERS, *shape))

    def tabulate() -> tuple[Array, ...]:
        values = tuple(cast(arg, float) for arg in args)
        x, log_weights = _nodes(layout)
        partitions = jax.vmap(lambda eta: jnp.asarray(log_partition(eta, *values)))(members)
        return jax.vmap(lambda x: density.terms(x, values))(x), log_weights, partitions

    if layout is None or (tables := evaluate_now(tabulate)) is None:
        return old is None
    terms, log_weights, partitions = tables
    # Far out on a ray, NaN may be overflow. Elsewhere it means that `s` or `M` is not defined.
    is_inner = np.arange(len(terms)) % _NUM_NODES < _NUM_NODES // 16
    if np.isnan(terms[is_inner]).any():
        return False
    with np.errstate(all="ignore"):
        heights = members.reshape(len(members), -1) @ terms[:, :-1].T + terms[:, -1] + log_weights
        masses = np.exp(np.where(np.isnan(heights), -np.inf, heights) - partitions[:, None])
        totals = masses.sum(axis=1)
        is_known = np.isfinite(partitions) & np.isfinite(totals) & _is_resolved(masses, layout)
        logs = np.log(totals[is_known])
    return bool(np.ptp(logs) < _TOLERANCE) if len(logs) > 1 else old is None


def _nodes(layout: Any) -> tuple[Array, Array]:
    """Points and the logs of their weights. On a chart, the rays follow each other."""
    if not isinstance(layout, Chart):
        return cast(layout, float), jnp.zeros(len(layout))
    t = np.arange(_NUM_NODES, dtype=float)
    t, step = (t, 1) if isinstance(layout, IntegerChart) else ((t + 0.5) * _STEP, _STEP)
    sides, t = jnp.repeat(np.array(layout.sides, float), len(t)), jnp.tile(t, len(layout.sides))
    return layout.point(sides, t), layout.log_jacobian(sides, t) + np.log(step)


def _is_resolved(masses: np.ndarray, layout: Any) -> Any:
    """Whether the rays' last nodes have no mass, and on an interval, every other node suffices."""
    if not isinstance(layout, Chart):
        return True
    rays = masses.reshape(len(masses), -1, _NUM_NODES)
    error = _NUM_NODES * rays[:, :, -1].sum(axis=1)
    if not isinstance(layout, IntegerChart):
        error += np.abs((rays[:, 0] - rays[:, 1]) @ (-1.0) ** np.arange(_NUM_NODES))
    return error <= _TOLERANCE / 100 * masses.sum(axis=1)
