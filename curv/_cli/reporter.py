"""The reporter: a process beside the script that copies its logs to TensorBoard, and writes the verdict at its end."""

import json
import os
import signal
import socket
import sys
import textwrap
import threading
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from curv._record.settings import RunSettings

if TYPE_CHECKING:
    from curv._checks.verdict import Verdict
    from curv._cli.early_findings import EarlyFindings

Endings = SimpleQueue[dict[str, Any]]  # the first one counts

_COPY_SECONDS = 2.0
_HOLD_SECONDS = 4.0  # the longest that a script stays alive after SIGTERM
_TERMINATED, _VANISHED = "was stopped by SIGTERM", "was killed, or ended without Python's exit handlers"


def main(fields: list[Any], keeps_folder: bool, descriptors: list[int]) -> None:
    """Standard input brings the script's ending, and `descriptors` has the socket that tells of SIGTERM."""
    if descriptors and os.fork():
        os._exit(0)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP"):  # Slurm signals every process of a job
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    endings: Endings = SimpleQueue()
    threading.Thread(target=_await_exit, args=(endings,), daemon=True).start()
    links, is_done = [socket.socket(fileno=descriptor) for descriptor in descriptors], threading.Event()
    holders = [threading.Thread(target=_await_sigterm, args=(link, endings, is_done)) for link in links]
    for holder in holders:
        holder.start()
    settings = RunSettings(*fields)
    try:
        _follow(settings, keeps_folder, endings)
    except Exception as error:
        _say(f"curv: no verdict ({type(error).__name__}: {error}). The logs are in {settings.folder}")
    with suppress(OSError):
        os.write(1, b".")
    is_done.set()
    for holder in holders:
        holder.join(_HOLD_SECONDS)
    os._exit(0)


def _follow(settings: RunSettings, keeps_folder: bool, endings: Endings) -> None:
    """The imports come late, because the script waits for the fork, and the other ranks for this one's file."""
    from curv._cli.ranks import LaunchedRanks

    ranks = LaunchedRanks(settings)
    from curv._checks.verdict import Verdict
    from curv._cli.early_findings import EarlyFindings
    from curv._logs.event_copy import EventCopy

    events, early, ending = EventCopy(), EarlyFindings(), None
    while ending is None:
        try:
            ending = endings.get(timeout=_COPY_SECONDS)
        except Empty:
            if settings.rank == 0 and (folder := settings.claimed()):
                events.update(folder)
                _say_new_findings(early, folder)
    folder = settings.claimed()
    if folder and settings.rank == 0:
        events.update(folder)
    if keeps_folder and not folder:
        with suppress(OSError):
            folder = settings.claim()
    if outcome := ranks.end(folder, ending["failure"], ending["notes"] + events.notes):
        report(folder, Verdict.of(folder, outcome.failure, outcome.notes), settings.ranks > 1, outcome.is_last)
        ranks.release(folder)


def _say_new_findings(early: "EarlyFindings", folder: Path) -> None:
    from curv._cli.printout import early_printout

    with suppress(Exception):  # the verdict at the end must still be written, and will name an error that lasts
        for run, finding in early.new(folder):
            _say(early_printout(run, finding))


def report(folder: Path | None, verdict: "Verdict", is_launched: bool, is_last: bool) -> None:
    """Writes verdict.json and the page. The verdict is printed unless another machine will write it again."""
    from curv._cli.printout import printout
    from curv._page import write_page

    problems, page, is_printed = [], "", is_last or verdict.failure
    if folder:
        try:
            verdict.save(folder)
        except OSError as error:
            problems.append(f"could not write verdict.json: {error.strerror}")
    if is_printed:
        _say(printout(verdict, problems, is_launched))
    if folder and verdict.runs:
        try:
            page = f"Report: {write_page([folder], folder / 'report.html', verdict)}"
        except Exception as error:
            page = f"No report: {error}"
    if page and is_printed:
        _say(f"  {page}")
    if verdict.exit_status and is_launched:
        _say(f"  curv exits with status {verdict.exit_status}, which the launcher reports as a failure.")


def _say(text: str) -> None:
    """Prints to standard error, without control characters that a layer's name may contain."""
    printable = "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)
    with suppress(OSError, ValueError, AttributeError):  # standard error may be closed
        if sys.stderr.isatty():
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 120
            options: Any = {"subsequent_indent": "    ", "break_long_words": False, "break_on_hyphens": False}
            printable = "\n".join(textwrap.fill(line, width, **options) for line in printable.split("\n"))
        sys.stderr.write(printable + "\n")
        sys.stderr.flush()


def _await_exit(endings: Endings) -> None:
    line = sys.stdin.buffer.readline()
    endings.put(json.loads(line) if line.endswith(b"\n") else {"failure": _VANISHED, "notes": []})


def _await_sigterm(link: socket.socket, endings: Endings, is_done: threading.Event) -> None:
    """Waits for the script's SIGTERM. The script then stays alive until its message on `link` has been read."""
    with link, suppress(OSError):
        if link.recv(1, socket.MSG_PEEK):
            endings.put({"failure": _TERMINATED, "notes": []})
            is_done.wait(_HOLD_SECONDS)
            while link.recv(4096):
                pass
