"""Functions, distributions and paths on the triangle of three probabilities."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Polygon

from jexpfam.core import _unbatched as unbatched
from jexpfam.core._density import in_domain, log_prob
from jexpfam.core._family import Family, require_family
from jexpfam.core.inputs import _ranges as ranges
from jexpfam.core.supports._constrained import Counts
from jexpfam.numerics._arrays import Data, as_numbers

_CORNERS = np.array([[0.0, 0.0], [1.0, 0.0], [0.5, np.sqrt(0.75)]])
_LABEL_OFFSETS = ((0, -12), (0, -12), (0, 10))
_RESOLUTION = 90
_NUM_LEVELS = 12
_LABELS = ("1", "2", "3")


def simplex_contours(
    function: Callable[[jax.Array], jax.Array],
    *,
    labels: Sequence[str] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the level sets of a function of three probabilities, such as a loss, in equal areas.

    Args:
        function: From shape `(3,)` to a scalar, traceable by JAX.
        labels: The names of the three corners.
        ax: Where to draw; by default the current axes.
        **style: Passed to `ax.tricontour`, such as `levels` or `colors`.
    """
    points = _interior_points()
    values = np.asarray(jax.vmap(function)(jnp.asarray(points)))
    if values.shape != (len(points),) or not np.isfinite(values).all():
        raise ValueError("`function` must return one finite number at each point of the simplex.")
    # Quantiles, since a loss that is infinite on the edges would put even levels all there.
    levels = np.unique(np.quantile(values, np.linspace(0.01, 0.95, _NUM_LEVELS)))
    colors = {} if "cmap" in style else {"colors": "0.7"}
    defaults: dict[str, Any] = {
        "levels": levels,
        "linewidths": 0.8,
        "linestyles": "solid",
        **colors,
    }
    ax = _frame(ax, labels)
    across, up = (points @ _CORNERS).T
    ax.tricontour(across, up, values, **defaults | style)
    return ax


def simplex_density(
    family: Family,
    eta: Data,
    x: Data | None = None,
    *,
    labels: Sequence[str] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Shade a distribution of three proportions or counts, such as a Dirichlet or a multinomial.

    Args:
        family: A family with event shape `(3,)`.
        eta: One member's natural parameters.
        x: Observations of shape `(N, 3)`, drawn as dots.
        labels: The names of the three corners.
        ax: Where to draw; by default the current axes.
        **style: Passed to `ax.tricontourf`, or for counts to `ax.scatter`, such as `cmap`.
    """
    require_family(family)
    inside = np.asarray(in_domain(family, eta))
    if family.event_shape != (3,) or inside.shape or not inside:
        raise ValueError(
            "`simplex_density` draws one valid member of a family of three proportions or counts, "
            f"but {family} has event shape {family.event_shape} and `eta` is {eta}."
        )
    ax, style = _frame(ax, labels), {"cmap": "Blues", **style}
    if isinstance(support := unbatched.support_of(family), Counts):
        total = max(int(support.total), 1)
        counts = _lattice(total)
        probs, size = np.exp(log_prob(family, eta, counts)), min((150 / total) ** 2, 300)
        across, up = (counts / total @ _CORNERS).T
        ax.scatter(across, up, c=probs, **{"s": size, "vmin": 0, **style})
    else:
        total, points = 1, _interior_points()
        values = np.exp(log_prob(family, eta, points))
        # A density that is unbounded on the edges would otherwise leave the inside blank.
        edge = points.min(axis=1) < 2 / _RESOLUTION
        top = values[~edge].max() if edge[values.argmax()] else values.max()
        levels: dict[str, Any] = {"levels": np.linspace(0, top, _NUM_LEVELS), "extend": "max"}
        across, up = (points @ _CORNERS).T
        ax.tricontourf(across, up, values, **levels | style)
    if x is not None:
        ax.plot(*_positions("x", np.asarray(as_numbers("x", x)) / total), "k.", markersize=2)
    return ax


def simplex_path(
    points: Data, *, labels: Sequence[str] | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw a sequence of three probabilities, such as an optimizer's iterates, ending in a star.

    Args:
        points: Shape `(T, 3)`, each row summing to 1.
        labels: The names of the three corners.
        ax: Where to draw; by default the current axes.
        **style: Passed to `ax.plot`, such as `label` or `color`.
    """
    positions = _positions("points", points)
    ax = _frame(ax, labels)
    (line,) = ax.plot(*positions, ".-", **style)
    ax.plot(*positions[:, -1], "*", color=line.get_color(), markersize=12)
    return ax


def _lattice(total: int) -> np.ndarray:
    """All triples of counts with this sum."""
    low, high = np.triu_indices(total + 1)
    return np.stack([low, high - low, total - high], axis=1)


def _interior_points() -> np.ndarray:
    return (_lattice(_RESOLUTION) + 0.1) / (_RESOLUTION + 0.3)


def _positions(name: str, points: Data) -> np.ndarray:
    points = as_numbers(name, points)
    if np.shape(points)[1:] != (3,) or not len(points):
        raise ValueError(f"`{name}` must have shape (N, 3), not {np.shape(points)}.")
    return (np.asarray(ranges.require(name, points, ranges.DISTRIBUTION)) @ _CORNERS).T


def _frame(ax: Axes | None, labels: Sequence[str] | None) -> Axes:
    """Draw the triangle once on these axes, and name its corners."""
    if labels is not None and len(labels) != 3:
        raise ValueError(f"`labels` must name the three corners, but there are {len(labels)}.")
    ax = ax or plt.gca()
    if not any(text.get_gid() == "simplex" for text in ax.texts):
        ax.add_patch(Polygon(_CORNERS, fill=False, linewidth=0.8, zorder=1.5))
        for label, (x, y), offset in zip(_LABELS, _CORNERS, _LABEL_OFFSETS, strict=True):
            place: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "va": "center"}
            ax.annotate(label, (x, y), offset, gid="simplex", **place)
        ax.set(aspect="equal", xlim=(-0.06, 1.06), ylim=(-0.08, 0.95))
        ax.set_axis_off()
    corners = (text for text in ax.texts if text.get_gid() == "simplex")
    for text, label in zip(corners, () if labels is None else labels, strict=False):
        text.set_text(label)
    return ax
