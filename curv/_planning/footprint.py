"""How much memory tensors and graphs take."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


def strided_parts(tensor: Tensor) -> list[Tensor]:
    """The tensor itself, or a sparse one's indices and values."""
    if tensor.layout == torch.strided:
        return [tensor]
    entries = tensor.detach().to_sparse_coo().coalesce()
    return [entries.indices(), entries.values()]


def with_graph_bytes(model: nn.Module, forward: Callable[[], T]) -> tuple[T, int]:
    """What `forward` returns, and the bytes that it saves for the backward pass, beyond the model's own."""
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = forward()
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.layout == torch.strided:
            saved.pop(tensor.untyped_storage().data_ptr(), None)
    return result, sum(saved.values())
