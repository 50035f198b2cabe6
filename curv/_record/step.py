"""One training step, as far as it has been seen."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from curv._record.backward import Backward
from curv._record.transfers import Number


class Pass(NamedTuple):
    """A backward pass that gave gradients to a run's parameters."""

    backward: Backward
    carried: Number  # zero if it started from cleared gradients
    is_own: bool  # False if its loss is a sum with that of an unrelated model


class Step:
    """Values from an accelerator arrive late, so `loss` and `scale` would wait for it before the step is written."""

    scaler: Callable[[], Any] | None = None  # a weak reference to the GradScaler
    scaler_scale: Number | None = None
    is_scaled_by_hand = False  # whether a power of two that multiplies the loss is a loss scale
    is_detailed = False
    is_called = False  # whether an optimizer's step() has announced it
    is_in_backward = False  # whether that call came during the backward pass
    is_closed = False  # whether further passes are at trial weights, as in a line search, and no part of the loss
    has_other_passes = False  # whether it had such passes, or ones whose gradients were cleared
    is_plain_sum = True  # whether the script has left the gradients alone between the passes
    hides_groups = False  # whether that call was for some of the optimizer's groups only
    is_taken = True  # False for a last loss that no update followed
    written_passes = heeded_passes = 0  # how many it had when its loss was logged, and shown to the schedule
    optimizers = 1  # in the process, at the time

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.rates: list[Number | None] = []  # of each parameter group

    @property
    def scale(self) -> float:
        """By how much the losses and gradients are too large."""
        if self.scaler_scale is not None:
            return float(self.scaler_scale) or math.nan  # overflows without end halve it to zero
        factor = float(self.passes[-1].backward.factor) if self.is_scaled_by_hand and self.passes else 1.0
        return factor if factor > 1 and math.frexp(factor)[0] == 0.5 else 1.0

    @property
    def loss(self) -> float | None:
        """The sum of the losses whose gradients the step used; None if it cannot be told."""
        total = 0.0
        for backward, carried, is_own in reversed(self.passes):
            if backward.terms is None or not is_own:
                return None
            for term in backward.terms:
                total += float(term)
            if float(carried) == 0:
                break
        if not self.passes:
            return None
        return total / self.scale if self.scaler or self.is_scaled_by_hand else total

    def why_no_loss(self) -> str:
        if not self.passes:
            return "logs no loss for steps whose gradients it did not see come from a backward() call"
        if all(each.is_own for each in self.passes):
            return "logs no loss where backward() is called on something other than one real number"
        return "cannot tell which loss is whose, since one backward() took the sum of separate models' losses"
