"""The file of a saved report: a NumPy `.npz` archive with a JSON header, and no pickle."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from curv._errors import InputError, file_errors, from_signal_handler
from curv._files import check_version, replacing
from curv._report.block import Block, LabelledBlocks

FORMAT = "curv-report"
VERSION = 1


def write_archive(path: Path, blocks: LabelledBlocks, metadata: dict[str, Any]) -> None:
    """Write the blocks atomically, with `metadata` in the header."""
    arrays: dict[str, Any] = {}
    described = []
    for index, (name, block) in enumerate(blocks):
        arrays[f"{index}/values"] = np.array(list(block.values()), dtype=np.float64)
        arrays |= {f"{index}/{kind}": spectrum.numpy() for kind, spectrum in block.spectra.items()}
        described.append(
            {"name": name, "statistics": list(block), "spectra": list(block.spectra)}
            | {field: getattr(block, field) for field in ("method", "reasons", "size", "route", "rough")}
        )
    header = json.dumps({"format": FORMAT, "version": VERSION, **metadata, "blocks": described})
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the report a file name, such as {path / 'report.npz'}")
    with replacing(path) as file:
        np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


def read_archive(path: Path, metadata: tuple[str, ...]) -> tuple[LabelledBlocks, dict[str, Any]]:
    """Read the blocks, and the header's entries that `metadata` names."""
    with file_errors(f"open the report {path}"):
        file = path.open("rb")
    try:
        with file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            if header["format"] != FORMAT:
                raise ValueError(f"it holds {header['format']!r}")
            check_version(header["version"], VERSION, path)
            blocks = [(b["name"], _read_block(archive, i, b)) for i, b in enumerate(header["blocks"])]
            return blocks, {name: header[name] for name in metadata}
    # A changed byte can also look like an encrypted entry or an unknown compression, hence RuntimeError.
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        RuntimeError,
        KeyError,
        TypeError,
        ValueError,
    ) as error:
        if isinstance(error, InputError) or from_signal_handler(error):
            raise
        raise InputError(f"{path} is damaged, or was not written by report.save: {error}") from error


def _read_block(archive: Any, index: int, described: dict[str, Any]) -> Block:
    from torch import from_numpy  # the process that writes the page of a run does not load torch

    values = dict(zip(described["statistics"], archive[f"{index}/values"], strict=True))
    spectra = {kind: from_numpy(archive[f"{index}/{kind}"]) for kind in described["spectra"]}
    measured = values.keys() - described.get(
        "rough", values
    )  # older files have no `rough`, which then follows from the method
    fields = {field: described[field] for field in ("method", "reasons", "size", "route")}
    return Block(values, spectra, measured=measured, **fields)
