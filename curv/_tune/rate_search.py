"""Finds the best peak rate for the whole run at the user's batch size, from branches of two lengths."""

import math
from dataclasses import dataclass

import numpy as np

from curv._tune.branch_run import BranchRequest, BranchRun, Fall
from curv._tune.branches import Branches
from curv._tune.rate_curve import RateCurve

SHORTEST_BRANCH = 20
STRETCH = 4  # the run's length over a long branch's, and that over a short branch's
COST_IN_BRANCHES = 6  # what a search may cost, in long branches
# The best rate falls as the run's length to this power. Beyond a factor of STRETCH, a constant rate falls faster.
EXPONENT, CONSTANT_EXTRA = 0.2, 0.1
# Where a branch overfits, the run does so more. In sweeps, that asked for up to 6 times less.
OVERFITTING_EXPONENT, REPEATING_EPOCHS = 0.6, 1.5
TIMED_STEPS = 12  # of the branch that measures the pace, under a time limit
DECAY_FACTOR = 2  # a linear decay is tried from this multiple of the best constant rate


@dataclass
class RateSearch:
    """`short` branches find the rate to within a factor of 4, and `long` ones to within 2.

    `short` is set once its search has ended, and `long` also if the time ends it. `decayed` is a branch with a
    linear decay, if the rate is constant. `steps` is the length of a long branch. With `may_shorten`, it is shortened
    to what the budget and the time allow.
    """

    branches: Branches
    steps: int
    horizon: int
    budget: float  # in steps
    may_shorten: bool
    short: RateCurve | None = None
    long: RateCurve | None = None
    decayed: BranchRun | None = None
    overfitting_factor: float = 1.0  # that the rate is divided by

    def run(self, short_steps: int) -> None:
        branches, deadline = self.branches, self.branches.trainer.deadline
        if deadline.is_set and self.may_shorten and short_steps > TIMED_STEPS:
            short_steps = min(short_steps, self._affordable_short_steps())
        is_constant, started = branches.trainer.schedule.name == "constant", deadline.elapsed
        self.short = short = RateCurve(branches, branches.size, short_steps).search(0, 2, wide=True)
        self._limit_budget(deadline.elapsed - started)
        budget = self.budget - is_constant * (short_steps + branches.evaluation_cost)
        if self.may_shorten:  # so that three long branches fit, and in a time limit four
            length = (budget - branches.cost()) / (4 if deadline.is_set else 3) - branches.evaluation_cost
            self.steps = int(min(self.steps, max(length, 2 * short_steps, SHORTEST_BRANCH)))
        guess = self.power_at(self.steps, short, short.lowest[0]) if short.fall.is_clear else short.cautious_power
        long = RateCurve(branches, branches.size, self.steps)
        try:
            long.search(round(2 * guess) / 2, 1, budget)
        finally:
            if long.runs:
                self.long, self.overfitting_factor = long, self._overfitting_factor(long.best)
        assert self.long
        if is_constant and self.is_resolved:
            curve = self.long if branches.cost() + self.steps + branches.evaluation_cost <= self.budget else short
            rate = DECAY_FACTOR * curve.rate(curve.lowest[0])
            (self.decayed,) = branches.train([BranchRequest(branches.size, rate, curve.steps, decayed=True)])

    def _affordable_short_steps(self) -> int:
        """From the pace of real steps. The plan knew only that of a pass, without the optimizer."""
        branches, deadline = self.branches, self.branches.trainer.deadline
        request, started = BranchRequest(branches.size, branches.trainer.optimizers.rate, TIMED_STEPS), deadline.elapsed
        trained = min(run.trained_steps for run in branches.train([request] * branches.ranks.count, keep=False))
        each = (deadline.elapsed - started) / (trained + branches.evaluation_cost)
        left = min(branches.ranks.gather((deadline.seconds - deadline.elapsed) / each if each else self.budget))
        length = min(left, self.budget) / COST_IN_BRANCHES - 2 * branches.evaluation_cost
        return int(max(length, SHORTEST_BRANCH) // STRETCH)

    def _overfitting_factor(self, run: BranchRun) -> float:
        """Above 1 if the branch repeated its data, and its held-out loss is above its training loss."""
        repeats = run.examples >= REPEATING_EPOCHS * (self.branches.total or math.inf)
        gap = Fall.between(run.batch_losses, np.full_like(run.batch_losses, run.training_loss))
        return min(self.horizon / self.steps, STRETCH) ** OVERFITTING_EXPONENT if repeats and gap.is_clear else 1.0

    def _limit_budget(self, short_seconds: float) -> None:
        """To the steps that fit in the time that is left, at the short branches' pace."""
        branches, deadline = self.branches, self.branches.trainer.deadline
        each = short_seconds / (branches.cost() - branches.evaluation_cost)
        left = (deadline.seconds - deadline.elapsed) / each if deadline.is_set and each else math.inf
        affordable = min(branches.ranks.gather(0.9 * left))
        self.budget = min(self.budget, branches.cost() + affordable)

    def power_at(self, steps: int, curve: RateCurve, power: float) -> float:
        """The best power for a run of `steps`, if `power` is the best for the branches of `curve`."""
        stretch, extra = steps / curve.steps, CONSTANT_EXTRA * self.branches.trainer.schedule.final_share
        return power - EXPONENT * math.log2(stretch) - extra * math.log2(max(stretch / STRETCH, 1))

    @property
    def power(self) -> float:
        """The best one for the whole run."""
        assert self.long
        return self.power_at(self.horizon, self.long, self.long.balanced_power) - math.log2(self.overfitting_factor)

    @property
    def late_fall(self) -> Fall:
        """From the best short branch to the best long one."""
        assert self.short and self.long
        return Fall.between(self.short.best.batch_losses, self.long.best.batch_losses)

    @property
    def is_resolved(self) -> bool:
        """Whether the branches made enough progress to choose a rate by.

        A small fall that ends within the short branches is no evidence: a new head that learns the classes' frequencies
        has one, and does best at a rate that destroys the rest of the model.
        """
        if not self.long:
            return False
        fall = self.long.fall
        is_large = fall.value > max(abs(self.branches.start_loss) / 4, fall.error)
        return is_large or (fall.is_clear and self.late_fall.is_clear)
