"""The statistics of one block of parameters."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

_WITHOUT_H = frozenset(
    {"sigma_l2", "sigma_erank", "grad_fro", "param_fro", "fisher_l2", "diversity"}
    | {"sparsity", "mean_activation", "mean_backprop"}
)


class Block(Mapping[str, float]):
    """A read-only mapping from each statistic's name to its value, for one parameter or for all as one.

    Attributes:
        spectra: eigenvalues of H (`"hess"`), Σ (`"sigma"`) and X (`"lyap"`), as descending float64 tensors.
            Trailing zeros may be left off.
        method: how H was obtained, such as `"exact"` or `"kron-sampled"`.
        rough: the statistics that this method only approximates. They print with a `~`.
        reasons: for each statistic that is NaN, why.
        size: the number of scalar parameters, P.
        route: `"fast"` if the gradients came from the layer's inputs and backprops, `"general"` if from one
            backward pass for each example.
    """

    def __init__(
        self,
        values: Mapping[str, float],
        spectra: Mapping[str, "Tensor"],
        method: str,
        reasons: Mapping[str, str],
        size: int,
        route: str,
        measured: Iterable[str] = (),
    ) -> None:
        """`measured` names the statistics that come from the exact H, whatever the method."""
        self._values = {name: float(value) for name, value in values.items()}
        self.spectra = dict(spectra)
        self.reasons = dict(reasons)
        self.method = method
        self.size = size
        self.route = route
        reliable = _WITHOUT_H.union(self._values if method == "exact" else measured)
        self.rough = tuple(name for name in self._values if name not in reliable)

    def __getitem__(self, statistic: str) -> float:
        return self._values[statistic]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        lines = [f"{self.size:,} parameters, {self.method}, {self.route} route"]
        if self.rough:
            lines[0] += "; values marked ~ are rough"
        for name in self:
            lines.append(f"  {name:<20} {format_value(self, name, 5):<12} {self.reasons.get(name, '')}".rstrip())
        return "\n".join(lines)

    def to_pandas(self) -> "pd.DataFrame":
        """One row, with the columns `method` and `size`, and one for each statistic."""
        import pandas as pd

        return pd.DataFrame([{"method": self.method, "size": self.size, **self}])


def format_value(block: Block, statistic: str, digits: int) -> str:
    """The value as text, with a `~` if it is only approximate."""
    mark = "~" if statistic in block.rough and statistic not in block.reasons else ""
    return f"{mark}{block[statistic]:.{digits}g}"


# Blocks in the order shown, each with its label. Not a mapping: a parameter may be called "total".
LabelledBlocks = list[tuple[str, Block]]
