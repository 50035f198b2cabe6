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
MOST_DOUBLINGS = 14  # rates are tried within a factor of 2 ** this of the user's
FEWEST_STEPS = 8  # once a size reaches the target in fewer steps, no larger size is tried
CHECKED_STRETCH = 4  # the largest horizon / branch length that was validated against full sweeps
RATE_GROWTH = 0.2  # the best rate is scaled by (horizon / branch length) ** this, with that ratio capped as above
REQUIRED_SHARE = 0.9  # another size is advised only if it takes under this fraction of the user's size's time


class BranchSearch:
    """Finds each batch size's best rate, and the steps that it needs to reach the target loss, `level`.

    A branch is a short training run from the current weights. The target is the lowest loss that the user's batch size,
    `size`, reaches in `steps`. `horizon` is the number of steps left in the user's run. A rate is stored as its
    `power`: rate = user's rate * 2 ** power.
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
        self.total: int | None = None  # the number of training examples, once the data has ended
        self.out_of_time = False
        self.confirmations: list[BranchRun] = []  # longer reruns at the advised size
        self._parallel_step_seconds: dict[
            int, float
        ] = {}  # by size, the seconds of a step that is split over the ranks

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
        """The power that reached the target first, or else ended with the lowest loss. If all diverged, the lowest."""
        return min(self.runs[size], key=lambda power: (self._sort_key(self.runs[size][power]), power))

    def best_run(self, size: int) -> BranchRun:
        return self.runs[size][self.best_power(size)]

    def _losses_around_best(self, size: int) -> tuple[float, list[float]]:
        """The step at which the best branch reached the target or ended, and the losses then at ½, 1 and 2× its rate.

        The list is empty unless all three rates were tried.
        """
        runs, power, best = self.runs[size], self.best_power(size), self.best_run(size)
        steps_to_target = min(best.steps_to(self.level), best.steps[-1])
        powers = [power - 1, power, power + 1]
        return steps_to_target, [runs[power].loss_at(steps_to_target) for power in powers] if runs.keys() >= set(
            powers
        ) else []

    def _tolerates_double_rate(self, size: int, at: float, above: float) -> bool:
        """Whether the loss at twice the best rate, `above`, fell over a third as far as at the best rate, `at`."""
        start = self.best_run(size).losses[0]
        return start - above > (start - at) / 3

    def _is_near_divergence(self, size: int) -> bool:
        """Whether half the best rate is much slower and twice it fails, so that √2 times it is worth trying."""
        steps_to_target, losses = self._losses_around_best(size)
        if not losses or self._tolerates_double_rate(size, *losses[1:]):
            return False
        return losses[0] > self.best_run(size).loss_at(steps_to_target / 1.4) > losses[1]

    def best_rate(self, size: int) -> float:
        """The rate to advise, interpolated between those tried.

        Short branches favour low rates, so it is raised for a longer horizon if twice the rate also trained well.
        """
        if confirmed := [run.rate for run in self.confirmations if run.size == size]:
            return confirmed[-1]
        _, losses = self._losses_around_best(size)
        if not losses:
            return self.best_run(size).rate
        stretch = (
            min(self.horizon / self.steps, CHECKED_STRETCH) if self._tolerates_double_rate(size, *losses[1:]) else 1
        )
        return self.best_run(size).rate * 2 ** vertex(*losses) * stretch**RATE_GROWTH

    def needed(self, level: float | None = None) -> dict[int, float]:
        """For each batch size that reached the loss `level` (by default the target), the fewest steps that it took."""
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
        # Evaluations are 1.4× apart in steps, so the fourth from last is about a third of the way in.
        fall = best.batch_losses[-4] - best.batch_losses[-1]
        if not fall.mean() > 0:
            return math.inf
        error = fall.std(ddof=1) / math.sqrt(len(fall)) if len(fall) > 1 else 0.0
        return float(error / fall.mean() * math.log(best.steps[-1] / best.steps[-4]))

    def growth(self) -> float:
        """The exponent p in critical size ∝ steps ** p, measured over the branches' second half. NaN if unknown."""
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
        return self._parallel_step_seconds.get(size) or min(run.step_seconds for run in self.runs[size].values())

    def steps_at_horizon(self) -> dict[int, float]:
        """For each batch size, the predicted steps to get as far as `horizon` steps at the user's size."""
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
        """If `size` reached the target just after warm-up, retrains it for longer and halves the rate until stable."""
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
        """The next batch size to try, or None once the sizes tried bracket both the critical size and the fastest."""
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
        # Start at twice or half the nearest size's rate. This is only a starting point, not a scaling rule.
        guess = self.best_power(nearest) + (1 if size > nearest else -1)
        self._search_rates(size, guess, (1,), math.ceil(1.4 * needed[nearest] * max(nearest / size, 1)))

    def _search_rates(self, size: int, guess: float, strides: tuple[int, ...], limit: int) -> None:
        """Hill-climbs over powers from `guess`, once for each of `strides`. A branch runs at most `limit` steps."""
        for stride in strides:
            while powers := self._next_powers(size, guess, stride):
                self._train(size, powers[: self._ranks.count], limit)
        if self._is_near_divergence(size):
            self._train(size, [self.best_power(size) + 0.5], limit)
        if self._ranks.count > 1:  # time one rank's part of the batch, as in the user's data-parallel run
            share = BranchRequest(math.ceil(size / self._ranks.count), self.best_run(size).rate, FEWEST_STEPS, 1)
            self._parallel_step_seconds[size] = max(run.step_seconds for run in self._train_on_ranks(share))
        self.settled.append(size)

    def _next_powers(self, size: int, guess: float, stride: int) -> list[float]:
        """The powers to try next, most useful first, followed by extras to occupy idle ranks. Empty when done."""
        runs = self.runs[size]
        best = self.best_power(size) if runs else guess
        wanted = [best, best + stride, best - stride]
        if runs and not runs[best].losses[-1] < runs[best].losses[0]:
            wanted = [min(runs) - stride]
        elif runs and size == self.size and stride > 1:
            # Rates that are far too high can all plateau at one loss, so go lower until a rate is clearly worse.
            start, end = runs[best].losses[0], runs[best].losses[-1]
            if runs[min(runs)].losses[-1] - end < 0.03 * (start - end) or runs[min(runs)].diverged:
                wanted.append(min(runs) - stride)
        needed = [power for power in wanted if power not in runs and abs(power) <= MOST_DOUBLINGS]
        spare = [best + offset for offset in sorted(range(-4, 5), key=abs) if best + offset not in runs]
        return list(dict.fromkeys(needed + spare)) if needed else []

    def _train(self, size: int, powers: list[float], limit: int) -> None:
        """Trains one branch on each rank, for no more steps than the best so far took to reach the target."""
        steps_to_target = self.best_run(size).steps_to(self.level) if self.runs[size] else math.inf
        # The first evaluation is at 1 / span of the branch. A larger size may reach the target very early.
        span = 12 if size > self.size and steps_to_target == math.inf else 4
        request = None
        if self._ranks.index < len(powers):
            rate = self._trainer.optimizers.rate * 2.0 ** powers[self._ranks.index]
            request = BranchRequest(size, rate, math.ceil(min(steps_to_target, limit)), span, self.level)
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
