"""Views and norms of weights and gradients of any kind: dense, sparse, complex or sharded."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from curv import _torch


def real_values(tensor: Tensor) -> Tensor:
    """A dense, real tensor with the numbers that this rank holds."""
    tensor = _torch.shard(tensor)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return _torch.as_real(tensor) if tensor.is_complex() else tensor


def sample(tensor: Tensor, most: int) -> Tensor:
    """At most `most` evenly spaced elements, at a stride that visits every column. It is a view."""
    values = real_values(tensor)
    if (count := values.numel()) <= most:
        return values
    # In the order of memory, so that channels-last and transposed weights need no copy.
    ordered = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    stride = -(-count // most)
    while math.gcd(stride, count) > 1:
        stride += 1
    return ordered.reshape(-1)[::stride]


def have_nan(tensors: Sequence[Tensor]) -> bool:
    """Whether any of the tensors has a NaN. This synchronises the device."""
    return bool(tensors) and bool(norms([real_values(tensor) for tensor in tensors]).isnan().any())


def norms(tensors: Sequence[Tensor], order: float = 2) -> Tensor:
    """Their norms as one vector. Half-precision tensors are summed in float32, where their norms do not overflow."""
    found: list[Any] = [None] * len(tensors)
    places: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for place, tensor in enumerate(tensors):
        places.setdefault((tensor.dtype, tensor.device), []).append(place)
    home = next((device for _, device in places if device.type != "cpu"), tensors[0].device)
    for (dtype, device), alike in places.items():
        wide = torch.promote_types(dtype, torch.float32)
        group = _torch.norms_of([tensors[place] for place in alike], wide, order)
        for place, norm in zip(alike, group, strict=True):
            found[place] = norm if device == home else norm.to(home, non_blocking=True)
    return torch.stack(found)
