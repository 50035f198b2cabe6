"""The losses that the script has backpropagated for the coming optimizer step."""

import traceback
from types import TracebackType
from typing import Any

from torch import Tensor, nn

from curv._workload import graph


class Losses:
    """`values` stay on their device until they are needed. They outlast a step, for a second optimizer's."""

    def __init__(self) -> None:
        self.values: list[Tensor | float] = []
        self.used = self._gradients_move = False
        self._first: Tensor | None = None

    def add(self, roots: tuple[Any, ...], gradients: tuple[Any, ...]) -> None:
        if self.used or self._thrown_away():
            self.values, self.used, self._first, self._gradients_move = [], False, None, False
        for root, gradient in zip(roots, gradients, strict=True):
            if isinstance(root, Tensor) and root.numel() == 1:
                self._first = root if self._first is None else self._first
                self.values.append(root.item() * gradient.item() if root.is_cpu else (root * gradient).detach())

    def take(self) -> list[Tensor | float]:
        self.used, self._first = True, None
        return self.values

    def after_backward(self) -> None:
        """FSDP2 has now moved the gradients to the shards, so that their absence will say nothing."""
        if self._thrown_away():
            self._gradients_move = True

    def _thrown_away(self) -> bool:
        """Whether `zero_grad()` came without a step, as after an overflow or in a line search."""
        if self._first is None or self._gradients_move:
            return False
        leaves = (leaf for node in graph.walk([graph.edge_of(self._first)]) for leaf in graph.leaves([node]))
        witness = next((leaf for leaf in leaves if isinstance(leaf, nn.Parameter)), None)
        return witness is not None and witness.grad is None


def refused_losses(frames: TracebackType | None) -> list[Tensor | float]:
    """The losses that are not finite among a traceback's variables: many scripts stop at one before `backward()`."""
    variables = (value for frame, _ in traceback.walk_tb(frames) for value in list(frame.f_locals.values()))
    tensors = (value for value in variables if type(value) is Tensor)
    return [each.item() for each in tensors if each.grad_fn and each.numel() == 1 and not each.isfinite()]
