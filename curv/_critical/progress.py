"""The time limit and the progress bars of `critical_batch`."""

import sys

from tqdm import tqdm

from curv._budget import Deadline


class Progress(Deadline):
    """A deadline that also makes progress bars. A bar shows after two seconds, in notebooks and log files too."""

    def __init__(self, seconds: float | None, quiet: bool) -> None:
        super().__init__(seconds)
        self._quiet = quiet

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
