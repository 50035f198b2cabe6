"""Refusing work that cannot fit, before it allocates."""

import sys
from pathlib import Path

import psutil
import torch

from curv._errors import InputError, MemoryLimitError

_ALWAYS_FITS = 2**26  # asking the system costs more than a job this small
_CGROUP = Path("/sys/fs/cgroup")


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":  # a job scheduler or a container may allow less than the machine has
        process = psutil.Process()
        used = process.memory_info()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free.append(cap - used.vms)
        for path in (_CGROUP / "memory.max", _CGROUP / "memory/memory.limit_in_bytes"):
            if path.exists() and (text := path.read_text().strip()).isdigit():
                free.append(int(text) - used.rss)
    return min(free)


def _readable(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


class Budget:
    """The bytes that one call may allocate: `limit`, or half of what is free."""

    def __init__(self, limit: float | None, device: torch.device) -> None:
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise InputError(f"memory_limit must be a positive number of bytes, not {limit!r}.")
        self._limit, self._device = limit, device

    @property
    def limit(self) -> float:
        if self._limit is None:
            self._limit = _free_bytes(self._device) / 2
        return self._limit

    def fits(self, size: float) -> bool:
        return (self._limit is None and size <= _ALWAYS_FITS) or size <= self.limit

    def require(self, size: float, what: str, remedy: str) -> None:
        if not self.fits(size):
            raise MemoryLimitError(
                f"{what} would need about {_readable(size)} of memory, and the limit is "
                f"{_readable(self.limit)}. {remedy}, or raise `memory_limit`."
            )
