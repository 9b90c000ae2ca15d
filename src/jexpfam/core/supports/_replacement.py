"""Whether a log partition still holds when the support is replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jexpfam.core.supports._constrained import Circle
from jexpfam.core.supports._entrywise import Support
from jexpfam.core.supports._integration import UnnormalizedDensity, lay_out
from jexpfam.numerics._arrays import Shape, cast
from jexpfam.numerics.quadrature._charts import Chart, IntegerChart
from jexpfam.numerics.tracing._double import in_wide_mode
from jexpfam.numerics.tracing._jax_version import eagerly, evaluate_now, is_concrete

# Nodes on each ray of a chart, and their spacing on an interval.
_NUM_NODES, _STEP = 1024, 1 / 32
_NUM_MEMBERS, _FARTHEST, _TOLERANCE = 256, 30, 1e-5
# Beyond this, the rounding of `A` could pass for a misfit.
_LARGEST_PARTITION = 1e7


def require_fitting_support(
    fields: Mapping[str, Any],
    args: Sequence[Any],
    old: Any,
    param_shape: Shape,
    batch_shape: Shape,
    arg_shapes: Sequence[Shape],
) -> None:
    """Raise unless a family's `A` fits its support, which replaces `old`.

    The least and the greatest of each of `args` are tried, or ones in place of traced values.
    """
    columns = [
        np.broadcast_to(arg if is_concrete(arg) else 1.0, batch_shape + shape).reshape(-1, *shape)
        for arg, shape in zip(args, arg_shapes, strict=True)
    ]
    sizes = [column.reshape(len(column), -1).sum(axis=1) for column in columns]
    names = "sufficient_statistic", "log_base_measure", "support", "event_shape"
    density = UnnormalizedDensity(*(fields[name] for name in names))
    for row in {int(pick(size)) for size in sizes for pick in (np.argmin, np.argmax)} or {0}:
        values = [column[row] for column in columns]
        with eagerly(), in_wide_mode():
            before = old(*values) if callable(old) else old
            if not _fits(density, fields["log_partition"], values, before, param_shape):
                raise ValueError(
                    f"The `log_partition` of the {fields['name']} family does not fit the new "
                    "`support`, so its density would not sum to 1. To restrict a family, call "
                    "`jexpfam.truncate(family, low, high)`. Or pass the new `log_partition` too, "
                    "or have `Family.from_support` integrate it."
                )


def _fits(
    density: UnnormalizedDensity,
    log_partition: Callable[..., Any],
    args: Sequence[Any],
    old: Support | None,
    shape: Shape,
) -> bool:
    """Whether `log_partition` may go with the support of `density`, which replaces `old`.

    It must be the log of the integral at those of some random `η`, of that `shape`, for which a
    fixed rule resolves it. A first support is not blamed for a constant, and is trusted where
    nothing can be tried.
    """
    new: Any = density.support(*args) if callable(density.support) else density.support
    if new == old:
        return True
    ends: Any = not isinstance(old, Circle) and old and old._ends(), new._ends()
    if all(ends) and np.any((ends[1][0] > ends[0][0]) | (ends[1][1] < ends[0][1])):
        return False
    layout = lay_out(new, density.event_shape)
    sizes = np.geomspace(1, _FARTHEST, _NUM_MEMBERS).reshape(-1, *[1] * len(shape))
    members = sizes * np.random.default_rng(0).uniform(-1, 1, (_NUM_MEMBERS, *shape))

    def tabulate() -> tuple[Array, ...]:
        values = tuple(cast(arg, float) for arg in args)
        x, log_weights = _nodes(layout)
        partitions = jax.vmap(lambda eta: jnp.asarray(log_partition(eta, *values)))(
            cast(members, float)
        )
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
        is_valid = np.isfinite(partitions) & (np.abs(partitions) < _LARGEST_PARTITION)
        logs = np.log(totals[is_valid & np.isfinite(totals) & _is_resolved(masses, layout)])
        if len(logs) < 2:  # none converges, or none can be told
            return old is None and not (is_valid.any() and np.all(totals[is_valid] > 2))
        return bool(np.all(np.abs(logs - (0 if old else logs[0])) < _TOLERANCE))


def _nodes(layout: Any) -> tuple[Array, Array]:
    """Points and the logs of their weights. On a chart, the rays follow each other."""
    if not isinstance(layout, Chart):
        return cast(layout, float), jnp.zeros(len(layout))
    t: Any = np.arange(_NUM_NODES, dtype=float)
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
    return error < _TOLERANCE / 100 * masses.sum(axis=1)
