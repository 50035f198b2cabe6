"""Exceptions from the user's signal handler are distinguished from curv's own failures."""

import signal
from functools import partial

import pytest

from curv._errors import attempt


def named(number, frame):
    raise TimeoutError


def forgetful(number, frame):
    del number, frame
    raise TimeoutError


def once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Handler:
    def __call__(self, *arguments):
        del arguments
        raise TimeoutError


@pytest.mark.parametrize("handler", [named, forgetful, once, partial(forgetful), Handler(), Handler().__call__])
def test_attempt_suppresses_errors_except_those_from_a_signal_handler(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with attempt():
            raise TimeoutError
        with pytest.raises(TimeoutError), attempt():
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
