"""One branch: what to train, and the loss that it reaches."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class BranchRequest:
    """A short run of `steps` at the peak `rate`. It has the user's schedule, or a linear decay if `decayed`."""

    size: int
    rate: float
    steps: int
    decayed: bool = False


@dataclass
class BranchRun:
    """What a branch reached and what it cost."""

    request: BranchRequest
    batch_losses: np.ndarray  # (evaluation batches,) at the last weights; infinite if training broke down
    trained_steps: int = 0
    examples: int = 0
    passes: int = 1
    step_seconds: float = math.nan
    diverged: bool = False
    training_loss: float = math.nan  # the mean over its last steps
    factor: float = math.nan  # on its rate, at which noise and progress would balance
    error: str = ""  # what the user's code raised as it diverged

    @property
    def loss(self) -> float:
        return float(self.batch_losses.mean())


@dataclass(frozen=True)
class Fall:
    """By how much the loss fell, with the standard error that comes from the choice of evaluation examples."""

    value: float
    error: float

    @classmethod
    def between(cls, before: np.ndarray, after: np.ndarray) -> "Fall":
        """From the losses of the same evaluation batches."""
        if not (np.isfinite(before).all() and np.isfinite(after).all()):
            return cls(math.nan, math.nan)
        falls = before - after
        return cls(float(falls.mean()), float(falls.std(ddof=1)) / math.sqrt(len(falls)) if len(falls) > 1 else 0.0)

    @property
    def is_clear(self) -> bool:
        return self.value > 2 * self.error
