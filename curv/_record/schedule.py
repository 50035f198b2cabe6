"""Which steps are read in detail. That depends on the step number and the loss alone, so a run's log repeats."""

import math

_DETAILED_STEPS = 12  # in a row: at the start, and after each jump of the loss
_SPACING, _WIDEST_GAP = 1.15, 1000  # between the others: some 50 in the first 10,000 steps
# Reading a small tensor takes as long as training it, so a model of many gets fewer detailed steps.
_MANY_TENSORS, _FEWER_STEPS, _WIDER_SPACING = 1000, 5, 2.0
_SPARE_ALARMS = 3  # as many again are kept for losses of over twice the highest so far
_STEPS_PER_ALARM = 2000


class DetailSchedule:
    def __init__(self, tensors: int) -> None:
        is_small = tensors <= _MANY_TENSORS
        self._in_a_row, self._spacing = (_DETAILED_STEPS, _SPACING) if is_small else (_FEWER_STEPS, _WIDER_SPACING)
        self._detailed_until, self._next = self._in_a_row, 0
        self._alarms = self._grave_alarms = 0
        self._level: float | None = None  # the loss's moving average
        self._spread = self._largest = 0.0
        self._was_finite = True

    def is_detailed(self, step: int) -> bool:
        return step < self._detailed_until or step >= self._next

    def advance(self, step: int) -> None:
        """`step` has been taken."""
        if step < self._detailed_until or step >= self._next:
            self._next = min(math.ceil(step * self._spacing), step + _WIDEST_GAP)

    def consider(self, step: int, loss: float) -> bool:
        """Read `step` and the next ones in detail if this loss is far above the recent ones. Returns whether it is."""
        if step < self._detailed_until - 1 or not self._is_alarming(loss):
            return False
        if self._alarms < _SPARE_ALARMS + step // _STEPS_PER_ALARM:
            self._alarms += 1
        elif self._grave_alarms < _SPARE_ALARMS and not loss <= 2 * self._largest:
            self._grave_alarms += 1
        else:
            return False
        self._detailed_until = step + self._in_a_row
        return True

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
