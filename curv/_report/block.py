"""The statistics of one block of parameters."""

from collections.abc import Iterator, Mapping

from torch import Tensor


class Block(Mapping[str, float]):
    """A read-only mapping from each statistic's name to its value, for one parameter or for all as one.

    Attributes:
        spectra: eigenvalues of H (`"hess"`), Σ (`"sigma"`) and X (`"lyap"`), as descending float64 tensors.
            Trailing zeros may be left off.
        method: how H was obtained, such as `"exact"` or `"kron-sampled"`.
        reasons: for each statistic that is NaN, why.
        size: the number of scalar parameters, P.
        route: `"fast"` if a layer's rule gave the rows, `"general"` if they came one example at a time.
    """

    def __init__(
        self,
        values: Mapping[str, float],
        spectra: Mapping[str, Tensor],
        method: str,
        reasons: Mapping[str, str],
        size: int,
        route: str,
    ) -> None:
        self._values = {name: float(value) for name, value in values.items()}
        self.spectra = dict(spectra)
        self.reasons = dict(reasons)
        self.method = method
        self.size = size
        self.route = route

    def __getitem__(self, statistic: str) -> float:
        return self._values[statistic]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        lines = [f"{self.size:,} parameters, {self.method}, {self.route} route"]
        for name, value in self.items():
            lines.append(f"  {name:<20} {value:<11.5g} {self.reasons.get(name, '')}".rstrip())
        return "\n".join(lines)


# Blocks in the order shown, each with its label. Not a mapping: a parameter may be called "total".
LabelledBlocks = list[tuple[str, Block]]
