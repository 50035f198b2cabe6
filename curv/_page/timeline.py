"""The page's charts against the step: loss, rate, gradient, curvature, noise, and a menu of all other tags."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from curv._checks.figures import interval
from curv._logs.glossary import CHECKS, GLOSSARY, meaning
from curv._logs.history import Series
from curv._logs.rate_tags import NOISE_LOSS, PROGRESS
from curv._logs.tags import GROUP_RATE
from curv._page.blocks import block_prefixes
from curv._page.inputs import PageRun
from curv._page.layer_table import layer_prefixes
from curv._page.series import FEWEST_TO_SMOOTH, breaks, is_noisy, kept_indices, running_median
from curv._page.style import Json, plain_text

POINTS = 2000
MENU_POINTS = 100_000  # over all tags and runs


class Line(NamedTuple):
    tag: str
    label: str
    style: str = "solid"
    is_reference: bool = False  # drawn only beside another line


class Chart(NamedTuple):
    """Its axis is logarithmic if the values span more than a factor of `log_from`."""

    name: str
    title: str
    reading: str
    lines: tuple[Line, ...]
    height: int = 190
    log_from: float = 10
    diverges: bool = False  # then it is smoothed if noisy, and values far above the first ones are cut off
    ends_at_blow_up: bool = False
    from_zero: bool = False
    replaced_by: str = ""  # a tag that makes this chart needless


CHARTS = (
    Chart(
        "loss",
        "Loss",
        "It should fall and level off. If it jumps, zoom in and see what moved first in the charts below.",
        (
            Line("train/loss", "loss"),
            Line("train_loss", "training loss"),
            Line("loss", "loss"),
            Line("val_loss", "held-out loss", "dash"),
        ),
        height=260,
        diverges=True,
    ),
    Chart(
        "accuracy",
        "Held-out accuracy",
        "If it falls while the training loss still falls, the model overfits: stop earlier, or add data.",
        (Line("val_accuracy", "held-out accuracy"),),
    ),
    Chart(
        "rate",
        "Learning rate",
        "The rate that the optimizer used. If it is not the schedule that you meant, check where the scheduler steps.",
        (
            Line("train/learning_rate", "rate"),
            *(Line(GROUP_RATE.format(group), f"group {group}", "dot", is_reference=True) for group in range(8)),
        ),
        log_from=100,
        from_zero=True,
    ),
    Chart(
        "balance",
        "Progress and noise",
        "How fast the loss falls, and how much of it is noise. A higher rate adds to both, and the best rate is near "
        "where they meet. If the noise is far above, lower the rate.",
        (Line(PROGRESS, "progress"), Line(NOISE_LOSS, "noise", "dash")),
        log_from=3,
        ends_at_blow_up=True,
    ),
    Chart(
        "gradient",
        "Gradient norm",
        "Before clipping. If it has spikes that the loss then follows, clip the gradients or lower the rate.",
        (Line("train/grad_norm", "gradient norm"),),
        diverges=True,
    ),
    Chart(
        "sharpness",
        "Sharpness",
        "The top eigenvalue of the Hessian. It often rises early and then levels off. If it climbs until the loss "
        "jumps, lower the rate or warm up for longer.",
        (
            Line("hessian/sharpness", "sharpness"),
            Line("hessian/preconditioned_sharpness", "preconditioned sharpness", "dash"),
            Line("total/H_l2", "H_l2, of the Gauss-Newton Hessian", "dot"),
        ),
        ends_at_blow_up=True,
    ),
    Chart(
        "ceiling",
        "Stability ceiling",
        "Above it, training can blow up: if the rate is near it and the loss spikes, lower the rate. A gap is not room "
        "to raise the rate, since the best rate is often many times lower.",
        (
            Line("hessian/max_learning_rate", "ceiling", "dash"),
            Line("train/learning_rate", "rate", is_reference=True),
        ),
        ends_at_blow_up=True,
    ),
    Chart(
        "noise",
        "Noise scale, in examples",
        "In a batch smaller than this, most of the gradient is noise. The best batch is often several times larger: "
        "`curv.tune` measures it.",
        (
            Line("total/noise_scale", "noise scale"),
            Line("subset/noise_scale", "noise scale of the optimizer's parameters"),
            Line("noise_scale", "noise scale from the ranks"),
            Line("train/batch_size", "batch size", "dash", is_reference=True),
        ),
        log_from=1,
        ends_at_blow_up=True,
    ),
    Chart(
        "noise-ratio",
        "Noise scale, in batches",
        "Above 1, most of a step's gradient is noise, and a larger batch may pay: `curv.tune` measures that.",
        (Line("total/noise_ratio", "noise scale / batch size"),),
        log_from=1,
        replaced_by="total/noise_scale",
        ends_at_blow_up=True,
    ),
)


def timeline(runs: Sequence[PageRun]) -> list[Json]:
    """The charts that any run has values for."""
    return [
        chart._asdict() | {"lines": lines, "notes": _notes(chart, runs)}
        for chart in CHARTS
        if (lines := _chart_lines(chart, runs))
    ]


def other_tags(runs: Sequence[PageRun]) -> list[Json]:
    """A chart for each tag that belongs to no layer, and is in no other chart."""
    charted = {line.tag for chart in CHARTS for run in runs for line in _logged(chart, run)}
    charted |= {
        f"total/{name}" for statistics in GLOSSARY.values() for name in statistics if any(map(block_prefixes, runs))
    }
    layers = {prefix for run in runs for prefix in layer_prefixes(run)}
    tags = dict.fromkeys(tag for run in runs for tag in run.history if tag.rpartition("/")[0] not in layers)
    ends = {f"{tag}_{end}" for tag in tags for end in ("low", "high") if f"{tag}_high" in tags}
    others = [tag for tag in tags if tag not in charted and tag not in ends]
    others.sort(key=lambda tag: [*CHECKS].index(tag) if tag in CHECKS else -1)  # the checks' raw readings come last
    points = int(np.clip(MENU_POINTS // max(len(others) * len(runs), 1), 20, POINTS))
    return [
        {
            "name": tag,
            "meaning": meaning(tag),
            "height": 240,
            "log_from": 1000,
            "lines": [line for run in runs if tag in run.history for line in _lines(run, Line(tag, tag), points)],
        }
        for tag in others
    ]


def _logged(chart: Chart, run: PageRun) -> list[Line]:
    """The chart's lines that this run has."""
    lines = [line for line in chart.lines if line.tag in run.history]
    return [] if chart.replaced_by in run.history or all(line.is_reference for line in lines) else lines


def _chart_lines(chart: Chart, runs: Sequence[PageRun]) -> list[Json]:
    """If one run is smoothed, so are the others, since their lines are to be compared."""
    logged = [(run, line) for run in runs for line in _logged(chart, run)]
    solid = (run.history[line.tag].values for run, line in logged if line.style == "solid")
    smooths = chart.diverges and any(map(is_noisy, solid))
    return [
        drawn
        for run, line in logged
        for drawn in _lines(run, line, POINTS, run.blow_up_step if chart.ends_at_blow_up else np.inf, smooths)
    ]


def _lines(run: PageRun, line: Line, points: int, until: float = np.inf, smooths: bool = False) -> list[Json]:
    """What is drawn for one tag: its values, with their running median, or with their intervals and lower bounds."""
    steps, values = run.history[line.tag]
    count = int(np.searchsorted(steps, until, side="right"))
    steps, values = steps[:count], values[:count]

    def drawn(label: str, style: str, kept: np.ndarray, y: np.ndarray) -> Json:
        return {
            "run": run.index,
            "label": plain_text(label),
            "style": style,
            "x": steps[kept],
            "y": np.where(np.isfinite(y), y.clip(-1e300, 1e300), np.nan),
            "breaks": breaks(steps, kept, run.marked_steps),
            "sparse": bool((np.diff(steps) > 1).any()),
        }

    def thinned(label: str, style: str, y: np.ndarray, **ends: np.ndarray) -> Json:
        kept = kept_indices(Series(steps, y), points, run.marked_steps)
        return drawn(label, style, kept, y[kept]) | {name: end[kept] for name, end in ends.items()}

    if not count:
        return []
    if f"{line.tag}_high" in run.history:
        low, high = (end[:count] for end in interval(run.history, line.tag))
        is_unbounded = np.isinf(high) | np.isinf(values)
        parts = [
            thinned(line.label, line.style, np.where(np.isfinite(high), values, np.nan), low=low, high=high),
            thinned("at least (not resolved)", "bound", np.where(is_unbounded & (low > 0), low, np.nan)),
            thinned("from one step, no interval", "rough", np.where(np.isnan(high), values, np.nan)),
        ]
        return [part for part in parts if np.isfinite(part["y"]).any()]
    if smooths and line.style == "solid" and count >= FEWEST_TO_SMOOTH:
        median = running_median(Series(steps, values), run.marked_steps)
        return [thinned(line.label, "faint", values), drawn("running median", "median", *median)]
    return [thinned(line.label, line.style, values)]


def _notes(chart: Chart, runs: Sequence[PageRun]) -> list[str]:
    """What the chart leaves out."""
    logged = [(run, line.tag) for run in runs for line in _logged(chart, run) if not line.is_reference]
    notes = []
    if any(len(run.history[tag].steps) > POINTS for run, tag in logged):
        notes.append(f"Thinned to about {POINTS:,} points, with each stretch's highest and lowest.")
    cut = [run for run, tag in logged if chart.ends_at_blow_up and run.history[tag].steps[-1] > run.blow_up_step]
    if cut:
        when = "" if runs[1:] else f" {cut[0].when(int(cut[0].blow_up_step))}"
        notes.append(f"Values from after the loss blew up{when} are left out.")
    if any((np.isinf(high) & ~(low > 0)).any() for low, high in (interval(run.history, tag) for run, tag in logged)):
        notes.append("Estimates whose interval is 0 to infinity are left out.")
    if chart.name == "balance" and any(
        "train/loss" in run.history and run.verdict and run.verdict.rate.factor is None for run, _ in logged
    ):
        notes.append("Where the verdict above cannot tell the best rate, do not take it from these curves.")
    return notes
