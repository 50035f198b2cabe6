"""Detects changes of a model's gradients and weights from a few sample parameters.

Walking the graph of each backward pass, or looking at every parameter, would cost more than all other reading.
"""

from collections.abc import Sequence

from torch import Tensor

from curv._record.slots import Slot
from curv._record.tensors import norms, real_values, sample
from curv._record.transfers import Number, Transfers
from curv._torch import shard, version_of

_MOST = 12
_COMPARED_WEIGHTS = 8  # of each sample parameter

Stamp = tuple[int, int] | None  # a gradient's identity and version


def gradient_stamp(slot: Slot) -> Stamp:
    parameter = slot()
    if parameter is None or not parameter.is_leaf or (gradient := parameter.grad) is None:
        return None
    return id(gradient), version_of(gradient if type(gradient) is Tensor else shard(gradient))


class SampleParameters:
    """A few parameters for each part of a model that a backward pass has been seen to reach."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self.slots: list[Slot] = []

    def among(self, reached: dict[Slot, Stamp]) -> dict[Slot, Stamp]:
        """Returns the sample parameters in `reached`. If there are none, adds its last and its smallest other one."""
        if known := {slot: reached[slot] for slot in self.slots if slot in reached}:
            return known
        sizes = {slot: size for slot in reached if (value := slot()) is not None and (size := shard(value).numel())}
        chosen = [*sorted(list(sizes)[:-1], key=sizes.__getitem__)[:1], *list(sizes)[-1:]]
        self.slots = [*self.slots, *chosen][-_MOST:]
        return {slot: reached[slot] for slot in chosen}

    def gradient_size(self, slots: Sequence[Slot]) -> Number:
        """Zero if all these gradients are None or zero. By value, since `.data.zero_()` leaves no other trace."""
        gradients = [value.grad for value in _present(slots) if value.grad is not None]
        if all(gradient.is_cpu for gradient in gradients):
            return float(any(real_values(gradient).any() for gradient in gradients))
        return self._transfers.number(norms([real_values(gradient) for gradient in gradients]).sum())

    def weights_norm(self) -> Number:
        values = [real_values(value) for value in _present(self.slots)]
        return self._transfers.number(norms(values).sum()) if values else 0.0

    def weights(self, by_value: bool) -> list[object]:
        """A fingerprint of the weights. It sees a change through `.data` only with `by_value`, and on the CPU."""
        values = _present(self.slots)
        marks: list[object] = list(map(version_of, values))
        if by_value:  # as text, in which NaN equals NaN
            marks += [repr(sample(value, _COMPARED_WEIGHTS).tolist()) for value in values if value.is_cpu]
        return marks


def _present(slots: Sequence[Slot]) -> list[Tensor]:
    return [value for slot in slots if (value := slot()) is not None]
