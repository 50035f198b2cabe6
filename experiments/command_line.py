"""Shared by the experiments' command lines: argument types, an output lock, and one-line errors."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

import filelock
import torch

from curv import CurvError

Number = TypeVar("Number", int, float)


class Parser(argparse.ArgumentParser):
    """A parser whose help shows the defaults, and whose errors are one line without the usage."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def number(kind: type[Number], low: float, high: float = math.inf) -> Callable[[str], Number]:
    """A flag's `type`: a finite int or float from `low` to `high`, as in `type=number(int, 1)`."""

    def parse(text: str) -> Number:
        value = kind(text)
        if not low <= value <= high or value == math.inf:
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse says "invalid int value"
    return parse


def device(text: str) -> torch.device:
    """A flag's `type`: a device that can compute here."""
    try:
        torch.zeros(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0][:200]}") from error
    return torch.device(text)


@contextmanager
def sole_writer(path: Path, flag: str) -> Iterator[None]:
    """Lock `path` against other runs during the block. The lock is released if the process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except filelock.Timeout:
        raise CurvError(f"another run is writing {path}; wait for it, or choose another {flag}") from None
    with lock:
        yield


@contextmanager
def one_line_errors() -> Iterator[None]:
    """End the program with one line on a `CurvError`, a file error or Ctrl-C. Also works as a decorator."""
    try:
        yield
    except (CurvError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise SystemExit(130) from None
