"""Running a script or a module as `python` would."""

import os
import runpy
import sys
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple


class Script(NamedTuple):
    name: str
    arguments: list[str]
    is_module: bool

    def run(self) -> None:
        """An exception is printed here, without curv's frames, and still ends the process as it would have."""
        sys.argv = [self.name, *self.arguments]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.name))
        try:
            if self.is_module:
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                self._run_file()
        except SystemExit:
            raise
        except BaseException as error:
            frames = _own_frames(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.excepthook = partial(_unless_printed, error, sys.excepthook)
            raise

    def _run_file(self) -> None:
        if os.path.isdir(self.name):
            runpy.run_path(self.name, run_name="__main__")
            return
        # runpy gives `__file__` and `sys.argv[0]` one value, and drops the module before exit handlers run.
        path, module = os.path.abspath(self.name), type(sys)("__main__")
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        module.__file__ = path
        sys.modules["__main__"] = module
        exec(code, vars(module))


def _own_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames


def _unless_printed(printed: BaseException, hook: Any, kind: type, error: BaseException, frames: Any) -> None:
    if error is not printed:
        hook(kind, error, frames)
