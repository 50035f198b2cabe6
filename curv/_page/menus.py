"""Charts with a drop-down menu: the spectra of each block, and the tags that no other chart shows."""

from collections.abc import Sequence

import numpy as np

from curv._logs.log_entry import tag_name
from curv._page.charts import Json, axis, colour, curve, downsample_series, scale_for
from curv._page.inputs import PageRun
from curv._page.layer_table import layer_prefixes
from curv._page.timeline import NOISE, TRAINING
from curv._report.spectra import STYLES

TOTAL_POINTS = 50_000


def spectra_menu(run: PageRun) -> list[Json]:
    """A named figure for each block of the last report, the total first."""
    details = run.history.details
    prefixes = [tag.removesuffix("/method") for tag in details if tag.endswith("/method")]
    layout = {"height": 340, "xaxis": axis("rank", "log"), "yaxis": axis("eigenvalue", "log"), "showlegend": True}
    choices = []
    for prefix in sorted(prefixes, key=lambda prefix: prefix != "total"):
        traces = [
            curve(np.array(spectrum["rank"]), np.array(spectrum["value"], np.float32), name, line_colour)
            for kind, (name, line_colour) in STYLES.items()
            if (spectrum := details.get(f"{prefix}/{kind}"))
        ]
        name = f"{tag_name(prefix)} ({details[f'{prefix}/method']})"
        choices.append({"name": name, "data": traces, "layout": layout})
    return choices


def other_tags_menu(runs: Sequence[PageRun]) -> list[Json]:
    """A named figure for each tag that belongs to no layer and is in no other chart."""
    charted = {line.tag + end for panel in TRAINING + NOISE for line in panel.lines for end in ("", "_low", "_high")}
    layers = {prefix for run in runs for prefix in layer_prefixes(run)}
    tags = dict.fromkeys(tag for run in runs for tag in run.history)
    others = [tag for tag in tags if tag not in charted and tag.rpartition("/")[0] not in layers]
    points = int(np.clip(TOTAL_POINTS // max(len(others) * len(runs), 1), 20, 1000))
    choices = []
    for tag in others:
        traces = [
            curve(*downsample_series(run.history[tag], points), run.name, colour(index))
            for index, run in enumerate(runs)
            if tag in run.history
        ]
        scale = scale_for(np.concatenate([trace["y"] for trace in traces]), span=1000)
        layout = {"height": 280, "xaxis": axis("step"), "yaxis": axis("", scale), "showlegend": False}
        choices.append({"name": tag, "data": traces, "layout": layout})
    return choices
