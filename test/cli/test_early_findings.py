"""Certain findings are told while the log grows: once, as the verdict has them, and without reading it all again."""

import math

import pytest

from curv._checks import verdict
from curv._cli import early_findings
from curv._cli.early_findings import EarlyFindings
from curv._cli.printout import early_printout
from curv._logs.jsonl import encode


def append(folder, steps, is_lost=False, **details):
    with (folder / "log.jsonl").open("ab") as file:
        for step in steps:
            tags = {"train/loss": math.nan if is_lost else 1 + 1 / (1 + step), "train/learning_rate": 0.1}
            tags |= {"head/weight_scale": math.nan} if is_lost and step == steps[0] else {}
            file.write(encode(step, 0.0, tags, details if step == steps[0] else {}))


@pytest.fixture
def read_lines(monkeypatch):
    """The lengths of the logs that the checks have been given."""
    lengths, read = [], verdict.read_history
    monkeypatch.setattr(early_findings, "_FREE_SECONDS", math.inf)
    monkeypatch.setattr(
        verdict, "read_history", lambda path: lengths.append(path.read_bytes().count(b"\n")) or read(path)
    )
    return lengths


def test_a_certain_finding_is_told_once_and_only_then_is_the_whole_log_read(tmp_path, read_lines):
    early = EarlyFindings()
    for start in range(0, 6000, 2000):
        append(tmp_path, range(start, start + 2000))
        assert not list(early.new(tmp_path)) and not list(early.new(tmp_path))
    assert read_lines == [600] * 3
    append(tmp_path, range(6000, 7000), is_lost=True)
    ((run, finding),) = early.new(tmp_path)
    assert (finding.check, finding.step) == ("blow-up", 5999) and "[blow-up]" in early_printout(run, finding)
    append(tmp_path, range(7000, 20_000), is_lost=True)
    assert not list(early.new(tmp_path)) and [length for length in read_lines if length > 700] == [7000]


def test_an_ignored_check_is_not_told(tmp_path, read_lines):
    append(tmp_path, range(100), **{"curv/start": {"ignored": ["blow-up"]}})
    append(tmp_path, range(100, 200), is_lost=True)
    assert not list(EarlyFindings().new(tmp_path)) and read_lines
