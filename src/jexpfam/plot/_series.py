"""A series over the hidden states that a model gives it."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jexpfam import hmm
from jexpfam.numerics._arrays import Data, as_numbers
from jexpfam.numerics._labels import row_labels
from jexpfam.plot._densities import line_style


def states(
    model: hmm.HMM, x: Data, *, times: Data | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw one sequence over bands of colour, which show its `hmm.most_likely_states`.

    Args:
        model: An HMM or its fit.
        x: Shape `(T,) + event_shape`. Each entry of an observation gets a line.
        times: Shape `(T,)`: numbers or dates. The default is the index of `x`, or the steps.
        ax: Where to draw; by default the current axes.
        **style: Passed to `ax.plot`, such as `label` or `color`.
    """
    path = np.asarray(hmm.most_likely_states(model, x))
    if path.ndim != 1:
        raise ValueError(f"`x` must be one sequence, but it holds {path.shape[:-1]} of them.")
    if path[0] < 0:
        raise ValueError("`x` has no likeliest states: it holds NaN, or the model rules it out.")
    if times is None:
        index = row_labels(x)
        times = index if getattr(index, "nlevels", 0) == 1 else np.arange(len(path))
    # A period of pandas stands at its start.
    times = np.asarray(getattr(getattr(times, "dt", times), "start_time", times))
    ax, values = ax or plt.gca(), np.reshape(as_numbers("x", x), (len(path), -1))
    ax.plot(times, values, **line_style(style, color="k", linewidth=0.8))

    places = np.asarray(ax.convert_xunits(times), float)
    edges = np.concatenate([places[:1], (places[1:] + places[:-1]) / 2, places[-1:]])
    starts = np.flatnonzero(np.diff(path, prepend=-1))
    spans = np.column_stack([edges[starts], np.diff(edges[starts], append=edges[-1])])
    limits = ax.get_ylim()  # matplotlib 3.9 would widen them for the bands
    for state in np.unique(path):
        look: dict[str, Any] = {"facecolor": f"C{state}", "alpha": 0.3, "label": f"state {state}"}
        bands = spans[path[starts] == state].tolist()
        ax.broken_barh(bands, (0, 1), transform=ax.get_xaxis_transform(), **look)
    ax.set(xmargin=0, ylim=limits)
    ax.legend(loc="upper right")
    return ax
