"""All checks by name, and the order in which their findings are read."""

from collections.abc import Callable
from typing import NamedTuple

from curv._checks import bad_init, blow_up, no_gradient, racing_layer, weights_never_change
from curv._checks.finding import Answer, Finding, NotChecked
from curv._logs.history import History

# Of two findings at one step, the earlier one here comes first.
CHECKS: dict[str, Callable[[History], Answer]] = {
    "bad-init": bad_init.check,
    "racing-layer": racing_layer.check,
    "blow-up": blow_up.check,
    "no-gradient": no_gradient.check,
    "weights-never-change": weights_never_change.check,
}


class Results(NamedTuple):
    findings: list[Finding]  # causes before their effects
    clean: list[str]
    not_checked: dict[str, str]


def run_checks(history: History) -> Results:
    answers = {name: check(history) for name, check in CHECKS.items()}
    found = {name: answer._replace(check=name) for name, answer in answers.items() if isinstance(answer, Finding)}
    return Results(
        in_order([finding for finding in found.values() if not _is_explained(finding, found)]),
        [name for name, answer in answers.items() if answer is None],
        {name: answer.reason for name, answer in answers.items() if isinstance(answer, NotChecked)},
    )


def in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (finding.step or 0, list(CHECKS).index(finding.check)))


def _is_explained(finding: Finding, found: dict[str, Finding]) -> bool:
    """Whether another finding says the same, or names its cause."""
    if finding.check == "racing-layer" and (blown := found.get("blow-up")):
        return finding.layer == blown.layer or (finding.step or 0) > (blown.step or 0)
    if finding.check in ("no-gradient", "weights-never-change") and (blown := found.get("blow-up")):
        return (finding.step or 0) >= (blown.step or 0)
    return finding.check == "weights-never-change" and "no-gradient" in found
