"""The learning-rate schedulers that the process has created, by optimizer. None of them is kept alive."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from curv._record.source import user_line
from curv._torch.loop_calls import is_constructing

_MOST = 16  # of one optimizer


@dataclass(eq=False)
class NotedScheduler:
    reference: weakref.ref[Any]
    name: str
    created: str | None  # the line of the user's code
    stepped: str | None = None  # the line of its first `step()`


_by_optimizer = WeakIdKeyDictionary()
unstepped = weakref.WeakValueDictionary[int, NotedScheduler]()  # by the scheduler's id


def note_creation(scheduler: Any) -> None:
    if not isinstance(optimizer := getattr(scheduler, "optimizer", None), Optimizer):
        return
    known = _by_optimizer.setdefault(optimizer, deque(maxlen=_MOST))
    if not any(each.reference() is scheduler for each in known):
        unstepped[id(scheduler)] = noted = NotedScheduler(weakref.ref(scheduler), type(scheduler).__name__, user_line())
        known.append(noted)


def note_step(scheduler: Any) -> None:
    noted = unstepped.get(id(scheduler))
    if noted and noted.reference() is scheduler and not is_constructing(scheduler):
        noted.stepped = user_line() or ""
        del unstepped[id(scheduler)]


def all_schedulers() -> list[tuple[Optimizer, NotedScheduler]]:
    """Those of the live optimizers, also where the script has dropped the scheduler."""
    return [(optimizer, each) for optimizer, noted in list(_by_optimizer.items()) for each in noted]
