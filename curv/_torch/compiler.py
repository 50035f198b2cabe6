"""Hooks and wrappers that leave `torch.compile` undisturbed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from curv._torch.modules import uncopied
from curv._torch.nodes import in_transform
from curv._torch.patches import SharedPatch

Function = TypeVar("Function", bound=Callable[..., Any])
_FRAMES: Any = torch._C._dynamo.eval_frame
# Compiled code passes over new hooks.
eager = SharedPatch(lambda: torch.compiler.set_stance("force_eager"))


def compiler_is_loaded() -> bool:
    """If it is not, nothing is compiled, and `eager` would only spend a second on importing it."""
    return "torch._dynamo" in sys.modules


def may_recompile() -> bool:
    """False if the user has made one more compilation an error, or a reason to run eagerly."""
    if not compiler_is_loaded():
        return True
    stance = torch._dynamo.eval_frame._stance.stance
    return stance in ("default", "force_eager") and not torch._dynamo.config.error_on_recompile


def is_compiled(module: nn.Module) -> bool:
    """Whether it is `torch.compile`'s wrapper, or has had its own `compile` called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def outermost_compiled(model: nn.Module) -> nn.Module | None:
    """Of the model and its wrappers."""
    if is_compiled(model):
        return model
    return outermost_compiled(model.module) if isinstance(model, DistributedDataParallel) else None


@contextmanager
def around_calls(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> Iterator[None]:
    """Call `before(module, args, kwargs)` and `after(module, args, output)`, outside the module's own `compile`."""
    if (inner := module._compiled_call_impl) is None:
        with (
            uncopied(module.register_forward_pre_hook(before, with_kwargs=True)),
            uncopied(module.register_forward_hook(after, always_call=True)),
        ):
            yield
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        before(module, args, kwargs)
        output = None
        try:
            output = inner(*args, **kwargs)
            return output
        finally:
            after(module, args, output)

    module._compiled_call_impl = call
    try:
        yield
    finally:
        if module._compiled_call_impl is call:
            module._compiled_call_impl = inner


def skipped_by_compiler(function: Function) -> Function:
    """The compiler starts no trace at this function. Unlike `torch.compiler.disable`, it breaks no caller's graph."""
    if hasattr(_FRAMES, "set_code_exec_strategy"):
        actions = _FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT  # for it, and for what it calls
        _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(*actions))
    else:
        _FRAMES.skip_code(function.__code__)
    return function


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler."""

    @skipped_by_compiler
    @wraps(function)
    def run(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args)
        compiler = _FRAMES.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            _FRAMES.set_eval_frame(compiler)

    return cast(Function, run)


def untraced(hook: Callable[..., Any], if_compiled: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A hook that does nothing in a trace or transform. Between the graphs of compiled code, `if_compiled` runs."""

    @skipped_by_compiler
    def run(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        compiler = _FRAMES.set_eval_frame(None)
        try:
            chosen = hook if compiler is None else if_compiled
            return None if chosen is None or in_transform() else chosen(*args)
        finally:
            _FRAMES.set_eval_frame(compiler)

    return run
