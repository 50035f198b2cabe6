"""A Watch whose failures stay out of the script's forward and backward passes."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from curv._monitor.watch import Watch


class GuardedWatch(Watch):
    """After its first failure, such as running out of memory, it does nothing more."""

    failure = ""


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def guarded(self: GuardedWatch, *args: Any, **options: Any) -> Any:
        try:
            return None if self.failure else method(self, *args, **options)
        except Exception as error:
            self.failure = self.failure or f"{type(error).__name__}: {error}"
            return None  # which, from any of torch's hooks, changes nothing

    return guarded


# Nearly every method is some hook, so all are guarded but those that the Monitor calls between the passes.
for _name, _method in inspect.getmembers(Watch, inspect.isfunction):
    if _name not in ("__init__", "close", "reading"):
        setattr(GuardedWatch, _name, _guarded(_method))
