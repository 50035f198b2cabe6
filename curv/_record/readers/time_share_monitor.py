"""The sharpness and per-example noise, for `--time-share`. It is the only reader that runs extra passes."""

import weakref

from curv import _torch
from curv._monitor.script_monitor import ScriptMonitor
from curv._record.discovery import find_model
from curv._record.log_file import rank_and_count
from curv._record.readers.base import Reader, ReaderContext
from curv._record.step import RecordedStep

_IDLE_STEPS = 50  # of other optimizers, after which a measurement is called off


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
