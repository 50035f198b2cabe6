"""A run's latest figures, and what a reader should know about its log."""

import math

from curv._page.sources import Run, value_at
from curv._page.timeline import not_finite_from

# A label, the tags that can give it, and its format.
FIGURES = (
    ("loss", ("train/loss", "train_loss", "loss"), ".4g"),
    ("held-out accuracy", ("val_accuracy",), ".1%"),
    ("learning rate", ("train/learning_rate",), ".3g"),
    ("ceiling", ("hessian/max_learning_rate",), ".3g"),
    ("sharpness", ("hessian/sharpness", "total/H_l2"), ".4g"),
    ("batch size", ("train/batch_size",), ",.0f"),
    ("noise scale", ("total/noise_scale", "noise_scale"), ".4g"),
    ("curv's cost", ("curv/overhead",), ".1%"),
)
COLUMNS = ("last step", *(label for label, _, _ in FIGURES))


def latest_figures(run: Run) -> dict[str, str]:
    """The last value of each figure that the log has, as text."""
    figures = {}
    if run.history and run.report is None:
        figures["last step"] = f"{max(steps[-1] for steps, _ in run.history.values()):,}"
    for label, tags, form in FIGURES:
        if tag := next((tag for tag in tags if tag in run.history), None):
            series = run.history[tag]
            # A loss that ended as NaN is news. Of a measurement, the last that succeeded says more.
            value = series.values[-1] if label == "loss" else value_at(series)
            figures[label] = "NaN" if math.isnan(value) else format(value, form)
    return figures


def remarks(run: Run) -> list[str]:
    """Sentences on what the charts cannot show."""
    history, sentences = run.history, []
    if not history:
        sentences.append("The log holds no values yet.")
    elif "train/loss" not in history and run.report is None:
        sentences.append("This log has no train/loss, which the findings need. The command curv run logs it.")
    if (step := not_finite_from(run)) is not None:
        sentences.append(f"The loss is not finite from step {step:,} on.")
    if history.restarts:
        sentences.append(f"The run went back to step {history.restarts[-1]:,}; what it abandoned is left out.")
    if lines := history.damaged_lines:
        more = f", and so are {len(lines) - 1:,} more" if len(lines) > 1 else ""
        sentences.append(f"Line {lines[0]:,} of the log is unreadable{more}.")
    return sentences
