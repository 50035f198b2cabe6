"""Finds the mutable state that the user's code can reach, so that curv can restore it after running that code.

The search follows attributes, containers, closures and global variables.
"""

import dis
import os
import site
import sys
import sysconfig
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from curv._state.random_state import GENERATORS
from curv._state.variables import PLAIN_TYPES, Slots, Variables, entries

_MOST_OBJECTS, _LONGEST_CONTAINER = 50_000, 5_000  # limits on the search; a longer container is assumed to be data
_LONGEST_NESTED = 64  # in a longer container, only tensors, modules and arrays are followed, for speed
_MAPPINGS = dict, OrderedDict, defaultdict
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{Path(__file__).parents[1]}{os.sep}",
)
# The attributes that every `nn.Module` has, which are not searched, except for the forward and backward hooks.
_SKIPPED_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) - {
    f"_{way}_{kind}" for way in ("forward", "backward") for kind in ("hooks", "pre_hooks")
}


class Reachable:
    """The modules, tensors, arrays, variables and random generators that are reachable from `roots` and `hooks`.

    `hooks` are what `optimizer.step()` runs, such as an EMA update. They are searched first, with `_in_hook` set, since
    changes to their counters and lists must be undone too. The search does not pass through `ignored`.
    """

    def __init__(self, roots: Iterable[Any], hooks: Iterable[Any] = (), ignored: Iterable[Any] = ()) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []  # apart from the modules' parameters and buffers
        self.arrays: list[np.ndarray] = []
        self.variables: list[Variables] = []
        self.generators: list[Any] = []
        seen = {id(value): value for value in ignored}
        for self._in_hook, waiting in ((True, deque(hooks)), (False, deque(roots))):
            while waiting and len(seen) < _MOST_OBJECTS:
                if type(value := waiting.popleft()) not in PLAIN_TYPES and id(value) not in seen:
                    seen[id(value)] = value
                    waiting += self._visit(value)

    def _visit(self, value: Any) -> Iterable[Any]:
        """Records `value`, and returns the objects that it refers to."""
        # Not `isinstance`, which reads `__class__`: on a proxy object, that runs the user's code.
        kind = type(value)
        if issubclass(kind, Tensor):
            self.tensors.append(value)
            return ()
        if issubclass(kind, nn.Module):
            self.modules.append(value)
            own = [item for name, item in vars(value).items() if name not in _SKIPPED_MODULE_ATTRIBUTES]
            return *value.children(), *[item for item in own if type(item) not in _MAPPINGS or item], kind
        if kind in GENERATORS or kind is np.ndarray:
            (self.arrays if kind is np.ndarray else self.generators).append(value)
            return ()
        if issubclass(kind, dict | list | tuple) or (kind is deque and self._in_hook):
            return self._visit_container(value)
        if kind is FunctionType:
            return self._visit_function(value)
        if kind is MethodType:
            return value.__self__, value.__func__
        if kind is partial:
            return value.func, *value.args, *value.keywords.values()
        if issubclass(kind, type):
            return _methods(value)
        if not _may_hold_state(kind):
            return ()
        found = [Variables(vars(value), in_hook=self._in_hook)] if kind.__dictoffset__ else []
        if slots := _slots(kind):
            found.append(Variables(Slots(value, slots), in_hook=self._in_hook))
        attributes = [item for each in found for item in entries(each.read())]
        if any(issubclass(type(item), threading.Thread) for item in attributes):  # its thread may be changing it
            return ()
        self.variables += found
        return *attributes, kind

    def _visit_container(self, container: Any) -> Iterable[Any]:
        items = list(islice(entries(container), _LONGEST_CONTAINER + 1))
        if len(items) > _LONGEST_CONTAINER:
            return ()
        if type(container) in (*_MAPPINGS, list, deque):
            self.variables.append(Variables(container, in_hook=self._in_hook))
        if len(items) <= _LONGEST_NESTED or self._in_hook:
            return items
        kinds = {kind for kind in set(map(type, items)) if issubclass(kind, Tensor | nn.Module | np.ndarray)}
        return [item for item in items if type(item) in kinds] if kinds else ()

    def _visit_function(self, function: FunctionType) -> Iterable[Any]:
        read, assigned = _outer_names(function.__code__)
        found = [
            # A cell is read as a list of one item, so its key is 0.
            Variables(cell, counters=(0,) if name in assigned else ())
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        ]
        if read:
            found.append(Variables(function.__globals__, read, counters=assigned))
        self.variables += found
        return *(function.__defaults__ or ()), *(value for each in found for value in entries(each.read()))


def _may_hold_state(kind: type) -> bool:
    """Whether to search instances of `kind`. Not datasets, iterables, Python modules, or stdlib and curv classes."""
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names or package == "curv" or issubclass(kind, ModuleType | Dataset | Iterable):
        return kind is SimpleNamespace
    return bool(kind.__dictoffset__) or hasattr(kind, "__slots__")


def _slots(kind: type) -> list[MemberDescriptorType]:
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [member for base in bases for member in base.values() if type(member) is MemberDescriptorType]


def _methods(kind: type) -> list[FunctionType]:
    """Those methods of `kind` and its bases that are defined in the user's code, not in an installed library."""
    bases = (base for base in kind.__mro__ if str(base.__module__).partition(".")[0] not in ("torch", "builtins"))
    members = (member for base in bases for member in vars(base).values())
    return [member for member in members if type(member) is FunctionType and _is_user_code(member.__code__)]


def _is_user_code(code: CodeType) -> bool:
    return not code.co_filename.startswith(_LIBRARY_FOLDERS)


@lru_cache(4096)
def _outer_names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The global variables that the user's function uses, and the `global` or `nonlocal` ones that it assigns.

    Both include those of the functions that are defined inside it."""
    if not _is_user_code(code):
        return (), ()
    instructions = list(dis.get_instructions(code))
    used = [op.argval for op in instructions if op.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    assigned = [op.argval for op in instructions if op.opname in ("STORE_GLOBAL", "STORE_DEREF")]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_used, inner_assigned = _outer_names(constant)
            used, assigned = [*used, *inner_used], [*assigned, *inner_assigned]
    return tuple(dict.fromkeys(used)), tuple(set(assigned))
