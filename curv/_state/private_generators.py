"""Redirects one thread's draws from the global random generators to private ones.

torch's CPU operations are redirected by a thread-local dispatch key, which only random operations have a kernel for.
The functions of `random` and `numpy.random` are replaced by wrappers that look at the calling thread.
An accelerator's fused kernels take no generator, so draws there are only counted.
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

from curv._torch import SharedPatch, redirect_draws, register_redirection


class Generators(NamedTuple):
    """torch's, Python's and NumPy's generator: the global ones, or private ones with the same methods."""

    torch: Any
    python: Any
    numpy: Any


GLOBAL = Generators(torch.default_generator, random, np.random)


class _ThreadGenerators(threading.local):
    generators = GLOBAL
    private: Generators | None = None  # kept, since making them takes longer than a small pass
    numpy_kind: type | None = None  # the user may change NumPy's algorithm


_thread = _ThreadGenerators()
_device_draws = 0


def current() -> Generators:
    """The generators that this thread draws from."""
    return _thread.generators


def device_draws() -> int | None:
    """How often an accelerator's generator was used within `redirected`. None outside, where uses are not counted."""
    return None if _thread.generators is GLOBAL else _device_draws


def count_device_draw() -> None:
    global _device_draws
    _device_draws += 1


@contextmanager
def redirected() -> Iterator[None]:
    """Within this, the calling thread draws from private generators. The caller must set their states."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if _thread.private is None or _thread.numpy_kind is not type(bits):
        numpy = np.random.RandomState(copy.deepcopy(bits))
        _thread.private, _thread.numpy_kind = Generators(torch.Generator("cpu"), random.Random(), numpy), type(bits)
    with _wrapped_functions:
        try:
            _draw_from(_thread.private)
            yield
        finally:
            _draw_from(GLOBAL)


def _draw_from(generators: Generators) -> None:
    _thread.generators = generators
    redirect_draws(generators is not GLOBAL)


if hasattr(os, "register_at_fork"):  # a DataLoader's worker seeds its own global generators
    os.register_at_fork(after_in_child=partial(_draw_from, GLOBAL))


@SharedPatch
@contextmanager
def _wrapped_functions() -> Iterator[None]:
    register_redirection(_torch_generator, count_device_draw)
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
    """Forwards to this thread's generator, so that a checkpoint's `get_rng_state` and `set_rng_state` reach it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(current().torch, name)


def _torch_generator() -> torch.Generator:
    return current().torch
