"""The final loss against the learning rate, at one batch size and one length of branch."""

import math
from statistics import median

from curv._tune.branch_run import BranchRequest, BranchRun, Fall
from curv._tune.branches import Branches
from curv._tune.fit import lowest_point

MOST_DOUBLINGS = 14  # rates are tried within a factor of 2 ** this of the user's
_PLATEAU = 0.03  # two losses that differ by under this share of the fall may both be those of a collapsed model
_FURTHEST_SHIFT = 0.5  # of the power, from that of least loss
_BELOW_HARM = 4  # doublings
_UNCHANGED = 1e-3  # of the loss


class RateCurve:
    """Branches of `steps` at `size`. A rate is given by its power: rate = user's rate * 2 ** power."""

    def __init__(self, branches: Branches, size: int, steps: int) -> None:
        self._branches, self.size, self.steps = branches, size, steps
        self.runs: dict[float, BranchRun] = {}

    def search(self, guess: float, stride: float, budget: float = math.inf, wide: bool = False) -> "RateCurve":
        """Moves from the power `guess` until both neighbours of the best are worse.

        After three branches, it stops before the cost of all branches passes `budget`. With `wide`, it goes on down
        until a rate is clearly too low, since rates that are far too high can all end at one loss.
        """
        branches, guess = (
            self._branches,
            round(8 * min(max(guess, -MOST_DOUBLINGS), MOST_DOUBLINGS)) / 8,
        )  # exact in sums
        while powers := self._next_powers(guess, stride, wide):
            if len(self.runs) >= 3 and branches.cost() + self.steps + branches.evaluation_cost > budget:
                break
            requests = [BranchRequest(self.size, self.rate(power), self.steps) for power in powers]
            self.runs.update(zip(powers, branches.train(requests), strict=False))
        return self

    def refined(self) -> "RateCurve":
        """Halves the stride if twice the best rate fails. Just below that limit, progress grows with the rate."""
        return self.search(self._best_power, 0.5) if self._is_at_limit else self

    def rate(self, power: float) -> float:
        return self._branches.trainer.optimizers.rate * 2.0**power

    @property
    def _best_power(self) -> float:
        """Of the branch with the least loss. If all diverged, the lowest."""
        return min(
            self.runs, key=lambda power: (math.inf if self.runs[power].diverged else self.runs[power].loss, power)
        )

    @property
    def _failing_power(self) -> float:
        """The lowest one above the best at which the loss fell under half as far. Infinite if there is none."""
        halfway, best = (self._branches.start_loss + self.best.loss) / 2, self._best_power
        return min((power for power, run in self.runs.items() if power > best and run.loss > halfway), default=math.inf)

    @property
    def _is_at_limit(self) -> bool:
        """Whether twice the best rate fails, so that stability limits the rate, not noise."""
        return self._failing_power <= self._best_power + 1

    @property
    def best(self) -> BranchRun:
        return self.runs[self._best_power]

    @property
    def fall(self) -> Fall:
        return Fall.between(self._branches.start, self.best.batch_losses)

    @property
    def is_bracketed(self) -> bool:
        return min(self.runs) < self._best_power < max(self.runs)

    @property
    def lowest(self) -> tuple[float, float]:
        """The best power and its loss, interpolated. A branch that lost ground counts with the initial loss.

        The rate is at most half of one that failed: a longer run meets worse batches than a branch does."""
        ceiling = max(self._branches.start_loss, self.best.loss)
        losses = {power: min(run.loss, ceiling) for power, run in self.runs.items()}
        power, loss = lowest_point(losses, self._best_power)
        return min(power, self._failing_power - 1), loss

    @property
    def balanced_power(self) -> float:
        """Up to halfway from the power of least loss to the one at which the branches' noise and progress balance.

        The two err for different reasons, and the second still shows the way where the losses hardly differ."""
        power = self.lowest[0]
        balanced = [each + math.log2(run.factor) for each, run in self.runs.items() if run.factor > 0]
        if self._is_at_limit or not balanced:
            return power
        shift = min(max((median(balanced) - power) / 2, -_FURTHEST_SHIFT), _FURTHEST_SHIFT)
        return min(power + shift, self._failing_power - 1)

    @property
    def cautious_power(self) -> float:
        """For branches whose losses fell too little to choose by: well under the lowest rate that did harm."""
        return min(filter(self._loses_ground, self.runs), default=_BELOW_HARM) - _BELOW_HARM

    def _loses_ground(self, power: float) -> bool:
        run = self.runs[power]
        return run.diverged or Fall.between(run.batch_losses, self._branches.start).is_clear

    def _may_have_collapsed(self, power: float) -> bool:
        """Whether the branch changed the model, but ended with about the best one's loss or the initial one."""
        run, start = self.runs[power], self._branches.start
        if self.fall.is_clear:
            return run.diverged or run.loss - self.best.loss < _PLATEAU * self.fall.value
        fall = Fall.between(start, run.batch_losses)
        return not (fall.value > fall.error or abs(fall.value) + fall.error <= _UNCHANGED * abs(start.mean()))

    def _next_powers(self, guess: float, stride: float, wide: bool) -> list[float]:
        """The most useful first, followed by extras for idle ranks. Empty when the search is done."""
        best = self._best_power if self.runs else guess
        wanted = [best, best + stride, best - stride]
        if self.runs:
            lowest, highest, fall = min(self.runs), max(self.runs), self.fall
            if not fall.value > 0:
                wanted = [lowest - stride] if self._loses_ground(lowest) else []
            if wide and self._may_have_collapsed(lowest):
                wanted.append(lowest - stride)
            if not (fall.is_clear or self._loses_ground(highest)):  # all rates so far may be too low to show anything
                wanted.insert(0, highest + stride)
        needed = [power for power in wanted if power not in self.runs and abs(power) <= MOST_DOUBLINGS]
        spare = [best + stride * offset for offset in sorted(range(-4, 5), key=abs)]
        return list(dict.fromkeys(power for power in needed + spare if power not in self.runs)) if needed else []
