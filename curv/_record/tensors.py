"""Views and norms of weights and gradients of any kind: dense, sparse, complex or sharded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from curv import _torch
from curv._torch import real_values, sample

__all__ = ["have_nan", "norms", "real_values", "sample"]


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
