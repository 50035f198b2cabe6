"""What a few passes on the first batch tell about making other sizes from it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from curv._errors import InputError, attempt
from curv._tune.feed import join
from curv._workload import Batch, Workload
from curv._workload.tree import tensors_in


@dataclass(frozen=True)
class Survey:
    cut: bool  # the loss runs on a part of the batch
    joins: bool  # and on two batches joined
    sums: bool  # it is a sum over examples, not a mean
    differentiates: bool  # it takes derivatives itself, so it cannot run under `no_grad`
    inexact: str  # why accumulating is not the same as a larger batch, if it is not
    bytes_per_example: float
    seconds_per_example: float


def survey(workload: Workload, batch: Batch) -> Survey:
    saved = _saved_bytes(workload, batch)
    started = time.perf_counter()
    workload.training_loss(batch).backward()
    torch.get_device_module(workload.device).synchronize(workload.device)
    seconds = time.perf_counter() - started

    differentiates = True
    with attempt(), torch.no_grad():
        differentiates = not workload.training_loss(batch).isfinite()

    modes = {module: module.training for module in workload.modules}
    normalised = any(training and isinstance(m, nn.modules.batchnorm._BatchNorm) for m, training in modes.items())
    inexact = "BatchNorm sees one pass at a time" if normalised else ""
    try:
        for module in modes:  # dropout would hide what the size does to the loss
            module.training = module.training and not _is_noisy(module)
        with torch.set_grad_enabled(differentiates):
            whole, doubled, halves = _losses(workload, batch)
    finally:
        for module, training in modes.items():
            module.training = training
    if doubled is not None:
        sums = math.isclose(doubled, 2 * whole, rel_tol=0.1) and whole != 0
    else:
        sums = halves is not None and math.isclose(2 * halves, whole, rel_tol=0.1) and whole != 0
    if halves is not None and not sums and not math.isclose(halves, whole, rel_tol=1e-4):
        inexact = inexact or "the loss of a batch is not the mean of its parts' (as with token counts or negatives)"
    cut, joins = halves is not None, doubled is not None
    return Survey(cut, joins, sums, differentiates, inexact, saved / batch.size, seconds / batch.size)


def _is_noisy(module: nn.Module) -> bool:
    return "Drop" in type(module).__name__ or any("dropout" in name for name in vars(module))


def _saved_bytes(workload: Workload, batch: Batch) -> int:
    """What the forward pass keeps for the backward one, apart from the weights."""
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


def _losses(workload: Workload, batch: Batch) -> tuple[float, float | None, float | None]:
    """The loss of the batch, of the batch twice over, and its halves' mean. None where the user's code refuses."""

    def loss(part: Batch) -> float:
        return workload.training_loss(part).item()

    def tried(compute: Callable[[], float]) -> float | None:
        if all(tensor.shape[:1] == (batch.size,) for tensor in tensors_in((batch.inputs, batch.targets))):
            with attempt():
                return compute()
        return None

    halves = batch.split(math.ceil(batch.size / 2))
    return (
        loss(batch),
        tried(lambda: loss(join([batch, batch]))),
        tried(lambda: sum(loss(half) * half.size for half in halves) / batch.size),
    )
