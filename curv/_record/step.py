"""What has been recorded of one training step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from curv._record.backward import RecordedBackward
from curv._record.transfers import Number

_SMALLEST_SCALE = 1e-30  # under this, the scaled loss loses digits in float32


class StepPass(NamedTuple):
    """A backward pass that gave gradients to a run's parameters."""

    backward: RecordedBackward
    carried: Number  # zero if `.grad` was cleared before this pass, nonzero if the pass accumulated
    is_own: bool  # False if its loss is a sum with that of an unrelated model


class RecordedStep:
    """One step's backward passes and rates. Reading `loss` or `scale` too early synchronises the accelerator."""

    scaler: Callable[[], Any] | None = None  # a weak reference to the GradScaler
    scaler_scale: Number | None = None
    least_loss_scale = 0  # a power-of-two factor on the loss of at least this is a loss scale; 0 disables that
    site: object = None  # the call stack of `backward()`, for steps without a call of `step()`
    is_recombined = False  # whether it cleared the gradients of a graph that it kept, as gradient surgery does
    is_detailed = False  # whether per-layer statistics are logged for it
    is_called = False  # whether `optimizer.step()` was called for it
    has_closure = False  # whether its backward passes came inside that call
    is_in_backward = False  # whether that call came during the backward pass
    is_closed = False  # whether further passes are at trial weights, as in a line search, and no part of the loss
    has_other_passes = False  # whether it had such passes, or ones whose gradients were cleared
    is_plain_sum = True  # whether the script has left the gradients alone between the passes
    hides_groups = False  # whether `step()` ran with only some of the optimizer's parameter groups
    is_taken = True  # False for a last loss that no update followed
    written_passes = examined_passes = 0  # `len(passes)` when the loss was last logged, and last checked for a jump
    discarded_passes = 0  # whose gradients were cleared before any update
    optimizers = 1  # the number of runs in the process at this step

    def __init__(self) -> None:
        self.passes: list[StepPass] = []
        self.rates: list[Number | None] = []  # of each parameter group

    @property
    def scale(self) -> float:
        """The loss scale, or 1 without one. NaN once overflows have reduced it to nearly zero."""
        if self.scaler_scale is not None:
            return scale if (scale := float(self.scaler_scale)) > _SMALLEST_SCALE else math.nan
        factor = float(self.passes[-1].backward.factor) if self.least_loss_scale and self.passes else 0.0
        return factor if factor >= self.least_loss_scale and math.frexp(factor)[0] == 0.5 else 1.0

    @property
    def loss(self) -> float | None:
        """The sum of the losses whose gradients the step used; None if it cannot be told."""
        if not self.passes or self.is_recombined:
            return None
        total = 0.0
        for backward, carried, is_own in reversed(self.passes):
            if backward.terms is None or not is_own:
                return None
            for term in backward.terms:
                total += float(term)
            if float(carried) == 0:
                break
        if not (self.scaler or self.least_loss_scale) or not math.isfinite(total):
            return total
        return None if math.isnan(scale := self.scale) else total / scale

    def why_no_loss(self) -> str:
        if not self.passes:
            return "logs no loss for steps whose gradients it did not see come from a backward() call"
        if self.is_recombined:
            return "cannot tell the loss of a step that runs one graph backward again after clearing its gradients"
        if not all(each.is_own for each in self.passes):
            return "cannot tell which loss is whose, since one backward() took the sum of separate models' losses"
        if math.isnan(self.scale):
            return "logs no loss once the GradScaler's scale has fallen to nearly zero"
        return "logs no loss where backward() is called on something other than one real number"
