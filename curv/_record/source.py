"""Finds the line of the user's code that led to the current call."""

import os
import sys
import sysconfig
from functools import lru_cache
from types import FrameType

_FRAMEWORKS = {"curv", "torch", "accelerate", "transformers", "lightning", "pytorch_lightning", "lightning_fabric"}
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def user_line() -> str | None:
    """The innermost line on the stack that is the user's, as "train.py:41".

    Under a framework's trainer that is the call of `fit` or `train`. If the user's own code is an installed package,
    it is the innermost line outside the known frameworks.
    """
    frame: FrameType | None = sys._getframe(1)
    installed = None
    while frame:
        path, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _FRAMEWORKS and not path.startswith("<"):
            if not _INSTALLED.isdisjoint(path.split(os.sep)):
                installed = installed or f"{_short(path)}:{frame.f_lineno}"
            elif not path.startswith(_STANDARD_LIBRARY):
                return f"{_short(path)}:{frame.f_lineno}"
        frame = frame.f_back
    return installed


@lru_cache(maxsize=256)
def _short(path: str) -> str:
    """The path from the working directory if the file is under it, or else the file's name."""
    try:
        inside = os.path.abspath(path).removeprefix(os.getcwd() + os.sep)
    except OSError:  # the script has deleted its working directory
        inside = path
    name = os.path.basename(path) if os.path.isabs(inside) else inside
    return name.encode(errors="replace").decode()
