"""Reads the losses and a few updates of a Monitor's loop, for the advice on the learning rate."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curv import _torch
from curv._checks.rate_advice import RateAdvice, advice_for
from curv._checks.rate_run import Run
from curv._distributed import Ranks
from curv._errors import InputError
from curv._logs.rate_tags import Setup, rate_curves
from curv._monitor.log import MonitorLog
from curv._optimizers import innermost, optimizer_kind, steps_taken
from curv._stats.noise_loss import StepSample
from curv._stats.rate_balance import RunProfile, is_read


class RateTracker:
    """`listen` gets each backward pass. Values stay on the device until the end of a step whose update is read."""

    def __init__(self, optimizer: Any, scaler: Any, ranks: Ranks, log: MonitorLog) -> None:
        self._optimizer, self._scaler, self._ranks, self._log = innermost(optimizer), scaler, ranks, log
        self._profile, self._setup = RunProfile(), Setup(optimizer_kind(self._optimizer))
        self.epochs: int | None = None  # a callback counts them
        self._is_diverged = False
        self._steps: list[tuple[int, Tensor, list[Any]]] = []  # number, loss and rates; not yet in the profile
        self._noises: list[tuple[int, list[Tensor]]] = []  # a step, and the arguments of `add_noise`
        self._number, self._passes = 0, 0
        self._sample: StepSample | None = None  # of this step, or of the last until this one's first pass
        self._scale: Tensor | float = 1.0  # of the sample's gradients
        self._sampled_step = 0
        self._tracked: set[int] = set()  # the ids of the parameters that the first reading had
        self._other_losses = 0  # the readings that showed one, less those that did not

    def start_step(self, number: int) -> None:
        self._number, self._passes = number, 0

    def end_step(self) -> None:
        """Every rank must call it."""
        if is_read(self._number):
            recent = RunProfile()
            with self._log.failure_warns("read the loss"):
                recent = self._recent()
            self._steps, self._noises = [], []
            shared = self._ranks.gather((recent.sums, self._other_losses, self._is_diverged))
            sums, other_losses, diverged = zip(*shared, strict=True)
            self._is_diverged = any(diverged)
            self._profile.sums += np.mean(sums, 0)
            self._setup = self._setup._replace(has_other_losses=max(other_losses) > 0)
            if curves := rate_curves(self._profile):
                self._log.scalars(self._number, lambda: curves)

    def advice(self) -> RateAdvice:
        setup = self._setup._replace(epochs=self.epochs)
        return advice_for(Run(self._whole_run().blocks(), setup, is_diverged=self._is_diverged))

    def to_dict(self) -> dict[str, Any]:
        return {"sums": self._whole_run().to_list(), "setup": self._setup._asdict()}

    def _whole_run(self) -> RunProfile:
        """Several ranks leave out the steps since they last compared their losses, so that they agree."""
        profile = copy.deepcopy(self._profile)
        if self._ranks.count == 1:
            profile.sums += self._recent().sums
        return profile

    def resume(self, saved: Mapping[str, Any] | None) -> None:
        """From `to_dict`, or None for a state that was saved without one. A damaged one changes nothing."""
        try:
            profile, setup = (
                RunProfile.from_list(saved["sums"] if saved else []),
                Setup(**saved["setup"] if saved else {}),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The Monitor's state is damaged ({error!r}).") from error
        self._profile, self._setup = profile, setup._replace(optimizer=self._setup.optimizer)
        self._steps, self._noises, self._sample = [], [], None

    def listen(self, backward: _torch.BackwardCall) -> Any:
        with self._log.failure_warns("read the loss"):
            if not self._passes:
                self._before_first_pass()
            self._passes += 1
            scale = self._add_loss(backward)
            return self._reading(scale) if is_read(self._number) else None

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _before_first_pass(self) -> None:
        """The last step's update is over by now, whether `Monitor.step()` came before it or after."""
        sample, self._sample = self._sample, None
        if sample:
            self._tracked = self._tracked or set(sample.weights)
            if (reading := sample.reading(self._parameters(), [self._optimizer], self._tracked)) is not None:
                self._noises.append((self._sampled_step, [*(reading[:2] / self._scale), reading[2]]))
        if self._number == 0:
            earlier = float(steps_taken(self._optimizer))
            self._setup = self._setup._replace(earlier_steps=earlier if math.isfinite(earlier) else None)

    def _add_loss(self, backward: _torch.BackwardCall) -> Tensor | float:
        """Adds the pass's loss to its step's, and returns its loss scale."""
        scale: Tensor | float = 1.0
        for root, gradient in zip(backward.roots, backward.gradients, strict=True):
            if not isinstance(root, Tensor) or root.numel() != 1 or root.grad_fn is None or root.is_complex():
                continue
            if (scaler := self._scaler or _torch.scaler_of(root)) and (now := _torch.current_scale(scaler)) is not None:
                scale = now.to(root.device, copy=True).reshape(())
            loss = (_torch.real_values(root).float() * _torch.real_values(gradient)).reshape(()) / scale
            if self._steps and self._steps[-1][0] == self._number:
                loss = loss + self._steps.pop()[1]
            rates = [group["lr"] for group in self._optimizer.param_groups]
            self._steps.append((self._number, loss, [r.clone() if isinstance(r, Tensor) else r for r in rates]))
        return scale

    @contextmanager
    def _reading(self, scale: Tensor | float) -> Iterator[None]:
        """Around a pass: reads the gradients before the script can clip them."""
        before = left = math.nan
        with self._log.failure_warns("read the gradients"):
            if self._sample is None:
                self._sample, self._sampled_step = StepSample(), self._number
                self._sample.read_weights(self._parameters())
            elif self._passes > 1:
                left = _size(self._sample)
                self._sample.read_gradients(self._parameters())
                before = _size(self._sample)
        yield
        with self._log.failure_warns("read the gradients"):
            assert self._sample
            self._sample.read_gradients(self._parameters())
            self._scale = scale
            if self._sample.has_sparse:
                self._setup = self._setup._replace(has_sparse_gradients=True)
            if math.isfinite(before):  # a pass that was cleared, or that missed these weights, was for another loss
                self._other_losses += 1 if before != left or before in (0, _size(self._sample)) else -1

    def _recent(self) -> RunProfile:
        profile = RunProfile()
        if self._steps:
            numbers, losses, rates = zip(*self._steps, strict=True)
            self._is_diverged = not losses[-1].isfinite()
            profile.add_steps(numbers, torch.stack(losses).tolist(), [max(map(float, each)) for each in rates])
        for number, noises in self._noises:
            profile.add_noise(number, *map(float, noises))
        return profile


def _size(sample: StepSample) -> float:
    return math.fsum(float(gradient.abs().sum()) for gradient in sample.gradients.values())
