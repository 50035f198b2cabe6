"""The base class of readers that look at one backward pass of each detailed step."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from curv._record.readers.base import Reader, Tags
from curv._record.step import RecordedStep
from curv._record.trained import Named
from curv._record.transfers import Numbers


class FirstPassReader(Reader):
    """`readings` counts the earlier calls of `read`."""

    readings = 0
    reads_every_pass = False  # then the step's last reading counts
    _is_read = False
    _tags: Tags | None = None

    def read(self, step: RecordedStep) -> Tags | None:
        """Called after the step's first pass. The function that it returns runs once the values have arrived."""
        raise NotImplementedError

    def after_backward(self, step: RecordedStep) -> None:
        if self.reads_every_pass or not self._is_read:
            self._is_read, self._tags = True, self.read(step)
            self.readings += 1

    def after_update(self, step: RecordedStep) -> Tags | None:
        tags, self._tags, self._is_read = self._tags, None, False
        return tags

    def named(self) -> dict[int, Named]:
        """The run's parameters by their ids, in the model's order."""
        parameters = self.context.trained.description.parameters
        return {id(value): each for each in parameters if (value := each.slot()) is not None}

    def transfer(self, scalars: list[Tensor]) -> Numbers:
        """Starts to copy these numbers, which may be on several devices, to the host."""
        if not scalars:
            return []
        home = next((each.device for each in scalars if not each.is_cpu), scalars[0].device)
        return self.context.transfers.numbers(
            torch.stack([each.float().to(home, non_blocking=True) for each in scalars])
        )


def in_rows(numbers: Iterable[float], width: int) -> Iterator[tuple[float, ...]]:
    return zip(*[iter(numbers)] * width, strict=True)
