"""Trains one branch: a short run from the user's present weights, with the whole schedule fitted into its steps."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice, takewhile
from textwrap import shorten

import numpy as np
import torch
from torch import Tensor

from curv._budget import Deadline
from curv._errors import InputError, MemoryLimitError, from_signal_handler, is_out_of_memory
from curv._state.random_state import RandomState
from curv._state.undo_log import TensorCopy
from curv._tune.batch_cache import CPU, BatchCache, joined, regrouped
from curv._tune.batch_traits import BatchTraits
from curv._tune.branch_balance import BranchBalance
from curv._tune.branch_run import BranchRequest, BranchRun
from curv._tune.optimizer_set import OptimizerSet
from curv._tune.schedule import Schedule
from curv._workload import Batch, Workload

WARM_UP = 10  # the most steps over which an optimizer whose state was dropped comes up to its rate
MOST_EVALUATIONS, _LONGEST_TAIL = 8, 1000  # over a branch's last steps
LOSS_SCALE = 2.0**16  # under float16 autocast, as GradScaler's
# What code raises on extreme numbers: a distribution's check, BCELoss, a factorisation, `assert loss.isfinite()`.
NUMERICAL_ERRORS = ArithmeticError, AssertionError, RuntimeError, ValueError


@dataclass
class BranchTrainer:
    """Trains branches inside an open `workload`. Each starts from the same state and sees the same examples."""

    workload: Workload
    optimizers: OptimizerSet
    schedule: Schedule
    cache: BatchCache
    traits: BatchTraits
    clip: Callable[[list[Tensor]], object]
    eval_batches: list[Batch]
    largest_pass: int  # examples
    deadline: Deadline
    on_step: Callable[[], object]

    def __post_init__(self) -> None:
        self._model, self._random = self.workload.state, RandomState(self.workload.device)
        self._model.reset_with_cloned_buffers()
        self._scale = 1.0
        self.eval_batches = self._large_enough(self.eval_batches)
        self.start = self._evaluate()
        if (empty := np.isnan(self.start)).any():
            if empty.all():
                raise InputError(
                    "The loss is nan on the examples that progress would be measured on, before any training."
                )
            self.eval_batches = list(compress(self.eval_batches, ~empty))
            self.start = self._evaluate()

    def run(self, request: BranchRequest) -> BranchRun:
        """Train the branch, with smaller passes if memory runs out. Raises `OutOfTime` at the deadline."""
        while True:
            try:
                return self._train(request)
            except KeyError as error:  # such as Adagrad, which fills its state when it is made
                if self.optimizers.keeps_state or from_signal_handler(error):
                    raise
                self.optimizers.keeps_state = True
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or from_signal_handler(error):
                    raise
                if self.largest_pass <= self.cache.first.size:
                    raise MemoryLimitError(
                        "A branch ran out of memory. Pass `offload=True`, or smaller batches."
                    ) from error
                self.largest_pass = max(min(self.largest_pass, request.size) // 2, self.cache.first.size)

    def _rewind(self) -> None:
        """Go back to the initial model and random state, with the optimizers restarted."""
        self._model.reset_with_cloned_buffers()
        self._random.restore()
        self._balance = BranchBalance(self.optimizers)
        self._scale = LOSS_SCALE if self.workload.autocast == torch.float16 else 1.0
        with self._model.undo_log.recording():
            self.optimizers.restart()

    def _train(self, request: BranchRequest) -> BranchRun:
        self._rewind()
        schedule = Schedule.named("linear") if request.decayed else self.schedule
        warm_up = min(WARM_UP, request.steps / 5) if self.optimizers.drops_state else 1
        due = self._evaluations(schedule, request.steps)
        run = BranchRun(request, np.full_like(self.start, math.inf))
        seconds: list[float] = []
        stream = regrouped(self.cache.batches(), request.size, self.cache.can_split)
        for step, batches in enumerate(islice(stream, request.steps)):
            passes, loss = self._large_enough(joined(batches, self.largest_pass, self.deadline)), math.inf
            rate = request.rate * schedule.at(step, request.steps) * min((step + 1) / warm_up, 1)
            with self._catching_divergence(run, passes):
                loss = self._step(rate, passes, seconds)
                self._balance.after_step(loss, rate)
                if step in due and math.isfinite(loss):
                    run.batch_losses[due[step]] = self._evaluate(due[step])
            self.on_step()
            run.trained_steps, run.passes = step + 1, max(run.passes, len(passes))
            run.examples += sum(batch.size for batch in passes)
            if run.error or not math.isfinite(loss):
                break
        run.batch_losses[~np.isfinite(run.batch_losses)] = math.inf
        run.diverged = bool(run.loss > self.start.mean() + abs(self.start.mean()))
        if not run.diverged:
            run.training_loss, run.factor = self._balance.training_loss, self._balance.factor
        run.step_seconds = float(np.quantile(seconds, 0.1))  # a low quantile ignores other load
        return run

    def _evaluations(self, schedule: Schedule, steps: int) -> dict[int, slice]:
        """The evaluation batches to run after each step.

        Unless the rate decays, the loss varies from step to step by more than it does from rate to rate. So the batches
        are spread over the last eighth of the branch, as far back as the rate is about the last one.
        """
        last = schedule.at(steps - 1, steps)
        tail = range(steps - 1, steps - 2 - min(steps // 8, _LONGEST_TAIL), -1)
        alike = list(takewhile(lambda step: last / 1.25 <= schedule.at(step, steps) <= 1.25 * last, tail))
        count = min(len(alike), len(self.eval_batches), MOST_EVALUATIONS)
        return {alike[index * len(alike) // count]: slice(index, None, count) for index in range(count)}

    def _step(self, rate: float, passes: list[Batch], seconds: list[float]) -> float:
        """The loss before one step, whose time is added to `seconds`."""
        with self._model.undo_log.recording():
            started = time.perf_counter()
            try:
                return self.optimizers.step(rate, partial(self._gradient, passes))
            finally:
                torch.get_device_module(self.workload.device).synchronize(self.workload.device)
                seconds.append(time.perf_counter() - started)

    def _loss(self, batch: Batch) -> Tensor:
        self.deadline.check()
        return self.workload.training_loss(batch)

    @contextmanager
    def _catching_divergence(self, run: BranchRun, passes: list[Batch]) -> Iterator[None]:
        """Count an error as divergence if the same work succeeds at the initial weights. Otherwise raise it."""
        try:
            yield
        except NUMERICAL_ERRORS as error:
            if is_out_of_memory(error) or from_signal_handler(error):
                raise
            self._rewind()
            self._evaluate()
            self._step(0.0, passes, [])
            run.error = shorten(f"{type(error).__name__}: {error}", 160)

    def _large_enough(self, passes: list[Batch]) -> list[Batch]:
        """Drops a last pass of one example, which BatchNorm refuses."""
        return [batch for batch in passes if batch.size >= self.traits.min_examples]

    def _gradient(self, passes: list[Batch]) -> float:
        """Fills and clips the gradients, and returns the loss. If they overflow, the loss scale is lowered."""
        total = self._backward(passes)
        while self._scale > 1:
            gradients = [parameter.grad for parameter in self.optimizers.parameters if parameter.grad is not None]
            if math.isfinite(sum(gradient.div_(self._scale).sum() for gradient in gradients)):
                break
            self._scale /= 4
            total = self._backward(passes)
        self._balance.before_clipping()
        self.clip(self.optimizers.parameters)
        return total

    def _backward(self, passes: list[Batch]) -> float:
        for parameter in self.optimizers.parameters:
            parameter.grad = None
        size, total = sum(batch.size for batch in passes), 0.0
        for batch in passes:
            loss = self._loss(batch) * (1 if self.traits.sums else batch.size / size)
            if loss.isnan() and self._has_no_loss(batch):
                continue
            (loss if self._scale == 1 else loss.float() * self._scale).backward()
            total += loss.item()
        return total

    def _has_no_loss(self, batch: Batch) -> bool:
        """Whether the loss is NaN at the initial weights too, as it is when all labels are ignored."""
        with ExitStack() as stack:
            for parameter in self.optimizers.parameters:
                stack.callback(TensorCopy(parameter, CPU).restore)
                parameter.data.copy_(self._model.undo_log.keep(parameter))
            stack.enter_context(self._model.undone())
            self._model.reset_buffers()
            return bool(self._loss(batch).isnan())

    def _evaluate(self, chosen: slice = slice(None)) -> np.ndarray:
        """The losses of evaluation batches, weighted so that the mean of all is the whole loss. Dropout is replayed."""
        with self._random.replayed(), self._model.undone(), torch.set_grad_enabled(self.traits.differentiates):
            losses = np.array([self._loss(batch).item() for batch in self.eval_batches[chosen]])
        sizes = np.array([batch.size for batch in self.eval_batches])
        return losses * (1 if self.traits.sums else sizes[chosen]) / sizes.mean()
