"""The squared norms of many gradients, in few operations."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from curv import _torch
from curv._monitor.step_norms import NormSums
from curv._monitor.wrappers import local_sq_norm
from curv._rows import is_half
from curv._rows.norms import MAX_SINGLE_SUM, chunk_norms, sq_norm


def gradient_norms(gradients: Iterable[tuple[str, Tensor]]) -> NormSums:
    """The squared norm of each gradient, or of this rank's shard. Ordinary tensors are batched."""
    sums = NormSums()
    groups: dict[Hashable, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, gradient in gradients:
        if _is_plain(gradient):
            groups[gradient.device, gradient.dtype].append((name, _short(gradient)))
        else:
            sums.add([name], local_sq_norm(gradient))
    for group in groups.values():
        names, tensors = zip(*group, strict=True)
        sums.add(names, torch.stack(list(_torch.norms_of(list(tensors)))).square_())
    return sums


def shortened(gradient: Tensor) -> Tensor:
    """A small tensor with the same norm, to keep in its place: autograd would copy a gradient that is still held."""
    if not _is_plain(gradient):
        return sq_norm(gradient).sqrt()
    short = _short(gradient)
    return short.clone() if short is gradient else short


def _short(gradient: Tensor) -> Tensor:
    while gradient.numel() > MAX_SINGLE_SUM:
        gradient = chunk_norms(gradient)
    return gradient


def _is_plain(gradient: Tensor) -> bool:
    return type(gradient) is Tensor and not (gradient.is_sparse or gradient.is_complex() or is_half(gradient.dtype))
