"""`write_page`, which renders the HTML template."""

from collections.abc import Sequence
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

import orjson

from curv._checks.verdict import Verdict
from curv._errors import InputError, file_errors
from curv._files import replacing
from curv._logs.glossary import MEANINGS
from curv._page.blocks import browser
from curv._page.inputs import PageRun, read_sources, runs_in
from curv._page.layer_table import layer_table
from curv._page.overview import overview
from curv._page.style import ALARM, PART_COLOURS, Json, plain_text
from curv._page.timeline import other_tags, timeline
from curv._page.tuning import tuning_section
from curv._tune.result import Tuning

AnyPath = str | PathLike[str]
_SCRIPTS = "charts.js", "steps.js", "layers.js", "blocks.js", "page.js"


def write_page(sources: AnyPath | Sequence[AnyPath], output: AnyPath, verdict: Verdict | None = None) -> Path:
    """Write the page of `curv report` for log folders and saved results to `output`, and return that path.

    A folder includes every log in or under it, and several runs are drawn in the same charts. `curv run` passes the
    `verdict` of its one source, which avoids reading the logs again.
    """
    paths = [Path(source) for source in ([sources] if isinstance(sources, str | PathLike) else sources)]
    output = Path(output).expanduser()
    if output.suffix.lower() not in (".html", ".htm"):  # so that a typo cannot overwrite a log
        raise InputError(f"the page's name must end in .html, and {output} does not")
    page = _render(runs_in(verdict, paths[0]), {}) if verdict else _render(*read_sources(paths))
    with file_errors(f"write the page {output}"), replacing(output) as file:
        file.write(page.encode(errors="replace"))
    return output


def _render(runs: list[PageRun], tunings: dict[str, Tuning]) -> str:
    import jinja2
    from plotly.offline import get_plotlyjs

    logs = [run for run in runs if run.report is None]
    overviews = [overview(run) for run in runs]
    assets = files("curv._page") / "data"
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["script_json"] = _script_json
    return environment.from_string((assets / "page.html").read_text(encoding="utf-8")).render(
        names=[*(run.name for run in runs), *tunings],
        runs=overviews,
        tunings=[tuning_section(name, tuning) for name, tuning in tunings.items()],
        columns=list(dict.fromkeys(label for run in overviews for label in run["figures"])),
        charts=timeline(logs),
        browser=browser(runs),
        browser_first=not any("train/loss" in run.history for run in runs),
        layers=[table for run in runs if (table := layer_table(run, len(runs)))],
        saved=[(overviews[run.index], run.report._repr_html_()) for run in runs if run.report is not None],
        other_tags=other_tags(logs),
        glossary=_glossary(runs),
        shared=_shared(runs, logs),
        style=(assets / "page.css").read_text(encoding="utf-8"),
        script="\n".join((assets / name).read_text(encoding="utf-8") for name in _SCRIPTS),
        plotly=get_plotlyjs(),
    )


def _shared(runs: list[PageRun], logs: list[PageRun]) -> Json:
    """What all of the page's charts need: the runs, and the axis of steps."""
    firsts = [int(steps[0]) for run in logs for steps, _ in run.history.values()]
    return {
        "runs": [
            {
                "name": run.name,
                "label": plain_text(run.name),
                "colour": run.colour,
                "unit": run.unit,
                "marks": [{"step": f.step, "number": n} for n, f in enumerate(run.findings, 1) if f.step is not None],
            }
            for run in runs
        ],
        "unit": plain_text(" or ".join(dict.fromkeys(run.unit for run in logs))),
        "first": min(firsts, default=0),
        "last": max((step for run in logs for step in (run.last_step, *run.marked_steps)), default=0),
        "partColours": PART_COLOURS,
        "alarm": ALARM,
    }


def _glossary(runs: list[PageRun]) -> dict[str, str]:
    """The meanings of the tags that these runs have."""
    logged = {name for run in runs for tag in run.history for name in (tag, tag.rpartition("/")[2])}
    return {name: meaning for name, meaning in MEANINGS.items() if name in logged}


def _script_json(value: Any) -> str:
    """JSON that is safe inside a <script> element. NaN and infinity become null, which Plotly draws as a gap."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode().replace("<", "\\u003c")
