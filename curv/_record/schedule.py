"""Chooses the steps that log per-layer statistics, from the step number and the loss only, for reproducibility."""

import math

_DETAILED_STEPS = 12  # in a row: at the start, and after each jump of the loss
_SPACING, _WIDEST_GAP = 1.15, 1000  # otherwise detailed steps are spaced geometrically: about 50 in 10,000
# Reading a small tensor takes as long as training it, so a model of many gets fewer detailed steps.
_MANY_TENSORS, _FEWER_STEPS, _WIDER_SPACING = 1000, 5, 2.0
_MAX_JUMPS = 3  # loss jumps that get detailed steps; as many more for losses over twice the highest so far
_STEPS_PER_EXTRA_JUMP = 2000  # one more jump is allowed for each this many steps


class DetailSchedule:
    def __init__(self, tensors: int) -> None:
        is_small = tensors <= _MANY_TENSORS
        self._in_a_row, self._spacing = (_DETAILED_STEPS, _SPACING) if is_small else (_FEWER_STEPS, _WIDER_SPACING)
        self._detailed_until, self._next = self._in_a_row, 0
        self._jumps = self._large_jumps = 0
        self._level: float | None = None  # the loss's moving average
        self._spread = self._largest = 0.0
        self._was_finite = True

    def is_detailed(self, step: int) -> bool:
        return step < self._detailed_until or step >= self._next

    def advance(self, step: int) -> None:
        """Schedules the next detailed step, after `step` has finished."""
        if step < self._detailed_until or step >= self._next:
            self._next = min(math.ceil(step * self._spacing), step + _WIDEST_GAP)

    def consider(self, step: int, loss: float) -> bool:
        """Read `step` and the next ones in detail if this loss is far above the recent ones. Returns whether it is."""
        if step < self._detailed_until - 1 or not self.is_jump(loss):
            return False
        if self._jumps < _MAX_JUMPS + step // _STEPS_PER_EXTRA_JUMP:
            self._jumps += 1
        elif self._large_jumps < _MAX_JUMPS and not loss <= 2 * self._largest:
            self._large_jumps += 1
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

    def is_jump(self, loss: float) -> bool:
        if not math.isfinite(loss):
            return self._was_finite
        return self._level is not None and loss - self._level > max(8 * self._spread, abs(self._level) / 2)
