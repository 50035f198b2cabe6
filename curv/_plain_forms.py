"""Fused operations written out in elementary ones, so that autograd can differentiate them twice.

Each takes the arguments of the torch function that it stands in for. `_torch.plain_forms` puts them in place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_IMPOSSIBLE = -1e30  # a log-probability; with -inf, derivatives would be NaN
_MEAN, _SUM = 1, 2  # torch's codes for a loss's reduction


def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel treats the norm as a constant in its second derivative."""
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def without_cudnn(recurrent: Callable[..., Any], *args: Any) -> Any:
    """cuDNN's recurrent layers have no second derivative. Torch's own have."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return recurrent(*args)
    finally:
        torch.backends.cudnn.enabled = enabled


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = F.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, None, None, None]:
    """The bags; the fused form's other results serve only its backward."""
    count = len(offsets) - include_last_offset
    bags = torch.searchsorted(offsets, torch.arange(len(indices), device=offsets.device), right=True) - 1
    counted = bags < count if padding_idx is None else (bags < count) & (indices != padding_idx % len(weight))
    entries = F.embedding(indices[counted], weight, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
    if not len(entries):  # an embedding of nothing fails in its second derivative
        entries = weight[:0]
    if per_sample_weights is not None:
        entries = entries * per_sample_weights[counted, None]
    index, reduction = bags[counted, None].expand_as(entries), ("sum", "mean", "amax")[mode]
    if reduction == "amax":
        return _first_maxima(entries, index, count), None, None, None
    pooled = entries.new_zeros(count, weight.shape[1]).scatter_reduce(0, index, entries, reduction, include_self=False)
    return pooled, None, None, None


def _first_maxima(entries: Tensor, bags: Tensor, count: int) -> Tensor:
    """Of equal entries the fused form takes the first, where `amax` would share the gradient. An empty bag gives 0."""
    size, values = len(entries), entries.detach()
    largest = values.new_zeros(count, values.shape[1]).scatter_reduce(0, bags, values, "amax", include_self=False)
    places = torch.arange(size, device=bags.device)[:, None].where(~(values < largest.gather(0, bags)), size)
    first = bags.new_full(largest.shape, size).scatter_reduce(0, bags, places, "amin")
    return F.pad(entries, (0, 0, 0, 1)).gather(0, first)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """The forward recursion of Graves et al. (2006), over labels with a blank around each."""
    batched, device = log_probs.ndim == 3, log_probs.device
    log_probs = (log_probs if batched else log_probs[:, None]).clamp_min(_IMPOSSIBLE)  # (frames, n, classes)
    frames, lengths = (torch.as_tensor(each, device=device).reshape(-1) for each in (input_lengths, target_lengths))
    counts = lengths.tolist()
    rows = targets[: sum(counts)].split(counts) if targets.ndim == 1 else targets
    states = torch.full((len(counts), 2 * max(counts) + 1), blank, device=device)
    for example, (row, count) in enumerate(zip(rows, counts, strict=True)):
        states[example, 1 : 2 * count : 2] = row[:count]
    cannot_skip = states == F.pad(states, (2, 0), value=blank)[:, :-2]

    paths = torch.full_like(states, _IMPOSSIBLE, dtype=log_probs.dtype)
    paths[:, 0] = 0
    for frame, emitted in enumerate(log_probs.gather(2, states.expand(len(log_probs), -1, -1))):
        before = F.pad(paths, (2, 0), value=_IMPOSSIBLE)
        arriving = torch.stack([paths, before[:, 1:-1], before[:, :-2].masked_fill(cannot_skip, _IMPOSSIBLE)])
        paths = torch.where((frame < frames)[:, None], arriving.logsumexp(0) + emitted, paths)

    ends = torch.stack([2 * lengths, 2 * lengths + 1], 1)  # the last label and the last blank, after padding
    losses = -F.pad(paths, (1, 0), value=_IMPOSSIBLE).gather(1, ends).logsumexp(1)
    losses = losses.masked_fill(losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else torch.inf)
    if reduction == _MEAN:
        return (losses / lengths.clamp_min(1)).mean()
    return losses.sum() if reduction == _SUM else losses if batched else losses[0]
