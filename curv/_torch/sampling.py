"""Views of weights and gradients of any kind: dense, sparse, complex or sharded."""

import math

import torch
from torch import Tensor

from curv._torch.modules import as_real
from curv._torch.reading import shard

_PLAIN = Tensor, torch.nn.Parameter


def real_values(tensor: Tensor) -> Tensor:
    """A dense, real tensor with the numbers that this rank holds. It is empty if their memory has been freed."""
    tensor = shard(tensor)
    tensor = tensor.new_empty(0) if _is_freed(tensor) else tensor
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return as_real(tensor) if tensor.is_complex() else tensor


def _is_freed(tensor: Tensor) -> bool:
    """Offloading resizes a storage to nothing and leaves the shape. Reading such a tensor kills the process."""
    has_storage = type(tensor) in _PLAIN and (tensor.is_cpu or tensor.is_cuda) and torch._C._has_storage(tensor)
    return has_storage and not tensor.untyped_storage().nbytes() and tensor.numel() > 0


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
