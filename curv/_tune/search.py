"""Choosing the next size and rate from the branches so far."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from curv._budget import OutOfTime
from curv._distributed import Ranks
from curv._stats.estimate import Estimate
from curv._tune.fit import GROWTH, extrapolated, fitted, vertex
from curv._tune.runner import WARM_UP, Request, Run, Runner

SIZE_RATIO = 4
SHORTEST_BRANCH = 2 * WARM_UP
FURTHEST = 14  # doublings from the user's rate
FEWEST_STEPS = 8  # a size that needs fewer is not followed by a larger one
CHECKED_STRETCH = 4  # the longest horizon, in branches, that was compared with sweeps
LEAN = 0.2  # the best rate grows as this power of the length, up to that stretch
WORTH_IT = 0.9  # another size must take less than this share of the time


class Search:
    """Races sizes to the `level` that the own size reaches in `steps`. Rates are the user's times 2 ** power."""

    def __init__(
        self, runner: Runner, ranks: Ranks, size: int, steps: int, horizon: int, announce: Callable[[Request], object]
    ) -> None:
        self._runner, self._ranks, self._announce = runner, ranks, announce
        self.size, self.steps, self.horizon = size, steps, horizon
        self.runs: dict[int, dict[float, Run]] = defaultdict(dict)  # by size, then by power
        self.level = -math.inf
        self.settled: list[int] = []  # the sizes whose best rate is known
        self.total: int | None = None  # the examples in the data, if they are known to be all
        self.out_of_time = False
        self.confirmations: list[Run] = []
        self._timed: dict[int, float] = {}

    def run(self) -> None:
        try:
            self._climb(self.size, 0, (2, 1), self.steps)
            self.level = self.leader(self.size).losses[-1]
            while self.error() < 1 and (size := self._next_size()):
                self._try_size(size)
            self._confirm(self.quickest())
        except OutOfTime:
            self.out_of_time = True

    def _standing(self, run: Run) -> tuple[float, float]:
        return run.steps_to(self.level), math.inf if run.diverged else run.losses[-1]

    def best_power(self, size: int) -> float:
        """Where all have diverged, the lowest."""
        return min(self.runs[size], key=lambda power: (self._standing(self.runs[size][power]), power))

    def leader(self, size: int) -> Run:
        return self.runs[size][self.best_power(size)]

    def _neighbours(self, size: int) -> tuple[float, list[float]]:
        """When the leader arrived, and the losses then at half its rate, at its own and at twice it, if all ran."""
        runs, power, leader = self.runs[size], self.best_power(size), self.leader(size)
        arrival = min(leader.steps_to(self.level), leader.steps[-1])
        powers = [power - 1, power, power + 1]
        return arrival, [runs[power].loss_at(arrival) for power in powers] if runs.keys() >= set(powers) else []

    def _has_headroom(self, size: int, at: float, above: float) -> bool:
        """Whether twice the leader's rate made a third of its progress."""
        start = self.leader(size).losses[0]
        return start - above > (start - at) / 3

    def _is_at_an_edge(self, size: int) -> bool:
        """Whether half the leader's rate is much slower and twice it fails, so that the best may lie between."""
        arrival, losses = self._neighbours(size)
        if not losses or self._has_headroom(size, *losses[1:]):
            return False
        return losses[0] > self.leader(size).loss_at(arrival / 1.4) > losses[1]

    def best_rate(self, size: int) -> float:
        """Between the rates that were tried. Short branches favour low ones, so it leans up where that is safe."""
        if confirmed := [run.rate for run in self.confirmations if run.size == size]:
            return confirmed[-1]
        _, losses = self._neighbours(size)
        if not losses:
            return self.leader(size).rate
        stretch = min(self.horizon / self.steps, CHECKED_STRETCH) if self._has_headroom(size, *losses[1:]) else 1
        return self.leader(size).rate * 2 ** vertex(*losses) * stretch**LEAN

    def needed(self, level: float | None = None) -> dict[int, float]:
        """The fewest steps to the level, at each size that got there."""
        level = self.level if level is None else level
        fewest = {size: min(run.steps_to(level) for run in self.runs[size].values()) for size in sorted(self.settled)}
        return {size: steps for size, steps in fewest.items() if steps < math.inf}

    def error(self) -> float:
        """The standard error of the logarithm of the steps to the level, from how the judged batches disagree.

        It takes the fall in the last two thirds of the best branch, since averaging alone gives one in the first steps.
        """
        leader = self.leader(self.size)
        if leader.diverged or not leader.losses[-1] < leader.losses[0]:
            return math.inf
        fall = leader.judged[-4] - leader.judged[-1]
        if not fall.mean() > 0:
            return math.inf
        error = fall.std(ddof=1) / math.sqrt(len(fall)) if len(fall) > 1 else 0.0
        return float(error / fall.mean() * math.log(leader.steps[-1] / leader.steps[-4]))

    def growth(self) -> float:
        """The power of the length with which the critical size grew in the branches' second half, or else NaN."""
        now, earlier = self.needed(), self.needed(self.leader(self.size).loss_at(self.steps / 2))
        if len(now) < 3 or earlier.keys() != now.keys() or not 1.2 * earlier[self.size] < now[self.size]:
            return math.nan
        return math.log(fitted(now).value / fitted(earlier).value) / math.log(now[self.size] / earlier[self.size])

    def critical(self) -> Estimate:
        """At the horizon. Needs two sizes that reached the level."""
        error = self.error() / 2  # all sizes are judged on the same examples, so much of it cancels
        surprise = np.nan_to_num(abs(self.growth() - GROWTH))
        return extrapolated(fitted(self.needed(), error), self.horizon / self.steps, min(0.2 + surprise / 4, 0.5))

    def step_seconds(self, size: int) -> float:
        return self._timed.get(size) or min(run.step_seconds for run in self.runs[size].values())

    def steps_at_horizon(self) -> dict[int, float]:
        sizes = list(self.needed())
        critical = self.critical().value if len(sizes) > 1 else 0.0
        return {size: self.horizon * (1 + critical / size) / (1 + critical / self.size) for size in sizes}

    def seconds_at_horizon(self) -> dict[int, float]:
        return {size: steps * self.step_seconds(size) for size, steps in self.steps_at_horizon().items()}

    def quickest(self) -> int:
        seconds = self.seconds_at_horizon()
        return min(seconds, key=lambda size: seconds[size] * (WORTH_IT if size == self.size else 1), default=self.size)

    def _confirm(self, size: int) -> None:
        """A branch that arrived about when its warm-up ended has hardly met its rate. Go on, and halve what fails."""
        if size == self.size or self.needed()[size] >= 2 * WARM_UP:
            return
        for _ in range(FURTHEST):
            rate = self.best_rate(size) / (2 if self.confirmations else 1)
            (run,) = self._together(None if self._ranks.index else Request(size, rate, 2 * WARM_UP, 2))
            self.confirmations.append(run)
            if not run.diverged and run.losses[-1] <= max(self.level, min(run.losses[:-1])):
                return

    def all_runs(self) -> list[Run]:
        return [run for by_power in self.runs.values() for run in by_power.values()] + self.confirmations

    def _next_size(self) -> int | None:
        """Outwards, until the sizes lie on both sides of the bend and of the quickest."""
        needed, seconds = self.needed(), self.seconds_at_horizon()
        sizes = list(needed)
        larger = min(sizes[-1] * SIZE_RATIO, self.total or math.inf)
        smaller = max(sizes[0] // SIZE_RATIO, self._smallest())
        can_grow = larger >= 1.5 * sizes[-1] and max(self.runs) == sizes[-1] and needed[sizes[-1]] >= FEWEST_STEPS
        can_shrink = 1.5 * smaller <= sizes[0] and min(self.runs) == sizes[0]
        if len(sizes) == 1:
            grow, shrink = self.size <= 32, self.size > 32
        else:
            bend = fitted(needed).value
            grow = sizes[-1] < bend or seconds[sizes[-1]] < WORTH_IT**3 * seconds[sizes[-2]]
            shrink = sizes[0] > bend / 3 or seconds[sizes[0]] < WORTH_IT**3 * seconds[sizes[1]]
        if can_grow and grow:
            return int(larger)
        if can_shrink and (shrink or len(sizes) < 3):
            return smaller
        return int(larger) if can_grow and len(sizes) < 3 else None

    def _smallest(self) -> int:
        """BatchNorm needs two examples on each rank."""
        feed = self._runner.feed
        return max(self._ranks.gather(2 if feed.cut else feed.first.size)) * self._ranks.count

    def _try_size(self, size: int) -> None:
        needed = self.needed()
        nearest = min(needed, key=lambda other: abs(math.log(size / other)))
        # No scaling rule is assumed: the guess only saves branches.
        guess = self.best_power(nearest) + (1 if size > nearest else -1)
        self._climb(size, guess, (1,), math.ceil(1.4 * needed[nearest] * max(nearest / size, 1)))

    def _climb(self, size: int, guess: float, strides: tuple[int, ...], limit: int) -> None:
        for stride in strides:
            while powers := self._untried(size, guess, stride):
                self._train(size, powers[: self._ranks.count], limit)
        if self._is_at_an_edge(size):
            self._train(size, [self.best_power(size) + 0.5], limit)
        if self._ranks.count > 1:  # in the user's run each rank takes only its share of a step
            share = Request(math.ceil(size / self._ranks.count), self.leader(size).rate, FEWEST_STEPS, 1)
            self._timed[size] = max(run.step_seconds for run in self._together(share))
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
        needed = [power for power in wanted if power not in runs and abs(power) <= FURTHEST]
        spare = [best + offset for offset in sorted(range(-4, 5), key=abs) if best + offset not in runs]
        return list(dict.fromkeys(needed + spare)) if needed else []

    def _train(self, size: int, powers: list[float], limit: int) -> None:
        """One branch on each rank. A rate is given up once another has arrived in fewer steps."""
        arrival = self.leader(size).steps_to(self.level) if self.runs[size] else math.inf
        span = 12 if size > self.size and arrival == math.inf else 4
        request = None
        if self._ranks.index < len(powers):
            rate = self._runner.optimizers.rate * 2.0 ** powers[self._ranks.index]
            request = Request(size, rate, math.ceil(min(arrival, limit)), span, self.level)
        self.runs[size].update(zip(powers, self._together(request), strict=True))

    def _together(self, request: Request | None) -> list[Run]:
        run = None
        with self._ranks.together():
            if request:
                self._announce(request)
                run = self._runner.run(request)
        shared = self._ranks.gather((run, self._runner.feed.total))
        runs, totals = [run for run, _ in shared if run], [total for _, total in shared if total]
        self.total = min(totals, default=None)
        if not all(run.finished for run in runs):
            raise OutOfTime
        return runs
