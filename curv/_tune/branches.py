"""Divides branches among the ranks, and keeps all that were trained."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from curv._budget import OutOfTime
from curv._distributed import Ranks
from curv._tune.branch_run import BranchRequest, BranchRun
from curv._tune.branch_trainer import BranchTrainer

FORWARD_SHARE = 1 / 3  # of a training step's cost


class Branches:
    """Every rank holds the same `runs`, and so makes the same choices. `size` is the user's batch size."""

    def __init__(
        self, trainer: BranchTrainer, ranks: Ranks, size: int, announce: Callable[[BranchRequest], object]
    ) -> None:
        self.trainer, self.ranks, self.size, self._announce = trainer, ranks, size, announce
        self.runs: list[BranchRun] = []
        self.out_of_time = False
        self.start = ranks.gather(trainer.start)[0]  # the evaluation batches' losses before training
        self.total: int | None = None  # the number of training examples, once the data has ended
        self.evaluation_cost = FORWARD_SHARE * sum(batch.size for batch in trainer.eval_batches) / size  # in steps
        # BatchNorm needs two examples on each rank.
        self.smallest_size = max(ranks.gather(2 if trainer.cache.can_split else trainer.cache.first.size)) * ranks.count

    @property
    def start_loss(self) -> float:
        return float(self.start.mean())

    def train(self, requests: Sequence[BranchRequest], keep: bool = True) -> list[BranchRun]:
        """Trains as many of the first `requests` as there are ranks."""
        run = None
        with self.ranks.together(), suppress(OutOfTime):
            if self.ranks.index < len(requests):
                self._announce(requests[self.ranks.index])
                run = self.trainer.run(requests[self.ranks.index])
        shared = self.ranks.gather((run, self.trainer.cache.total))
        runs = [run for run, _ in shared if run]
        self.total = min((total for _, total in shared if total), default=None)
        self.runs += runs if keep else []
        if len(runs) < min(len(requests), self.ranks.count):
            self.out_of_time = True
            raise OutOfTime
        return runs

    def step_seconds(self, size: int) -> float:
        """On one device."""
        return min(run.step_seconds for run in self.runs if run.request.size == size)

    def step_cost(self, size: int) -> float:
        """The time of a step, in steps at the user's size."""
        return 1.0 if size == self.size else self.step_seconds(size) / self.step_seconds(self.size)

    def cost(self) -> float:
        """Of one rank's part of all branches so far and of their evaluation, in steps at the user's size."""
        costs = [run.trained_steps * self.step_cost(run.request.size) + self.evaluation_cost for run in self.runs]
        return self.evaluation_cost + math.fsum(costs) / self.ranks.count
