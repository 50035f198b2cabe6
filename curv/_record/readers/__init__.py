"""The readers: each adds one kind of figure to a run's log. To add one, write its file and list it in `_kinds`."""

from operator import attrgetter
from typing import Any

from curv._errors import from_signal_handler
from curv._record.readers.base import Reader, ReaderContext, Tags
from curv._record.readers.data import InputReader, LabelReader
from curv._record.readers.eval_mode import EvalModeReader
from curv._record.readers.evaluations import EvaluationReader
from curv._record.readers.gradient_calls import GradientCallReader
from curv._record.readers.initial_weights import InitialWeightsReader
from curv._record.readers.layers import LayerReader
from curv._record.readers.loss_form import LossFormReader
from curv._record.readers.loss_weights import LossWeightReader
from curv._record.readers.micro_batches import MicroBatchReader
from curv._record.readers.rate import RateReader
from curv._record.readers.replicas import ReplicaReader
from curv._record.readers.rounding import RoundingReader
from curv._record.readers.schedulers import SchedulerReader
from curv._record.readers.untrained import UntrainedReader

__all__ = ["ReaderContext", "Readers", "Tags"]


def _kinds(context: ReaderContext) -> list[type[Reader]]:
    kinds = [LayerReader, GradientCallReader, LossWeightReader, SchedulerReader, EvalModeReader, EvaluationReader]
    kinds += [ReplicaReader, LossFormReader, UntrainedReader, InitialWeightsReader, RoundingReader]
    if not context.trained.is_sharded:
        kinds += [InputReader, LabelReader]
    kinds.append(RateReader)
    # These two import most of curv, which a run that only reads does without.
    if context.settings.probes:
        from curv._record.readers.probe_steps import ProbeReader

        kinds.append(ProbeReader)
    if context.settings.share:
        from curv._record.readers.time_share_monitor import MonitorReader

        return [*kinds, MonitorReader]
    return [*kinds, MicroBatchReader]


class Readers:
    """The readers of one run. One that raises is dropped, with a note."""

    def __init__(self, context: ReaderContext) -> None:
        self._note, self._readers = context.note, [kind(context) for kind in _kinds(context)]
        self._listeners: dict[str, list[Reader]] = {}  # by event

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
