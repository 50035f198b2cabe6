"""The process in which `curv check` runs the script."""

import _thread
import atexit
import os
import signal
import time
from contextlib import suppress
from typing import Any

from curv._cli.script import Script
from curv._record.settings import RunSettings
from curv._record.start import Recording
from curv._record.stop_files import StopFiles


def main(fields: list[Any], script_fields: list[Any], command_process: int) -> None:
    settings, script = RunSettings(*fields), Script(*script_fields)
    _thread.start_new_thread(_die_with, (command_process,))  # one that `threading` does not list
    # The first exit handler runs last: after the script's own, and after its threads have ended.
    atexit.register(_end, script, Recording(settings), StopFiles(settings), os.getpid())
    script.run()


def _end(script: Script, recording: Recording, files: StopFiles, process: int) -> None:
    recording.failure = script.failure or recording.failure
    notes = recording.end(script.variables())
    if os.getpid() == process:  # and not a child of `os.fork`
        with suppress(OSError):
            files.mark_ended(recording.failure, notes)


def _die_with(parent: int) -> None:
    """If the command itself is killed, nothing else would end a script that has halted."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
