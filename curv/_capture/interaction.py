"""The self-check that examples do not interact, in the model or in the loss."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from curv._capture.diagnosis import watch_modules
from curv._capture.general import agree, by_example
from curv._capture.tapped_pass import TappedPass
from curv._errors import CurvError, InteractionError
from curv._workload.batch import Batch, take
from curv._workload.objective import USE_HESSIAN, Objective, no_batch_axis
from curv._workload.parameters import describe
from curv._workload.tree import map_tensors, tensors_in


def _may_be_shared(tensor: Tensor, size: int) -> bool:
    """An attention mask or position ids, for a sequence that is as long as the batch."""
    return tensor.shape == (size, size) or (tensor.shape == (size,) and tensor.tolist() == list(range(size)))


def _with_others_replaced(batch: Batch, kept: Tensor, assume_shared: bool) -> Batch:
    """The examples in `kept` stay, and copies of them take the other places. All targets stay."""
    index = kept[torch.searchsorted(kept, torch.arange(batch.size)).clamp_max(len(kept) - 1)]  # sorted stays sorted
    first = tensors_in(batch.inputs)[0]

    def replaced(tensor: Tensor) -> Tensor:
        shared = assume_shared and tensor is not first and _may_be_shared(tensor, batch.size)
        return tensor if shared or tensor.shape[:1] != (batch.size,) else take(tensor, index)

    return replace(batch, inputs=map_tensors(replaced, batch.inputs))


def _unchanged(after: Tensor, before: Tensor, kept: Tensor, tapped: TappedPass) -> bool:
    if after.ndim != before.ndim or len(after) != len(before):
        return False
    common = tuple(slice(min(sizes)) for sizes in zip(after.shape, before.shape, strict=True))  # padding may shrink
    after, before = (by_example(tensor.detach()[common], tapped.size)[kept] for tensor in (after, before))
    return agree(after, before, tapped.resolution)


def require_independence(tapped: TappedPass) -> None:
    """Replace half of the examples: the other half's outputs, and the loss's gradients at them, must stay."""
    error = _interaction(tapped, assume_shared=False)
    if error and _interaction(tapped, assume_shared=True):
        raise error
    if len(tapped.outputs) > 1:
        _require_batch_axes(tapped)


def _require_batch_axes(tapped: TappedPass) -> None:
    """An output that all examples share, such as a returned parameter, can be as long as the batch by chance."""
    try:
        shorter = tapped.workload.replay(tapped.evaluation, tapped.evaluation.batch.select(slice(1, None))).outputs
    except Exception:  # the model or the loss is tied to the batch's size
        return
    for output, other in zip(tapped.outputs, shorter, strict=False):
        if output.shape[:1] == other.shape[:1]:
            raise no_batch_axis(output, tapped.size)


def _same_gradients(tapped: TappedPass, objective: Objective, kept: Tensor) -> bool:
    """Whether the kept examples' parameter gradients stay. A weight or gate of zero hides from the outputs
    what lies before it, but not from its own gradient."""
    hiding = [p for name, p in tapped.workload.parameters.items() if not name.endswith("bias") and not p.any()]
    if not hiding or any(a.shape != b.shape for a, b in zip(objective.outputs, tapped.outputs, strict=True)):
        return True
    generator, seeds = torch.Generator().manual_seed(0), []
    for output in tapped.outputs:
        seeds.append(torch.zeros(output.shape))
        rows = by_example(seeds[-1], tapped.size)
        rows[kept] = torch.randn(rows[kept].shape, generator=generator)
    seeds = [seed.to(output) for seed, output in zip(seeds, tapped.outputs, strict=True)]
    after = torch.autograd.grad(objective.outputs, hiding, seeds, True, materialize_grads=True)
    with tapped.taps.active():
        before = torch.autograd.grad(tapped.outputs, hiding, seeds, True, materialize_grads=True)
    # As one vector, since a single parameter's gradient can be all rounding.
    found, expected = (torch.cat([gradient.to_dense().flatten() for gradient in part]) for part in (after, before))
    return agree(found, expected, tapped.resolution)


def _interaction(tapped: TappedPass, assume_shared: bool) -> CurvError | None:
    indices, gradient = torch.arange(tapped.size), tapped.objective.gradient()
    halves = [
        *indices.tensor_split(2),
        *([indices[1::2].contiguous()] if tapped.size > 2 else []),
    ]  # the last: neighbours
    for kept in halves:
        batch = _with_others_replaced(tapped.evaluation.batch, kept, assume_shared)
        objective = tapped.workload.replay(tapped.evaluation, batch)
        outputs = zip(objective.outputs, tapped.outputs, strict=True)
        if not (all(_unchanged(a, b, kept, tapped) for a, b in outputs) and _same_gradients(tapped, objective, kept)):
            return _blame_model(tapped, batch, kept)
        if not all(_unchanged(a, b, kept, tapped) for a, b in zip(objective.gradient(), gradient, strict=True)):
            return InteractionError(
                "The loss couples the examples: its gradient for one depends on the outputs of others, as in "
                f"contrastive, Dice and root-mean-square losses. Compute it for each example apart. {USE_HESSIAN}"
            )
        del objective, outputs  # one spare graph at a time
    return None


def _blame_model(tapped: TappedPass, changed: Batch, kept: Tensor) -> CurvError:
    def record(batch: Batch) -> list[tuple[str, list[Tensor]]]:
        seen: list[Any] = []
        watch_modules(
            tapped.workload,
            tapped.evaluation,
            batch,
            lambda name, module, outputs: seen.append((describe(name, module), [t.clone() for t in outputs])),
        )
        return seen

    def separate(after: Tensor, before: Tensor) -> bool:
        """Inside the model the examples can lie along any axis, also merged with another."""
        if after.shape != before.shape or not before.ndim or agree(after, before, tapped.resolution):
            return True
        for axis in (axis for axis, size in enumerate(before.shape) if size % tapped.size == 0):
            for sizes, position in (((tapped.size, -1), axis), ((-1, tapped.size), axis + 1)):
                a, b = (tensor.unflatten(axis, sizes).movedim(position, 0) for tensor in (after, before))
                if _unchanged(a, b, kept, tapped):
                    return True
        return all(size % tapped.size for size in before.shape)

    original = record(tapped.evaluation.batch)
    for (name, first), (_, second) in zip(original, record(tapped.evaluation.batch), strict=False):
        if not all(agree(a, b, tapped.resolution) for a, b in zip(first, second, strict=True)):
            return CurvError(
                f"The output of {name} changes from one run to the next with the same input and seed, so it cannot "
                "be checked. Draw from torch's global generator and keep state in buffers, or pass `check=False`."
            )
    pairs = zip(original, record(changed), strict=False)
    culprits = (name for (name, before), (_, after) in pairs if not all(map(separate, after, before)))
    return InteractionError(
        f"The examples interact, first in the output of {next(culprits, describe('', tapped.workload.model))}: it "
        "changes for one example when others are replaced, so per-example gradients are undefined. Make it treat "
        "each example apart (try `model.eval()` or `batch_first=True`), with the examples on the first axis."
    )
