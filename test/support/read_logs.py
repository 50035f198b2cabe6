"""Read a log folder as its users do."""

import json
import time

import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import (
    STORE_EVERYTHING_SIZE_GUIDANCE,
    EventAccumulator,
)


def events(folder):
    return EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE, purge_orphaned_data=False).Reload()


def cards(folder):
    tags = events(folder).Tags()
    return tags["scalars"] + tags["histograms"] + tags["images"]


def frame(folder):
    with open(folder / "log.jsonl", "rb") as lines:
        return pd.DataFrame(json.loads(x) for x in lines if x.endswith(b"\n")).groupby("step").last()


def wandb_records(folder):
    """The records of the folder's one offline run, which has finished."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    for _ in range(300):  # in older versions, `finish` returns before the file is written
        records = _records_in(path)
        if any(record.HasField("exit") for record in records):
            return records
        time.sleep(0.1)
    raise TimeoutError(f"{path} has no end")


def _records_in(path):
    """The file is LevelDB's log format after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, payload, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(content):
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        if at + 7 + length > len(content):
            break
        payload += content[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last fragment
            records.append(Record.FromString(payload))
            payload = b""
    return records


def wandb_rows(folder):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(folder)
        if record.HasField("history")
    ]
