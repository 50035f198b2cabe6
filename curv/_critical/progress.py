"""How far `critical_batch` has come, in examples and in its time."""

import math
import sys
from time import monotonic

from tqdm import tqdm


class Progress:
    """The time runs from when it is made. A bar shows after two seconds, in notebooks and log files too."""

    def __init__(self, seconds: float | None, quiet: bool) -> None:
        self.timed, self._quiet = seconds is not None, quiet
        self._start, self._seconds = monotonic(), math.inf if seconds is None else seconds

    def has_used(self, share: float = 1) -> bool:
        return monotonic() - self._start >= share * self._seconds

    def bar(self, stage: str, examples: float | None) -> tqdm:
        return tqdm(
            desc=f"critical_batch, {stage}",
            total=examples,
            unit=" examples",
            delay=2,
            mininterval=0.2 if sys.stderr.isatty() else 5,
            leave=False,
            disable=self._quiet,
        )
