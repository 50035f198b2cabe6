"""The figures of each step: kept for a while, and logged as time allows or when the loss gives cause."""

import math
from collections import deque
from dataclasses import dataclass

from torch import Tensor

from curv._cli.norms import NormMeter, Norms
from curv._monitor.log import MonitorLog
from curv._monitor.time_share import Allowance

KEPT_STEPS = 32
CLOSE_STEPS = 12  # recorded in full at the start, and after each alarm
_FREE_ALARMS = 3  # heeded even if the time is used up; as many again are kept for losses beyond all earlier ones
_UNREAD_STEPS = 8  # reading a loss waits for its device, so those of an accelerator are read together
_WIDEST_SPACING = 1.25  # between recorded steps, whatever they cost: 40 records in 100,000 steps
_LAYER_SPACING = 1.02  # between the steps of the layers' rows, so that 100,000 steps give some 400


@dataclass
class Moment:
    step: int
    losses: list[Tensor | float]
    scale: float  # of the losses
    rate: float
    norms: Norms | None = None
    grad_norm: float | None = None

    @property
    def is_at_hand(self) -> bool:
        """Whether the loss can be read without waiting for a device."""
        return not any(isinstance(loss, Tensor) for loss in self.losses)

    @property
    def loss(self) -> float:
        return sum(map(float, self.losses)) / self.scale


class Band:
    """Where the loss has lately been. It only decides what is recorded, so a false alarm does no harm."""

    def __init__(self) -> None:
        self._level: float | None = None
        self._spread = self._largest = 0.0
        self._lost = False

    def is_left_by(self, loss: float) -> bool:
        if not math.isfinite(loss):
            return not self._lost
        return self._level is not None and loss - self._level > max(8 * self._spread, abs(self._level) / 2)

    def is_unheard_of(self, loss: float) -> bool:
        return not (loss <= 2 * self._largest or self._lost)

    def add(self, loss: float) -> None:
        self._lost = not math.isfinite(loss)
        if not self._lost:
            level = loss if self._level is None else self._level
            self._level, self._largest = level + (loss - level) / 10, max(self._largest, abs(loss))
            self._spread += (abs(loss - level) - self._spread) / 10


class Diary:
    def __init__(self, meter: NormMeter, share: float, advance: float) -> None:
        self.meter = meter
        self._measuring, self._writing, self._alarms = (Allowance(share / 3, advance) for _ in range(3))
        self.measuring = self._alarms  # pays for the coming step's norms
        self.wants_norms = True
        self._band, self._free_alarms, self._grave_alarms = Band(), _FREE_ALARMS, _FREE_ALARMS
        self._close_until, self._layers_from = CLOSE_STEPS, 0
        self._record_by = 0
        self._unread: list[Moment] = []
        self._unwritten: deque[Moment] = deque(maxlen=KEPT_STEPS)
        self._unwritten_layers: deque[Moment] = deque(maxlen=CLOSE_STEPS)

    def set_share(self, share: float) -> None:
        for allowance in (self._measuring, self._writing, self._alarms):
            allowance.set_share(share / 3)

    def before_update(self, moment: Moment) -> None:
        """An alarming loss has its own step recorded: one update later, every layer may have been blown away."""
        if not self.wants_norms and moment.losses and moment.is_at_hand:
            self._consider(moment.step, moment.loss)
            if moment.step < self._close_until:
                self._plan(moment.step)
        if self.wants_norms:
            with self.measuring:
                self.meter.before_update()

    def add(self, moment: Moment, log: MonitorLog) -> None:
        if self.wants_norms:
            with self.measuring:
                moment.norms, moment.grad_norm = self.meter.after_update()
            self._unwritten_layers.append(moment)
        self._unwritten.append(moment)
        self._listen(moment)
        if moment.step < self._close_until:
            with self._alarms:
                self.write_all(log)
                if moment.step == self._close_until - 1:  # the evidence must outlast a hang or a kill
                    log.write(lambda run: run.flush())
        elif moment.step >= self._record_by or self._writing.wait() <= 0:
            self._writing.buy()
            with self._writing:
                self._write_latest(moment, log)
        self._plan(moment.step + 1)

    def _plan(self, step: int) -> None:
        self.measuring = self._alarms if step < self._close_until else self._measuring
        self.wants_norms = step < self._close_until or step >= self._record_by or self._measuring.wait() <= 0
        if self.wants_norms and self.measuring is self._measuring:
            self._measuring.buy()

    def write_all(self, log: MonitorLog) -> None:
        """Log every step that is still kept."""
        for moment in self._unwritten:
            self._write_row(moment, log)
        for moment in self._unwritten_layers:
            self._write_layers(moment, log)
        self._unwritten.clear()
        self._unwritten_layers.clear()

    def add_untaken(self, moment: Moment, log: MonitorLog) -> None:
        """A last step that was never taken, if its loss is why: a GradScaler skips such steps, and scripts stop."""
        if not math.isfinite(moment.loss):
            self.meter.before_update()
            scales = self.meter.scale_tags(self.meter.after_update()[0])
            self._write_row(moment, log)
            log.write(lambda run: run.scalars(moment.step, scales))

    def _listen(self, moment: Moment) -> None:
        self._unread.append(moment)
        if not (moment.is_at_hand or self.wants_norms or len(self._unread) == _UNREAD_STEPS):
            return
        for loss in (each.loss for each in self._unread if each.losses):
            self._consider(moment.step, loss)
            self._band.add(loss)
        self._unread.clear()

    def _consider(self, step: int, loss: float) -> None:
        """Record the next steps in full, if this loss is alarming and that can be afforded."""
        if step < self._close_until - 1 or not self._band.is_left_by(loss):
            return
        if self._alarms.wait() > 0:
            if self._band.is_unheard_of(loss) and self._grave_alarms:
                self._grave_alarms -= 1
            elif self._free_alarms:
                self._free_alarms -= 1
            else:
                return
        self._alarms.buy()
        self._close_until = step + CLOSE_STEPS

    def _write_latest(self, moment: Moment, log: MonitorLog) -> None:
        if (normed := self._unwritten_layers[-1] if self._unwritten_layers else None) is not None:
            if normed is not moment and any(each is normed for each in self._unwritten):
                self._write_row(normed, log)
            if normed.step >= self._layers_from:
                self._write_layers(normed, log)
                self._unwritten_layers.clear()
        self._write_row(moment, log)
        self._unwritten.clear()

    def _write_row(self, moment: Moment, log: MonitorLog) -> None:
        row = {"train/loss": moment.loss} if moment.losses else {}
        row["train/learning_rate"] = moment.rate
        if moment.grad_norm is not None:
            row["train/grad_norm"] = moment.grad_norm
        log.write(lambda run: run.scalars(moment.step, row))

    def _write_layers(self, moment: Moment, log: MonitorLog) -> None:
        if norms := moment.norms:
            log.write(lambda run: run.scalars(moment.step, self.meter.tags(norms)))
            self._layers_from = math.ceil(moment.step * _LAYER_SPACING)
            self._record_by = math.ceil(moment.step * _WIDEST_SPACING)
