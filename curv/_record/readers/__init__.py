"""The readers: each adds one kind of figure to a run's log. To add one, write its file and list it in `Readers`."""

from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

from curv._errors import from_signal_handler
from curv._record.readers.base import Reader, ReaderContext, Tags
from curv._record.readers.eval_mode import EvalModeReader
from curv._record.readers.evaluations import EvaluationReader
from curv._record.readers.gradient_calls import GradientCallReader
from curv._record.readers.layers import LayerReader
from curv._record.readers.loss_weights import LossWeightReader
from curv._record.readers.micro_batches import MicroBatchReader
from curv._record.readers.replicas import ReplicaReader
from curv._record.readers.schedulers import SchedulerReader

__all__ = ["ReaderContext", "Readers", "Tags"]

_KINDS = (
    *(LayerReader, GradientCallReader, LossWeightReader, SchedulerReader),
    *(EvalModeReader, EvaluationReader, ReplicaReader),
)


class Readers:
    """The readers of one run. One that raises is dropped, with a note."""

    def __init__(self, context: ReaderContext) -> None:
        self._note, self._readers = context.note, list[Reader](kind(context) for kind in _KINDS)
        self._listeners: dict[str, list[Reader]] = {}  # by event
        for name in ("graph", "data", "rate", "probes"):
            if find_spec(module := f"{__name__}.{name}"):
                self._readers += import_module(module).readers(context)
        if context.settings.share:
            from curv._record.readers.time_share_monitor import MonitorReader  # it imports most of curv

            self._readers.append(MonitorReader(context))
        else:
            self._readers.append(MicroBatchReader(context))

    @property
    def want_every_step(self) -> bool:
        return any(map(attrgetter("wants_every_step"), self._readers))

    def tell(self, event: str, *args: Any) -> list[Any]:
        """Call the method of that name on each reader that defines it, and return what they return."""
        if event not in self._listeners:
            default = getattr(Reader, event)
            self._listeners[event] = [each for each in self._readers if getattr(type(each), event) is not default]
        answers = []
        for reader in self._listeners[event]:
            try:
                answers.append(getattr(reader, event)(*args))
            except Exception as error:
                if from_signal_handler(error):
                    raise
                self._readers, self._listeners = [other for other in self._readers if other is not reader], {}
                self._note(f"stopped measuring {reader.subject}: {type(error).__name__}: {error}")
                reader.close()
        return answers

    def close(self) -> None:
        readers, self._readers, self._listeners = self._readers, [], {}
        for reader in readers:
            reader.close()
