"""One run's logs: JSONL, TensorBoard and wandb."""

import operator
import os
import time
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, SupportsFloat

from curv._errors import CurvError, InputError
from curv._logs.entry import Entry, tagged_blocks
from curv._logs.jsonl import RESERVED, JsonlLogger
from curv._report.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from curv._logs.pictures import SpectrumPictures

FLUSH_SECONDS = 2.0


class Logger(Protocol):
    def write(self, entries: list[Entry]) -> None: ...

    def close(self) -> None: ...


class RunLog:
    """Write numbers, reports and figures to TensorBoard and `log.jsonl` in `logdir`, and to wandb if asked.

    An existing folder is appended to. Scalars wait in memory until a call comes two seconds after the last
    write, or until `flush`, `close` or the program's end. A failure of wandb is a warning; one of the disk
    is an `OSError`. In a distributed run, open it on one rank only.

    >>> import curv, tempfile
    >>> with tempfile.TemporaryDirectory() as folder, curv.RunLog(folder) as log:
    ...     log.scalars(0, {"loss": 2.3})
    """

    def __init__(self, logdir: str | os.PathLike[str], *, wandb_project: str | None = None) -> None:
        from curv._logs.to_tensorboard import TensorBoardLogger
        from curv._logs.to_wandb import WandbLogger

        folder = Path(logdir).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._loggers: list[Logger] = [JsonlLogger(folder), TensorBoardLogger(folder)]
        except OSError as error:
            raise InputError(f"cannot write logs in {folder}: {error.strerror}") from error
        if wandb_project is not None:
            self._loggers.append(WandbLogger(folder, wandb_project))
        self._pending: list[Entry] = []
        self._written_at = time.monotonic()
        self._pictures: SpectrumPictures | None = None
        self._closer = weakref.finalize(self, _close, self._loggers, self._pending, os.getpid())

    def scalars(self, step: int, values: Mapping[str, SupportsFloat]) -> None:
        """Log numbers by tag. NaN and infinity are kept. It is cheap enough for every training step."""
        entry = self._entry(step)
        for tag, value in values.items():
            if not isinstance(tag, str) or tag in RESERVED:
                raise InputError(f"a tag must be text other than {', '.join(sorted(RESERVED))}; got {tag!r}")
            try:
                entry.scalars[tag] = float(value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"the value of {tag!r} is not one number: {error}") from error
        self._pending.append(entry)
        if time.monotonic() - self._written_at >= FLUSH_SECONDS:
            self.flush()

    def report(self, step: int, report: Report) -> None:
        """Log every block's statistics, the histograms of its spectra, and a picture of them; then flush."""
        from curv._logs.pictures import SpectrumPictures

        if not isinstance(report, Report):
            raise InputError(f"expected the report from curv.analyze, not a {type(report).__name__}")
        entry = self._entry(step)
        self._pictures = self._pictures or SpectrumPictures()
        blocks = report._labelled()
        for (prefix, block), picture in zip(tagged_blocks(report).items(), self._pictures.draw(blocks), strict=True):
            entry.add_block(prefix, block)
            entry.pictures[f"{prefix}/spectra"] = picture
        self._pending.append(entry)
        self.flush()

    def figure(self, step: int, tag: str, figure: "Figure") -> None:
        """Log a matplotlib figure as a picture, and flush. The figure stays open."""
        from curv._logs.pictures import figure_png

        entry = self._entry(step)
        entry.pictures[tag] = figure_png(figure)
        self._pending.append(entry)
        self.flush()

    def flush(self) -> None:
        """Write out all that was logged, so that it outlasts a kill."""
        self._written_at = time.monotonic()
        _write(self._loggers, self._pending)

    def close(self) -> None:
        """Flush, close the files and finish the wandb run. Closing twice is harmless."""
        self._closer()

    def __enter__(self) -> "RunLog":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _entry(self, step: int) -> Entry:
        if not self._closer.alive:
            raise CurvError("this RunLog is closed; open a new one on the same folder to append to it")
        try:
            return Entry(operator.index(step), time.time())
        except TypeError as error:
            raise InputError(f"the step must be an integer, not {step!r:.40}") from error


def _write(loggers: list[Logger], pending: list[Entry]) -> None:
    entries, pending[:] = pending[:], []
    if entries:
        with ExitStack() as stack:  # every logger gets its turn, even after one has failed
            for logger in reversed(loggers):
                stack.callback(logger.write, entries)


def _close(loggers: list[Logger], pending: list[Entry], owner: int) -> None:
    if os.getpid() != owner:  # a forked worker holds a copy of the pending entries
        return
    with ExitStack() as stack:
        for logger in loggers:
            stack.callback(logger.close)
        _write(loggers, pending)
