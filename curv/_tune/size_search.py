"""Finds how many steps other batch sizes need to get as far as the user's, each at its own best rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curv._stats.estimate import Estimate
from curv._tune.branch_run import BranchRequest
from curv._tune.fit import extrapolated, fitted
from curv._tune.rate_curve import RateCurve
from curv._tune.rate_search import SHORTEST_BRANCH, RateSearch

SIZE_RATIO = 4
USUAL_STEPS, MOST_STEPS = 200, 320  # sizes are compared at the first length, if the rate's branches pass the second
FEWEST_STEPS = 10
BRANCHES_A_SIZE = 4.5
CORRECTIONS, CLOSE = 2, 0.5  # a length is tried again until the logarithm of the steps that are missing is under this
MARGIN = 0.15  # the least that is added to the logarithm of another size's steps
REQUIRED_SHARE = 0.9  # another size is advised only if it takes under this fraction of the user's size's time


@dataclass(frozen=True)
class Match:
    """At its best `power`, a size reaches the target loss in `steps`, each of which takes `step_seconds`."""

    steps: float
    power: float
    step_seconds: float
    passes: int


class SizeSearch:
    """The target is the least loss that the user's size reaches in `steps`. `wanted` sizes replace the own choice."""

    def __init__(self, rates: RateSearch, wanted: Sequence[int] | None, budget: float, same_steps: bool) -> None:
        assert rates.short and rates.long
        self._rates, self._branches, self._wanted, self._budget = rates, rates.branches, wanted, budget
        self.size, self._own = rates.branches.size, rates.long
        self.steps = rates.steps if same_steps or rates.steps <= MOST_STEPS else USUAL_STEPS
        self.matches = {self.size: self._match(rates.long, rates.steps)}
        self.missed: list[int] = []  # the sizes that did not reach the target
        self.over_budget, self.is_rate_only = False, wanted is not None and set(wanted) <= {self.size}
        span = math.log(rates.long.steps / rates.short.steps)
        self._slope = (rates.short.lowest[1] - rates.long.lowest[1]) / span  # -dL / d ln(steps)
        late = rates.late_fall
        self.is_possible = late.is_clear and self._slope > 0
        self.error = late.error / self._slope / 2 if self.is_possible else math.inf  # of ln(steps); much of it cancels

    def run(self) -> None:
        while self.is_possible and (size := self._next_size()):
            if self._own.steps != self.steps:
                guess = self._rates.power_at(self.steps, self._own, self._own.lowest[0])
                self._own = RateCurve(self._branches, self.size, self.steps).search(guess, 1)
            if len(self.matches) == 1:
                self.matches[self.size] = self._match(
                    self._own.refined(), self.steps, self._parallel_seconds(self._own)
                )
            self._try(size)

    @property
    def needed(self) -> dict[int, float]:
        return {size: self.matches[size].steps for size in sorted(self.matches)}

    def critical(self) -> Estimate:
        """The critical batch size at the horizon. Needs two sizes that reached the target."""
        return extrapolated(fitted(self.needed, self.error), self._rates.horizon / self.steps)

    def rate(self, size: int) -> float:
        """For the whole run."""
        return self._own.rate(self._rates.power + self.matches[size].power - self.matches[self.size].power)

    def steps_at_horizon(self, size: int) -> int:
        """The steps that get as far as the user's whole run: by the branches or by the fit, whichever asks for more."""
        if size == self.size:
            return self._rates.horizon
        critical = self.critical().value
        share = max(self.matches[size].steps / self.steps, (1 + critical / size) / (1 + critical / self.size))
        return math.ceil(self._rates.horizon * share * math.exp(max(MARGIN, self.error)))

    def seconds_at_horizon(self, size: int) -> float:
        return self.steps_at_horizon(size) * self.matches[size].step_seconds

    def quickest(self) -> int:
        """The size to advise: the user's, unless another saves over a tenth of the time in branches of some length."""
        trusted = [size for size, steps in self.needed.items() if steps >= SHORTEST_BRANCH or size == self.size]
        return min(
            trusted, key=lambda size: self.seconds_at_horizon(size) * (REQUIRED_SHARE if size == self.size else 1)
        )

    def _match(self, curve: RateCurve, steps: float, step_seconds: float | None = None) -> Match:
        return Match(steps, curve.lowest[0], step_seconds or self._branches.step_seconds(curve.size), curve.best.passes)

    def _parallel_seconds(self, curve: RateCurve) -> float | None:
        """The time of a step that is split over the ranks, as in the user's run. None with one rank."""
        if (count := self._branches.ranks.count) == 1:
            return None
        share = BranchRequest(math.ceil(curve.size / count), curve.best.request.rate, FEWEST_STEPS)
        return max(run.step_seconds for run in self._branches.train([share] * count, keep=False))

    def _nearest(self, size: int) -> int:
        return min(self.matches, key=lambda other: abs(math.log(size / other)))

    def _expected_steps(self, size: int) -> int:
        near = self._nearest(size)
        critical = fitted(self.needed).value if len(self.matches) > 1 else math.inf
        critical = min(critical, 4 * max(size, near))
        return max(round(self.matches[near].steps * (1 + critical / size) / (1 + critical / near)), FEWEST_STEPS)

    def _try(self, size: int) -> None:
        """Finds the best rate at the expected length, and then corrects the length by the secant method."""
        near, target = self._nearest(size), self._own.lowest[1]
        guess = self.matches[near].power + math.log2(size / near) / 2  # a starting point, not a scaling rule
        curve = RateCurve(self._branches, size, self._expected_steps(size)).search(guess, 1).refined()
        (power, loss), steps, slope = curve.lowest, curve.steps, self._slope
        correction = (loss - target) / slope  # of ln(steps)
        for _ in range(CORRECTIONS if curve.fall.value > 0 else 0):
            corrected = max(round(steps * math.exp(np.clip(correction, -1, 1))), FEWEST_STEPS)
            (run,) = self._branches.train([BranchRequest(size, curve.rate(power), corrected)])
            if abs(change := math.log(corrected / steps)) > 0.3:
                slope = float(np.clip((loss - run.loss) / change, self._slope / 2, 4 * self._slope))
            loss, steps, correction = run.loss, corrected, (run.loss - target) / slope
            if run.diverged or correction < CLOSE:
                break
        if curve.fall.value > 0 and correction < CLOSE:
            needed = steps * math.exp(max(correction, -CLOSE))
            self.matches[size] = self._match(curve, needed, self._parallel_seconds(curve))
        else:
            self.missed.append(size)

    def _next_size(self) -> int | None:
        tried = [*self.matches, *self.missed]
        if self._wanted is not None:
            untried = [size for size in self._wanted if size not in tried]
            return min(untried, key=lambda size: abs(math.log(size / self.size)), default=None)
        if (size := self._informative_size(tried)) and len(tried) > 1:
            near = self._nearest(size)
            cost = BRANCHES_A_SIZE * self._expected_steps(size) * self._branches.step_cost(near) * max(size / near, 1)
            self.over_budget = self._branches.cost() + cost / self._branches.ranks.count > self._budget
        return None if self.over_budget else size

    def _informative_size(self, tried: list[int]) -> int | None:
        """The next size to try, or None once those tried bracket both the critical size and the fastest."""
        needed, sizes = self.needed, sorted(self.matches)
        larger = min(sizes[-1] * SIZE_RATIO, self._branches.total or math.inf)
        smaller = max(sizes[0] // SIZE_RATIO, self._branches.smallest_size)
        can_grow = larger >= 1.5 * sizes[-1] and max(tried) == sizes[-1] and needed[sizes[-1]] >= SHORTEST_BRANCH
        can_shrink = 1.5 * smaller <= sizes[0] and min(tried) == sizes[0]
        if len(sizes) == 1:
            grow, shrink = True, True
        else:
            critical, seconds = fitted(needed).value, [self.seconds_at_horizon(size) for size in sizes]
            grow = sizes[-1] < critical or seconds[-1] < REQUIRED_SHARE**3 * seconds[-2]
            shrink = sizes[0] > critical / 3 or seconds[0] < REQUIRED_SHARE**3 * seconds[1]
        if can_grow and grow:
            return int(larger)
        if can_shrink and shrink:
            return smaller
        return int(larger) if can_grow and len(sizes) < 3 else None
