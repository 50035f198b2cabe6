"""The JSONL log: one JSON object a line."""

import math
from pathlib import Path

import orjson

from curv._logs.entry import Entry

FILE_NAME = "log.jsonl"
VERSION = 1
RESERVED = frozenset({"version", "step", "wall_time"})
# NaN becomes null. JSON has no infinity either, but 1e999 is a valid number that readers round to it.
INFINITIES = {math.inf: orjson.Fragment("1e999"), -math.inf: orjson.Fragment("-1e999")}


class JsonlLogger:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._path.touch()

    def write(self, entries: list[Entry]) -> None:
        lines = b"".join(_line(entry) for entry in entries if entry.scalars)
        with self._path.open("a+b") as file:
            # A kill or a full disk can leave half a line, which must not end up in the middle.
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.seek(0)
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
            file.write(lines)


def _line(entry: Entry) -> bytes:
    infinite = {tag: INFINITIES[value] for tag, value in entry.scalars.items() if math.isinf(value)}
    record = {"version": VERSION, "step": entry.step, "wall_time": entry.time}
    return orjson.dumps(record | entry.scalars | infinite | entry.details) + b"\n"
