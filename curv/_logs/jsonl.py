"""Writes the JSONL log, which has one JSON object per line."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from curv._logs.folders import FILE_NAME

if TYPE_CHECKING:
    from curv._logs.log_entry import Entry

VERSION = 1
RESERVED = frozenset({"version", "step", "wall_time"})
# NaN becomes null. JSON has no infinity either, but 1e999 is a valid number that readers round to it.
INFINITIES = {math.inf: orjson.Fragment("1e999"), -math.inf: orjson.Fragment("-1e999")}


class JsonlLogger:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._path.touch()

    def write(self, entries: list["Entry"]) -> None:
        lines = b"".join(encode(each.step, each.time, each.scalars, each.details) for each in entries if each.scalars)
        with self._path.open("a+b") as file:
            # A kill or a full disk can leave half a line, which must not end up in the middle.
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.seek(0)
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
            file.write(lines)


def encode(step: int, time: float, scalars: Mapping[str, float], details: Mapping[str, Any]) -> bytes:
    """One line of the log."""
    record = {"version": VERSION, "step": step, "wall_time": time, **scalars, **details}
    if not math.isfinite(sum(scalars.values())):
        record |= {tag: INFINITIES[value] for tag, value in scalars.items() if math.isinf(value)}
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
