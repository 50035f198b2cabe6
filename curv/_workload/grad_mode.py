"""The autograd and precision settings under which curv runs a model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from curv import _torch
from curv._rows.precision import without_autocast


@contextmanager
def differentiable(device: torch.device, keep_tf32: bool = False) -> Iterator[None]:
    """Eager, with gradients, and without autocast or TF32, whatever context the caller is in."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(without_autocast(device))
        if device.type == "cuda" and not keep_tf32:
            stack.enter_context(_torch.without_tf32)
        if _torch.compiler_is_loaded():
            stack.enter_context(_torch.eager)
        yield
