"""A term of the loss makes no progress, because another term's gradient is far larger on the weights that they share.

The model then solves only the other task. The usual causes are a mean beside a sum, and targets in raw units. Only a
term that compares predictions with data can be drowned, and only if the script has not given it a small weight.

    loss = error.mean() + kl.sum(1).mean()          # bad
    loss = error.sum(1).mean() + kl.sum(1).mean()   # good
"""

from statistics import median
from typing import Any, NamedTuple

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.probed import probe_result
from curv._logs.history import History
from curv._logs.probe_tags import TERMS
from curv._logs.tags import ALTERNATES
from curv._stats.estimate import rounded

_FULL_WEIGHT = 0.45  # a smaller one says that the term is meant to matter less
_FEWEST_STEPS = 64
# Ratios of the gradients' norms: at the start, throughout, and one at which a term cannot shape the shared weights.
_LARGER, _FAR_LARGER, _OVERWHELMING = 2.5, 20, 100
# Fractions of a term's first value. Fitting the targets' mean alone can bring it down to `_UNSOLVED`.
_STALLED, _UNSOLVED, _COLLAPSED = 0.6, 0.25, 0.1


class _Course(NamedTuple):
    """Readings are of single batches, so each of these is a median of several."""

    first: float
    middle: float
    last: float

    @classmethod
    def of(cls, term: dict[str, Any], key: str) -> "_Course":
        values = [reading[key] for reading in term["readings"]] or [0.0]
        return cls(median(values[:2]), median(values), median(values[-3:]))


def check(history: History) -> Answer:
    result = probe_result(history, TERMS)
    if isinstance(result, NotChecked):
        return result
    terms = result["terms"]
    suspects = [term for term in terms if term["has_target"] and term["weight"] >= _FULL_WEIGHT]
    if not (suspects := [term for term in suspects if max(_Course.of(term, "ratio")) >= _LARGER]):
        return None
    if history.details.get(ALTERNATES):
        return NotChecked("a term need not fall where two optimizers take turns")
    if result["step"] < _FEWEST_STEPS:
        return NotChecked(f"one term's gradient is the smaller, and it takes {_FEWEST_STEPS} steps to see the effect")
    return next(filter(None, (_finding(term, terms) for term in suspects)), None)


def _finding(term: dict[str, Any], terms: list[dict[str, Any]]) -> Finding | None:
    readings = term["readings"]
    other = terms[max(readings, key=lambda reading: reading["ratio"])["by"]]
    own, theirs, ratio = _Course.of(term, "value"), _Course.of(other, "value"), _Course.of(term, "ratio")
    if not _UNSOLVED * own.first < own.last < 1.5 * own.first:
        return None
    is_stalled = own.last > _STALLED * own.first
    is_outweighed = ratio.middle >= _OVERWHELMING or (
        ratio.middle >= _FAR_LARGER and is_stalled and theirs.last < _STALLED * theirs.first
    )
    # A regulariser that wins goes to zero, and its gradient shrinks until it only just cancels the other's.
    has_collapsed = not other["has_target"] and 0 <= theirs.last < _COLLAPSED * theirs.first and ratio.last > 0.8
    has_levelled = other["has_layers"] and len(readings) > 1 and readings[-1]["value"] > 0.8 * readings[-2]["value"]
    if is_outweighed and ratio.last >= _FAR_LARGER / 2:
        gradient = f"is {rounded(ratio.middle)} times as large"
    elif has_collapsed and ratio.first >= _LARGER and (is_stalled or has_levelled):
        gradient = f"started {rounded(ratio.first)} times as large"
    else:
        return None
    return Finding(
        "One term of the loss is drowned by another",
        f"The term{_at(term)} went only from {rounded(own.first)} to {rounded(own.last)} in {readings[-1]['step']:,} "
        f"steps, while the term{_at(other)} went from {rounded(theirs.first)} to {rounded(theirs.last)}. On the "
        f"weights that they share, the second one's gradient {gradient}.",
        "Reduce both terms alike, and not one by a mean and the other by a sum. Standardise targets that are in raw "
        "units. If both are as you meant them, lower the second term's weight.",
        readings[0]["step"],
        source=term["source"],
    )


def _at(term: dict[str, Any]) -> str:
    return f" at {term['source']}" if term["source"] else ""
