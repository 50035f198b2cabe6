"""Writes log entries as TensorBoard events.

`SummaryWriter` is not used: it merges tags that differ in punctuation, makes one event per scalar, and writes
from a background thread.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_BLOB_SEQUENCE, DATA_CLASS_SCALAR, DATA_CLASS_TENSOR
from tensorboard.compat.proto.types_pb2 import DT_STRING

from curv._logs.dashboard import cards, custom_scalars
from curv._logs.event_file import EventFile
from curv._logs.glossary import glossary_markdown, meaning
from curv._logs.log_entry import Entry

# TensorBoard's fast loader drops a description that comes without its data class.
DATA_CLASSES = {"scalars": DATA_CLASS_SCALAR, "histograms": DATA_CLASS_TENSOR, "images": DATA_CLASS_BLOB_SEQUENCE}


class TensorBoardLogger:
    def __init__(self, folder: Path) -> None:
        self._file = EventFile(folder)
        self._described: set[str] = set()
        self._layout = b""
        # A training loop repeats its tags, and refilling an event is several times quicker than building one.
        self._blank_event = lru_cache(maxsize=8)(_blank_event)

    def write(self, entries: list[Entry]) -> None:
        known = len(self._described)
        events = [event.SerializeToString() for entry in entries for event in self._events(entry)]
        if len(self._described) > known:
            events += [event.SerializeToString() for event in self._layout_events(entries[-1])]
        try:
            self._file.append(events)
        except OSError:
            self._described, self._layout = set(), b""  # the lost descriptions and layout must be written again
            raise

    def _events(self, entry: Entry) -> Iterator[Event]:
        """Yield the entry's events. Event objects are reused, so serialise each before taking the next."""
        if entry.scalars:
            is_new = not self._described.issuperset(entry.scalars)
            event, slots = (_blank_event if is_new else self._blank_event)(tuple(entry.scalars))
            event.wall_time, event.step = entry.time, entry.step
            for tag, slot in slots:
                slot.simple_value = entry.scalars[tag]
                if is_new:
                    self._describe(slot, tag, "scalars")
            yield event
        if entry.histograms or entry.pictures:
            yield self._histograms_and_images(entry)
        self._described.update(entry.scalars, entry.histograms, entry.pictures)

    def _histograms_and_images(self, entry: Entry) -> Event:
        event = Event(wall_time=entry.time, step=entry.step)
        add = event.summary.value.add
        for tag, (counts, edges) in entry.histograms.items():
            # Only right edges are stored, so an empty first bucket carries the left one.
            histogram = {"min": edges[0], "max": edges[-1], "num": counts.sum()}
            for card in cards(tag):
                value = add(tag=card, histo=histogram | {"bucket_limit": edges, "bucket": [0, *counts]})
                self._describe(value, tag, "histograms", title=f"{card}, log10 of the eigenvalues")
        for tag, png in entry.pictures.items():
            width, height = struct.unpack(">II", png[16:24])
            for card in cards(tag):
                value = add(tag=card, image={"width": width, "height": height, "encoded_image_string": png})
                self._describe(value, tag, "images")
        return event

    def _describe(self, value: Any, tag: str, plugin: str, title: str = "") -> None:
        """Attach the tag's description to its first value, which is where TensorBoard looks for it."""
        if tag not in self._described and (description := meaning(tag)):
            value.metadata.plugin_data.plugin_name = plugin
            value.metadata.data_class = DATA_CLASSES[plugin]
            value.metadata.summary_description = description
            value.metadata.display_name = title or value.tag

    def _layout_events(self, entry: Entry) -> Iterator[Event]:
        """Yield the Custom Scalars layout if it has changed, and the glossary the first time."""
        layout = custom_scalars(self._described).SerializeToString()
        if layout != self._layout:
            if not self._layout:
                yield _text_event(entry, "glossary/text_summary", "text", glossary_markdown().encode())
            yield _text_event(entry, "custom_scalars__config__", "custom_scalars", layout)
            self._layout = layout


def _blank_event(tags: tuple[str, ...]) -> tuple[Event, list[tuple[str, Any]]]:
    """An event with an unset value for each of the tags' cards, and the pairs (tag, value) to fill in."""
    event = Event()
    return event, [(tag, event.summary.value.add(tag=card)) for tag in tags for card in cards(tag)]


def _text_event(entry: Entry, tag: str, plugin: str, content: bytes) -> Event:
    metadata = {"plugin_data": {"plugin_name": plugin}, "data_class": DATA_CLASS_TENSOR}
    value = {"tag": tag, "metadata": metadata, "tensor": {"dtype": DT_STRING, "string_val": [content]}}
    return Event(wall_time=entry.time, step=entry.step, summary={"value": [value]})
