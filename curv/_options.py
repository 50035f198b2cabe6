"""The checks of options that all entry points share. Each returns the value in its plain type."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

from curv._errors import InputError


def integer(name: str, value: Any, least: int | None = 1) -> int:
    """An integer of at least `least`, given as Python's, NumPy's or a tensor. `least=None` allows any."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise InputError(f"`{name}` must be an integer{bound}, not {value!r}.")
    return number


def number(name: str, value: Any, below: float = math.inf) -> float:
    """A number that is at least 0, and finite or under `below`."""
    if not (hasattr(value, "__float__") and value >= 0 and bound(name, value) < below):
        wanted = "a finite number that is not negative" if below == math.inf else f"at least 0 and below {below:g}"
        raise InputError(f"`{name}` must be {wanted}, not {value!r}.")
    return float(value)


def bound(name: str, value: Any) -> float:
    """An upper limit: at least 0, and infinity for none."""
    if not (hasattr(value, "__float__") and value >= 0):
        raise InputError(f"`{name}` must be a number that is not negative, not {value!r}.")
    return math.inf if isinstance(value, int) and value > sys.float_info.max else float(value)


def choice(name: str, value: Any, allowed: Sequence[str]) -> str:
    if value not in allowed:
        raise InputError(f"`{name}` must be one of {', '.join(allowed)}, not {value!r}.")
    return value
