"""Reads a JSONL log into a time series for each tag."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from curv._errors import InputError, file_errors
from curv._files import check_version
from curv._logs.folders import FILE_NAME
from curv._logs.jsonl import RESERVED, VERSION

NUMBERS = frozenset({float, int, type(None)})


class Series(NamedTuple):
    """Strictly increasing int64 steps, and a float64 value at each. NaN and infinity are kept."""

    steps: np.ndarray
    values: np.ndarray


class History(Mapping[str, Series]):
    """A read-only mapping from each scalar's tag to its `Series`, in the order of first appearance.

    Attributes:
        details: the latest value of each tag that is not a number, such as a spectrum or a method.
        details_step: the step of the last line that had any.
        restarts: the steps to which the run went back, as when it resumed from a checkpoint.
        damaged_lines: the numbers, from 1, of whole lines that could not be read.
    """

    def __init__(self, series: Mapping[str, Series]) -> None:
        self._series = dict(series)
        self.details: dict[str, Any] = {}
        self.details_step = 0
        self.restarts: list[int] = []
        self.damaged_lines: list[int] = []

    def __getitem__(self, tag: str) -> Series:
        return self._series[tag]

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def by_prefix(self, name: str) -> dict[str, Series]:
        """The series of every tag `{prefix}/{name}`, by prefix."""
        ending = f"/{name}"
        return {tag.removesuffix(ending): series for tag, series in self.items() if tag.endswith(ending)}


def read_history(folder: str | os.PathLike[str]) -> History:
    """Read a log, given its folder or its file. It may still be growing, or end in half a line.

    Lines may be out of order, and the last value written for a step wins. If the most frequent tag returns to an
    earlier step, the run counts as resumed from there, and the values that it had logged after that step are dropped.
    """
    path = Path(folder).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    damaged: list[int] = []
    details: dict[str, Any] = {}
    details_step = 0
    # A run repeats a few sets of tags, and each set becomes one table: its line number, its step, then its values.
    tables: dict[tuple[str, ...], list[np.ndarray]] = defaultdict(list)
    for number, record in _records(path, damaged):
        _, step, _ = (record.pop(key, None) for key in ("version", "step", "wall_time"))
        if not NUMBERS.issuperset(map(type, record.values())):
            others = [tag for tag, value in record.items() if type(value) not in NUMBERS]
            details |= {tag: record.pop(tag) for tag in others}
            details_step = step
        tables[tuple(record)].append(np.array([number, step, *record.values()], dtype=np.float64))
    if damaged and not tables:
        raise InputError(f"{path} is not a curv log: no line is a JSON object with {', '.join(sorted(RESERVED))}")

    columns = _columns(tables)
    restart_lines, restart_steps = _restarts(columns)
    history = History({tag: s for tag, c in columns.items() if len((s := _series(c, restart_lines, restart_steps))[0])})
    history.details, history.details_step, history.damaged_lines = details, details_step, damaged
    history.restarts = [int(step) for step in restart_steps]
    return history


def _records(path: Path, damaged: list[int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each valid line's number and object. The numbers of invalid lines are appended to `damaged`."""
    with file_errors(f"read the log {path}"):
        file = path.open(encoding="utf-8-sig", errors="replace")
    with file:
        for number, line in enumerate(file, 1):
            record = parsed_line(line)
            if isinstance(record, dict) and type(version := record.get("version")) is int and version > 0:
                check_version(version, VERSION, path)
            if _is_record(record):
                yield number, record
            elif line.endswith("\n") and line.strip():
                damaged.append(number)


def parsed_line(line: str | bytes) -> Any:
    """The line's JSON value, or None if it is not valid JSON."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        try:
            return json.loads(line)  # slower, but it reads the log's 1e999 as infinity
        except ValueError:
            return None


def _is_record(record: Any) -> bool:
    return isinstance(record, dict) and all(type(record.get(key)) in (int, float) for key in RESERVED)


def _columns(tables: dict[tuple[str, ...], list[np.ndarray]]) -> dict[str, np.ndarray]:
    """For each tag, an array [3, values] of line numbers, steps and values, in the file's order."""
    pieces = defaultdict(list)
    for tags, rows in tables.items():
        table = np.stack(rows, axis=1)
        for index, tag in enumerate(tags, 2):
            pieces[tag].append(table[[0, 1, index]])
    joined = {tag: np.concatenate(parts, axis=1) for tag, parts in pieces.items()}
    return {tag: column[:, np.argsort(column[0], kind="stable")] for tag, column in joined.items()}


def _restarts(columns: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The lines at which the most frequent tag goes back, and the steps that it goes back to."""
    lines, steps, _ = max(columns.values(), key=lambda column: column.shape[1], default=np.empty((3, 0)))
    back = np.flatnonzero(np.diff(steps) < 0) + 1
    return lines[back], steps[back]


def _series(column: np.ndarray, restart_lines: np.ndarray, restart_steps: np.ndarray) -> Series:
    """A tag's last value at each step, without the values that a later restart discarded."""
    lines, steps, values = column
    lowest_restart_ahead = np.minimum.accumulate(np.append(restart_steps, np.inf)[::-1])[::-1]
    kept = steps <= lowest_restart_ahead[np.searchsorted(restart_lines, lines, side="right")]
    distinct_steps, latest = np.unique(steps[kept][::-1], return_index=True)
    return Series(distinct_steps.astype(np.int64), values[kept][::-1][latest])
