"""What `curv check` needs to probe a script's own graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.overrides import TorchFunctionMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

from curv._torch.compiler import skipped_by_compiler
from curv._torch.nodes import remove_mode
from curv._torch.patches import replaced

_MODULE_CALL = nn.Module._call_impl.__code__


class KeepingEngine:
    """Stands in for autograd's engine, and keeps the graph of one pass, whatever its caller has asked for.

    `would_keep` is what the caller had asked for. Wrappers of `backward()` still see the caller's own arguments.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self._engine, self._root, self.would_keep = Variable._execution_engine, roots[0], True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, roots: Any, *args: Any, **options: Any) -> Any:
        if roots[0] is self._root and options.get("accumulate_grad"):
            self.would_keep, args = args[1], (args[0], True, *args[2:])
        return self._engine.run_backward(roots, *args, **options)

    def installed(self) -> AbstractContextManager[None]:
        return replaced([(Variable, "_execution_engine", self)])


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
