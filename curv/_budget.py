"""The memory and the time that one call may take."""

import math
import sys
import time
from collections.abc import Iterable, Iterator
from numbers import Real
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from curv._errors import InputError, MemoryLimitError, attempt
from curv._options import bound

T = TypeVar("T")

_UNLIMITED = 2**62  # stands for infinity, as plans round to whole examples
_ALWAYS_FITS = 2**26  # bytes; asking the system takes longer than a call this small
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For versions 2 and 1: the files with the limit and the usage, and the prefix of the statistics that include children.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _cgroup_room() -> Iterator[int]:
    """The bytes left in this process's cgroup and in each above it. Cached files count as free."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, usage, prefix = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / group for group in (own, *own.parents)):
            with attempt():  # a container shows only its own group; the limit may be "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":  # a job scheduler or a container may allow less than the machine has
        process = psutil.Process()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free.append(cap - process.memory_info().vms)
        free += _cgroup_room()
    return min(free)


def _readable(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


class Budget:
    """The bytes that one call may allocate: `limit`, or half of what is free."""

    def __init__(self, limit: float | None, device: torch.device) -> None:
        if limit is not None and not (isinstance(limit, Real) and limit > 0):
            raise InputError(f"memory_limit must be a positive number of bytes, not {limit!r}.")
        self._limit: float | None = None if limit is None else min(bound("memory_limit", limit), _UNLIMITED)
        self._device = device

    @property
    def limit(self) -> float:
        if self._limit is None:
            self._limit = _free_bytes(self._device) / 2
        return self._limit

    def fits(self, size: float) -> bool:
        return (self._limit is None and size <= _ALWAYS_FITS) or size <= self.limit

    def require(self, size: float, what: str, remedy: str) -> None:
        """Raise `MemoryLimitError` unless `size` bytes fit. `what` and `remedy` go into its message."""
        if not self.fits(size):
            raise MemoryLimitError(
                f"{what} would need about {_readable(size)} of memory, and the limit is "
                f"{_readable(self.limit)}. {remedy}, or raise `memory_limit`."
            )


class OutOfTime(Exception):
    """Ends the work of a call whose deadline has passed. It never reaches the user."""


class Deadline:
    """A time limit of `seconds`, counted from when it is made. None is no limit."""

    def __init__(self, seconds: float | None) -> None:
        self._start, self.seconds = time.monotonic(), math.inf if seconds is None else bound("seconds", seconds)

    @property
    def is_set(self) -> bool:
        return self.seconds < math.inf

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def has_used(self, share: float = 1) -> bool:
        return self.is_set and self.elapsed >= share * self.seconds

    def check(self) -> None:
        if self.has_used():
            raise OutOfTime

    def checking(self, items: Iterable[T]) -> Iterator[T]:
        """Yield the items, and raise `OutOfTime` once the time is up."""
        for item in items:
            self.check()
            yield item
