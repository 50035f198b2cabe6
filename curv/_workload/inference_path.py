"""Keeps `nn.TransformerEncoder` on its path for inference, which returns zeros at the padding.

It leaves that path under any `TorchFunctionMode`, so curv would see other values than the user's own pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import nn

from curv._torch import SharedPatch, without_function_modes
from curv._tree import tensors_in


@SharedPatch
@contextmanager
def keeping_inference_paths() -> Iterator[None]:
    original = nn.TransformerEncoder.forward

    @wraps(original)
    def forward(module: nn.TransformerEncoder, /, *args: Any, **kwargs: Any) -> Any:
        tensors = *module.parameters(), *tensors_in((args, kwargs))
        is_trained = module.training or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        with nullcontext() if is_trained else without_function_modes():
            return original(module, *args, **kwargs)

    nn.TransformerEncoder.forward = forward  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        nn.TransformerEncoder.forward = original  # type: ignore[method-assign]
