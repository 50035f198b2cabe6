"""Following one optimizer of the script."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from curv._cli.diary import Diary, Moment
from curv._cli.discovery import Trainee, find_trainee
from curv._cli.norms import NormMeter
from curv._cli.script_monitor import ScriptMonitor
from curv._distributed import Ranks
from curv._monitor.log import MonitorLog
from curv._monitor.sharpness import Sharpness
from curv._monitor.time_share import MINUTE, Overhead

# Of the share. The rest covers errors of timing, and starting and the page, which weigh less as the run goes on.
_PLANNED_AT_FIRST, _PLANNED_AT_LAST = 0.5, 0.85
_DIARY_PART = 0.2  # of the planned time; the noise scale and the sharpness divide the rest


class Settings(NamedTuple):
    folder: Path
    wandb_project: str | None
    share: float


def planned_part(training_seconds: float) -> float:
    return _PLANNED_AT_LAST - (_PLANNED_AT_LAST - _PLANNED_AT_FIRST) / max(training_seconds / MINUTE, 1)


class QuietLog(MonitorLog):
    """Keeps its warnings for the verdict, because the script may have made warnings into errors."""

    def __init__(self, folder: Path, wandb_project: str | None, leading: bool) -> None:
        self.notes: list[str] = []
        self.sharpness: Sharpness | None = None  # the last
        super().__init__(folder, wandb_project, leading)

    def _tell(self, message: str) -> None:
        self.notes.append(message)

    def explain_sharpness(self, found: Sharpness, step: int) -> None:
        self.sharpness = found


def is_leading() -> bool:
    ranks = Ranks()
    return ranks.index == 0 if ranks.count > 1 else os.environ.get("RANK", "0") == "0"


class Follower:
    """Holds the optimizer weakly, and lets go of the model when the script lets go of the optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, settings: Settings, overhead: Overhead) -> None:
        self._optimizer, self._settings, self._overhead = weakref.proxy(optimizer), settings, overhead
        self._groups, self._leading = len(optimizer.param_groups), is_leading()
        self._trainee: Trainee | None = find_trainee(optimizer)
        self.title = f"{type(optimizer).__name__} on {self._trainee.name}"
        self.folder, self.steps = settings.folder, 0
        self.log: QuietLog | None = None
        self.monitor: ScriptMonitor | None = None
        self._share, self._rate = settings.share * _PLANNED_AT_FIRST, 0.0
        self._diary = self._new_diary(self._trainee)
        self._overhead_from = 1

    @property
    def wants_gradients(self) -> bool:
        return self._diary is not None and self._diary.wants_norms

    def open(self, folder: Path, every_rank_runs_curv: bool) -> None:
        """At the end of the first step. An optimizer that only wraps another never gets here."""
        self.folder, self._every_rank_runs_curv = folder, every_rank_runs_curv
        first = folder == self._settings.folder  # in the script's own wandb run, two optimizers' tags would collide
        self.log = QuietLog(folder, self._settings.wandb_project if first else None, self._leading)

    def set_share(self, share: float) -> None:
        """The share of the time that its measurements may plan for."""
        self._share = share
        if self._diary:
            self._diary.set_share(self._share * _DIARY_PART)
        if self.monitor:
            self.monitor._schedule.set_share(self._share * (1 - _DIARY_PART))

    def after_backward(self) -> None:
        if diary := self._diary:
            with self._diary_may_fail(), diary.measuring:
                diary.meter.after_backward(self._loss_scale())

    def before_update(self, losses: list[Tensor | float]) -> None:
        if len(self._optimizer.param_groups) != self._groups:
            self._follow_new_groups()
        if diary := self._diary:
            self._rate = max(float(group.get("lr") or 0) for group in self._optimizer.param_groups)
            with self._diary_may_fail():
                diary.before_update(Moment(self.steps, losses, self._loss_scale(), self._rate))

    def after_update(self, losses: list[Tensor | float]) -> None:
        assert self.log
        if self._diary:
            with self._diary_may_fail():
                self._diary.add(Moment(self.steps, losses, self._loss_scale(), self._rate), self.log)
        self.steps += 1
        if self.monitor:
            with self._monitor_may_fail():
                self.monitor.step()
        elif self._trainee:
            with self._monitor_may_fail():
                self._start_monitor(self._trainee, self.log)
        if self.steps >= self._overhead_from:
            self._overhead_from = 2 * self.steps
            self.log_overhead()

    def log_overhead(self) -> None:
        if self.log:
            self.log.write(lambda run: run.scalars(self.steps - 1, {"curv/overhead": self._overhead.share}))

    def close(self, untaken: list[Tensor | float]) -> None:
        """Write out what is kept and the losses that no step followed, and let go of the model. The log stays open."""
        self._stop_monitor()
        if self._diary and self.log:
            with self._diary_may_fail():
                self._diary.write_all(self.log)
                self._diary.add_untaken(Moment(self.steps, untaken, 1.0, self._rate), self.log)
            self.log.write(lambda run: run.flush())
        self._diary = self._trainee = self._scaler = None

    def _new_diary(self, trainee: Trainee) -> Diary | None:
        self._scaler = trainee.scaler
        meter = NormMeter(trainee.model, trainee.parameters)
        return Diary(meter, self._share * _DIARY_PART, MINUTE) if self._leading else None

    def _follow_new_groups(self) -> None:
        self._groups = len(self._optimizer.param_groups)
        self._stop_monitor()
        self._trainee = trainee = find_trainee(self._optimizer)._replace(scaler=self._scaler)
        if self._diary:
            self._diary.meter = NormMeter(trainee.model, trainee.parameters)

    def _start_monitor(self, trainee: Trainee, log: MonitorLog) -> None:
        self._trainee = None  # one try
        if Ranks().count > 1 and not (trainee.in_lockstep and self._every_rank_runs_curv):
            log.warn_once("measures noise and sharpness on several ranks only under torchrun, with DDP or FSDP2")
            return
        if trainee.is_copied:
            log.warn_once("measures neither noise nor sharpness under DataParallel. Start the script with torchrun")
            return
        self.monitor = monitor = ScriptMonitor(trainee, log)
        monitor._sharpness.optimizer = self._optimizer
        monitor._state.steps = self.steps
        self.set_share(self._share)

    def _stop_monitor(self) -> None:
        if monitor := self.monitor:
            self.monitor = None
            monitor.stand_down()

    def _loss_scale(self) -> float:
        # Overflows without end halve the scale to zero.
        return 1.0 if self._scaler is None else float(self._scaler.get_scale()) or 1.0

    @contextmanager
    def _diary_may_fail(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._diary = None
            self._note("the loss and the layers", error)

    @contextmanager
    def _monitor_may_fail(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._stop_monitor()
            self._note("the noise scale and the sharpness", error)

    def _note(self, what: str, error: Exception) -> None:
        if self.log:
            self.log.warn_once(f"stopped measuring {what} at step {self.steps}: {type(error).__name__}: {error}")
