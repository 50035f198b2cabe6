"""Where torch can be told to note clipping, a loader's batches and a scheduler's steps.

These are inner functions where an outer one warns, since a wrapper would change the line that the warning names.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import lr_scheduler
from torch.utils.data import dataloader

from curv._torch.nodes import is_builtin
from curv._torch.saved_hooks import saved_without_hooks

# Each list has the owners and names of one function. `clip_grad_norm_` calls the first.
CLIPPING = (
    [(clip_grad, "_clip_grads_with_norm_"), (nn.utils, "clip_grads_with_norm_")],
    [(clip_grad, "clip_grad_value_"), (nn.utils, "clip_grad_value_")],
)
NEXT_BATCH = [
    (dataloader._SingleProcessDataLoaderIter, "_next_data"),
    (dataloader._MultiProcessingDataLoaderIter, "_next_data"),
]
# Called by the constructors, whose signatures some scripts read. They are also called later.
SCHEDULER_SETUP = (lr_scheduler.LRScheduler, "_initial_step"), (lr_scheduler.ReduceLROnPlateau, "_init_is_better")
RATE_UPDATE = lr_scheduler._enable_get_lr_call, "__enter__"  # in the `step()` of all but ReduceLROnPlateau


def batches_given(iterator: Any) -> int:
    """Zero if a subclass, or a restored checkpoint, has put something else than an int there."""
    return count if type(count := getattr(iterator, "_num_yielded", 0)) is int else 0


def dataset_of(iterator: Any) -> object:
    return getattr(iterator, "_dataset", iterator)


def scheduler_of(rate_update: Any) -> Any:
    return rate_update.o


def is_constructing(scheduler: Any) -> bool:
    """Whether this call of `step()` is the one that a scheduler's constructor makes."""
    return getattr(scheduler, "_step_count", 0) <= 1 and scheduler.last_epoch in (-1, 0)


def batch_counter(norm: nn.Module) -> Tensor | None:
    """A BatchNorm's `num_batches_tracked`."""
    return norm._buffers.get("num_batches_tracked")


def model_input(node: Any) -> Tensor | None:
    """The input of the node's layer, if that takes no gradient: the batch, or what frozen layers made of it."""
    kind = type(node).__name__
    if kind.startswith("Embedding"):
        value = saved_without_hooks(node, "indices")
    else:
        index, argument = {"AddmmBackward0": (1, "mat1"), "MmBackward0": (0, "self")}.get(kind, (0, "input"))
        is_constant = bool(node.next_functions) and is_builtin(node) and node.next_functions[index][0] is None
        value = saved_without_hooks(node, argument) if is_constant else None
    return value if isinstance(value, Tensor) and value.layout == torch.strided and value.numel() else None


def unaveraged_parameters(ddp: Any) -> set[str]:
    """The names of the parameters that the script has told DDP to leave alone."""
    return set(ddp.parameters_to_ignore)
