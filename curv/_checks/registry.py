"""All checks by name, and the order in which their findings are read."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from curv._checks.finding import Answer, Finding, NotChecked
from curv._logs.history import History

# Of two findings at one step, the earlier one here comes first. Each has the module of its name.
_NAMES = """
    nll-on-logits squashed-logits loss-broadcast future-leak examples-mix not-in-optimizer
    stale-gradients discarded-gradients misplaced-clipping uneven-accumulation schedule-misuse
    stuck-in-eval eval-in-train-mode ranks-diverge ranks-same-data input-scale sorted-data bad-example drowned-term
    bad-init racing-layer blow-up no-gradient updates-rounded-away weights-never-change rate-too-high rate-too-low
""".split()  # noqa: SIM905
_MODULES = {name: f"curv._checks.{name.replace('-', '_')}" for name in _NAMES}
CHECKS: dict[str, Callable[[History], Answer]] = {
    name: import_module(module).check for name, module in _MODULES.items() if find_spec(module)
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
