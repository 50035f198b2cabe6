"""The result of `tune`: its numbers, its printed form and its file."""

import json
import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curv._errors import InputError, from_signal_handler
from curv._files import check_version, replacing
from curv._html import html_table
from curv._stats.estimate import Estimate, rounded
from curv._tune.panels import TuningPanel, branches_panel, costs_panel, rates_panel
from curv._tune.records import Branch, Cost

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT, VERSION = "curv-tuning", 1


@dataclass(frozen=True, repr=False)
class Tuning:
    """The `batch_size` and `learning_rate` that lower the loss fastest on this device, and the evidence.

    `critical` is B in `steps = S_min (1 + B / size)`, for a run of `horizon` steps at `own_batch_size`.
    `sizes` has a cost for each size that was tried. `level` is the target loss of the `branches`: the lowest that
    your own size reached in `steps`. Together they trained on `examples`, in `seconds`. `notes` lists the caveats.
    `learning_rate` is NaN if no branch made progress.
    """

    batch_size: int
    learning_rate: float
    critical: Estimate
    sizes: tuple[Cost, ...]
    own_batch_size: int
    own_learning_rate: float
    steps: int
    horizon: int
    level: float
    branches: tuple[Branch, ...]
    examples: int
    seconds: float
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["\n".join("   ".join(map(str.rjust, row, widths)) for row in rows)] if self.sizes else []
        verdict = "\n".join(textwrap.fill(text, 100) for text in self._headline())
        return "\n\n".join([verdict, *table, "\n".join(textwrap.fill(text, 100) for text in self._footnotes())])

    def _repr_html_(self) -> str:
        def paragraphs(texts: list[str]) -> str:
            return "".join(f"<p>{escape(text)}</p>" for text in texts)

        header, *rows = self._rows()
        return paragraphs(self._headline()) + (html_table(header, rows) if rows else "") + paragraphs(self._footnotes())

    def _headline(self) -> list[str]:
        if math.isnan(self.learning_rate):
            return [f"No advice: {self.critical.reason}."]
        advice = f"Use batch size {self.batch_size:,} with learning rate {self.learning_rate:.2g}"
        advice += f" (now {self.own_batch_size:,} and {self.own_learning_rate:.2g})."
        seconds = {cost.batch_size: cost.seconds for cost in self.sizes}
        if self.batch_size != self.own_batch_size:
            share = seconds[self.batch_size] / seconds[self.own_batch_size]
            advice += f" On this device that takes {share:.0%} of the time of your size at its best rate."
        if math.isnan(self.critical.value):
            return [advice, f"The critical batch size is unknown: {self.critical.reason}."]
        return [advice, f"Critical batch size: {self.critical}, as B in steps = S_min (1 + B / size)."]

    def _rows(self) -> list[list[str]]:
        rows = [["batch size", "best rate", "steps", "examples", "seconds", "passes a step"]]
        for cost in self.sizes:
            totals = map(rounded, (cost.steps, cost.examples, cost.seconds))
            rows.append([f"{cost.batch_size:,}", f"{cost.learning_rate:.2g}", *totals, str(cost.passes)])
        return rows

    def _footnotes(self) -> list[str]:
        diverged = sum(branch.diverged for branch in self.branches)
        scope = f"Each row gets as far as {self.horizon:,} steps at batch size {self.own_batch_size:,}. "
        effort = f"{len(self.branches)} branches ({diverged} diverged) trained on {self.examples:,} examples"
        return [f"{scope if self.sizes else ''}{effort} in {rounded(self.seconds)} s.", *self.notes]

    def plot(self) -> "Figure":
        """A matplotlib figure: the branches, the best rates, and the cost of each size."""
        from curv._tune.figure import tuning_figure

        return tuning_figure(self._headline()[0], panels_of(self))

    def save(self, path: str | PathLike[str]) -> None:
        """Write JSON that `curv.load_tuning` reads."""
        content = {"format": FORMAT, "version": VERSION, **_plain(asdict(self))}
        with replacing(Path(path)) as file:
            file.write(f"{json.dumps(content, allow_nan=False)}\n".encode())


def panels_of(tuning: Tuning) -> list[TuningPanel]:
    """The figure of a result: the branches, the rates and the costs."""
    return [
        branches_panel(tuning.branches, tuning.level),
        rates_panel(tuning.branches, tuning.sizes, tuning.batch_size, tuning.learning_rate),
        costs_panel(tuning.sizes, tuning.critical, tuning.horizon),
    ]


def _plain(value: Any) -> Any:
    """`value` with "nan" and "inf" as strings, since JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _record(kind: type, saved: dict[str, Any], **parts: Any) -> Any:
    """The dataclass `kind`, from `parts` and the plain fields in `saved`."""
    plain = {name: convert(saved[name]) for name, convert in kind.__annotations__.items() if name not in parts}
    return kind(**plain, **parts)


def load_tuning(path: str | PathLike[str]) -> Tuning:
    """The result of `tune` that was written by its `save`."""
    with _read_as_tuning(path):
        saved = json.loads(Path(path).read_bytes())
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise ValueError(f'it lacks "format": "{FORMAT}"')
    check_version(saved.get("version"), VERSION, path)
    with _read_as_tuning(path):
        branches = (
            _record(Branch, one, steps=tuple(map(int, one["steps"])), losses=tuple(map(float, one["losses"])))
            for one in saved["branches"]
        )
        return _record(
            Tuning,
            saved,
            critical=_record(Estimate, saved["critical"]),
            sizes=tuple(_record(Cost, cost) for cost in saved["sizes"]),
            branches=tuple(branches),
            notes=tuple(map(str, saved["notes"])),
        )


@contextmanager
def _read_as_tuning(path: str | PathLike[str]) -> Iterator[None]:
    """Turn the errors that wrong content causes into one that names the file."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        if from_signal_handler(error):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a saved result of `curv.tune`, or is damaged: {cause}.") from error
