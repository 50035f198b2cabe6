"""Chooses the next batch size and learning rate to try, from the branches so far."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from curv._budget import OutOfTime
from curv._distributed import Ranks
from curv._stats.estimate import Estimate
from curv._tune.branch_run import BranchRequest, BranchRun
from curv._tune.branch_trainer import WARM_UP, BranchTrainer
from curv._tune.fit import GROWTH, extrapolated, fitted, vertex

SIZE_RATIO = 4
SHORTEST_BRANCH = 2 * WARM_UP
MOST_DOUBLINGS = 14  # from the user's rate
FEWEST_STEPS = 8  # a size that needs fewer is not followed by a larger one
CHECKED_STRETCH = 4  # the longest horizon, in branches, that was compared with sweeps
RATE_GROWTH = 0.2  # the best rate grows as this power of the length, up to that stretch
REQUIRED_SHARE = 0.9  # another size must take less than this share of the time


class BranchSearch:
    """Finds each batch size's best rate, and the steps that it needs to reach the target loss, `level`.

    The target is the loss that the user's `size` reaches in `steps`. A rate is stored as its power: it is the user's
    rate times 2 ** power. A branch arrives when it reaches the target.
    """

    def __init__(
        self,
        trainer: BranchTrainer,
        ranks: Ranks,
        size: int,
        steps: int,
        horizon: int,
        announce: Callable[[BranchRequest], object],
    ) -> None:
        self._trainer, self._ranks, self._announce = trainer, ranks, announce
        self.size, self.steps, self.horizon = size, steps, horizon
        self.runs: dict[int, dict[float, BranchRun]] = defaultdict(dict)  # by size, then by power
        self.level = -math.inf
        self.settled: list[int] = []  # the sizes whose best rate is known
        self.total: int | None = None  # the examples in the data, if they are known to be all
        self.out_of_time = False
        self.confirmations: list[BranchRun] = []
        self._timed: dict[int, float] = {}

    def run(self) -> None:
        try:
            self._search_rates(self.size, 0, (2, 1), self.steps)
            self.level = self.best_run(self.size).losses[-1]
            while self.error() < 1 and (size := self._next_size()):
                self._try_size(size)
            self._confirm(self.quickest())
        except OutOfTime:
            self.out_of_time = True

    def _sort_key(self, run: BranchRun) -> tuple[float, float]:
        return run.steps_to(self.level), math.inf if run.diverged else run.losses[-1]

    def best_power(self, size: int) -> float:
        """The power of the branch that arrived first, or else ended lowest. If all diverged, the lowest power."""
        return min(self.runs[size], key=lambda power: (self._sort_key(self.runs[size][power]), power))

    def best_run(self, size: int) -> BranchRun:
        return self.runs[size][self.best_power(size)]

    def _neighbours(self, size: int) -> tuple[float, list[float]]:
        """The step at which the best branch arrived, and the losses then at ½, 1 and 2 times its rate, if all ran."""
        runs, power, best = self.runs[size], self.best_power(size), self.best_run(size)
        arrival = min(best.steps_to(self.level), best.steps[-1])
        powers = [power - 1, power, power + 1]
        return arrival, [runs[power].loss_at(arrival) for power in powers] if runs.keys() >= set(powers) else []

    def _has_headroom(self, size: int, at: float, above: float) -> bool:
        """Whether twice the best rate still made a third of the best rate's progress."""
        start = self.best_run(size).losses[0]
        return start - above > (start - at) / 3

    def _is_near_divergence(self, size: int) -> bool:
        """Whether half the best rate is much slower and twice it fails, so that the best may lie between."""
        arrival, losses = self._neighbours(size)
        if not losses or self._has_headroom(size, *losses[1:]):
            return False
        return losses[0] > self.best_run(size).loss_at(arrival / 1.4) > losses[1]

    def best_rate(self, size: int) -> float:
        """Interpolated between the rates tried. Short branches favour low rates, so it is raised if that is safe."""
        if confirmed := [run.rate for run in self.confirmations if run.size == size]:
            return confirmed[-1]
        _, losses = self._neighbours(size)
        if not losses:
            return self.best_run(size).rate
        stretch = min(self.horizon / self.steps, CHECKED_STRETCH) if self._has_headroom(size, *losses[1:]) else 1
        return self.best_run(size).rate * 2 ** vertex(*losses) * stretch**RATE_GROWTH

    def needed(self, level: float | None = None) -> dict[int, float]:
        """The fewest steps to the target, at each size that got there."""
        level = self.level if level is None else level
        fewest = {size: min(run.steps_to(level) for run in self.runs[size].values()) for size in sorted(self.settled)}
        return {size: steps for size, steps in fewest.items() if steps < math.inf}

    def error(self) -> float:
        """The standard error of log(steps to the target), from the spread of the batch losses.

        It uses the last two thirds of the best branch, since at first the loss falls from averaging alone.
        """
        best = self.best_run(self.size)
        if best.diverged or not best.losses[-1] < best.losses[0]:
            return math.inf
        fall = best.batch_losses[-4] - best.batch_losses[-1]
        if not fall.mean() > 0:
            return math.inf
        error = fall.std(ddof=1) / math.sqrt(len(fall)) if len(fall) > 1 else 0.0
        return float(error / fall.mean() * math.log(best.steps[-1] / best.steps[-4]))

    def growth(self) -> float:
        """The power of the length with which the critical size grew in the branches' second half, or else NaN."""
        now, earlier = self.needed(), self.needed(self.best_run(self.size).loss_at(self.steps / 2))
        if len(now) < 3 or earlier.keys() != now.keys() or not 1.2 * earlier[self.size] < now[self.size]:
            return math.nan
        return math.log(fitted(now).value / fitted(earlier).value) / math.log(now[self.size] / earlier[self.size])

    def critical(self) -> Estimate:
        """The critical batch size at the horizon. Needs two sizes that reached the target."""
        error = self.error() / 2  # all sizes are evaluated on the same examples, so much of it cancels
        growth_gap = np.nan_to_num(abs(self.growth() - GROWTH))
        return extrapolated(fitted(self.needed(), error), self.horizon / self.steps, min(0.2 + growth_gap / 4, 0.5))

    def step_seconds(self, size: int) -> float:
        return self._timed.get(size) or min(run.step_seconds for run in self.runs[size].values())

    def steps_at_horizon(self) -> dict[int, float]:
        sizes = list(self.needed())
        critical = self.critical().value if len(sizes) > 1 else 0.0
        return {size: self.horizon * (1 + critical / size) / (1 + critical / self.size) for size in sizes}

    def seconds_at_horizon(self) -> dict[int, float]:
        return {size: steps * self.step_seconds(size) for size, steps in self.steps_at_horizon().items()}

    def quickest(self) -> int:
        """The size to advise: the user's, unless another saves over a tenth of the time."""
        seconds = self.seconds_at_horizon()
        return min(
            seconds, key=lambda size: seconds[size] * (REQUIRED_SHARE if size == self.size else 1), default=self.size
        )

    def _confirm(self, size: int) -> None:
        """If the advised branch arrived just after its warm-up, train it longer, and halve a rate that then fails."""
        if size == self.size or self.needed()[size] >= 2 * WARM_UP:
            return
        for _ in range(MOST_DOUBLINGS):
            rate = self.best_rate(size) / (2 if self.confirmations else 1)
            (run,) = self._train_on_ranks(None if self._ranks.index else BranchRequest(size, rate, 2 * WARM_UP, 2))
            self.confirmations.append(run)
            if not run.diverged and run.losses[-1] <= max(self.level, min(run.losses[:-1])):
                return

    def all_runs(self) -> list[BranchRun]:
        return [run for by_power in self.runs.values() for run in by_power.values()] + self.confirmations

    def _next_size(self) -> int | None:
        """A larger or smaller size, until there are sizes on both sides of the critical one and of the quickest."""
        needed, seconds = self.needed(), self.seconds_at_horizon()
        sizes = list(needed)
        larger = min(sizes[-1] * SIZE_RATIO, self.total or math.inf)
        smaller = max(sizes[0] // SIZE_RATIO, self._smallest())
        can_grow = larger >= 1.5 * sizes[-1] and max(self.runs) == sizes[-1] and needed[sizes[-1]] >= FEWEST_STEPS
        can_shrink = 1.5 * smaller <= sizes[0] and min(self.runs) == sizes[0]
        if len(sizes) == 1:
            grow, shrink = self.size <= 32, self.size > 32
        else:
            critical = fitted(needed).value
            grow = sizes[-1] < critical or seconds[sizes[-1]] < REQUIRED_SHARE**3 * seconds[sizes[-2]]
            shrink = sizes[0] > critical / 3 or seconds[sizes[0]] < REQUIRED_SHARE**3 * seconds[sizes[1]]
        if can_grow and grow:
            return int(larger)
        if can_shrink and (shrink or len(sizes) < 3):
            return smaller
        return int(larger) if can_grow and len(sizes) < 3 else None

    def _smallest(self) -> int:
        """The smallest batch size to try. BatchNorm needs two examples on each rank."""
        cache = self._trainer.cache
        return max(self._ranks.gather(2 if cache.can_split else cache.first.size)) * self._ranks.count

    def _try_size(self, size: int) -> None:
        needed = self.needed()
        nearest = min(needed, key=lambda other: abs(math.log(size / other)))
        # No scaling rule is assumed: the guess only saves branches.
        guess = self.best_power(nearest) + (1 if size > nearest else -1)
        self._search_rates(size, guess, (1,), math.ceil(1.4 * needed[nearest] * max(nearest / size, 1)))

    def _search_rates(self, size: int, guess: float, strides: tuple[int, ...], limit: int) -> None:
        """From the power `guess`, move by each stride in turn until both neighbours of the best power are worse."""
        for stride in strides:
            while powers := self._untried(size, guess, stride):
                self._train(size, powers[: self._ranks.count], limit)
        if self._is_near_divergence(size):
            self._train(size, [self.best_power(size) + 0.5], limit)
        if self._ranks.count > 1:  # in the user's run each rank takes only its share of a step
            share = BranchRequest(math.ceil(size / self._ranks.count), self.best_run(size).rate, FEWEST_STEPS, 1)
            self._timed[size] = max(run.step_seconds for run in self._train_on_ranks(share))
        self.settled.append(size)

    def _untried(self, size: int, guess: float, stride: int) -> list[float]:
        """The powers that are still needed, most urgent first, and then some for idle ranks."""
        runs = self.runs[size]
        best = self.best_power(size) if runs else guess
        wanted = [best, best + stride, best - stride]
        if runs and not runs[best].losses[-1] < runs[best].losses[0]:
            wanted = [min(runs) - stride]
        elif runs and size == self.size and stride > 1:
            # Rates that kill the network all end alike, so look below until one is clearly too low.
            start, end = runs[best].losses[0], runs[best].losses[-1]
            if runs[min(runs)].losses[-1] - end < 0.03 * (start - end) or runs[min(runs)].diverged:
                wanted.append(min(runs) - stride)
        needed = [power for power in wanted if power not in runs and abs(power) <= MOST_DOUBLINGS]
        spare = [best + offset for offset in sorted(range(-4, 5), key=abs) if best + offset not in runs]
        return list(dict.fromkeys(needed + spare)) if needed else []

    def _train(self, size: int, powers: list[float], limit: int) -> None:
        """One branch on each rank. A rate is given up once another has arrived in fewer steps."""
        arrival = self.best_run(size).steps_to(self.level) if self.runs[size] else math.inf
        span = 12 if size > self.size and arrival == math.inf else 4
        request = None
        if self._ranks.index < len(powers):
            rate = self._trainer.optimizers.rate * 2.0 ** powers[self._ranks.index]
            request = BranchRequest(size, rate, math.ceil(min(arrival, limit)), span, self.level)
        self.runs[size].update(zip(powers, self._train_on_ranks(request), strict=True))

    def _train_on_ranks(self, request: BranchRequest | None) -> list[BranchRun]:
        run = None
        with self._ranks.together():
            if request:
                self._announce(request)
                run = self._trainer.run(request)
        shared = self._ranks.gather((run, self._trainer.cache.total))
        runs, totals = [run for run, _ in shared if run], [total for _, total in shared if total]
        self.total = min(totals, default=None)
        if not all(run.finished for run in runs):
            raise OutOfTime
        return runs
