"""The result of `tune`: its numbers, its printed form and its file."""

import json
import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curv._errors import InputError, from_signal_handler
from curv._files import check_version, replacing
from curv._html import html_table
from curv._stats.estimate import Estimate, rounded
from curv._tune.panels import TuningPanel, costs_panel, losses_panel, rates_panel
from curv._tune.records import Branch, Cost

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FORMAT, VERSION = "curv-tuning", 2
_SCHEDULES = {"constant": "at a constant rate", "linear": "with a linear decay", "cosine": "with a cosine decay"}
NOT_ASKED = "`sizes` names no other size"
_AVERAGED = (
    "These rates are from a file of version 1: constant ones, judged at a running average of the weights. "
    "For the last weights they are about twice too high. Tune again."
)


@dataclass(frozen=True, repr=False)
class Tuning:
    """The `batch_size` and the peak `learning_rate` for your run on this device, and the evidence.

    Your run is `horizon` steps of `schedule` at `own_batch_size`. `learning_rate` is NaN if the branches made too
    little progress. `rate_kind` is "peak", or "averaged" for a file of version 1, whose constant rates were judged at
    averaged weights. `critical` is B in `steps = S_min (1 + B / size)`. `sizes` has a cost for each size that was
    tried. `level` is the least loss that the `branches` at your size reached in `steps`. Together the branches trained
    on `examples`, in `seconds`. `notes` lists the caveats.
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
    schedule: str = "constant"
    rate_kind: str = "peak"

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["\n".join("   ".join(map(str.rjust, row, widths)) for row in rows)] if len(self.sizes) > 1 else []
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
        return [self._advice(), *self._evidence()]

    def _advice(self) -> str:
        costs = {cost.batch_size: cost for cost in self.sizes}
        schedule = _SCHEDULES.get(self.schedule, "with your schedule")
        rate = f"{'' if self.schedule == 'constant' else 'peak '}learning rate {self.learning_rate:.2g}"
        if self.batch_size == self.own_batch_size:
            return (
                f"Use {rate} (now {self.own_learning_rate:.2g}), for {self.horizon:,} steps {schedule} at your batch "
                f"size of {self.batch_size:,}."
            )
        advised, own = costs[self.batch_size], costs[self.own_batch_size]
        return (
            f"Use batch size {self.batch_size:,} with {rate}, for {advised.steps:,.0f} steps {schedule}. "
            f"On this device that takes {advised.seconds / own.seconds:.0%} of the time of your {self.horizon:,} steps "
            f"at batch size {own.batch_size:,}, where the best rate is {own.learning_rate:.2g} "
            f"(now {self.own_learning_rate:.2g})."
        )

    def _evidence(self) -> Iterator[str]:
        if self.rate_kind == "averaged":
            yield _AVERAGED
        start = self.branches[0].losses[0] if self.branches else math.nan
        fall = f"from {start:.4g} to {self.level:.4g}"
        yield f"In {self.steps:,} steps at your size, the best branch took the loss {fall}."
        if not math.isnan(self.critical.value):
            yield f"Critical batch size: {self.critical}, as B in steps = S_min (1 + B / size)."
        elif self.critical.reason != NOT_ASKED:
            yield f"The critical batch size is unknown: {self.critical.reason}."

    def _rows(self) -> list[list[str]]:
        rows = [["batch size", "best rate", "steps", "examples", "seconds", "passes a step"]]
        for cost in self.sizes:
            totals = map(rounded, (cost.steps, cost.examples, cost.seconds))
            rows.append([f"{cost.batch_size:,}", f"{cost.learning_rate:.2g}", *totals, str(cost.passes)])
        return rows

    def _footnotes(self) -> list[str]:
        diverged = sum(branch.diverged for branch in self.branches)
        scope = f"Each row gets as far as {self.horizon:,} steps at batch size {self.own_batch_size:,}. "
        count = f"{len(self.branches)} branch{'' if len(self.branches) == 1 else 'es'}"
        effort = f"{count} ({diverged} diverged) trained on {self.examples:,} examples"
        return [f"{scope if len(self.sizes) > 1 else ''}{effort} in {rounded(self.seconds)} s.", *self.notes]

    def plot(self) -> "Figure":
        """A matplotlib figure: the branches' losses and, if sizes were compared, their rates and costs."""
        from curv._tune.figure import tuning_figure

        return tuning_figure(self._headline()[0], panels_of(self))

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each batch size, with a column for each field of its cost."""
        import pandas as pd

        columns = [*(field.name for field in fields(Cost)), "examples"]
        rows = [[getattr(cost, column) for column in columns] for cost in self.sizes]
        return pd.DataFrame(rows, columns=columns).set_index("batch_size")

    def save(self, path: str | PathLike[str]) -> None:
        """Write JSON that `curv.load_tuning` reads."""
        content = {"format": FORMAT, "version": VERSION, **_plain(asdict(self))}
        with replacing(Path(path)) as file:
            file.write(f"{json.dumps(content, allow_nan=False)}\n".encode())


def panels_of(tuning: Tuning) -> list[TuningPanel]:
    """The figure of a result: the losses and, if sizes were compared, their rates and costs."""
    own = [branch for branch in tuning.branches if branch.batch_size == tuning.own_batch_size]
    rate = next((cost.learning_rate for cost in tuning.sizes if cost.batch_size == tuning.own_batch_size), math.nan)
    if len(own) == len(tuning.branches):
        return [losses_panel(own, rate)]
    return [
        losses_panel(own, rate),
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
        if saved["version"] == 1:
            saved |= {"schedule": "constant", "rate_kind": "averaged"}
            saved["branches"] = [{**one, "decayed": False} for one in saved["branches"]]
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
