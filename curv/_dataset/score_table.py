"""The result of `example_scores`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from curv._dataset.printing import as_html, as_text
from curv._errors import InputError
from curv._stats.estimate import rounded

if TYPE_CHECKING:
    import pandas as pd

_PRINTED = 10


class ExampleScores(dict[str, Tensor]):
    """A dict from each score's name to its values, (examples,), on the CPU. It prints the highest of each.

    `a + b` and `sum` add the scores of the same examples, and `checkpoints` counts the results that were added."""

    def __init__(self, columns: Mapping[str, Tensor], checkpoints: int = 1) -> None:
        super().__init__(columns)
        self.checkpoints = checkpoints

    def __add__(self, other: Any) -> "ExampleScores":
        if isinstance(other, int) and not other:  # where `sum` starts
            return self
        if not isinstance(other, ExampleScores):
            return NotImplemented
        if self._shapes() != other._shapes():
            raise InputError(
                f"Only the same scores of the same examples add up, not {self._shapes()} and {other._shapes()}."
            )
        sums = {name: values + other[name] for name, values in self.items()}
        return ExampleScores(sums, self.checkpoints + other.checkpoints)

    __radd__ = __add__

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_html_(self) -> str:
        return as_html(self._blocks())

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each example, with a column for each score."""
        import pandas as pd

        return pd.DataFrame({name: values.numpy() for name, values in self.items()}).rename_axis("example")

    def _shapes(self) -> dict[str, int]:
        return {name: len(values) for name, values in self.items()}

    def _blocks(self) -> list[str | list[list[str]]]:
        examples = max(self._shapes().values(), default=0)
        summed = f", summed over {self.checkpoints} checkpoints" if self.checkpoints > 1 else ""
        columns = []
        for name, values in self.items():
            highest, indices = values.topk(min(_PRINTED, examples))
            columns += [
                ["example", *map(str, indices.tolist()), "median"],
                [name, *map(rounded, highest.tolist()), rounded(float(values.median()))],
            ]
        return [
            f"The highest scores of {examples:,} examples{summed}",
            [list(row) for row in zip(*columns, strict=True)],
        ]
