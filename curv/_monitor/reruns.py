"""Running the user's graph backward again, before their own backward pass, without a trace."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from curv import _torch
from curv._workload import graph
from curv._workload.rollback import RandomState

_COLLECTIVES = "dist", "gather", "reduce", "all_to_all", "alltoall", "parallel", "sync"


@contextmanager
def undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A checkpointed block runs again in each pass, and so would move BatchNorm's running statistics."""
    layers = [layer for layer in model.modules() if isinstance(layer, _torch.BatchNorm)]
    kept = [(buffer, buffer.clone()) for layer in layers for buffer in layer.buffers()]
    try:
        with torch.enable_grad(), torch.autocast(device.type, enabled=False), RandomState(device).replayed():
            yield
    finally:
        for buffer, values in kept:
            buffer.data.copy_(values)  # unseen by the graph, which has saved the buffer


@contextmanager
def repeatable(nodes: Iterable[graph.Node]) -> Iterator[None]:
    """Custom Functions are written for one backward pass, and may use up what they saved."""
    with ExitStack() as stack:
        for node in nodes:
            if graph.is_foreign(node) and graph.kind_of(node) != _torch.DDP_OUTPUT_NODE:
                stack.enter_context(_torch.repeatable(node))
        yield


def collective_in(nodes: Iterable[graph.Node]) -> str:
    """A custom Function whose backward seems to wait for the other ranks, so that one rank cannot rerun it alone."""
    foreign = (node for node in nodes if graph.is_foreign(node) and graph.kind_of(node) != _torch.DDP_OUTPUT_NODE)
    functions: set[Any] = set(map(_torch.function_of, foreign))
    for function in functions:
        code = getattr(inspect.unwrap(function.backward), "__code__", None)
        words = " ".join([function.__module__, function.__name__, *(code.co_names if code else ())]).lower()
        if any(word in words for word in _COLLECTIVES):
            return function.__name__
    return ""
