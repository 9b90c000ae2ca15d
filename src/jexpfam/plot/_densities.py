"""Scalar data against a distribution: its density over a histogram, or its quantiles."""

from collections.abc import Callable
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jexpfam import mixture as mixtures
from jexpfam.core import _unbatched as unbatched
from jexpfam.core._density import in_domain, log_prob
from jexpfam.core._family import Family, require_family
from jexpfam.core._sampling import sample
from jexpfam.core._tails import quantile
from jexpfam.core.inputs._rows import as_weights, check_finite, check_weights, count_rows
from jexpfam.core.supports._entrywise import Finite
from jexpfam.numerics._arrays import Data, as_numbers, leading_shape

_NUM_POINTS = 400
_MAX_BINS = 100
_NUM_DRAWS = 2000
_MAX_POINTS = 2000


def density(
    family: Family,
    eta: Data,
    x: Data | None = None,
    *,
    weights: Data | None = None,
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw `p(x | η)` over the data: a curve and a histogram, or dots and bars if it is discrete.

    Args:
        family: A family of scalar observations. It is taken as continuous if it names no support.
        eta: Natural parameters. Each member of a batch gets its own curve.
        x: Observations of shape `(N,)`.
        weights: Shape `(N,)`; they count as repeated rows.
        limits: The range to draw. The default is that of `x`, or else of draws from the family.
        ax: Where to draw; by default the current axes.
        **style: Passed to `ax.plot`, such as `label` or `color`.
    """
    if hasattr(family, "natural_params") or hasattr(eta, "natural_params"):
        raise TypeError(
            "Draw a fit as `density(fit.family, fit.natural_params, x)`, or a mixture as "
            "`mixture_density(fit, x)`."
        )
    _require_scalars(family)
    eta = np.asarray(as_numbers("eta", eta))
    leading_shape("eta", eta, family.param_shape)
    members = eta.reshape(-1, *family.param_shape)
    if not np.all(in_domain(family, members)):
        raise ValueError(f"`eta` is outside the domain of the {family.name} family: {eta}.")
    ax = ax or plt.gca()
    grid = _draw_data(
        ax, family, x, weights, limits, lambda *k: sample(k[0], family, members, k[1])
    )
    _draw_curves(ax, family, grid, np.exp(log_prob(family, members, grid[:, None])), style)
    return ax


def mixture_density(
    mixture: mixtures.Mixture,
    x: Data | None = None,
    *,
    weights: Data | None = None,
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw a mixture, or its fit, as `density` does, with each weighted component dashed."""
    if not isinstance(mixture, mixtures.Mixture):
        raise TypeError(f"`mixture` must come from `jexpfam.mixture`, not be {mixture!r}.")
    family, ax = mixture.family, ax or plt.gca()
    _require_scalars(family)
    grid = _draw_data(
        ax, family, x, weights, limits, lambda *k: mixtures.sample(k[0], mixture, k[1])
    )
    _draw_curves(
        ax,
        family,
        grid,
        np.exp(mixtures.log_prob(mixture, grid)),
        line_style(style, color="k"),
    )
    components = np.exp(log_prob(family, mixture.natural_params, grid[:, None]))
    ax.plot(grid, components * np.asarray(mixture.weights), "--", linewidth=1.2)
    return ax


def line_style(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """A user's keywords for `ax.plot`, which may be aliases such as `lw`, over our defaults."""
    return defaults | normalize_kwargs(style, Line2D)


def _require_scalars(family: Family) -> None:
    require_family(family)
    if family.event_shape or family.batch_shape:
        raise ValueError(
            f"A density is drawn for scalar observations that share the family's `args`, but "
            f"{family} has event shape {family.event_shape} and batch shape {family.batch_shape}. "
            "For three proportions, use `simplex_density`."
        )


def _read_sample(family: Family, x: Data, weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """The observations that have a weight, and their shares of it."""
    x = np.asarray(as_numbers("x", x), float)
    check_weights(weights := as_weights(weights, count_rows(family, "x", x)))
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    check_finite("x", x, weights > 0)
    return x[weights > 0], weights[weights > 0] / weights.sum()


def _draw_data(
    ax: Axes,
    family: Family,
    x: Data | None,
    weights: Any,
    limits: tuple[float, float] | None,
    draw: Callable[[jax.Array, tuple[int]], jax.Array],
) -> np.ndarray:
    """Draw the histogram, if there are data, and return the points at which to evaluate."""
    support = unbatched.support_of(family)
    if x is not None:
        x, weights = _read_sample(family, x, weights)
    if limits is not None:
        low, high = limits
        if not -np.inf < low < high < np.inf:
            raise ValueError(f"`limits` must be two finite numbers in rising order, not {limits}.")
    elif x is not None:
        low, high = x.min(), x.max()
    elif support is None and family.sampler is None:
        raise ValueError(f"The {family.name} family names no support, so pass `x` or `limits`.")
    else:
        low, high = np.quantile(np.asarray(draw(jax.random.key(0), (_NUM_DRAWS,))), [0.001, 0.999])

    if unbatched.is_discrete(family):
        if isinstance(support, Finite):
            grid = np.sort(np.asarray(support.points, float))
            grid = grid if limits is None else grid[(low <= grid) & (grid <= high)]
        else:
            grid = np.arange(np.floor(low), high + 1, max(1, (high - low) // _NUM_POINTS))
            ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        if x is not None and high - low > _MAX_BINS and not isinstance(support, Finite):
            width = np.ceil((high - low + 1) / min(_MAX_BINS, 2 * len(x) ** (1 / 3)))
            _draw_bins(ax, x, weights, np.arange(np.floor(low), high + width + 1, width) - 0.5)
        elif x is not None:
            width = 0.8 * np.min(np.diff(grid), initial=np.ptp(grid) or 1)
            ax.bar(grid, [weights[x == point].sum() for point in grid], width, color="0.82")
        return grid

    if x is not None:
        count = len(np.histogram_bin_edges(x, "auto", (low, high))) - 1
        edges = np.histogram_bin_edges(x, min(count, _MAX_BINS), (low, high))
        low, high = edges[0], edges[-1]
        _draw_bins(ax, x, weights, edges)
    return np.linspace(low, high, _NUM_POINTS)


def _draw_bins(ax: Axes, x: np.ndarray, shares: Any, edges: np.ndarray) -> None:
    # Shares are of all rows, so that bars keep the density's scale when `limits` cut some off.
    heights = np.histogram(x, edges, weights=shares)[0] / np.diff(edges)
    ax.bar(edges[:-1], heights, np.diff(edges), align="edge", color="0.82")


def _draw_curves(
    ax: Axes, family: Family, grid: np.ndarray, values: np.ndarray, style: dict[str, Any]
) -> None:
    is_discrete = unbatched.is_discrete(family)
    dots = is_discrete and len(grid) <= _MAX_BINS
    ax.plot(grid, values, "o:" if dots else "-", **style)
    ax.set(xlabel="x", ylabel="probability" if is_discrete else "density")


def qq(
    family: Family,
    eta: Data,
    x: Data,
    *,
    weights: Data | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the sorted data against the member's quantiles at `(i − ½)/N`, with the line `y = x`.

    Of more than 2,000 rows a selection is drawn, which keeps the extremes.

    Args:
        family: A family of scalar observations, with the same `args` for every row.
        eta: The natural parameters of one member, such as an estimate's `natural_params`.
        x: Observations of shape `(N,)`.
        weights: Shape `(N,)`. A row stands at the middle of its share of the weight.
        ax: Where to draw; by default the current axes.
        **style: Passed to `ax.plot`, such as `label` or `color`.
    """
    require_family(family)
    if family.event_shape:
        raise ValueError(f"`qq` needs scalar observations, not ones of shape {family.event_shape}.")
    if np.ndim(inside := in_domain(family, eta)):
        raise ValueError(
            f"`qq` takes one member, but `eta` and the family's `args` have batch shape "
            f"{inside.shape}. For a member to each row, plot `jexpfam.cdf(family, eta, x)`."
        )
    if not inside:
        raise ValueError(f"`eta` is outside the domain of the {family.name} family: {eta}.")
    x, weights = _read_sample(family, x, weights)
    order = np.argsort(x)
    levels = np.cumsum(weights[order]) - weights[order] / 2
    ranks = np.arange(len(order))
    if len(order) > _MAX_POINTS:  # spaced like a cosine, they are dense in both tails
        shares = (1 - np.cos(np.linspace(0, np.pi, _MAX_POINTS))) / 2
        ranks = np.unique(np.round(shares * ranks[-1]).astype(int))
    expected = np.asarray(quantile(family, eta, levels[ranks]))

    ax = ax or plt.gca()
    ax.plot(
        expected,
        x[order][ranks],
        **line_style(style, marker=".", linestyle=""),
    )
    ax.axline((expected[0],) * 2, slope=1, color="0.6", linewidth=1)
    ax.set(xlabel=f"quantiles of the {family.name} family", ylabel="data")
    return ax
