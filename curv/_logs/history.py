"""Reads a JSONL log into a time series for each tag."""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from curv._errors import InputError, file_errors
from curv._files import check_version
from curv._logs.folders import FILE_NAME
from curv._logs.jsonl import RESERVED, VERSION

PLAIN_NUMBERS = frozenset({float, int})
NUMBERS = PLAIN_NUMBERS | {type(None)}


class Series(NamedTuple):
    """Strictly increasing int64 steps, and a float64 value at each. NaN and infinity are kept."""

    steps: np.ndarray
    values: np.ndarray

    def at(self, steps: np.ndarray) -> np.ndarray:
        """The values at these steps, with NaN where there is none."""
        places = np.searchsorted(self.steps, steps).clip(max=len(self.steps) - 1)
        return np.where(self.steps[places] == steps, self.values[places], np.nan)


class History(Mapping[str, Series]):
    """A read-only mapping from each scalar's tag to its `Series`, in the order of first appearance.

    Attributes:
        details: the latest value of each tag that is not a number, such as a spectrum or a method.
        details_by_step: all values of those tags, by tag and step.
        restarts: the steps to which the run went back, as when it resumed from a checkpoint.
        damaged_lines: the numbers, from 1, of whole lines that could not be read.
    """

    def __init__(self, series: Mapping[str, Series]) -> None:
        self._series = dict(series)
        self.details: dict[str, Any] = {}
        self.details_by_step: dict[str, dict[int, Any]] = {}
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
    details: dict[str, list[tuple[int, int, Any]]] = defaultdict(list)  # line, step and value
    # A run repeats a few sets of keys, and each set becomes one flat table: a row has its values, then its line number.
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    for number, record in _records(path, damaged):
        if not PLAIN_NUMBERS.issuperset(map(type, record.values())):
            for tag in [tag for tag, value in record.items() if type(value) not in NUMBERS]:
                details[tag].append((number, int(record["step"]), record.pop(tag)))
            record = {tag: np.nan if value is None else value for tag, value in record.items()}
        tables[tuple(record)].extend([*record.values(), number])
    if damaged and not tables:
        raise InputError(f"{path} is not a curv log: no line is a JSON object with {', '.join(sorted(RESERVED))}")

    columns = _columns(tables)
    restart_lines, restart_steps = _restarts(columns)
    history = History({tag: s for tag, c in columns.items() if len((s := _series(c, restart_lines, restart_steps))[0])})
    history.details, history.damaged_lines = {tag: values[-1][2] for tag, values in details.items()}, damaged
    for tag, values in details.items():
        lines, steps, _ = zip(*values, strict=True)
        kept = _is_kept(np.array(lines), np.array(steps), restart_lines, restart_steps)
        history.details_by_step[tag] = {step: value for _, step, value in compress(values, kept)}
    history.restarts = [int(step) for step in restart_steps]
    return history


def _records(path: Path, damaged: list[int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each valid line's number and object. The numbers of invalid lines are appended to `damaged`."""
    with file_errors(f"read the log {path}"):
        file = path.open(encoding="utf-8-sig", errors="replace")
    with file:
        for number, line in enumerate(file, 1):
            record = parsed_line(line)
            version = record.get("version") if type(record) is dict else None
            if type(version) is int and version > VERSION:
                check_version(version, VERSION, path)
            if type(version) in PLAIN_NUMBERS and _has_position(record):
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


def _has_position(record: dict[str, Any]) -> bool:
    return type(record.get("step")) in PLAIN_NUMBERS and type(record.get("wall_time")) in PLAIN_NUMBERS


def _columns(tables: "dict[tuple[str, ...], array[float]]") -> dict[str, np.ndarray]:
    """For each tag, an array [3, values] of line numbers, steps and values, in the file's order."""
    pieces = defaultdict(list)
    for keys, rows in tables.items():
        table, step = np.frombuffer(rows).reshape(-1, len(keys) + 1).T, keys.index("step")
        for index, tag in enumerate(keys):
            if tag not in RESERVED:
                pieces[tag].append(table[[-1, step, index]])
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
    kept = _is_kept(lines, steps, restart_lines, restart_steps)
    distinct_steps, latest = np.unique(steps[kept][::-1], return_index=True)
    return Series(distinct_steps.astype(np.int64), values[kept][::-1][latest])


def _is_kept(lines: np.ndarray, steps: np.ndarray, restart_lines: np.ndarray, restart_steps: np.ndarray) -> np.ndarray:
    """For each value, whether no later restart went back to before its step."""
    lowest_restart_ahead = np.minimum.accumulate(np.append(restart_steps, np.inf)[::-1])[::-1]
    return steps <= lowest_restart_ahead[np.searchsorted(restart_lines, lines, side="right")]
