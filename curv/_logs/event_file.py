"""Appends records to a TensorBoard event file."""

import os
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

from crc32c import crc32c
from tensorboard.compat.proto.event_pb2 import Event


class EventFile:
    """A failed write is undone. TensorBoard's own writer leaves half a record, which hides all later ones."""

    def __init__(self, folder: Path) -> None:
        # Without the nanoseconds, two writers that start within a second share one file name.
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{time.time_ns()}"
        self.append([Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()])

    def append(self, events: list[bytes]) -> None:
        """Write all of the serialised `events`, or none."""
        records = b"".join(_checked(struct.pack("<Q", len(event))) + _checked(event) for event in events)
        file = self._path.open("ab")
        whole = file.tell()
        try:
            with file:
                file.write(records)
        except OSError:
            with suppress(OSError):
                os.truncate(self._path, whole)
            raise


def _checked(data: bytes) -> bytes:
    """`data` followed by the masked checksum of the TFRecord format."""
    crc = crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
