"""Whether the end of a log is the end of the training that the script intended."""

from curv._logs.history import History
from curv._logs.tags import END


def was_stopped(history: History) -> bool:
    """Whether the run is still going, or has failed, or was stopped by `curv check`."""
    end = history.details.get(END)
    return not end or bool(end["failure"] or end.get("stopped"))
