"""Trains one branch: a short run from the user's present weights, at one batch size and learning rate."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from textwrap import shorten

import numpy as np
import torch
from torch import Tensor

from curv._budget import Deadline, OutOfTime
from curv._errors import InputError, MemoryLimitError, from_signal_handler, is_out_of_memory
from curv._state.random_state import RandomState
from curv._tune.averaged_weights import AveragedWeights
from curv._tune.batch_cache import BatchCache, joined, regrouped
from curv._tune.batch_traits import BatchTraits
from curv._tune.branch_run import BranchRequest, BranchRun
from curv._tune.optimizer_set import OptimizerSet
from curv._workload import Batch, Workload

WARM_UP = 10
CHECK_RATIO = 1.4  # between the steps of two evaluations
LOSS_SCALE = 2.0**16  # under float16 autocast, as GradScaler's
# What code raises on extreme numbers: a distribution's check, BCELoss, a factorisation, `assert loss.isfinite()`.
NUMERICAL_ERRORS = ArithmeticError, AssertionError, RuntimeError, ValueError


@dataclass
class BranchTrainer:
    """Trains branches inside an open `workload`. Each starts from the same state and sees the same examples."""

    workload: Workload
    optimizers: OptimizerSet
    weights: AveragedWeights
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
        self._start = self._evaluate()
        if (empty := np.isnan(self._start)).any():
            if empty.all():
                raise InputError(
                    "The loss is nan on the examples that progress would be measured on, before any training."
                )
            self.eval_batches = list(compress(self.eval_batches, ~empty))
            self._start = self._evaluate()

    def run(self, request: BranchRequest) -> BranchRun:
        """Train the branch, with smaller passes if memory runs out. It is not `finished` if the time ran out."""
        while True:
            try:
                return self._train(request)
            except OutOfTime:
                return BranchRun(request.size, request.rate)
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
        self._scale = LOSS_SCALE if self.workload.autocast == torch.float16 else 1.0
        with self._model.undo_log.recording():
            self.optimizers.restart()

    def _train(self, request: BranchRequest) -> BranchRun:
        self._rewind()
        run = BranchRun(request.size, request.rate)
        seconds: list[float] = []
        run.record(0, self._start)
        count = math.ceil(math.log(request.span, CHECK_RATIO))
        checks = {math.ceil(request.limit / CHECK_RATIO**index) for index in range(count + 1)}
        start = run.losses[0]
        for step, batches in enumerate(regrouped(self.cache.batches(), request.size, self.cache.can_split), 1):
            passes, loss = self._large_enough(joined(batches, self.largest_pass, self.deadline)), math.inf
            with self._catching_divergence(run, passes):
                loss = self._step(request.rate * min(step / WARM_UP, 1), passes, seconds)
            self.on_step()
            self.weights.add_to_average(step)
            run.examples += sum(batch.size for batch in passes)
            run.passes = max(run.passes, len(passes))
            if step in checks or not math.isfinite(loss):
                losses = self._start + math.inf
                if math.isfinite(loss):
                    with self._catching_divergence(run, passes), self.weights.averaged():
                        losses = self._evaluate()
                run.record(step, losses)
                loss = run.losses[-1]
                run.diverged = not math.isfinite(loss) or (3 * step > request.limit and loss > start + abs(start))
                if run.diverged or loss <= request.level or step == request.limit:
                    break
                checks.add(run.expected_at(request.level) or step)
        run.step_seconds, run.finished = float(np.quantile(seconds, 0.1)), True  # a low quantile ignores other load
        return run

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
        with self.weights.initial(), self._model.undone():
            self._model.reset_buffers()
            return bool(self._loss(batch).isnan())

    def _evaluate(self) -> np.ndarray:
        """The loss of each evaluation batch, weighted so that their mean is the whole loss. Dropout is replayed."""
        with self._random.replayed(), self._model.undone(), torch.set_grad_enabled(self.traits.differentiates):
            losses = np.array([self._loss(batch).item() for batch in self.eval_batches])
        sizes = np.array([batch.size for batch in self.eval_batches])
        return losses * (1 if self.traits.sums else sizes) / sizes.mean()
