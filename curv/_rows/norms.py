"""The squared norm of a large gradient, accurately and without a copy, or from a sketch."""

import torch
from torch import Tensor

from curv._rows.precision import working_dtype

_CHUNK = 512
SKETCH_SIZE = 4


def sq_norm(tensor: Tensor) -> Tensor:
    """‖tensor‖² in at least float32, for a dense or sparse tensor."""
    flat = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().reshape(-1)
    flat = torch.view_as_real(flat.resolve_conj()).flatten() if flat.is_complex() else flat
    dtype = working_dtype(flat.dtype)
    if (size := flat.numel()) > 8 * _CHUNK:  # one sum over millions of float32 values would drift
        spare = size % _CHUNK
        pieces = torch.linalg.vector_norm(flat[spare:].view(-1, _CHUNK), dim=1, dtype=dtype)
        return (torch.cat([pieces, flat[:spare]]) if spare else pieces).square_().sum()
    flat = flat.to(dtype)
    return flat.dot(flat)


def sketching_directions(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(width, a few): fixed random directions, along which a vector keeps its squared norm on average.

    Each is contiguous, which makes a product with them four times quicker."""
    directions = torch.randn(SKETCH_SIZE, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return directions.to(device, dtype).div_(SKETCH_SIZE**0.5).T
