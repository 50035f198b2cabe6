"""One optimizer's run: from its backward passes and updates to steps.

An optimizer's `step()` announces most steps. One that is written by hand, or compiled, shows at the next backward
pass, because the weights have changed.
"""

import math
from collections import deque
from typing import Any

import torch
from torch.optim import Optimizer

from curv._errors import from_signal_handler
from curv._record.backward import Backward
from curv._record.parameters import Slot
from curv._record.readers import Context, Tags, readers_for
from curv._record.rows import Rows
from curv._record.schedule import Schedule
from curv._record.settings import Settings
from curv._record.step import Pass, Step
from curv._record.trained import Trained
from curv._record.transfers import Number, Transfers
from curv._record.witnesses import Stamp, Witnesses, gradient_stamp

# Changes of the weights without a step() that still pass for trials, such as SAM's ascent. More are steps.
_MOST_TRIALS = 8
_MOST_PASSES = 1 << 14  # of one step; an optimizer that has stopped would else collect them for ever
_IDLE = 4  # times in a row that other optimizers used its passes, after which it is not read in detail


class Run:
    """`step` is the one under way, `steps` counts those before it, and `thread` is the one that trains the run."""

    def __init__(self, trained: Trained, settings: Settings, transfers: Transfers) -> None:
        self.trained, self._transfers = trained, transfers
        self.rows = Rows(settings, trained, transfers)
        self.step, self.steps = Step(), 0
        self.thread: int | None = None
        self.was_called = self.was_reached = self.is_ended = False
        self._readers = readers_for(Context(trained, transfers, settings, self.rows.add_now, self.rows.note))
        self._schedule, self._witnesses = Schedule(len(trained.slots)), Witnesses(transfers)
        self.wants_detail = True  # for the step under way
        self._last = Step()  # the last counted one
        self._updating: Step | None = None  # counted, but further calls of step() may belong to it
        self._trials: list[tuple[Step, list[Tags]]] = []
        self._unheard: deque[Step] = deque()  # whose losses the schedule has yet to get
        self._watched: list[Slot] = []
        self._stamps: list[Stamp] = []
        self._touched: dict[Slot, Stamp] = {}  # the witnesses that the step's passes reached, as the last left them
        self._weights: list[object] = []
        self._by_value = True
        self._carried: Number = 1.0
        self._idle = 0
        self._is_polluted = False  # whether it gets gradients from another optimizer's loss, and clears them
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
        witnesses, is_due = self._witnesses, self.wants_detail
        if not self.step.passes:
            self._carried = witnesses.gradient_size(witnesses.slots) if is_due else 0.0
        # A step without a pass may have had one that missed the witnesses.
        self._watched = self.trained.slots if is_due or not (self._last.passes or self._idle) else witnesses.slots
        self._stamps = list(map(gradient_stamp, self._watched))

    def reached(self) -> dict[Slot, Stamp]:
        """Those of the parameters that were looked at before the pass to which it has given a gradient."""
        pairs, self._watched = zip(self._watched, self._stamps, strict=False), []
        return {slot: stamp for slot, before in pairs if (stamp := gradient_stamp(slot)) and stamp != before}

    def add_pass(self, backward: Backward, reached: dict[Slot, Stamp], is_own: bool = True) -> None:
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
        step.passes.append(Pass(backward, self._carried, is_own))
        step.is_scaled_by_hand, self._carried = not self.trained.is_direct and backward.factor != 1, 1.0
        if step.is_in_backward:
            self.after_step(is_pass_over=True)
        elif reached:
            self._read_pass(step, reached)

    def _read_pass(self, step: Step, reached: dict[Slot, Stamp]) -> None:
        last = self._last
        self._touched.update(self._witnesses.among(reached))
        # Comparing values is slow, so a loop of plain steps has that on detailed steps only.
        self._by_value = self.wants_detail or last.has_other_passes or not last.is_called
        self._weights = self._witnesses.weights(self._by_value)
        may_be_last = len(step.passes) >= len(last.passes)
        if may_be_last and not (last.scaler or last.has_other_passes):  # else the optimizer's call tells
            self._heed_loss(step)
        if not (last.is_called and self.trained.is_direct) or last.hides_groups:
            step.rates = self._rates()
        if self.wants_detail:
            step.is_detailed = True
            self._tell("after_backward", step)
            if step.is_called or not last.is_called:
                self._tell("before_update", step, None)
        if self._is_inferred and may_be_last and step.passes[-1].backward.runs == 1:
            step.written_passes = len(step.passes)  # now, since a kill may come before the next pass
            self.rows.add(self.steps, step, [])

    def _review_passes(self) -> None:
        """Decide what the passes so far were for, from what the script has done since the last."""
        step = self.step
        self._carried = carried = self._witnesses.gradient_size(list(self._touched)) if self._touched else 1.0
        is_changed = any(gradient_stamp(slot) != stamp for slot, stamp in self._touched.items())
        weights = self._witnesses.weights(self._by_value)
        is_moved = bool(self._touched) and not self.trained.is_sharded and weights != self._weights
        is_known = isinstance(carried, float)  # an accelerator's answer comes too late to decide by
        is_cleared = carried == 0 if is_known else is_changed
        backward = step.passes[-1].backward
        if backward.is_used and not step.is_called:
            if is_moved or carried == 0:
                self._discard()
                self._trials, self._idle, self._is_polluted = [], self._idle + 1, True
        elif step.is_called and is_moved:
            step.is_closed = step.has_other_passes = True
        elif is_moved or (is_cleared and backward.runs == 1 and self._is_step_when_cleared()):
            self._infer_step()
        elif carried == 0:
            self._discard()
        elif is_changed:
            step.is_plain_sum = False

    def _is_step_when_cleared(self) -> bool:
        """An update by hand may be too small to see, and on an accelerator one through `.data` is never seen."""
        return self._is_inferred or (not self.trained.optimizer_name and self._transfers.delay > 0)

    def _discard(self) -> None:
        step = self.step
        step.passes, step.is_plain_sum, step.has_other_passes, self._touched = [], True, True, {}
        step.heeded_passes = step.written_passes = 0

    def _infer_step(self) -> None:
        step, self.step, self._touched = self.step, Step(), {}
        self._trials.append((step, self._figures(step)))
        if self._is_inferred or not self.trained.optimizer_name or len(self._trials) > _MOST_TRIALS:
            self._count_trials()

    def _count_trials(self) -> None:
        trials, self._trials, self._is_inferred = self._trials, [], True
        for step, figures in trials:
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
        if self._idle:
            self._idle = 0
            self._plan()
        self._heed_loss(self._trials[0][0] if self._trials else step)
        if self.wants_detail:
            step.is_detailed = True
            self._tell("before_update", step, optimizer)

    def after_step(self, is_pass_over: bool = False) -> None:
        step = self.step
        if (self._updating and not step.passes) or (step.is_in_backward and not is_pass_over):
            return
        for each in step.passes:
            each.backward.is_used = True
        if self._trials:  # the step's loss is the one at the weights that it started from
            step.passes, step.has_other_passes = self._trials[0][0].passes, True
        step.is_called, self.was_called, self._is_inferred = True, True, False
        self.step, self._touched, self._trials = Step(), {}, []
        if step.is_in_backward or not step.passes or (self.trained.is_direct and not step.hides_groups):
            self._count(step, self._figures(step))
        else:  # the script copies master weights back, or steps the next group, after this call
            self._updating = step
            self._count(step, [])

    def alternates_with(self, other: "Run") -> bool:
        """Whether `other` has stepped on a loss of its own since this run's last step. Asked before the next."""
        own = [each.backward for step in (self._last, self.step) for each in step.passes[-1:]]
        return bool(self.steps and other._last.passes) and other._last.passes[-1].backward not in own

    def after_other_step(self) -> None:
        self._tell("after_other_step", self._is_polluted and bool(self.step.passes))

    def _finish_update(self) -> None:
        step, self._updating = self._updating, None
        if step and (figures := self._figures(step)):
            self.rows.add(self.steps - 1, None, figures)

    def _follow_groups(self) -> None:
        if self.trained.follow_groups():
            self._witnesses.slots, self._touched = [], {}

    def _rates(self) -> list[Number | None]:
        rates: list[Any] = []
        for optimizer in self.trained.optimizers():
            for group in optimizer.param_groups:
                rate: Any = group.get("lr")
                rates.append(rate if type(rate) is float else self._transfers.number(rate) if _is_rate(rate) else None)
        return rates

    # Counting and writing

    def _heed_loss(self, step: Step) -> None:
        """A jump of the loss has its own step read in detail: one update later, every layer may be NaN."""
        if not self._transfers.delay and step.heeded_passes != len(step.passes):
            step.heeded_passes = len(step.passes)
            if (loss := step.loss) is not None and self._schedule.consider(self.steps, loss):
                self._plan()

    def _plan(self) -> None:
        trials = 0 if self._last.has_other_passes else len(self._trials)  # which may yet be counted as steps
        is_due = self._schedule.is_detailed(self.steps) or (
            trials > 0 and self._schedule.is_detailed(self.steps + trials)
        )
        self.wants_detail = is_due and self._idle < _IDLE

    def _count(self, step: Step, figures: list[Tags]) -> None:
        number, self._last = self.steps, step
        self.steps += 1
        self._schedule.advance(number)
        is_written = bool(step.passes) and step.written_passes == len(step.passes)
        self.rows.add(number, None if is_written else step, figures)
        self._unheard.append(step)
        while len(self._unheard) > self._transfers.delay:
            if (loss := (heard := self._unheard.popleft()).loss) is not None:
                if not heard.heeded_passes:
                    self._schedule.consider(number, loss)
                self._schedule.add(loss)
        self._plan()
        self._tell("after_step", step, number)

    def _figures(self, step: Step) -> list[Tags]:
        return list(filter(None, self._tell("after_update", step))) if step.is_detailed else []

    def _tell(self, event: str, *args: Any) -> list[Any]:
        """Call each reader's method of that name."""
        answers = []
        for reader in self._readers:
            try:
                answers.append(getattr(reader, event)(*args))
            except Exception as error:
                if from_signal_handler(error):
                    raise
                self._readers = [other for other in self._readers if other is not reader]
                self.rows.note(f"stopped measuring {reader.subject} at step {self.steps}: {describe(error)}")
                reader.close()
        return answers

    # The end

    def end(self, failure: str, refused: Backward | None, is_complete: bool) -> None:
        """`refused` is a loss that is not finite, at which the script has stopped before `backward()`."""
        if not self.is_ended:
            self._finish_update()
            self._count_last_steps()
            self._add_untaken(refused)
            self.close_readers()
        if failure or not self.is_ended:
            self.rows.end(self.steps, failure, is_complete)
        self.is_ended = True

    def close_readers(self) -> None:
        readers, self._readers = self._readers, []
        for reader in readers:
            reader.close()

    def _count_last_steps(self) -> None:
        if self.step.passes and self.step.passes[-1].backward.is_used:
            self.step, self._trials = Step(), []
        if self.step.passes and not self.step.is_called and self.trained.parameters():
            self._review_passes()
        if self._trials and not self.was_called:
            self._count_trials()
        if self.step.passes and self._is_inferred and self.step.passes[-1].backward.runs == 1:
            self._infer_step()

    def _add_untaken(self, refused: Backward | None) -> None:
        """Log a last loss that no update followed as one step more, if it is not finite."""
        step = self.step
        if refused:
            step.passes = [Pass(refused, 0.0, True)]
        if (loss := step.loss) is not None and not math.isfinite(loss):
            step.is_taken, step.is_detailed, step.rates = False, True, self._rates()
            self._tell("before_update", step, None)
            self.rows.add(self.steps, step, self._figures(step))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _is_rate(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else hasattr(value, "__float__")
