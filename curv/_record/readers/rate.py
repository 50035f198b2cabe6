"""The loss that gradient noise adds, and its balance with progress, from which the learning rate is advised."""

import math
from functools import partial

from torch.optim import Optimizer

from curv._logs.rate_tags import READING, SETUP, Setup, rate_curves
from curv._optimizers import optimizer_kind, steps_taken
from curv._record.readers.base import Reader, ReaderContext, Tags
from curv._record.step import RecordedStep
from curv._record.transfers import Number, Numbers
from curv._stats.noise_loss import StepSample
from curv._stats.rate_balance import FIRST_READING, RunProfile

_CURVE_SPACING, _MOST_WAITING = 0.3, 1000  # the steps between two points: a share of all so far, up to a limit


class RateReader(Reader):
    subject = "the loss that noise adds"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._profile, self._setup = RunProfile(), Setup()
        self._earlier_steps: Number = 0.0
        self._step: RecordedStep | None = None  # the one that `_sample` and `_number` belong to
        self._sample, self._number = StepSample(), 0
        self._tracked: set[int] = set()  # the ids of the parameters that the first reading had
        self._is_from_step_call = False  # whether the weights were read at an optimizer's step()

    def after_backward(self, step: RecordedStep) -> None:
        if self._is_read(step):
            self._sample.read_gradients(self.context.trained.parameters())

    def before_update(self, step: RecordedStep, optimizer: Optimizer | None) -> None:
        is_read = self._is_read(step)
        if optimizer and self._number == 0 and not step.is_in_backward and not self._is_from_step_call:
            self._earlier_steps = self.context.transfers.number(steps_taken(optimizer))
        # SAM moves the weights after its pass, and back before step().
        if is_read and (not self._sample.weights or (optimizer and not self._is_from_step_call)):
            self._sample.read_weights(self.context.trained.parameters())
        self._is_from_step_call |= optimizer is not None

    def after_update(self, step: RecordedStep) -> Tags | None:
        if step is not self._step or not step.is_taken:
            return None
        trained, sample, self._sample, self._step = self.context.trained, self._sample, StepSample(), None
        optimizers = trained.optimizers()
        setup = Setup(
            optimizer_kind(optimizers[0]) if optimizers else "",
            has_sparse_gradients=self._setup.has_sparse_gradients or sample.has_sparse,
            shares_loss=any(each.backward.runs > 1 for each in step.passes),
        )
        self._tracked = self._tracked or set(sample.weights)
        reading = sample.reading(trained.parameters(), optimizers, self._tracked) if sample.gradients else None
        numbers = () if reading is None else self.context.transfers.numbers(reading)
        return partial(self._tags, step, self._number, setup, numbers)

    def _is_read(self, step: RecordedStep) -> bool:
        if step is not self._step:
            self._step, self._number = step, self.context.step_number()
            self._sample, self._is_from_step_call = StepSample(), False
        # Updates by hand on an accelerator all have the number 0 until they are confirmed.
        is_first = self._number == 0 and not self._tracked
        return (is_first or self._number >= FIRST_READING) and not step.is_in_backward

    def _tags(self, step: RecordedStep, number: int, setup: Setup, reading: Numbers) -> dict[str, float]:
        earlier = float(self._earlier_steps)
        setup = setup._replace(earlier_steps=earlier if math.isfinite(earlier) else None)
        if setup != self._setup or not number:
            self._setup = setup
            self.context.describe(SETUP, setup._asdict())
        values = [value / scale for value, scale in zip(reading, (step.scale, step.scale, 1), strict=False)]
        if not values:
            return {}
        self._profile.add_noise(number, *values)
        tags = {tag: value for tag, value in zip(READING, values, strict=True) if math.isfinite(value)}
        losses = self.context.losses
        if len(losses) <= min(number * _CURVE_SPACING, _MOST_WAITING):  # the curves cost more than a reading does
            return tags
        self._profile.add_steps(*zip(*losses, strict=True))
        losses.clear()
        return tags | rate_curves(self._profile)
