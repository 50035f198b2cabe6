"""Finds the certain findings of logs that are still growing, at a cost that does not grow with them.

The checks run on an excerpt of each log. Only if that shows something new is the whole log read, to confirm it.
"""

import re
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from curv._checks.finding import Finding
from curv._checks.verdict import RunVerdict, logs_by_optimizer

_FIRST_LINES, _LAST_LINES, _DETAILED_LINES = 300, 300, 40
_MOST_RANKS = 8
_FREE_SECONDS, _TIME_SHARE = 0.1, 0.003  # of CPU time for the excerpts: at the start, and of the run's time
_DETAILED = re.compile(rb',"(?!step"|wall_time"|train/)')  # a line with more than the loss and the rates


class _Excerpt:
    """A log's first lines, its last ones, and its last detailed ones. `size` is how many bytes have been read."""

    def __init__(self) -> None:
        self.size = self._count = 0
        self._first: list[tuple[int, bytes]] = []
        self._last = deque[tuple[int, bytes]](maxlen=_LAST_LINES)
        self._detailed = deque[tuple[int, bytes]](maxlen=_DETAILED_LINES)

    def read(self, path: Path) -> None:
        with path.open("rb") as file:
            file.seek(self.size)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self.size, self._count = self.size + len(line), self._count + 1
                (self._first if self._count <= _FIRST_LINES else self._last).append((self._count, line))
                if _DETAILED.search(line):
                    self._detailed.append((self._count, line))

    def save(self, path: Path) -> Path:
        path.write_bytes(b"".join(line for _, line in sorted({*self._first, *self._detailed, *self._last})))
        return path


class EarlyFindings:
    def __init__(self) -> None:
        self._excerpts: dict[Path, _Excerpt] = {}
        self._checked: dict[str, int] = {}  # for each optimizer's folder, its logs' size at the last check
        self._told: set[tuple[str, str]] = set()  # folders and checks
        self._refuted: dict[tuple[str, str], int] = {}  # with the size at which the whole logs did not confirm it
        self._started, self._spent = time.monotonic(), 0.0

    def new(self, root: Path) -> Iterator[tuple[RunVerdict, Finding]]:
        """Yields each certain finding once."""
        for folder, all_logs in logs_by_optimizer(root).items():
            if self._spent > _FREE_SECONDS + _TIME_SHARE * (time.monotonic() - self._started):
                return
            logs = dict(islice(all_logs.items(), _MOST_RANKS))
            for path in logs.values():
                self._excerpts.setdefault(path, _Excerpt()).read(path)
            size = sum(self._excerpts[path].size for path in logs.values())
            if size == self._checked.get(folder, 0):
                continue
            self._checked[folder] = size
            keys = {(folder, finding.check) for finding in self._in_excerpts(logs, folder)} - self._told
            if any(size > 2 * self._refuted.get(key, 0) for key in keys):
                self._refuted |= dict.fromkeys(keys, size)
                run = RunVerdict.of(logs, folder)
                for finding in run.findings:
                    if finding.is_certain and (folder, finding.check) not in self._told:
                        self._told.add((folder, finding.check))
                        yield run, finding

    def _in_excerpts(self, logs: dict[int, Path], folder: str) -> list[Finding]:
        started = time.process_time()
        with tempfile.TemporaryDirectory() as scratch:
            excerpts = {rank: self._excerpts[path].save(Path(scratch, path.name)) for rank, path in logs.items()}
            findings = RunVerdict.of(excerpts, folder).findings
        self._spent += time.process_time() - started
        return [finding for finding in findings if finding.is_certain]
