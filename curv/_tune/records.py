"""The rows of a `Tuning`: one for each branch, and one for each batch size."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Branch:
    """One short training run: the evaluation `losses` after each of `steps`. The first is from before training.

    It has your schedule, or a linear decay in place of a constant rate if `decayed`."""

    batch_size: int
    learning_rate: float
    steps: tuple[int, ...]
    losses: tuple[float, ...]
    diverged: bool
    decayed: bool = False


@dataclass(frozen=True)
class Cost:
    """What the rest of the run takes at one batch size, at its best `learning_rate`.

    With the schedule fitted into `steps`, it gets as far as your own run. `branch_steps` is what a branch needed to
    get as far as one at your size. A step is accumulated from `passes` backward passes.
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
