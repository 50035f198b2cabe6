"""The readers: each adds one kind of figure to a run's log. To add one, write its file and list it in `Readers`."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from curv._errors import from_signal_handler
from curv._record.readers.base import Reader, ReaderContext, Tags
from curv._record.readers.layers import LayerReader
from curv._record.readers.micro_batches import MicroBatchReader

__all__ = ["ReaderContext", "Readers", "Tags"]


class Readers:
    """The readers of one run. One that raises is dropped, with a note."""

    def __init__(self, context: ReaderContext) -> None:
        self._note, self._readers = context.note, list[Reader]([LayerReader(context)])
        for name in ("graph", "data", "rate", "probes"):
            if find_spec(module := f"{__name__}.{name}"):
                self._readers += import_module(module).readers(context)
        if context.settings.share:
            from curv._record.readers.time_share_monitor import MonitorReader  # it imports most of curv

            self._readers.append(MonitorReader(context))
        else:
            self._readers.append(MicroBatchReader(context))

    def tell(self, event: str, *args: Any) -> list[Any]:
        """Call each reader's method of that name, and return what they return."""
        answers = []
        for reader in self._readers:
            try:
                answers.append(getattr(reader, event)(*args))
            except Exception as error:
                if from_signal_handler(error):
                    raise
                self._readers = [other for other in self._readers if other is not reader]
                self._note(f"stopped measuring {reader.subject}: {type(error).__name__}: {error}")
                reader.close()
        return answers

    def close(self) -> None:
        readers, self._readers = self._readers, []
        for reader in readers:
            reader.close()
