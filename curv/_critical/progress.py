"""The time limit and the progress bars of a call that reads a whole loader."""

import sys

from tqdm import tqdm

from curv._budget import Deadline


class Progress(Deadline):
    """A deadline that also makes progress bars. A bar shows after two seconds, in notebooks and log files too."""

    def __init__(self, seconds: float | None, quiet: bool, call: str = "critical_batch") -> None:
        super().__init__(seconds)
        self._quiet, self._call = quiet, call

    def bar(self, stage: str, examples: float | None) -> tqdm:
        return tqdm(
            desc=f"{self._call}, {stage}",
            total=examples,
            unit=" examples",
            delay=2,
            mininterval=0.2 if sys.stderr.isatty() else 5,
            leave=False,
            disable=self._quiet,
        )
