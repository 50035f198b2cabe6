"""Which example each position of a tensor belongs to."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch
from torch import Tensor

NOBODY = -1  # a position that no example's loss reaches, such as padding


@dataclass(frozen=True, eq=False)
class Owners:
    """Seen as (`outer`, examples, rest), a tensor has the examples on its second axis.

    That covers the examples first, also flattened with what follows them (`outer` is 1), time first, and joined
    pairs. Any other layout has an `index` instead: the example of each position on the leading axes.
    """

    examples: int
    outer: int = 1
    index: Tensor | None = None

    @classmethod
    def matching(cls, index: Tensor, examples: int) -> "Owners":
        """The regular layout that agrees with `index` at each owned position, if there is one."""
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
        """The axis that runs over the examples and nothing else, if there is one."""
        axes = (
            axis for axis, length in enumerate(shape) if (length, prod(shape[:axis])) == (self.examples, self.outer)
        )
        return next(axes, None) if self.index is None else None

    def weighted(self, tensor: Tensor, weights: Tensor) -> Tensor:
        """Each example's part times its weight."""
        weights = weights.to(tensor)
        if self.index is None:
            return (tensor.reshape(self.outer, self.examples, -1) * weights[:, None]).reshape(tensor.shape)
        each = weights[self.index] * (self.index != NOBODY)
        return (tensor.reshape(len(each), -1) * each[:, None]).reshape(tensor.shape) if len(each) else tensor

    def grouped(self, positions: Tensor) -> Tensor:
        """(positions, ...) as (examples, slots, ...). An example with fewer positions than others gets zeros."""
        rest = positions.shape[1:]
        if self.index is None:
            return positions.reshape(self.outer, self.examples, -1, *rest).transpose(0, 1).flatten(1, 2)
        owned, slots, width = self._slots
        grouped = positions.new_zeros(self.examples, width, *rest)
        return grouped.index_put((self.index[owned], slots), positions[owned])

    def flat(self, tensor: Tensor) -> Tensor:
        """(examples, each one's numbers)."""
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
        """The owned positions, each one's rank among its example's, and the most that an example has."""
        assert self.index is not None
        owned = (self.index != NOBODY).nonzero()[:, 0]
        examples, order = self.index[owned].sort(stable=True)
        slots = torch.arange(len(owned), device=owned.device) - torch.searchsorted(examples, examples)
        return owned[order], slots, int(slots.max()) + 1 if len(slots) else 1
