"""Hooks into torch that report the script's training to the recorder.

They cover the creation of an optimizer, a backward pass, an optimizer's step, a GradScaler's unscaling or step, and
the calls in `calls.py`.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import wraps
from operator import attrgetter
from typing import Any

from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from curv._errors import from_signal_handler
from curv._record.calls import wrappers
from curv._record.recorder import Recorder
from curv._record.settings import RunSettings
from curv._torch import (
    ENGINE,
    OPTIMIZER_SETUP,
    count_dispatch_modes,
    drop_own_frame,
    in_functorch,
    in_jit_trace,
    is_profiling,
    noting_saved_hooks,
    set_frame_compiler,
    skipped_by_compiler,
    unobserved,
    without_function_modes,
)

_LOCK_SECONDS = 30  # a signal handler that interrupts the recorder may wait for a thread that needs the lock
_WANTS_DETAIL = attrgetter("wants_detail")
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class RecorderHooks:
    """Installed until `remove`. Nothing that fails in the recorder reaches the script."""

    def __init__(self, settings: RunSettings) -> None:
        self._recorder, self._inherited = Recorder(settings), list[Recorder]()
        self._lock, self._busy, self._is_on = threading.RLock(), False, True
        self._in_step = self._may_nest = False  # the stack is searched only once two steps have overlapped
        self._undo = ExitStack()
        self._undo.enter_context(noting_saved_hooks)
        self._wrap_backward()
        self._wrap_optimizers()
        self._wrap_scaler()
        for places, wrapper in wrappers(self._read, self._is_detailed):
            for owner, name in places:
                self._replace(owner, name, wrapper)

    def remove(self) -> None:
        self._undo.close()

    def start_anew(self) -> None:
        """In a forked child. The parent's recorder is kept, since freeing its device's events would use the device."""
        self._inherited.append(self._recorder)
        self._recorder = self._recorder.for_child()
        self._lock, self._busy = threading.RLock(), False

    def steps(self) -> int | None:
        """The most steps that one run has taken, or None once the recording has stopped."""
        return self._recorder.steps if self._is_on else None

    def end(self, failure: str, variables: Iterable[object], is_stopped: bool = False) -> list[str]:
        """Finishes the logs, and returns the notes that no log holds. `is_stopped`: `curv check` ends the script."""
        if is_stopped:
            self._read(Recorder.mark_stopped)
        self._read(Recorder.end, failure, variables)
        self._is_on = False
        return self._recorder.notes

    @skipped_by_compiler
    def _read(self, event: Callable[..., Any], *args: Any) -> Any:
        """Call a method of the recorder, unseen by the compiler and by the script's modes and profiler."""
        if not self._is_on or in_functorch() or in_jit_trace():
            return None
        compiler, lock, recorder = set_frame_compiler(None), self._lock, self._recorder
        try:
            if recorder.transfers.delay and recorder.is_capturing():
                return None
            if not lock.acquire(True, _LOCK_SECONDS):
                raise TimeoutError("another thread is held up inside the recorder")
            was_busy = self._busy  # if so, a signal handler or the collector has interrupted this thread's own event
            try:
                self._busy = True
                if was_busy:
                    return None
                with without_function_modes():
                    is_observed = count_dispatch_modes() or is_profiling()
                    return unobserved(event, recorder, *args) if is_observed else event(recorder, *args)
            finally:
                self._busy = was_busy
                lock.release()
        except Exception as error:
            if from_signal_handler(error):
                raise
            self._is_on = False
            with suppress(Exception):  # the disk or the device may be what has failed
                recorder.give_up(error)
            return None
        finally:
            set_frame_compiler(compiler)

    @skipped_by_compiler
    def _is_detailed(self) -> bool:
        return self._recorder.plain_loop is None and any(map(_WANTS_DETAIL, self._recorder.runs))

    def _replace(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        self._undo.callback(setattr, owner, name, original)
        setattr(owner, name, wraps(original)(skipped_by_compiler(wrapper)))
        vars(wrapper)["__signature__"] = inspect.signature(original)  # `getfullargspec` ignores `__wrapped__`

    def _wrap_backward(self) -> None:
        run, read = getattr(*ENGINE), self._read

        def run_backward(roots: Any, gradients: Any, *args: Any, **options: Any) -> Any:
            is_read = options.get("accumulate_grad") and not is_dynamo_compiling()
            is_plain = is_read and (loop := self._recorder.plain_loop) and loop.loss is None
            backward = read(Recorder.before_backward, roots, gradients, args) if is_read and not is_plain else None
            try:
                result = run(roots, gradients, *args, **options)
            except BaseException as error:
                if backward:
                    read(Recorder.after_failed_backward, backward)
                drop_own_frame(error)
                raise
            if is_plain:
                read(Recorder.after_plain_backward, roots, gradients, args)
            elif backward:
                read(Recorder.after_backward, backward)
            return result

        self._replace(*ENGINE, run_backward)

    def _wrap_optimizers(self) -> None:
        patch, read = getattr(*OPTIMIZER_SETUP), self._read

        def forget(reference: Any, drop: Any = Recorder.drop_optimizer) -> None:  # globals are None at shutdown
            read(drop, reference)

        def set_up(optimizer: Optimizer) -> None:
            patch(optimizer)
            if not is_dynamo_compiling():
                read(Recorder.add_optimizer, optimizer, forget)

        def before_step(optimizer: Optimizer, args: Any, options: Any) -> None:
            if not is_dynamo_compiling():  # a side effect would break the graph; the step is then seen by its update
                self._may_nest, self._in_step = self._may_nest or self._in_step, True
                if self._may_nest and _is_nested():
                    return
                if not ((loop := self._recorder.plain_loop) and loop.take_rates(optimizer)):
                    read(Recorder.before_step, optimizer)

        def after_step(optimizer: Optimizer, args: Any, options: Any) -> None:
            if not is_dynamo_compiling():
                self._in_step = False
                if not (self._may_nest and _is_nested()):
                    read(Recorder.after_step, optimizer)

        skipped_by_compiler(forget)
        self._replace(*OPTIMIZER_SETUP, set_up)
        self._undo.enter_context(register_optimizer_step_pre_hook(skipped_by_compiler(before_step)))
        self._undo.enter_context(register_optimizer_step_post_hook(skipped_by_compiler(after_step)))

    def _wrap_scaler(self) -> None:
        read = self._read

        def wrapped(run: Callable[..., Any], is_step: bool) -> Callable[..., Any]:
            def method(self: Any, optimizer: Any, *args: Any, **options: Any) -> Any:
                step = None if is_dynamo_compiling() else read(Recorder.note_scale, self, optimizer)
                try:
                    result = run(self, optimizer, *args, **options)
                except BaseException as error:
                    drop_own_frame(error)
                    raise
                if step and is_step:
                    read(Recorder.after_scaled_step, optimizer, step)
                return result

            return method

        self._replace(GradScaler, "unscale_", wrapped(GradScaler.unscale_, is_step=False))
        self._replace(GradScaler, "step", wrapped(GradScaler.step, is_step=True))


@skipped_by_compiler
def _is_nested() -> bool:
    """Whether the step that calls a hook runs inside another optimizer's, as under ZeRO. The outer one counts."""
    frame, depth = sys._getframe(), 0
    while frame := frame.f_back:  # type: ignore[assignment]
        depth += frame.f_code is _STEP_WRAPPER
    return depth > 1
