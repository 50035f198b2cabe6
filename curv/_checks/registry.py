"""All checks by name, which findings explain which, and the order in which they are read.

Each check is the module of its name. It defines `check(history)`, or `check_ranks(histories)` if it compares ranks.
"""

import inspect
from collections.abc import Callable, Collection, Iterable
from importlib import import_module
from typing import Any, NamedTuple

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.surges import EARLY_STEPS
from curv._logs.history import History

FAILED = "curv's check failed with"

_RATE = "rate-too-high", "rate-too-low"
_UNSTABLE = "racing-layer", "blow-up", *_RATE
_STALLED = "no-gradient", "updates-rounded-away", "weights-never-change", *_RATE
_SPIKES = "sorted-data", "bad-example"

# Findings are read in this order: facts about the script, then about the data and the weights, then symptoms.
# Beside each check are the findings that its bug can cause, which are not shown with it.
_EFFECTS: dict[str, tuple[str, ...]] = {
    "nll-on-logits": ("squashed-logits", "drowned-term", *_SPIKES, *_UNSTABLE, *_STALLED),
    "squashed-logits": ("drowned-term", *_UNSTABLE, *_STALLED),
    "loss-broadcast": ("examples-mix", "drowned-term", *_RATE),
    "future-leak": _RATE,
    "examples-mix": _RATE,
    "not-in-optimizer": ("stale-gradients", "misplaced-clipping", *_STALLED),
    "ranks-diverge": _RATE,
    "ranks-same-data": _RATE,
    "stale-gradients": ("uneven-accumulation", "misplaced-clipping", *_SPIKES, *_UNSTABLE, *_STALLED),
    "discarded-gradients": ("uneven-accumulation", "misplaced-clipping", *_STALLED),
    "misplaced-clipping": (*_UNSTABLE, *_STALLED),
    "uneven-accumulation": _RATE,
    "schedule-misuse": (*_UNSTABLE, "updates-rounded-away", "weights-never-change"),
    "stuck-in-eval": _UNSTABLE,
    "eval-in-train-mode": (),
    "input-scale": ("bad-init", "drowned-term", "bad-example", *_UNSTABLE, *_STALLED),
    "bad-init": ("drowned-term", *_UNSTABLE, *_STALLED),
    "sorted-data": ("bad-example", *_UNSTABLE, "no-gradient"),
    "bad-example": (*_UNSTABLE, *_STALLED),
    "drowned-term": ("no-gradient", *_RATE),
    "updates-rounded-away": ("weights-never-change", *_RATE),
    "no-gradient": ("weights-never-change", "rate-too-low"),
    "weights-never-change": _RATE,
    "racing-layer": ("no-gradient", *_RATE),
    "rate-too-high": ("no-gradient",),
    "blow-up": ("racing-layer", *_STALLED),
    "rate-too-low": (),
}
# These happen at a step, so they explain nothing that began earlier in another layer. The rest hold for a whole run.
_EVENTS = "bad-example", "racing-layer", "rate-too-high", "blow-up"

_MODULES = {name: import_module(f"curv._checks.{name.replace('-', '_')}") for name in _EFFECTS}

NAMES = tuple(_MODULES)
CHECKS: dict[str, Callable[[History], Answer]] = {
    name: module.check for name, module in _MODULES.items() if hasattr(module, "check")
}
RANK_CHECKS: dict[str, Callable[[dict[int, History]], Answer]] = {
    name: module.check_ranks for name, module in _MODULES.items() if hasattr(module, "check_ranks")
}


class Results(NamedTuple):
    findings: list[Finding]  # causes first, without their effects
    clean: list[str]
    not_checked: dict[str, str]


def run_checks(history: History, ignore: Collection[str] = ()) -> Results:
    """Run the checks of one log. An ignored check is in no part of the result, and hides nothing."""
    return _results({name: _answer(check, history) for name, check in CHECKS.items() if name not in ignore})


def run_rank_checks(histories: dict[int, History], ignore: Collection[str] = ()) -> Results:
    """Run the checks that compare the logs of one optimizer, given by rank."""
    return _results({name: _answer(check, histories) for name, check in RANK_CHECKS.items() if name not in ignore})


def description(name: str) -> str:
    """What a check finds and why that harms, with the bad and the good code."""
    return inspect.getdoc(_MODULES[name]) or ""


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """The findings that no other one explains, in the order in which to read them."""
    ordered = sorted(findings, key=lambda finding: list(_EFFECTS).index(finding.check))
    shown = [finding for finding in ordered if not any(_explains(cause, finding) for cause in ordered)]
    # A run that is lost for certain must be reported at once, under the name of its cause.
    lost = [finding for finding in ordered if finding.check == "blow-up" and finding.is_certain]
    return [each._replace(is_certain=True) if any(_explains(each, end) for end in lost) else each for each in shown]


def _answer(check: Callable[[Any], Answer], logs: object) -> Answer:
    """A check that fails, as on a damaged log, must not cost the whole verdict."""
    try:
        return check(logs)
    except Exception as error:
        return NotChecked(f"{FAILED} {type(error).__name__}: {error}")


def _results(answers: dict[str, Answer]) -> Results:
    return Results(
        in_order(answer._replace(check=name) for name, answer in answers.items() if isinstance(answer, Finding)),
        [name for name, answer in answers.items() if answer is None],
        {name: answer.reason for name, answer in answers.items() if isinstance(answer, NotChecked)},
    )


def _explains(cause: Finding, effect: Finding) -> bool:
    if effect.check not in _EFFECTS[cause.check]:
        return False
    if (cause.check, effect.check) == ("blow-up", "rate-too-high"):  # in the first steps, the rate is the cause
        return (cause.step or 0) >= EARLY_STEPS
    if cause.check not in _EVENTS or effect.step is None or effect.check in _RATE:
        return True
    if effect.check == "no-gradient" and effect.step == 0:  # no update has caused that
        return False
    # A blow-up is dated by the last step whose loss was usual, which is the one before a bad batch.
    return effect.step + 1 >= (cause.step or 0) or (effect.layer is not None and effect.layer == cause.layer)
