"""Helpers for stored files: atomic writes, and the check of a format's version."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from curv._errors import InputError


def check_version(found: object, newest: int, source: object) -> None:
    """Raise `InputError` unless `found` is a format version from 1 to `newest`. `source` names the file or object."""
    if type(found) is not int or found < 1:
        raise InputError(f"{source} is damaged, or was not written by curv: its format version is {found!r}")
    if found > newest:
        raise InputError(f"{source} has format version {found}, and this curv reads up to {newest}; upgrade curv")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only if the block succeeds. Creates missing folders."""
    path = Path(os.path.realpath(path))  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(16)}.part")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
