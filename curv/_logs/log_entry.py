"""`Entry`, the values of one logging call, and the conversion between parameter names and tags."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from curv._report.block import Block
from curv._report.report import Report
from curv._report.spectra import downsample_spectrum, nonzero


@dataclass
class Entry:
    """One call's values by tag. `details` is JSON, a histogram is (counts, edges), and a picture is a PNG."""

    step: int
    time: float
    scalars: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    histograms: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    pictures: dict[str, bytes] = field(default_factory=dict)

    def add_block(self, prefix: str, block: Block) -> None:
        """Add a block's statistics and spectra, under the tags `{prefix}/{name}`."""
        self.scalars |= {f"{prefix}/{name}": value for name, value in block.items()}
        self.details[f"{prefix}/method"] = block.method
        self.details[f"{prefix}/reasons"] = block.reasons
        for kind, spectrum in block.spectra.items():
            ranks, values = downsample_spectrum(spectrum, 64)
            self.details[f"{prefix}/{kind}"] = {"rank": ranks.tolist(), "value": values.tolist()}
            if len(ranks):
                logs = np.log10(nonzero(spectrum))
                span = logs.min() - 0.01, logs.max() + 0.01  # the margin gives a lone value a width
                self.histograms[f"{prefix}/{kind}"] = np.histogram(logs, bins=30, range=span)

    def only(self, is_chosen: Callable[[str], bool] | None) -> "Entry":
        """The entry with only the chosen tags, for TensorBoard and wandb. None chooses all."""
        if is_chosen is None:
            return self
        scalars, histograms, pictures = (
            {tag: value for tag, value in values.items() if is_chosen(tag)}
            for values in (self.scalars, self.histograms, self.pictures)
        )
        return Entry(self.step, self.time, scalars, {}, histograms, pictures)  # type: ignore[arg-type]


def parameter_tag(name: str) -> str:
    """A parameter's tag prefix, `{layer}={parameter}`. It is unique to the name, and never `total`."""
    layer, _, parameter = name.replace("%", "%25").replace("=", "%3D").rpartition(".")
    return f"{layer}={parameter}"


def tag_name(prefix: str) -> str:
    """The name that `parameter_tag` turned into `prefix`. Any other prefix is its own name."""
    name = prefix.removeprefix("=").replace("=", ".").replace("%3D", "=").replace("%25", "%")
    return name if parameter_tag(name) == prefix else prefix


def stored_tag(tag: str) -> str:
    """A tag's spelling in TensorBoard: `0=weight/rho` becomes `0_weight/rho`, as in the original autograd_lib."""
    return re.sub("=(?=(weight|bias)/)", "_", tag)


def tagged_blocks(report: Report) -> dict[str, Block]:
    """The report's blocks by the prefix of their tags, with the total last."""
    return {parameter_tag(name): block for name, block in report.items()} | {"total": report.total}
