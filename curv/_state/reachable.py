"""Finds the state that the user's code can reach through attributes, containers, closures and global variables."""

import dis
import os
import site
import sys
import sysconfig
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from curv._state.random_state import GENERATORS

_MOST_OBJECTS, _LONGEST_CONTAINER = 50_000, 5_000  # more than this is data, not state
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{Path(__file__).parents[1]}{os.sep}",
)
_PLAIN = {int, float, bool, complex, str, bytes, type(None)}
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
_MISSING: Any = object()


class Variables(NamedTuple):
    """Places that code can assign to: the entries of a dict or list, or a closure's cell."""

    holder: dict[Any, Any] | list[Any] | CellType
    names: tuple[str, ...] | None = None  # only these keys, of a module's globals
    with_numbers: bool = False  # whether numbers count as state too, as the step count of a moving average does

    def read(self) -> dict[Any, Any]:
        holder = self.holder
        if isinstance(holder, CellType):
            return {} if holder == CellType() else {0: holder.cell_contents}
        if isinstance(holder, list):
            return dict(enumerate(holder))
        return dict(holder) if self.names is None else {name: holder[name] for name in self.names if name in holder}

    def changed_since(self, before: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
        """The key and former value of each piece of state that was assigned. What a list gained is a log, not state."""
        now = self.read()
        for key in before.keys() | now.keys() if isinstance(self.holder, dict) else before.keys() & now.keys():
            old, new = before.get(key, _MISSING), now.get(key, _MISSING)
            if old is not new and (_is_state(old) or _is_state(new) or (self.with_numbers and type(new) in _PLAIN)):
                yield key, old

    def write(self, key: Any, value: Any) -> None:
        holder = self.holder
        if isinstance(holder, CellType):
            holder.cell_contents = value
        elif isinstance(holder, list):
            holder[key : key + 1] = [value]
        elif value is _MISSING:
            holder.pop(key, None)
        else:
            holder[key] = value


def _is_state(value: Any) -> bool:
    """Whether it is a tensor, module or optimizer, or a container that begins with one."""
    if issubclass(type(value), dict | list | tuple):
        value = next(_entries(value), None)
    return issubclass(type(value), Tensor | nn.Module | Optimizer)


def _entries(container: Any) -> Iterator[Any]:
    """As they are stored, since a subclass may compute them."""
    if isinstance(container, dict):
        return iter(dict.values(container))
    return list.__iter__(container) if isinstance(container, list) else tuple.__iter__(container)


class Reachable:
    """The modules, other tensors, variables and random generators that `roots` lead to, but not through `ignored`."""

    def __init__(self, roots: Iterable[Any], ignored: Iterable[Any] = ()) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []  # apart from the modules' parameters and buffers
        self.variables: list[Variables] = []
        self.generators: list[Any] = []
        seen, waiting = {id(value): value for value in ignored}, deque(roots)
        while waiting and len(seen) < _MOST_OBJECTS:
            if type(value := waiting.popleft()) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._visit(value)

    def _visit(self, value: Any) -> Iterable[Any]:
        """Notes the value, and returns what it refers to. Types are tested, as a proxy may compute its `__class__`."""
        kind = type(value)
        if issubclass(kind, Tensor):
            self.tensors.append(value)
            return ()
        if kind in GENERATORS:
            self.generators.append(value)
            return ()
        if issubclass(kind, nn.Module):
            self.modules.append(value)
            own = [item for name, item in vars(value).items() if name not in _OF_EVERY_MODULE]
            return *value.children(), *(item for item in own if not (issubclass(type(item), dict) and not item)), kind
        if kind in (dict, OrderedDict, defaultdict, list):
            return self._watch(Variables(value)) if len(value) <= _LONGEST_CONTAINER else ()
        if issubclass(kind, dict | list | tuple):
            return list(islice(_entries(value), _LONGEST_CONTAINER))
        if kind is CellType:
            return self._watch(Variables(value))
        if kind is FunctionType:
            names = _global_names(value.__code__)
            used = self._watch(Variables(value.__globals__, names)) if names else ()
            return *(value.__closure__ or ()), *(value.__defaults__ or ()), *used
        if kind is MethodType:
            return value.__self__, value.__func__
        if kind is partial:
            return value.func, *value.args, *value.keywords.values()
        if issubclass(kind, type):
            return _methods(value)
        if not _may_hold_state(kind):
            return ()
        attributes = list(vars(value).values())
        if any(issubclass(type(item), threading.Thread) for item in attributes):  # it changes at any time
            return ()
        return *self._watch(Variables(vars(value), with_numbers=any(map(_is_state, attributes)))), kind

    def _watch(self, variables: Variables) -> Iterable[Any]:
        self.variables.append(variables)
        return variables.read().values()


def _may_hold_state(kind: type) -> bool:
    """False for sources of data, and for the objects of Python's and curv's own classes."""
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names or package == "curv" or issubclass(kind, ModuleType | Dataset | Iterable):
        return kind is SimpleNamespace
    return bool(kind.__dictoffset__)


def _methods(kind: type) -> list[FunctionType]:
    """Those that the user wrote."""
    bases = (base for base in kind.__mro__ if str(base.__module__).partition(".")[0] not in ("torch", "builtins"))
    members = (member for base in bases for member in vars(base).values())
    return [member for member in members if type(member) is FunctionType and _is_users(member.__code__)]


def _is_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(_LIBRARY_FOLDERS)


@lru_cache(4096)
def _global_names(code: CodeType) -> tuple[str, ...]:
    """The global variables that the user's function, or one defined inside it, reads or assigns."""
    if not _is_users(code):
        return ()
    own = [op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _global_names(constant)]
    return tuple(dict.fromkeys(own + inner))
