"""Routes each backward pass and optimizer step of one process to the `RecordedRun` that it belongs to."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from curv import _torch
from curv._record.backward import RecordedBackward
from curv._record.plain_loop import PlainLoop
from curv._record.readers.base import GradientCall
from curv._record.run import RecordedRun
from curv._record.sample_parameters import Stamp, gradient_stamp
from curv._record.settings import RunSettings
from curv._record.slots import Slot
from curv._record.source import user_line
from curv._record.step import RecordedStep
from curv._record.trained import Trained
from curv._record.transfers import Transfers

MAX_RUNS = 64
_CAPTURED = "cannot see the steps that a CUDA graph replays, so the log lacks them"
_TOO_MANY = f"follows only the first {MAX_RUNS} optimizers, so the later ones are not checked"
_NO_UPDATE = "saw backward passes, but no optimizer's step and no change of the weights that it could detect"


class Recorder:
    """Keeps one `RecordedRun` for each optimizer, and one for each model that gets gradients without an optimizer."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings, self.transfers = settings, Transfers()
        self.notes: list[str] = []
        self.plain_loop: PlainLoop | None = None
        self.runs: list[RecordedRun] = []  # that may still take steps
        self._logged: dict[RecordedRun, None] = {}
        self._optimizers: dict[int, tuple[weakref.ref[Optimizer], RecordedRun | None]] = {}  # by id
        self._sources: dict[int, str | None] = {}  # the line that created each optimizer whose run has not started
        self._running: list[RecordedBackward] = []
        self._unclaimed: deque[RecordedBackward] = deque(maxlen=1024)
        self._separate: dict[tuple[int, ...], set[int]] = {}  # for runs that share a pass, those whose loss is a part
        self._thread: int | None = None
        self._is_threaded = self._has_unscaled_step = False
        self._last_node = -1  # the number that autograd would have given the next node, at the last pass
        self._last_stepped: RecordedRun | None = None
        self._has_new_optimizers, self._searches = True, 0

    def for_child(self) -> "Recorder":
        """For a forked process, which may train with the optimizers that it has inherited."""
        child = Recorder(self._settings)
        child._optimizers = {key: (reference, None) for key, (reference, _) in self._optimizers.items()}
        return child

    @property
    def steps(self) -> int:
        """The most steps that one run has taken."""
        return max((run.steps for run in [*self.runs, *self._logged]), default=0)

    def is_capturing(self) -> bool:
        if is_capturing := self.transfers.is_capturing():
            self._note(_CAPTURED)
        return is_capturing

    # Optimizers

    def add_optimizer(self, optimizer: Optimizer, forget: Callable[[Any], None] | None = None) -> None:
        """Registers an optimizer. Its run starts at the next backward pass or step: it may have no parameters yet."""
        self._leave_plain_loop()
        if (known := self._optimizers.get(id(optimizer))) is None or known[0]() is not optimizer:
            self._optimizers[id(optimizer)] = weakref.ref(optimizer, forget), None
            self._has_new_optimizers, self._sources[id(optimizer)] = True, user_line()

    def drop_optimizer(self, reference: object) -> None:
        self._leave_plain_loop()
        self._optimizers = {key: known for key, known in self._optimizers.items() if known[0] is not reference}
        self._end_dead_runs()

    def before_step(self, optimizer: Optimizer) -> None:
        self._leave_plain_loop()
        in_backward = _torch.in_backward() and bool(self._running)
        if run := self._run_for_step(optimizer, in_backward, is_over=False):
            run.before_step(optimizer, in_backward)

    def after_step(self, optimizer: Optimizer) -> None:
        if (loop := self.plain_loop) and loop.log_step():
            self.plain_loop = None if loop.run.wants_detail else loop
            return
        self._leave_plain_loop()
        if _torch.in_backward() and self._running:
            return
        if run := self._run_for_step(optimizer, False, is_over=True):
            run.thread, run.step.optimizers = threading.get_ident(), len(self.runs)
            if self._is_threaded:  # threads that share a model each have their own passes
                passes = run.step.passes
                run.step.passes = [each for each in passes if each.backward.thread == run.thread] or passes
            self._has_unscaled_step |= bool(run.step.passes) and not run.step.least_loss_scale
            last, self._last_stepped = self._last_stepped, run
            if last and last is not run and last.thread == run.thread and run.alternates_with(last):
                run.rows.note_alternation()
            run.after_step()
            for other in self.runs:
                if other is not run:
                    other.after_other_step()
            self._keep_if_logged(run)
            is_alone = len(self.runs) == 1 and not (self._has_new_optimizers or self._is_threaded)
            needs_every_event = self.transfers.delay or self._settings.share or self._settings.probes
            if is_alone and not needs_every_event and run.is_plain:
                self.plain_loop = PlainLoop(run, optimizer)

    def note_scale(self, scaler: Any, optimizer: Any) -> RecordedStep | None:
        """Give the step of this optimizer, or of the one that it wraps, the GradScaler's factor."""
        self._leave_plain_loop()
        if (scale := _torch.current_scale(scaler)) is None or not (run := self._run_of_wrapped(optimizer)):
            return None
        if run.step.scaler is None:
            run.step.scaler, run.step.scaler_scale = weakref.ref(scaler), self.transfers.number(scale)
            if run.wants_detail:
                run.readers.tell("before_call", run.step)
                run.readers.tell("after_call", run.step, GradientCall("unscale", scale))
        return run.step

    def after_scaled_step(self, optimizer: Any, step: RecordedStep) -> None:
        """A step that the GradScaler skips still counts, as it does for the script and for a fused optimizer."""
        run = self._run_of_wrapped(optimizer)
        if run and run.step is step and step.passes and (inner := run.trained.optimizers()):
            self.before_step(inner[0])
            self.after_step(inner[0])

    def _live_optimizers(self) -> list[Optimizer]:
        optimizers = (reference() for reference, _ in self._optimizers.values())
        return [optimizer for optimizer in optimizers if hasattr(optimizer, "param_groups") and optimizer is not None]

    def _run_of_wrapped(self, optimizer: Any) -> RecordedRun | None:
        if id(optimizer) in self._optimizers:
            return self._run_for_step(optimizer, False, is_over=False)
        first = next((value for group in optimizer.param_groups for value in group["params"]), None)
        return next((run for run in self.runs if run.trained.slots and run.trained.slots[0]() is first), None)

    def _run_for_step(self, optimizer: Optimizer, in_backward: bool, is_over: bool) -> RecordedRun | None:
        reference, run = self._optimizers.get(id(optimizer), (None, None))
        if run is None or reference is None or reference() is not optimizer:
            self.add_optimizer(optimizer)
            self._start_runs()
            reference, run = self._optimizers[id(optimizer)]
        if run is None or not run.trained.is_direct or run.steps:
            return run
        if in_backward:
            self._join_optimizers(run, self._running[-1])
        elif not run.was_reached and (source := self._source_of_gradients(run, is_over)):
            source.trained.add(optimizer)
            self.runs.remove(run)
            self._optimizers[id(optimizer)] = reference, source
            return source
        return run

    def _join_optimizers(self, run: RecordedRun, backward: RecordedBackward) -> None:
        """Optimizers that step inside the backward pass, one for each parameter, make one run."""
        leaves = backward.graph.leaves
        for key, (reference, other) in self._optimizers.items():
            is_new = other and other is not run and other.trained.is_direct and not other.steps
            if other and is_new and any(id(value) in leaves for value in other.trained.parameters()):
                run.trained.absorb(other.trained)
                self.runs.remove(other)
                self._optimizers[key] = reference, run
        run.trained.is_direct = False

    def _source_of_gradients(self, run: RecordedRun, is_over: bool) -> RecordedRun | None:
        """For an optimizer of master weights, which no backward pass reaches: the run of the model that they copy."""
        own = run.trained.parameters()
        if not (is_over or any(value.grad is not None for value in own)):  # its closure may still reach it
            return None
        models = [each for each in self.runs if not each.trained.is_direct and (each.step.passes or each.is_updating)]
        size = sum(value.numel() for value in own)
        alike = [each for each in models if sum(value.numel() for value in each.trained.parameters()) == size]
        return next((found[0] for found in (models, alike) if len(found) == 1), None)

    def _start_runs(self) -> None:
        self._has_new_optimizers = False
        for key, (reference, run) in self._optimizers.items():
            if run is None and (optimizer := reference()) is not None and hasattr(optimizer, "param_groups"):
                self._optimizers[key] = reference, (run := self._new_run(Trained.of_optimizer, optimizer))
                if run:
                    run.trained.source = self._sources.pop(key, None)
        owners: dict[int, RecordedRun] = {}
        for run in self.runs:
            for other in {owners.setdefault(id(value), run) for value in run.trained.parameters()} - {run}:
                run.shares_parameters = other.shares_parameters = True

    def _new_run(self, trained: Callable[[Any], Trained], source: object) -> RecordedRun | None:
        if len(self._logged) >= MAX_RUNS:
            self._note(_TOO_MANY)
            return None
        if (parameters := (model := trained(source)).parameters()) and all(value.is_meta for value in parameters):
            return None  # a dry run
        run = RecordedRun(model, self._settings, self.transfers, self._live_optimizers)
        self.runs.append(run)
        for device in {value.device for value in parameters if not (value.is_cpu or value.is_meta)}:
            self.transfers.use(device)
        return run

    def _keep_if_logged(self, run: RecordedRun) -> None:
        if run.rows.is_open:
            self._logged[run] = None

    def _end_dead_runs(self) -> None:
        dead = [run for run in self.runs if not _is_alive(run.trained)]
        self.runs = [run for run in self.runs if run not in dead]
        for run in dead:
            self._end(run)

    def _end(self, run: RecordedRun, failure: str = "", refused: RecordedBackward | None = None) -> None:
        for note in self.notes:
            run.rows.note(note)
        run.end(failure, refused, is_complete={_CAPTURED, _TOO_MANY}.isdisjoint(self.notes))
        self._keep_if_logged(run)
        if run.trained.optimizer_name and run.was_reached and not (run.steps or run.shares_parameters or failure):
            self._note(f"saw an optimizer ({run.trained.optimizer_name}) get gradients, but never take a step")

    # Other calls of the script

    def before_call(self) -> None:
        for run in self._detailed_runs():
            run.readers.tell("before_call", run.step)

    def after_call(self, call: GradientCall) -> None:
        for run in self._detailed_runs():
            run.readers.tell("after_call", run.step, call)

    def after_eval(self, module: nn.Module) -> None:
        for run in self.runs:
            run.readers.tell("after_eval", module)

    def after_batches(self, dataset: int, count: int) -> None:
        for run in self.runs:
            run.readers.tell("after_batches", dataset, count)

    def _detailed_runs(self) -> list[RecordedRun]:
        thread = threading.get_ident()
        return [run for run in self.runs if run.wants_detail and (run.thread == thread or not self._is_threaded)]

    # Backward passes

    def before_backward(
        self, roots: Sequence[Any], gradients: Sequence[Any], flags: Sequence[Any], is_over: bool = False
    ) -> RecordedBackward | None:
        """`flags` are the engine's further arguments, which start with `retain_graph`. `is_over`: the pass has run."""
        if _torch.in_backward():  # as in a reentrant checkpoint; it is a part of the outer pass
            return None
        self._leave_plain_loop()
        if isinstance(roots[0], Tensor) and not roots[0].is_cpu:
            if roots[0].is_meta:
                return None
            self.transfers.use(roots[0].device)
            if self.is_capturing():
                return None
        if self._has_new_optimizers:
            self._start_runs()
        backward = RecordedBackward(
            roots, gradients, self.transfers, with_factor=not (self._has_unscaled_step or is_over)
        )
        backward.keeps_graph = bool(flags and flags[0])
        self._is_threaded |= self._thread not in (None, backward.thread)
        self._thread, self._last_node = backward.thread, _torch.sequence_number()
        for run in self._runs_of(backward):
            run.expect_unseen_pass() if is_over else run.before_backward(backward)
        self._running.append(backward)
        return backward

    def after_plain_backward(self, roots: Sequence[Any], gradients: Sequence[Any], flags: Sequence[Any]) -> None:
        """Called instead of both `before_backward` and `after_backward`, while `plain_loop` has no pending pass."""
        loop = self.plain_loop
        if loop and loop.loss is None and not (flags[0] or _torch.in_backward()) and loop.take_pass(roots, gradients):
            self._last_node = _torch.sequence_number()
        elif backward := self.before_backward(roots, gradients, flags, is_over=True):
            self.after_backward(backward)

    def _leave_plain_loop(self) -> None:
        loop, self.plain_loop = self.plain_loop, None
        if loop and loop.loss is not None:
            loop.run.add_plain_pass(loop.loss, loop.has_moved())

    def after_failed_backward(self, backward: RecordedBackward) -> None:
        self._running.remove(backward)
        backward.release()

    def after_backward(self, backward: RecordedBackward) -> None:
        try:
            self._assign_to_runs(backward)
        finally:
            self.after_failed_backward(backward)

    def _runs_of(self, backward: RecordedBackward) -> list[RecordedRun]:
        """The runs to check for this pass. With several threads, only those that this pass's thread trains."""
        return [run for run in self.runs if run.thread == backward.thread] if self._is_threaded else self.runs

    def _assign_to_runs(self, backward: RecordedBackward) -> None:
        """Adds a finished backward pass to each run whose parameters it gave gradients to."""
        runs = self._runs_of(backward)
        reached = {run: slots for run in runs if (slots := run.reached()) or run.step.is_in_backward}
        if not reached or (self._is_threaded and any(run.thread is None for run in self.runs)):
            others = [run for run in self.runs if run not in reached and (not reached or run.thread is None)]
            reached |= {run: slots for run in others if (slots := _slots_in(backward, run))}
        if not reached:  # a hook may have moved the gradients away, as DeepSpeed's do
            holders = [run for run in self.runs if backward.graph.leaves.keys() & map(id, run.trained.parameters())]
            holders = holders or [run for run in [self._run_without_optimizer(backward)] if run]
            reached = {run: _slots_in(backward, run) for run in holders if not run.trained.is_direct}
        backward.runs = len(reached)
        separate = self._separate_losses(backward, list(reached)) if len(reached) > 1 else ()
        earlier = self._passes_before(backward) if self._unclaimed and reached else []
        for run, slots in reached.items():
            for each in earlier:
                run.add_pass(each, {})
            run.add_pass(backward, slots, id(run) not in separate)
            if not run.was_called:
                self._keep_if_logged(run)

    def _run_without_optimizer(self, backward: RecordedBackward) -> RecordedRun | None:
        leaves: list[Tensor] = [leaf for leaf in backward.graph.leaves.values() if isinstance(leaf, nn.Parameter)]
        if any(run.trained.is_sharded for run in self.runs):  # FSDP2 keeps these gradients until the step's last pass
            self._unclaimed.append(backward)
            return None
        if not (leaves or self._optimizers):  # else they are inputs, as in an adversarial attack
            leaves = list(backward.graph.leaves.values())
        if not leaves or self._searches >= MAX_RUNS:
            return None
        self._end_dead_runs()
        self._searches += 1
        return self._new_run(Trained.of_leaves, leaves)

    def _passes_before(self, backward: RecordedBackward) -> list[RecordedBackward]:
        """The unclaimed passes through the same parameters."""
        earlier = [each for each in self._unclaimed if not each.leaf_ids.isdisjoint(backward.graph.leaves)]
        for each in earlier:
            self._unclaimed.remove(each)
        return earlier

    def _separate_losses(self, backward: RecordedBackward, runs: list[RecordedRun]) -> set[int]:
        """The ids of the runs for which this loss includes a term that trains only other runs."""
        key = tuple(map(id, runs))
        if key not in self._separate or any(run.wants_detail for run in runs):
            held = {id(run): set(map(id, run.trained.parameters())) for run in runs}
            parts = [{run for run, ids in held.items() if not ids.isdisjoint(part)} for part in backward.graph.parts]
            self._separate[key] = {run for run in held if any(part and run not in part for part in parts)}
        return self._separate[key]

    # The end

    def mark_stopped(self) -> None:
        for run in self.runs:
            run.rows.is_stopped = True

    def end(self, failure: str, variables: Iterable[object]) -> None:
        """`variables` are searched for a loss that is not finite: many scripts stop at one before `backward()`."""
        self._leave_plain_loop()
        losses = self._not_finite(variables)
        refused = [
            RecordedBackward([loss], [torch.ones_like(loss)], self.transfers, with_factor=False) for loss in losses
        ]
        for run in list(dict.fromkeys([*self._logged, *self.runs])):
            own = (each for each in refused if each.graph.leaves.keys() & map(id, run.trained.parameters()))
            self._end(run, failure, next(own, None))
            run.rows.close()
        if not self._logged and self._thread is not None:
            self._note(_NO_UPDATE)

    def give_up(self, error: Exception) -> None:
        """Stops recording after an error. It prints the reason at once, since the verdict may be days away."""
        self._note(note := f"stopped recording: {type(error).__name__}: {error}")
        with suppress(OSError):
            os.write(2, os.fsencode(f"curv {note.splitlines()[0]}. The script goes on.\n"))
        for run in dict.fromkeys([*self._logged, *self.runs]):
            run.readers.close()
            run.rows.give_up(note)

    def _not_finite(self, variables: Iterable[object]) -> list[Tensor]:
        """Scalars that are not finite, and that were computed after the last backward pass."""
        tensors = (value for value in variables if issubclass(type(value), Tensor))
        scalars: list[Any] = [each for each in tensors if each.grad_fn and each.numel() == 1]  # type: ignore[attr-defined]
        recent = (each for each in scalars if _torch.sequence_number(each.grad_fn) >= self._last_node)
        return [each for each in recent if not _torch.is_sharded(each) and not each.isfinite()]

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _is_alive(trained: Trained) -> bool:
    return bool(trained.optimizers() if trained.optimizer_name else trained.parameters())


def _slots_in(backward: RecordedBackward, run: RecordedRun) -> dict[Slot, Stamp]:
    """The run's parameters that are in the graph and have a gradient."""
    leaves = backward.graph.leaves
    return {slot: stamp for slot in run.trained.slots if id(slot()) in leaves and (stamp := gradient_stamp(slot))}
