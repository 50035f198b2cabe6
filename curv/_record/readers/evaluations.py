"""Evaluations that ran in train mode.

Reading shows them in two ways: a BatchNorm counts their batches, and a DataLoader gives them out while gradients are
off. Under `curv check`, a hook on one layer sees every call.
"""

from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from curv import _torch
from curv._logs.loop_records import EVALUATIONS, Evaluation, Evaluations, to_json
from curv._record.batch_counter import BatchCounter
from curv._record.discovery import all_modules
from curv._record.mode_layers import ModeLayer, mode_layers
from curv._record.readers.base import Reader, ReaderContext
from curv._record.source import user_line
from curv._record.step import RecordedStep

_COUNTED_STEPS = 600  # the counter is read at each of these first steps, and later only at detailed ones
_MOST_OBSERVED, _MOST_INPUTS = 4, 4096
_SAMPLES = 5  # this many passes over the same input are Monte Carlo dropout


class EvaluationReader(Reader):
    subject = "the evaluations"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._is_started = self._has_hook = self._has_proper = False
        self._layer: ModeLayer | None = None  # the first dropout in train mode, or else the first such BatchNorm
        self._counter: BatchCounter | None = None
        self._steps = self._passes = self._other_steps = 0
        self._open: Evaluation | None = None  # since the last step
        self._inputs = Counter[object]()  # of the open evaluation
        self._observed: list[Evaluation] = []
        self._evaluations = 0
        self._pass: tuple[int, int] | None = None  # the dataset and step of the last pass taken for an evaluation
        self._loads_without_gradients = False  # whether the script draws its training batches under `no_grad()`
        self._has_other_model: bool | None = None
        self._written: Evaluations | None = None
        self._hook = ExitStack()

    def after_step(self, step: RecordedStep, number: int) -> None:
        if not self._is_started:
            self._start()
        if self._layer is None:
            return
        self._passes += len(step.passes) + number - self._steps  # a step that was not announced had one pass
        self._steps = number + 1
        if step.is_closed:  # a line search runs the model as often as it likes
            self._counter = None
        self.wants_every_step = number < _COUNTED_STEPS and bool(self._counter and not self._counter.is_useless)
        if self._counter and (self.wants_every_step or step.is_detailed):
            self._counter.read(number + 1, self._passes, self._other_steps)
        if self._open or step.is_detailed:
            self._finish_open()
            self._write()

    def after_other_step(self, is_discarded: bool) -> None:
        self._other_steps += 1

    def after_batches(self, dataset: int, count: int) -> None:
        """The first batch itself may be a mere look at the data, or come before a framework has set the mode."""
        if self._pass and self._pass[0] == dataset:
            self._loads_without_gradients |= count > 1 and self._pass[1] < self.context.step_number()
            self._pass = self._pass if count > 1 else None
        if count == 1 and self._layer and not self._has_hook:
            if self._open and self._open.step != self.context.step_number():
                self._finish_open()
            if self._is_in_train_mode() and not (torch.is_grad_enabled() or self._may_be_for_other_model()):
                self._note_call(dataset, batches=0)
                self._pass = dataset, self.context.step_number()

    def at_end(self) -> None:
        if self._layer is None:
            return
        if self._counter:
            steps = self.context.step_number()
            self._counter.finish(steps, self._passes + steps - self._steps, self._other_steps)
        # Without a hook, a last pass in train mode cannot be told from sampling with dropout.
        if self._has_hook or (self._open and self._open.step < self.context.step_number()):
            self._finish_open()
        self._write()

    def close(self) -> None:
        self._hook.close()

    def _start(self) -> None:
        self._is_started = True
        layers = [(each, each.module()) for each in mode_layers(self.context.trained.description)]
        active = [each for each, module in layers if module is not None and module.training]
        self._layer = min(active, key=lambda each: each.is_norm, default=None)
        if norm := next((each for each in active if each.is_norm), None):
            self._counter = BatchCounter(norm, self.context.transfers)
        if self._layer and self.context.settings.probes and (module := self._layer.module()) is not None:
            self._counter = self._counter or BatchCounter(self._layer, self.context.transfers)
            self._hook.enter_context(_torch.uncopied(module.register_forward_pre_hook(_torch.untraced(self._on_call))))

    def _on_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._has_hook = True
        # A reentrant checkpoint runs its forward pass without gradients, inside a custom Function.
        if _torch.in_custom_function() or not self._is_in_train_mode():
            return
        if not torch.is_grad_enabled():
            key: object = object()
            with suppress(Exception):  # nothing may reach the script
                key = next(float(each.float().square().sum()) for each in args if isinstance(each, Tensor))
            self._note_call(key, batches=1)
        elif self._counter:
            self._counter.calls += 1

    def _is_in_train_mode(self) -> bool:
        """Dropout that is switched on alone, in a model in eval mode, is on purpose."""
        assert self._layer
        is_training = all(each is not None and each.training for each in (self._layer.module(), self._layer.block()))
        self._has_proper |= not is_training
        return is_training

    def _may_be_for_other_model(self) -> bool:
        """Whether a model in eval mode exists, such as a teacher or an average of the weights."""
        if self._has_other_model is None:
            self._has_other_model = any(not each.training and _torch.own_parameters(each) for each in all_modules())
        return self._has_other_model

    def _note_call(self, key: object, batches: int) -> None:
        assert self._layer
        name, is_norm = self._layer.name, self._layer.is_norm
        self._open = self._open or Evaluation(self.context.step_number(), name, is_norm, 0, user_line())
        self._open = self._open._replace(batches=self._open.batches + batches)
        if len(self._inputs) < _MOST_INPUTS:
            self._inputs[key] += 1

    def _finish_open(self) -> None:
        if self._open and self._inputs.total() < _SAMPLES * len(self._inputs):
            self._evaluations += 1
            self._observed = [*self._observed, self._open][:_MOST_OBSERVED]
        self._open, self._inputs = None, Counter()

    def _write(self) -> None:
        # Passes without gradients at most steps are a part of the training, as in self-distillation or RL.
        is_rare = self._evaluations <= self._steps / 3 and self._steps >= 12
        has_counter, counted = (self._counter.is_regular, self._counter.found) if self._counter else (False, [])
        # A BatchNorm's counter knows better: it leaves out a deliberate refresh of the statistics.
        is_known = bool(self._layer and self._layer.is_norm) or (self._has_proper and not self._has_hook)
        observed = self._observed if is_rare and not (is_known or self._loads_without_gradients) else []
        sources = {each.step: each.source for each in self._observed}
        counted = [each._replace(source=sources.get(each.step)) for each in counted]
        record = Evaluations(counted, observed, has_counter, self._has_hook, self._has_proper)
        if record != self._written:
            self._written = record
            self.context.describe(EVALUATIONS, to_json(record))
