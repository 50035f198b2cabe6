import dataclasses
import json
import math
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from hypothesis import given
from hypothesis import strategies as st

import curv
from curv._stats.estimate import undefined
from curv._tune.fit import fitted, lowest_point

FIXTURE = Path(__file__).parents[1] / "fixtures" / "tuning-v1.json"


@given(st.floats(4, 200), st.floats(1, 1000))
def test_the_fit_finds_the_critical_size(critical, fewest):
    estimate = fitted({size: fewest * (1 + critical / size) for size in (4, 16, 64, 256)})
    assert estimate.value == pytest.approx(critical, rel=0.01)
    assert estimate.low < critical < estimate.high < math.inf


def test_sizes_that_all_scale_perfectly_give_a_lower_bound():
    estimate = fitted({4: 400, 16: 100, 64: 25})
    assert not estimate.resolved
    assert estimate.low > 64


@given(st.sampled_from([-1, 0, 1]), st.floats(-0.25, 0.49), st.sampled_from([1, 2]))
def test_the_lowest_point_of_a_parabola_is_found(nearest, offset, stride):
    lowest = nearest + offset
    losses = {stride * x: (x - lowest) ** 2 for x in (-1, 0, 1)}
    power, loss = lowest_point(losses, min(losses, key=losses.get))
    assert power == pytest.approx(stride * lowest, abs=1e-9)
    assert -1e-9 <= loss <= min(losses.values()) + 1e-9


def test_the_first_format_opens_and_is_written_again(tmp_path):
    result = curv.load_tuning(FIXTURE)
    saved = json.loads(FIXTURE.read_text())
    assert (result.batch_size, result.critical.value) == (saved["batch_size"], saved["critical"]["value"])
    assert str(result).startswith(f"Use batch size {result.batch_size:,} with learning rate")
    assert result.rate_kind == "averaged"
    assert result.to_pandas().loc[result.batch_size, "learning_rate"] == result.learning_rate
    assert "running average of the weights" in " ".join(str(result).split())
    result.save(tmp_path / "new" / "again.json")
    assert json.loads((tmp_path / "new" / "again.json").read_text())["version"] == 2
    assert curv.load_tuning(tmp_path / "new" / "again.json") == result


def test_the_second_format_opens():
    result = curv.load_tuning(FIXTURE.with_name("tuning-v2.json"))
    assert (result.rate_kind, result.schedule) == ("peak", "constant")
    assert [branch.decayed for branch in result.branches].count(True) == 1
    assert "running average" not in " ".join(str(result).split())


def test_a_result_without_advice_is_saved_shown_and_drawn(tmp_path):
    empty = {"sizes": (), "branches": (), "level": -math.inf, "learning_rate": math.nan}
    full = curv.load_tuning(FIXTURE)
    dataclasses.replace(full, critical=undefined("<why>"), **empty).save(tmp_path / "empty.json")
    result = curv.load_tuning(tmp_path / "empty.json")
    assert result.level == -math.inf
    assert result._repr_html_().startswith("<p>No advice: &lt;why&gt;.")
    assert [len(axes.lines) for axes in result.plot().axes] == [0]
    assert all(axes.lines for axes in full.plot().axes)
    plt.close("all")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text[:100], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "lacks 'decayed'"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "upgrade curv"),
    ],
)
def test_bad_files(tmp_path, edit, words):
    (tmp_path / "bad.json").write_text(edit(FIXTURE.read_text()))
    with pytest.raises(curv.CurvError, match=words):
        curv.load_tuning(tmp_path / "bad.json")
