"""The self-check that examples do not interact, in the model or in the loss."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from curv._capture.diagnosis import watch_modules
from curv._capture.general import agree, by_example
from curv._capture.tapped_pass import Trace
from curv._capture.taps import describe
from curv._errors import CurvError
from curv._workload.batch import Batch, take
from curv._workload.objective import USE_HESSIAN, Objective, no_batch_axis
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


def _unchanged(after: Tensor, before: Tensor, kept: Tensor, trace: Trace) -> bool:
    if after.ndim != before.ndim or len(after) != len(before):
        return False
    common = tuple(slice(min(sizes)) for sizes in zip(after.shape, before.shape, strict=True))  # padding may shrink
    after, before = (by_example(tensor.detach()[common], trace.size)[kept] for tensor in (after, before))
    return agree(after, before, trace.resolution)


def require_independence(trace: Trace) -> None:
    """Replace half of the examples: the other half's outputs, and the loss's gradients at them, must stay."""
    error = _interaction(trace, assume_shared=False)
    if error and _interaction(trace, assume_shared=True):
        raise error
    if len(trace.outputs) > 1:
        _require_batch_axes(trace)


def _require_batch_axes(trace: Trace) -> None:
    """An output that all examples share, such as a returned parameter, can be as long as the batch by chance."""
    try:
        shorter = trace.runner.replay(trace.evaluation, trace.evaluation.batch.select(slice(1, None))).outputs
    except Exception:  # the model or the loss is tied to the batch's size
        return
    for output, other in zip(trace.outputs, shorter, strict=False):
        if output.shape[:1] == other.shape[:1]:
            raise no_batch_axis(output, trace.size)


def _same_gradients(trace: Trace, objective: Objective, kept: Tensor) -> bool:
    """Whether the kept examples' parameter gradients stay. A weight or gate of zero hides from the outputs
    what lies before it, but not from its own gradient."""
    hiding = [p for name, p in trace.runner.parameters.items() if not name.endswith("bias") and not p.any()]
    if not hiding or any(a.shape != b.shape for a, b in zip(objective.outputs, trace.outputs, strict=True)):
        return True
    generator, seeds = torch.Generator().manual_seed(0), []
    for output in trace.outputs:
        seeds.append(torch.zeros(output.shape))
        rows = by_example(seeds[-1], trace.size)
        rows[kept] = torch.randn(rows[kept].shape, generator=generator)
    seeds = [seed.to(output) for seed, output in zip(seeds, trace.outputs, strict=True)]
    after = torch.autograd.grad(objective.outputs, hiding, seeds, True, materialize_grads=True)
    with trace.taps.active():
        before = torch.autograd.grad(trace.outputs, hiding, seeds, True, materialize_grads=True)
    # As one vector, since a single parameter's gradient can be all rounding.
    found, expected = (torch.cat([gradient.to_dense().flatten() for gradient in part]) for part in (after, before))
    return agree(found, expected, trace.resolution)


def _interaction(trace: Trace, assume_shared: bool) -> CurvError | None:
    indices, gradient = torch.arange(trace.size), trace.objective.gradient()
    halves = [
        *indices.tensor_split(2),
        *([indices[1::2].contiguous()] if trace.size > 2 else []),
    ]  # the last: neighbours
    for kept in halves:
        batch = _with_others_replaced(trace.evaluation.batch, kept, assume_shared)
        objective = trace.runner.replay(trace.evaluation, batch)
        outputs = zip(objective.outputs, trace.outputs, strict=True)
        if not (all(_unchanged(a, b, kept, trace) for a, b in outputs) and _same_gradients(trace, objective, kept)):
            return _blame_model(trace, batch, kept)
        if not all(_unchanged(a, b, kept, trace) for a, b in zip(objective.gradient(), gradient, strict=True)):
            return CurvError(
                "The loss couples the examples: its gradient for one depends on the outputs of others, as in "
                f"contrastive, Dice and root-mean-square losses. Compute it for each example apart. {USE_HESSIAN}"
            )
        del objective, outputs  # one spare graph at a time
    return None


def _blame_model(trace: Trace, changed: Batch, kept: Tensor) -> CurvError:
    def record(batch: Batch) -> list[tuple[str, list[Tensor]]]:
        seen: list[Any] = []
        watch_modules(
            trace.runner,
            trace.evaluation,
            batch,
            lambda name, module, outputs: seen.append((describe(name, module), [t.clone() for t in outputs])),
        )
        return seen

    def separate(after: Tensor, before: Tensor) -> bool:
        """Inside the model the examples can lie along any axis, also merged with another."""
        if after.shape != before.shape or not before.ndim or agree(after, before, trace.resolution):
            return True
        for axis in (axis for axis, size in enumerate(before.shape) if size % trace.size == 0):
            for sizes, position in (((trace.size, -1), axis), ((-1, trace.size), axis + 1)):
                a, b = (tensor.unflatten(axis, sizes).movedim(position, 0) for tensor in (after, before))
                if _unchanged(a, b, kept, trace):
                    return True
        return all(size % trace.size for size in before.shape)

    original = record(trace.evaluation.batch)
    for (name, first), (_, second) in zip(original, record(trace.evaluation.batch), strict=False):
        if not all(agree(a, b, trace.resolution) for a, b in zip(first, second, strict=True)):
            return CurvError(
                f"The output of {name} changes from one run to the next with the same input and seed, so it cannot "
                "be checked. Draw from torch's global generator and keep state in buffers, or pass `check=False`."
            )
    pairs = zip(original, record(changed), strict=False)
    culprits = (name for (name, before), (_, after) in pairs if not all(map(separate, after, before)))
    return CurvError(
        f"The examples interact, first in the output of {next(culprits, describe('', trace.runner.model))}: it "
        "changes for one example when others are replaced, so per-example gradients are undefined. Make it treat "
        "each example apart (try `model.eval()` or `batch_first=True`), with the examples on the first axis."
    )
