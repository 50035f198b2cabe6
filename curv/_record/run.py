"""Groups one optimizer's backward passes and weight updates into training steps, and logs each step.

A step usually ends with a call of `optimizer.step()`. A hand-written or compiled update makes no call that can be
hooked. Its step is inferred at the next backward pass, from the changed weights and cleared gradients.

Every step logs its loss and rates. On a *detailed* step the readers also log per-layer statistics, the `figures`.
"""

import math
from collections import deque
from collections.abc import Callable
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

# Up to this many weight changes without a step() count as temporary, like SAM's ascent. With more, all are steps.
_MAX_POSSIBLE_STEPS = 8
_MOST_PASSES = 1 << 14  # in one step; bounds the memory if the optimizer never steps again
_LEAST_SCALE = 64  # the smallest loss scale; a smaller factor may be part of the loss
_MAX_UNUSED_PASSES = 4  # passes dropped without a step of this run, after which detailed logging pauses
_MOST_IDLE_PASSES = 256  # it also pauses after this many of other models, or that the script clears, as in an attack


class _PossibleStep(NamedTuple):
    """Backward passes that seem to have been followed by a weight update, though `step()` was not called."""

    step: RecordedStep
    figures: list[Tags]
    weights_norm: Number  # of the sample parameters afterwards, to detect the update later; 0 if it was seen already


class RecordedRun:
    """Tracks the training of one optimizer, or of one model that is updated without an optimizer.

    `step` is the current step, `steps` the number of finished ones, and `thread` the id of the training thread.
    `was_called` says that `optimizer.step()` has run, and `was_reached` that a backward pass gave the run gradients.
    """

    def __init__(
        self, trained: Trained, settings: RunSettings, transfers: Transfers, optimizers: Callable[[], list[Optimizer]]
    ) -> None:
        self.trained, self._transfers = trained, transfers
        self.rows = rows = RowWriter(settings, trained, transfers)
        self.step, self.steps = RecordedStep(), 0
        self.thread: int | None = None
        self.was_called = self.was_reached = self.is_ended = self.shares_parameters = False
        writers = rows.add_now, rows.note, rows.describe
        context = ReaderContext(trained, transfers, settings, *writers, lambda: self.steps, rows.losses, optimizers)
        self.readers = Readers(context)
        self.schedule, self._sample = DetailSchedule(len(trained.slots)), SampleParameters(transfers)
        self.wants_detail = True  # whether the current step is a detailed one
        self._last = RecordedStep()  # the last finished step
        self._updating: RecordedStep | None = None  # counted, but further calls of step() may belong to it
        self._possible_steps: list[_PossibleStep] = []
        self._sites: set[object] = set()  # call stacks of the `backward()` calls that an update followed
        self._late_steps: deque[RecordedStep] = deque()  # their losses may still be on the accelerator
        self._watched: list[Slot] = []  # the parameters whose `.grad` is compared before and after a pass
        self._stamps: list[Stamp] = []
        self._sample_stamps: dict[Slot, Stamp] = {}  # of the sample parameters' gradients, after the last pass
        self._weights: list[object] = []
        self._compare_values = True  # whether weights are compared by value, and not only by version counter
        self._prior_gradient: Number = 1.0  # zero if `.grad` was cleared before the current pass
        self._unused_passes = 0
        self._idle_passes = 0  # of the process, since the last one that reached this run
        self._has_foreign_gradients = False  # whether another optimizer's loss leaves gradients here
        self._infers_steps = False  # whether steps are being inferred, without calls of `step()`

    @property
    def is_updating(self) -> bool:
        return self._updating is not None

    # The fast path, `PlainLoop`

    @property
    def is_plain(self) -> bool:
        """Whether the last step was one backward pass and one call of `step()`, and the next is not detailed."""
        last = self._last
        is_special = last.has_other_passes or last.hides_groups or last.scaler or last.least_loss_scale
        is_simple = len(last.passes) == 1 and not (last.has_closure or last.passes[0].backward.keeps_graph)
        is_wanted = self.wants_detail or self.readers.want_every_step
        return is_simple and self.trained.is_direct and bool(self._sample.slots) and not (is_special or is_wanted)

    @property
    def sample_slot(self) -> Slot:
        return self._sample.slots[-1]

    def log_plain_step(self, loss: float, rates: list[Any]) -> None:
        self.steps += 1
        self.rows.add_plain(self.steps - 1, loss, rates)
        self.schedule.add(loss)
        self.wants_detail = self.schedule.is_detailed(self.steps)

    def add_plain_pass(self, loss: float, has_moved: bool) -> None:
        """Takes over a pass that the fast path has noted. `has_moved` says that the weights have changed since."""
        backward = RecordedBackward((), (), self._transfers, with_factor=False)
        backward.terms, backward.runs, backward.thread = [loss], 1, self.thread or 0
        self.expect_unseen_pass()
        self.add_pass(backward, {self.sample_slot: gradient_stamp(self.sample_slot)})
        if has_moved:
            self._weights = []

    def expect_unseen_pass(self) -> None:
        """Stands in for `before_backward`, which the fast path has skipped."""
        self._prior_gradient, self._watched = 1.0, []

    # Backward passes

    def before_backward(self, backward: RecordedBackward) -> None:
        """Called before every backward pass, since it is not yet known which runs the pass gives gradients to."""
        if self._updating:
            self._finish_update()
        if self.wants_detail or not self._last.is_called or self._last.hides_groups:
            self._follow_groups()
        if self.step.passes and not self.step.is_closed:
            self._classify_passes()
            self._update_wants_detail()
        self._idle_passes += bool(self.steps)
        if self._idle_passes == _MOST_IDLE_PASSES:
            self._update_wants_detail()
        sample, is_due = self._sample, self.wants_detail
        if not self.step.passes:
            self._prior_gradient = sample.gradient_size(sample.slots) if is_due else 0.0
        # If the last step showed no pass, the pass may have missed the sample parameters, so check all parameters.
        self._watched = self.trained.slots if is_due or not (self._last.passes or self._unused_passes) else sample.slots
        self._stamps = list(map(gradient_stamp, self._watched))
        if is_due:
            self.readers.tell("before_backward", self.step, backward)

    def reached(self) -> dict[Slot, Stamp]:
        """Returns the checked parameters whose `.grad` the pass has changed, each with its new stamp."""
        pairs, self._watched = zip(self._watched, self._stamps, strict=False), []
        return {slot: stamp for slot, before in pairs if (stamp := gradient_stamp(slot)) and stamp != before}

    def add_pass(self, backward: RecordedBackward, reached: dict[Slot, Stamp], is_own: bool = True) -> None:
        """Adds a finished backward pass to the current step. `reached` is empty if it left no gradients to read.

        `is_own` is False if the loss also includes the loss of an unrelated model.
        """
        step, self.was_reached = self.step, True
        was_idle, self._idle_passes = self._idle_passes >= _MOST_IDLE_PASSES, 0
        if was_idle:
            self._update_wants_detail()
        if not self.was_called:
            self.thread = backward.thread
        if step.is_closed:
            backward.is_used = True
            return
        if len(step.passes) >= _MOST_PASSES:
            self._discard()
            step = self.step
        step.passes.append(StepPass(backward, self._prior_gradient, is_own))
        step.least_loss_scale, self._prior_gradient = self._last.least_loss_scale, 1.0
        if step.is_in_backward:
            self.after_step(is_pass_over=True)
        elif reached:
            self._read_pass(step, reached)

    def _read_pass(self, step: RecordedStep, reached: dict[Slot, Stamp]) -> None:
        """Saves what is needed to detect an update after this pass, and runs the readers on a detailed step."""
        last = self._last
        self._sample_stamps.update(self._sample.among(reached))
        # Comparing values is slow, so an ordinary backward-then-step loop does it only on detailed steps.
        self._compare_values = self.wants_detail or last.has_other_passes or not last.is_called
        self._weights = self._sample.weights(self._compare_values)
        may_be_last = len(step.passes) >= len(last.passes)
        if may_be_last and not (last.scaler or last.has_other_passes):  # else `before_step` checks
            self._check_loss_jump(step)
        if not (last.is_called and self.trained.is_direct) or last.hides_groups:
            step.rates = self._rates()
        if self.wants_detail:
            step.is_detailed = True
            self.readers.tell("after_backward", step)
            if step.is_called or not last.is_called:
                self.readers.tell("before_update", step, None)
        if not last.is_called:
            step.site = call_site()
        if self._infers_steps and may_be_last and self._was_step(is_moved=False, is_cleared=True):
            step.written_passes = len(step.passes)  # log now: the process may be killed before the next pass
            self.rows.add(self.steps, step, [])

    def _classify_passes(self) -> None:
        """Keeps, discards or ends the current step's passes, by how the gradients and weights changed since the last.

        Untouched gradients mean accumulation. Changed weights mean an update, unless another optimizer has stepped on
        the pass. Cleared gradients without an update mean that the passes were thrown away.
        """
        step, stamps, backward = self.step, self._sample_stamps, self.step.passes[-1].backward
        self._prior_gradient = prior = self._sample.gradient_size(list(stamps)) if stamps else 1.0
        is_changed = any(gradient_stamp(slot) != stamp for slot, stamp in stamps.items())
        is_cleared = prior == 0 if isinstance(prior, float) else is_changed  # a value on an accelerator is late
        is_moved = bool(stamps) and not self.trained.is_sharded
        is_moved = is_moved and self._sample.weights(self._compare_values) != self._weights
        if backward.is_used and not step.is_called:
            if is_moved or prior == 0:
                self._discard()
                self._possible_steps, self._has_foreign_gradients = [], True
                self._unused_passes += 1
        elif self._was_step(is_moved, is_cleared):
            if step.is_called:
                step.is_closed = step.has_other_passes = True
            else:
                self._infer_step(is_moved)
        else:
            step.is_plain_sum &= not is_changed
            step.is_recombined |= is_cleared and backward.keeps_graph and backward.runs == 1
            if prior == 0:
                self._discard()
                self._unused_passes += not self.trained.optimizer_name

    def _was_step(self, is_moved: bool, is_cleared: bool) -> bool:
        """Whether the script seems to have updated the weights on the passes so far."""
        has_optimizer = bool(self.trained.optimizer_name)
        if is_moved:  # `Embedding(max_norm=)` also changes weights, so with an optimizer require cleared gradients
            return is_cleared or not has_optimizer
        # No change was seen, but the update may be tiny, or made through `.data` on an accelerator. Assume one if this
        # call stack was followed by updates before, or if there is no optimizer and the weights are on an accelerator.
        is_expected = (
            self.step.site in self._sites if self._infers_steps else not has_optimizer and self._transfers.delay
        )
        return bool(is_cleared and is_expected and self.step.passes[-1].backward.runs == 1)

    def _discard(self) -> None:
        step = self.step
        step.discarded_passes += len(step.passes)
        step.is_detailed &= step.discarded_passes < _MOST_IDLE_PASSES  # what was read is not of the update's gradient
        step.passes, step.is_plain_sum, step.has_other_passes, self._sample_stamps = [], True, True, {}
        step.examined_passes = step.written_passes = 0

    def _infer_step(self, is_moved: bool) -> None:
        """Ends the current step without a call of `step()`. It is logged once the updates are known to be real."""
        step, self.step, self._sample_stamps = self.step, RecordedStep(), {}
        possible = self._possible_steps
        if not (self._infers_steps or self.trained.parameters()):  # the script has dropped the model
            return
        possible.append(_PossibleStep(step, self._figures(step), 0.0 if is_moved else self._sample.weights_norm()))
        if self._infers_steps or (len(possible) > _MAX_POSSIBLE_STEPS if self.trained.optimizer_name else is_moved):
            self._log_possible_steps()
        elif not self.trained.optimizer_name and len(possible) > self._transfers.delay + 1:
            if _weights_differ(possible[0], possible[1]):
                self._log_possible_steps()
            else:
                del possible[0]
                self._unused_passes += 1

    def _log_possible_steps(self) -> None:
        possible, self._possible_steps, self._infers_steps = self._possible_steps, [], True
        self._unused_passes = 0
        for step, figures, _ in possible:
            self._sites.add(step.site)
            self._log_step(step, figures)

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
        step.is_called, step.is_in_backward, step.has_closure = True, in_backward, not step.passes
        if step.passes and step.passes[-1].backward.factor != 1 and not (step.least_loss_scale or step.scaler):
            step.least_loss_scale = self._least_loss_scale()
        if self._unused_passes or self._idle_passes:
            self._unused_passes = self._idle_passes = 0
            self._update_wants_detail()
        self._check_loss_jump(self._possible_steps[0].step if self._possible_steps else step)
        if self.wants_detail:
            step.is_detailed = True
            self.readers.tell("before_update", step, optimizer)

    def after_step(self, is_pass_over: bool = False) -> None:
        step = self.step
        if (self._updating and not step.passes) or (step.is_in_backward and not is_pass_over):
            return
        for each in step.passes:
            each.backward.is_used = True
        if self._possible_steps and self.trained.is_direct:
            # As in SAM: log the loss at the weights from before the temporary change.
            step.passes, step.has_other_passes = self._possible_steps[0].step.passes, True
        step.is_called, self.was_called, self._infers_steps = True, True, False
        self.step, self._sample_stamps, self._possible_steps = RecordedStep(), {}, []
        if step.is_in_backward or not step.passes or (self.trained.is_direct and not step.hides_groups):
            self._log_step(step, self._figures(step))
        else:  # the script copies master weights back, or steps the next group, after this call
            self._updating = step
            self._log_step(step, [])

    def alternates_with(self, other: "RecordedRun") -> bool:
        """Whether `other` last stepped on a different loss than this run, as in a GAN. Call it before `after_step`."""
        own = [each.backward for step in (self._last, self.step) for each in step.passes[-1:]]
        return bool(self.steps and other._last.passes) and other._last.passes[-1].backward not in own

    def after_other_step(self) -> None:
        self.readers.tell("after_other_step", self._has_foreign_gradients and bool(self.step.passes))

    def _finish_update(self) -> None:
        step, self._updating = self._updating, None
        if step and (figures := self._figures(step)):
            self.rows.add(self.steps - 1, None, figures)

    def _least_loss_scale(self) -> int:
        """The smallest factor on the loss that counts as a loss scale; 0 if the script never unscales gradients."""
        if not self.trained.is_direct:
            return 0 if self.step.is_in_backward else 2
        return _LEAST_SCALE * any(
            gradient_stamp(slot) not in (stamp, None) for slot, stamp in self._sample_stamps.items()
        )

    def _follow_groups(self) -> None:
        if self.trained.follow_groups():
            self._sample.slots, self._sample_stamps = [], {}

    def _rates(self) -> list[Number | None]:
        rates: list[Any] = []
        for optimizer in self.trained.optimizers():
            for group in optimizer.param_groups:
                rate: Any = group.get("lr")
                rates.append(rate if type(rate) is float else self._transfers.number(rate) if _is_rate(rate) else None)
        return rates

    # Counting and writing

    def _check_loss_jump(self, step: RecordedStep) -> None:
        """If the loss has jumped, makes this very step a detailed one: after its update every layer may be NaN."""
        if not self._transfers.delay and step.examined_passes != len(step.passes):
            step.examined_passes = len(step.passes)
            if (loss := step.loss) is not None and self.schedule.consider(self.steps, loss):
                self._update_wants_detail()

    def _update_wants_detail(self) -> None:
        """Decides whether the current step is a detailed one."""
        # Possible steps may still be logged, which would raise the current step's number.
        possible = 0 if self._last.has_other_passes else len(self._possible_steps)
        is_due = self.schedule.is_detailed(self.steps) or (
            possible > 0 and self.schedule.is_detailed(self.steps + possible)
        )
        is_idle = max(self._idle_passes, self.step.discarded_passes) >= _MOST_IDLE_PASSES
        self.wants_detail = is_due and self._unused_passes < _MAX_UNUSED_PASSES and not is_idle

    def _log_step(self, step: RecordedStep, figures: list[Tags]) -> None:
        """Logs a finished step, and advances the step count and the schedule of detailed steps."""
        number, self._last = self.steps, step
        self.steps += 1
        self.schedule.advance(number)
        is_written = bool(step.passes) and step.written_passes == len(step.passes)
        self.rows.add(number, None if is_written else step, figures)
        self._late_steps.append(step)
        while len(self._late_steps) > self._transfers.delay:
            if (loss := (late := self._late_steps.popleft()).loss) is not None:
                if not late.examined_passes:
                    self.schedule.consider(number, loss)
                self.schedule.add(loss)
        self._update_wants_detail()
        self.readers.tell("after_step", step, number)

    def _figures(self, step: RecordedStep) -> list[Tags]:
        return list(filter(None, self.readers.tell("after_update", step))) if step.is_detailed else []

    # The end

    def end(self, failure: str, refused: RecordedBackward | None, is_complete: bool) -> None:
        """Finishes the log. `refused` holds a NaN or infinite loss at which the script stopped before `backward()`."""
        if not self.is_ended:
            self._finish_update()
            self._log_last_steps()
            self._log_non_finite_end(refused)
            self.readers.tell("at_end")
            self.readers.close()
        if failure or not (self.is_ended and is_complete):
            self.rows.end(self.steps, failure, is_complete)
        self.is_ended = True

    def _log_last_steps(self) -> None:
        if self.step.passes and self.step.passes[-1].backward.is_used:
            self.step, self._possible_steps = RecordedStep(), []
        if self.step.passes and not self.step.is_called and self.trained.parameters():
            self._classify_passes()
        possible = self._possible_steps
        if (
            possible
            and not self.was_called
            and (self.trained.optimizer_name or _weights_differ(possible[0], possible[-1]))
        ):
            self._log_possible_steps()
        if self.step.passes and self._infers_steps and self._was_step(is_moved=False, is_cleared=True):
            self._infer_step(is_moved=True)

    def _log_non_finite_end(self, refused: RecordedBackward | None) -> None:
        """Logs a final step that had no update, if its loss is not finite or the last update left NaN weights."""
        step = self.step
        if refused:
            step.passes, step.is_recombined = [StepPass(refused, 0.0, True)], False
        has_bad_loss = (loss := step.loss) is not None and not math.isfinite(loss)
        if has_bad_loss or (self.steps and math.isfinite(self._last.loss or 0) and have_nan(self.trained.parameters())):
            step.is_taken, step.is_detailed, step.rates = False, True, self._rates()
            self.readers.tell("before_update", step, None)
            self.rows.add(self.steps, step if has_bad_loss else None, self._figures(step))


def _weights_differ(first: _PossibleStep, second: _PossibleStep) -> bool:
    return float(first.weights_norm) != float(second.weights_norm)


def _is_rate(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else hasattr(value, "__float__")
