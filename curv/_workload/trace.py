"""Records the torch calls of the user's forward pass.

A change in them shows that a remembered self-check is out of date, wherever the setting that caused it is kept."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from curv._torch import SharedPatch, function_modes
from curv._workload.pooling import Pooling

_ORDERING = frozenset({"argsort", "sort", "msort", "topk", "randperm"})
_SCALING = frozenset({"mul", "mul_", "__mul__", "__rmul__", "__imul__", "multiply", "lerp", "addcmul"})


class TracedCalls:
    """The torch calls of one pass over a batch of `examples` examples."""

    def __init__(self, examples: int) -> None:
        self._examples = examples
        self.calls: list[tuple[Any, ...]] = []
        """The name and the non-tensor arguments of each call."""
        self.factors: list[Tensor] = []
        """The vectors and numbers that scale all examples alike. One that is zero switches a part of the code off."""
        self.pooling = Pooling(examples)

    def add(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.calls.append((name, *map(_option, (*args, *kwargs.values()) if kwargs else args)))
        self.pooling.see(name, args, kwargs, result)
        if name in _SCALING:
            self.factors += filter(self._is_shared_vector, args)

    def _is_shared_vector(self, value: Any) -> bool:
        if not (isinstance(value, Tensor) and value.is_leaf and value.is_floating_point()) or value.is_nested:
            return False
        return value.numel() in (1, *value.shape) and value.shape[:1] != (self._examples,)

    @property
    def orders(self) -> bool:
        """Whether the pass sorts or shuffles, so that the layout of the examples may change between batches."""
        return any(call[0] in _ORDERING for call in self.calls)


class Trace(TorchFunctionMode):
    """Records torch calls that run within both `recording` and `watched`."""

    def __init__(self) -> None:
        super().__init__()
        self._recording: TracedCalls | None = None

    @contextmanager
    def recording(self, examples: int) -> Iterator[TracedCalls]:
        """Starts a new record, which is complete when the block ends."""
        self._recording = TracedCalls(examples)
        try:
            with _noticing_scripts:
                yield self._recording
        finally:
            self._recording = None

    def watched(self) -> AbstractContextManager[Any]:
        """Returns the context in which to run the user's code."""
        return nullcontext() if self._recording is None else self

    def note_script(self) -> None:
        """TorchScript hides its calls, so any of them may combine the examples."""
        if self._recording is not None:
            self._recording.pooling.found = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := getattr(func, "__name__", "")) != "__get__" and self._recording is not None:
            self._recording.add(name, args, kwargs or {}, result)
        return result


@SharedPatch
@contextmanager
def _noticing_scripts() -> Iterator[None]:
    """Tells each active `Trace` when a scripted or traced function or module is called."""

    def noticing(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            for mode in function_modes():
                if isinstance(mode, Trace):
                    mode.note_script()
            return call(*args, **kwargs)

        return wrapper

    with ExitStack() as undo:
        for kind in filter(None, (getattr(torch, name, None) for name in ("ScriptFunction", "ScriptMethod"))):
            undo.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            kind.__call__ = noticing(kind.__call__)
        yield


def _option(value: Any) -> Hashable:
    """Returns a hashable summary of one argument. Tensors are data, and are left out."""
    if isinstance(value, Tensor):
        return None
    if isinstance(value, int | str):
        return value
    if isinstance(value, float):  # by its size, since a schedule changes it at each step
        return bool(value), value == 1, math.frexp(value)[1]
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return tuple(map(_option, value)) if isinstance(value, tuple | list) else None
