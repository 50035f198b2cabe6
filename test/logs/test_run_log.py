import io
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import read_logs
import sample_reports
import torch
from PIL import Image
from sample_reports import AWKWARD_NAMES, block
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

import curv
from curv._logs.glossary import GLOSSARY

FIXTURES = Path(__file__).parents[1] / "fixtures"


def series(folder, tag):
    return [(event.step, event.value) for event in read_logs.events(folder).Scalars(tag)]


def test_flushed_scalars_are_in_both_logs(tmp_path):
    with curv.RunLog(tmp_path) as log:
        log.scalars(np.int64(3), {"a": torch.tensor(1.5, dtype=torch.bfloat16), "b": 1e-300, "c": 1e300})
        log.scalars(4, {"a": math.inf, "b": math.nan, "c": -math.inf})
        log.flush()
        assert series(tmp_path, "a") == [(3, 1.5), (4, math.inf)]
        lines = (tmp_path / "log.jsonl").read_text().splitlines()
    first, second = (json.loads(line, parse_constant=pytest.fail) for line in lines)
    assert (first["version"], first["step"], first["b"], first["c"]) == (1, 3, 1e-300, 1e300)
    assert (second["a"], second["b"], second["c"]) == (math.inf, None, -math.inf)
    assert pd.read_json(tmp_path / "log.jsonl", lines=True)["a"].tolist() == [1.5, math.inf]


def test_scalars_are_written_in_batches(tmp_path, monkeypatch):
    with curv.RunLog(tmp_path) as log:
        monkeypatch.setattr("curv._logs.run_log.FLUSH_SECONDS", math.inf)
        log.scalars(0, {"a": 1})
        assert (tmp_path / "log.jsonl").read_text() == ""
        monkeypatch.setattr("curv._logs.run_log.FLUSH_SECONDS", 0)
        log.scalars(1, {"a": 2})
        assert read_logs.frame(tmp_path)["a"].tolist() == [1, 2]


def test_an_unclosed_log_is_written_once_at_exit(tmp_path):
    script = "import curv, os, sys; log = curv.RunLog(sys.argv[1]); log.scalars(7, {'a': 1})"
    script += "; os.fork() and os.wait()"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert series(tmp_path, "a") == [(7, 1)]
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 1


def test_a_killed_log_of_version_1_loads_and_resumes(tmp_path):
    shutil.copy(FIXTURES / "log-v1.jsonl", tmp_path / "log.jsonl")
    with open(tmp_path / "log.jsonl", "a") as file:
        file.write('{"version":1,"step":2,"lo')
    before = read_logs.frame(tmp_path)
    assert before["loss"].to_dict() == {0: 2.5, 1: math.inf}
    assert before["fc=weight/hess"][0] == {
        "rank": [1, 2, 3, 4, 5],
        "value": [1, 1 / 4, 1 / 9, 1 / 16, 1 / 25],
    }
    assert before["total/method"][0] == "block-diagonal-sampled"
    for step in (2, 3):
        with curv.RunLog(tmp_path) as log:
            log.scalars(step, {"loss": step})
    assert read_logs.frame(tmp_path)["loss"].to_dict() == {0: 2.5, 1: math.inf, 2: 2, 3: 3}
    assert series(tmp_path, "loss") == [(2, 2), (3, 3)]


def test_a_report_gives_scalars_histograms_pictures_and_guides(tmp_path):
    with curv.RunLog(tmp_path) as log:
        log.report(5, sample_reports.report())
        log.report(6, sample_reports.report())
    events = read_logs.events(tmp_path)
    assert series(tmp_path, "fc_bias/H_l2") == [(5, 2), (6, 2)]
    histogram = events.Histograms("total/hess")[0].histogram_value
    counts, _ = np.histogram(np.log10(100 / np.arange(1, 6) ** 2), histogram.bucket_limit)
    assert histogram.bucket == [0, *counts] and histogram.num == counts.sum() == 5
    assert (histogram.min, histogram.max) == pytest.approx((math.log10(4), 2), abs=0.011)
    assert events.Histograms("total/sigma")[0].histogram_value.num == 1
    first, second = events.Images("fc_weight/spectra")
    assert first.encoded_image_string == second.encoded_image_string
    assert Image.open(io.BytesIO(first.encoded_image_string)).size == (first.width, first.height)
    (glossary,) = events.Tensors("glossary/text_summary")
    assert b"sharpness" in glossary.tensor_proto.string_val[0]
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    assert [(group.closed, len(group.chart)) for group in layout.category] == [
        (False, 1),
        (True, 3),
        (True, 6),
        (True, 3),
    ]
    charts = [chart.multiline.tag[0] for chart in layout.category[1].chart]
    matched = [[tag for tag in events.Tags()["scalars"] if re.match(pattern, tag)] for pattern in charts]
    assert matched == [["total/H_l2"], ["fc_weight/H_l2"], ["fc_bias/H_l2"]]
    assert read_logs.frame(tmp_path)["total/reasons"][5] == {"rho": "Σ lies outside <H>"}


def test_the_summary_repeats_the_main_tags_and_every_card_is_described(tmp_path):
    with curv.RunLog(tmp_path) as log:
        for step in range(3):
            log.scalars(step, {"train/loss": 3 - step, "fc/update_ratio": 1, "mine": 7})
        log.report(3, sample_reports.report())
    assert series(tmp_path, "0__summary/1_loss") == series(tmp_path, "train/loss") == [(0, 3), (1, 2), (2, 1)]
    assert series(tmp_path, "0__summary/2_sharpness_H_l2") == [(3, 100)]
    described = read_logs.events(tmp_path).summary_metadata
    assert [tag for tag in read_logs.cards(tmp_path) if tag not in described] == ["mine"]
    assert described["0__summary/1_loss"].summary_description == "the loss that was backpropagated"
    assert described["fc_bias/hess"].display_name == "fc_bias/hess, log10 of the eigenvalues"


@pytest.mark.parametrize(
    ("tags", "variable"), [(["fc_bias/s*", "*=weight/rho"], "*"), (None, "fc_bias/s*, *=weight/rho")]
)
def test_fewer_tags_can_be_chosen_and_the_jsonl_log_keeps_all(tmp_path, monkeypatch, tags, variable):
    monkeypatch.setenv("CURV_TAGS", variable)
    with curv.RunLog(tmp_path, tags=tags) as log:
        log.scalars(0, {"train/loss": 1, "mine": 2})
        log.report(0, sample_reports.report())
    chosen = {"fc_bias/sigma_l2", "fc_bias/sigma", "fc_bias/spectra", "fc_weight/rho"}
    summarised = {"train/loss", "total/H_l2", "total/hess", "total/spectra"}
    assert {tag for tag in read_logs.cards(tmp_path) if not tag.startswith("0__summary/")} == chosen | summarised
    assert read_logs.frame(tmp_path).loc[0, ["mine", "fc=weight/H_l2"]].tolist() == [2, 1]
    with pytest.raises(curv.CurvError, match="globs"):
        curv.RunLog(tmp_path, tags=3)


@pytest.mark.parametrize("tags", [2, 2000], ids=["buffered", "written at once"])
def test_both_logs_go_on_after_the_disk_was_full(tmp_path, tags):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with curv.RunLog(tmp_path) as log:
        log.scalars(0, {"a": 0})
        log.flush()
        log.scalars(1, {"a": 1, "train/loss": 1} | {f"tag{i}": i for i in range(tags)})
        # Both files get a few more bytes, and then no room.
        resource.setrlimit(resource.RLIMIT_FSIZE, (max(f.stat().st_size for f in tmp_path.iterdir()) + 20, usual[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                log.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        log.scalars(2, {"a": 2, "train/loss": 2})
    assert series(tmp_path, "a") == [(0, 0), (2, 2)]
    assert "train/loss" in read_logs.events(tmp_path).summary_metadata
    assert read_logs.frame(tmp_path)["a"].to_dict() == {0: 0, 2: 2}


def test_pictures_keep_their_axes_until_a_spectrum_outgrows_them(tmp_path):
    with curv.RunLog(tmp_path) as log:
        for step, top in enumerate([1.0, 9e5, 0.0, 1e9, 1e-20]):
            log.report(step, curv.Report({}, block(top), 1, None))
    events = read_logs.events(tmp_path).Images("total/spectra")
    pictures = [np.asarray(Image.open(io.BytesIO(event.encoded_image_string)).convert("RGB")) for event in events]
    margins = [picture[:, :50].tobytes() for picture in pictures]
    assert margins[0] == margins[1] == margins[2] != margins[3] != margins[4]
    curve_rows = [np.nonzero((picture[:, 90:] == (0x00, 0x72, 0xB2)).all(-1))[0] for picture in pictures]
    assert [len(rows) > 0 for rows in curve_rows] == [True, True, False, True, True]
    assert curve_rows[1].mean() < curve_rows[0].mean()


def test_awkward_names_stay_distinct(tmp_path):
    with curv.RunLog(tmp_path) as log:
        log.report(0, sample_reports.report(AWKWARD_NAMES))
    expected = [*range(1, len(AWKWARD_NAMES) + 1), 100]
    events = read_logs.events(tmp_path)
    tops = {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"] if tag.endswith("/H_l2")}
    assert list(tops.values()) == expected and tops["<b>x</b>_weight/H_l2"] == 6
    assert len(events.Tags()["images"]) == len(expected) + 1  # the total's is also in the summary
    assert read_logs.frame(tmp_path).filter(like="/H_l2").loc[0].tolist() == expected


def test_the_glossary_covers_every_statistic():
    report = curv.analyze(torch.nn.Linear(3, 2), (torch.randn(5, 3), torch.randn(5, 2)), torch.nn.MSELoss())
    assert {name for group in GLOSSARY.values() for name in group} == set(report["weight"])


def test_bad_calls_are_refused_and_lose_nothing(tmp_path):
    with curv.RunLog(tmp_path) as log:
        log.scalars(0, {"a": 1})
        for step, values in [
            (0.5, {}),
            (1, {"step": 1}),
            (1, {2: 1}),
            (1, {"a": torch.ones(2)}),
            (1, {"a": None}),
        ]:
            with pytest.raises(curv.CurvError, match=r"integer|tag|one number"):
                log.scalars(step, values)
        with pytest.raises(curv.CurvError, match="not a Block"):
            log.report(1, sample_reports.report().total)
    assert series(tmp_path, "a") == [(0, 1)]
    log.close()
    with pytest.raises(curv.CurvError, match="closed"):
        log.scalars(1, {"a": 1})
    with pytest.raises(curv.CurvError, match="cannot write logs"):
        curv.RunLog(tmp_path / "log.jsonl")
