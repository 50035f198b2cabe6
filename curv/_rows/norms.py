"""Accurate squared norms of large tensors, and random projections that estimate them."""

import torch
from torch import Tensor

from curv._rows.precision import working_dtype
from curv._torch import as_real

_CHUNK = 512
MAX_SINGLE_SUM = 8 * _CHUNK  # the longest float32 sum of squares that is still accurate
SKETCH_SIZE = 4


def sq_norm(tensor: Tensor) -> Tensor:
    """‖tensor‖² in at least float32, for a dense or sparse tensor."""
    values = as_real(tensor.coalesce().values() if tensor.is_sparse else tensor).detach()
    if values.numel() > MAX_SINGLE_SUM:
        return chunk_norms(values).square_().sum()
    flat = values.reshape(-1).to(working_dtype(values.dtype))
    return flat.dot(flat)


def chunk_norms(tensor: Tensor) -> Tensor:
    """A new vector, about 512 times shorter, with the same norm. One long float32 sum would lose digits."""
    spare, dtype = tensor.numel() % _CHUNK, working_dtype(tensor.dtype)
    if not spare:
        return torch.linalg.vector_norm(tensor.reshape(-1, _CHUNK), dim=1, dtype=dtype)
    flat = tensor.reshape(-1)
    return torch.cat([chunk_norms(flat[spare:]), flat[:spare]])


def squares_of(tensor: Tensor) -> Tensor:
    """Elementwise squares in at least float32. A complex number counts as two real ones."""
    values = as_real(tensor)
    return values.to(working_dtype(values.dtype)).square()


def sketching_directions(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A fixed Gaussian matrix S, (width, SKETCH_SIZE), for which ‖xS‖² estimates ‖x‖².

    Its columns are contiguous, which makes the product four times faster.
    """
    directions = torch.randn(SKETCH_SIZE, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return directions.to(device, dtype).div_(SKETCH_SIZE**0.5).T
