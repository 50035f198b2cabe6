"""The torch calls of the user's code, which show a switch wherever it is kept: in a global, a class, a config."""

import math
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_ORDERING = frozenset({"argsort", "sort", "msort", "topk", "randperm"})


class Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, ...]] | None = None

    @contextmanager
    def recording(self) -> Iterator[list[tuple[Any, ...]]]:
        """Each call's name and options, from all that runs `watched` within the block."""
        self._calls = []
        try:
            yield self._calls
        finally:
            self._calls = None

    def watched(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._calls is None else self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) != "__get__" and self._calls is not None:
            self._calls.append((name, *map(_option, (*args, *kwargs.values()) if kwargs else args)))
        return func(*args, **(kwargs or {}))


def orders(calls: list[tuple[Any, ...]]) -> bool:
    """Whether they find an order, which may leave one batch's examples in place and not another's."""
    return any(call[0] in _ORDERING for call in calls)


def _option(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return None
    if isinstance(value, int | str):
        return value
    if isinstance(value, float):  # by its size, since a schedule changes it at each step
        return bool(value), value == 1, math.frexp(value)[1]
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return tuple(map(_option, value)) if isinstance(value, tuple | list) else None
