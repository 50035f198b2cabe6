"""A barrier with a long timeout, at which the other ranks wait while rank 0 analyzes a probe."""

from datetime import timedelta

import torch.distributed as dist

from curv._distributed import Ranks

_TIMEOUT = timedelta(days=1)  # a rank that dies ends the wait at once, by closing its connections


class LongBarrier:
    """It has its own gloo group: waiting in the next all-reduce would exceed the training's timeout."""

    def __init__(self, ranks: Ranks, needed: bool) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT) if needed and ranks.count > 1 else None

    def wait(self) -> None:
        if self._group is not None:
            dist.barrier(self._group)

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)
