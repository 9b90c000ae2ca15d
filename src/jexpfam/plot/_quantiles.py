"""Data against the quantiles of a distribution."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jexpfam.core._density import in_domain
from jexpfam.core._family import Family, require_family
from jexpfam.core._tails import quantile
from jexpfam.numerics._arrays import Data
from jexpfam.plot._densities import _read_sample

_MAX_POINTS = 2000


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
    ax.plot(expected, x[order][ranks], **{"marker": ".", "linestyle": "", **style})
    ax.axline((expected[0],) * 2, slope=1, color="0.6", linewidth=1)
    ax.set(xlabel=f"quantiles of the {family.name} family", ylabel="data")
    return ax
