"""Work shared among processes that end with the command, however it ends."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import TypeVar

import torch

from curv import CurvError

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_workers(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """`map(function, items)`, on one core for each worker. A single worker is this process."""
    if workers == 1:
        yield from map(function, items)
        return
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        try:
            futures = [pool.submit(function, item) for item in items]
            yield from (future.result() for future in futures)
        except BrokenProcessPool as error:
            raise CurvError(
                "a worker was killed, perhaps for lack of memory; run again to resume, with fewer --workers"
            ) from error
        except BaseException:  # the pool would finish all its work first
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()
            raise


def _start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and ends the pool
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
