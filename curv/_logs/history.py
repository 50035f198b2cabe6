"""Reads a JSONL log into a time series for each tag."""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, compress, groupby
from operator import itemgetter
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
_CHARACTERS_AT_ONCE = 1 << 16

Tables = dict[tuple[str, ...], tuple["array[float]", "array[float]"]]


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
    # A run repeats a few sets of keys, and each set becomes one table: its line numbers, and its rows' values.
    tables: Tables = defaultdict(lambda: (array("d"), array("d")))
    for numbers, lines, records in _lines_with_equal_keys(path):
        cells = list(chain.from_iterable(map(dict.values, records)))
        if _are_plain(records, cells):  # most lines, which are about twice as quick to read together
            _add_rows(tables, records[0], numbers, cells)
            continue
        for number, line, record in zip(numbers, lines, records, strict=True):
            if _is_valid(record, path):
                for tag in [tag for tag, value in record.items() if type(value) not in NUMBERS]:
                    details[tag].append((number, int(record["step"]), record.pop(tag)))
                _add_rows(tables, record, [number], [np.nan if cell is None else cell for cell in record.values()])
            elif line.endswith("\n") and line.strip():
                damaged.append(number)
    if damaged and not tables:
        raise InputError(f"{path} is not a curv log: no line is a JSON object with {', '.join(sorted(RESERVED))}")

    columns = _columns(tables)
    restart_lines, restart_steps = _restarts(columns)
    history = History({tag: s for tag, c in columns.items() if len((s := _series(c, restart_lines, restart_steps))[0])})
    history.details, history.damaged_lines = {tag: values[-1][2] for tag, values in details.items()}, damaged
    for tag, values in details.items():
        places, steps, _ = zip(*values, strict=True)
        kept = _is_kept(np.array(places), np.array(steps), restart_lines, restart_steps)
        history.details_by_step[tag] = {step: value for _, step, value in compress(values, kept)}
    history.restarts = [int(step) for step in restart_steps]
    return history


def _lines_with_equal_keys(path: Path) -> Iterator[tuple[range, list[str], list[dict[str, Any]]]]:
    """Yield the numbers, texts and objects of neighbouring lines. A line that is no JSON object gives an empty one."""
    with file_errors(f"read the log {path}"):
        file = path.open(encoding="utf-8-sig", errors="replace")
    with file:
        first = 1
        while lines := file.readlines(_CHARACTERS_AT_ONCE):
            start = 0
            for _, group in groupby([each if type(each) is dict else {} for each in map(parsed_line, lines)], tuple):
                end = start + len(records := list(group))
                yield range(first + start, first + end), lines[start:end], records
                start = end
            first += len(lines)


def parsed_line(line: str | bytes) -> Any:
    """The line's JSON value, or None if it is not valid JSON."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        try:
            return json.loads(line)  # slower, but it reads the log's 1e999 as infinity
        except ValueError:
            return None


def _are_plain(records: list[dict[str, Any]], cells: list[Any]) -> bool:
    """Whether these records, which have equal keys and the values `cells`, are valid and hold only numbers."""
    are_numbers = records[0].keys() >= RESERVED and PLAIN_NUMBERS.issuperset(map(type, cells))
    return are_numbers and max(map(itemgetter("version"), records)) <= VERSION


def _is_valid(record: dict[str, Any], path: Path) -> bool:
    """Whether the record has a version and a position. Raises if the version is newer than this one."""
    if type(version := record.get("version")) is int and version > VERSION:
        check_version(version, VERSION, path)
    return all(type(record.get(key)) in PLAIN_NUMBERS for key in RESERVED)


def _add_rows(tables: Tables, keys: Iterable[str], numbers: Iterable[int], cells: list[float]) -> None:
    lines, rows = tables[tuple(keys)]
    lines.extend(numbers)
    rows.frombytes(np.fromiter(cells, np.float64, len(cells)).tobytes())


def _columns(tables: Tables) -> dict[str, np.ndarray]:
    """For each tag, an array [3, values] of line numbers, steps and values, in the file's order."""
    pieces = defaultdict(list)
    for keys, (lines, rows) in tables.items():
        table, step = np.vstack([np.frombuffer(rows).reshape(-1, len(keys)).T, lines]), keys.index("step")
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
