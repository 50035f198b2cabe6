"""The errors that curv raises, and helpers for catching those of other code."""

import inspect
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any


class CurvError(Exception):
    """The base of every error that curv raises. The message names the cause and a remedy."""


class InputError(CurvError, ValueError):
    """An argument that curv cannot work with."""


class MemoryLimitError(CurvError):
    """Work that was refused because it would not fit in memory."""


class InteractionError(CurvError):
    """The examples depend on each other, in the model or in the loss, so none has a gradient of its own."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. The CPU's allocator raises a plain RuntimeError, so its text is checked."""
    from torch import OutOfMemoryError  # `curv run` imports this module before the script imports torch

    return isinstance(error, MemoryError | OutOfMemoryError) or "can't allocate memory" in str(error)


def from_signal_handler(error: BaseException) -> bool:
    """Whether a signal handler raised this error. Python can run a handler in the middle of curv's code.

    Code that catches `Exception` must raise such an error again, since it is meant for the user's program."""
    installed = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A handler that has uninstalled itself is recognised by its argument, the interrupted frame.
    return any(frame.f_code in installed or _receives(frame, caller) for caller, frame in pairwise(frames))


def _code_of(handler: Any) -> CodeType | None:
    if isinstance(handler, partial):
        return _code_of(handler.func)
    return getattr(handler if inspect.isroutine(handler) else type(handler).__call__, "__code__", None)


def _receives(frame: FrameType, value: object) -> bool:
    names, rest, _, variables = inspect.getargvalues(frame)
    packed = variables.get(rest or "")
    return any(each is value for each in (*map(variables.get, names), *(packed if type(packed) is tuple else ())))


@contextmanager
def file_errors(action: str) -> Iterator[None]:
    """Turn an `OSError` into an `InputError` that reads "cannot {action}: {its reason}"."""
    try:
        yield
    except OSError as error:
        if from_signal_handler(error):  # TimeoutError is an OSError
            raise
        raise InputError(f"cannot {action}: {error.strerror}") from error


@contextmanager
def attempt() -> Iterator[None]:
    """Suppress errors in a block that runs the user's code on altered inputs. Out-of-memory errors still raise."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or from_signal_handler(error):
            raise
