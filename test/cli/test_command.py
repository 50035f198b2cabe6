"""The command, as a shell sees it."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from read_logs import events

import curv
from curv._cli.main import main
from curv._logs.history import read_history
from curv._record.settings import RunSettings

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(curv.__file__).parents[1]), "PYTHONUNBUFFERED": ""}
NOTHING = "curv saw no backward() and no optimizer's step, so there is nothing to report.\n"
ECHO = """
import atexit, os, signal, sys, threading, helper
print(sorted(globals()), __name__, __file__, __package__, type(__loader__), sys.argv, sys.path[0], input())
print({"torch", "numpy"} & sys.modules.keys(), signal.getsignal(signal.SIGTERM), threading.active_count())
atexit.register(lambda: print("last", file=sys.stderr))
try:
    os.wait()
except ChildProcessError:
    print("no child")
"""
# By hand, since a torch.optim optimizer takes a second to import the compiler.
TRAIN = """
import os, signal, sys, time, torch
def train(steps, nan_at=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    for step in range(steps):
        loss = model(torch.randn(4, 2) * (float("nan") if step == nan_at else 1)).square().mean()
        model.zero_grad()
        loss.backward()
        for value in model.parameters():
            value.data -= 0.1 * value.grad
    return model
"""


def start(folder, *arguments, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, *arguments], cwd=folder, text=True, env=ENVIRONMENT, **pipes | options)


def python(folder, *arguments, **options):
    """The exit status, the output and the errors."""
    process = start(folder, *arguments, **options)
    output, errors = process.communicate("typed\n", timeout=200)
    return process.returncode, output, errors


def curv_run(folder, source, **options):
    (folder / "train.py").write_text(source)
    return python(folder, "-m", "curv", "run", "--logdir", "log", "train.py", **options)


def verdict_in(folder):
    return json.loads((folder / "log" / "verdict.json").read_text())


@pytest.mark.parametrize(
    ("target", "ending"), [(["own/echo.py"], "1 / 0"), (["-m", "echo"], "sys.exit(7)"), (["own"], "raise OSError")]
)
def test_arguments_streams_and_status_pass_through(tmp_path, target, ending):
    folder = tmp_path if "-m" in target else tmp_path / "own"
    folder.mkdir(exist_ok=True)
    (folder / "helper.py").touch()
    for name in ("echo.py", "__main__.py"):
        (folder / name).write_text(ECHO + ending)
    words = [*target, "--logdir", "x", "-m", "--", "--help", "a b"]
    (status, output, errors), wrapped = python(tmp_path, *words), python(tmp_path, "-m", "curv", "run", *words)
    assert wrapped == (status, output, errors + NOTHING)
    assert "typed" in output and not (tmp_path / "runs").exists()


UNCHANGED = """
import os
os.environ["OMP_NUM_THREADS"] = "2"
import collections, multiprocessing, sys, torch
Item = collections.namedtuple("Item", "x")
class Data(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return Item(torch.full((2,), float(index)))
if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for method in ("spawn", "fork"):
        for item in torch.utils.data.DataLoader(Data(), 2, num_workers=1, multiprocessing_context=method):
            model(item.x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for _ in range(20):
        child = multiprocessing.get_context("fork").Process(target=__import__("time").sleep, args=(9,))
        child.start(), child.terminate(), child.join()
    print(torch.get_num_threads(), model.weight.tolist(), child.exitcode, {"scipy", "tensorboard"} & sys.modules.keys())
    loss = model(item.x).sum()
    loss.backward()
    loss.backward()
"""


def test_a_script_with_workers_that_ends_in_an_error_of_torchs(tmp_path):
    status, output, errors = curv_run(tmp_path, UNCHANGED)
    plain = python(tmp_path, "train.py")
    assert (status, output) == plain[:2] and errors.startswith(plain[2] + "curv: 4 steps of SGD on Linear.")
    assert "The script raised RuntimeError." in errors and "No fault" not in errors
    assert "None of curv" not in (tmp_path / "log" / "report.html").read_text(encoding="utf-8")


def test_ctrl_c_still_gives_the_verdict_the_page_and_the_events(tmp_path, capsys):
    ending = 'model = train(5); os.chdir(".."); signal.signal(2, signal.default_int_handler); signal.raise_signal(2)'
    (tmp_path / "train.py").write_text(TRAIN + ending)
    status, _, errors = python(tmp_path, "-m", "curv", "run", "train.py")
    assert status == -signal.SIGINT and "KeyboardInterrupt\ncurv: 5 steps of updates by hand on Linear." in errors
    (page,) = tmp_path.glob("runs/curv/train-*/report.html")
    assert errors.endswith(f"Report: {page}\n")
    shown = [each.value for each in events(page.parent).Scalars("train/loss")]
    assert shown == pytest.approx(read_history(page.parent)["train/loss"].values)
    page.unlink()
    main(["report", str(page.parent)])
    assert capsys.readouterr().out == f"{page}\n" and "was interrupted" in page.read_text(encoding="utf-8")


def test_the_verdict_file_of_a_loop_that_stops_at_a_nan(tmp_path):
    ending = 'model = train(30)\noutputs = {"loss": model(torch.full((2,), torch.nan)).sum()}'
    assert curv_run(tmp_path, TRAIN + ending)[0] == 0
    verdict = verdict_in(tmp_path)
    (run,) = verdict["runs"]
    assert (verdict["format"], verdict["version"], run["steps"], run["rate_factor"]) == ("curv-verdict", 1, 30, None)
    assert [(each["check"], each["step"], each["layer"]) for each in run["findings"]] == [("bad-example", 30, None)]
    assert {"source", "title", "evidence", "advice"} <= run["findings"][0].keys()
    assert run["not_checked"]["future-leak"] == "needs curv check"
    assert sorted(path.name.split(".")[0] for path in (tmp_path / "log").iterdir()) == [
        *("events", "log", "report", "verdict")
    ]


@pytest.mark.parametrize("waiting", ["time.sleep(100)", "sum(range(10**14))"])  # the second never lets go of the GIL
def test_sigterm_ends_the_process_once_the_verdict_is_written(tmp_path, waiting):
    (tmp_path / "train.py").write_text(TRAIN + f'model = train(300, nan_at=299); print("ready", flush=True); {waiting}')
    with start(tmp_path, "-m", "curv", "run", "--logdir", "log", "train.py") as process:
        assert process.stdout.readline() == "ready\n"
        time.sleep(0.1)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    (run,) = verdict_in(tmp_path)["runs"]
    assert (run["steps"], run["findings"][0]["step"]) == (300, 299) and "SIGTERM" in verdict_in(tmp_path)["failure"]


def test_the_scripts_own_handler_of_sigterm_wins(tmp_path):
    ending = 'signal.signal(15, lambda *_: print("saved")); train(20); signal.raise_signal(15); print("went on")'
    status, output, errors = curv_run(tmp_path, TRAIN + ending)
    assert (status, output) == (0, "saved\nwent on\n") and "No fault found" in errors


def test_a_handler_that_raises_sigterm_again_still_waits_for_the_verdict(tmp_path):
    handler = "lambda *_: signal.signal(15, signal.SIG_DFL) and os.kill(os.getpid(), 15)"
    (tmp_path / "train.py").write_text(TRAIN + f"signal.signal(15, {handler}); train(20); signal.raise_signal(15)")
    with start(tmp_path, "-m", "curv", "run", "--logdir", "log", "train.py") as process:
        assert process.wait(60) == -signal.SIGTERM and "SIGTERM" in verdict_in(tmp_path)["failure"]


def test_a_killed_script_gets_a_verdict_that_claims_no_health(tmp_path):
    status, _, errors = curv_run(tmp_path, TRAIN + "model = train(20); os.kill(os.getpid(), 9)")
    assert status == -9 and "20 steps" in errors and "was killed" in errors and "No fault" not in errors
    main(["report", str(tmp_path / "log")])
    page = (tmp_path / "log" / "report.html").read_text(encoding="utf-8")
    assert "cut short" in page and "None of curv" not in page


def test_a_full_disk_stops_the_log_and_nothing_else(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    (tmp_path / "log").mkdir()
    (tmp_path / "log" / "report.html").write_text("a good page")
    status, output, errors = curv_run(tmp_path, TRAIN + 'train(1000); print("done")', preexec_fn=limit)
    assert (status, output) == (0, "done\n") and "cut short" in errors and "No fault" not in errors
    assert (tmp_path / "log" / "report.html").read_text() == "a good page" and "No report" in errors


def test_children_and_threads_are_recorded(tmp_path):
    ending = """
def work(index, steps): train(steps)
if __name__ == "__main__":
    import threading
    torch.multiprocessing.start_processes(work, (6,), start_method="fork")
    torch.multiprocessing.spawn(work, (7,))
    threading.Thread(target=lambda: time.sleep(0.5) or train(8)).start()
"""
    assert "No fault found" in curv_run(tmp_path, TRAIN + ending)[2]
    assert [(run["steps"], run["complete"]) for run in verdict_in(tmp_path)["runs"]] == [(n, True) for n in (6, 7, 8)]


@pytest.mark.parametrize("idle", [False, True])
def test_torchrun_gives_one_verdict(tmp_path, idle):
    ending = (
        f'rank = int(os.environ["RANK"]); time.sleep(rank); train(0 if rank and {idle} else 20, 9 if rank else None)'
    )
    (tmp_path / "train.py").write_text(TRAIN + ending)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    status, _, errors = python(tmp_path, *launch, "-m", "curv", "run", "train.py")
    (folder,) = (tmp_path / "runs" / "curv").iterdir()
    verdict = json.loads((folder / "verdict.json").read_text())
    (run,) = verdict["runs"]
    assert status == 0 and errors.count("curv: 20 steps") == 1 and "No fault" not in errors
    if idle:
        assert verdict["missing_ranks"] == [1] and "The log of rank 1 is missing." in errors
    else:
        assert [(each["rank"], each["step"]) for each in run["findings"]] == [(1, 9)] and run["ranks"] == [0, 1]


def test_a_folder_that_another_launch_has_is_not_written_to(tmp_path):
    curv.RunLog(tmp_path).close()
    first, second = (RunSettings.of("train", tmp_path, None, 0) for _ in range(2))
    assert [each.claim().name for each in (first, second, first)] == ["run-2", "run-3", "run-2"]
    ranks = [RunSettings(str(tmp_path), "same", rank, 2) for rank in (0, 1, 1, 0)]
    assert [each.claim(as_rank=True).name for each in ranks] == ["run-4", "run-4", "run-5", "run-5"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "name the script"),
        (["run", "python", "train.py"], "Leave out `python`"),
        (["run", "--time-share", "5", "train.py"], "0.05 or 5%"),
        (["run", "--ignore", "blowup", __file__], "no check 'blowup'. Did you mean blow-up?"),
        (["check", "--steps", "0", __file__], "above 0"),
        (["check", "--seconds", "nan", __file__], "above 0"),
        (["check", "--logdir", f"{__file__}/log", __file__], "cannot make the log folder"),
        (["report", "nowhere"], "does not exist"),
    ],
)
def test_mistakes_get_a_clear_error(words, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code and message in capsys.readouterr().err + str(stop.value.code)
