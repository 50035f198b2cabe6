import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import curv
from curv._logs.history import read_history

FIXTURE = Path(__file__).parents[1] / "fixtures" / "log-v1.jsonl"


def line(step, **values):
    return json.dumps({"version": 1, "step": step, "wall_time": 10.0 + step} | values) + "\n"


def read(folder, *lines):
    (folder / "log.jsonl").write_text("".join(lines))
    return read_history(folder)


def plain(history):
    return {tag: dict(zip(steps.tolist(), values.tolist(), strict=True)) for tag, (steps, values) in history.items()}


def test_a_log_of_version_1_opens():
    history = read_history(FIXTURE)
    assert plain(history)["loss"] == {0: 2.5, 1: math.inf}
    assert np.isnan(history["total/rho"].values).all()
    assert list(history.by_prefix("H_l2")) == ["fc=weight", "fc=bias", "total"]
    assert history.details["fc=bias/sigma"] == {"rank": [1], "value": [2 / 3]}
    assert (history.details_by_step["fc=bias/method"], history.damaged_lines) == ({0: "exact"}, [])


def test_half_a_last_line_is_normal_and_a_broken_middle_one_is_counted(tmp_path):
    history = read(tmp_path, line(0, a=1), "\0\0\n", "[1]\n", "\n", line(1, a=2), line(2, a=3)[:-4])
    assert (plain(history), history.damaged_lines) == ({"a": {0: 1, 1: 2}}, [2, 3])
    assert not read(tmp_path, line(0, a=1)[:9])


def test_odd_lines_among_thousands_of_equal_keys_keep_their_numbers(tmp_path):
    lines = [line(step, a=step) for step in range(4000)]
    lines[1500], lines[2500], lines[3500] = line(1500, a=None), line(2500, a=True), '{"a": 1}\n'
    history = read(tmp_path, *lines)
    steps = np.delete(np.arange(4000), [2500, 3500])
    np.testing.assert_array_equal(history["a"], [steps, np.where(steps == 1500, np.nan, steps)])
    assert (history.details_by_step, history.damaged_lines) == ({"a": {2500: True}}, [3501])
    with pytest.raises(curv.CurvError, match="upgrade"):
        read(tmp_path, line(0, a=1), line(1, a=1, version=2))


@pytest.mark.parametrize(("start", "end"), [("", "\r"), ("", "\r\n"), ("\ufeff", "\n")])
def test_other_line_ends_and_a_byte_order_mark(tmp_path, start, end):
    (tmp_path / "log.jsonl").write_bytes((start + line(0, a=1) + line(1, a=2)).replace("\n", end).encode())
    history = read_history(tmp_path)
    assert (plain(history), history.damaged_lines) == ({"a": {0: 1, 1: 2}}, [])


def test_a_restart_drops_the_values_logged_after_its_step(tmp_path):
    first = [line(0, loss=5), line(1, loss=4, rare=1), line(2, loss=9), line(3, loss=None, rare=7, fault=1)]
    history = read(tmp_path, *first, line(2, loss=3), line(3, loss=2))
    assert plain(history) == {"loss": {0: 5, 1: 4, 2: 3, 3: 2}, "rare": {1: 1}}
    assert history.restarts == [2]


def test_details_are_kept_for_each_step_until_a_restart_drops_them(tmp_path):
    first = [line(step, loss=1, note=[step], flag=True) for step in range(4)]
    history = read(tmp_path, *first, line(1, loss=2, note=["again"]))
    assert history.details_by_step == {"note": {0: [0], 1: ["again"]}, "flag": {0: True, 1: True}}
    assert (list(history), history.details["note"]) == (["loss"], ["again"])


def test_values_written_late_are_not_a_restart(tmp_path):
    losses = [line(step, loss=step) for step in range(4)]
    history = read(tmp_path, *losses, line(3, ratio=3), line(1, ratio=1), line(3, ratio=4))
    assert plain(history) == {"loss": {0: 0, 1: 1, 2: 2, 3: 3}, "ratio": {1: 1, 3: 4}}


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 6), st.sets(st.sampled_from("ab"))), max_size=12))
def test_the_history_equals_replaying_the_lines(tmp_path_factory, calls):
    expected, previous = {}, -1
    for value, (step, tags) in enumerate(calls):
        if step < previous:
            expected = {tag: {s: v for s, v in seen.items() if s <= step} for tag, seen in expected.items()}
        for tag in ("loss", *tags):
            expected.setdefault(tag, {})[step] = value
        previous = step
    lines = [line(step, **dict.fromkeys(["loss", *tags], value)) for value, (step, tags) in enumerate(calls)]
    history = read(tmp_path_factory.mktemp("log"), *lines)
    assert plain(history) == {tag: seen for tag, seen in expected.items() if seen}
    assert all((np.diff(steps) > 0).all() for steps, _ in history.values())


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "cannot read"), ('{"version": 2}\n', "upgrade"), ("step,loss\n", "not a curv log")]
)
def test_a_file_that_is_not_a_log_is_refused(tmp_path, content, cause):
    if content:
        (tmp_path / "log.jsonl").write_text(content)
    with pytest.raises(curv.CurvError, match=cause):
        read_history(tmp_path)
