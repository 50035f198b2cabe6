"""Views of weights and gradients of any kind: dense, sparse, complex or sharded."""

import math

import torch
from torch import Tensor

from curv._torch.modules import as_real
from curv._torch.reading import shard


def real_values(tensor: Tensor) -> Tensor:
    """A dense, real tensor with the numbers that this rank holds."""
    tensor = shard(tensor)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return as_real(tensor) if tensor.is_complex() else tensor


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
