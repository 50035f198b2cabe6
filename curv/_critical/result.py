"""The result of `critical_batch`, and its printed form."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from curv._critical.variance_ratio import examples_to_resolve
from curv._html import html_table
from curv._stats.estimate import Estimate, columns_of, rounded

if TYPE_CHECKING:
    import pandas as pd

_PRINTED_PARAMETERS = 24
_TUNE = (
    "This describes one step at the present weights. A whole run often gains from a batch several times larger: "
    "`curv.tune` finds the size to use by training, with the learning rate for it."
)
SORTED = "Neighbouring examples are alike, so the data looks sorted. Shuffle it: these estimates assume that."
SKETCHED = "To fit in memory, the intervals of `simple` come from sketches; its values do not."

Ratios = tuple[Estimate, Mapping[str, Estimate]]  # of all parameters together, and of each


class ParameterSizes(NamedTuple):
    simple: Estimate
    noise: Estimate


@dataclass(frozen=True, repr=False)
class BatchSizes:
    """Critical batch sizes, in examples: `simple` and `noise` for the chosen parameters together, and in
    `per_parameter[name]` for each alone. They come from `examples` examples, of which the first
    `curvature_examples` gave H. `notes` lists the approximations and caveats."""

    simple: Estimate
    noise: Estimate
    per_parameter: Mapping[str, ParameterSizes]
    examples: int
    curvature_examples: int
    dataset_size: int | None
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        rows, notes = self._rows(), list(self.notes)
        if len(self.per_parameter) > _PRINTED_PARAMETERS:
            rows = rows[:2]
            notes.append(f"`per_parameter` has both sizes for each of {len(self.per_parameter)} parameters.")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = "\n".join([self._title(), *("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])
        advice, remarks = ("\n".join(textwrap.fill(text, 100) for text in part) for part in (self._summary(), notes))
        return "\n\n".join(filter(None, [advice, table, remarks]))

    def _repr_html_(self) -> str:
        def paragraphs(*texts: str) -> str:
            return "".join(f"<p>{escape(text)}</p>" for text in texts)

        header, *rows = self._rows()
        return paragraphs(*self._summary(), self._title()) + html_table(header, rows) + paragraphs(*self.notes)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each parameter, then `total`, with `simple`, `noise` and the ends of their intervals."""
        import pandas as pd

        rows = [columns_of(simple=simple, noise=noise) for simple, noise in self.per_parameter.values()]
        rows.append(columns_of(simple=self.simple, noise=self.noise))
        return pd.DataFrame(rows, pd.Index([*self.per_parameter, "total"], name="parameter"))

    def _title(self) -> str:
        return f"Critical batch size for one step, from {self.examples:,} examples"

    def _rows(self) -> list[list[str]]:
        """The table, without a column for `noise` if there is none."""
        names = ["simple"] if math.isnan(self.noise.value) else ["noise", "simple"]
        rows = [("all together", self), *self.per_parameter.items()]
        return [["", *names], *([label, *(str(getattr(sizes, name)) for name in names)] for label, sizes in rows)]

    def _summary(self) -> list[str]:
        """The paragraphs above the table: the estimate, its limits, and what could not be estimated."""
        missing = []
        if math.isnan(self.noise.value):
            missing.append(f"`noise` is undefined: {self.noise.reason.rstrip('.')}.")
        elif not self.noise.resolved:
            missing.append(self._why_unresolved("noise", self.noise, self.examples - self.curvature_examples))
        if self.noise.resolved:
            return [self._headline(self.noise.value), _TUNE]
        if self.simple.resolved and not self.noise.low > self.simple.value:  # else that bound says more
            answer = f"{self._headline(self.simple.value)} Going by `simple`, this ignores curvature."
            return [answer, _TUNE, *missing]
        if math.isnan(self.noise.value) and not math.isnan(self.simple.value):
            missing.insert(0, self._why_unresolved("simple", self.simple, self.examples))
        return [*missing, _TUNE]

    def _headline(self, critical: float) -> str:
        if self.dataset_size is not None and critical >= self.dataset_size:
            return f"The critical batch size for one step is over the {self.dataset_size:,} examples of the data set."
        return (
            f"The critical batch size for one step is about {rounded(critical)}. At its best learning rate, "
            "a step with a batch of that size gains half as much as one with an unlimited batch."
        )

    def _why_unresolved(self, name: str, estimate: Estimate, used: int) -> str:
        if math.isnan(estimate.low):
            return f"`{name}` has no interval: {estimate.reason}. Pass more data."
        text = f"`{name}` is not resolved: the mean gradient cannot be told from zero."
        if estimate.low >= 1:
            text = f"Batches of up to {rounded(estimate.low)} are below the critical size. {text}"
        more = int(float(f"{max(examples_to_resolve(estimate, used) - used, 100):.2g}"))
        if self.dataset_size is not None:
            more = min(more, self.dataset_size - self.examples)
        return f"{text} Try about {more:,} more examples." if more else f"{text} There are no more examples."


def batch_sizes(
    simple: Ratios,
    noise: Ratios,
    examples: int,
    of_curvature: int,
    dataset_size: int | None,
    notes: Mapping[str, object],
) -> BatchSizes:
    """A parameter without a `noise` of its own gets the total's. `notes` maps each note to whether it applies."""
    each = {name: ParameterSizes(estimate, noise[1].get(name, noise[0])) for name, estimate in simple[1].items()}
    return BatchSizes(simple[0], noise[0], each, examples, of_curvature, dataset_size, tuple(filter(notes.get, notes)))
