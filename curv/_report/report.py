"""`Report`, the result of `analyze`, and `load_report`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from curv._report.archive import read_archive, write_archive
from curv._report.block import Block, LabelledBlocks
from curv._report.table import as_html, as_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

__all__ = ["Block", "Report", "load_report"]


class Report(Mapping[str, Block]):
    """A read-only mapping from each parameter's name to its `Block`. It prints as a table, also in Jupyter.

    Attributes:
        total: all the chosen parameters as one block.
        examples: how many examples the statistics describe.
        samples: the labels drawn for each example, or None if H is not sampled.

    >>> import curv, torch
    >>> batch = torch.eye(2), torch.zeros(2, 1)
    >>> report = curv.analyze(torch.nn.Linear(2, 1, bias=False), batch, torch.nn.MSELoss())
    >>> list(report), round(report["weight"]["H_l2"], 6)
    (['weight'], 1.0)
    """

    def __init__(self, blocks: Mapping[str, Block], total: Block, examples: int, samples: int | None) -> None:
        self._blocks = dict(blocks)
        self.total = total
        self.examples = examples
        self.samples = samples

    def __getitem__(self, name: str) -> Block:
        return self._blocks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    def __repr__(self) -> str:
        return as_text(self._title(), self._labelled())

    def _repr_html_(self) -> str:
        return as_html(self._title(), self._labelled())

    def __array__(self, *options: object, **named: object) -> NoReturn:
        """`pd.DataFrame(report)` calls this. Without it, the frame would hold only the names."""
        raise TypeError("A Report is no array. Call `report.to_pandas()` for a table of its statistics.")

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each parameter, then `total`, with the columns `method` and `size`, and one for each statistic."""
        import pandas as pd

        labels, blocks = zip(*self._labelled(), strict=True)
        return pd.concat([block.to_pandas() for block in blocks]).set_axis(pd.Index(labels, name="parameter"))

    def plot(self) -> "Figure":
        """Draw the spectra on log-log axes in a new pyplot figure, and return it.

        Up to 15 parameters get a panel each. More are overlaid, above a profile of their top eigenvalues.
        """
        from curv._report.plot import report_figure

        return report_figure(self._title(), self._labelled())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to exactly `path`, atomically, for `load_report`. The usual suffix is `.npz`."""
        metadata = {"examples": self.examples, "samples": self.samples}
        write_archive(Path(path).expanduser(), [*self.items(), ("total", self.total)], metadata)

    def _title(self) -> str:
        sampled = "" if self.samples is None else f"; labels drawn for each: {self.samples}"
        return f"Curvature and gradient noise (examples: {self.examples:,}{sampled})"

    def _labelled(self) -> LabelledBlocks:
        # Quote a name that could be mistaken for the total, or that has invisible characters.
        def label(name: str) -> str:
            return name if name.isprintable() and name == name.strip() and name != "total" else repr(name)

        return [*((label(name), block) for name, block in self.items()), ("total", self.total)]


def load_report(path: str | os.PathLike[str]) -> Report:
    """Read a file that `Report.save` wrote. It runs no code from the file.

    Raises `CurvError` for a file that is missing, damaged, or written by a newer curv.
    """
    (*blocks, (_, total)), metadata = read_archive(Path(path).expanduser(), ("examples", "samples"))
    return Report(dict(blocks), total, **metadata)
