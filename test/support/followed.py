"""Training code under `curv run`'s recorder, in this process."""

from contextlib import contextmanager

from curv._checks.verdict import Verdict
from curv._cli.printout import printout
from curv._logs.history import read_history
from curv._record.hooks import RecorderHooks
from curv._record.settings import RunSettings


@contextmanager
def following(folder, share=0.0, **settings):
    """It yields a list, into which the block puts the variables that a script would hold at its end."""
    hooks, variables = RecorderHooks(RunSettings(str(folder), "test", share=share, **settings)), []
    try:
        yield variables
    finally:
        following.notes = hooks.end("", variables)
        hooks.remove()


def followed(folder, train, share=0.0):
    """The log of `train()`, which may return its last variables."""
    with following(folder, share) as variables:
        variables += train() or ()
    return read_history(folder)


def verdict_on(folder):
    return Verdict.of(folder, "", following.notes)


def printed(folder):
    return printout(verdict_on(folder), [])


def by_step(history, tag):
    return dict(zip(*(column.tolist() for column in history[tag]), strict=True))
