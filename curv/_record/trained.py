"""What a run trains: its parameters and optimizers, and their names."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from curv import _torch
from curv._record.discovery import find_model, named_modules
from curv._record.slots import Slot, group_sizes, loose_slot, module_slot, optimizer_slots


class Named(NamedTuple):
    slot: Slot
    name: str
    owner: type[nn.Module]


class Description(NamedTuple):
    model_name: str
    parameters: list[Named]  # in the model's order
    replicas: list[Any]  # weak references to the DDP wrappers
    modules: list[tuple[str, Callable[[], nn.Module | None]]]  # the model's, by name and weakly; parents come first


class Trained:
    """A run's parameters and optimizers, held by weak references.

    Attributes:
        slots: the parameters that backward passes give gradients to.
        is_direct: whether they are those of its one optimizer. Master weights and updates by hand are not.
    """

    def __init__(self, slots: list[Slot], is_direct: bool = False) -> None:
        self.slots, self.is_direct = slots, is_direct
        self.is_sharded = any(map(_torch.is_sharded, self.parameters()))
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._sizes: list[list[int]] = []
        self.optimizer_name = ""
        self.source: str | None = None  # the line of the user's code that created the optimizer

    @classmethod
    def of_optimizer(cls, optimizer: Optimizer) -> "Trained":
        trained = cls(optimizer_slots(optimizer), is_direct=True)
        trained.add(optimizer)
        return trained

    @classmethod
    def of_leaves(cls, leaves: Sequence[Tensor]) -> "Trained":
        """The model that holds these leaves of a graph."""
        model, slots = find_model(leaves), list[Slot]()
        for key, (parameter, _, owner, name) in model.places.items():
            if key in model.trainable:
                is_loose = model.is_container and owner is model.module
                slots.append(loose_slot(parameter) if is_loose else module_slot(owner, name))
        return cls(slots)

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.append(weakref.ref(optimizer))
        self._sizes.append(group_sizes(optimizer))
        self.optimizer_name = self.optimizer_name or type(optimizer).__name__

    def absorb(self, other: "Trained") -> None:
        """Take in the parameters and the optimizer of another part of the model."""
        self.slots, self.is_direct = self.slots + other.slots, False
        for optimizer in other.optimizers():
            self.add(optimizer)
        vars(self).pop("description", None)

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def parameters(self) -> list[Tensor]:
        return [value for slot in self.slots if (value := slot()) is not None]

    def hides_groups(self, optimizer: Optimizer) -> bool:
        """Whether the script has taken some groups out of the optimizer, to step one at a time."""
        return len(self._sizes) == 1 and len(optimizer.param_groups) < len(self._sizes[0])

    def follow_groups(self) -> bool:
        """Updates `slots` after a change such as `add_param_group`. Returns whether they changed."""
        optimizer = self._optimizers[0]() if self.is_direct else None
        if optimizer is None or (sizes := group_sizes(optimizer)) == self._sizes[0]:
            return False
        self.slots, self._sizes = optimizer_slots(optimizer), [sizes]
        vars(self).pop("description", None)
        return True

    @cached_property
    def description(self) -> Description:
        slots = {id(value): slot for slot in self.slots if (value := slot()) is not None}
        model = find_model(self.parameters())
        places = ((slots[key], place) for key, place in model.places.items() if key in slots)
        named = [Named(slot, place.name, type(place.owner)) for slot, place in places]
        modules = [(prefix[:-1], weakref.ref(module)) for prefix, module in named_modules(model.module)]
        return Description(model.name, named, [weakref.ref(each) for each in model.replicas], list(modules))
