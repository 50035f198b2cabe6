"""Reads what a probe of `curv check` has logged."""

from typing import Any

from curv._checks.finding import NotChecked
from curv._checks.run_end import is_trial
from curv._logs.history import History


def probe_result(history: History, tag: str) -> dict[str, Any] | NotChecked:
    if (result := history.details.get(tag)) is not None:
        return NotChecked(result["reason"]) if "reason" in result else result
    if is_trial(history):
        return NotChecked("no backward pass came at a step that is probed")
    return NotChecked("needs curv check")
