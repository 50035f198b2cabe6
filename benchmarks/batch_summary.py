"""The table and the figure of critical_batch.py: what was measured, beside what curv predicted."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from batch_measurements import RATES, fit
from matplotlib.figure import Figure
from scipy import stats

Trial = dict[str, Any]


class Comparison(NamedTuple):
    """One target of one setting. The first axis of every array is the seed."""

    costs: np.ndarray  # for each batch size: steps, or the inverse of a one-step gain
    floor: np.ndarray
    measured: np.ndarray
    noise: np.ndarray
    simple: np.ndarray


def whole_run(trials: Sequence[Trial], sizes: Sequence[int], target: int) -> Comparison:
    costs = np.array([[arrivals[target][0] for arrivals in t["sweep"]["arrivals"]] for t in trials], float)
    along_run = []
    for trial in trials:
        stops = _stops(trial, target)
        spans = np.diff([0, *(stop["step"] for stop in stops)])
        along_run.append(stats.gmean([[stop["noise"], stop["simple"]] for stop in stops], weights=spans[:, None]))
    return Comparison(costs, *np.transpose([fit(sizes, row) for row in costs]), *np.transpose(along_run))


def one_step(trials: Sequence[Trial], sizes: Sequence[int], target: int) -> Comparison:
    costs = 1 / np.array([trial["check"]["gains"][target] for trial in trials])
    stops = [_stops(trial, target)[-1] for trial in trials]
    predicted = np.transpose([[stop["noise"], stop["simple"]] for stop in stops])
    return Comparison(costs, *np.transpose([fit(sizes, row, floor=1) for row in costs]), *predicted)


def table(trials: Sequence[Trial], sizes: Sequence[int], targets: Sequence[float]) -> str:
    """Markdown. Each number is a geometric mean over the seeds, with Student's 95% interval for the ratios."""
    lines = []
    for title, compare in (("Whole run", whole_run), ("One step", one_step)):
        lines += _header(title, "Loss", "Measured", "`noise`", "`noise` / measured", "`simple`", "`simple` / measured")
        for name, group in _settings(trials):
            for index, target in enumerate(targets):
                found = compare(group, sizes, index)
                cells = [name, f"{target:g}", f"{stats.gmean(found.measured):.0f}"]
                for predicted in (found.noise, found.simple):
                    cells += [f"{stats.gmean(predicted):.0f}", _with_interval(predicted / found.measured)]
                lines.append(_row(*cells))
        lines.append("")
    lines += _header("Seconds for one seed", "Sweep", "All predictions", "One prediction")
    for name, group in _settings(trials):
        swept, predicted = (np.mean([t[stage]["seconds"] for t in group]) for stage in ("sweep", "check"))
        calls = np.mean([len(trial["check"]["predictions"]) for trial in group])
        lines.append(_row(name, f"{swept:.1f}", f"{predicted:.1f}", f"{predicted / calls:.2f}"))
    at_edge = [
        rate not in RATES[trial["optimizer"]][1:-1]
        for trial in trials
        for arrivals in trial["sweep"]["arrivals"]
        for _, rate in arrivals
    ]
    lines += ["", f"{sum(at_edge)} of {len(at_edge)} best learning rates lay at an end of their grid.", ""]
    return "\n".join(lines)


def figure(trials: Sequence[Trial], sizes: Sequence[int], targets: Sequence[float]) -> Figure:
    settings = list(_settings(trials))
    page = Figure(figsize=(max(3.2 * len(settings), 8), 6.2), layout="constrained")
    grid = page.subplots(2, len(settings), sharex=True, squeeze=False)
    smooth = np.geomspace(sizes[0], sizes[-1])
    for (name, group), column in zip(settings, grid.T, strict=True):
        column[0].set_title(name)
        column[1].set_xlabel("batch size")
        for axes, compare, power in zip(column, (whole_run, one_step), (1, -1), strict=True):
            for index, target in enumerate(targets):
                found, colour = compare(group, sizes, index), f"C{index}"
                floor, measured, noise, simple = (stats.gmean(values) for values in found[1:])
                axes.loglog(sizes, found.costs.T**power, ".", color=colour, alpha=0.35)
                curve = (floor * (1 + measured / smooth)) ** power
                axes.loglog(smooth, curve, color=colour, label=f"fit at loss {target:g} (dots: seeds)")
                marks = (
                    ("o", "measured", measured),
                    ("*", "predicted: noise", noise),
                    ("s", "predicted: simple", simple),
                )
                for marker, label, size in marks:
                    height = (floor * (1 + measured / size)) ** power
                    style = {"ms": 12 if marker == "*" else 7, "mec": "black", "color": colour}
                    axes.plot(size, height, marker, label=None if index else label, **style)
    grid[0, 0].set_ylabel("whole run: steps to the target")
    grid[1, 0].set_ylabel("one step: share of the full batch's gain")
    page.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, fontsize="small")
    return page


def _stops(trial: Trial, target: int) -> list[dict[str, float]]:
    return [stop for stop in trial["check"]["predictions"] if stop["step"] <= trial["check"]["ends"][target]]


def _settings(trials: Sequence[Trial]) -> Iterator[tuple[str, list[Trial]]]:
    for name, group in groupby(trials, lambda trial: f"{trial['model']}, {trial['optimizer']}"):
        yield name, list(group)


def _with_interval(ratios: np.ndarray) -> str:
    if not np.isfinite(ratios).all():
        return "a seed is not resolved"
    if len(ratios) == 1:
        return f"{ratios[0]:.2f}"
    low, high = np.exp(stats.ttest_1samp(np.log(ratios), 0).confidence_interval())
    return f"{stats.gmean(ratios):.2f} ({low:.2f} to {high:.2f})"


def _header(*titles: str) -> list[str]:
    return [_row(*titles), _row(*["---"] * len(titles))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
