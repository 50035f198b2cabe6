"""The running average of the weights, at which a branch is evaluated."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from curv._state.undo_log import UndoLog

AVERAGING = 4  # step t has weight t³, so the average covers the same share of a branch of any length


class AveragedWeights:
    """Three copies of the trained parameters: the initial ones, their running average, and a spare one.

    Within `averaged()` or `initial()`, the model has those weights."""

    def __init__(self, parameters: list[Tensor], undo_log: UndoLog, offload: bool) -> None:
        self._parameters = parameters
        self._initial = [undo_log.keep(parameter, torch.device("cpu") if offload else None) for parameter in parameters]
        self._average = [
            initial.to(torch.promote_types(initial.dtype, torch.float32), copy=True) for initial in self._initial
        ]
        self._spare = [torch.empty_like(initial) for initial in self._initial]

    @property
    def _live(self) -> list[Tensor]:
        """Read anew each time, since a layer or an optimizer may assign to `.data`."""
        return [parameter.data for parameter in self._parameters]

    def add_to_average(self, step: int) -> None:
        for average, live in zip(self._average, self._live, strict=True):
            if step == 1:  # a diverged branch may have left NaN
                average.copy_(live)
            average.lerp_(live.to(average), AVERAGING / (step + AVERAGING - 1))

    def averaged(self) -> AbstractContextManager[None]:
        return self._swapped(self._average)

    def initial(self) -> AbstractContextManager[None]:
        return self._swapped(self._initial)

    @contextmanager
    def _swapped(self, others: list[Tensor]) -> Iterator[None]:
        _copy(self._live, self._spare)
        _copy(others, self._live)
        yield
        _copy(self._spare, self._live)


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
