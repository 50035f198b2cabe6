"""The plot of a spectral density on a signed log axis."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LINEAR_SHARE = 1e-4  # of the largest |eigenvalue|: the axis is linear below it, and logarithmic above
_KERNEL_WIDTH = 0.06  # in decades


def density_figure(nodes: np.ndarray, weights: np.ndarray, size: int, title: str, ax: "Axes | None" = None) -> "Figure":
    """Smooth the nodes along the axis itself, so that the outliers and the bulk near zero both show."""
    from matplotlib.figure import Figure

    if ax is None:
        ax = Figure(figsize=(6.4, 3.6), layout="constrained").subplots()
    linear = 10 ** np.round(np.log10(_LINEAR_SHARE * (np.abs(nodes).max() or 1.0)))
    ax.set_xscale("symlog", linthresh=linear)
    axis = ax.xaxis.get_transform()
    positions = axis.transform(nodes) / linear  # a decade has length 1
    grid = np.linspace(positions.min() - 0.4, positions.max() + 0.4, 800)
    kernels = np.exp(-0.5 * ((grid[:, None] - positions) / _KERNEL_WIDTH) ** 2)
    counts = size * kernels @ weights / (_KERNEL_WIDTH * np.sqrt(2 * np.pi))
    eigenvalues = axis.inverted().transform(grid * linear)

    floor = 0.1  # a lone eigenvalue peaks near 7
    (line,) = ax.plot(eigenvalues, counts, linewidth=1)
    ax.fill_between(eigenvalues, floor, np.maximum(counts, floor), color=line.get_color(), alpha=0.25, lw=0)
    ax.axvline(0, color="0.6", linewidth=0.6)
    ax.set(yscale="log", ylim=(floor, 3 * counts.max()), xlim=eigenvalues[[0, -1]])
    ax.set(xlabel="eigenvalue", ylabel="eigenvalues per decade", title=title)
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure
