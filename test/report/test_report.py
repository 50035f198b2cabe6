import io
import json
import math
import pickle
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import sample_reports
import torch
from sample_reports import AWKWARD_NAMES, block

import curv

matplotlib.use("agg")
FIXTURES = Path(__file__).parents[1] / "fixtures"


def contents(report):
    def of(b):
        spectra = {kind: (s.dtype, s.tolist()) for kind, s in b.spectra.items()}
        return (
            [(name, repr(value)) for name, value in b.items()],
            spectra,
            b.method,
            b.reasons,
            b.size,
            b.route,
            b.rough,
        )

    return [(name, of(b)) for name, b in report.items()], of(report.total), report.examples, report.samples


def test_reports_and_blocks_are_read_only_mappings():
    report = sample_reports.report()
    assert list(report) == ["fc.weight", "fc.bias"]
    assert report["fc.bias"]["H_l2"] == 2
    assert contents(pickle.loads(pickle.dumps(report))) == contents(report)
    with pytest.raises(TypeError):
        report.total["H_l2"] = 0


def test_the_table_explains_its_methods_and_nans():
    text = str(sample_reports.report())
    rows = {line.split()[0]: line.split()[1:] for line in text.splitlines() if line}
    assert rows["fc.weight"][:5] == ["kron-sampled", "1,200", "~1", "-", "0.3333"]
    assert rows["total"][:3] == ["block-diagonal-sampled", "1,200", "~100"]
    assert rows["General"][-1] == "fc.bias."
    for phrase in ("Kronecker product", "drawn labels", "(rho): Σ lies outside <H>", "plain SGD only"):
        assert phrase in text
    assert "Σ lies outside <H>" in str(block())


def test_names_stay_text_and_distinct_in_html():
    page = ElementTree.fromstring(sample_reports.report(AWKWARD_NAMES)._repr_html_())
    labels = [cell.text for cell in page.findall("table/tbody/tr/th")]
    assert labels[:11] == AWKWARD_NAMES[:11]
    assert len(set(labels)) == len(AWKWARD_NAMES) + 1
    assert page.find(".//b") is None
    assert "rho" in [cell.text for cell in page.findall("details/table/thead/tr/th")]


@pytest.mark.parametrize("names", [AWKWARD_NAMES[3:5], [f"h.{i}.weight" for i in range(146)] + AWKWARD_NAMES])
def test_plot_draws_every_spectrum(names):
    figure = sample_reports.report(names).plot()
    figure.savefig(io.BytesIO(), dpi=30)
    curves = [line.get_ydata() for axes in figure.axes for line in axes.lines]
    assert {c[0] for c in curves if len(c) == 5} == {*range(1, len(names) + 1), 100}
    assert len(figure.axes) <= 6
    plt.close(figure)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 20])
def test_plot_of_a_model_without_curvature(count):
    figure = curv.Report({str(i): block(0.0) for i in range(count)}, block(0.0), 1, None).plot()
    figure.savefig(io.BytesIO(), dpi=30)
    assert not any(len(line.get_ydata()) for line in figure.axes[0].lines)
    plt.close(figure)


def test_plot_thins_a_long_spectrum_and_keeps_its_ends():
    figure = curv.Report({"w": block(length=500_000)}, block(), 1, None).plot()
    ranks, values = figure.axes[0].lines[0].get_data()
    assert len(ranks) <= 200 and (ranks[0], ranks[-1]) == (1, 500_000)
    np.testing.assert_allclose(values, 2 / ranks**2)
    plt.close(figure)


def test_saving_round_trips_everything(tmp_path):
    report = sample_reports.report(AWKWARD_NAMES)
    report.save(tmp_path / "new folder" / "no suffix")
    assert contents(curv.load_report(str(tmp_path / "new folder" / "no suffix"))) == contents(report)


def test_a_file_of_version_1_opens():
    report = curv.load_report(FIXTURES / "report-v1.npz")
    assert contents(report) == contents(sample_reports.report())
    assert math.isnan(report.total["rho"]) and report.total.spectra["hess"][1] == 25


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    sample_reports.report().save(tmp_path / "r.npz")
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError):
        sample_reports.report(["other"]).save(tmp_path / "r.npz")
    assert list(curv.load_report(tmp_path / "r.npz")) == ["fc.weight", "fc.bias"]
    assert [path.name for path in tmp_path.iterdir()] == ["r.npz"]


def test_saving_to_a_folder_asks_for_a_file_name(tmp_path):
    with pytest.raises(curv.CurvError, match="is a folder"):
        sample_reports.report().save(tmp_path)


def test_a_damaged_file_is_refused_or_loads_unchanged(tmp_path):
    good, path = (FIXTURES / "report-v1.npz").read_bytes(), tmp_path / "r.npz"
    expected, refused = contents(sample_reports.report()), 0
    for at in range(0, len(good), 23):
        for content in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            path.write_bytes(content)
            try:
                assert contents(curv.load_report(path)) == expected
            except curv.CurvError as error:
                assert str(path) in str(error)
                refused += 1
    assert refused > 1.5 * len(good) / 23


def test_other_files_are_refused(tmp_path):
    newer = json.dumps({"format": "curv-report", "version": 2}).encode()
    np.savez(tmp_path / "newer.npz", header=np.frombuffer(newer, np.uint8))
    np.savez(tmp_path / "pickled.npz", header=np.array([{}], dtype=object))
    torch.save({}, tmp_path / "model.pt")
    messages = {
        "newer.npz": "version 2.*upgrade",
        "pickled.npz": "not written by",
        "model.pt": "not written by",
    }
    for name, message in (messages | {"missing.npz": "No such file"}).items():
        with pytest.raises(curv.CurvError, match=message):
            curv.load_report(tmp_path / name)
