"""One run's logs: JSONL, TensorBoard and wandb."""

import operator
import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, SupportsFloat

from curv._errors import CurvError, InputError, file_errors
from curv._logs.glossary import SUMMARY
from curv._logs.jsonl import RESERVED, JsonlLogger
from curv._logs.log_entry import Entry, stored_tag, tagged_blocks
from curv._logs.tags import STEP_UNIT
from curv._report.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from curv._logs.pictures import SpectrumPictures

FLUSH_SECONDS = 2.0


class RunLog:
    """Write numbers, reports and figures to TensorBoard and `log.jsonl` in `logdir`, and to wandb if asked.

    An existing folder is appended to. Scalars are buffered, and written by the first call that comes two seconds
    or more after the last write, by `flush` or `close`, or at exit. A wandb failure gives a warning, and a disk
    failure raises `OSError`. In a distributed run, open it on one rank only.

    Args:
        wandb_project: also log to wandb: into the program's own run if it has one, or else a new run in this project.
        tags: globs such as `"total/*"`. TensorBoard and wandb then get only these tags and the summary tags.
            `log.jsonl` always gets all. The default is the comma-separated `CURV_TAGS` of the environment, or all.
        step_unit: what `step` counts if it is not steps, such as `"examples"`. The report labels its axes with it.

    >>> import curv, tempfile
    >>> with tempfile.TemporaryDirectory() as folder, curv.RunLog(folder) as log:
    ...     log.scalars(0, {"loss": 2.3})
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        *,
        wandb_project: str | None = None,
        tags: str | Iterable[str] | None = None,
        step_unit: str | None = None,
    ) -> None:
        self._first_details = {STEP_UNIT: str(step_unit)} if step_unit else {}
        self._is_chosen = tag_filter(tags)
        self._loggers = _Loggers(Path(logdir).expanduser().absolute(), wandb_project)
        self._written_at = time.monotonic()
        self._pictures: SpectrumPictures | None = None
        self._closer = weakref.finalize(self, self._loggers.close)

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
        self._add(entry)
        if time.monotonic() - self._written_at >= FLUSH_SECONDS:
            self.flush()

    def report(self, step: int, report: Report) -> None:
        """Log every block's statistics, the histograms of its spectra, and a picture of them; then flush."""
        from curv._logs.pictures import SpectrumPictures

        if not isinstance(report, Report):
            raise InputError(f"expected the report from curv.analyze, not a {type(report).__name__}")
        entry = self._entry(step)
        pictured = {}
        for (prefix, block), labelled in zip(tagged_blocks(report).items(), report._labelled(), strict=True):
            entry.add_block(prefix, block)
            if self._is_chosen is None or self._is_chosen(f"{prefix}/spectra"):
                pictured[f"{prefix}/spectra"] = labelled
        self._pictures = self._pictures or SpectrumPictures()
        entry.pictures = dict(zip(pictured, self._pictures.draw(list(pictured.values())), strict=True))
        self._add(entry)
        self.flush()

    def figure(self, step: int, tag: str, figure: "Figure") -> None:
        """Log a matplotlib figure as a picture, and flush. The figure stays open."""
        from curv._logs.pictures import figure_png

        entry = self._entry(step)
        entry.pictures[tag] = figure_png(figure)
        self._add(entry)
        self.flush()

    def flush(self) -> None:
        """Write everything logged so far to disk, so that it survives if the process is killed."""
        self._written_at = time.monotonic()
        self._loggers.flush()

    def close(self) -> None:
        """Flush, and finish the wandb run if this log started it. Closing twice is harmless."""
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

    def _add(self, entry: Entry) -> None:
        if entry.scalars and self._first_details:  # only entries with numbers get a line in log.jsonl
            entry.details, self._first_details = entry.details | self._first_details, {}
        self._loggers.add(entry, entry.only(self._is_chosen))


class _Loggers:
    """The three backends, and the entries not yet written. It is separate so that a finaliser can close it."""

    def __init__(self, folder: Path, wandb_project: str | None) -> None:
        from curv._logs.to_tensorboard import TensorBoardLogger
        from curv._logs.to_wandb import WandbLogger

        with file_errors(f"write logs in {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            self._jsonl, self._tensorboard = JsonlLogger(folder), TensorBoardLogger(folder)
        self._wandb = None if wandb_project is None else WandbLogger(folder, wandb_project)
        self._pending: list[tuple[Entry, Entry]] = []
        self._process = os.getpid()

    def add(self, whole: Entry, shown: Entry) -> None:
        self._pending.append((whole, shown))
        if self._wandb:  # not buffered: wandb has its own queue, and the user may finish the run at any time
            self._wandb.write(shown)

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            try:
                self._jsonl.write([whole for whole, _ in pending])
            finally:
                self._tensorboard.write([shown for _, shown in pending])

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked worker holds a copy of the pending entries
            return
        with ExitStack() as stack:
            if self._wandb:
                stack.callback(self._wandb.close)
            self.flush()


def tag_filter(tags: str | Iterable[str] | None = None) -> Callable[[str], bool] | None:
    """A predicate for the tags that match a glob, in either spelling, or are in the summary. None means all tags."""
    if tags is None:
        if not (listed := os.environ.get("CURV_TAGS")):  # lets users filter the logs that curv opens itself
            return None
        tags = [pattern.strip() for pattern in listed.split(",")]
    patterns = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"`tags` must be globs such as 'total/*', not {tags!r:.60}")

    @cache
    def is_chosen(tag: str) -> bool:
        spellings = tag, stored_tag(tag)
        return tag in SUMMARY or any(fnmatchcase(spelling, pattern) for spelling in spellings for pattern in patterns)

    return is_chosen
