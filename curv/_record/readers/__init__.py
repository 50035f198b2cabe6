"""The readers: each adds one kind of figure to a run's log. To add one, write its file and list it here."""

from curv._record.readers.base import Context, Reader, Tags
from curv._record.readers.layers import LayerReader
from curv._record.readers.micro_batches import MicroBatchReader

__all__ = ["Context", "Reader", "Tags", "readers_for"]


def readers_for(context: Context) -> list[Reader]:
    if not context.settings.share:
        return [LayerReader(context), MicroBatchReader(context)]
    from curv._record.readers.monitor import MonitorReader  # it imports most of curv

    return [LayerReader(context), MonitorReader(context)]
