"""The errors that curv raises."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class CurvError(Exception):
    """The base of every error that curv raises. The message names the cause and a remedy."""


class InputError(CurvError, ValueError):
    """An argument that curv cannot work with."""


class MemoryLimitError(CurvError):
    """Work that was refused because it would not fit in memory."""


class InteractionError(CurvError):
    """The examples depend on each other, in the model or in the loss, so none has a gradient of its own."""


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def attempt() -> Iterator[None]:
    """Leave the block if the user's code fails on a batch that curv has altered. Running out of memory still raises."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
