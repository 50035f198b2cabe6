"""Checks of what the user computes after the model, where no hook sees it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from curv._errors import attempt
from curv._graph import graph
from curv._state.random_state import draws_undone
from curv._torch import backward_of, sequence_number, shape_of


def halves(tensor: Tensor) -> Iterator[Tensor]:
    """Two masks that broadcast to the tensor: its first half of rows, and every other row."""
    index = torch.arange(len(tensor), device=tensor.device).view(-1, *[1] * (tensor.ndim - 1))
    yield 2 * index < len(tensor)
    yield index % 2 == 0


def couples_examples(seeds: Mapping[graph.Edge, Tensor], outputs: Collection[graph.Edge]) -> bool:
    """Whether the loss's Hessian in the model's `outputs` has entries between examples. False if it has no Hessian.

    `seeds` are the gradients that the user's backward pass starts from."""
    with attempt(), draws_undone(next(iter(seeds.values())).device):
        with torch.enable_grad():
            slopes = [slope for slope in _gradients(seeds, outputs) if slope.grad_fn]
        for masks in zip(*map(halves, slopes), strict=True):
            vectors = {graph.edge_of(s): torch.randn_like(s) * mask for s, mask in zip(slopes, masks, strict=True)}
            with torch.no_grad():
                if any(_reaches_others(product, masks[0].flatten()) for product in _gradients(vectors, outputs)):
                    return True
    return False


def _reaches_others(product: Tensor, rows: Tensor) -> bool:
    """Whether a Hessian-vector product is above rounding outside `rows`. The terms of `x.norm() ** 2` only cancel."""
    tolerance, values = torch.finfo(product.dtype).eps ** 0.5, product.nan_to_num(0, 0, 0).float()
    return bool(values[~rows].norm() > tolerance * values[rows].norm() / values.numel() ** 0.5)


def _gradients(seeds: Mapping[graph.Edge, Tensor], outputs: Collection[graph.Edge]) -> list[Tensor]:
    """At those of `outputs` that are reached. Unlike `autograd.grad`, it runs none of the user's hooks."""
    arrived: dict[graph.Node, dict[int, Tensor]] = defaultdict(dict)
    found: dict[graph.Edge, Tensor] = {}
    leads_to_output = graph.Ancestry({node for node, _ in outputs}.__contains__)

    def add(edge: graph.Edge, gradient: Tensor) -> None:
        gradient = gradient.sum_to_size(shape_of(*edge))
        if edge in outputs:
            found[edge] = found.get(edge, 0) + gradient
        else:
            arrived[edge[0]][edge[1]] = arrived[edge[0]].get(edge[1], 0) + gradient

    for edge, gradient in seeds.items():
        add(edge, gradient)
    for node in sorted(filter(leads_to_output, graph.walk(seeds, outputs)), key=sequence_number, reverse=True):
        if node in arrived:
            for edge, source in zip(node.next_functions, backward_of(node, arrived.pop(node)), strict=True):
                if source is not None and leads_to_output(edge[0]):
                    add(edge, source)
    return list(found.values())
