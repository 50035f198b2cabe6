"""A log's calls on the gradients, as the checks of the loop need them."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import TypeVar

from curv._checks.finding import NotChecked
from curv._logs.history import History
from curv._logs.loop_records import CALLS, Call, calls_by_step

Fault = TypeVar("Fault")
FEWEST_STEPS = 3  # with a fault, so that it is a part of the loop and no exception
TOO_FEW = NotChecked(f"it needs {FEWEST_STEPS} steps with a backward() call before the update")


def steps_with_passes(history: History) -> dict[int, list[Call]]:
    """The calls of each detailed step that had a backward pass."""
    return {
        step: calls for step, calls in calls_by_step(history.details_by_step.get(CALLS, {})).items() if passes(calls)
    }


def passes(calls: Iterable[Call]) -> list[Call]:
    return [call for call in calls if call.name == "backward"]


def first_lasting(faults: Mapping[int, Fault | None]) -> tuple[int, Fault] | None:
    """The step and the fault that begin the first few records in a row with one."""
    for _, group in groupby(faults.items(), key=lambda item: item[1] is None):
        records = list(group)
        step, fault = records[0]
        if fault is not None and len(records) >= FEWEST_STEPS:
            return step, fault
    return None


def at_line(call: Call | None) -> str:
    return f" at {call.source}" if call and call.source else ""
