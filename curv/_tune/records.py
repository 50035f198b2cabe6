"""The rows of a `Tuning`: one for each branch, and one for each batch size."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Branch:
    """One short training run: the evaluation `losses` after each of `steps`. The first is from before training."""

    batch_size: int
    learning_rate: float
    steps: tuple[int, ...]
    losses: tuple[float, ...]
    diverged: bool


@dataclass(frozen=True)
class Cost:
    """What the rest of the run takes at one batch size, at its best `learning_rate`.

    `steps` comes from the fitted curve at the horizon, and `branch_steps` is what the best branch needed to reach
    the target loss. A step is accumulated from `passes` backward passes.
    """

    batch_size: int
    learning_rate: float
    steps: float
    seconds: float
    branch_steps: float
    passes: int

    @property
    def examples(self) -> float:
        return self.steps * self.batch_size
