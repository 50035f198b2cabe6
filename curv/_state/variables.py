"""Variables outside modules that the user's code may assign to, and the rules for which assignments are undone."""

import operator
from collections import deque
from collections.abc import Iterator
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

PLAIN_TYPES = {int, float, bool, complex, str, bytes, type(None)}
_STATE_TYPES = Tensor, nn.Module, Optimizer, np.ndarray
_MISSING: Any = object()
_ALL_ITEMS: Any = object()  # the key that stands for the whole content of a list or deque


class Slots(NamedTuple):
    """The attributes of an object whose class has `__slots__`."""

    owner: Any
    members: list[MemberDescriptorType]


class Variables(NamedTuple):
    """A group of variables: the entries of a dict, list or deque, a closure's cell, or `Slots`.

    An assignment is undone if the old or new value is state: a tensor, array, module or optimizer. It is also undone if
    `in_hook` is set, if its key is in `counters`, or if it stores a number in a holder that has state.

    Appending to a list is assumed to be logging and is kept, unless `in_hook` is set and the list holds state.
    """

    holder: Any
    names: tuple[str, ...] | None = None  # only these keys, of a module's globals
    counters: tuple[Any, ...] = ()  # the keys that a function declares `global` or `nonlocal`
    in_hook: bool = False  # whether an optimizer's step reaches it

    def read(self) -> dict[Any, Any] | list[Any]:
        """A shallow copy."""
        holder = self.holder
        if isinstance(holder, CellType):
            try:
                return [holder.cell_contents]
            except ValueError:  # not assigned yet
                return []
        if isinstance(holder, Slots):
            return {member: member.__get__(holder.owner) for member in holder.members if _is_set(member, holder.owner)}
        if not isinstance(holder, dict):
            return list(holder)
        return dict(holder) if self.names is None else {name: holder[name] for name in self.names if name in holder}

    def changed_since(self, before: Any) -> list[tuple[Any, Any]]:
        """The key and former value of each assignment to undo. `before` is from `read`."""
        now: Any = self.read()
        if len(now) == len(before) and all(map(operator.is_, entries(before), entries(now))):
            return []
        if self.in_hook and isinstance(now, list) and (_is_state(before) or _is_state(now)):
            return [(_ALL_ITEMS, before)]
        if isinstance(now, list):
            length = min(len(before), len(now))
            before, now = dict(enumerate(before[:length])), dict(enumerate(now[:length]))
        with_numbers = self.names is None and any(map(_is_state, before.values()))
        pairs = ((key, before.get(key, _MISSING), now.get(key, _MISSING)) for key in before.keys() | now.keys())
        return [
            (key, old)
            for key, old, new in pairs
            if old is not new
            and (
                self.in_hook
                or key in self.counters
                or _is_state(old)
                or _is_state(new)
                or (with_numbers and _is_plain(new))
            )
        ]

    def write(self, key: Any, value: Any) -> None:
        """Undo one of the assignments that `changed_since` returned."""
        holder = self.holder
        if isinstance(holder, CellType):
            holder.cell_contents = value
        elif isinstance(holder, Slots):
            key.__delete__(holder.owner) if value is _MISSING else key.__set__(holder.owner, value)
        elif key is _ALL_ITEMS:
            holder.clear()
            holder.extend(value)
        elif value is _MISSING:
            holder.pop(key, None)
        elif isinstance(holder, dict) or key < len(holder):
            holder[key] = value


def entries(container: Any) -> Iterator[Any]:
    """The values of a dict, list, tuple or deque as they are stored, since a subclass may compute them."""
    if isinstance(container, dict):
        return iter(dict.values(container))
    if isinstance(container, list):
        return list.__iter__(container)
    return tuple.__iter__(container) if isinstance(container, tuple) else iter(container.copy())


def _is_set(member: MemberDescriptorType, owner: Any) -> bool:
    try:
        member.__get__(owner)
    except AttributeError:
        return False
    return True


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN_TYPES or issubclass(type(value), np.generic)


def _is_state(value: Any) -> bool:
    """Whether it is a tensor, array, module or optimizer, or a container that begins with one."""
    for _ in range(3):  # as in a list of state dicts; a container may hold itself
        if issubclass(type(value), dict | list | tuple | deque):
            value = next(entries(value), None)
    return issubclass(type(value), _STATE_TYPES)
