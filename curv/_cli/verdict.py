"""The lines that `curv run` prints at the end."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from curv._cli.follower import Follower
from curv._findings import findings
from curv._logs.history import History, read_history
from curv._monitor.sharpness import Sharpness
from curv._monitor.time_share import Allowance, Overhead
from curv._page import write_page
from curv._stats.estimate import Estimate, rounded

_FINDINGS, _NOTES, _NOTE_LENGTH = 2, 2, 240
_RUNS_WITH_FIGURES = 2
_LEADERS = {"grad_share": "gradient", "noise_share": "noise", "sharpness_share": "sharpest direction"}


def verdict(
    followers: Sequence[Follower], folder: Path, overhead: Overhead, upkeep: Allowance, notes: Iterable[str]
) -> str:
    """Finishes the logs and writes the page, both at `upkeep`'s expense, and returns the text."""
    notes = list(notes)
    if not followers:
        failure = f"curv {notes[0]}" if notes else "curv: no torch.optim optimizer took a step in this process"
        return f"{failure}, so there is nothing to report."
    lines: list[str] = []
    with upkeep:
        for follower in followers:
            assert follower.log
            follower.log_overhead()
            follower.log.write(lambda run: run.close())
            notes += follower.log.notes
            if follower.log.run:
                lines += _run_lines(follower, folder, len(followers))
        try:
            page = f"Report: {write_page([folder], folder / 'report.html')}" if lines else "No report."
        except Exception as error:
            page = f"No report: {error}"
    notes = list(dict.fromkeys(notes))
    lines += [f"  Note: curv {_shortened(note)}." for note in notes[:_NOTES]]
    cost = f"{overhead.seconds:.1f} s to {overhead.training_seconds:.1f} s ({overhead.share:.1%})"
    if overhead.share > upkeep.share:
        cost += ", which falls as a run gets longer"
    return "\n".join(map(_printable, [*lines, f"  curv added {cost}. {page}"]))


def _run_lines(follower: Follower, folder: Path, runs: int) -> Iterator[str]:
    """The more runs share the verdict, the less each gets."""
    history, brief = read_history(follower.folder), runs > 1
    label = "" if follower.folder == folder else f" ({follower.folder.name})"
    steps = f"{follower.steps:,} step{'s' * (follower.steps != 1)}"
    yield f"curv: {steps} of {follower.title}{label}.{_loss(history)}"
    found = findings(history)
    shown = [each for place, each in enumerate(found) if place < (1 if brief else _FINDINGS) or each.is_blow_up]
    for finding in shown:
        yield f"  ! {finding.title}. {finding.evidence}"
        yield f"    {finding.advice}"
    if others := [each.title for each in found if each not in shown]:
        yield f"  ! Also, on the page: {'; '.join(others)}."
    if not found and history.by_prefix("grad_share") and "train/loss" in history:
        yield "  No fault found: no blow-up, and no layer that is badly scaled, racing or without a gradient."
    if runs > _RUNS_WITH_FIGURES:
        return
    assert follower.log
    sharpness = follower.log.sharpness
    figures = [_stability(history, sharpness), _noise(history), "" if brief else _leaders(history)]
    yield from (f"  {line}" for line in figures if line)
    is_stale = "hessian/sharpness" in history and history["hessian/sharpness"].steps[-1] < follower.steps / 10
    if sharpness and sharpness.is_rough:
        way = "low" if sharpness.rate is None else "low, so the rate errs high"
        yield f"  That sharpness is a quick estimate, and errs {way}. A larger `--time-share` does better."
    elif is_stale and not (brief or follower.log.notes):  # a note may give another reason
        yield "  The run was too short to pay for a later sharpness. A larger `--time-share` measures more often."


def _loss(history: History) -> str:
    if "train/loss" not in history:
        return ""
    losses = history["train/loss"].values
    recent = losses[-max(1, min(len(losses) // 10, 10)) :]
    last = np.median(recent) if np.isfinite(recent[-1]) else recent[-1]
    return f" The loss went from {rounded(losses[0])} to {rounded(last)}."


def _stability(history: History, last: Sharpness | None) -> str:
    if last is None or "hessian/sharpness" not in history:
        return ""
    step, caveat = history["hessian/sharpness"].steps[-1], last.caveat
    text = f"Sharpness {rounded(last.value)} at step {step:,}"
    if last.rate is None:
        return f"{text}. {caveat}." if caveat else f"{text}."
    text += f": stable on that batch up to a learning rate of {rounded(last.rate)}"
    if "train/learning_rate" in history:
        text += f"; yours was {rounded(_at(history, 'train/learning_rate', step))}"
    return f"{text} (too early for this optimizer to trust)." if caveat else f"{text}."


def _noise(history: History) -> str:
    label = next((label for label in ("total", "subset") if f"{label}/noise_scale" in history), None)
    if label is None:
        return ""
    value, low, high = (history[f"{label}/noise_scale{end}"].values[-1] for end in ("", "_low", "_high"))
    size = Estimate(value, low, high, bool(np.isfinite(high)), "from one step")
    if np.isnan(value) or (np.isnan(low) and np.isinf(value)) or (low == 0 and np.isinf(high)):
        return "Noise scale: not resolved by the steps that were measured."
    subject = "Noise scale" if label == "total" else "Noise scale of these parameters"
    batch = rounded(history["train/batch_size"].values[-1])
    step = history[f"{label}/noise_scale"].steps[-1]
    advice = "The best batch is often larger: `curv.tune` measures it."
    return f"{subject} at step {step:,}: {size}, at a batch of {batch}. {advice}"


def _leaders(history: History) -> str:
    parts = []
    for figure, words in _LEADERS.items():
        latest = {layer: series.values[-1] for layer, series in history.by_prefix(figure).items()}
        if shares := {layer: share for layer, share in latest.items() if 0 < share < np.inf}:
            layer = max(shares, key=shares.__getitem__)
            parts.append(f"of the {words}, `{layer}` ({shares[layer]:.0%})")
    return f"Largest share {'; '.join(parts)}." if parts else ""


def _at(history: History, tag: str, step: int) -> float:
    """The last value up to that step."""
    steps, values = history[tag]
    return values[max(np.searchsorted(steps, step, side="right") - 1, 0)]


def _shortened(note: str) -> str:
    note = note.splitlines()[0].rstrip(".")
    return note if len(note) <= _NOTE_LENGTH else f"{note[:_NOTE_LENGTH]}.."


def _printable(line: str) -> str:
    """A layer's name must not move the terminal's cursor."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)
