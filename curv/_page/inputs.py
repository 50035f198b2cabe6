"""Finds and reads the logs, saved reports and saved tunings that the page shows."""

import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from curv._checks import Finding
from curv._checks.figures import blow_up_step
from curv._checks.verdict import RunVerdict, Verdict, logs_by_optimizer
from curv._errors import InputError
from curv._logs.folders import FILE_NAME
from curv._logs.history import History, Series
from curv._logs.log_entry import Entry, tagged_blocks
from curv._logs.tags import STEP_UNIT
from curv._page.style import run_colour
from curv._report.report import Report, load_report
from curv._tune.result import Tuning, load_tuning


@dataclass
class PageRun:
    """One run on the page: a log, or a saved `report` converted to a log with one step."""

    name: str
    index: int  # its place on the page, which gives its colour
    history: History
    verdict: RunVerdict | None = None
    report: Report | None = None

    @property
    def findings(self) -> list[Finding]:
        return self.verdict.findings if self.verdict else []

    @property
    def colour(self) -> str:
        return run_colour(self.index)

    @property
    def unit(self) -> str:
        """What the log's steps count."""
        return str(self.history.details.get(STEP_UNIT, "steps"))

    def position(self, step: int) -> str:
        return f"step {step:,}" if self.unit == "steps" else f"{step:,} {self.unit}"

    def when(self, step: int) -> str:
        return f"at {self.position(step)}"

    @cached_property
    def last_step(self) -> int:
        return int(max((steps[-1] for steps, _ in self.history.values()), default=0))

    @cached_property
    def blow_up_step(self) -> float:
        return blow_up_step(self.history, self.findings)

    @property
    def marked_steps(self) -> list[int]:
        return [finding.step for finding in self.findings if finding.step is not None]


def read_sources(sources: Sequence[Path]) -> tuple[list[PageRun], dict[str, Tuning]]:
    """Read each file, and each log in or under each folder. Returns the runs, and the tunings by name."""
    files = list(dict.fromkeys(file for source in sources for file in _files(source)))
    if not files:
        raise InputError("name at least one log folder or saved result")
    runs: list[PageRun] = []
    tunings, verdict_on = {}, cache(lambda root: Verdict.of(root, "", []))
    for file, name in zip(files, _names(files), strict=True):
        if isinstance(read := _read(file, name, len(runs), verdict_on), PageRun):
            runs.append(read)
        else:
            tunings[name] = read
    return runs, tunings


def runs_in(verdict: Verdict, folder: Path) -> list[PageRun]:
    """The runs in this folder's verdict. Each is marked with the script's failure, if there was one."""
    names = _names([folder / run.folder / FILE_NAME for run in verdict.runs])
    failed = (replace(run, failure=verdict.failure) for run in verdict.runs)
    return [PageRun(names[index], index, run.history, run) for index, run in enumerate(failed)]


def _files(source: Path) -> list[Path]:
    path = Path(os.path.abspath(source.expanduser()))
    if not path.exists():
        raise InputError(f"{source} does not exist")
    if not path.is_dir():
        return [path]
    if logs := sorted(path.rglob(FILE_NAME), key=lambda log: log.parent):
        return logs
    raise InputError(f"there is no {FILE_NAME} in or under {source}; name a log folder, or a saved result's file")


def _names(files: list[Path]) -> list[str]:
    """Display names: each path relative to their common parent. A log is named after its folder."""
    paths = [file.parent if file.name == FILE_NAME else file for file in files]
    above = os.path.commonpath([path.parent for path in paths])
    return [os.path.relpath(path, above).encode(errors="replace").decode() for path in paths]


def _read(file: Path, name: str, index: int, verdict_on: Callable[[Path], Verdict]) -> PageRun | Tuning:
    if file.suffix == ".jsonl":
        verdict = _of_folder(file.parent, verdict_on) if file.name == FILE_NAME else RunVerdict.of({0: file}, ".")
        return PageRun(name, index, verdict.history, verdict)
    if file.suffix == ".npz" or zipfile.is_zipfile(file):
        report = load_report(file)
        return PageRun(name, index, _as_history(report), report=report)
    if file.suffix == ".json":
        return load_tuning(file)
    try:
        return load_tuning(file)  # `save` takes any name
    except InputError as error:
        raise InputError(f"{file} is not a log, a saved report or a saved result of curv.tune") from error


def _of_folder(folder: Path, verdict_on: Callable[[Path], Verdict]) -> RunVerdict:
    """This folder's part of the verdict on all of its script's optimizers, whose advice depends on each other."""
    root = folder.parent if folder.name in logs_by_optimizer(folder.parent) else folder
    verdict = verdict_on(root)
    return next(replace(run, failure=verdict.failure) for run in verdict.runs if root / run.folder == folder)


def _as_history(report: Report) -> History:
    entry = Entry(step=0, time=0.0)
    for prefix, block in tagged_blocks(report).items():
        entry.add_block(prefix, block)
    history = History({tag: Series(np.zeros(1, np.int64), np.array([value])) for tag, value in entry.scalars.items()})
    history.details = entry.details
    history.details_by_step = {tag: {0: value} for tag, value in entry.details.items()}
    return history
