"""Tests on the first batch whether batches can be split and joined, and measures the cost of an example."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from curv import _torch
from curv._budget import Deadline
from curv._errors import InputError, attempt
from curv._state.random_state import draws_undone
from curv._tune.batch_cache import has_examples_first, join
from curv._workload import Batch, Workload

RANDOM_REPEATS = 4
PIECES = 8


@dataclass(frozen=True)
class BatchTraits:
    can_split: bool  # the loss runs on a part of the batch
    can_join: bool  # it runs on two batches joined
    min_examples: int  # the examples that a pass needs: two under BatchNorm
    sums: bool  # it is a sum over examples, not a mean
    differentiates: bool  # it takes derivatives itself, so it cannot run under `no_grad`
    inexact: str  # why accumulating is not the same as a larger batch, if it is not
    bytes_per_example: float
    seconds_per_example: float


def measure_traits(workload: Workload, batch: Batch, deadline: Deadline) -> BatchTraits:
    loss_on = partial(_loss, workload, deadline)
    saved = _saved_bytes(workload, batch)
    deadline.check()
    started = time.perf_counter()
    workload.training_loss(batch).backward()
    torch.get_device_module(workload.device).synchronize(workload.device)
    seconds = time.perf_counter() - started

    with torch.no_grad():
        differentiates = math.isnan(loss_on([batch]))
    with torch.set_grad_enabled(differentiates):
        repeats = 1 if loss_on([batch]) == loss_on([batch]) else RANDOM_REPEATS
        whole, doubled, halved = loss_on([batch] * repeats), math.nan, math.nan
        if has_examples_first(batch):
            doubled = loss_on([join([batch, batch])] * repeats)
            halved = loss_on(_halves(batch) * repeats)
        can_join, can_split = math.isfinite(doubled), math.isfinite(halved)
        smaller, larger = (whole, doubled) if can_join else (halved, whole)
        sums = smaller != 0 and 1.6 < larger / smaller < 2.5
        inexact = _inexact(workload, loss_on, batch, can_split, sums)
        with draws_undone(workload.device):
            min_examples = 2 if can_split and math.isnan(loss_on([batch.select(slice(1))])) else 1
    return BatchTraits(
        can_split, can_join, min_examples, sums, differentiates, inexact, saved / batch.size, seconds / batch.size
    )


def _halves(batch: Batch) -> list[Batch]:
    middle = batch.size // 2
    return [batch.select(slice(middle)), batch.select(slice(middle, None))] if middle else [batch]


def _loss(workload: Workload, deadline: Deadline, batches: list[Batch]) -> float:
    """The mean over the batches, by their sizes. NaN where the user's code refuses them."""
    total = 0.0
    for batch in batches:
        deadline.check()
        with attempt():
            total += workload.training_loss(batch).item() * batch.size
            continue
        return math.nan
    return total / sum(batch.size for batch in batches)


def _inexact(
    workload: Workload, loss_on: Callable[[list[Batch]], float], batch: Batch, can_split: bool, sums: bool
) -> str:
    """Why accumulated gradients differ from those of one larger batch, or "" if they do not."""
    if any(module.training and isinstance(module, _torch.BatchNorm) for module in workload.modules):
        return "BatchNorm sees one pass at a time"
    if not can_split:
        return ""
    with ExitStack() as stack:
        if workload.device.type == "cuda":  # TF32 rounding would look like a difference
            stack.enter_context(_torch.without_tf32)
        for module in workload.modules:  # dropout would hide the difference
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        whole, again = loss_on([batch]), loss_on([batch])
        each = math.ceil(batch.size / PIECES)  # two halves often hold about equally many tokens
        pieces = [batch.select(slice(start, start + each)) for start in range(0, batch.size, each)]
        totals = [
            sum(loss_on([part]) * (1 if sums else part.size / batch.size) for part in parts)
            for parts in (_halves(batch), pieces)
        ]
    if whole == again and any(abs(total - whole) > 1e-4 * abs(whole) for total in totals):
        return "the loss of a batch is not the mean of its parts', as with unequal token counts or in-batch negatives"
    return ""


def _saved_bytes(workload: Workload, batch: Batch) -> int:
    """The bytes that the forward pass saves for the backward pass, apart from the weights."""
    storages: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loss = workload.training_loss(batch)
    if not loss.requires_grad:
        raise InputError("The loss has no gradient. Look for a `detach`, an `item` or a `no_grad`.")
    if not loss.isfinite():
        raise InputError(f"The loss is {loss.item()} on the first batch, before any training.")
    for parameter in workload.model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storages.values())
