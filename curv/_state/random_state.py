"""Saves and restores random state, so that curv can repeat its own draws without repeating another thread's.

While a thread is alone, it draws from the global generators, which are rewound afterwards. Once there is another
thread, it draws from private copies, and the global generators of the CPU are never set. An accelerator's generator
has no private copy. It is then rewound only if this thread drew from it.
"""

import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curv._state import private_generators

GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
# The modules whose threads run no user code and draw nothing.
_NEVER_DRAW = "tqdm.", "multiprocessing.queues", "torch.utils.data._utils.pin_memory", "ipykernel.", "IPython."


class _CallFlag(threading.local):
    is_inside_call = False


_thread = _CallFlag()


class RandomState:
    """The state of the generators that dropout and augmentation draw from: torch's, Python's and NumPy's."""

    def __init__(self, device: torch.device) -> None:
        self._device, generators = device, private_generators.current()
        self._torch, self._python = generators.torch.get_state(), generators.python.getstate()
        self._numpy = generators.numpy.get_state(legacy=False)
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        self._device_draws = private_generators.device_draws()

    def restore(self) -> None:
        """Rewind to this state. Call it only within `draws_undone`, as in an open workload."""
        self._set_on_cpu()
        if self._has_moved_on_device():
            _set_on_device(self._on_device, self._device)

    def _set_on_cpu(self) -> None:
        generators = private_generators.current()
        generators.torch.set_state(self._torch)
        generators.python.setstate(self._python)
        generators.numpy.set_state(self._numpy)

    def _has_moved_on_device(self) -> bool:
        """Whether the accelerator's generator has advanced, and this thread may have drawn from it."""
        draws = private_generators.device_draws()
        if self._on_device is None or (draws is not None and draws == self._device_draws):
            return False
        return not torch.equal(self._on_device, torch.get_device_module(self._device).get_rng_state(self._device))

    def is_current(self) -> bool:
        """Whether nothing was drawn since. Within `draws_undone`, other threads' draws on the CPU do not count."""
        now = private_generators.current()
        same = torch.equal(self._torch, now.torch.get_state()) and self._python == now.python.getstate()
        return same and _is_same(self._numpy, now.numpy.get_state(legacy=False)) and not self._has_moved_on_device()

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from this state, then go on from where the generators were."""
        with draws_undone(self._device):
            self.restore()
            yield


@contextmanager
def draws_undone(device: torch.device, others: Iterable[Any] = ()) -> Iterator[None]:
    """Afterwards the global generators are as if this thread had drawn nothing.

    So are the user's own generators in `others`, unless there is another thread, which may have drawn from them."""
    found, rewinders = RandomState(device), list(map(rewinder, others))
    with ExitStack() as stack:
        if not _thread.is_inside_call:
            stack.enter_context(_private_if_other_threads(found))
        try:
            yield
        finally:
            for rewind in rewinders if private_generators.current() is private_generators.GLOBAL else ():
                rewind()
            found.restore()


def rewinder(generator: Any) -> Callable[[], object]:
    """A function that restores the present state of a generator, whose type is one of `GENERATORS`."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def seed_torch(seed: int, device: torch.device) -> None:
    """Within `draws_undone`, seed torch's draws on the CPU and on this device alone."""
    private_generators.current().torch.manual_seed(seed)
    if device.type != "cpu":
        _set_on_device(torch.Generator(device).manual_seed(seed).get_state(), device)


def _set_on_device(state: Tensor | None, device: torch.device) -> None:
    private_generators.count_device_draw()
    torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def _private_if_other_threads(found: RandomState) -> Iterator[None]:
    """Switch to private generators now if there is another thread, or else just before one starts."""
    start, owner, is_open = threading.Thread.start, threading.get_ident(), True

    def start_thread(thread: threading.Thread) -> None:
        is_shared = is_open and threading.get_ident() == owner and not _never_draws(thread)
        if is_shared and private_generators.current() is private_generators.GLOBAL:
            drawn = RandomState(torch.device("cpu"))
            found._set_on_cpu()
            stack.enter_context(private_generators.redirected())
            drawn.restore()
        start(thread)

    with ExitStack() as stack:
        try:
            _thread.is_inside_call = True
            if has_other_threads():
                stack.enter_context(private_generators.redirected())
                found._set_on_cpu()
                found._device_draws = private_generators.device_draws()
            else:
                threading.Thread.start = start_thread  # type: ignore[method-assign, assignment]
            yield
        finally:
            _thread.is_inside_call = is_open = False
            if threading.Thread.start is start_thread:  # unless a library has wrapped it meanwhile
                threading.Thread.start = start  # type: ignore[method-assign]


def has_other_threads() -> bool:
    """Whether a thread exists that may run user code. Those that `threading` does not list have frames too."""
    harmless = {thread.ident for thread in threading.enumerate() if _never_draws(thread)}
    return bool(sys._current_frames().keys() - harmless - {threading.get_ident()})


def _never_draws(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    return str(getattr(code, "__module__", "")).startswith(_NEVER_DRAW)


def _is_same(state: Any, other: Any) -> bool:
    """Compares two states of a NumPy generator, which are dicts with arrays in them."""
    if isinstance(state, dict):
        return state.keys() == other.keys() and all(_is_same(state[key], other[key]) for key in state)
    return state.tobytes() == other.tobytes() if isinstance(state, np.ndarray) else state == other
