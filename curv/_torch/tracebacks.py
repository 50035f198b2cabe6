"""Leaving a wrapper's frame out of the tracebacks that pass through it."""

import ctypes
import sys

from curv._torch.compiler import skipped_by_compiler


@skipped_by_compiler
def drop_own_frame(error: BaseException) -> None:
    """Call it in an `except` block, before a bare `raise`. The traceback then reads as it does without the caller."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    if sys.version_info < (3, 11):  # `raise` takes the traceback from `sys.exc_info()`, which only C can set
        info = [ctypes.py_object(part) for part in (type(error), error, error.__traceback__)]
        for part in info:
            ctypes.pythonapi.Py_IncRef(part)  # the next call takes over these references
        ctypes.pythonapi.PyErr_SetExcInfo(*info)
