"""References to the script's parameters that keep none alive.

They go through the optimizer or the module, since `torch.utils.swap_tensors`, which `Module.to` may call, refuses a
tensor that has a weak reference.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from curv import _torch

_SMALL = 1 << 20

Slot = Callable[[], Tensor | None]  # gives the parameter that is there now, or None once it is gone


def optimizer_slots(optimizer: Optimizer) -> list[Slot]:
    reference = weakref.ref(optimizer)
    groups = enumerate(optimizer.param_groups)
    return [partial(_in_group, reference, g, i) for g, group in groups for i in range(len(group["params"]))]


def module_slot(module: nn.Module, name: str) -> Slot:
    return partial(_in_module, weakref.ref(module), name)


def loose_slot(tensor: Tensor) -> Slot:
    """For a tensor that no optimizer or module holds. A small parameter is kept alive, since that does less harm."""
    return (lambda: tensor) if isinstance(tensor, nn.Parameter) and tensor.numel() <= _SMALL else weakref.ref(tensor)


def group_sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _in_group(optimizer: Callable[[], Any], group: int, index: int) -> Tensor | None:
    try:
        return optimizer().param_groups[group]["params"][index]
    except (AttributeError, LookupError):
        return None


def _in_module(reference: Callable[[], nn.Module | None], name: str) -> Tensor | None:
    module = reference()
    return None if module is None else _torch.own_parameters(module).get(name)
