"""`curv check`: runs the script in a child process, kills it after its last step, and gives the verdict."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from curv._checks.verdict import Verdict
from curv._cli.processes import kill_tree
from curv._cli.ranks import LaunchedRanks
from curv._cli.reporter import report
from curv._cli.script import Script
from curv._logs.event_copy import EventCopy
from curv._record.children import PACKAGE_ROOT
from curv._record.settings import RunSettings
from curv._record.stop_files import StopFiles

NO_FINDING, FINDING, SCRIPT_FAILED, NOT_RECORDED = 0, 1, 3, 4  # argparse has 2

_START = """
import json, sys
root, *arguments = json.loads(sys.argv[1])
sys.path.insert(0, root)
from curv._cli.trial_script import main
del sys.path[0]
main(*arguments)
"""
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10.0  # without a step, after which a script that is due to stop is killed wherever it is
_FORCED = f"killed the script between two steps: it was due to stop, and took none for {_GRACE_SECONDS:.0f} seconds"


class Trial:
    """`settings.folder` has been claimed."""

    def __init__(self, script: Script, settings: RunSettings) -> None:
        self._script, self._settings, self._folder = script, settings, Path(settings.folder)
        self._files, self._events = StopFiles(settings), EventCopy()
        self._interruption, self._is_forced = "", False

    def run(self) -> int:
        """Returns the exit status. Of several ranks, the one that writes the verdict returns the verdict's."""
        ranks = LaunchedRanks(self._settings)
        failure, notes = self._run_script()
        if self._settings.rank == 0:
            self._events.update(self._folder)
        if not (outcome := ranks.end(self._folder, failure, notes + self._events.notes)):
            return SCRIPT_FAILED if failure else NO_FINDING
        verdict = Verdict.of(self._folder, outcome.failure, outcome.notes)
        verdict.exit_status = self._status(verdict) if outcome.is_last or verdict.failure else NO_FINDING
        report(self._folder, verdict, self._settings.ranks > 1, outcome.is_last)
        ranks.release(self._folder)
        return verdict.exit_status

    def _status(self, verdict: Verdict) -> int:
        if verdict.failure:
            return SCRIPT_FAILED
        if any(run.findings for run in verdict.runs):
            return FINDING
        is_recorded = verdict.runs and (_FORCED in verdict.notes or all(run.is_complete for run in verdict.runs))
        return NO_FINDING if is_recorded else NOT_RECORDED

    def _run_script(self) -> tuple[str, list[str]]:
        """Returns how the script failed, or "", and the notes that no log holds."""
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
                signal.signal(getattr(signal, name), self._interrupt)
        script = self._script
        fields = [PACKAGE_ROOT, self._settings, [script.name, script.arguments, script.is_module], os.getpid()]
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # as `multiprocessing` calls
        # Unbuffered, since a killed process flushes nothing. In its own session, Ctrl-C and torchrun do not reach it.
        command = [sys.executable, *flags, "-u", "-W", "ignore:resource_tracker", "-c", _START, json.dumps(fields)]
        process = subprocess.Popen(command, start_new_session=True)
        try:
            self._wait(process)
        finally:
            if (status := process.poll()) is None:
                # Other ranks may be blocked in a collective, so their commands get the time to suspend them.
                kill_tree(process.pid, pause=1.0 if self._is_forced and self._settings.ranks > 1 else 0.0)
                process.wait()
        failure, notes = self._files.outcome()
        return failure or _described(status) or self._interruption, notes + [_FORCED] * self._is_forced

    def _interrupt(self, number: int, _: object) -> None:
        name = signal.Signals(number).name
        self._interruption = "was interrupted" if name == "SIGINT" else f"was stopped by {name}"

    def _wait(self, process: subprocess.Popen[bytes]) -> None:
        """Until the script has ended or halted, or must be killed."""
        deadline, due_since, logged = None, None, -1
        while process.poll() is None and not self._interruption:
            has_stopped = self._files.has_stopped()
            is_training, now = self._files.is_any_training(), time.monotonic()
            if has_stopped and not is_training:
                return
            if is_training and self._settings.seconds:
                deadline = deadline or now + self._settings.seconds
            if self._files.has_stopped(on_any_rank=True) or (deadline and now > deadline):
                size = sum(path.stat().st_size for path in self._folder.rglob("log*.jsonl"))
                due_since, logged = due_since if due_since and size == logged else now, size
                if now - due_since > _GRACE_SECONDS:
                    self._is_forced = True
                    return
            time.sleep(_POLL_SECONDS)


def _described(status: int | None) -> str:
    if not status:
        return ""
    return f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
