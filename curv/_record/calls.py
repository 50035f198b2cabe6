"""Wrappers that note clipping, `zero_grad`, `eval`, a DataLoader's passes and schedulers. They change no result."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from curv._record import schedulers
from curv._record.readers.base import GradientCall
from curv._record.recorder import Recorder
from curv._torch import drop_own_frame, loop_calls, skipped_by_compiler

_MOST_EVALS = 256  # that are noted, since some loops call `eval()` at every step

Function = Callable[..., Any]
Places = list[tuple[Any, str]]  # the owners and names of one function


def wrappers(read: Function, is_wanted: Callable[[], bool]) -> Iterator[tuple[Places, Function]]:
    """`read` calls a method of the recorder. `is_wanted` says whether any run is at a detailed step."""
    for places in loop_calls.CLIPPING:
        yield places, _clipping(getattr(*places[0]), read, is_wanted)
    for place in (Optimizer, "zero_grad"), (nn.Module, "zero_grad"):
        yield [place], _clearing(getattr(*place), read, is_wanted)
    yield [(nn.Module, "eval")], _setting_eval(nn.Module.eval, read)
    for next_batch in loop_calls.NEXT_BATCH:
        yield [next_batch], _loading(getattr(*next_batch), read)
    for set_up in loop_calls.SCHEDULER_SETUP:
        yield [set_up], _creating_scheduler(getattr(*set_up), read)
    yield [loop_calls.RATE_UPDATE], _updating_rate(getattr(*loop_calls.RATE_UPDATE), read)


def _clipping(run: Function, read: Function, is_wanted: Callable[[], bool]) -> Function:
    def clip(parameters: Any, *args: Any, **options: Any) -> Any:
        is_read = not is_dynamo_compiling() and is_wanted()
        try:
            if is_read:
                parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)  # as torch does
                read(Recorder.before_call)
            result = run(parameters, *args, **options)
        except BaseException as error:
            drop_own_frame(error)
            raise
        if is_read:
            limit = args[0] if args else options.get("max_norm", options.get("clip_value"))
            read(_after_clip, parameters, limit)
        return result

    return clip


def _after_clip(recorder: Recorder, parameters: list[Tensor], limit: Any) -> None:
    recorder.after_call(GradientCall("clip", limit, parameters))


def _clearing(run: Function, read: Function, is_wanted: Callable[[], bool]) -> Function:
    call = GradientCall("zero_grad")

    def zero_grad(*args: Any, **options: Any) -> Any:
        if is_read := not is_dynamo_compiling() and is_wanted():
            read(Recorder.before_call)
        try:
            result = run(*args, **options)
        except BaseException as error:
            drop_own_frame(error)
            raise
        if is_read:
            read(Recorder.after_call, call)
        return result

    return zero_grad


def _setting_eval(run: Function, read: Function) -> Function:
    calls = count()

    def set_eval(*args: Any, **options: Any) -> Any:
        try:
            module = run(*args, **options)
        except BaseException as error:
            drop_own_frame(error)
            raise
        if not is_dynamo_compiling() and args and next(calls) < _MOST_EVALS:
            read(Recorder.after_eval, args[0])
        return module

    return set_eval


def _loading(run: Function, read: Function) -> Function:
    given = skipped_by_compiler(loop_calls.batches_given)

    def next_batch(iterator: Any) -> Any:
        if not is_dynamo_compiling() and (batches := given(iterator)).bit_count() == 1:
            read(_after_batches, iterator, batches)
        try:
            return run(iterator)
        except BaseException as error:
            drop_own_frame(error)
            raise

    return next_batch


def _after_batches(recorder: Recorder, iterator: Any, batches: int) -> None:
    recorder.after_batches(id(loop_calls.dataset_of(iterator)), batches)


def _creating_scheduler(run: Function, read: Function) -> Function:
    def create(scheduler: Any, *args: Any, **options: Any) -> None:
        try:
            run(scheduler, *args, **options)
        except BaseException as error:
            drop_own_frame(error)
            raise
        if not is_dynamo_compiling():
            read(lambda _: schedulers.note_creation(scheduler))

    return create


def _updating_rate(run: Function, read: Function) -> Function:
    scheduler_of = skipped_by_compiler(loop_calls.scheduler_of)

    def update(context: Any) -> Any:
        if not is_dynamo_compiling() and id(scheduler_of(context)) in schedulers.unstepped:
            read(lambda _: schedulers.note_step(scheduler_of(context)))
        return run(context)

    return update
