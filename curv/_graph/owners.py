"""Which example each position of a tensor belongs to."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch
from torch import Tensor

NOBODY = -1  # a position that no example's loss reaches, such as padding


@dataclass(frozen=True, eq=False)
class Owners:
    """Maps a tensor's positions, such as its (batch, time) indices, to the examples of the batch.

    In a regular layout, the tensor reshaped to (`outer`, examples, -1) has the examples on its second axis. `outer` is
    1 if the examples come first, the sequence length if time comes first, and 2 for two concatenated views. Any other
    layout has an `index`, (positions,), with the example of each position or `NOBODY`."""

    examples: int
    outer: int = 1
    index: Tensor | None = None

    @classmethod
    def matching(cls, index: Tensor, examples: int) -> "Owners":
        """Returns the regular layout that agrees with `index` wherever it names an example, or else an indexed one."""
        shape, order = index.shape, torch.arange(examples, device=index.device)[:, None]
        outers = [prod(shape[:axis]) for axis, length in enumerate(shape) if length == examples]
        if shape and shape[0] % examples == 0:
            outers += [1, shape[0] // examples]
        for outer in outers if index.numel() else ():
            seen = index.reshape(outer, examples, -1)
            if ((seen == order) | (seen == NOBODY)).all():
                return cls(examples, outer)
        return cls(examples, index=index.flatten())

    @property
    def first(self) -> bool:
        """Whether the examples come first, one after the other."""
        return self.index is None and self.outer == 1

    def axis_in(self, shape: tuple[int, ...]) -> int | None:
        """Returns the axis of `shape` that indexes only the examples, or None."""
        axes = (
            axis for axis, length in enumerate(shape) if (length, prod(shape[:axis])) == (self.examples, self.outer)
        )
        return next(axes, None) if self.index is None else None

    def weighted(self, tensor: Tensor, weights: Tensor) -> Tensor:
        """Multiplies each example's part of `tensor` by its entry of `weights`, (examples,)."""
        weights = weights.to(tensor)
        if self.index is None:
            return (tensor.reshape(self.outer, self.examples, -1) * weights[:, None]).reshape(tensor.shape)
        each = weights[self.index] * (self.index != NOBODY)
        return (tensor.reshape(len(each), -1) * each[:, None]).reshape(tensor.shape) if len(each) else tensor

    def grouped(self, positions: Tensor) -> Tensor:
        """Rearranges (positions, ...) to (examples, slots, ...), and pads shorter examples with zeros."""
        rest = positions.shape[1:]
        if self.index is None:
            return positions.reshape(self.outer, self.examples, -1, *rest).transpose(0, 1).flatten(1, 2)
        owned, slots, width = self._slots
        grouped = positions.new_zeros(self.examples, width, *rest)
        return grouped.index_put((self.index[owned], slots), positions[owned])

    def flat(self, tensor: Tensor) -> Tensor:
        """Rearranges `tensor` to (examples, elements of one example), and pads shorter examples with zeros."""
        if self.index is None:
            return tensor.reshape(self.outer, self.examples, -1).transpose(0, 1).flatten(1)
        return self.grouped(tensor.reshape(len(self.index), tensor.numel() // max(1, len(self.index)))).flatten(1)

    def unflat(self, rows: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The inverse of `flat`."""
        if self.index is None:
            return rows.reshape(self.examples, self.outer, -1).transpose(0, 1).reshape(shape)
        owned, slots, width = self._slots
        grouped = rows.reshape(self.examples, width, rows.shape[1] // width)
        positions = rows.new_zeros(len(self.index), grouped.shape[2])
        return positions.index_put((owned,), grouped[self.index[owned], slots]).reshape(shape)

    @cached_property
    def _slots(self) -> tuple[Tensor, Tensor, int]:
        """Returns the positions that have an example, each one's rank within its example, and the number of slots."""
        assert self.index is not None
        owned = (self.index != NOBODY).nonzero()[:, 0]
        examples, order = self.index[owned].sort(stable=True)
        slots = torch.arange(len(owned), device=owned.device) - torch.searchsorted(examples, examples)
        return owned[order], slots, int(slots.max()) + 1 if len(slots) else 1
