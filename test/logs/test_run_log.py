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
from matplotlib.figure import Figure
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
    assert events.Histograms("total/sigma")[0].histogram_value.num == 1
    first, second = events.Images("fc_weight/spectra")
    assert first.encoded_image_string == second.encoded_image_string
    assert Image.open(io.BytesIO(first.encoded_image_string)).size == (first.width, first.height)
    (glossary,) = events.Tensors("glossary/text_summary")
    assert b"sharpness" in glossary.tensor_proto.string_val[0]
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    charts = [chart.multiline.tag[0] for chart in layout.category[0].chart[:3]]
    matched = [[tag for tag in events.Tags()["scalars"] if re.match(pattern, tag)] for pattern in charts]
    assert matched == [["total/H_l2"], ["fc_weight/H_l2"], ["fc_bias/H_l2"]]
    assert read_logs.frame(tmp_path)["total/reasons"][5] == {"rho": "Σ lies outside <H>"}


def test_pictures_keep_their_axes_until_a_spectrum_outgrows_them(tmp_path):
    with curv.RunLog(tmp_path) as log:
        for step, top in enumerate([1.0, 100.0, 0.0, 1e9, 1e-20]):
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
    assert len(events.Tags()["images"]) == len(expected)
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


def test_wandb_gets_everything_offline(tmp_path):
    with curv.RunLog(tmp_path / "my run", wandb_project="trial") as log:
        log.scalars(9, {"loss": 1.0})
        log.report(2, sample_reports.report(AWKWARD_NAMES[:6]))
        log.figure(2, "sketch", Figure(figsize=(2, 1), dpi=50))
    (run,) = (record.run for record in read_logs.wandb_records(tmp_path / "my run") if record.HasField("run"))
    assert (run.project, run.display_name) == ("trial", "my run")
    scalars, report, figure = read_logs.wandb_rows(tmp_path / "my run")
    assert (scalars["step"], scalars["loss"], report["step"], report["a b=weight/H_l2"]) == (9, 1, 2, 1)
    assert sum(report["total/hess.values"]) == 5
    assert (report["<b>x</b>=weight/spectra.format"], figure["sketch.width"]) == ("png", 100)
    assert read_logs.events(tmp_path / "my run").Images("sketch")[0].height == 50


@pytest.mark.parametrize("call", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_a_wandb_failure_is_one_warning(tmp_path, monkeypatch, call):
    monkeypatch.setattr(call, lambda *args, **options: 1 / 0)
    with (
        pytest.warns(UserWarning, match="wandb failed") as caught,
        curv.RunLog(tmp_path, wandb_project="p") as log,
    ):
        for step in (0, 1):
            log.scalars(step, {"a": step})
            log.flush()
    assert sum("wandb failed" in str(warning.message) for warning in caught) == 1
    assert series(tmp_path, "a") == [(0, 0), (1, 1)]
