"""Halts a training process of `curv check` after its last step, to wait there until the command kills it."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from curv._record.log_file import rank_and_count
from curv._record.settings import RunSettings
from curv._record.stop_files import StopFiles
from curv._torch import ENGINE, in_backward, skipped_by_compiler, uncompiled


class StepLimit:
    """Make it after the recorder's hooks, so that its own run outside them.

    `count_steps` gives None once the recording has failed. `end` finishes the logs, and returns their notes.
    """

    def __init__(self, settings: RunSettings, count_steps: Callable[[], int | None], end: Callable[[], list[str]]):
        self._settings, self._count_steps, self._end, self._files = settings, count_steps, end, StopFiles(settings)
        self._process, self._started, self._steps = 0, 0.0, 0
        self._has_seen_step_call = False
        run, review = getattr(*ENGINE), uncompiled(self._review)

        @wraps(run)
        @skipped_by_compiler
        def run_backward(*args: Any, **options: Any) -> Any:
            result = run(*args, **options)
            if options.get("accumulate_grad") and not is_dynamo_compiling():
                review()
            return result

        @skipped_by_compiler
        def after_step(*_: Any) -> None:
            if not is_dynamo_compiling():
                self._has_seen_step_call = True
                review()

        setattr(*ENGINE, run_backward)
        register_optimizer_step_post_hook(after_step)

    def _review(self) -> None:
        if self._process != os.getpid():  # the first pass, also of a forked process
            self._process, self._started = os.getpid(), time.monotonic()
            with suppress(OSError):
                self._files.mark_training()
        if in_backward():
            return
        steps, before = self._count_steps(), self._steps
        self._steps = steps or 0
        if steps is None or (steps != before and self._is_over(steps)):
            self._halt()

    def _is_over(self, steps: int) -> bool:
        settings = self._settings
        steps += not self._has_seen_step_call  # an update by hand is counted at the next pass, which has just run
        if 0 < settings.steps <= steps:
            return True
        is_late = 0 < settings.seconds <= time.monotonic() - self._started
        if not settings.seconds or rank_and_count(settings)[1] == 1:
            return is_late
        with suppress(OSError):
            if is_late:  # another rank may have begun the next step, and then needs this one's gradients
                self._files.propose_last_step(steps + 1)
            return any(limit <= steps for limit in self._files.proposed_steps())
        return is_late

    def _halt(self) -> None:
        """Never returns or raises, so that no more of the script's code runs in this thread."""
        try:
            notes = self._end()
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):  # the script may have closed or replaced it
                    stream.flush()
            self._files.mark_stopped(notes)
        except BaseException as error:
            os.write(2, os.fsencode(f"curv could not finish its logs: {error}\n"))
            os._exit(1)
        while True:
            with suppress(BaseException):
                time.sleep(1)
