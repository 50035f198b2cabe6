"""The squared norm of a large gradient, accurately and without a copy, or from a sketch."""

import torch
from torch import Tensor

from curv._rows.precision import working_dtype
from curv._torch import as_real

_CHUNK = 512
MAX_SINGLE_SUM = 8 * _CHUNK  # numbers, up to which one float32 sum of squares does not drift
SKETCH_SIZE = 4


def sq_norm(tensor: Tensor) -> Tensor:
    """‖tensor‖² in at least float32, for a dense or sparse tensor."""
    values = as_real(tensor.coalesce().values() if tensor.is_sparse else tensor).detach()
    if values.numel() > MAX_SINGLE_SUM:
        return chunk_norms(values).square_().sum()
    flat = values.reshape(-1).to(working_dtype(values.dtype))
    return flat.dot(flat)


def chunk_norms(tensor: Tensor) -> Tensor:
    """A new, much shorter vector with the same norm. One sum over millions of float32 values would drift."""
    spare, dtype = tensor.numel() % _CHUNK, working_dtype(tensor.dtype)
    if not spare:
        return torch.linalg.vector_norm(tensor.reshape(-1, _CHUNK), dim=1, dtype=dtype)
    flat = tensor.reshape(-1)
    return torch.cat([chunk_norms(flat[spare:]), flat[:spare]])


def squares_of(tensor: Tensor) -> Tensor:
    """Of each real number in it, in at least float32."""
    values = as_real(tensor)
    return values.to(working_dtype(values.dtype)).square()


def sketching_directions(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(width, a few): fixed random directions, along which a vector keeps its squared norm on average.

    Each is contiguous, which makes a product with them four times quicker."""
    directions = torch.randn(SKETCH_SIZE, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return directions.to(device, dtype).div_(SKETCH_SIZE**0.5).T
