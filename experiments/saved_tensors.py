"""The tensors in a file of `torch.save` or safetensors, read without running any code from it."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from curv import CurvError

# torch cannot list the classes in a file from before its version 1.6. These are the usual ones.
_IN_OLD_FILES = ["argparse.Namespace", "numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"]


class Unread:
    """A placeholder for an object that was saved beside the tensors. Its own class is neither imported nor called."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:
        # torch 2.6 gets this far. Later versions refuse first, in the words that `_with_stand_ins` looks for.
        raise pickle.UnpicklingError(f"Can only SETITEM for dict, but got {type(self)}")


class _PlainDict:
    """A placeholder for a subclass of dict, since torch's safe loader can fill only plain ones."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _PlainList:
    """The same for a subclass of list, or a deque."""

    def __new__(cls, *arguments: object) -> Any:
        return []


def load_tensors(path: Path) -> Any:
    """The file's tensors and plain values, on the CPU, with an `Unread` in place of every other object."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return _with_stand_ins(path)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise CurvError(
                f"{path} is not a torch file, or is in the format from before torch 1.6, which this torch cannot read "
                "safely. If you trust it, save it anew: torch.save(torch.load(path, weights_only=False), path)"
            ) from error
        raise CurvError(
            f"{path} is not a torch file, or holds objects that are not loaded; "
            "save the tensors alone, as torch.save(model.state_dict(), path) does"
        ) from error
    except Exception as error:  # each format has its own errors for a damaged file
        raise CurvError(f"cannot read {path}: {str(error).partition('. ')[0] or 'it is cut short'}") from error


def _with_stand_ins(path: Path) -> Any:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else _IN_OLD_FILES
    kinds = {name: _PlainDict if name.lower().endswith("dict") else type(name, (Unread,), {}) for name in names}
    while True:
        try:
            with torch.serialization.safe_globals([(kind, name) for name, kind in kinds.items()]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # only this error reveals that a class is a container, such as a config
            holder = next((name for name, kind in kinds.items() if f"but got {kind}" in str(error)), None)
            if holder is None or not issubclass(kinds[holder], Unread):
                raise
            kinds[holder] = _PlainDict if "SETITEM" in str(error) else _PlainList
