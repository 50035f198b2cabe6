"""Reads a branch as `curv run` reads a run: by how much its rate should change to balance noise and progress."""

import copy
import math
from statistics import fmean

from curv._optimizers import optimizer_kind
from curv._stats.noise_loss import StepSample
from curv._stats.rate_balance import TESTED_OPTIMIZERS, RunProfile, is_read
from curv._tune.optimizer_set import OptimizerSet


class BranchBalance:
    """Each step calls `before_clipping`, and then `after_step`."""

    def __init__(self, optimizers: OptimizerSet) -> None:
        self._parameters, self._optimizers = optimizers.parameters, optimizers.state.optimizers
        self._is_readable = all(optimizer_kind(each) in TESTED_OPTIMIZERS for each in self._optimizers)
        self._profile, self._sample = RunProfile(), StepSample()
        self._steps: list[tuple[int, float, float]] = []

    def before_clipping(self) -> None:
        if self._is_readable and is_read(len(self._steps)):
            self._sample.read_gradients(self._parameters)
            self._sample.read_weights(self._parameters)
            self._is_readable = not self._sample.has_sparse

    def after_step(self, loss: float, rate: float) -> None:
        step, sample, self._sample = len(self._steps), self._sample, StepSample()
        self._steps.append((step, loss, rate))
        if (
            sample.gradients
            and (reading := sample.reading(self._parameters, self._optimizers, sample.weights)) is not None
        ):
            self._profile.add_noise(step, *reading.tolist())

    @property
    def training_loss(self) -> float:
        """The mean over the last eighth of the steps."""
        return fmean(loss for _, loss, _ in self._steps[-len(self._steps) // 8 :])

    @property
    def factor(self) -> float:
        """NaN if the branch does not show it."""
        profile = copy.deepcopy(self._profile)
        profile.add_steps(*zip(*self._steps, strict=True))
        balance = profile.balance() if self._is_readable else None
        return balance.factor if balance and balance.noise > 0 else math.nan
