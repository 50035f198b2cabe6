"""The script's end of the link to the reporter, the process that writes the verdict, the page and TensorBoard's events.

With a process of its own, none of their libraries load into the script, and a killed script still gets its verdict.
"""

import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from functools import wraps
from typing import Any

from curv._record.children import PACKAGE_ROOT
from curv._record.settings import RunSettings

_START = "import json, sys; sys.path[:], *rest = json.loads(sys.argv[1]); import curv._cli.reporter as r; r.main(*rest)"
_IS_POSIX = os.name == "posix"


class ReporterLink:
    def __init__(self, settings: RunSettings, keeps_folder: bool) -> None:
        """With `keeps_folder`, there is a verdict file even if nothing was recorded."""
        self._sigterm, far_end = socket.socketpair()
        descriptors = [far_end.fileno()] if _IS_POSIX else []
        arguments = [[PACKAGE_ROOT, *sys.path[1:]], settings, keeps_folder, descriptors]
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(arguments)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=descriptors,
                start_new_session=True,  # out of the reach of Ctrl-C, and of a signal to the script's group
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        self._is_open = True
        if _IS_POSIX:
            self._process.wait()  # it has forked, so that the script has no child to find or to wait for
            self._hold_sigterm()
            self._hold_again_after_handlers()
            self._leave_out_of_forks()

    def report(self, failure: str, notes: list[str]) -> bool:
        """Tell the reporter how the script ended, and wait for it. Returns False if it has died."""
        assert self._process.stdin and self._process.stdout
        if not self._is_open:
            return True
        try:
            self._process.stdin.write(json.dumps({"failure": failure, "notes": notes}).encode() + b"\n")
            return bool(self._process.stdout.read(1))
        except OSError:
            return False
        finally:
            self._close()

    def _hold_sigterm(self) -> None:
        """Keep the process from dying of SIGTERM until the reporter has the verdict.

        faulthandler's handler writes a traceback to the socket, which is too small for it. So it blocks until the
        reporter reads it, and then raises the signal again with its default action. It needs no GIL,
        `signal.getsignal` does not show it, and a handler of the script's replaces it."""
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._sigterm.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
            faulthandler.unregister(signal.SIGTERM)
            faulthandler.register(signal.SIGTERM, self._sigterm.fileno(), all_threads=False, chain=True)

    def _hold_again_after_handlers(self) -> None:
        """Patches `signal.signal` to hold SIGTERM again if the script restores the default handler.

        A handler often does that after saving a checkpoint, and then raises the signal again.
        """
        install = signal.signal

        @wraps(install)
        def install_and_hold(signalnum: int, handler: Any) -> Any:
            before = install(signalnum, handler)
            if self._is_open and signalnum == signal.SIGTERM:
                self._hold_sigterm()
            return before

        signal.signal = install_and_hold

    def _leave_out_of_forks(self) -> None:
        """Closes the link in forked children, with SIGTERM blocked until then, so a child's is not reported."""
        forking = threading.local()

        def block() -> None:
            forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

        os.register_at_fork(after_in_child=self._close)
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            if _IS_POSIX and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # else the script has replaced it
                faulthandler.unregister(signal.SIGTERM)
            self._sigterm.close()
            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                pipe.close()
