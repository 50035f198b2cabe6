"""The result of `compare_gradients`, and its printed form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING

from curv._dataset.gradient_moments import Comparison, table_rows
from curv._dataset.printing import Blocks, as_html, as_text
from curv._stats.estimate import Estimate, rounded

if TYPE_CHECKING:
    import pandas as pd

_PRINTED_PAIRS = 15


@dataclass(frozen=True, repr=False)
class GradientComparison:
    """How the gradients of several sources, or terms of a loss, relate. The first three are for all parameters.

    Attributes:
        cosine: By `[a, b]`: the cosine of the two mean gradients. Below zero, a step on one raises the other's loss.
        norm: By name: the norm of the mean gradient.
        variance: By name: tr Σ, the total variance of one example's gradient.
        per_parameter: By the parameter's name: its own `cosine`, `norm` and `variance`.
        examples: By name: how many were read.
        by_term: Whether terms of one loss were compared.
        notes: The caveats.
    """

    cosine: Mapping[tuple[str, str], Estimate]
    norm: Mapping[str, Estimate]
    variance: Mapping[str, Estimate]
    per_parameter: Mapping[str, Comparison]
    examples: Mapping[str, int]
    by_term: bool
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_html_(self) -> str:
        return as_html(self._blocks())

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each parameter, then `total`, and each source. The columns are as in `Comparison.to_pandas`."""
        import pandas as pd

        total = Comparison(dict(self.cosine), dict(self.norm), dict(self.variance))
        blocks = *self.per_parameter.items(), ("total", total)
        rows = [{"parameter": parameter} | row for parameter, block in blocks for row in table_rows(block)]
        return pd.DataFrame(rows).set_index(["parameter", "source"])

    def _blocks(self) -> Blocks:
        kind = "term" if self.by_term else "source"
        sizes = [
            [str(name), f"{n:,}", str(self.norm[name]), str(self.variance[name])] for name, n in self.examples.items()
        ]
        pairs = sorted(combinations(self.norm, 2), key=lambda pair: _or_last(self.cosine[pair].value))
        cosines = [[f"{a}, {b}", str(self.cosine[a, b])] for a, b in pairs[:_PRINTED_PAIRS]]
        more = [f"These are the lowest of {len(pairs)} cosines."] if len(pairs) > _PRINTED_PAIRS else []
        return [
            " ".join(self._verdict()),
            [[kind, "examples", "norm of the mean gradient", "variance of one example"], *sizes],
            [[f"{kind}s", "cosine"], *cosines],
            *more,
            *self.notes,
        ]

    def _verdict(self) -> list[str]:
        # Beside its parts, a step's "loss" is usually their total.
        names = [name for name in self.norm if not (self.by_term and name == "loss" and len(self.norm) > 2)]
        pairs = sorted(combinations(names, 2), key=lambda pair: _or_last(self.cosine[pair].value))
        if conflicts := [pair for pair in pairs if self.cosine[pair].high < 0]:
            others = f", as do {len(conflicts) - 1} more of the pairs" if len(conflicts) > 1 else ""
            conflict = (
                f"{conflicts[0][0]!r} and {conflicts[0][1]!r} conflict{others}: a step on one raises the other's loss."
            )
        elif all(self.cosine[pair].low > 0 for pair in pairs):
            conflict = "The gradients agree: a step on one lowers the others' losses too."
        else:
            conflict = "No conflict is shown, but these data do not rule one out."
        return [
            conflict,
            _largest({name: self.norm[name] for name in names}, "mean gradient"),
            _largest({name: self.variance[name] for name in names}, "variance"),
        ]


def _or_last(value: float) -> float:
    return math.inf if math.isnan(value) else value


def _largest(estimates: Mapping[str, Estimate], what: str) -> str:
    """Names the largest, if its interval lies above all others."""
    first, second, *others = sorted(estimates, key=lambda name: _or_last(-estimates[name].value))
    if not all(estimates[first].low > estimates[name].high for name in (second, *others)):
        return f"No {what} is clearly the largest."
    if not estimates[second].low > 0:
        return f"{first!r} has the largest {what}."
    ratio = estimates[first].value / estimates[second].value
    return f"{first!r} has the largest {what}, {rounded(ratio)} times that of {second!r}."
