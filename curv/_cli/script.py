"""Running a script or a module as `python` would."""

import builtins
import os
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any

_MOST_ITEMS = 64  # of a container that is searched for the last loss


class Script:
    """After `run`, `failure` says how it failed, as in "raised ValueError", or is empty."""

    def __init__(self, name: str, arguments: list[str], is_module: bool) -> None:
        self.name, self.arguments, self.is_module = name, arguments, is_module
        self.failure = ""
        self._module = ModuleType("__main__")
        self._exit_variables: list[object] = []

    def run(self) -> None:
        """An exception is printed here, without curv's frames, and still ends the process as it would have."""
        vars(self._module).update(__annotations__={}, __builtins__=builtins)
        self._own_main, sys.modules["__main__"] = sys.modules["__main__"], self._module
        try:
            self._run()
        except SystemExit as stop:
            if stop.code not in (None, 0):
                self.failure = f"exited with status {stop.code if isinstance(stop.code, int) else 1}"
            self._exit_variables = _variables_in(stop.__traceback__)
            raise
        except BaseException as error:
            frames = _without_own_frames(error.__traceback__)
            self.failure = "was interrupted" if type(error) is KeyboardInterrupt else f"raised {type(error).__name__}"
            self._exit_variables = _variables_in(frames)
            sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(frames), frames
            sys.excepthook(type(error), error, frames)
            sys.excepthook = partial(_unless_printed, error, sys.excepthook)
            raise

    def variables(self) -> Iterator[object]:
        """The script's globals, the tensors in the frames that an exception left, and the items of small containers."""
        yield from self._exit_variables
        yield from _with_items(list(vars(self._module).values()))

    def _run(self) -> None:
        run_module: Callable[..., None] = runpy._run_module_as_main  # type: ignore[attr-defined]  # as `python` calls
        sys.argv = ["-m" if self.is_module else self.name, *self.arguments]
        path = os.path.join(os.getcwd(), self.name)
        if self.is_module:
            _search_first(os.getcwd())
            run_module(self.name)
        elif pkgutil.get_importer(path):  # a folder or a zip file with a `__main__.py`
            _search_first(path, always=True)
            run_module("__main__", alter_argv=False)
        else:
            _search_first(os.path.dirname(os.path.realpath(path)))
            with open(path, "rb") as file:
                code = pkgutil.read_code(file) if path.endswith(".pyc") else None
                code = code or compile(file.read(), path, "exec", dont_inherit=True)
            vars(self._module).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            exec(code, vars(self._module))


def _search_first(folder: str, always: bool = False) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _variables_in(frames: TracebackType | None) -> list[object]:
    """Only tensors are kept, since a reference to any other object would delay its finalizer."""
    values = [value for frame, _ in traceback.walk_tb(frames) for value in list(frame.f_locals.values())]
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    return [value for value in _with_items(values) if issubclass(type(value), tensor)]


def _with_items(values: list[Any]) -> Iterator[object]:
    for value in values:
        yield value
        for kind, items in ((dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__)):
            if issubclass(type(value), kind) and kind.__len__(value) <= _MOST_ITEMS:
                yield from list(items(value))


def _without_own_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") == __name__:
        frames = frames.tb_next
    return frames


def _unless_printed(printed: BaseException, hook: Any, kind: type, error: BaseException, frames: Any) -> None:
    if error is not printed:
        hook(kind, error, frames)
