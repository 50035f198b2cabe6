"""The simple noise scale over the last steps of a run."""

from array import array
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
        # The steps' totals. They are read at each step, and numbers that lie together are quicker to fetch.
        self._sq_norms, self._variances, self._examples, self._tokens = self._columns = [array("d") for _ in range(4)]
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        totals = *map(sum, zip(*step.moments.tolist(), strict=True)), step.examples, step.tokens
        for column, total in zip(self._columns, totals, strict=True):
            column.append(total)
            del column[: -self.length]

    def total(self) -> Estimate:
        return _ratio(self._sq_norms, self._variances)

    def per_parameter(self, columns: Sequence[tuple[int, str]]) -> dict[str, Estimate]:
        moments = np.array([step.moments for step in self.steps])
        return {name: _ratio(*moments[:, index].T.tolist()) for index, name in columns}

    def tokens_per_example(self) -> float:
        return sum(self._tokens) / sum(self._examples)


def _ratio(sq_norms: Sequence[float], variances: Sequence[float]) -> Estimate:
    """Jackknifed over steps. Both sums have the same number of terms, so they need not be means."""
    # Leaving one of n steps out moves a sum by n / (n − 1) times that step's value, apart from a constant.
    stretch = len(sq_norms) / max(len(sq_norms) - 1, 1)
    return ratio_estimate(sum(variances), sum(sq_norms), variances, sq_norms, covariance_scale=stretch**2)
