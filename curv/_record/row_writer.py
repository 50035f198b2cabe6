"""Writes a run's steps to its log, as their values arrive from the device."""

from collections import deque
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from curv._logs.tags import ALTERNATES, END, GROUP_RATE, NOTES
from curv._record.log_file import LogFile
from curv._record.readers import Tags
from curv._record.settings import RunSettings
from curv._record.step import RecordedStep
from curv._record.trained import Trained
from curv._record.transfers import Transfers


class RowWriter:
    """Queues each row until its values are on the host. The file is created with the first row."""

    def __init__(self, settings: RunSettings, trained: Trained, transfers: Transfers) -> None:
        self._settings, self._trained, self._transfers = settings, trained, transfers
        self._file: LogFile | None = None
        self._waiting: deque[tuple[int, int, RecordedStep | None, list[Tags]]] = deque()
        self._notes: list[str] = []
        self._details: dict[str, Any] = {}  # for the next line
        self._last_step, self._alternates = 0, False
        self.is_stopped = False  # by `curv check`, and not at the script's own end
        self.losses: deque[tuple[int, float, float]] = deque(maxlen=2048)  # step, loss and highest rate, for a reader

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def add(self, number: int, step: RecordedStep | None, figures: list[Tags]) -> None:
        """A row with the step's loss and rates, if it is given, and with the readers' figures."""
        if self._file is None:
            optimizer, model = self._trained.optimizer_name or "updates by hand", self._trained.description.model_name
            self._file = LogFile(self._settings, f"{optimizer} on {model}", self.note)
        if self._transfers.delay:
            self._waiting.append((number, self._transfers.started, step, figures))
            self._write_until(number - self._transfers.delay)
        else:
            self._write(number, step, figures)

    def add_plain(self, number: int, loss: float, rates: list[float]) -> None:
        """A row with only these, in a log that is open and waits for no device."""
        assert self._file
        self._file.write(number, {"train/loss": loss, **_rate_tags(rates)}, self._details)
        self._last_step, self._details = number, {}
        self.losses.append((number, loss, max(rates)))

    def add_now(self, number: int, tags: Mapping[str, float]) -> None:
        self.add(number, None, [lambda: tags])

    def note(self, text: str) -> None:
        if (text := text.encode(errors="replace").decode()) not in self._notes:
            self._notes.append(text)
            self._details[NOTES] = self._notes

    def describe(self, tag: str, value: Any) -> None:
        """Logs a value that is not a number with the next row. It must be JSON. A row's figures add to that row."""
        self._details[tag] = value

    def note_alternation(self) -> None:
        """Another optimizer steps on other losses between this one's steps."""
        if not self._alternates:
            self._details[ALTERNATES] = self._alternates = True

    def end(self, steps: int, failure: str, is_complete: bool) -> None:
        """It may be called again, if the script fails later."""
        if self._file:
            self._write_until(steps)
            end = {END: {"steps": steps, "failure": failure, "complete": is_complete, "stopped": self.is_stopped}}
            self._file.write(self._last_step, {}, self._details | end)

    def give_up(self, note: str) -> None:
        self.note(note)
        if self._file:
            with closing(self._file), suppress(OSError):
                self._file.write(self._last_step, {}, self._details)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write_until(self, due: int) -> None:
        """Write the rows up to step `due`, and the later ones that need no wait."""
        waiting = self._waiting
        while waiting and (waiting[0][0] <= due or self._transfers.have_arrived(waiting[0][1])):
            number, _, step, figures = waiting.popleft()
            self._write(number, step, figures)

    def _write(self, number: int, step: RecordedStep | None, figures: list[Tags]) -> None:
        assert self._file
        tags = self._loss_and_rates(step) if step else {}
        if "train/loss" in tags and "train/learning_rate" in tags:
            self.losses.append((number, tags["train/loss"], tags["train/learning_rate"]))
        for figure in figures:
            tags.update(figure())
        if tags or step or self._details:
            self._file.write(number, tags, self._details)
            self._last_step, self._details = number, {}

    def _loss_and_rates(self, step: RecordedStep) -> dict[str, float]:
        if (loss := step.loss) is None:
            self.note(step.why_no_loss())
        tags = {} if loss is None else {"train/loss": loss}
        if step.scaler_scale is not None:
            tags["train/loss_scale"] = float(step.scaler_scale)
        return tags | _rate_tags(step.rates)


def _rate_tags(rates: list[Any]) -> dict[str, float]:
    if len(rates) == 1 and rates[0] is not None:
        return {"train/learning_rate": float(rates[0])}
    groups = {GROUP_RATE.format(group): float(rate) for group, rate in enumerate(rates) if rate is not None}
    return {"train/learning_rate": max(groups.values())} | groups if groups else {}
