"""What the page holds, read from its file."""

import html
import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sample_reports
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import sample_tuning, training_rows, write_log

import curv
from curv._checks import Finding
from curv._logs.history import Series
from curv._page import write_page
from curv._page.charts import downsample_series

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Page:
    def __init__(self, folder, *sources):
        self.source = write_page(sources or [folder], folder / "report.html").read_text(encoding="utf-8")
        self.sections = dict(re.findall(r'<section id="(\w+)"(.*?)</section>', self.source, re.DOTALL))

    def widgets(self, section):
        return [json.loads(x) for x in re.findall(r'application/json">(.*?)</script>', self.sections[section])]

    def lines(self, section):
        (figure,) = self.widgets(section)
        return {t["name"]: dict(zip(t["x"], t["y"], strict=True)) for t in figure["data"] if "name" in t}

    def text(self, section):
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.sections[section])).split())


def test_a_run_shows_its_series_and_its_ranked_layers(tmp_path):
    page = Page(write_log(tmp_path, training_rows(21)))
    assert list(page.sections) == ["findings", "latest", "training", "noise", "layers"]
    assert page.lines("training") == {
        "loss": {step: 1000 - step for step in range(21)},
        "rate": dict.fromkeys(range(21), 0.125),
        "ceiling": dict.fromkeys((0, 10, 20), 0.75),
    }
    assert page.lines("noise")["noise scale"] == dict.fromkeys((0, 10, 20), 50)
    assert page.widgets("noise")[0]["data"][0]["y"] == [40, 40, 40, 70, 70, 70, None]
    assert page.text("latest").endswith("20 980 0.125 0.75 32 50")
    rows = page.widgets("layers")[0]["rows"]
    assert [(row["name"], *row["values"]) for row in rows] == [
        ("c", 3 / 6, 0.5 / 3),
        ("b", 2 / 6, 0.25),
        ("a", 1 / 6, 0.5),
    ]


def test_a_finding_comes_first_and_the_layers_are_shown_at_its_step(tmp_path, monkeypatch):
    finding = Finding("It <blew> up", "`b` moved most.", "Lower its rate.", 20, "b")
    monkeypatch.setattr("curv._checks.registry.CHECKS", {"racing-layer": lambda history: finding})
    late = [(21, {"train/loss": 1e30, "a/grad_share": 0.99}), (22, {"train/loss": None}), (23, {"train/loss": None})]
    page = Page(write_log(tmp_path, [*training_rows(21), *late]))
    expected = "1 It <blew> up b moved most. Try next: Lower its rate. The loss is not finite from step 22 on."
    assert page.text("findings").endswith(expected)
    rows = page.widgets("layers")[0]["rows"]
    assert [(row["name"], row["values"][0]) for row in rows] == [("b", 2 / 6), ("c", 3 / 6), ("a", 1 / 6)]
    layout = page.widgets("training")[0]["layout"]
    assert [shape["x0"] for shape in layout["shapes"]] == [20]
    low, high = layout["yaxis"]["range"]
    assert 10**low < 980 and 1000 < 10**high < 1e6


def test_an_old_value_is_shown_with_its_step(tmp_path):
    rows = [(2, {"hessian/sharpness": 7}), (50, {"hessian/sharpness": None}), (1000, {"train/loss": 3})]
    assert Page(write_log(tmp_path, rows)).text("latest").endswith("1,000 3 7 at step 2")


def test_an_unresolved_noise_scale_is_not_shown_as_the_latest(tmp_path):
    resolved, unresolved = ({"total/noise_scale": v, "total/noise_scale_high": h} for v, h in [(50, 70), (1, math.inf)])
    assert Page(write_log(tmp_path, [(1, resolved), (9, unresolved)])).text("latest").endswith("9 50 at step 1")
    assert Page(write_log(tmp_path, [(9, unresolved)])).text("latest").endswith("9 not resolved")


def test_the_layers_chart_opens_where_the_named_layer_stands_out(tmp_path, monkeypatch):
    monkeypatch.setattr("curv._checks.registry.CHECKS", {"bad-init": lambda history: Finding("", "", "", 1, "b")})
    page = Page(write_log(tmp_path, [*training_rows(1), (1, {"b/update_ratio": 40, "b/weight_scale": None})]))
    (table,) = page.widgets("layers")
    assert table["columns"][table["opening"]]["title"] == "update / weights"


def test_runs_are_compared_and_a_folder_stands_for_the_logs_under_it(tmp_path):
    write_log(tmp_path / "one" / "run", [(0, {"train/loss": 1, "accuracy": 0.5})])
    write_log(tmp_path / "two" / "run", [(0, {"train/loss": 2})])
    write_log(tmp_path / "two" / "run" / "critic", [(0, {"train/loss": 3, "accuracy": 0.25})])
    page = Page(tmp_path, tmp_path / "one" / "run", tmp_path / "two", tmp_path / "one")
    assert page.lines("training") == {"one/run: loss": {0: 1}, "two/run: loss": {0: 2}, "two/run/critic: loss": {0: 3}}
    (choice,) = page.widgets("other")[0]["choices"]
    assert (choice["name"], [trace["y"] for trace in choice["data"]]) == ("accuracy", [[0.5], [0.25]])


def test_a_truncated_log_of_version_1_shows_its_spectra_and_no_all_clear(tmp_path):
    shutil.copy(FIXTURES / "log-v1.jsonl", tmp_path / "log.jsonl")
    with open(tmp_path / "log.jsonl", "a") as file:
        file.write('{"version":1,"step":2,"lo')
    page = Page(tmp_path)
    assert "None of" not in page.text("findings") and "has no train/loss" in page.text("findings")
    assert page.lines("training")["loss"] == {0: 2.5, 1: None}
    choices = page.widgets("spectra")[0]["choices"]
    names = ["total (block-diagonal-sampled)", "fc.weight (kron-sampled)", "fc.bias (exact)"]
    assert [choice["name"] for choice in choices] == names
    assert choices[2]["data"][0]["y"] == pytest.approx([2 / rank**2 for rank in range(1, 6)])


def test_a_saved_report_keeps_its_names(tmp_path):
    sample_reports.report(sample_reports.AWKWARD_NAMES).save(tmp_path / "saved")
    page = Page(tmp_path, tmp_path / "saved", FIXTURES / "report-v1.npz")
    assert list(page.sections) == ["latest", "layers", "spectra"]
    assert [row["name"] for row in page.widgets("layers")[0]["rows"]] == sample_reports.AWKWARD_NAMES[::-1]
    assert "<b>x</b>" not in page.source and "&lt;b&gt;x&lt;/b&gt;.weight" in page.source


def test_a_saved_tuning_shows_its_verdict_and_its_charts(tmp_path):
    sample_tuning().save(tmp_path / "tuned")
    page = Page(tmp_path, tmp_path / "tuned")
    assert list(page.sections) == ["tuning"]
    assert "Use batch size 64 with learning rate 0.2" in page.text("tuning") and "<i>doubt</i>" in page.text("tuning")
    costs, rates, branches = ({t["name"]: (t["x"], t["y"]) for t in f["data"]} for f in page.widgets("tuning"))
    assert (costs["steps"], costs["examples"]) == (([16, 64], [2.5, 1]), ([16, 64], [1, 1.6]))
    assert (rates["diverged"], rates["advised"]) == (([64], [0.8]), ([64], [0.2]))
    assert branches["batch size 64"] == ([2, 4], [1.5, 1.0])


def test_a_tuning_without_advice_makes_a_page(tmp_path):
    unknown = curv.Estimate(math.nan, math.nan, math.nan, resolved=False, reason="no branch made progress")
    replace(sample_tuning(), learning_rate=math.nan, level=math.nan, sizes=(), critical=unknown).save(
        tmp_path / "t.json"
    )
    assert "No advice: no branch made progress." in Page(tmp_path, tmp_path / "t.json").text("tuning")


@pytest.mark.parametrize("value", [None, 0, -1.5, math.inf, 1e308])
def test_degenerate_values_make_a_page(tmp_path, value):
    tags = ["train/loss", "train/learning_rate", "a/update_ratio", "other"]
    tags += [f"total/noise_scale{end}" for end in ("", "_low", "_high")]
    page = Page(write_log(tmp_path, [(step, dict.fromkeys(tags, value)) for step in range(2)]))
    assert page.lines("training")["rate"] == dict.fromkeys(range(2), None if value == math.inf else value)


def test_a_log_that_has_just_begun_says_so(tmp_path):
    assert Page(write_log(tmp_path, [])).text("findings").endswith("The log holds no values yet.")


def test_the_page_does_not_grow_with_the_run(tmp_path):
    rows = [(step, {"train/loss": 9 if step == 12_345 else 1 + math.sin(step)}) for step in range(30_000)]
    loss = Page(write_log(tmp_path, rows)).lines("training")["loss"]
    assert len(loss) < 2100 and loss[12_345] == 9 and {0, 29_999} <= loss.keys()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(2, 40), st.integers(0, 600))
def test_downsampling_keeps_extremes_gaps_and_the_steps_near_a_finding(values, points, marked):
    steps, values = 3 * np.arange(len(values)), np.array(values)
    kept = downsample_series(Series(steps, values), points, [marked])
    np.testing.assert_array_equal(kept.values, values[kept.steps // 3])
    assert (np.diff(kept.steps) > 0).all() and len(kept.steps) <= 1.5 * points + 30
    assert set(steps[abs(steps - marked) <= 30]) <= set(kept.steps)
    finite, kept_finite = values[np.isfinite(values)], kept.values[np.isfinite(kept.values)]
    assert (len(finite) < len(values)) == (len(kept_finite) < len(kept.values))
    assert not len(finite) or (kept_finite.min(), kept_finite.max()) == (finite.min(), finite.max())


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        ("missing", "page.html", "does not exist"),
        ("empty", "page.html", "no log.jsonl in or under"),
        ("notes.txt", "page.html", "not a log, a saved report or"),
        ("run", "run/log.jsonl", "must end in .html"),
        ("run", "notes.txt/page.html", "cannot write the page"),
    ],
)
def test_bad_paths_are_refused_and_lose_nothing(tmp_path, source, output, cause):
    log = (write_log(tmp_path / "run", training_rows(1)) / "log.jsonl").read_text()
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(curv.CurvError, match=cause):
        write_page([tmp_path / source], tmp_path / output)
    assert (tmp_path / "run" / "log.jsonl").read_text() == log


def test_the_noise_scale_of_a_subset_is_shown_but_not_as_a_layer(tmp_path):
    page = Page(write_log(tmp_path, [(1, {"subset/noise_scale": 50, "a/grad_share": 1})]))
    assert list(page.lines("noise").values()) == [{1: 50}] and page.text("latest").endswith("1 50")
    assert [row["name"] for row in page.widgets("layers")[0]["rows"]] == ["a"]


def test_the_layers_show_the_weights_after_the_update_that_diverged(tmp_path):
    before = {"train/loss": 1, "a/weight_scale": 1, "b/weight_scale": 1}
    page = Page(
        write_log(
            tmp_path,
            [(0, before), (8, {"train/loss": 1}), (9, before | {"train/loss": math.inf, "b/weight_scale": 500})],
        )
    )
    assert [(row["name"], *row["values"]) for row in page.widgets("layers")[0]["rows"]] == [("b", 500), ("a", 1)]


def test_a_rate_that_grows_by_decades_stays_in_view(tmp_path):
    page = Page(write_log(tmp_path, [(step, {"train/learning_rate": 10.0**step}) for step in range(8)]))
    assert page.widgets("training")[0]["layout"]["yaxis"]["range"][1] > 7
