"""The page's table of per-layer statistics, at any recorded step."""

import warnings

import numpy as np

from curv._checks.figures import interval
from curv._logs.glossary import MEANINGS
from curv._logs.history import History, Series
from curv._logs.log_entry import tag_name
from curv._page.inputs import PageRun
from curv._page.series import CLOSE_UP, breaks, four_digits, kept_indices
from curv._page.style import Json, plain_text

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
TOTAL_VALUES = 300_000  # over all runs


def layer_prefixes(run: PageRun) -> list[str]:
    """The tag prefix of each layer or parameter, in the log's order."""
    split = (tag.rpartition("/") for tag in run.history)
    return list(dict.fromkeys(prefix for prefix, _, name in split if name in STATISTICS and prefix not in NOT_LAYERS))


def layer_table(run: PageRun, runs: int) -> Json | None:
    """The table's rows, its columns and the step to open at. None for a log without per-layer tags."""
    prefixes = layer_prefixes(run)
    logged = [name for name in STATISTICS if any(f"{prefix}/{name}" in run.history for prefix in prefixes)]
    if not (names := logged[:MAX_COLUMNS]):
        return None
    prefixes = [prefix for prefix in prefixes if any(f"{prefix}/{name}" in run.history for name in names)]
    points = int(np.clip(TOTAL_VALUES // (runs * len(prefixes) * len(names)), 20, 600))
    columns = [_column(run, name, prefixes, points) for name in names]
    steps = np.unique(np.concatenate([column["steps"] for column in columns]))
    marked = [finding for finding in run.findings if finding.step is not None]
    first = next((finding for finding in marked if finding.layer), marked[0] if marked else None)
    return {
        "run": run.index,
        "steps": steps,
        "finding_step": first and first.step,
        "opening_step": _nearest_after(steps, first.step or 0) if first else int(columns[0]["steps"][-1]),
        "charted": run.report is None,
        "columns": columns,
        "rows": [_row(run, prefix) for prefix in prefixes],
    }


def _nearest_after(steps: np.ndarray, step: int) -> int:
    """The first recorded step from `step` on, if it is close, since one before it shows no fault yet."""
    after = int(np.searchsorted(steps, step))
    is_close = after < len(steps) and steps[after] <= step + CLOSE_UP
    return int(steps[after if is_close else max(after - 1, 0)])


def _row(run: PageRun, prefix: str) -> Json:
    name = tag_name(prefix)
    named_by = [number for number, finding in enumerate(run.findings, 1) if finding.layer in (name, prefix)]
    return {"name": name, "label": plain_text(name), "findings": named_by}


def _column(run: PageRun, name: str, prefixes: list[str], points: int) -> Json:
    """One statistic, as `values[layer][step]`. Where an estimate is not resolved, `bounds` has its low end instead."""
    tags = [f"{prefix}/{name}" for prefix in prefixes]
    steps = np.unique(np.concatenate([run.history[tag].steps for tag in tags if tag in run.history]))
    values, bounds = np.full((2, len(tags), len(steps)), np.nan)
    for row, tag in enumerate(tags):
        if tag in run.history:
            places = np.searchsorted(steps, run.history[tag].steps)
            values[row, places], bounds[row, places] = _values_and_bounds(run.history, tag)
    kept = kept_indices(Series(steps, _largest_rise(values)), points, run.marked_steps)
    return {
        "title": STATISTICS[name],
        "meaning": MEANINGS[name],
        "share": name.endswith("_share"),
        "steps": steps[kept],
        "breaks": breaks(steps, kept, run.marked_steps),
        "values": four_digits(values[:, kept]),
        "bounds": four_digits(bounds[:, kept]) if np.isfinite(bounds).any() else None,
    }


def _values_and_bounds(history: History, tag: str) -> tuple[np.ndarray, np.ndarray | float]:
    values = history[tag].values
    if f"{tag}_high" not in history:
        return values, np.nan
    low, high = interval(history, tag)
    return np.where(np.isinf(high), np.nan, values), np.where(np.isinf(high) & (low > 0), low, np.nan)


def _largest_rise(values: np.ndarray) -> np.ndarray:
    """At each step, the largest ratio of a layer's value to its own median. Thinning by this keeps the spikes."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # a layer or a step may have no value at all
        return np.nanmax(values / np.nanmedian(values, axis=1, keepdims=True), axis=0)
