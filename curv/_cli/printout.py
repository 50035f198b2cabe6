"""The verdict as the lines that `curv run` prints."""

from collections.abc import Iterator

import numpy as np

from curv._checks.verdict import RunVerdict, Verdict
from curv._logs.history import History
from curv._stats.estimate import Estimate, rounded

_FINDINGS, _NOTES, _NOTE_LENGTH = 2, 3, 240
_RUNS_WITH_FIGURES, _RUNS_WITHOUT_FINDINGS, _RANKS = 2, 16, 8
_LEADERS = {"grad_share": "gradient", "noise_share": "noise", "sharpness_share": "sharpest direction"}


def printout(verdict: Verdict, problems: list[str], is_launched: bool = False) -> str:
    """`problems` are further notes. `is_launched` says that torchrun or srun has started curv on each rank."""
    notes = [_shortened(note) for note in dict.fromkeys([*problems, *verdict.notes])]
    if not verdict.runs:
        cause = f"curv {notes[0]}" if notes else "curv saw no backward() and no optimizer's step"
        return f"{cause}, so there is nothing to report."
    shown = [run for place, run in enumerate(verdict.runs) if place < _RUNS_WITHOUT_FINDINGS or run.findings]
    lines = [line for run in shown for line in _run_lines(run, len(verdict.runs))]
    if hidden := len(verdict.runs) - len(shown):
        lines.append(f"curv: {hidden} more runs, with no finding, are in verdict.json.")
    lines += [f"  {line}" for line in _conclusion(verdict, is_launched)]
    lines += [f"  Note: curv {note}." for note in notes[:_NOTES]]
    if len(notes) > _NOTES:
        lines.append(f"  {len(notes) - _NOTES} more notes are in verdict.json.")
    return "\n".join(lines)


def _run_lines(run: RunVerdict, runs: int) -> Iterator[str]:
    """The lines for one run. They get briefer as the number of `runs` in the verdict grows."""
    where = [*([run.folder] if run.folder != "." else []), *([f"{len(run.ranks)} ranks"] if run.ranks[1:] else [])]
    label = f" ({', '.join(where)})" if where else ""
    loss = f" The loss went from {rounded(run.loss[0])} to {rounded(run.loss[1])}." if run.loss else ""
    yield f"curv: {run.steps:,} step{'s' * (run.steps != 1)} of {_one_line(run.name)}{label}.{loss}"
    most = 1 if runs > 1 else _FINDINGS
    shown = [each for place, each in enumerate(run.findings) if place < most or each.check == "blow-up"]
    for finding in shown:
        rank = "" if finding.rank is None else f" on rank {finding.rank}"
        yield _one_line(f"  ! {finding.title}{rank}. {finding.evidence}")
        yield _one_line(f"    {finding.advice}")
    if others := [each.title for each in run.findings if each not in shown]:
        yield _one_line(f"  ! Also, on the page: {'; '.join(others)}.")
    if runs <= _RUNS_WITH_FIGURES:
        history = run.history
        figures = [_sharpness(history), _noise(history), "" if runs > 1 else _leaders(history), _cost(history)]
        yield from (_one_line(f"  {line}") for line in figures if line)


def _conclusion(verdict: Verdict, is_launched: bool) -> Iterator[str]:
    if verdict.failure:
        yield f"The script {verdict.failure}."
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
    skipped = {check: reason for run in verdict.runs for check, reason in run.not_checked.items()}
    if verdict.failure or missing or is_cut_short:
        yield "The checks show nothing in the steps that were recorded."
    elif "blow-up" in skipped:
        yield "The checks that could be made show nothing."
    else:
        clean = [check for check in verdict.runs[0].clean if check not in skipped]
        yield f"No fault found by the checks {', '.join(clean)}."
    for reason in dict.fromkeys(skipped.values()):
        yield f"Not checked: {', '.join(check for check in skipped if skipped[check] == reason)} ({reason})."


def _sharpness(history: History) -> str:
    if "hessian/sharpness" not in history:
        return ""
    step, value = (column[-1] for column in history["hessian/sharpness"])
    text = f"Sharpness {rounded(value)} at step {step:,}"
    limits = history.get("hessian/max_learning_rate")
    if limits is not None and limits.steps[-1] == step and "train/learning_rate" in history:
        steps, rates = history["train/learning_rate"]
        own = rates[max(np.searchsorted(steps, step, side="right") - 1, 0)]
        text += (
            f": stable on that batch up to a learning rate of {rounded(limits.values[-1])}; yours was {rounded(own)}"
        )
    return f"{text}."


def _noise(history: History) -> str:
    units = {"total/noise_scale": "", "subset/noise_scale": " of these parameters", "total/noise_ratio": ""}
    tag = next((tag for tag in units if tag in history), None)
    if tag is None:
        return ""
    value, low, high = (history[f"{tag}{end}"].values[-1] for end in ("", "_low", "_high"))
    if np.isnan(value) or (np.isnan(low) and np.isinf(value)) or (low == 0 and np.isinf(high)):
        return "Noise scale: not resolved by the steps that were measured."
    size = Estimate(value, low, high, bool(np.isfinite(high)), "from one step")
    batch = " in units of your batch"
    if tag != "total/noise_ratio":
        batch = f" at a batch of {rounded(history['train/batch_size'].values[-1])}"
    advice = "The best batch is often larger: `curv.tune` measures it."
    return f"Noise scale{units[tag]} at step {history[tag].steps[-1]:,}: {size},{batch}. {advice}"


def _leaders(history: History) -> str:
    parts = []
    for figure, words in _LEADERS.items():
        latest = {layer: series.values[-1] for layer, series in history.by_prefix(figure).items()}
        if len(shares := {layer: share for layer, share in latest.items() if 0 < share < np.inf}) > 1:
            layer = max(shares, key=shares.__getitem__)
            parts.append(f"of the {words}, `{layer}` ({shares[layer]:.0%})")
    return f"Largest share {'; '.join(parts)}." if parts else ""


def _cost(history: History) -> str:
    if "curv/overhead" not in history:
        return ""
    step, share = (column[-1] for column in history["curv/overhead"])
    return f"These measurements had added {share:.1%} to the run's time by the last one, at step {step:,}."


def _shortened(note: str) -> str:
    note = note.splitlines()[0].rstrip(".")
    return note if len(note) <= _NOTE_LENGTH else f"{note[:_NOTE_LENGTH]}.."


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")
