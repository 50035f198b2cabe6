"""The plot of a spectral density on a signed log axis."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LINEAR_SHARE = 1e-4  # of the largest |eigenvalue|: the axis is always linear below it
_KERNEL_WIDTH = 0.06  # in decades


def density_figure(
    counts_below: Callable[[np.ndarray], np.ndarray],
    span: tuple[float, float],
    unresolved: float,
    title: str,
    ax: "Axes | None" = None,
) -> "Figure":
    """Plots the slope of `counts_below` along the axis, so that the outliers and the bulk near zero both show.

    The eigenvalues lie within `span`. The axis is linear well beyond `unresolved` from zero: a log axis would
    stretch an even density there into a gap, and flatten a peak."""
    from matplotlib.figure import Figure
    from scipy.ndimage import gaussian_filter1d

    if ax is None:
        ax = Figure(figsize=(6.4, 3.6), layout="constrained").subplots()
    finest = np.round(np.log10(_LINEAR_SHARE * (np.abs(span).max() or 1.0)))
    linear = 10 ** max(finest, np.ceil(np.log10(2 * unresolved)) if unresolved else finest)
    ax.set_xscale("symlog", linthresh=linear)
    axis = ax.xaxis.get_transform()
    first, last = axis.transform(span) / linear  # a decade has length 1
    edges, step = np.linspace(first - 0.4, last + 0.4, 801, retstep=True)
    counts = np.diff(counts_below(axis.inverted().transform(edges * linear))) / step
    counts = gaussian_filter1d(counts, _KERNEL_WIDTH / step, mode="constant")
    eigenvalues = axis.inverted().transform((edges[1:] - step / 2) * linear)

    floor = 0.1  # a lone eigenvalue peaks near 7
    (line,) = ax.plot(eigenvalues, counts, linewidth=1)
    ax.fill_between(eigenvalues, floor, np.maximum(counts, floor), color=line.get_color(), alpha=0.25, lw=0)
    ax.axvline(0, color="0.6", linewidth=0.6)
    ax.set(yscale="log", ylim=(floor, 3 * counts.max()), xlim=eigenvalues[[0, -1]])
    ax.set(xlabel="eigenvalue", ylabel="eigenvalues per decade", title=title)
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure
