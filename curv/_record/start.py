"""The recording of one process, from before torch is imported to the end."""

import os
import threading
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from curv._errors import from_signal_handler
from curv._record.children import record_in_spawned, when_child_ends
from curv._record.imports import after_import
from curv._record.settings import RunSettings

if TYPE_CHECKING:
    from curv._record.hooks import RecorderHooks


class Recording:
    """Starts to read the training loop once torch is imported, in this process and in those that it starts."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._hooks: RecorderHooks | None = None
        self._notes: list[str] = []
        self.failure = ""  # how the script failed, as in "raised ValueError"
        after_import("multiprocessing.process", partial(when_child_ends, self._end_child))
        after_import("multiprocessing.spawn", partial(record_in_spawned, settings))
        after_import("torch", self._install)
        threading.excepthook = partial(self._thread_failed, threading.excepthook)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_anew)

    def end(self, variables: Iterable[object] = ()) -> list[str]:
        """Finishes the logs, and returns the notes that no log holds. `variables` are the script's at its exit."""
        return self._notes + (self._hooks.end(self.failure, variables) if self._hooks else [])

    def _install(self) -> None:
        try:
            from curv._record.hooks import RecorderHooks

            self._hooks = RecorderHooks(self._settings)
            if self._settings.probes:
                from curv._record.step_limit import StepLimit

                StepLimit(self._settings, self._hooks.steps, self._stop)
        except Exception as error:  # else it would look like a failure of the script's `import torch`
            if from_signal_handler(error):
                raise
            self._notes.append(f"could not start: {type(error).__name__}: {error}")

    def _stop(self) -> list[str]:
        assert self._hooks
        return self._notes + self._hooks.end(self.failure, (), is_stopped=True)

    def _start_anew(self) -> None:
        self.failure = ""
        if self._hooks:
            self._hooks.start_anew()

    def _end_child(self, status: int) -> None:
        self.failure = f"exited with status {status}" if status else self.failure
        self.end()

    def _thread_failed(self, show: Any, details: Any) -> None:
        if details.exc_type is not SystemExit:
            self.failure = self.failure or f"raised {details.exc_type.__name__} in a thread"
        show(details)
