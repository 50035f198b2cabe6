import json
import subprocess
import sys
from pathlib import Path

import findings
import pytest
from findings import BUGS, Case, cases, read_outcome, summary

from curv._checks.registry import CHECKS

SETS = [folder for folder in sorted(BUGS.glob("[a-z]*")) if folder.is_dir()]


def outcome_of(folder, case, *runs, failure=None):
    runs = [{"findings": [{"check": check} for check in run]} for run in runs]
    (folder / "verdict.json").write_text(json.dumps({"failure": failure, "runs": runs}))
    return read_outcome(case, folder)


@pytest.mark.parametrize("folder", SETS, ids=lambda folder: folder.name)
def test_each_check_has_a_buggy_and_a_fixed_run(folder):
    every = cases(folder, ["*"])
    assert {case.bug for case in every} >= set(CHECKS)
    assert {case.script for case in every if case.bug} == {case.script for case in every if case.is_fixed}


def test_a_pattern_picks_a_pair_or_one_of_its_runs():
    assert [case.name for case in cases(BUGS / "dev", ["bad_init"])] == ["bad_init", "bad_init.fixed"]
    assert [case.name for case in cases(BUGS / "dev", ["bad_init.fixed"])] == ["bad_init.fixed"]


def test_the_summary_counts_each_kind_of_outcome(tmp_path):
    buggy, fixed, healthy = Case(Path("bad_init.py")), Case(Path("bad_init.py"), True), Case(Path("healthy_gan.py"))
    outcomes = [
        read_outcome(buggy, tmp_path),
        outcome_of(tmp_path, buggy, ["bad-init", "blow-up"]),
        outcome_of(tmp_path, buggy, ["blow-up", "bad-init"]),
        outcome_of(tmp_path, buggy, []),
        outcome_of(tmp_path, fixed, ["bad-init"]),
        outcome_of(tmp_path, healthy, [], ["blow-up"]),
        outcome_of(tmp_path, healthy, []),
        outcome_of(tmp_path, healthy, [], failure="raised ValueError"),
    ]
    assert [each.grade for each in outcomes] == [
        *("failed", "named first", "wrong cause first", "missed"),
        *("false alarm", "false alarm", "quiet", "failed"),
    ]
    assert summary(outcomes).splitlines()[2:] == [
        "| Bugs named | 2 of 4 | 50% |",
        "| Bugs named first | 1 of 4 | 25% |",
        "| Wrong causes named first | 1 of 4 | 25% |",
        "| Healthy runs alarmed | 2 of 4 | 50% |",
        "| Runs that failed | 2 of 8 | 25% |",
    ]


def test_a_pair_is_run_and_scored_and_not_run_again(tmp_path):
    command = [sys.executable, findings.__file__, "run", "dev", "weights_never_change", "--keep", tmp_path]
    first = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "| Bugs named | 1 of 1 |" in first and "| Healthy runs alarmed | 0 of 1 |" in first
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == first
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == written
