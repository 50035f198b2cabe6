"""Reruns the model with forward hooks, so that an error message can name the module at fault."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curv._errors import CurvError
from curv._tree import tensors_in
from curv._workload.batch import Batch
from curv._workload.parameters import describe
from curv._workload.workload import Evaluation, Workload


class NotFinite(CurvError):
    """A loss, gradient or curvature is NaN or infinite."""


def watch_modules(
    workload: Workload, evaluation: Evaluation, batch: Batch, see: Callable[[str, nn.Module, list[Tensor]], None]
) -> None:
    """Reruns `batch` with the same dropout, and calls `see(name, module, outputs)` after each module's forward."""

    def hook(name: str, module: nn.Module, args: Any, output: Any) -> None:
        see(name, module, [tensor.detach() for tensor in tensors_in(output) if tensor.is_floating_point()])

    with torch.enable_grad(), ExitStack() as stack:  # this may run inside a backward pass
        for name, module in workload.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
                stack.enter_context(module.register_forward_hook(partial(hook, name)))
        workload.replay(evaluation, batch)


def not_finite(workload: Workload, evaluation: Evaluation, parameter: str | None = None) -> NotFinite:
    """An error that names where NaN or infinity first appears. `parameter` is the first one with such a gradient."""
    found: list[tuple[bool, str]] = []

    def see(name: str, module: nn.Module, outputs: list[Tensor]) -> None:
        for output in outputs:
            if not output.isfinite().all():
                may_be_a_mask = bool((output.isfinite() | output.isneginf()).all())
                broken = [key for key, value in module.named_parameters(name, False) if not value.isfinite().all()]
                cause = f", whose parameter `{broken[0]}` holds them" if broken else ""
                found.append((may_be_a_mask, f"the output of {describe(name, module)}{cause}"))

    batch = evaluation.batch
    watch_modules(workload, evaluation, batch, see)
    if found:
        place = min(found, key=lambda entry: entry[0])[1]
    elif parameter:
        place = f"the backward pass, at `{parameter}` (or its squared gradient overflows)"
    else:
        place = "the loss; the model's output is finite"
    for role, part in (("inputs", batch.inputs), ("targets", batch.targets)):
        if any(not tensor.isfinite().all() for tensor in tensors_in(part)):
            place = f"the {role}, and then in {place}"
    return NotFinite(f"NaN or infinite values first appear in {place}.")
