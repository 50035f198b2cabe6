"""The data of the spectrum browser: each block's spectra and statistics, for every report in a log."""

from collections.abc import Sequence

import numpy as np

from curv._logs.glossary import GLOSSARY
from curv._logs.history import History
from curv._logs.log_entry import tag_name
from curv._page.inputs import PageRun
from curv._page.series import breaks, four_digits
from curv._page.style import Json, plain_text
from curv._report.spectra import STYLES
from curv._report.table import METHODS

TOTAL_SPECTRA = 20_000  # of up to 64 values each, over all runs, blocks and rounds
READINGS = {
    "hess": "How sharp each direction is. If the top climbs until the loss jumps, lower the rate.",
    "sigma": "How noisy each direction is. It ends at the number of examples; use more to check its tail.",
    "lyap": "How far SGD scatters the weights in each direction. A lower rate or a larger batch shrinks that.",
}


def block_prefixes(run: PageRun) -> list[str]:
    """The tag prefix of each block that has a report, the total first."""
    prefixes = [tag.removesuffix("/method") for tag in run.history.details if tag.endswith("/method")]
    return sorted(prefixes, key=lambda prefix: prefix != "total")


def rounds_of(run: PageRun) -> np.ndarray:
    """The steps at which the run logged a report."""
    by_step = run.history.details_by_step
    return np.unique([step for prefix in block_prefixes(run) for step in by_step[f"{prefix}/method"]]).astype(np.int64)


def browser(runs: Sequence[PageRun]) -> Json | None:
    """The menus, and each run's values. None if no run has a report."""
    prefixes = {run.index: block_prefixes(run) for run in runs}
    if not (blocks := sum(map(len, prefixes.values()))):
        return None
    most_rounds = max(TOTAL_SPECTRA // (blocks * len(STYLES)), 2)
    shown = [_run(run, prefixes[run.index], most_rounds) for run in runs if prefixes[run.index]]
    logged = {name for run in shown for block in run["blocks"].values() for name in block["statistics"]}
    names = {
        prefix: "all parameters" if prefix == "total" else tag_name(prefix) for p in prefixes.values() for prefix in p
    }
    return {
        "blocks": [{"prefix": prefix, "name": name, "label": plain_text(name)} for prefix, name in names.items()],
        "matrices": [{"kind": kind, "title": title, "reading": READINGS[kind]} for kind, (title, _) in STYLES.items()],
        "statistics": [
            {"group": group, "name": name, "meaning": meaning}
            for group, statistics in GLOSSARY.items()
            for name, meaning in statistics.items()
            if name in logged
        ],
        "methods": METHODS | {"sampled": "H comes from drawn labels, and few draws overstate H_l2."},
        "runs": shown,
    }


def _run(run: PageRun, prefixes: list[str], most_rounds: int) -> Json:
    rounds = rounds_of(run)
    kept = np.unique(np.linspace(0, len(rounds) - 1, min(len(rounds), most_rounds)).round().astype(np.int64))
    return {
        "run": run.index,
        "is_saved": run.report is not None,
        "rounds": len(rounds),
        "steps": rounds[kept],
        "breaks": breaks(rounds, kept, run.marked_steps),
        "blocks": {prefix: _block(run.history, prefix, rounds[kept]) for prefix in prefixes},
    }


def _block(history: History, prefix: str, steps: np.ndarray) -> Json:
    """Lists with an item for each of the `steps`."""

    def details(name: str) -> list[Json | None]:
        return list(map(history.details_by_step.get(f"{prefix}/{name}", {}).get, steps.tolist()))

    tags = {name: f"{prefix}/{name}" for statistics in GLOSSARY.values() for name in statistics}
    return {
        "methods": details("method"),
        "reasons": details("reasons"),
        "spectra": {
            kind: [each and {"x": each["rank"], "y": four_digits(each["value"])} for each in details(kind)]
            for kind in STYLES
        },
        "statistics": {name: four_digits(history[tag].at(steps)) for name, tag in tags.items() if tag in history},
    }
