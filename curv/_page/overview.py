"""The top of the page: each run's latest values, and notes on the state of its log."""

import math

import numpy as np

from curv._logs.history import Series
from curv._page.inputs import PageRun, latest
from curv._page.timeline import not_finite_from

# A label, the tags that can give it, and its format.
FIGURES = (
    ("loss", ("train/loss", "train_loss", "loss"), ".4g"),
    ("held-out accuracy", ("val_accuracy",), ".1%"),
    ("learning rate", ("train/learning_rate",), ".3g"),
    ("ceiling", ("hessian/max_learning_rate",), ".3g"),
    ("sharpness", ("hessian/sharpness", "total/H_l2"), ".4g"),
    ("batch size", ("train/batch_size",), ",.0f"),
    ("noise scale", ("total/noise_scale", "subset/noise_scale", "noise_scale"), ".4g"),
    ("curv's cost", ("curv/overhead",), ".1%"),
)
RECENT = 0.9  # a value from before this fraction of the run is shown with its step
COLUMNS = ("last step", *(label for label, _, _ in FIGURES))


def latest_figures(run: PageRun) -> dict[str, tuple[str, str]]:
    """Maps a column's label to its last value as text, and to "at step N" if that value is old."""
    figures = {}
    if run.history and run.report is None:
        figures["last step"] = f"{run.last_step:,}", ""
    for label, tags, form in FIGURES:
        if tag := next((tag for tag in tags if tag in run.history), None):
            series = _resolved(run, tag)
            # Show a final NaN loss. For other tags NaN is a failed measurement, so show the last finite value.
            step, value = (series.steps[-1], series.values[-1]) if label == "loss" else latest(series)
            age = f"at step {step:,}" if step < RECENT * run.last_step else ""
            missing = "not resolved" if f"{tag}_high" in run.history else "NaN"
            figures[label] = missing if math.isnan(value) else format(value, form), age
    return figures


def _resolved(run: PageRun, tag: str) -> Series:
    """The tag's series, with NaN for each estimate whose interval has no upper end."""
    steps, values = series = run.history[tag]
    if (high := run.history.get(f"{tag}_high")) is None:
        return series
    return Series(steps, np.where(np.isin(steps, high.steps[np.isfinite(high.values)]), values, np.nan))


def remarks(run: PageRun) -> list[str]:
    """Notes such as that the script failed, a rank has no log, or lines are unreadable."""
    history, sentences = run.history, []
    if not history:
        sentences.append("The log holds no values yet.")
    elif "train/loss" not in history and run.report is None:
        sentences.append("This log has no train/loss, which the findings need. `curv run` logs it.")
    if history and (verdict := run.verdict):
        if verdict.failure:
            sentences.append(f"The script {verdict.failure}.")
        elif not verdict.is_complete:
            sentences.append("The log is unfinished: the run is still going, or was cut short.")
        if missing := sorted(set(range(verdict.expected_ranks)) - set(verdict.ranks)):
            sentences.append(f"Ranks without a log: {', '.join(map(str, missing))}.")
        sentences += [f"curv {note.rstrip('.')}." for note in verdict.notes]
    if (step := not_finite_from(run)) is not None and step not in run.marked_steps:
        sentences.append(f"The loss is not finite from step {step:,} on.")
    if history.restarts:
        sentences.append(f"The run went back to step {history.restarts[-1]:,}; values logged past it are left out.")
    if lines := history.damaged_lines:
        more = f", and so are {len(lines) - 1:,} more" if len(lines) > 1 else ""
        sentences.append(f"Line {lines[0]:,} of the log is unreadable{more}.")
    return sentences
