"""The log of one run on one rank. Each line goes to the system at once, so that it outlasts a kill."""

import time
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import torch.distributed as dist

from curv._logs.folders import optimizer_folder, rank_log
from curv._logs.jsonl import encode
from curv._logs.tags import START
from curv._record.settings import RunSettings


def rank_and_count(settings: RunSettings) -> tuple[int, int]:
    """Of the default process group, or else as the launcher said."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return settings.rank, settings.ranks


class LogFile:
    """One rank's log. It is created in the first optimizer folder in which this rank has no log yet."""

    def __init__(self, settings: RunSettings, name: str, note: Callable[[str], None]) -> None:
        rank, ranks = rank_and_count(settings)
        root = settings.claim()
        for number in count(1):
            (folder := optimizer_folder(root, number)).mkdir(exist_ok=True)
            try:
                self._file = rank_log(folder, rank).open("xb", buffering=0)
                break
            except FileExistsError:
                continue
        options = {"probes": settings.probes, "ignored": list(settings.ignored)}
        self._details: dict[str, Any] = {START: {"name": name, "rank": rank, "ranks": ranks, **options}}
        project = settings.wandb_project if number == 1 and rank == 0 else None  # two runs' tags would collide
        self._wandb = _Wandb(folder, project, note) if project else None

    def write(self, step: int, scalars: Mapping[str, float], details: Mapping[str, Any] | None = None) -> None:
        line = encode(step, now := time.time(), scalars, {**self._details, **details} if details else self._details)
        self._details = {}
        while line := line[self._file.write(line) :]:  # a full disk takes a part, and then raises
            pass
        if self._wandb and scalars:
            self._wandb.write(step, now, scalars)

    def close(self) -> None:
        self._file.close()
        if self._wandb:
            self._wandb.close()


class _Wandb:
    """In the script's process, because the values go into the script's own wandb run if it has one."""

    def __init__(self, folder: Path, project: str, note: Callable[[str], None]) -> None:
        from curv._logs.log_entry import Entry
        from curv._logs.run_log import tag_filter
        from curv._logs.to_wandb import WandbLogger

        logger, is_chosen = WandbLogger(folder, project, lambda text: note(f"found that {text}")), tag_filter()
        self.write = lambda step, now, scalars: logger.write(Entry(step, now, dict(scalars)).only(is_chosen))
        self.close = logger.close
