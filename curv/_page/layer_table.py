"""The page's table of per-layer statistics, with a time series for each cell."""

import math

import numpy as np

from curv._logs.glossary import MEANINGS
from curv._logs.log_entry import tag_name
from curv._page.charts import Json, downsample_series, plain_text
from curv._page.inputs import PageRun, latest

# In the order of preference: the table takes the first few that the log has.
STATISTICS = {
    "grad_share": "gradient share",
    "noise_share": "noise share",
    "sharpness_share": "sharpness share",
    "update_ratio": "update / weights",
    "weight_scale": "weight scale",
    "shard_grad_share": "gradient share in this shard",
    "shard_update_ratio": "update / weights in this shard",
    "shard_weight_scale": "weight scale in this shard",
    "H_l2": "H_l2",
    "sigma_l2": "sigma_l2",
    "grad_fro": "grad_fro",
    "noise_scale": "noise scale",
    "H_erank": "H_erank",
}
NOT_LAYERS = ("", "total", "subset")
MAX_COLUMNS = 5
TOTAL_POINTS = 100_000


def layer_prefixes(run: PageRun) -> list[str]:
    """The tag prefix of each layer or parameter, in the log's order."""
    split = (tag.rpartition("/") for tag in run.history)
    return list(dict.fromkeys(prefix for prefix, _, name in split if name in STATISTICS and prefix not in NOT_LAYERS))


def layer_table(run: PageRun) -> Json | None:
    """The table's columns and sorted rows, or None for a log without per-layer tags.

    Values are taken at or before the first finding's step, since a fault later spreads to other layers. Layers named
    by a finding come first, and the rest are sorted by the first column.
    """
    prefixes = layer_prefixes(run)
    logged = [name for name in STATISTICS if any(f"{prefix}/{name}" in run.history for prefix in prefixes)]
    if not (columns := logged[:MAX_COLUMNS]):
        return None
    prefixes = [prefix for prefix in prefixes if any(f"{prefix}/{name}" in run.history for name in columns)]
    step = next(iter(run.marked_steps), None)
    points = int(np.clip(TOTAL_POINTS // (len(prefixes) * len(columns)), 20, 600))
    rows = [_row(run, prefix, columns, step, points) for prefix in prefixes]
    rows.sort(key=_rank)
    return {
        "step": step,
        "charted": run.report is None,
        "opening": _initial_column(rows),
        "columns": [
            {"title": STATISTICS[name], "meaning": MEANINGS[name], "share": name.endswith("_share")} for name in columns
        ],
        "rows": rows,
    }


def _row(run: PageRun, prefix: str, columns: list[str], step: int | None, points: int) -> Json:
    name = tag_name(prefix)
    values, courses = [], []
    for column in columns:
        series = run.history.get(f"{prefix}/{column}")
        # A step's weights are logged before its update, so the update that diverged shows one step later.
        late = step is not None and column == "weight_scale" and run.findings[0].check == "blow-up"
        values.append(latest(series, None if step is None else step + late)[1] if series else math.nan)
        steps, course = (
            downsample_series(series, points, run.marked_steps[:1]) if series else (np.empty(0), np.empty(0))
        )
        with np.errstate(over="ignore"):  # single precision halves the page
            courses.append({"x": steps, "y": course.astype(np.float32)})
    named_by = [number for number, finding in enumerate(run.findings, 1) if finding.layer in (name, prefix)]
    return {"name": name, "label": plain_text(name), "findings": named_by, "values": values, "courses": courses}


def _initial_column(rows: list[Json]) -> int:
    """The column to chart first: where the layer named by a finding differs most from the median, else 0."""
    if not rows[0]["findings"]:
        return 0
    logs = np.log(np.array([row["values"] for row in rows]).clip(1e-30))
    medians = [np.median(known) if len(known := column[np.isfinite(column)]) else math.nan for column in logs.T]
    return int(np.nan_to_num(abs(logs[0] - medians)).argmax())


def _rank(row: Json) -> tuple[float, float]:
    value = row["values"][0]
    return min(row["findings"], default=math.inf), math.inf if math.isnan(value) else -value
