"""Decides whether it is safe to run extra backward passes through the user's graph.

Only graphs without side effects are allowed: torch's own nodes, without hooks, and with memory to spare. Such a
pass runs none of the user's code, draws no random number and writes to no tensor.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import prod

import torch

from curv import _torch
from curv._budget import Budget
from curv._capture.taps import is_tap
from curv._graph import graph
from curv._rows.precision import without_autocast

COMPILED = "compiled code allows none (a Monitor with eager=True runs its measured steps uncompiled)"
_HOOK = "they would run a gradient hook or add to a retained gradient"
_VIEWS = graph.REARRANGING - graph.kinds("ToCopy", "Clone") | graph.kinds("T", "Expand", "Select")
_LARGEST_ALIVE = 4  # gradients of the largest activation's size that one pass holds at once
_GRAPHS_TWICE = 4  # copies of all activations: the gradient's own graph, and a pass through both


@contextmanager
def rerunning(device: torch.device) -> Iterator[None]:
    with torch.enable_grad(), without_autocast(device):
        yield


def obstacle_to_rerun(nodes: Sequence[graph.Node], device: torch.device, twice: bool = False) -> str:
    """Why these nodes allow no extra passes, or "" if they do. `twice` is for second derivatives."""
    for node in nodes:
        if obstacle := _obstacle_at(node):
            return obstacle
    if _torch.has_older_part(nodes):
        return "part of the graph, made before this step or in another thread, may have hooks that they would run"
    return "" if Budget(None, device).fits(_bytes_needed(nodes, twice)) else "there is no memory to spare for them"


def is_compiled_graph(node: graph.Node) -> bool:
    return graph.kind_of(node).startswith("CompiledFunction")


def _obstacle_at(node: graph.Node) -> str:
    kind = graph.kind_of(node)
    if kind == "CopySlices" and (function := _torch.hidden_function()):
        return f"they would run the custom code of {function}"
    if kind == "AccumulateGrad":  # extra passes do not run this node, so hooks on it, such as DDP's, are harmless
        if _torch.is_sharded(node.variable):
            return "the parameters are sharded"
        return _HOOK if _torch.gradient_hooks(node.variable) else ""
    if kind == _torch.DDP_OUTPUT_NODE:
        if _torch.awaits_static_graph(node):
            return "DDP would record them as its static graph"
    elif not (_torch.is_builtin(node) or is_tap(node)):
        return _foreign(node)
    if _torch.has_saved_hooks(node):
        return "they would run a checkpoint or another hook on saved tensors"
    if _torch.saves_subclass(node):
        return "they would run a tensor subclass's own operations"
    return _HOOK if _torch.has_tensor_hook(node) or _torch.has_node_hook(node) else ""


def _foreign(node: graph.Node) -> str:
    if is_compiled_graph(node):
        return COMPILED
    known = {"CheckpointFunctionBackward": "a checkpoint", "BackwardHookFunctionBackward": "a module's backward hook"}
    return f"they would run {known.get(graph.kind_of(node), f'the custom code of {node.name()}')}"


def _bytes_needed(nodes: Iterable[graph.Node], twice: bool) -> int:
    """Estimates the memory for an extra pass, beyond what the graph already holds."""
    leaves, activations = 0, [0]
    for node in nodes:
        if (kind := graph.kind_of(node)) == "AccumulateGrad":
            leaves += node.variable.nbytes
        elif kind not in _VIEWS and kind != _torch.DDP_OUTPUT_NODE and not is_tap(node):
            activations.append(prod(_torch.shape_of(node)) * _torch.dtype_of(node).itemsize)
    return 2 * leaves + (_GRAPHS_TWICE * sum(activations) if twice else _LARGEST_ALIVE * max(activations))
