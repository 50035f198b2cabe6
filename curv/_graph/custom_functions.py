"""Lets curv backpropagate many times through custom autograd Functions that reuse memory, as fused kernels do."""

import weakref
from functools import partial
from typing import Any

from torch import Tensor, nn

from curv._errors import attempt
from curv._graph import graph
from curv._torch import register_own_hooks, saved_tensor_slots
from curv._tree import map_tensors


def make_repeatable(loss: Tensor) -> bool:
    """Gives each custom backward behind `loss` copies of its saved tensors, attributes and gradients, at every call.

    Returns whether the graph has any custom Function."""
    nodes = list(filter(graph.is_foreign, graph.walk([graph.edge_of(loss)])))
    for node in nodes:
        if node.metadata.setdefault("curv.repeatable", marker := object()) is not marker:
            continue
        for slot in saved_tensor_slots(node):
            with attempt():  # it may be None, or have hooks already: a checkpoint computes it anew each time
                register_own_hooks(slot, _pack, _copied)
        # A weak reference, since Python's collector cannot see a cycle through a node.
        node.register_prehook(partial(_give_copies, weakref.ref(node), dict(vars(node))))
    return bool(nodes)


def _pack(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach()


def _copied(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()


def _give_copies(node: Any, attributes: dict[str, Any], gradients: tuple[Tensor | None, ...]) -> Any:
    vars(node()).update(map_tensors(_copied, attributes, records=False))
    return map_tensors(Tensor.clone, gradients)
