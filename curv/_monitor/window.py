"""The simple noise scale over the last steps of a run."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from curv._stats.estimate import Estimate, ratio_estimate


class StepMoments(NamedTuple):
    """One optimizer step's measurement."""

    sq_norms: Sequence[float]  # for each parameter: unbiased ‖∇L‖², or zero if it is left out
    variances: Sequence[float]  # likewise, tr Σ
    covered: float  # the share of the squared gradient norm in the parameters that are not left out
    examples: float
    tokens: float

    @classmethod
    def of(cls, moments: Iterable[Sequence[float]], covered: float, examples: float, tokens: float) -> "StepMoments":
        """From a pair (‖∇L‖², tr Σ) for each parameter. NumPy is slower here, as its code is not in the CPU's cache."""
        sq_norms, variances = zip(*moments, strict=True)
        return cls(array("d", sq_norms), array("d", variances), covered, examples, tokens)


class Window:
    """Averages ‖∇L‖² and tr Σ separately over the last `length` steps, and divides last."""

    def __init__(self, length: int, steps: Sequence[StepMoments] = ()) -> None:
        self.length = length
        self.steps: deque[StepMoments] = deque(maxlen=length)
        # The steps' totals. They are read at each step, so they are kept in contiguous arrays.
        self._sq_norms, self._variances, self._examples, self._tokens = self._columns = [array("d") for _ in range(4)]
        for step in steps:
            self.add(step)

    def add(self, step: StepMoments) -> None:
        self.steps.append(step)
        totals = sum(step.sq_norms), sum(step.variances), step.examples, step.tokens
        for column, total in zip(self._columns, totals, strict=True):
            column.append(total)
            del column[: -self.length]

    def total(self) -> Estimate:
        return _ratio(self._sq_norms, self._variances)

    def per_parameter(self, columns: Sequence[tuple[int, str]]) -> dict[str, Estimate]:
        sq_norms = list(zip(*(step.sq_norms for step in self.steps), strict=True))
        variances = list(zip(*(step.variances for step in self.steps), strict=True))
        return {name: _ratio(sq_norms[index], variances[index]) for index, name in columns}

    def tokens_per_example(self) -> float:
        return sum(self._tokens) / sum(self._examples)


def _ratio(sq_norms: Sequence[float], variances: Sequence[float]) -> Estimate:
    """Jackknifed over steps. Both sums have the same number of terms, so they need not be means."""
    # Leaving one of n steps out moves a sum by n / (n − 1) times that step's value, apart from a constant.
    stretch = len(sq_norms) / max(len(sq_norms) - 1, 1)
    return ratio_estimate(sum(variances), sum(sq_norms), variances, sq_norms, covariance_scale=stretch**2)
