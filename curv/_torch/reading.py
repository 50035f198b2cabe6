"""What `curv run` needs to read a loop unseen. The functions that each step calls are torch's own, for speed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

from curv._torch.saved_hooks import saved_without_hooks

# Each is an owner and the name of its function.
ENGINE = torch.autograd, "_engine_run_backward"  # behind `backward()` and `autograd.grad`
OPTIMIZER_SETUP = Optimizer, "_patch_step_function"  # called by `__init__`, and by unpickling

in_functorch = torch._C._are_functorch_transforms_active
in_jit_trace = torch._C._is_tracing
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_profiling = torch.autograd._profiler_enabled
set_frame_compiler = torch._C._dynamo.eval_frame.set_eval_frame  # returns the one before

_TRACING_MODES = [getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]


def unobserved(function: Callable[..., Any], *args: Any) -> Any:
    """Call it unseen by dispatch modes and the profiler; or not at all while `make_fx` or its kin trace."""
    if any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
        return None
    was_profiling = is_profiling()
    try:
        if was_profiling:
            torch.autograd._enable_record_function(False)
        with _disable_current_modes():
            return function(*args)
    finally:
        if was_profiling:
            torch.autograd._enable_record_function(True)


def is_compilers_own(module: nn.Module) -> bool:
    """Whether `torch.compile` has made the module, to hold the tensors that a graph uses."""
    return "compile_subgraph_reason" in vars(module) or type(module).__name__ == "FakeRootModule"


def constant_factor(node: Any) -> Tensor | None:
    """By which the node multiplies, if that can be read without running a hook."""
    if type(node).__name__ != "MulBackward0" or node.next_functions[1][0] is not None:
        return None
    return saved_without_hooks(node, "other")


def current_scale(scaler: Any) -> Tensor | None:
    """A GradScaler's factor, still on its device. None if the scaler is off, or unused so far."""
    return scaler._scale if scaler._enabled else None


def shard(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor, or else the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def differences(first: list[Tensor], second: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_sub(first, second)
