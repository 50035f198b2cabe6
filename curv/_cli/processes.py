"""Kills a process and all that it has started, so that none of them runs a handler or sees another die."""

import os
import time
from contextlib import suppress

import psutil

# These remove the shared memory and the semaphores that the others leave behind, and then exit.
_CLEANERS = "multiprocessing.resource_tracker", "torch_shm_manager"


def kill_tree(leader: int, pause: float = 0.0) -> None:
    """`leader` leads a session of its own. All processes are suspended for `pause` seconds before any is killed."""
    suspended: list[psutil.Process] = []
    while new := [each for each in _tree(leader) if each not in suspended]:  # one may have forked meanwhile
        for process in new:
            with suppress(psutil.Error):
                process.suspend()
        suspended += new
    time.sleep(pause)
    for process in reversed(suspended):
        with suppress(psutil.Error):
            process.kill()


def _tree(leader: int) -> list[psutil.Process]:
    """Parents come before their children. The session's members include those whose parent has exited."""
    found: list[psutil.Process] = []
    with suppress(psutil.Error):
        root = psutil.Process(leader)
        found += [root, *root.children(recursive=True)]
    for process in psutil.process_iter() if os.name == "posix" else ():
        with suppress(OSError):
            if os.getsid(process.pid) == leader and process not in found:
                found.append(process)
    return [process for process in found if process.pid == leader or not _is_cleaner(process)]


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    except psutil.Error:
        return False
