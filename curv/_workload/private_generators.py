"""Redirects one thread's draws from the global random generators to private ones.

torch's CPU operations are redirected by a thread-local dispatch key, which only random operations have a kernel for.
The functions of `random` and `numpy.random` are replaced by wrappers that look at the calling thread.
"""

import copy
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import numpy as np
import torch

from curv._torch import SharedPatch

_KEY_NAME = "TESTING_ONLY_GenericMode"  # the one key that torch gives no meaning
_KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)


class Generators(NamedTuple):
    """Each has the methods of the global generator that it stands for."""

    torch: Any
    python: Any
    numpy: Any


GLOBAL = Generators(torch.default_generator, random, np.random)


class _Thread(threading.local):
    generators = GLOBAL
    private: Generators | None = None  # kept, since making them takes longer than a small pass


_thread = _Thread()


def current() -> Generators:
    """The generators that this thread draws from."""
    return _thread.generators


@contextmanager
def redirected() -> Iterator[None]:
    """Within this, the calling thread draws from private generators. The caller must set their states."""
    numpy = np.random.mtrand._rand
    if _thread.private is None or type(_thread.private.numpy._bit_generator) is not type(numpy._bit_generator):
        _thread.private = Generators(torch.Generator("cpu"), random.Random(), copy.deepcopy(numpy))
    with _wrapped_functions:
        try:
            _draw_from(_thread.private)
            yield
        finally:
            _draw_from(GLOBAL)


def _draw_from(generators: Generators) -> None:
    _thread.generators = generators
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, generators is not GLOBAL)


if hasattr(os, "register_at_fork"):  # a DataLoader's worker seeds its own global generators
    os.register_at_fork(after_in_child=partial(_draw_from, GLOBAL))


@SharedPatch
@contextmanager
def _wrapped_functions() -> Iterator[None]:
    _register_kernels()
    with ExitStack() as undo:
        for owner, name, original, wrapper in _wrappers():
            if getattr(owner, name) is original:
                undo.callback(setattr, owner, name, original)
                setattr(owner, name, wrapper)
        yield


@cache
def _wrappers() -> list[tuple[Any, str, Any, Any]]:
    """For each attribute to replace: its owner, its name, its value, and the replacement."""
    found: list[tuple[Any, str, Any, Any]] = [(torch.random, "default_generator", GLOBAL.torch, _CurrentGenerator())]
    for field, module, kind in (("python", random, random.Random), ("numpy", np.random, np.random.RandomState)):
        for name in vars(module).keys() & set(dir(kind)):
            if not name.startswith("_"):
                original = getattr(module, name)
                found.append((module, name, original, _wrapper(field, name, original)))
    return found


def _wrapper(field: str, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original, assigned=("__name__", "__doc__"))
    def draw(*args: Any, **kwargs: Any) -> Any:
        function = original if current() is GLOBAL else getattr(getattr(current(), field), name)
        return function(*args, **kwargs)

    return draw


class _CurrentGenerator:
    """Serves `torch.manual_seed`, `get_rng_state` and `set_rng_state`, by which a checkpoint repeats its dropout."""

    def __getattr__(self, name: str) -> Any:
        return getattr(current().torch, name)


@cache
def _register_kernels() -> list[torch.library.Library]:
    """They stay registered, since removing a kernel is unsafe while other threads run. Factories call these ones."""
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for schema in torch._C._jit_get_all_schemas():
        names = [argument.name for argument in schema.arguments] if schema.name.startswith("aten::") else []
        if "generator" in names and "device" not in names:
            packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
            operator = getattr(packet, schema.overload_name or "default")
            aten.impl(operator, partial(_kernel, operator, names.index("generator")), _KEY_NAME, with_keyset=True)
    return [everything, aten]


def _kernel(operator: Any, position: int, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a random operator. On the CPU, its generator defaults to this thread's."""
    if keys.has(torch.DispatchKey.CPU):
        if len(args) > position:
            args = *args[:position], args[position] or current().torch, *args[position + 1 :]
        else:
            kwargs["generator"] = kwargs.get("generator") or current().torch
    return operator.redispatch(keys.remove(_KEY), *args, **kwargs)
