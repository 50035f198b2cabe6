"""Copies the JSONL logs of a `curv run` folder to TensorBoard event files while they grow."""

import math
from itertools import count, islice
from pathlib import Path

from curv._logs.folders import FILE_NAME, optimizer_folder
from curv._logs.history import NUMBERS, parsed_line
from curv._logs.log_entry import Entry
from curv._logs.run_log import tag_filter
from curv._logs.to_tensorboard import TensorBoardLogger

_LINES = 2000  # at a time


class EventCopy:
    """Remembers how much of each log was copied. After a file error it stops, and puts a message in `notes`."""

    def __init__(self) -> None:
        self._is_chosen = tag_filter()
        self._loggers: dict[Path, TensorBoardLogger] = {}
        self._copied: dict[Path, int] = {}  # bytes
        self.notes: list[str] = []

    def update(self, root: Path) -> None:
        """Copy the complete lines that were added to rank 0's logs since the last call."""
        for number in count(1):
            if self.notes or not (folder := optimizer_folder(root, number)).is_dir():
                return
            try:
                if (folder / FILE_NAME).exists():
                    self._copy(folder)
            except OSError as error:
                self.notes.append(f"stopped writing TensorBoard's events: {error}")

    def _copy(self, folder: Path) -> None:
        if folder not in self._loggers:
            self._loggers[folder], self._copied[folder] = TensorBoardLogger(folder), 0
        with (folder / FILE_NAME).open("rb") as file:
            while True:
                file.seek(self._copied[folder])
                if not (lines := [line for line in islice(file, _LINES) if line.endswith(b"\n")]):
                    return
                self._copied[folder] += sum(map(len, lines))
                if entries := [entry.only(self._is_chosen) for line in lines if (entry := _entry(line))]:
                    self._loggers[folder].write(entries)


def _entry(line: bytes) -> Entry | None:
    if not (record := parsed_line(line)):
        return None
    _, step, time = (record.pop(key) for key in ("version", "step", "wall_time"))
    scalars = {tag: math.nan if value is None else value for tag, value in record.items() if type(value) in NUMBERS}
    return Entry(step, time, scalars)
