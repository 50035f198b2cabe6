"""The result of `critical_batch`, and what it means in plain words."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from curv._critical.variance_ratio import examples_to_resolve
from curv._html import html_table
from curv._stats.estimate import Estimate, rounded

_PRINTED_PARAMETERS = 24


class ParameterSizes(NamedTuple):
    simple: Estimate
    noise: Estimate


@dataclass(frozen=True, repr=False)
class BatchSizes:
    """Critical batch sizes, in examples: `simple` and `noise` for the chosen parameters together, and in
    `per_parameter[name]` for each alone. They come from `examples` examples, of which the first
    `curvature_examples` gave H. `notes` names each approximation and each doubt."""

    simple: Estimate
    noise: Estimate
    per_parameter: Mapping[str, ParameterSizes]
    examples: int
    curvature_examples: int
    dataset_size: int | None
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        rows = self._rows()
        paragraphs = [*self._advice(), *self.notes]
        if len(self.per_parameter) > _PRINTED_PARAMETERS:
            rows = rows[:2]
            paragraphs.append(f"`per_parameter` has both sizes for each of {len(self.per_parameter)} parameters.")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self._title(), *lines, "", *(textwrap.fill(text, 100) for text in paragraphs)])

    def _repr_html_(self) -> str:
        header, *rows = self._rows()
        paragraphs = (self._title(), *self._advice(), *self.notes)
        return "".join(f"<p>{escape(text)}</p>" for text in paragraphs) + html_table(header, rows)

    def _title(self) -> str:
        return f"Critical batch size, from {self.examples:,} examples"

    def _rows(self) -> list[list[str]]:
        def cell(estimate: Estimate) -> str:
            return "undefined" if math.isnan(estimate.value) and len(estimate.reason) > 40 else str(estimate)

        rows = [("all together", ParameterSizes(self.simple, self.noise)), *self.per_parameter.items()]
        return [["", "noise", "simple"], *([name, cell(sizes.noise), cell(sizes.simple)] for name, sizes in rows)]

    def _advice(self) -> list[str]:
        if self.noise.resolved:
            return [self._recommendation(self.noise.value)]
        if math.isnan(self.noise.value):
            lines = [f"`noise` is undefined: {self.noise.reason.rstrip('.')}."]
        else:
            lines = [self._shortfall("noise", self.noise, self.examples - self.curvature_examples)]
        if self.simple.resolved:
            lines.append(f"Going by `simple`, which ignores curvature: {self._recommendation(self.simple.value)}")
        elif math.isnan(self.noise.value) and not math.isnan(self.simple.value):
            lines.append(self._shortfall("simple", self.simple, self.examples))
        return lines

    def _recommendation(self, critical: float) -> str:
        if self.dataset_size is not None and critical >= self.dataset_size:
            return f"Use all {self.dataset_size:,} examples in each batch: noise dominates any smaller one."
        size = 2 ** round(math.log2(max(critical, 1)))
        if self.dataset_size is not None:
            size = min(size, self.dataset_size)
        steps = (1 + critical / (2 * size)) / (1 + critical / size)
        return (
            f"Use a batch size of about {size:,}. At its best learning rate, a step then gains "
            f"{1 / (1 + critical / size):.0%} of what an unlimited batch would. Doubling it to {2 * size:,} would "
            f"take {1 - steps:.0%} fewer steps, and {2 * steps - 1:.0%} more examples in all. "
            "This holds for the present weights: the size usually grows as the loss falls."
        )

    def _shortfall(self, name: str, estimate: Estimate, used: int) -> str:
        text = f"`{name}` is not resolved: the mean gradient cannot be told from zero."
        if estimate.low >= 1:
            text += f" Batches of up to {rounded(estimate.low)} are below the critical size."
        more = int(float(f"{max(examples_to_resolve(estimate, used) - used, 100):.2g}"))
        if self.dataset_size is not None:
            more = min(more, self.dataset_size - self.examples)
        return f"{text} Try about {more:,} more examples." if more else f"{text} There are no more examples."
