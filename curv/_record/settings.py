"""What `curv run` or `curv check` was asked for, and the folder that all processes of one launch agree on."""

import hashlib
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from curv._logs.folders import new_run_folder, rank_logs

RUNNING = ".running"  # a folder inside the log folder, while a launch uses it
# The variables that are the same on all ranks of a launch, and differ between most launches.
_LAUNCH_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID"),
)


class RunSettings(NamedTuple):
    """`folder` is the first choice: if another launch has it, this one takes `folder/run-2`, and so on.

    `launch` identifies the launch. `rank` and `ranks` are what the launcher told this process.
    `probes` is true under `curv check`, which stops after `steps` or `seconds`, where zero means no limit.
    `ignored` names the checks to leave out."""

    folder: str
    launch: str
    rank: int = 0
    ranks: int = 1
    wandb_project: str | None = None
    share: float = 0.0
    probes: bool = False
    steps: int = 0
    seconds: float = 0.0
    ignored: Sequence[str] = ()

    @classmethod
    def of(cls, name: str, logdir: Path | None, wandb_project: str | None, share: float) -> "RunSettings":
        """For the script `name`. The ranks find the same folder from their environment, without a collective."""
        rank, ranks = _launched_rank()
        launch = _launch_of_ranks() if ranks > 1 else secrets.token_hex(4)
        folder = logdir or new_run_folder(".", name)
        if ranks > 1 and not logdir:  # their clocks differ
            folder = folder.with_name(f"{name}-{launch}")
        return cls(str(folder.expanduser().absolute()), launch, rank, ranks, wandb_project, share)

    def claim(self, as_rank: bool = False) -> Path:
        """This launch's folder, made if need be. With `as_rank`, one that no process of this rank has had."""
        number = 1
        while not self._claims(folder := self._candidate(number), as_rank):
            number += 1
        return folder

    def claimed(self) -> Path | None:
        """This launch's folder, if one of its processes has claimed one."""
        candidates = [Path(self.folder), *Path(self.folder).glob("run-*")]
        return next((each for each in candidates if os.path.exists(each / RUNNING / self.launch)), None)

    def _candidate(self, number: int) -> Path:
        return Path(self.folder) if number == 1 else Path(self.folder, f"run-{number}")

    def _claims(self, folder: Path, as_rank: bool) -> bool:
        running = folder / RUNNING
        if not rank_logs(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                running.mkdir()
                (running / self.launch).touch()
        for _ in range(100):  # another process may be between those two lines
            if not running.is_dir() or any(running.iterdir()):
                break
            time.sleep(0.02)
        if not (running / self.launch).exists():
            return False
        try:
            if as_rank:
                (running / f"rank-{self.rank}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def _launched_rank() -> tuple[int, int]:
    for names in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        rank, ranks = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and ranks.isdecimal():
            return int(rank), int(ranks)
    return 0, 1


def _launch_of_ranks() -> str:
    values = [os.environ.get(name, "") for name in _LAUNCH_VARIABLES]
    if os.environ.get("GROUP_WORLD_SIZE") == "1":  # one torchrun, whose temporary folder is new for each launch
        values.append(os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))))
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]
