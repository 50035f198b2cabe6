"""Fused operations written out in elementary ones, so that autograd can differentiate them twice.

Each takes the arguments of the torch function that it stands in for. `_torch.plain_forms` puts them in place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

_IMPOSSIBLE = -1e30  # a log-probability; with -inf, derivatives would be NaN
_MEAN, _SUM = 1, 2  # torch's codes for a loss's reduction


def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel treats the norm as a constant in its second derivative."""
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


class _AttentionTwice(torch.autograd.Function):
    """The identity on fused attention's output. A backward pass that builds a graph goes through the plain form."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, query: Tensor, key: Tensor, value: Tensor, plain: Any) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(query, key, value)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return gradient, None, None, None, None
        inputs = [saved.view_as(saved) for saved in ctx.saved_tensors]  # they may be one tensor
        with sdpa_kernel(SDPBackend.MATH):
            output = ctx.plain(*(tensor.to(gradient.dtype) for tensor in inputs))
        found = iter(torch.autograd.grad(output, [t for t in inputs if t.requires_grad], gradient, create_graph=True))
        return None, *(next(found) if tensor.requires_grad else None for tensor in inputs), None


def lazy_attention(
    attention: Callable[..., Tensor],
    backends: list[SDPBackend],
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **options: Any,
) -> Tensor:
    """On one of `backends`, so that only a pass for a second derivative holds the score matrices.

    A fused kernel's dropout cannot be drawn again, so that and a learned mask stay with the caller's kernel."""
    if dropout_p or (attn_mask is not None and attn_mask.requires_grad):
        return attention(query, key, value, attn_mask, dropout_p, *args, **options)

    def run(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attention(query, key, value, attn_mask, 0.0, *args, **options)

    with sdpa_kernel(backends):
        output = run(query, key, value)
    return _AttentionTwice.apply(output, query, key, value, run) if output.requires_grad else output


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
    entries = F.embedding(indices[counted], weight, scale_grad_by_freq=scale_grad_by_freq)
    if per_sample_weights is not None:
        entries = entries * per_sample_weights[counted, None]
    index, reduction = bags[counted, None].expand_as(entries), ("sum", "mean", "amax")[mode]
    pooled = entries.new_zeros(count, weight.shape[1]).scatter_reduce(0, index, entries, reduction, include_self=False)
    return pooled, None, None, None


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
