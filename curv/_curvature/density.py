"""The spectral density that `Operator.density` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from curv._curvature.density_figure import DensityCurve, density_figure
from curv._stats.estimate import Estimate, mean_estimate

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Density:
    """The distribution of a matrix's eigenvalues, as one quadrature rule for each random probe.

    The mean of f(λ) over all `size` eigenvalues is about `(weights * f(nodes)).sum(1).mean()`, if f is smooth.
    A node is not an eigenvalue: it stands for all those around it, as far as the next nodes. One node is at zero,
    unless the spectrum has a gap there. `share_below` counts eigenvalues, with an interval for that resolution.

    Attributes:
        nodes: (probes, steps) quadrature points, ascending, in float64.
        weights: (probes, steps); each probe's sum to 1.
        size: The number of eigenvalues.
        kind: The kind of matrix.
        residuals: (probes, steps); ‖Av − λv‖ for each node, which is small where it has converged to an eigenvalue.
    """

    nodes: Tensor
    weights: Tensor
    size: int
    kind: str
    residuals: Tensor | None = None

    def share_below(self, value: float) -> Estimate:
        """The share of eigenvalues under `value`.

        The interval adds the probes' noise to the weight of the two nodes around `value`, which bounds
        the quadrature's own error (the Chebyshev-Markov-Stieltjes inequalities).
        """
        below = (self.nodes < value).sum(1, keepdim=True)
        # Entry j + 1 is the weight of the first j nodes.
        sums = self.weights.new_zeros(len(self.weights), self.weights.shape[1] + 3)
        sums[:, 2:-1] = self.weights
        low, high = (mean_estimate(sums.cumsum(1).gather(1, below + j)[:, 0]) for j in (0, 2))
        middle = mean_estimate(self._shares_below(self.nodes.new_tensor([value]))[0])
        return Estimate(middle.value, max(low.low, 0.0), min(high.high, 1.0), middle.resolved, middle.reason)

    def _reach(self) -> tuple[Tensor, Tensor]:
        """Returns how far each node's weight is spread below and above it: to the next node, or by its residual."""
        gaps = self.nodes.diff(dim=1)
        unbounded = torch.full_like(self.nodes[:, :1], torch.inf)
        ends = (gaps[:, :1], gaps[:, -1:]) if gaps.numel() else (unbounded, unbounded)
        below, above = torch.cat([ends[0], gaps], 1), torch.cat([gaps, ends[1]], 1)
        if self.kind != "hessian":  # the others have no negative eigenvalues
            below = below.minimum(self.nodes.clamp_min(0))
        residuals = torch.zeros_like(self.nodes) if self.residuals is None else self.residuals
        return below.minimum(residuals), above.minimum(residuals)

    def _shares_below(self, values: Tensor) -> Tensor:
        """Returns the share of eigenvalues under each value, (values, probes), with each node spread as a triangle."""
        below, above = self._reach()
        offsets = values[:, None, None] - self.nodes
        left = (below / (below + above)).nan_to_num(0)
        rising = left * (1 + offsets / below).nan_to_num(0).clamp(0, 1).square()
        falling = 1 - (1 - left) * (1 - offsets / above).nan_to_num(0).clamp(0, 1).square()
        return (torch.where(offsets > 0, falling, rising) * self.weights).sum(2)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each node of each probe, with the columns `probe`, `node` and `weight`."""
        import pandas as pd

        probes = np.arange(len(self.nodes)).repeat(self.nodes.shape[1])
        nodes, weights = (each.flatten().tolist() for each in (self.nodes, self.weights))
        return pd.DataFrame({"probe": probes, "node": nodes, "weight": weights})

    def plot(self, *, ax: "Axes | None" = None, label: str | None = None) -> "Figure":
        """Draw the density on a signed log axis, into `ax` or a new figure, and return the figure.

        The axis is linear as far from zero as eigenvalues are not told apart. More `steps` resolve finer.
        Densities drawn into one `ax` share their axes, and its legend has each one's `label`."""
        probes, steps = self.nodes.shape
        title = f"{self.kind}: {self.size:,} eigenvalues ({probes} probes, {steps} Lanczos steps)"
        below, above = self._reach()
        lowest, highest = self.nodes - below, self.nodes + above
        # From the node that is nearest to zero, if its eigenvalues reach there.
        nearest = self.nodes.abs().argmin(1, keepdim=True)
        unresolved = (torch.maximum(-lowest, highest) * (lowest <= 0) * (highest >= 0)).gather(1, nearest).mean()

        def counts_below(values: np.ndarray) -> np.ndarray:
            parts = torch.from_numpy(values).split(64)
            return torch.cat([self._shares_below(part).mean(1) for part in parts]).numpy() * self.size

        span = float(lowest.min()), float(highest.max())
        return density_figure(DensityCurve(counts_below, span, float(unresolved), title, label), ax)
