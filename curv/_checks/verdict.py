"""The verdict on a log folder: the checks' results for each optimizer, over all ranks."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from curv._checks.figures import latest_figures
from curv._checks.finding import Finding
from curv._checks.rate_advice import RateAdvice, advise
from curv._checks.registry import NAMES, Results, in_order, run_checks, run_rank_checks
from curv._checks.run_end import is_trial
from curv._files import replacing
from curv._logs.folders import optimizer_folder, rank_logs
from curv._logs.history import History, read_history
from curv._logs.tags import END, NOTES, START

FILE_NAME, FORMAT, VERSION = "verdict.json", "curv-verdict", 1
_FIELDS = "check", "step", "layer", "source", "title", "evidence", "advice", "rank"


@dataclass
class RunVerdict:
    """`history`, `steps` and `loss` are those of the lowest rank."""

    name: str
    folder: str  # relative to the log folder
    history: History
    steps: int
    loss: tuple[float, float] | None  # the first, and the median of the last few
    ranks: list[int]
    expected_ranks: int
    is_complete: bool  # False if a log of `curv run` lacks its last line, or steps that were not followed
    failure: str
    notes: list[str]
    findings: list[Finding]
    clean: list[str]
    not_checked: dict[str, str]
    ignored: list[str]
    is_trial: bool  # whether it is from `curv check`
    other_histories: Sequence[History] = ()  # of the script's other optimizers

    @classmethod
    def of(cls, logs: dict[int, Path], folder: str) -> "RunVerdict":
        histories = {rank: read_history(path) for rank, path in logs.items()}
        first, details = next(iter(histories.values())), [history.details for history in histories.values()]
        start, ends = details[0].get(START, {}), [each.get(END) for each in details]
        findings, clean, not_checked = _merged_results(histories, start.get("ignored", ()))
        failures = [(rank, end["failure"]) for rank, end in zip(logs, ends, strict=True) if end and end["failure"]]
        return cls(
            start.get("name", "an optimizer"),
            folder,
            first,
            ends[0]["steps"] if ends[0] else max((int(steps[-1]) + 1 for steps, _ in first.values()), default=0),
            _first_and_last_loss(first),
            list(logs),
            start.get("ranks", 1),
            all(end["complete"] if end else START not in each for end, each in zip(ends, details, strict=True))
            and bool(first),
            next((f"{failure} on rank {rank}" if len(logs) > 1 else failure for rank, failure in failures), ""),
            [note for each in details for note in each.get(NOTES, [])],
            findings,
            clean,
            not_checked,
            start.get("ignored", []),
            is_trial(first),
        )

    @property
    def is_whole(self) -> bool:
        """Whether the script ended well, and every rank's log has the whole run."""
        return self.is_complete and not self.failure and len(self.ranks) >= self.expected_ranks

    @cached_property
    def rate(self) -> RateAdvice:
        return advise(self.history, self.findings, self.other_histories)

    def to_json(self) -> dict[str, Any]:
        loss = self.loss and [value if math.isfinite(value) else str(value) for value in self.loss]
        return {
            "name": self.name,
            "folder": self.folder,
            "steps": self.steps,
            "loss": loss and {"first": loss[0], "last": loss[1]},
            "ranks": self.ranks,
            "complete": self.is_complete,
            "rate_factor": self.rate.factor,
            "rate": self.rate._asdict(),
            "findings": [{field: getattr(finding, field) for field in _FIELDS} for finding in self.findings],
            "clean": self.clean,
            "not_checked": self.not_checked,
            "ignored": self.ignored,
            "figures": {name: each._asdict() for name, each in latest_figures(self.history, self.findings).items()},
        }


@dataclass
class Verdict:
    """`failure` says how the script failed, as in "raised ValueError", or is empty. `exit_status` is `curv check`'s."""

    runs: list[RunVerdict]
    failure: str
    notes: list[str]
    exit_status: int | None = None

    @classmethod
    def of(cls, root: Path | None, failure: str, notes: list[str]) -> "Verdict":
        runs = [RunVerdict.of(logs, folder) for folder, logs in logs_by_optimizer(root).items()] if root else []
        for run in runs:
            run.other_histories = [other.history for other in runs if other is not run]
        failure = failure or next((run.failure for run in runs if run.failure), "")
        return cls(runs, failure, list(dict.fromkeys([*notes, *(note for run in runs for note in run.notes)])))

    @property
    def missing_ranks(self) -> list[int]:
        """The ranks that have no log at all."""
        expected = max((run.expected_ranks for run in self.runs), default=0)
        return sorted(set(range(expected)).difference(*(run.ranks for run in self.runs)))

    def save(self, folder: Path) -> None:
        content = {
            "format": FORMAT,
            "version": VERSION,
            "failure": self.failure or None,
            "exit_status": self.exit_status,
            "missing_ranks": self.missing_ranks,
            "notes": [f"curv {note}".encode(errors="replace").decode() for note in self.notes],
            "runs": [run.to_json() for run in self.runs],
        }
        with replacing(folder / FILE_NAME) as file:
            file.write(orjson.dumps(content, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def logs_by_optimizer(root: Path) -> dict[str, dict[int, Path]]:
    """For each optimizer's folder, relative to `root`, its logs by rank."""
    folders = takewhile(Path.is_dir, (optimizer_folder(root, number) for number in count(1)))
    return {str(folder.relative_to(root)): logs for folder in folders if (logs := rank_logs(folder))}


def _merged_results(histories: dict[int, History], ignored: Collection[str]) -> Results:
    """A check is clean only if it is clean on every rank."""
    results = {rank: run_checks(history, ignored) for rank, history in histories.items()}
    compared = run_rank_checks(histories, ignored)
    found: dict[str, dict[int, Finding]] = {}
    for rank, result in results.items():
        for finding in result.findings:
            found.setdefault(finding.check, {})[rank] = finding
    clean = set(NAMES).intersection(*(result.clean for result in results.values())).union(compared.clean)
    reasons = {name: why for each in (*reversed(results.values()), compared) for name, why in each.not_checked.items()}
    return Results(
        in_order([*(_earliest(by_rank, len(histories)) for by_rank in found.values()), *compared.findings]),
        [name for name in NAMES if name in clean],
        {name: reasons[name] for name in NAMES if name in reasons and name not in found},
    )


def _earliest(by_rank: dict[int, Finding], ranks: int) -> Finding:
    """The earliest of the ranks' findings. It names its rank, unless all ranks found it at the same step."""
    rank, finding = min(by_rank.items(), key=lambda item: item[1].step or 0)
    is_everywhere = len(by_rank) == ranks and all(each.step == finding.step for each in by_rank.values())
    return finding if is_everywhere else finding._replace(rank=rank)


def _first_and_last_loss(history: History) -> tuple[float, float] | None:
    if "train/loss" not in history:
        return None
    losses = history["train/loss"].values
    recent = losses[-max(1, min(len(losses) // 10, 10)) :]
    return float(losses[0]), float(np.median(recent[np.isfinite(recent)]) if np.isfinite(recent[-1]) else recent[-1])
