"""What `curv check` needs to probe a script's own graph."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.overrides import TorchFunctionMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

from curv._torch.compiler import eager, skipped_by_compiler
from curv._torch.nodes import in_backward, remove_mode
from curv._torch.patches import replaced

_NEED_THE_COMPILER = "torch._higher_order_ops", "torch.nn.attention"
_MODULE_CALL = nn.Module._call_impl.__code__


class _Engine:
    """Stands in for autograd's engine, below all wrappers of `backward()`. `edit` may change a pass's arguments."""

    def __init__(self, edit: Callable[[Any, tuple[Any, ...]], tuple[Any, ...]]) -> None:
        self._engine, self._edit = Variable._execution_engine, edit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, roots: Any, *args: Any, **options: Any) -> Any:
        args = self._edit(roots, args) if options.get("accumulate_grad") else args
        return self._engine.run_backward(roots, *args, **options)


@contextmanager
def keeping_graph(loss: Tensor) -> Iterator[list[bool]]:
    """`loss.backward()` keeps its graph. Yields a list, which gets the `retain_graph` that the caller had given."""
    asked: list[bool] = []

    def edit(roots: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if roots[0] is not loss:
            return args
        asked.append(args[1])
        return args[0], True, *args[2:]

    with replaced([(Variable, "_execution_engine", _Engine(edit))]):
        yield asked


def refusing_nested_backward(error: Callable[[], Exception]) -> AbstractContextManager[None]:
    """A `backward()` inside another pass, as in a reversible network, raises before it adds to any `.grad`."""

    def edit(roots: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if in_backward():
            raise error()
        return args

    return replaced([(Variable, "_execution_engine", _Engine(edit))])


@contextmanager
def between_backward_calls(mode: TorchFunctionMode) -> Iterator[None]:
    """Keeps the mode on the stack, except in `backward()`. So it can also be removed during such a call."""
    is_on = True

    def without_mode(backward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(backward)
        @skipped_by_compiler
        def call(*args: Any, **options: Any) -> Any:
            was_there = remove_mode(mode)
            try:
                return backward(*args, **options)
            finally:
                if was_there and is_on:
                    _push_below_others(mode)

        return call

    with replaced((owner, "backward", without_mode(owner.backward)) for owner in (Tensor, torch.autograd)):
        _push_below_others(mode)
        try:
            yield
        finally:
            is_on = False
            remove_mode(mode)


def _push_below_others(mode: TorchFunctionMode) -> None:
    """So that the end of the script's own `with` block pops its own mode. The default device's must stay lowest."""
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    others = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    others.insert(int(bool(others) and others[0] is default), mode)
    for each in others:
        torch.overrides._push_mode(each)


@contextmanager
def script_uncompiled() -> Iterator[None]:
    """As `eager`, but torch's own operators that need the compiler, such as `torch.cond`, still get it."""
    compile = torch.compile

    @wraps(compile)
    def compile_for_operators(*args: Any, **options: Any) -> Any:
        compiled = compile(*args, **options)
        if not sys._getframe(1).f_globals["__name__"].startswith(_NEED_THE_COMPILER):
            return compiled

        def call(*args: Any, **options: Any) -> Any:
            with torch.compiler.set_stance("default"):
                return compiled(*args, **options)

        return call

    with eager, replaced([(torch, "compile", compile_for_operators)]):
        yield


def noting_batch_sizes(note: Callable[[int], None]) -> AbstractContextManager[None]:
    """Calls `note` with a DataLoader's batch size, each time that it yields."""
    fetch = _BaseDataLoaderIter.__next__

    @wraps(fetch)
    def noted(iterator: Any) -> Any:
        if isinstance(size := getattr(iterator._index_sampler, "batch_size", None), int):
            note(size)
        return fetch(iterator)

    return replaced([(_BaseDataLoaderIter, "__next__", noted)])


def calling_module(frame: FrameType | None) -> nn.Module | None:
    """The innermost module whose call has led to this frame."""
    while frame and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base
