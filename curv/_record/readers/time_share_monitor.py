"""The sharpness and per-example noise, for `--time-share` and `curv check`. It runs extra passes."""

import math
import re
import time
import weakref

from curv import _torch
from curv._monitor.script_monitor import ScriptMonitor
from curv._record.discovery import find_model
from curv._record.log_file import rank_and_count
from curv._record.readers.base import Reader, ReaderContext
from curv._record.schedule import DetailSchedule
from curv._record.step import RecordedStep

_IDLE_STEPS = 50  # of other optimizers, after which a measurement is called off
_MONITOR_ADVICE = re.compile(r" \(a Monitor [^()]*\)|\. Give the Monitor.*")  # a script under `curv check` has none
_TRIAL_SHARE, _FIRST_TRIAL_STEP = 0.2, 18
_SHARPNESS_STEPS, _FREE_SECONDS = 150, 3.0  # it takes about this many steps' time, which slow steps must have earned


class MonitorReader(Reader):
    subject = "the noise scale and the sharpness"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._monitor: ScriptMonitor | None = None
        self._slots: object = None  # those for which a monitor was last tried
        self._idle = 0

    def after_step(self, step: RecordedStep, number: int) -> None:
        self._idle = 0
        if self._slots is not self.context.trained.slots:
            self.close()
            self._slots, self._monitor = self.context.trained.slots, self._start(step, number + 1)
        elif self._monitor:
            self._monitor.step()

    def after_other_step(self, is_discarded: bool) -> None:
        self._idle += 1
        if self._monitor and is_discarded:
            self._monitor.forget_passes()
        if self._monitor and self._idle == _IDLE_STEPS:
            self._monitor.pause()

    def close(self) -> None:
        monitor, self._monitor = self._monitor, None
        if monitor:
            monitor.close()

    def _start(self, step: RecordedStep, first_step: int) -> ScriptMonitor | None:
        trained, settings, note = self.context.trained, self.context.settings, self.context.note
        if not (trained.is_direct and step.is_called and not step.is_in_backward):
            note("measures noise and sharpness only where an optimizer's step() updates the model's own weights")
            return None
        model, ranks = find_model(trained.parameters()), rank_and_count(settings)[1]
        in_lockstep = trained.is_sharded or (model.replicas and all(map(_torch.needs_every_rank, model.replicas)))
        if ranks > 1 and not (in_lockstep and ranks == settings.ranks):
            note("measures noise and sharpness on several ranks only under torchrun, with DDP or FSDP2")
            return None
        if model.is_copied:
            note("measures neither noise nor sharpness under DataParallel. Start the script with torchrun")
            return None
        held = set(map(id, trained.parameters()))
        return ScriptMonitor(
            model.module,
            {place.name: place.parameter for key, place in model.places.items() if key in held},
            optimizer=weakref.proxy(trained.optimizers()[0]),
            scaler=step.scaler and step.scaler(),
            share=settings.share / step.optimizers,
            first_step=first_step,
            is_whole=held >= model.trainable,
            combine_ranks=ranks > 1,
            write=self.context.write,
            note=note,
        )


class TrialMonitorReader(MonitorReader):
    """For `curv check`. It measures only on steps at which no other reader or probe looks at the graph."""

    def __init__(self, context: ReaderContext) -> None:
        def note(text: str) -> None:
            if "hessian/max_learning_rate" not in text:  # a trial's optimizer is always young at its first measurement
                context.note(
                    _MONITOR_ADVICE.sub("", text).replace("skips a step", "left a step out of the noise scale")
                )

        super().__init__(context._replace(settings=context.settings._replace(share=_TRIAL_SHARE), note=note))
        self._schedule = DetailSchedule(len(context.trained.slots))
        self._last_time, self._fastest = time.monotonic(), math.inf

    def after_trial_step(self, step: RecordedStep, number: int, is_next_free: bool) -> None:
        """`is_next_free` says that no probe wants the next step."""
        self._schedule.advance(number)
        is_next_free &= not self._schedule.is_detailed(number + 1)
        if self._slots is None:  # the first two steps measure the noise and the sharpness, whatever they cost
            now = time.monotonic()
            self._fastest, self._last_time = min(self._fastest, now - self._last_time) if number else math.inf, now
            is_cheap = (_SHARPNESS_STEPS - number) * self._fastest < _FREE_SECONDS
            if number < _FIRST_TRIAL_STEP or not is_cheap or not is_next_free or self._schedule.is_detailed(number + 2):
                return
        self.after_step(step, number)
        if self._monitor and not is_next_free:
            self._monitor.pause()
