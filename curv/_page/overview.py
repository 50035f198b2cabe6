"""The top of the page: each run's findings, its advice on the rate, what was not checked, and its latest figures."""

import re

import numpy as np

from curv._checks.figures import latest_figures
from curv._logs.glossary import meaning
from curv._logs.log_entry import tag_name
from curv._logs.tags import START
from curv._page.blocks import block_prefixes, rounds_of
from curv._page.inputs import PageRun
from curv._page.style import Json
from curv._stats.estimate import rounded

_LABELS = {
    "learning_rate": "learning rate",
    "batch_size": "batch size",
    "sharpness": "sharpness",
    "noise_scale": "noise scale",
    "noise_ratio": "noise scale in batches",
    "cost": "curv's cost",
}
# For logs that a script wrote itself: a tag, its label and its format.
_OWN_TAGS = (
    ("loss", "loss", ".4g"),
    ("train_loss", "training loss", ".4g"),
    ("val_loss", "held-out loss", ".4g"),
    ("val_accuracy", "held-out accuracy", ".1%"),
)
_LEADERS = {"H_l2": "is the sharpest, so it limits the learning rate most", "sigma_l2": "has the noisiest direction"}
_RECENT = 0.9  # a value from before this fraction of the run is shown with its step
ALL_CLEAR = "None of curv's checks found a fault."


def overview(run: PageRun) -> Json:
    """The template's variables for one run. What verdict.json has is taken from there."""
    verdict = run.verdict.to_json() if run.verdict else {}
    is_checked = bool(run.findings) or START in run.history.details or "train/loss" in run.history
    skipped = verdict["not_checked"] | dict.fromkeys(verdict["ignored"], "ignored") if is_checked else {}
    is_clear = is_checked and not run.findings and bool(run.verdict and run.verdict.is_whole)
    is_clear = is_clear and "train/loss" in run.history and "blow-up" not in verdict["not_checked"]
    advice = re.split(r"(?<=\.) (?=[A-Z])", verdict["rate"]["text"], maxsplit=1) if is_checked else []
    findings, ending, remarks = verdict.get("findings", []), _ending(run), _remarks(run)
    has_factor = is_checked and verdict["rate"]["factor"] is not None
    advice_leads = is_checked and not findings and (has_factor or not ending)
    summary = "" if is_checked else _summary_of_reports(run)
    titles = [each["title"] for each in findings]
    answers = [*titles, ending, *advice, ALL_CLEAR * is_clear, *remarks, summary]
    return {
        "index": run.index,
        "name": run.name,
        "colour": run.colour,
        "answer": next(filter(None, answers), "Not checked"),
        "findings": findings,
        "ending": ending,
        "advice": advice,
        "advice_leads": advice_leads,
        "all_clear": ALL_CLEAR if is_clear else "",
        "summary": summary,
        "is_checked": is_checked or run.report is not None or not run.history,
        "clean": verdict["clean"] if is_checked else [],
        "not_checked": {why: [check for check in skipped if skipped[check] == why] for why in skipped.values()},
        "remarks": remarks,
        "figures": _figures(run, verdict),
    }


def _figures(run: PageRun, verdict: Json) -> dict[str, Json]:
    """By label: a figure's text, its meaning, and its step if that is long before the end."""

    def figure(text: str, about: str, step: int = run.last_step) -> Json:
        return {"text": text, "meaning": about, "age": run.when(step) if step < _RECENT * run.last_step else ""}

    history, figures = run.history, {}
    if START in history.details or "train/loss" in history:
        figures[run.unit] = figure(f"{verdict['steps']:,}", "the length of the run")
    elif history and run.report is None:
        figures[run.unit] = figure(f"{run.last_step:,}", "the last position in the log")
    if loss := verdict.get("loss"):
        text = f"{rounded(float(loss['first']))} → {rounded(float(loss['last']))}"
        figures["loss"] = figure(text, "the first loss, and the median of the last few")
    for tag, label, form in _OWN_TAGS:
        if tag in history and label not in figures:
            steps, values = history[tag]
            figures[label] = figure(format(values[-1], form), meaning(tag), int(steps[-1]))
    for name, each in latest_figures(history, run.findings).items():
        figures[_LABELS[name]] = figure(each.text, meaning(each.tag), each.step)
    if _LABELS["noise_scale"] in figures:
        figures.pop(_LABELS["noise_ratio"], None)
    if run.verdict and run.verdict.is_trial:  # the probes' cost says nothing of a real run's
        figures.pop(_LABELS["cost"], None)
    return figures


def _summary_of_reports(run: PageRun) -> str:
    """Which blocks stand out in the last report."""
    if not (prefixes := [prefix for prefix in block_prefixes(run) if prefix != "total"]):
        return ""
    last, parts = rounds_of(run)[-1:], []
    for name, claim in _LEADERS.items():
        values = {p: run.history[tag].at(last)[0] for p in prefixes if (tag := f"{p}/{name}") in run.history}
        if known := {prefix: value for prefix, value in values.items() if value > 0}:
            top = max(known, key=known.__getitem__)
            parts.append(f"`{tag_name(top)}` {claim} ({name} {rounded(known[top])})")
    when = "" if run.report is not None else f", {run.when(int(last[0]))}"
    return f"Of the {len(prefixes):,} tensors{when}, {'; '.join(parts)}." if parts and prefixes[1:] else ""


def _ending(run: PageRun) -> str:
    """That the script failed or its log is unfinished, if so."""
    if not (run.history and run.verdict):
        return ""
    if run.verdict.failure:
        return f"The script {run.verdict.failure}."
    return "" if run.verdict.is_complete else "The log is unfinished: the run is still going, or was cut short."


def _remarks(run: PageRun) -> list[str]:
    """Notes such as that a rank has no log, or that lines are unreadable."""
    history, sentences = run.history, []
    if not history:
        sentences.append("The log holds no values yet.")
    elif verdict := run.verdict:
        if missing := sorted(set(range(verdict.expected_ranks)) - set(verdict.ranks)):
            sentences.append(f"Ranks without a log: {', '.join(map(str, missing))}.")
        sentences += [f"curv {note.rstrip('.')}." for note in verdict.notes]
    if (step := _not_finite_from(run)) is not None and step not in run.marked_steps:
        sentences.append(f"The loss is not finite from {run.position(step)} on.")
    if history.restarts:
        sentences.append(f"The run went back to {run.position(history.restarts[-1])}; later values are left out.")
    if lines := history.damaged_lines:
        more = f", and so are {len(lines) - 1:,} more" if len(lines) > 1 else ""
        sentences.append(f"Line {lines[0]:,} of the log is unreadable{more}.")
    if run.verdict and (ranks := run.verdict.ranks)[1:]:
        sentences.append(f"The checks cover {len(ranks):,} ranks, and the charts show rank {ranks[0]}.")
    return sentences


def _not_finite_from(run: PageRun) -> int | None:
    """The step from which the loss stayed NaN or infinite, if it did."""
    for tag in ("train/loss", "train_loss", "loss"):
        if tag in run.history:
            steps, values = run.history[tag]
            healthy = np.flatnonzero(np.isfinite(values)).max(initial=-1) + 1
            return int(steps[healthy]) if healthy < len(steps) else None
    return None
