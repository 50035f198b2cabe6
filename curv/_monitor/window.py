"""The simple noise scale over the last steps of a run."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from curv._stats.estimate import Estimate, ratio_estimate


class Step(NamedTuple):
    """One optimizer step's measurement."""

    moments: np.ndarray  # (parameters, 2): unbiased ‖∇L‖² and tr Σ, zero for a parameter that is left out
    covered: float  # the share of the squared gradient norm in the parameters that are not left out
    examples: float
    tokens: float


class Window:
    """Averages ‖∇L‖² and tr Σ separately over the last `length` steps, and divides last."""

    def __init__(self, length: int, steps: Sequence[Step] = ()) -> None:
        self.length = length
        self.steps: deque[Step] = deque(maxlen=length)
        self._totals: deque[np.ndarray] = deque(maxlen=length)
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self._totals.append(step.moments.sum(0))

    def total(self) -> Estimate:
        return _ratio(np.array(self._totals))

    def per_parameter(self, columns: Sequence[tuple[int, str]]) -> dict[str, Estimate]:
        moments = np.array([step.moments for step in self.steps])
        return {name: _ratio(moments[:, index]) for index, name in columns}

    def tokens_per_example(self) -> float:
        return sum(step.tokens for step in self.steps) / sum(step.examples for step in self.steps)


def _ratio(moments: np.ndarray) -> Estimate:
    """Jackknifed over steps. Both sums have the same number of terms, so they need not be means."""
    sums = moments.sum(0)
    replicates = (sums - moments) * len(moments) / max(len(moments) - 1, 1)
    return ratio_estimate(float(sums[1]), float(sums[0]), replicates[:, 1], replicates[:, 0])
