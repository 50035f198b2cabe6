"""One branch: what to train, and the loss curve that results."""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class BranchRequest:
    """A branch to train."""

    size: int
    rate: float
    limit: int  # the most steps
    span: float  # the first evaluation is at step limit / span
    level: float = -math.inf  # the target loss, at which it stops


@dataclass
class BranchRun:
    """The evaluation `losses` of a branch after each of `steps`, and what it cost."""

    size: int
    rate: float
    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    batch_losses: list[np.ndarray] = field(default_factory=list)  # for each of `steps`, (evaluation batches,)
    diverged: bool = False
    error: str = ""  # what the user's code raised as it diverged
    examples: int = 0
    passes: int = 1
    step_seconds: float = math.nan
    finished: bool = False

    def record(self, step: int, batch_losses: np.ndarray) -> None:
        self.steps.append(step)
        self.batch_losses.append(batch_losses)
        self.losses.append(float(batch_losses.mean()))

    def loss_at(self, step: float) -> float:
        return math.inf if self.diverged else float(np.interp(math.log1p(step), np.log1p(self.steps), self.losses))

    def steps_to(self, level: float) -> float:
        """The step from which the loss stays under `level`, interpolated on a logarithmic axis. Infinite if none."""
        if self.diverged or not self.losses[-1] <= level < self.losses[0]:
            return math.inf
        last = max(index for index, loss in enumerate(self.losses) if loss > level)
        (above, below), before = self.losses[last : last + 2], max(self.steps[last], 1)
        return before * (self.steps[last + 1] / before) ** ((above - level) / (above - below))

    def expected_at(self, level: float) -> int | None:
        """The step just after the loss should reach `level`, from the last two evaluations. None if that is far."""
        (before, last), (above, loss) = self.steps[-2:], self.losses[-2:]
        if not before or not loss - level < above - loss:
            return None
        return math.ceil(1.08 * last * (last / before) ** ((loss - level) / (above - loss)))
