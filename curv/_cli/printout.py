"""The verdict as the lines that `curv run` and `curv check` print."""

from collections.abc import Iterator

import numpy as np

from curv._checks.figures import Figure, latest_figures
from curv._checks.finding import Finding
from curv._checks.verdict import RunVerdict, Verdict
from curv._logs.history import History
from curv._logs.tags import END
from curv._stats.estimate import rounded

_FINDINGS, _REASONS, _NOTES, _NOTE_LENGTH = 3, 3, 3, 240
_RUNS_WITH_FIGURES, _RUNS_WITHOUT_FINDINGS, _RANKS = 2, 16, 8
_LEADERS = {"grad_share": "gradient", "noise_share": "noise", "sharpness_share": "sharpest direction"}


def printout(verdict: Verdict, problems: list[str], is_launched: bool = False) -> str:
    """`problems` are further notes. `is_launched` says that torchrun or srun has started curv on each rank."""
    notes = [_shortened(note) for note in dict.fromkeys([*problems, *verdict.notes])]
    if not verdict.runs:
        cause = f"curv {notes[0]}" if notes else "curv saw no backward() and no optimizer's step"
        failure = f"\n  The script {verdict.failure}." if verdict.failure and verdict.exit_status else ""
        return f"{cause}, so there is nothing to report.{failure}"
    shown = [run for place, run in enumerate(verdict.runs) if place < _RUNS_WITHOUT_FINDINGS or run.findings]
    runs, conclusion = len(verdict.runs), [f"  {line}" for line in _conclusion(verdict, is_launched)]
    if runs == 1:  # the answer comes before the figures
        lines = [*_run_lines(shown[0], runs), *conclusion, *_figure_lines(shown[0], runs)]
    else:
        lines = [line for run in shown for line in (*_run_lines(run, runs), *_figure_lines(run, runs))]
    if hidden := len(verdict.runs) - len(shown):
        lines.append(f"curv: {hidden} more runs, with no finding, are in verdict.json.")
    lines += [*(conclusion if runs > 1 else ()), *(f"  {line}" for line in _coverage(verdict))]
    lines += [f"  Note: curv {note}." for note in notes[:_NOTES]]
    if len(notes) > _NOTES:
        lines.append(f"  {len(notes) - _NOTES} more notes are in verdict.json.")
    return "\n".join(lines)


def early_printout(run: RunVerdict, finding: Finding) -> str:
    """A certain finding, while the script runs."""
    heading = f"curv: a fault in the first {run.steps:,} steps of {_one_line(run.name)}. The script goes on."
    return "\n".join(["", heading, *_finding_lines(finding)])  # a progress bar may be on the current line


def _finding_lines(finding: Finding) -> Iterator[str]:
    rank = "" if finding.rank is None else f" on rank {finding.rank}"
    layer = f" in `{finding.layer}`" if finding.layer else ""
    source = f" at {finding.source}" if finding.source else ""
    yield _one_line(f"  ! {finding.title}{rank}. {finding.evidence}")
    yield _one_line(f"    {finding.advice}")
    yield _one_line(f"    [{finding.check}{layer}{source}]")


def _run_lines(run: RunVerdict, runs: int) -> Iterator[str]:
    """The lines for one run. They get briefer as the number of `runs` in the verdict grows."""
    where = [*([run.folder] if run.folder != "." else []), *([f"{len(run.ranks)} ranks"] if run.ranks[1:] else [])]
    label = f" ({', '.join(where)})" if where else ""
    loss = f" The loss went from {rounded(run.loss[0])} to {rounded(run.loss[1])}." if run.loss else ""
    yield f"curv: {run.steps:,} step{'s' * (run.steps != 1)} of {_one_line(run.name)}{label}.{loss}"
    most = len(run.findings) if run.is_trial else 1 if runs > 1 else _FINDINGS
    shown = [each for place, each in enumerate(run.findings) if place < most or each.check == "blow-up"]
    for finding in shown:
        yield from _finding_lines(finding)
    if others := [each.title for each in run.findings if each not in shown]:
        yield _one_line(f"  ! Also, on the page: {'; '.join(others)}.")


def _figure_lines(run: RunVerdict, runs: int) -> Iterator[str]:
    says_same = any(each.check.startswith("rate-too-") for each in run.findings)
    if not says_same and (runs <= _RUNS_WITH_FIGURES or run.rate.factor):
        yield _one_line(f"  {run.rate.text}")
    if runs <= _RUNS_WITH_FIGURES:
        figures = latest_figures(run.history, run.findings)
        leaders = "" if runs > 1 else _leaders(run.history)
        cost = "" if run.is_trial else _cost(figures)
        if run.is_trial and "sharpness" not in figures and not any("sharpness" in note for note in run.notes):
            yield "  Sharpness: not measured in so few steps."
        lines = _sharpness(run, figures), _noise(figures), leaders, cost
        yield from (_one_line(f"  {line}") for line in lines if line)


def _conclusion(verdict: Verdict, is_launched: bool) -> Iterator[str]:
    if verdict.failure:
        yield f"The script {verdict.failure}."
    if any(run.history.details.get(END, {}).get("stopped") for run in verdict.runs):
        yield "curv stopped the script there. What it would do later is not checked."
    if missing := verdict.missing_ranks:
        listed = ", ".join(map(str, missing[:_RANKS])) + (f" and {len(missing) - _RANKS} more" * bool(missing[_RANKS:]))
        yield (f"The logs of ranks {listed} are missing." if missing[1:] else f"The log of rank {listed} is missing.")
        if is_launched:
            yield "If a log is on another machine, copy it into this folder and run `curv report` on the folder."
        else:
            yield "If the script starts its ranks itself, as Lightning does, start it with torchrun to record them all."
    is_cut_short = not all(run.is_complete for run in verdict.runs)
    if is_cut_short and not verdict.failure:
        yield "The log was cut short, and lacks the end of the training."
    if any(run.findings for run in verdict.runs):
        return
    if verdict.failure or missing or is_cut_short:
        yield "The checks show nothing in the steps that were recorded."
    elif any("blow-up" in run.not_checked for run in verdict.runs):
        yield "The checks that could be made show nothing."
    else:
        yield f"No fault found by {len(_clean(verdict))} checks."


def _clean(verdict: Verdict) -> list[str]:
    return [check for check in verdict.runs[0].clean if all(check in run.clean for run in verdict.runs)]


def _coverage(verdict: Verdict) -> Iterator[str]:
    """What is clean and what was not checked. `curv check` gives all of it, and `curv run` a summary."""
    runs, is_trial = verdict.runs, verdict.runs[0].is_trial
    if not is_trial and any(run.findings for run in runs):
        return
    if is_trial and (clean := _clean(verdict)):
        is_whole = not verdict.failure and all(run.is_whole for run in runs)
        yield f"Clean{'' if is_whole else ' in the steps that were recorded'}: {', '.join(clean)}."
    skipped = {check: reason for run in runs for check, reason in run.not_checked.items()}
    by_reason: dict[str, list[str]] = {}
    for check in sorted(skipped, key=lambda check: check != "blow-up"):  # without it, the loss was not watched
        by_reason.setdefault(skipped[check], []).append(check)
    groups = list(by_reason.items())
    most = len(groups) if is_trial or len(groups) <= _REASONS else _REASONS - 1
    for reason, checks in groups[:most]:
        yield _one_line(f"Not checked: {', '.join(checks)} ({reason}).")
    if others := [check for _, checks in groups[most:] for check in checks]:
        yield f"Not checked: {', '.join(others)} (verdict.json says why)."
    if runs[0].ignored:
        yield f"Ignored: {', '.join(runs[0].ignored)}."


def _sharpness(run: RunVerdict, figures: dict[str, Figure]) -> str:
    """The stable rate is shown only if it is exceeded: it does not say how far a rate can be raised.

    Beside a finding, it would point to the wrong fix."""
    if not (sharpness := figures.get("sharpness")):
        return ""
    text = f"Sharpness {sharpness.text} at step {sharpness.step:,}."
    limits, rates = run.history.get("hessian/max_learning_rate"), run.history.get("train/learning_rate")
    if limits is not None and rates is not None and sharpness.step in limits.steps and not run.findings:
        limit, own = (float(np.interp(sharpness.step, *series)) for series in (limits, rates))
        if own > limit:
            text += f" Your rate of {rounded(own)} is above the {rounded(limit)} that was stable on that batch."
    return text


def _noise(figures: dict[str, Figure]) -> str:
    if not (noise := figures.get("noise_scale") or figures.get("noise_ratio")):
        return ""
    subset = " of these parameters" if noise.tag.startswith("subset/") else ""
    text = f"Noise scale{subset} at step {noise.step:,}: {noise.text}"
    if "noise_scale" not in figures:
        text += ", in units of your batch"
    elif batch := figures.get("batch_size"):
        text += f", at a batch of {batch.text}"
    return f"{text}." if noise.value is None else f"{text}. The best batch is often larger: `curv.tune` measures it."


def _leaders(history: History) -> str:
    parts = []
    for figure, words in _LEADERS.items():
        latest = {layer: series.values[-1] for layer, series in history.by_prefix(figure).items()}
        if len(shares := {layer: share for layer, share in latest.items() if 0 < share < np.inf}) > 1:
            layer = max(shares, key=shares.__getitem__)
            parts.append(f"of the {words}, `{layer}` ({shares[layer]:.0%})")
    return f"Largest share {'; '.join(parts)}." if parts else ""


def _cost(figures: dict[str, Figure]) -> str:
    if not (cost := figures.get("cost")):
        return ""
    return f"These measurements had added {cost.text} to the run's time by the last one, at step {cost.step:,}."


def _shortened(note: str) -> str:
    note = note.splitlines()[0].rstrip(".")
    return note if len(note) <= _NOTE_LENGTH else f"{note[:_NOTE_LENGTH]}.."


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")
