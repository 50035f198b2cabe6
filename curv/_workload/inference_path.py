"""Keeps `nn.TransformerEncoder` on its path for inference, which returns zeros at the padding.

It leaves that path under any `TorchFunctionMode`, so curv would see other values than the user's own pass.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from curv._torch import without_function_modes
from curv._workload.training_step import shadowed
from curv._workload.tree import tensors_in


@contextmanager
def keeping_inference_paths(modules: Iterable[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, nn.TransformerEncoder) and not module.training:
                stack.enter_context(shadowed(module, "forward", partial(_run, module, module.forward)))
        yield


def _run(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tensors = *module.parameters(), *tensors_in((args, kwargs))
    builds_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    with nullcontext() if builds_graph else without_function_modes():
        return forward(*args, **kwargs)
