"""Keeping measurements within a share of the training's time."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Literal

from curv._distributed import Ranks

Period = int | Literal["auto"]

DEFAULT_SHARE = 0.05
PLANNED = 0.7  # the fraction of the time budget that is scheduled; the rest covers logging and timing errors
MINUTE = 60.0  # a shorter run may spend more than its share
_PLAIN_STEPS = 3  # unmeasured steps to time first, so that their median ignores a slow compiling step
_SLOWEST = 10  # the most plain steps charged for a measured one; more is likely an evaluation or a checkpoint
_SET_UP_SECONDS = 0.1
_PARTS = {"sharpness_every": 3}  # weights for dividing the time budget, by default 1; sharpness costs far more


class _Clock:
    """Wall time, minus what curv has spent."""

    spent = 0.0

    def __call__(self) -> float:
        return perf_counter() - self.spent


training_time = _Clock()


class TimeAllowance:
    """The time that one kind of work may take: `share` of the training's. As a context, it charges for the block.

    It allows extra overhead at the start, which decays to `share` after `advance` seconds of training.
    """

    def __init__(self, share: float, advance: float = 0.0) -> None:
        self.share, self._advance = share, advance
        self.spent = self._spent_at_start = 0.0
        self._earned = self._earned_at_start = 0.0
        self._credited = 0.0  # seconds of training, including the advance
        self._since, self._entered = training_time(), list[float]()

    def __enter__(self) -> None:
        self._entered.append(training_time())

    def __exit__(self, *error: object) -> None:
        self.charge(max(training_time() - self._entered.pop(), 0))  # a charge for an earlier step sets the clock back

    def charge(self, seconds: float) -> None:
        self.spent += seconds
        training_time.spent += seconds

    def set_share(self, share: float) -> None:
        """Changes the share for future training time. The budget earned so far is kept."""
        self._earn()
        self.share = share

    def wait(self) -> float:
        """The seconds of training until the allowance covers another measurement that costs as much as the last."""
        self._earn()
        cost = self.spent - self._spent_at_start
        # Space measurements out even if there is unused budget, since neighbouring steps give the same result.
        lacking = max(self.spent + cost - self._earned, cost / 2 - (self._earned - self._earned_at_start))
        needed = self._credited + lacking / self.share
        if 0 < needed < self._advance:
            needed *= needed / self._advance
        return needed - (training_time() - self._since)

    def start_measurement(self) -> None:
        """What is charged from now on is taken for the cost of one measurement."""
        self._spent_at_start, self._earned_at_start = self.spent, self._earned

    def _earn(self) -> None:
        trained = max(training_time() - self._since, 0)
        credited = max(trained, math.sqrt(trained * self._advance))
        self._earned += self.share * (credited - self._credited)
        self._credited = credited


class MeasurementSchedule:
    """Says which kinds of measurement each step takes. All ranks get the same answer.

    The kinds whose period is "auto" take turns, and divide `share` of the time. Each gets one step at the start.
    Such a step costs what runs inside `timing()`, and whatever else it takes beyond the median plain step.
    """

    def __init__(self, periods: Mapping[str, Period], ranks: Ranks, share: float, advance: float = 0.0) -> None:
        self._fixed = {kind: period for kind, period in periods.items() if period != "auto"}
        paced = [kind for kind in periods if kind not in self._fixed]
        self._allowances = {kind: TimeAllowance(share, advance) for kind in paced}
        self.set_share(share)
        self._ranks, self.steps = ranks, 0
        self._untried = deque(paced)
        self._review_at = dict.fromkeys(paced, 0)
        self._plain: deque[float] = deque(maxlen=9)
        self._uncharged: list[tuple[TimeAllowance, float]] = []
        self._turn = self._next_turn()
        self._step_began = training_time()

    def is_due(self, kind: str, step: int) -> bool:
        return step % self._fixed[kind] == 0 if kind in self._fixed else kind == self._turn

    def timing(self) -> AbstractContextManager[None]:
        return self._allowances[self._turn] if self._turn else nullcontext()

    def cancel(self, kind: str) -> None:
        self._fixed.pop(kind, None)
        self._review_at.pop(kind, None)

    def set_share(self, share: float) -> None:
        self._share, parts = share, {kind: _PARTS.get(kind, 1) for kind in self._allowances}
        for kind, allowance in self._allowances.items():
            allowance.set_share(share * parts[kind] / sum(parts.values()))

    def advance(self) -> None:
        """Go on to the next step. The ranks communicate only when a measurement may be due."""
        self.steps += 1
        if not self._allowances:
            return
        seconds = training_time() - self._step_began
        if self._turn:
            self._uncharged.append((self._allowances[self._turn], seconds))
        else:
            self._plain.append(seconds)
        if self._uncharged and len(self._plain) >= _PLAIN_STEPS:
            self._charge_measured_steps()
        self._turn = self._next_turn()
        self._step_began = training_time()

    def _typical(self) -> float:
        return max(statistics.median(self._plain), 1e-6)

    def _charge_measured_steps(self) -> None:
        typical = self._typical()
        for allowance, seconds in self._uncharged:
            allowance.charge(min(max(seconds - typical, 0), _SLOWEST * typical + _SET_UP_SECONDS))
        self._uncharged.clear()

    def _next_turn(self) -> str | None:
        if self._untried:
            return self._untried.popleft()
        if len(self._plain) < _PLAIN_STEPS:
            return None
        for kind, review_at in self._review_at.items():
            if self.steps >= review_at:
                allowance = self._allowances[kind]
                steps = max(self._ranks.gather(math.ceil(allowance.wait() / self._typical())))
                if steps <= 0:
                    allowance.start_measurement()
                    return kind
                # Steps may get slower, so look again before the wait is over.
                self._review_at[kind] = self.steps + min(steps, self.steps)
        return None


class Overhead:
    """What curv has cost this process since this object was made."""

    def __init__(self) -> None:
        self._since, self._spent_before = training_time(), training_time.spent

    @property
    def seconds(self) -> float:
        return training_time.spent - self._spent_before

    @property
    def training_seconds(self) -> float:
        return training_time() - self._since

    @property
    def share(self) -> float:
        return self.seconds / max(self.training_seconds, 1e-9)
