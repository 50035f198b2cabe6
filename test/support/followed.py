"""Training code under `curv run`'s session, in this process."""

from contextlib import contextmanager
from unittest import mock

from curv._cli.follower import Settings
from curv._cli.session import Session
from curv._logs.history import read_history


@contextmanager
def following(folder, share=0.05):
    """The page, which takes longer than these runs, is left to the tests of the command."""
    with mock.patch("curv._cli.verdict.write_page"), Session(Settings(folder, None, share)):
        yield


def followed(folder, train, share=0.05):
    """The log of `train()`."""
    with following(folder, share):
        train()
    return read_history(folder)


def by_step(history, tag):
    return dict(zip(*(column.tolist() for column in history[tag]), strict=True))
