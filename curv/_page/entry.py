"""`write_page`, which renders the HTML template."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import orjson

from curv._checks.verdict import Verdict
from curv._errors import InputError, file_errors
from curv._files import replacing
from curv._page.charts import COLOURS, Json, colour
from curv._page.inputs import PageRun, read_sources, runs_in
from curv._page.layer_table import layer_table
from curv._page.menus import other_tags_menu, spectra_menu
from curv._page.overview import COLUMNS, latest_figures, remarks
from curv._page.timeline import NOISE, TRAINING, timeline
from curv._page.tuning import tuning_charts
from curv._tune.result import Tuning


def write_page(sources: Sequence[Path], output: Path, verdict: Verdict | None = None) -> Path:
    """Write the page for log folders and saved results to `output`, and return that path.

    A folder includes every log in or under it, and several runs are drawn in the same charts. Passing the `verdict`
    of a single source avoids reading its logs again.
    """
    output = output.expanduser()
    if output.suffix.lower() not in (".html", ".htm"):  # so that a typo cannot overwrite a log
        raise InputError(f"the page's name must end in .html, and {output} does not")
    page = _render(runs_in(verdict, sources[0]), {}) if verdict else _render(*read_sources(sources))
    with file_errors(f"write the page {output}"), replacing(output) as file:
        file.write(page.encode(errors="replace"))
    return output


def _render(runs: list[PageRun], tunings: dict[str, Tuning]) -> str:
    import jinja2
    from plotly.offline import get_plotlyjs

    runs = sorted(runs, key=lambda run: run.report is not None)  # a log's place here gives its colour in the charts
    logs = [run for run in runs if run.report is None]
    contexts = [_run_context(run, index) for index, run in enumerate(runs)]
    assets = files("curv._page") / "data"
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["script_json"] = _script_json
    return environment.from_string((assets / "page.html").read_text(encoding="utf-8")).render(
        names=[*(run.name for run in runs), *tunings],
        runs=contexts,
        tunings=[
            {"name": name, "verdict": tuning._repr_html_(), "charts": tuning_charts(tuning)}
            for name, tuning in tunings.items()
        ],
        columns=[column for column in COLUMNS if any(column in run["figures"] for run in contexts)],
        training=timeline(logs, TRAINING),
        noise=timeline(logs, NOISE),
        other_tags=other_tags_menu(logs),
        colours=COLOURS,
        style=(assets / "page.css").read_text(encoding="utf-8"),
        script=(assets / "page.js").read_text(encoding="utf-8"),
        plotly=get_plotlyjs(),
    )


def _run_context(run: PageRun, index: int) -> Json:
    """The template's variables for one run."""
    return {
        "name": run.name,
        "colour": colour(index),
        "figures": latest_figures(run),
        "findings": run.findings,
        "examined": "train/loss" in run.history and bool(run.verdict and run.verdict.is_whole),
        "remarks": remarks(run),
        "layers": layer_table(run),
        "spectra": spectra_menu(run),
        "spectra_step": None if run.report is not None else run.history.details_step,
        "statistics": run.report._repr_html_() if run.report is not None else None,
    }


def _script_json(value: Any) -> str:
    """JSON that is safe inside a <script> element. NaN and infinity become null, which Plotly draws as a gap."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode().replace("<", "\\u003c")
