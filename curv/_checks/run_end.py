"""Whether a log is of a trial, and whether it ends where the script intended."""

from curv._logs.history import History
from curv._logs.tags import END, START


def was_stopped(history: History) -> bool:
    """Whether the run is still going, or has failed, or was stopped by `curv check`."""
    end = history.details.get(END)
    return not end or bool(end["failure"] or end.get("stopped"))


def is_trial(history: History) -> bool:
    """Whether `curv check` made the log."""
    return bool(history.details.get(START, {}).get("probes"))
