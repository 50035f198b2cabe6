"""Training one branch from the user's state."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from textwrap import shorten

import numpy as np
import torch
from torch import Tensor

from curv._budget import Deadline, OutOfTime
from curv._errors import InputError, MemoryLimitError, from_signal_handler, is_out_of_memory
from curv._state.random_state import RandomState
from curv._state.undo_log import UndoLog
from curv._tune.feed import CPU, Feed, joined, regrouped
from curv._tune.optimizer_set import OptimizerSet
from curv._tune.survey import Survey
from curv._workload import Batch, Workload

WARM_UP = 10
AVERAGING = 4  # step t counts as t³, so the average looks alike at every length of branch
CHECK_RATIO = 1.4
LOSS_SCALE = 2.0**16  # under float16 autocast, as GradScaler's
# What code raises on extreme numbers: a distribution's check, BCELoss, a factorisation, `assert loss.isfinite()`.
NUMERICAL_ERRORS = ArithmeticError, AssertionError, RuntimeError, ValueError


@dataclass(frozen=True)
class Request:
    size: int
    rate: float
    limit: int  # steps
    span: float  # judging begins at limit / span
    level: float = -math.inf  # ends the branch


@dataclass
class Run:
    size: int
    rate: float
    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    judged: list[np.ndarray] = field(default_factory=list)  # after each of `steps`, the loss on each judged batch
    diverged: bool = False
    error: str = ""  # what the user's code raised as it diverged
    examples: int = 0
    passes: int = 1
    step_seconds: float = math.nan
    finished: bool = False

    def record(self, step: int, judged: np.ndarray) -> None:
        self.steps.append(step)
        self.judged.append(judged)
        self.losses.append(float(judged.mean()))

    def loss_at(self, step: float) -> float:
        return math.inf if self.diverged else float(np.interp(math.log1p(step), np.log1p(self.steps), self.losses))

    def steps_to(self, level: float) -> float:
        """When the loss fell to `level` for good, between checks on a logarithmic axis. A dip does not count."""
        if self.diverged or not self.losses[-1] <= level < self.losses[0]:
            return math.inf
        last = max(index for index, loss in enumerate(self.losses) if loss > level)
        (above, below), before = self.losses[last : last + 2], max(self.steps[last], 1)
        return before * (self.steps[last + 1] / before) ** ((above - level) / (above - below))

    def expected_at(self, level: float) -> int | None:
        """A step just after the last two checks say that the loss will reach `level`, if that is soon."""
        (before, last), (above, loss) = self.steps[-2:], self.losses[-2:]
        if not before or not loss - level < above - loss:
            return None
        return math.ceil(1.08 * last * (last / before) ** ((loss - level) / (above - loss)))


class Weights:
    """Three copies of the trained parameters: as found, their running average, and one to swap with."""

    def __init__(self, parameters: list[Tensor], undo_log: UndoLog, offload: bool) -> None:
        self._parameters = parameters
        self._found = [undo_log.keep(parameter, CPU if offload else None) for parameter in parameters]
        self._average = [found.to(torch.promote_types(found.dtype, torch.float32), copy=True) for found in self._found]
        self._spare = [torch.empty_like(found) for found in self._found]

    @property
    def _live(self) -> list[Tensor]:
        """Read anew each time, since a layer or an optimizer may assign to `.data`."""
        return [parameter.data for parameter in self._parameters]

    def add_to_average(self, step: int) -> None:
        for average, live in zip(self._average, self._live, strict=True):
            if step == 1:  # a diverged branch may have left NaN
                average.copy_(live)
            average.lerp_(live.to(average), AVERAGING / (step + AVERAGING - 1))

    def averaged(self) -> AbstractContextManager[None]:
        return self._swapped(self._average)

    def as_found(self) -> AbstractContextManager[None]:
        return self._swapped(self._found)

    @contextmanager
    def _swapped(self, others: list[Tensor]) -> Iterator[None]:
        _copy(self._live, self._spare)
        _copy(others, self._live)
        yield
        _copy(self._spare, self._live)


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


@dataclass
class Runner:
    workload: Workload
    optimizers: OptimizerSet
    weights: Weights
    feed: Feed
    survey: Survey
    clip: Callable[[list[Tensor]], object]
    judged: list[Batch]
    largest_pass: int  # examples
    deadline: Deadline
    on_step: Callable[[], object]

    def __post_init__(self) -> None:
        self._model, self._random = self.workload.state, RandomState(self.workload.device)
        self._model.reset_with_cloned_buffers()
        self._scale = 1.0
        self.judged = self._passable(self.judged)
        self._start = self._judge()
        if (empty := np.isnan(self._start)).any():
            if empty.all():
                raise InputError("The loss is nan on the examples that would judge progress, before any training.")
            self.judged = list(compress(self.judged, ~empty))
            self._start = self._judge()

    def run(self, request: Request) -> Run:
        """The branch. It is not `finished` if the time ran out."""
        while True:
            try:
                return self._train(request)
            except OutOfTime:
                return Run(request.size, request.rate)
            except KeyError as error:  # such as Adagrad, which fills its state when it is made
                if self.optimizers.keeps_state or from_signal_handler(error):
                    raise
                self.optimizers.keeps_state = True
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or from_signal_handler(error):
                    raise
                if self.largest_pass <= self.feed.first.size:
                    raise MemoryLimitError(
                        "A branch ran out of memory. Pass `offload=True`, or smaller batches."
                    ) from error
                self.largest_pass = max(min(self.largest_pass, request.size) // 2, self.feed.first.size)

    def _rewind(self) -> None:
        self._model.reset_with_cloned_buffers()
        self._random.restore()
        self._scale = LOSS_SCALE if self.workload.autocast == torch.float16 else 1.0
        with self._model.undo_log.recording():
            self.optimizers.restart()

    def _train(self, request: Request) -> Run:
        self._rewind()
        run = Run(request.size, request.rate)
        seconds: list[float] = []
        run.record(0, self._start)
        count = math.ceil(math.log(request.span, CHECK_RATIO))
        checks = {math.ceil(request.limit / CHECK_RATIO**index) for index in range(count + 1)}
        start = run.losses[0]
        for step, batches in enumerate(regrouped(self.feed.batches(), request.size, self.feed.cut), 1):
            passes, loss = self._passable(joined(batches, self.largest_pass, self.deadline)), math.inf
            with self._catching_divergence(run, passes):
                loss = self._step(request.rate * min(step / WARM_UP, 1), passes, seconds)
            self.on_step()
            self.weights.add_to_average(step)
            run.examples += sum(batch.size for batch in passes)
            run.passes = max(run.passes, len(passes))
            if step in checks or not math.isfinite(loss):
                judged = self._start + math.inf
                if math.isfinite(loss):
                    with self._catching_divergence(run, passes), self.weights.averaged():
                        judged = self._judge()
                run.record(step, judged)
                loss = run.losses[-1]
                run.diverged = not math.isfinite(loss) or (3 * step > request.limit and loss > start + abs(start))
                if run.diverged or loss <= request.level or step == request.limit:
                    break
                checks.add(run.expected_at(request.level) or step)
        run.step_seconds, run.finished = float(np.quantile(seconds, 0.1)), True  # other work only adds time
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
    def _catching_divergence(self, run: Run, passes: list[Batch]) -> Iterator[None]:
        """An error is the branch's doing if the same work succeeds at the weights as found. Otherwise it is raised."""
        try:
            yield
        except NUMERICAL_ERRORS as error:
            if is_out_of_memory(error) or from_signal_handler(error):
                raise
            self._rewind()
            self._judge()
            self._step(0.0, passes, [])
            run.error = shorten(f"{type(error).__name__}: {error}", 160)

    def _passable(self, passes: list[Batch]) -> list[Batch]:
        """Cutting can leave one example over, which BatchNorm refuses."""
        return [batch for batch in passes if batch.size >= self.survey.fewest]

    def _gradient(self, passes: list[Batch]) -> float:
        """Fills and clips the gradients, and returns the loss. Where a scaled one overflows, it scales less."""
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
            loss = self._loss(batch) * (1 if self.survey.sums else batch.size / size)
            if loss.isnan() and self._has_no_loss(batch):
                continue
            (loss if self._scale == 1 else loss.float() * self._scale).backward()
            total += loss.item()
        return total

    def _has_no_loss(self, batch: Batch) -> bool:
        """A part of a batch may hold no label. Its mean loss is NaN at any weights, which is no divergence."""
        with self.weights.as_found(), self._model.undone():
            self._model.reset_buffers()
            return bool(self._loss(batch).isnan())

    def _judge(self) -> np.ndarray:
        """Each judged batch's share of the loss, scaled to a mean. The random draws are the same each time."""
        with self._random.replayed(), self._model.undone(), torch.set_grad_enabled(self.survey.differentiates):
            losses = np.array([self._loss(batch).item() for batch in self.judged])
        sizes = np.array([batch.size for batch in self.judged])
        return losses * (1 if self.survey.sums else sizes) / sizes.mean()
