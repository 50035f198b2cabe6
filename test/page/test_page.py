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
from curv._checks import Finding, NotChecked
from curv._checks.rate_advice import RateAdvice
from curv._checks.verdict import Verdict
from curv._cli.printout import printout
from curv._logs.history import Series
from curv._logs.tags import END
from curv._page import write_page
from curv._page.series import breaks, is_noisy, kept_indices, running_median

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Page:
    def __init__(self, folder, *sources):
        self.source = write_page(sources or [folder], folder / "report.html").read_text(encoding="utf-8")
        self.sections = dict(re.findall(r'<section id="(\w+)"(.*?)</section>', self.source, re.DOTALL))

    def widgets(self, section):
        return [json.loads(x) for x in re.findall(r'application/json">(.*?)</script>', self.sections[section])]

    def lines(self):
        """The values of each line in the charts against the step, by its run's number and its label."""
        lines = (line for chart in self.widgets("training") for line in chart["lines"])
        return {(line["run"], line["label"]): dict(zip(line["x"], line["y"], strict=True)) for line in lines}

    def text(self, section):
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.sections[section])).split())


def test_a_run_shows_its_series_and_its_layers(tmp_path):
    page = Page(write_log(tmp_path, training_rows(21)))
    assert list(page.sections) == ["findings", "latest", "training", "layers", "glossary"]
    assert page.lines() == {
        (0, "loss"): {step: 1000 - step for step in range(21)},
        (0, "rate"): dict.fromkeys(range(21), 0.125),
        (0, "ceiling"): dict.fromkeys((0, 10, 20), 0.75),
        (0, "noise scale"): dict.fromkeys((0, 10, 20), 50),
        (0, "batch size"): dict.fromkeys(range(21), 32),
    }
    assert "0.75" not in page.text("latest") and "grad_share the layer's share" in page.text("glossary")
    ((table,),) = page.widgets("layers")
    assert [row["name"] for row in table["rows"]] == ["a", "b", "c"] and table["opening_step"] == 20
    assert [[values[-1] for values in column["values"]] for column in table["columns"]] == [
        [0.1667, 0.3333, 0.5],
        [0.5, 0.25, 0.1667],
    ]


def test_the_page_gives_the_terminals_figures(tmp_path):
    noise = {"total/noise_scale": 900, "total/noise_scale_low": 44, "total/noise_scale_high": math.inf}
    rows = [(step, {"train/loss": 9 - step / 50 + step % 2, "train/batch_size": 8}) for step in range(100)]
    write_log(tmp_path, [*rows, (95, noise | {"curv/overhead": 0.032, "hessian/sharpness": 1234.5678})])
    page, terminal = Page(tmp_path).text("latest"), printout(Verdict.of(tmp_path, "", []), [])
    first, last = re.search(r"loss went from (\S+) to (\S+)\.", terminal).groups()
    assert f"{first} → {last}" in page
    for figure in ("1,235", "not resolved (at least 44)", "3.2%"):
        assert figure in page and figure in terminal


def test_the_page_opens_with_the_advice_on_the_rate(tmp_path, monkeypatch):
    rate = RateAdvice(4, 2, 8, 0.1, "Try 4 times your rate (2 to 8). About 0.1 of the `loss` is noise.")
    monkeypatch.setattr("curv._checks.verdict.advise", lambda *_: rate)
    page = Page(write_log(tmp_path, training_rows(21)))
    assert "<h2>Try 4 times your rate (2 to 8).</h2><p>About 0.1 of the <code>loss" in page.sections["findings"]


def test_curv_report_gives_each_optimizer_the_advice_of_the_whole_verdict(tmp_path, monkeypatch):
    def advise(history, findings, others):
        return RateAdvice(1, None, None, None, f"Beside {len(others)} others.")

    monkeypatch.setattr("curv._checks.verdict.advise", advise)
    for folder in (tmp_path / "run", tmp_path / "run" / "optimizer-2", tmp_path / "run" / "apart"):
        write_log(folder, training_rows(3))
    text = Page(tmp_path).text("findings")
    assert re.findall(r"(run\S*) Beside (\d)", text) == [("run", "1"), ("run/apart", "0"), ("run/optimizer-2", "1")]


def test_a_loss_that_stays_nan_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("curv._checks.registry.CHECKS", {"blow-up": lambda _: Finding("Up", "", "", 20)})
    page = Page(write_log(tmp_path, [*training_rows(22), (22, {"train/loss": None}), (23, {"train/loss": None})]))
    assert "The loss is not finite from step 22 on." in page.text("findings")


def test_a_ruined_models_curvature_is_left_out_where_its_cause_hides_the_blow_up(tmp_path, monkeypatch):
    monkeypatch.setattr("curv._checks.registry.CHECKS", {"stale-gradients": lambda _: Finding("Stale", "", "", 1)})
    rows = [(step, {"train/loss": 1 if step < 30 else None}) for step in range(50)]
    page = Page(write_log(tmp_path, [*rows, (20, {"hessian/sharpness": 7}), (40, {"hessian/sharpness": 1e-9})]))
    assert page.lines()[0, "sharpness"] == {20: 7} and page.text("latest").endswith("7 at step 20")
    assert "Values from after the loss blew up at step 30 are left out." in page.text("training")


def test_an_old_value_is_shown_with_its_step(tmp_path):
    rows = [(2, {"hessian/sharpness": 7}), (50, {"hessian/sharpness": None}), (1000, {"train/loss": 3})]
    assert Page(write_log(tmp_path, rows)).text("latest").endswith("3 → 3 7 at step 2")


def test_runs_are_compared_and_a_folder_stands_for_the_logs_under_it(tmp_path):
    write_log(tmp_path / "one" / "run", [(0, {"train/loss": 1, "accuracy": 0.5})])
    write_log(tmp_path / "two" / "run", [(0, {"train/loss": 2})])
    write_log(tmp_path / "two" / "run" / "critic", [(0, {"train/loss": 3, "accuracy": 0.25})])
    page = Page(tmp_path, tmp_path / "one" / "run", tmp_path / "two", tmp_path / "one")
    assert page.lines() == {(0, "loss"): {0: 1}, (1, "loss"): {0: 2}, (2, "loss"): {0: 3}}
    assert re.findall('"name">(.*?)<', page.sections["latest"]) == ["one/run", "two/run", "two/run/critic"]
    ((chart,),) = page.widgets("other")
    assert (chart["name"], [line["y"] for line in chart["lines"]]) == ("accuracy", [[0.5], [0.25]])


def test_a_truncated_log_of_version_1_shows_its_spectra_and_no_all_clear(tmp_path):
    shutil.copy(FIXTURES / "log-v1.jsonl", tmp_path / "log.jsonl")
    with open(tmp_path / "log.jsonl", "a") as file:
        file.write('{"version":1,"step":2,"lo')
    page = Page(tmp_path)
    assert "None of" not in page.text("findings") and "Not checked for faults" in page.text("findings")
    assert page.lines()[0, "loss"] == {0: 2.5, 1: None}
    (browser,) = page.widgets("spectra")
    assert [block["name"] for block in browser["blocks"]] == ["all parameters", "fc.weight", "fc.bias"]
    (spectrum,) = browser["runs"][0]["blocks"]["fc=bias"]["spectra"]["hess"]
    assert spectrum["y"] == pytest.approx([2 / rank**2 for rank in range(1, 6)], rel=5e-4)


def test_too_many_rounds_are_thinned_between_the_first_and_the_last(tmp_path, monkeypatch):
    monkeypatch.setattr("curv._page.blocks.TOTAL_SPECTRA", 9)
    rows = [(step, {"total/method": "exact", "total/H_l2": step}) for step in range(11)]
    (run,) = Page(write_log(tmp_path, rows)).widgets("spectra")[0]["runs"]
    assert (run["rounds"], run["steps"], run["blocks"]["total"]["statistics"]) == (11, [0, 5, 10], {"H_l2": [0, 5, 10]})


def test_a_saved_report_keeps_its_names(tmp_path):
    sample_reports.report(sample_reports.AWKWARD_NAMES).save(tmp_path / "saved")
    page = Page(tmp_path, tmp_path / "saved", FIXTURES / "report-v1.npz")
    assert list(page.sections) == ["findings", "latest", "spectra", "layers", "glossary"]
    assert [row["name"] for row in page.widgets("layers")[0][0]["rows"]] == sample_reports.AWKWARD_NAMES
    assert "<b>x</b>" not in page.source and "&lt;b&gt;x&lt;/b&gt;.weight" in page.source


def test_a_saved_tuning_shows_its_verdict_and_its_charts(tmp_path):
    sample_tuning().save(tmp_path / "tuned")
    page = Page(tmp_path, tmp_path / "tuned")
    assert list(page.sections) == ["tuning"]
    assert "Use batch size 64 with learning rate 0.2" in page.text("tuning") and "<i>doubt</i>" in page.text("tuning")
    branches, rates, costs = ({t["name"]: (t["x"], t["y"]) for t in f["data"]} for f in page.widgets("tuning"))
    assert (costs["steps"], costs["examples"]) == (([16, 64], [2.5, 1]), ([16, 64], [1, 1.6]))
    assert (rates["diverged"], rates["advised"]) == (([64], [0.8]), ([64], [0.2]))
    assert branches["10 steps"] == ([0.1], [1.0])


def test_a_tuning_without_advice_makes_a_page(tmp_path):
    unknown = curv.Estimate(math.nan, math.nan, math.nan, resolved=False, reason="no branch made progress")
    replace(sample_tuning(), learning_rate=math.nan, level=math.nan, sizes=(), critical=unknown).save(
        tmp_path / "t.json"
    )
    assert "No advice: no branch made progress." in Page(tmp_path, tmp_path / "t.json").text("tuning")


def test_a_tunings_backticks_become_code_and_one_size_gets_no_table(tmp_path):
    tuning = sample_tuning()
    replace(tuning, batch_size=16, sizes=tuning.sizes[:1], notes=("Raise `seconds`.",)).save(tmp_path / "t.json")
    section = Page(tmp_path, tmp_path / "t.json").sections["tuning"]
    assert "Raise <code>seconds</code>." in section and "`" not in section and "<table" not in section


def test_a_log_that_has_just_begun_says_so(tmp_path):
    assert Page(write_log(tmp_path, [])).text("findings").endswith("The log holds no values yet.")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(2, 40), st.integers(0, 600))
def test_downsampling_keeps_extremes_gaps_and_the_steps_near_a_finding(values, points, marked):
    steps, values = 3 * np.arange(len(values)), np.array(values)
    chosen = kept_indices(Series(steps, values), points, [marked])
    kept = Series(steps[chosen], values[chosen])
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
    assert list(page.lines().values()) == [{1: 50}] and page.text("latest").endswith("1 50")
    assert [row["name"] for row in page.widgets("layers")[0][0]["rows"]] == ["a"]


def test_thinning_the_layers_keeps_one_layers_spike(tmp_path, monkeypatch):
    monkeypatch.setattr("curv._page.layer_table.TOTAL_VALUES", 40)
    rows = [(step, {"a/update_ratio": 1 + step, "b/update_ratio": 0.5 if step == 77 else 1e-3}) for step in range(200)]
    (column,) = Page(write_log(tmp_path, rows)).widgets("layers")[0][0]["columns"]
    assert len(column["steps"]) < 30 and column["values"][1][column["steps"].index(77)] == 0.5


@pytest.mark.parametrize(
    ("steps", "marked", "last_of_each_stretch"),
    [
        ([0, 1, 2, 3, 5, 9, 17, 18], [], [3, 5, 9]),
        ([0, 10, 20, 30, 40, 500, 510], [], [40]),
        ([0, 10, 20, 30], [15], [10]),
        ([0, 1, 2, 3], [2], []),
        ([0, 900], [], [0]),
        ([5], [], []),
    ],
)
def test_a_line_joins_only_neighbours(steps, marked, last_of_each_stretch):
    steps = np.array(steps)
    assert steps[breaks(steps, np.arange(len(steps)), marked)].tolist() == last_of_each_stretch


def test_the_running_median_does_not_rise_before_the_values():
    values = np.random.default_rng(0).uniform(1, 2, 2000)
    values[1960:] = 100
    ends, medians = running_median(Series(np.arange(2000), values))
    assert medians[ends < 1960].max() < 2 and medians[-1] == 100
    ends, medians = running_median(Series(np.arange(2000), values), marked=[1959])
    assert medians[ends < 1960].max() < 2 and medians[ends >= 1960].min() == 100 and {1959, 1960} <= set(ends)
    assert is_noisy(values[:1960]) and not is_noisy(np.linspace(2, 1, 2000))


def test_compared_losses_are_smoothed_alike(tmp_path):
    for name, noise in (("noisy", 1), ("smooth", 0)):
        write_log(tmp_path / name, [(step, {"train/loss": 9 - step / 50 + step % 2 * noise}) for step in range(200)])
    assert set(Page(tmp_path).lines()) == {(run, label) for run in (0, 1) for label in ("loss", "running median")}
    assert set(Page(tmp_path, tmp_path / "smooth").lines()) == {(0, "loss")}


@pytest.mark.parametrize(
    ("end", "blow_up", "headlines"),
    [
        ({}, None, ["Cannot tell.", "None of curv's checks found a fault."]),
        ({}, NotChecked("two optimizers take turns"), ["Cannot tell."]),
        ({"failure": "raised ValueError"}, None, ["The script raised ValueError."]),
        ({"complete": False}, None, ["The log is unfinished: the run is still going, or was cut short."]),
    ],
)
def test_without_advice_the_headline_is_how_the_run_went(tmp_path, monkeypatch, end, blow_up, headlines):
    monkeypatch.setattr("curv._checks.registry.CHECKS", {"blow-up": lambda _: blow_up})
    monkeypatch.setattr("curv._checks.verdict.advise", lambda *_: RateAdvice(None, None, None, None, "Cannot tell."))
    last = {"rate/progress": 1, END: {"steps": 3, "failure": "", "complete": True} | end}
    page = Page(write_log(tmp_path, [*training_rows(3), (2, last)]))
    assert re.findall("<h2>(.*?)</h2>", page.sections["findings"]) == headlines
    assert "Cannot tell." in page.text("findings") and "do not take it from these curves" in page.text("training")


def test_a_backtick_in_a_layers_name_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("curv._checks.registry.CHECKS", {"blow-up": lambda _: Finding("`a`b` moves", "", "", 1)})
    assert "`a`b` moves</h2>" in Page(write_log(tmp_path, training_rows(3))).sections["findings"]


def test_the_menu_of_tags_begins_with_the_users_own(tmp_path):
    page = Page(write_log(tmp_path, [(0, {"labels/top_class": 3, "rate/factor": 2, "bleu": 30})]))
    assert [chart["name"] for chart in page.widgets("other")[0]] == ["bleu", "rate/factor", "labels/top_class"]


def test_a_tunings_captions_agree_with_its_advice(tmp_path):
    tuning = sample_tuning()
    replace(tuning, batch_size=16, learning_rate=0.1).save(tmp_path / "t.json")
    text = Page(tmp_path, tmp_path / "t.json").text("tuning")
    assert "The dashed line is" in text and "unless it saves little time" in text and "critical size," in text
    branches = tuning.branches[0], replace(tuning.branches[2], batch_size=16)
    replace(tuning, learning_rate=math.nan, sizes=(), branches=branches).save(tmp_path / "t.json")
    text = Page(tmp_path, tmp_path / "t.json").text("tuning")
    assert "dashed" not in text and "do not show the best rate. The lowest rate that diverged is 0.8." in text
