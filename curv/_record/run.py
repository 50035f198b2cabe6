"""One optimizer's run: from its backward passes and updates to steps.

An optimizer's `step()` announces most steps. One that is written by hand, or compiled, shows at the next backward
pass, because the weights have changed.
"""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from curv._record.backward import RecordedBackward, call_site
from curv._record.readers import ReaderContext, Readers, Tags
from curv._record.row_writer import RowWriter
from curv._record.sample_parameters import SampleParameters, Stamp, gradient_stamp
from curv._record.schedule import DetailSchedule
from curv._record.settings import RunSettings
from curv._record.slots import Slot
from curv._record.step import RecordedStep, StepPass
from curv._record.tensors import have_nan
from curv._record.trained import Trained
from curv._record.transfers import Number, Transfers

# Changes of the weights without a step() that are taken for trial weights, such as SAM's ascent. More are steps.
_MOST_CANDIDATES = 8
_MOST_PASSES = 1 << 14  # of one step; an optimizer that has stopped would else collect them for ever
_LEAST_SCALE = 64  # a smaller factor may be part of the loss, whose gradients were then only clipped
_IDLE = 4  # times in a row that its passes led to no step of its own, after which it is not read in detail


class _Candidate(NamedTuple):
    """Passes after which the weights seem to have changed, with no call of an optimizer so far."""

    step: RecordedStep
    figures: list[Tags]
    weights_norm: Number  # of the sample parameters afterwards, where nothing else has shown a change


class RecordedRun:
    """`step` is the one under way, `steps` counts those before it, and `thread` is the one that trains the run."""

    def __init__(self, trained: Trained, settings: RunSettings, transfers: Transfers) -> None:
        self.trained, self._transfers = trained, transfers
        self.rows = RowWriter(settings, trained, transfers)
        self.step, self.steps = RecordedStep(), 0
        self.thread: int | None = None
        self.was_called = self.was_reached = self.is_ended = self.shares_parameters = False
        self.readers = Readers(ReaderContext(trained, transfers, settings, self.rows.add_now, self.rows.note))
        self._schedule, self._sample = DetailSchedule(len(trained.slots)), SampleParameters(transfers)
        self.wants_detail = True  # for the step under way
        self._last = RecordedStep()  # the last counted one
        self._updating: RecordedStep | None = None  # counted, but further calls of step() may belong to it
        self._candidates: list[_Candidate] = []
        self._sites: set[object] = set()  # of the `backward()` calls that were followed by an update
        self._late_steps: deque[RecordedStep] = deque()  # whose losses the schedule has yet to get
        self._watched: list[Slot] = []
        self._stamps: list[Stamp] = []
        self._touched: dict[
            Slot, Stamp
        ] = {}  # the sample parameters that the step's passes reached, as the last left them
        self._weights: list[object] = []
        self._by_value = True
        self._carried: Number = 1.0
        self._idle = 0
        self._has_foreign_gradients = False  # from another optimizer's loss, which it clears
        self._is_inferred = False

    @property
    def is_updating(self) -> bool:
        return self._updating is not None

    # Backward passes

    def before_backward(self) -> None:
        """Any backward pass: whether it reaches this run shows only afterwards."""
        if self._updating:
            self._finish_update()
        if self.wants_detail or not self._last.is_called or self._last.hides_groups:
            self._follow_groups()
        if self.step.passes and not self.step.is_closed:
            self._review_passes()
            self._plan()
        sample, is_due = self._sample, self.wants_detail
        if not self.step.passes:
            self._carried = sample.gradient_size(sample.slots) if is_due else 0.0
        # A step without a pass may have had one that missed the sample parameters.
        self._watched = self.trained.slots if is_due or not (self._last.passes or self._idle) else sample.slots
        self._stamps = list(map(gradient_stamp, self._watched))

    def reached(self) -> dict[Slot, Stamp]:
        """Those of the parameters that were looked at before the pass to which it has given a gradient."""
        pairs, self._watched = zip(self._watched, self._stamps, strict=False), []
        return {slot: stamp for slot, before in pairs if (stamp := gradient_stamp(slot)) and stamp != before}

    def add_pass(self, backward: RecordedBackward, reached: dict[Slot, Stamp], is_own: bool = True) -> None:
        """With no `reached` parameters, the pass has left no gradients to read."""
        step, self.was_reached = self.step, True
        if not self.was_called:
            self.thread = backward.thread
        if step.is_closed:
            backward.is_used = True
            return
        if len(step.passes) >= _MOST_PASSES:
            self._discard()
            step = self.step
        step.passes.append(StepPass(backward, self._carried, is_own))
        step.least_loss_scale, self._carried = self._last.least_loss_scale, 1.0
        if step.is_in_backward:
            self.after_step(is_pass_over=True)
        elif reached:
            self._read_pass(step, reached)

    def _read_pass(self, step: RecordedStep, reached: dict[Slot, Stamp]) -> None:
        last = self._last
        self._touched.update(self._sample.among(reached))
        # Comparing values is slow, so a loop of plain steps has that on detailed steps only.
        self._by_value = self.wants_detail or last.has_other_passes or not last.is_called
        self._weights = self._sample.weights(self._by_value)
        may_be_last = len(step.passes) >= len(last.passes)
        if may_be_last and not (last.scaler or last.has_other_passes):  # else the optimizer's call tells
            self._look_for_jump(step)
        if not (last.is_called and self.trained.is_direct) or last.hides_groups:
            step.rates = self._rates()
        if self.wants_detail:
            step.is_detailed = True
            self.readers.tell("after_backward", step)
            if step.is_called or not last.is_called:
                self.readers.tell("before_update", step, None)
        if not last.is_called:
            step.site = call_site()
        if self._is_inferred and may_be_last and self._was_step(is_moved=False, is_cleared=True):
            step.written_passes = len(step.passes)  # now, since a kill may come before the next pass
            self.rows.add(self.steps, step, [])

    def _review_passes(self) -> None:
        """Decide what the passes so far were for, from what the script has done since the last."""
        step, touched, backward = self.step, self._touched, self.step.passes[-1].backward
        self._carried = carried = self._sample.gradient_size(list(touched)) if touched else 1.0
        is_changed = any(gradient_stamp(slot) != stamp for slot, stamp in touched.items())
        is_cleared = carried == 0 if isinstance(carried, float) else is_changed  # a device's answer comes too late
        is_moved = bool(touched) and not self.trained.is_sharded
        is_moved = is_moved and self._sample.weights(self._by_value) != self._weights
        if backward.is_used and not step.is_called:
            if is_moved or carried == 0:
                self._discard()
                self._candidates, self._idle, self._has_foreign_gradients = [], self._idle + 1, True
        elif self._was_step(is_moved, is_cleared):
            if step.is_called:
                step.is_closed = step.has_other_passes = True
            else:
                self._infer_step(is_moved)
        else:
            step.is_plain_sum &= not is_changed
            step.is_recombined |= is_cleared and backward.keeps_graph and backward.runs == 1
            if carried == 0:
                self._discard()
                self._idle += not self.trained.optimizer_name

    def _was_step(self, is_moved: bool, is_cleared: bool) -> bool:
        """Whether the script seems to have updated the weights on the passes so far."""
        has_optimizer = bool(self.trained.optimizer_name)
        if is_moved:  # between the passes of an optimizer's step, `Embedding(max_norm=)` changes weights too
            return is_cleared or not has_optimizer
        # An update may be too small to see. On an accelerator, one through `.data` shows only later.
        is_expected = (
            self.step.site in self._sites if self._is_inferred else not has_optimizer and self._transfers.delay
        )
        return bool(is_cleared and is_expected and self.step.passes[-1].backward.runs == 1)

    def _discard(self) -> None:
        step = self.step
        step.passes, step.is_plain_sum, step.has_other_passes, self._touched = [], True, True, {}
        step.examined_passes = step.written_passes = 0

    def _infer_step(self, is_moved: bool) -> None:
        step, self.step, self._touched = self.step, RecordedStep(), {}
        candidates = self._candidates
        if not (self._is_inferred or self.trained.parameters()):  # the script has dropped the model
            return
        candidates.append(_Candidate(step, self._figures(step), 0.0 if is_moved else self._sample.weights_norm()))
        if self._is_inferred or (len(candidates) > _MOST_CANDIDATES if self.trained.optimizer_name else is_moved):
            self._count_candidates()
        elif not self.trained.optimizer_name and len(candidates) > self._transfers.delay + 1:
            if _differ(candidates[0], candidates[1]):
                self._count_candidates()
            else:
                del candidates[0]
                self._idle += 1

    def _count_candidates(self) -> None:
        candidates, self._candidates, self._is_inferred = self._candidates, [], True
        self._idle = 0
        for step, figures, _ in candidates:
            self._sites.add(step.site)
            self._count(step, figures)

    # Calls of an optimizer

    def before_step(self, optimizer: Optimizer, in_backward: bool = False) -> None:
        step = self.step
        if self._updating and not step.passes:  # one more group of the same step
            return
        if not in_backward and self.trained.hides_groups(optimizer):
            step.hides_groups, step.rates = True, step.rates or self._last.rates
        elif not step.is_in_backward:
            self._follow_groups()
            step.rates = self._rates()
        step.is_called, step.is_in_backward = True, in_backward
        if step.passes and step.passes[-1].backward.factor != 1 and not (step.least_loss_scale or step.scaler):
            step.least_loss_scale = self._least_loss_scale()
        if self._idle:
            self._idle = 0
            self._plan()
        self._look_for_jump(self._candidates[0].step if self._candidates else step)
        if self.wants_detail:
            step.is_detailed = True
            self.readers.tell("before_update", step, optimizer)

    def after_step(self, is_pass_over: bool = False) -> None:
        step = self.step
        if (self._updating and not step.passes) or (step.is_in_backward and not is_pass_over):
            return
        for each in step.passes:
            each.backward.is_used = True
        if (
            self._candidates and self.trained.is_direct
        ):  # the step's loss is the one at the weights that it started from
            step.passes, step.has_other_passes = self._candidates[0].step.passes, True
        step.is_called, self.was_called, self._is_inferred = True, True, False
        self.step, self._touched, self._candidates = RecordedStep(), {}, []
        if step.is_in_backward or not step.passes or (self.trained.is_direct and not step.hides_groups):
            self._count(step, self._figures(step))
        else:  # the script copies master weights back, or steps the next group, after this call
            self._updating = step
            self._count(step, [])

    def alternates_with(self, other: "RecordedRun") -> bool:
        """Whether `other` has stepped on a loss of its own since this run's last step. Asked before the next."""
        own = [each.backward for step in (self._last, self.step) for each in step.passes[-1:]]
        return bool(self.steps and other._last.passes) and other._last.passes[-1].backward not in own

    def after_other_step(self) -> None:
        self.readers.tell("after_other_step", self._has_foreign_gradients and bool(self.step.passes))

    def _finish_update(self) -> None:
        step, self._updating = self._updating, None
        if step and (figures := self._figures(step)):
            self.rows.add(self.steps - 1, None, figures)

    def _least_loss_scale(self) -> int:
        """From what size on a factor on the loss is a loss scale; 0 if the script does not undo it in the gradients."""
        if not self.trained.is_direct:
            return 0 if self.step.is_in_backward else 2
        return _LEAST_SCALE * any(gradient_stamp(slot) not in (stamp, None) for slot, stamp in self._touched.items())

    def _follow_groups(self) -> None:
        if self.trained.follow_groups():
            self._sample.slots, self._touched = [], {}

    def _rates(self) -> list[Number | None]:
        rates: list[Any] = []
        for optimizer in self.trained.optimizers():
            for group in optimizer.param_groups:
                rate: Any = group.get("lr")
                rates.append(rate if type(rate) is float else self._transfers.number(rate) if _is_rate(rate) else None)
        return rates

    # Counting and writing

    def _look_for_jump(self, step: RecordedStep) -> None:
        """A jump of the loss has its own step read in detail: one update later, every layer may be NaN."""
        if not self._transfers.delay and step.examined_passes != len(step.passes):
            step.examined_passes = len(step.passes)
            if (loss := step.loss) is not None and self._schedule.consider(self.steps, loss):
                self._plan()

    def _plan(self) -> None:
        candidates = 0 if self._last.has_other_passes else len(self._candidates)  # which may yet be counted as steps
        is_due = self._schedule.is_detailed(self.steps) or (
            candidates > 0 and self._schedule.is_detailed(self.steps + candidates)
        )
        self.wants_detail = is_due and self._idle < _IDLE

    def _count(self, step: RecordedStep, figures: list[Tags]) -> None:
        number, self._last = self.steps, step
        self.steps += 1
        self._schedule.advance(number)
        is_written = bool(step.passes) and step.written_passes == len(step.passes)
        self.rows.add(number, None if is_written else step, figures)
        self._late_steps.append(step)
        while len(self._late_steps) > self._transfers.delay:
            if (loss := (late := self._late_steps.popleft()).loss) is not None:
                if not late.examined_passes:
                    self._schedule.consider(number, loss)
                self._schedule.add(loss)
        self._plan()
        self.readers.tell("after_step", step, number)

    def _figures(self, step: RecordedStep) -> list[Tags]:
        return list(filter(None, self.readers.tell("after_update", step))) if step.is_detailed else []

    # The end

    def end(self, failure: str, refused: RecordedBackward | None, is_complete: bool) -> None:
        """`refused` is a loss that is not finite, at which the script has stopped before `backward()`."""
        if not self.is_ended:
            self._finish_update()
            self._count_last_steps()
            self._add_untaken(refused)
            self.readers.close()
        if failure or not (self.is_ended and is_complete):
            self.rows.end(self.steps, failure, is_complete)
        self.is_ended = True

    def _count_last_steps(self) -> None:
        if self.step.passes and self.step.passes[-1].backward.is_used:
            self.step, self._candidates = RecordedStep(), []
        if self.step.passes and not self.step.is_called and self.trained.parameters():
            self._review_passes()
        candidates = self._candidates
        if (
            candidates
            and not self.was_called
            and (self.trained.optimizer_name or _differ(candidates[0], candidates[-1]))
        ):
            self._count_candidates()
        if self.step.passes and self._is_inferred and self._was_step(is_moved=False, is_cleared=True):
            self._infer_step(is_moved=True)

    def _add_untaken(self, refused: RecordedBackward | None) -> None:
        """Log one step more if its loss is not finite, or the weights that it would have started from are NaN."""
        step = self.step
        if refused:
            step.passes, step.is_recombined = [StepPass(refused, 0.0, True)], False
        has_bad_loss = (loss := step.loss) is not None and not math.isfinite(loss)
        if has_bad_loss or (self.steps and math.isfinite(self._last.loss or 0) and have_nan(self.trained.parameters())):
            step.is_taken, step.is_detailed, step.rates = False, True, self._rates()
            self.readers.tell("before_update", step, None)
            self.rows.add(self.steps, step if has_bad_loss else None, self._figures(step))


def _differ(first: _Candidate, second: _Candidate) -> bool:
    return float(first.weights_norm) != float(second.weights_norm)


def _is_rate(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else hasattr(value, "__float__")
