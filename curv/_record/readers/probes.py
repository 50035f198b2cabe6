"""The readers of `curv check`, which may run extra passes."""

from curv._record.readers.base import Reader, ReaderContext


def readers(context: ReaderContext) -> list[Reader]:
    if not context.settings.probes:
        return []
    from curv._record.readers.probe_steps import ProbeReader  # it imports much of curv

    return [ProbeReader(context)]
