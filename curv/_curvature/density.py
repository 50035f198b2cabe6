"""The spectral density that `Operator.density` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from curv._curvature.density_figure import density_figure
from curv._stats.estimate import Estimate, mean_estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Density:
    """The distribution of a matrix's eigenvalues, as one quadrature rule for each random probe.

    The mean of f(λ) over all `size` eigenvalues is about `(weights * f(nodes)).sum(1).mean()`.

    Attributes:
        nodes: (probes, steps) eigenvalue estimates, ascending, in float64.
        weights: (probes, steps); each probe's sum to 1.
        size: The number of eigenvalues.
        kind: The kind of matrix.
    """

    nodes: Tensor
    weights: Tensor
    size: int
    kind: str

    def share_below(self, value: float) -> Estimate:
        """The share of eigenvalues under `value`.

        The interval adds the probes' noise to the weight of the two nodes around `value`, which bounds
        the quadrature's own error (the Chebyshev-Markov-Stieltjes inequalities).
        """
        below = (self.nodes < value).sum(1, keepdim=True)
        # Entry j + 1 is the weight of the first j nodes.
        sums = self.weights.new_zeros(len(self.weights), self.weights.shape[1] + 3)
        sums[:, 2:-1] = self.weights
        low, middle, high = (mean_estimate(sums.cumsum(1).gather(1, below + j)[:, 0]) for j in range(3))
        return Estimate(middle.value, max(low.low, 0.0), min(high.high, 1.0), middle.resolved, middle.reason)

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Draw the density on a signed log axis, into `ax` or a new figure, and return the figure."""
        probes, steps = self.nodes.shape
        title = f"{self.kind}: {self.size:,} eigenvalues ({probes} probes, {steps} Lanczos steps)"
        nodes, weights = self.nodes.flatten().numpy(), self.weights.flatten().numpy() / probes
        return density_figure(nodes, weights, self.size, title, ax)
