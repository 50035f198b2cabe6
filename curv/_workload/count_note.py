"""Says what was counted as the examples, if a batch can be read in several ways and no self-check confirms one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from curv._errors import attempt
from curv._tree import map_tensors, tensors_in
from curv._workload.batch import Batch
from curv._workload.workload import Workload

_BATCH_FIRST = {"conv1d", "conv2d", "conv3d", "batch_norm", "scaled_dot_product_attention"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class _LayerBatchSizes(TorchFunctionMode):
    """Collects the batch sizes seen by layers that have a fixed batch axis."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        shape = args[0].shape if args and isinstance(args[0], Tensor) and not args[0].is_nested else ()
        if shape and (name in _BATCH_FIRST or (name == "softmax" and len(shape) == 4)):  # attention weights
            self.found.add(shape[0])
        elif len(shape) == 3 and (name in _RECURRENT or name == "multi_head_attention_forward"):
            self.found.add(shape[0 if name in _RECURRENT and args[-1] else 1])  # the last argument is `batch_first`
        return func(*args, **(kwargs or {}))


def count_note(workload: Workload, batch: Batch) -> str:
    """Returns a note that names the counted axis and its size, or "" if the batch has no other likely reading."""
    tensors = [tensor for tensor in tensors_in((batch.inputs, batch.targets)) if tensor.ndim]
    lengths = {len(tensor) for tensor in tensors}
    if batch.sources:
        return f"A batch was counted as {' + '.join(map(str, batch.sources))} examples: its sources' first axes."
    if batch.size not in lengths:  # a list of examples, or `num_graphs`
        return ""
    widths = {tensor.shape[1] for tensor in tensors if tensor.ndim > 1} - {batch.size}
    widths = {width for width in widths if all(width in tensor.shape[:2] for tensor in tensors)}
    shorter = {length for length in lengths if 1 < length < batch.size}
    if not widths and not shorter:
        return ""

    terms: list[Tensor] = []
    layers = _LayerBatchSizes()
    with attempt(), workload.fresh() as trial, layers:
        terms = [part for reduction in trial.step_objective(batch).reductions for _, part in reduction.summands]
    shape = next(tuple(tensor.shape) for tensor in tensors if len(tensor) == batch.size)
    counted = f"The examples were counted along the first axis of the tensor of shape {shape}: {batch.size} in a batch."
    for width in sorted(widths):
        # One loss for each example, or for each of its two views, confirms the count.
        is_confirmed = terms and {term.numel() for term in terms} <= {batch.size, 2 * batch.size} - {width * batch.size}
        if batch.size not in layers.found and (
            width in layers.found or (width > 1 and not is_confirmed and _runs_narrower(workload, batch, width))
        ):
            return (
                f"{counted} If that axis is time and the batch has {width} examples, these sizes count time steps. "
                "Put the examples first in every tensor of the batch, and transpose in `training_step`."
            )
    if shorter and (batch.size == max(lengths) or any(term.ndim and len(term) in shorter for term in terms)):
        return (
            f"{counted} If those are parts of examples, such as the nodes of graphs, these sizes count the parts. "
            "Start the batch with a tensor that has one entry for each example, such as the graphs' labels."
        )
    return ""


def _runs_narrower(workload: Workload, batch: Batch, width: int) -> bool:
    """Whether the step runs with one entry fewer along the axis of length `width`. It does not if that is features."""

    def narrowed(tensor: Tensor) -> Tensor:
        return tensor[:, 1:] if tensor.shape[1:2] == (width,) else tensor[1:] if tensor.ndim else tensor

    with attempt(), workload.fresh() as trial:
        inputs, targets = map_tensors(narrowed, (batch.inputs, batch.targets))
        trial.step_objective(replace(batch, inputs=inputs, targets=targets))
        return True
    return False
