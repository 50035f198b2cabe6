"""The plot of spectral densities on a signed log axis."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LINEAR_SHARE = 1e-4  # of the largest |eigenvalue|: the axis is always linear below it
_KERNEL_WIDTH = 0.06  # in decades
_FLOOR = 0.1  # a lone eigenvalue peaks near 7


class DensityCurve(NamedTuple):
    """The number of eigenvalues below any value. They lie in `span`, and are not told apart within ±`unresolved`."""

    counts_below: Callable[[np.ndarray], np.ndarray]
    span: tuple[float, float]
    unresolved: float
    title: str
    label: str | None


# By line. A further density can change the axis, on which the earlier curves' heights depend.
_curves: WeakKeyDictionary[Any, DensityCurve] = WeakKeyDictionary()


def density_figure(curve: DensityCurve, ax: "Axes | None" = None) -> "Figure":
    """Plots the slope of `counts_below` along the axis, so that the outliers and the bulk near zero both show.

    The axis is linear well beyond `unresolved` from zero: a log axis would stretch an even density there into a gap,
    and flatten a peak."""
    from matplotlib.figure import Figure
    from scipy.ndimage import gaussian_filter1d

    if ax is None:
        ax = Figure(figsize=(6.4, 3.6), layout="constrained").subplots()
    _curves[ax.plot([], [], linewidth=1)[0]] = curve
    curves = {line: _curves[line] for line in ax.lines if line in _curves}
    ends = np.array([each.span for each in curves.values()])
    unresolved = max(each.unresolved for each in curves.values())
    finest = np.round(np.log10(_LINEAR_SHARE * (np.abs(ends).max() or 1.0)))
    linear = 10 ** max(finest, np.ceil(np.log10(2 * unresolved)) if unresolved else finest)
    ax.set_xscale("symlog", linthresh=linear)
    axis = ax.xaxis.get_transform()
    first, last = axis.transform([ends.min(), ends.max()]) / linear  # a decade has length 1
    edges, step = np.linspace(first - 0.4, last + 0.4, 801, retstep=True)
    eigenvalues = axis.inverted().transform((edges[1:] - step / 2) * linear)

    for area in [area for area in ax.collections if area.get_gid() == __name__]:
        area.remove()
    highest = 0.0
    for line, each in curves.items():
        counts = np.diff(each.counts_below(axis.inverted().transform(edges * linear))) / step
        counts = gaussian_filter1d(counts, _KERNEL_WIDTH / step, mode="constant")
        line.set_data(eigenvalues, counts)
        heights, alpha = np.maximum(counts, _FLOOR), 0.25 / len(curves)
        ax.fill_between(eigenvalues, _FLOOR, heights, color=line.get_color(), alpha=alpha, lw=0, gid=__name__)
        highest = max(highest, counts.max())
    if len(curves) == 1:
        ax.axvline(0, color="0.6", linewidth=0.6)
    if labels := {line: str(each.label) for line, each in curves.items() if each.label is not None}:
        for text in ax.legend(labels, labels.values()).get_texts():
            text.set_parse_math(False)
    titles = {each.title for each in curves.values()}
    ax.set(yscale="log", ylim=(_FLOOR, 3 * highest), xlim=eigenvalues[[0, -1]])
    ax.set(xlabel="eigenvalue", ylabel="eigenvalues per decade", title=titles.pop() if len(titles) == 1 else "")
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure
