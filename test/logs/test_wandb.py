"""wandb, offline, read back from its files."""

import subprocess
import sys

import pytest
import read_logs
import sample_reports
import wandb
from matplotlib.figure import Figure
from sample_reports import AWKWARD_NAMES

import curv


@pytest.fixture
def users_folder(tmp_path):
    yield tmp_path / "user"
    wandb.finish()


def column(folder, key, step="curv/step"):
    return {row[step]: row[key] for row in read_logs.wandb_rows(folder) if key in row}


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


@pytest.mark.parametrize("call", ["wandb.init", "wandb.sdk.wandb_run.Run.log", "wandb.sdk.wandb_run.Run.finish"])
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
    assert read_logs.frame(tmp_path)["a"].to_dict() == {0: 0, 1: 1}
    monkeypatch.undo()
    wandb.teardown()  # ends the run that could not be finished


@pytest.mark.parametrize("numbered", [True, False], ids=["step=", "wandb's own steps"])
def test_charts_go_into_the_users_run_which_keeps_its_rows_and_steps(tmp_path, users_folder, monkeypatch, numbered):
    monkeypatch.setattr(wandb.setup().settings, "run_id", "swept")  # what WANDB_RUN_ID sets
    first, second = (curv.RunLog(tmp_path / name, wandb_project="p") for name in ("actor", "critic"))
    run = wandb.init(dir=users_folder)
    with first, second:
        for step in range(4):
            first.scalars(step, {"train/loss": 10 + step})
            first.scalars(step, {"other": 20 + step})
            second.scalars(step, {"train/loss": 30 + step})
            wandb.log({"train/loss": step}, **({"step": step, "commit": True} if numbered else {}))
    assert wandb.run is run
    wandb.log({"train/loss": 4})
    wandb.finish()
    assert column(users_folder, "train/loss", "_step") == {step: step for step in range(5)}
    assert column(users_folder, "curv/train/loss") == {step: 10 + step for step in range(4)}
    assert column(users_folder, "curv/other") == {step: 20 + step for step in range(4)}
    assert column(users_folder, "curv_critic/train/loss", "curv_critic/step") == {step: 30 + step for step in range(4)}
    assert not (tmp_path / "actor" / "wandb").exists()


def test_a_later_init_starts_the_users_own_run_and_the_charts_follow(tmp_path, users_folder):
    with curv.RunLog(tmp_path / "log", wandb_project="curv's") as log:
        log.scalars(0, {"a": 0})
        run = wandb.init(project="mine", dir=users_folder, config={"rate": 3})
        assert wandb.run is run and (run.project, run.config["rate"]) == ("mine", 3)
        log.scalars(1, {"a": 1})
        wandb.log({"b": 1})
        assert wandb.init(dir=tmp_path) is run  # as without curv
        wandb.finish()
        log.scalars(2, {"a": 2})
    assert column(tmp_path / "log", "a", "step") == {0: 0}
    assert column(users_folder, "curv/a") == {1: 1}


def test_two_logs_with_one_run_id_both_log(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb.setup().settings, "run_id", "given")
    with (
        curv.RunLog(tmp_path / "a", wandb_project="p") as first,
        curv.RunLog(tmp_path / "b", wandb_project="p") as second,
    ):
        first.scalars(0, {"x": 1})
        second.scalars(0, {"x": 2})
    assert [column(tmp_path / name, "x", "step") for name in "ab"] == [{0: 1}, {0: 2}]
    assert len(list(tmp_path.glob("a/wandb/offline-run-*-given"))) == 1


def test_an_unclosed_log_loses_no_row_even_in_a_run_where_the_user_logs_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # the script starts its own, which ends with it
    script = """if True:
        import curv, wandb
        log = curv.RunLog("log", wandb_project="p")
        log.scalars(0, {"a": 0})
        wandb.init(dir="user")
        for step in (1, 2, 3):
            log.scalars(step, {"a": step})
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "wandb failed" not in done.stderr
    assert column(tmp_path / "log", "a", "step") == {0: 0}
    assert column(tmp_path / "user", "curv/a") == {1: 1, 2: 2, 3: 3}
