"""Finds the best peak rate for the whole run at the user's batch size, from branches of two lengths."""

import math
from dataclasses import dataclass

from curv._tune.branch_run import BranchRequest, BranchRun, Fall
from curv._tune.branches import Branches
from curv._tune.rate_curve import RateCurve

SHORTEST_BRANCH = 20
STRETCH = 4  # the run's length over a long branch's, and that over a short branch's
COST_IN_BRANCHES = 6  # what a search may cost, in long branches
# The best rate falls as the run's length to this power: the first after a full decay, the second at a constant rate.
EXPONENTS = 0.15, 0.35
SHORT_RUN_BIAS = 0.15  # taken off that power for the first factor of STRETCH, since the early steps favour low rates
DECAY_FACTOR = 2  # a linear decay is tried from this multiple of the best constant rate


@dataclass
class RateSearch:
    """`short` branches find the rate to within a factor of 4, and `long` ones to within 2.

    Each curve is set once its search has ended. `decayed` is a branch with a linear decay, if the rate is constant.
    `steps` is the length of a long branch. With `may_shorten`, it is shortened to what the budget and the time allow.
    """

    branches: Branches
    steps: int
    horizon: int
    budget: float  # in steps
    may_shorten: bool
    short: RateCurve | None = None
    long: RateCurve | None = None
    decayed: BranchRun | None = None

    def run(self, short_steps: int) -> None:
        branches, deadline = self.branches, self.branches.trainer.deadline
        is_constant, started = branches.trainer.schedule.name == "constant", deadline.elapsed
        self.short = short = RateCurve(branches, branches.size, short_steps).search(0, 2, wide=True)
        self._limit_budget(deadline.elapsed - started)
        budget = self.budget - is_constant * (short_steps + branches.evaluation_cost)
        if self.may_shorten:  # so that three long branches fit, and in a time limit four
            length = (budget - branches.cost()) / (4 if deadline.is_set else 3) - branches.evaluation_cost
            self.steps = int(min(self.steps, max(length, 2 * short_steps, SHORTEST_BRANCH)))
        guess = self.power_at(self.steps, short) if short.fall.value > 0 else 0
        self.long = RateCurve(branches, branches.size, self.steps).search(round(2 * guess) / 2, 1, budget)
        if is_constant and self.is_resolved:
            curve = self.long if branches.cost() + self.steps + branches.evaluation_cost <= self.budget else short
            rate = DECAY_FACTOR * curve.rate(curve.lowest[0])
            (self.decayed,) = branches.train([BranchRequest(branches.size, rate, curve.steps, decayed=True)])

    def _limit_budget(self, short_seconds: float) -> None:
        """To the steps that fit in the time that is left, at the short branches' pace."""
        branches, deadline = self.branches, self.branches.trainer.deadline
        each = short_seconds / (branches.cost() - branches.evaluation_cost)
        left = (deadline.seconds - deadline.elapsed) / each if deadline.is_set and each else math.inf
        affordable = min(branches.ranks.gather(0.9 * left))
        self.budget = min(self.budget, branches.cost() + affordable)

    def power_at(self, steps: int, curve: RateCurve) -> float:
        """The best power for a run of `steps`, extrapolated from `curve`."""
        after_decay, constant = EXPONENTS
        exponent = after_decay + (constant - after_decay) * self.branches.trainer.schedule.final_share
        stretch = steps / curve.steps
        return curve.lowest[0] - exponent * math.log2(stretch) + SHORT_RUN_BIAS * math.log2(min(stretch, STRETCH))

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
