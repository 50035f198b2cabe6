"""The inputs that both estimators of the critical batch size share: by example and by batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from curv._capture import Capture
from curv._critical.progress import Progress
from curv._distributed import Ranks
from curv._errors import InputError
from curv._optimizers import Divisor
from curv._planning import Data


@dataclass
class CriticalInputs:
    """`capture` is open, and its budget is the same on all ranks. `data` is this rank's."""

    capture: Capture
    data: Data
    ranks: Ranks
    progress: Progress
    divisors: Mapping[str, Divisor]
    dataset_size: int | None
    seed: int
    scales: dict[str, Tensor] = field(default_factory=dict)  # D^-½, flat; empty without a preconditioner
    cut_short: bool = False  # whether the time ran out before the data

    def __post_init__(self) -> None:
        self._rescale()

    def fill_in_scales(self, gradients: Mapping[str, Tensor]) -> None:
        """Set `scales` from a batch's gradient at the coordinates for which the optimizer has no second moment."""
        for name, divisor in self.divisors.items():
            divisor.remember(gradients[name])
        self._rescale()

    def _rescale(self) -> None:
        for name, divisor in self.divisors.items():
            self.scales[name] = divisor.on(None).flatten().rsqrt_()

    def require_within_dataset(self, examples: int) -> None:
        if self.dataset_size is not None and examples > self.dataset_size:
            raise InputError(
                f"`data` has at least {examples:,} examples, more than dataset_size={self.dataset_size}. Count "
                "examples, not batches, over all ranks, and pass each once: a DistributedSampler repeats some unless "
                "drop_last=True."
            )
