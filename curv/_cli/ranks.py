"""Chooses which rank's reporter process writes the verdict: on each machine, that of the last rank to end.

The reporters communicate through files in the log folder, and none waits for another rank's script to end.
"""

import json
import os
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from curv._files import replacing
from curv._record.settings import RUNNING, RunSettings

_START_SECONDS = 3.0  # within which the ranks of one machine have all started


class Outcome(NamedTuple):
    failure: str
    notes: list[str]
    is_last: bool  # False while ranks on other machines are running; they will write the verdict again


class LaunchedRanks:
    def __init__(self, settings: RunSettings) -> None:
        self._settings, self._started = settings, time.monotonic()
        self._own: dict[str, Any] = {"rank": settings.rank, "host": socket.gethostname(), "process": os.getpid()}
        self._is_last = True
        if settings.ranks > 1 and (folder := settings.claimed()):
            with suppress(OSError):
                self._save(folder)

    def end(self, folder: Path | None, failure: str, notes: list[str]) -> Outcome | None:
        """Records how this rank ended. Returns all ranks' outcome if this reporter writes the verdict, else None."""
        if self._settings.ranks == 1 or folder is None:
            return Outcome(failure, notes, True) if self._settings.rank == 0 else None
        self._own |= {"failure": failure, "notes": notes, "time": time.time()}
        self._save(folder)
        ranks = self._load(folder)
        running = [each for each in ranks if "time" not in each and self._is_alive(each)]
        if any(map(self._is_local, running)):
            return None
        try:
            (folder / RUNNING / f"reporter-{self._own['host']}").touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):  # another ended at the same moment
            return None
        self._is_last = not running
        ended = sorted((each for each in ranks if "time" in each), key=lambda each: each["time"])
        # The first failure is the cause: the launcher then stops the other ranks.
        failure = next((f"{each['failure']} on rank {each['rank']}" for each in ended if each["failure"]), "")
        return Outcome(failure, [note for each in ended for note in each["notes"]], self._is_last)

    def release(self, folder: Path | None) -> None:
        if folder and self._is_last:
            shutil.rmtree(folder / RUNNING, ignore_errors=True)

    def _save(self, folder: Path) -> None:
        with replacing(folder / RUNNING / f"rank-{self._settings.rank}.json") as file:
            file.write(json.dumps(self._own).encode())

    def _load(self, folder: Path) -> list[dict[str, Any]]:
        expected = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        while True:
            ranks = []
            for path in (folder / RUNNING).glob("rank-*.json"):
                with suppress(FileNotFoundError):
                    ranks.append(json.loads(path.read_bytes()))
            if sum(map(self._is_local, ranks)) >= expected or time.monotonic() - self._started > _START_SECONDS:
                return ranks
            time.sleep(0.05)

    def _is_local(self, rank: dict[str, Any]) -> bool:
        return bool(rank["host"] == self._own["host"])

    def _is_alive(self, rank: dict[str, Any]) -> bool:
        try:
            return not self._is_local(rank) or psutil.Process(rank["process"]).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False
