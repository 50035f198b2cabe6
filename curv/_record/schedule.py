"""Which steps are read in detail. That depends on the step number and the loss alone, so a run's log repeats."""

import math

DETAILED_STEPS = 12  # in a row: at the start, and after each jump of the loss
_SPACING, _WIDEST_GAP = 1.15, 1000  # between the others: some 50 in the first 10,000 steps
_SPARE_ALARMS = 3  # as many again are kept for losses of over twice the highest so far
_STEPS_PER_ALARM = 2000


class Schedule:
    def __init__(self) -> None:
        self._detailed_until, self._next = DETAILED_STEPS, 0
        self._alarms = self._grave_alarms = 0
        self._level: float | None = None  # the loss's moving average
        self._spread = self._largest = 0.0
        self._was_finite = True

    def is_detailed(self, step: int) -> bool:
        return step < self._detailed_until or step >= self._next

    def advance(self, step: int) -> None:
        """`step` has been taken."""
        if self.is_detailed(step):
            self._next = min(math.ceil(step * _SPACING), step + _WIDEST_GAP)

    def consider(self, step: int, loss: float) -> None:
        """Read `step` and the next ones in detail if this loss is far above the recent ones."""
        if step < self._detailed_until - 1 or not self._is_alarming(loss):
            return
        if self._alarms < _SPARE_ALARMS + step // _STEPS_PER_ALARM:
            self._alarms += 1
        elif self._grave_alarms < _SPARE_ALARMS and not loss <= 2 * self._largest:
            self._grave_alarms += 1
        else:
            return
        self._detailed_until = step + DETAILED_STEPS

    def add(self, loss: float) -> None:
        self._was_finite = math.isfinite(loss)
        if self._was_finite:
            level = loss if self._level is None else self._level
            self._level, self._largest = level + (loss - level) / 10, max(self._largest, abs(loss))
            self._spread += (abs(loss - level) - self._spread) / 10

    def _is_alarming(self, loss: float) -> bool:
        if not math.isfinite(loss):
            return self._was_finite
        return self._level is not None and loss - self._level > max(8 * self._spread, abs(self._level) / 2)
