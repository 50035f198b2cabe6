"""The files through which the processes of one `curv check` agree on when to stop.

A process that trains has a `training` file, which it replaces by a `stopped` file once it has finished its logs. No
process is killed while another still trains: that one's next collective would raise, and run its `finally` blocks.
"""

import json
import os
from pathlib import Path

import psutil

from curv._files import replacing
from curv._record.settings import RUNNING, RunSettings


class StopFiles:
    """The files of one launched rank, whose script may train in several processes."""

    def __init__(self, settings: RunSettings) -> None:
        self._folder, self._rank = Path(settings.folder, RUNNING), settings.rank

    # For the script's processes

    def mark_training(self) -> None:
        self._own("training").touch()

    def propose_last_step(self, steps: int) -> None:
        (self._folder / f"limit-{steps}").touch()

    def proposed_steps(self) -> list[int]:
        return [int(path.name.removeprefix("limit-")) for path in self._folder.glob("limit-*")]

    def mark_stopped(self, notes: list[str]) -> None:
        self._write("stopped", "", notes)
        self._own("training").unlink(missing_ok=True)

    def mark_ended(self, failure: str, notes: list[str]) -> None:
        """The script has come to its own end."""
        self._write("ended", failure, notes)

    # For the command's process

    def is_any_training(self) -> bool:
        for path in self._folder.glob(f"training-{self._rank}-*"):
            if not _is_alive(int(path.name.rpartition("-")[2])):
                path.unlink(missing_ok=True)
        return any(self._folder.glob("training-*"))

    def has_stopped(self, on_any_rank: bool = False) -> bool:
        return any(self._folder.glob("stopped-*" if on_any_rank else f"stopped-{self._rank}-*"))

    def outcome(self) -> tuple[str, list[str]]:
        """How this rank's script failed, or "", and its notes that no log holds."""
        paths = (path for kind in ("ended", "stopped") for path in self._folder.glob(f"{kind}-{self._rank}-*"))
        reports = [json.loads(path.read_bytes()) for path in paths]
        failure = next((each["failure"] for each in reports if each["failure"]), "")
        return failure, [note for each in reports for note in each["notes"]]

    def _own(self, kind: str) -> Path:
        return self._folder / f"{kind}-{self._rank}-{os.getpid()}"

    def _write(self, kind: str, failure: str, notes: list[str]) -> None:
        with replacing(self._own(kind)) as file:
            file.write(json.dumps({"failure": failure, "notes": notes}).encode())


def _is_alive(process: int) -> bool:
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
