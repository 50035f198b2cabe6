"""Second derivatives for the fused operations in a finished graph, which have none or a wrong one.

The user's forward and backward passes keep their kernels. Only in a pass that builds a graph is such a node's result
replaced, by the gradient of a plain form of the operation on the inputs that the node saved.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from curv import _plain_forms
from curv._errors import CurvError
from curv._graph import graph
from curv._rows import coarsest, tolerance, working_dtype
from curv._rows.norms import sq_norm
from curv._torch import saved_by, shape_of

Gradients = Sequence[Tensor | None]
_MAX_MODE = 2  # torch's code for an EmbeddingBag's mode
_FEWEST_SCORES = 2**19  # that attention works on at once
_SCORES_PER_QUERY_ELEMENT = 4


@contextmanager
def with_second_derivatives(nodes: Iterable[graph.Node]) -> Iterator[None]:
    with ExitStack() as hooks:
        for node in nodes:
            if graph.kind_of(node) == "CudnnRnnBackward0":
                raise CurvError("cuDNN's recurrent layers have no second derivative. Use `curv.curvature`")
            if derivative := _DERIVATIVES.get(graph.kind_of(node)):
                hooks.enter_context(node.register_hook(partial(_replace, derivative, node)))
        yield


def _replace(derivative: Callable[..., Gradients], node: graph.Node, fused: Gradients, given: Gradients) -> Any:
    if not torch.is_grad_enabled() or given[0] is None:
        return None
    plain = [*derivative(node, given[0]), *[None] * len(fused)]
    pairs = zip(fused, plain, strict=False)
    return tuple(None if theirs is None else _in_place_of(theirs, ours, node) for theirs, ours in pairs)


def _in_place_of(fused: Tensor, plain: Tensor | None, node: graph.Node) -> Tensor:
    if plain is None or not _agree(fused, plain):
        raise CurvError(f"{graph.kind_of(node)} has no second derivative, and its plain form has another gradient")
    return (plain.to_sparse(fused.sparse_dim()) if fused.is_sparse else plain).to(fused.dtype)


def _agree(fused: Tensor, plain: Tensor) -> bool:
    """Roughly: it is to catch a kernel whose conventions differ. An overflow is found later."""
    slack = 10 * tolerance(coarsest([fused.dtype, torch.float16]))
    return not sq_norm(plain - fused.detach().to_dense()) > slack**2 * sq_norm(plain) + torch.finfo(fused.dtype).eps


def _pull(function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the inputs, as a function of them and of `gradient`."""
    # Through views, since the inputs may be one tensor or depend on each other.
    inputs = [each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in inputs]
    output = function(*inputs)
    return torch.autograd.grad(output, inputs, gradient.to(output.dtype), create_graph=True, materialize_grads=True)


def _weight_norm(node: graph.Node, gradient: Tensor) -> Gradients:
    plain = partial(_plain_forms.weight_norm, dim=saved_by(node, "dim"))
    return _pull(plain, [saved_by(node, "v"), saved_by(node, "g")], gradient)


def _hardsigmoid(node: graph.Node, gradient: Tensor) -> Gradients:
    slopes = torch.ops.aten.hardsigmoid_backward(torch.ones_like(gradient), saved_by(node, "self").detach())
    return [gradient * slopes]


def _ctc_loss(node: graph.Node, gradient: Tensor) -> Gradients:
    """The fused kernel also adds the probabilities, which the `log_softmax` before it takes out again."""
    targets, frames, lengths, blank, zeroing = (
        saved_by(node, name) for name in ("targets", "input_lengths", "target_lengths", "blank", "zero_infinity")
    )

    def plain(log_probs: Tensor) -> Tensor:
        return _plain_forms.ctc_loss(log_probs.log_softmax(2), targets, frames, lengths, blank, 0, zeroing)

    return _pull(plain, [saved_by(node, "log_probs")], gradient)


def _embedding_bag(node: graph.Node, gradient: Tensor) -> Gradients:
    indices, offsets, mode, padding = (saved_by(node, name) for name in ("indices", "offsets", "mode", "padding_idx"))
    table, factors = saved_by(node, "weight"), saved_by(node, "per_sample_weights")
    if table is None:  # it is saved only where a gradient depends on it
        table = gradient.new_zeros(saved_by(node, "weight_sym_argsize_0"), gradient.shape[1])
    if mode == _MAX_MODE:
        chosen, is_filled = saved_by(node, "result3").long(), saved_by(node, "result2")[: len(gradient), None] > 0
        return _pull(lambda table: table.gather(0, chosen.clamp_min(0)) * is_filled, [table], gradient)

    def plain(table: Tensor, factors: Tensor | None = None) -> Tensor:
        closed, skipped = len(offsets) > shape_of(node)[0], padding if 0 <= padding < len(table) else None
        by_frequency = saved_by(node, "scale_grad_by_freq")
        options = by_frequency, mode, False, factors, closed, skipped
        return _plain_forms.embedding_bag(table, indices, offsets, *options)[0]

    return _pull(plain, [table] if factors is None else [table, factors], gradient)


def _attention(node: graph.Node, gradient: Tensor) -> Gradients:
    if saved_by(node, "dropout_p"):
        raise CurvError("fused attention's dropout cannot be drawn again. Use `curv.curvature`")
    query, key, value = (saved_by(node, name) for name in ("query", "key", "value"))
    mask = saved_by(node, "attn_mask", saved_by(node, "attn_bias"))
    scale = saved_by(node, "scale")
    plain = partial(_attend, query.shape[-1] ** -0.5 if scale is None else scale, saved_by(node, "is_causal"))
    return _AttentionGradient.apply(plain, gradient, query, key, value, *(() if mask is None else (mask,)))


def _attend(
    scale: float, is_causal: bool, rows: slice, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor
) -> Tensor:
    """The output for some of the queries."""
    dtype, groups = working_dtype(query.dtype), query.shape[1] // key.shape[1]
    key, value = (each.to(dtype).repeat_interleave(groups, 1) for each in (key, value))
    scores = (query[..., rows, :].to(dtype) * scale) @ key.mT
    for mask in masks:
        scores = scores + (mask[..., rows, :] if mask.shape[-2] > 1 else mask)
    if is_causal:
        places = torch.arange(max(query.shape[-2], key.shape[-2]), device=query.device)
        scores = scores.masked_fill(places[: query.shape[-2]][rows, None] < places[: key.shape[-2]], -inf)
    if not masks:
        return scores.softmax(-1) @ value
    is_empty = scores.detach().amax(-1, keepdim=True) == -inf  # a query that may see no key gets zeros
    return (scores.masked_fill(is_empty, 0).softmax(-1) @ value).masked_fill(is_empty, 0)


class _AttentionGradient(torch.autograd.Function):
    """From the output's gradient to those of query, key, value and a learned mask.

    It works on a few queries at a time and keeps no scores, so it needs no more memory than the fused kernel."""

    @staticmethod
    def forward(ctx: Any, plain: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.plain, ctx.count = plain, 3 + any(mask.requires_grad for mask in tensors[4:])
        ctx.save_for_backward(*tensors)
        totals = [torch.zeros_like(each, dtype=working_dtype(each.dtype)) for each in tensors[1 : 1 + ctx.count]]
        for _, parts in _in_chunks(ctx, tensors):
            for total, part in zip(totals, parts, strict=True):
                total += part.detach()
        return tuple(totals)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        totals = [torch.zeros_like(each, dtype=working_dtype(each.dtype)) for each in tensors[: 1 + ctx.count]]
        for inputs, parts in _in_chunks(ctx, tensors):
            found = torch.autograd.grad(parts, inputs, cotangents, materialize_grads=True)
            for total, part in zip(totals, found, strict=True):
                total += part
        return None, *totals, *[None] * (len(tensors) - len(totals))


def _in_chunks(ctx: Any, tensors: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], tuple[Tensor, ...]]]:
    """For each chunk of queries: new leaves for the tensors that vary, and the chunk's gradients as their function."""
    varying = [each.detach().to(working_dtype(each.dtype)).requires_grad_() for each in tensors[: 1 + ctx.count]]
    gradient, query, key, *others = *varying, *tensors[len(varying) :]
    most = max(_FEWEST_SCORES, _SCORES_PER_QUERY_ELEMENT * query.numel())
    length = max(most // (prod(query.shape[:-2]) * key.shape[-2]), 1)
    for start in range(0, query.shape[-2], length):
        rows = slice(start, start + length)
        with torch.enable_grad():
            output = ctx.plain(rows, query, key, *others)
            parts = torch.autograd.grad(output, varying[1:], gradient[..., rows, :], create_graph=True)
        yield varying, parts


_FUSED_ATTENTION = "FlashAttentionForCpu", "FlashAttention", "EfficientAttention", "CudnnAttention"
_DERIVATIVES: dict[str, Callable[[graph.Node, Tensor], Gradients]] = {
    **dict.fromkeys(graph.kinds(*(f"ScaledDotProduct{kernel}" for kernel in _FUSED_ATTENTION)), _attention),
    **dict.fromkeys(graph.kinds("WeightNormInterface"), _weight_norm),
    **dict.fromkeys(graph.kinds("Hardsigmoid"), _hardsigmoid),
    **dict.fromkeys(graph.kinds("CtcLoss"), _ctc_loss),
    **dict.fromkeys(graph.kinds("EmbeddingBag"), _embedding_bag),
}
