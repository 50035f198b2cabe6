"""Rounding tolerances and working precision for floating-point types."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch


def is_half(dtype: torch.dtype) -> bool:
    return dtype.itemsize < 4


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type to compute in: `dtype`, but at least float32."""
    return torch.promote_types(dtype, torch.float32)


def tolerance(dtype: torch.dtype) -> float:
    """The largest relative error that counts as rounding."""
    return torch.finfo(dtype).eps * (4 if is_half(dtype) else 100)


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The least precise of these types."""
    return max(set(dtypes), key=lambda dtype: torch.finfo(dtype).eps)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
