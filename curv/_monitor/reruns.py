"""Running the user's graph backward again, before their own backward pass, without a trace."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curv import _torch
from curv._rows.precision import without_autocast
from curv._workload import graph
from curv._workload.rollback import RandomState

_COLLECTIVES = "dist", "gather", "reduce", "all_to_all", "alltoall", "parallel", "sync"


@contextmanager
def undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A checkpointed block runs again in each pass, and so would move running statistics and power iterations."""
    kept: dict[nn.Module, list[tuple[str, Tensor, Tensor]]] = {}

    def before_rerun(undo: ExitStack, module: nn.Module, args: Any) -> None:
        if module in kept:
            rewind(module)
        else:
            buffers = _torch.own_buffers(module).items()
            kept[module] = [(name, buffer, buffer.clone()) for name, buffer in buffers if buffer is not None]
            undo.callback(rewind, module)

    def rewind(module: nn.Module) -> None:
        for name, buffer, values in kept[module]:
            _torch.own_buffers(module)[name] = buffer
            buffer.data.copy_(values)  # unseen by the graph, which may have saved the buffer

    with ExitStack() as stack:
        for module in model.modules():
            if _torch.own_buffers(module) and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(before_rerun, stack), prepend=True))
        for tensor in _torch.retaining_gradients():
            stack.callback(setattr, tensor, "grad", None if tensor.grad is None else tensor.grad.clone())
        with torch.enable_grad(), without_autocast(device), RandomState(device).replayed():
            yield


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
