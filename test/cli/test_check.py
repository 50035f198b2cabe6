"""`curv check`, as a shell sees it."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

import curv

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(curv.__file__).parents[1]), "PYTHONUNBUFFERED": ""}
# Each process leaves a file if a handler, a `finally` block or an exit function runs. Updates are by hand, since a
# torch.optim optimizer takes a second to import the compiler.
TRAIN = """
import atexit, os, signal, sys, time, torch
def save(*_):
    open(f"saved-{os.getpid()}", "w").close()
def guard(*_):
    open(f"process-{os.getpid()}", "w").close()
    atexit.register(save)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD, signal.SIGHUP):
        signal.signal(number, save)
def train(model, batches, factor=1.0):
    guard()
    try:
        for x in batches:
            model.zero_grad()
            (factor * (model(x) - x[:, :1] - torch.randn(8, 1)).square().mean()).backward()
            for value in model.parameters():
                value.data -= 0.05 * value.grad
    finally:
        save()
class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(8, 2)
torch.manual_seed(int(os.environ.get("RANK", 0)))
"""


def start(folder, source, *options, launcher=()):
    (folder / "train.py").write_text(source)
    command = [sys.executable, *launcher, "-m", "curv", "check", "--logdir", "log", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN
    return subprocess.Popen(command, cwd=folder, text=True, env=ENVIRONMENT, preexec_fn=interruptible, **pipes)


def finish(folder, process, processes=0):
    """The status, the output, the errors and the verdict. No process may be left, or have saved anything."""
    output, errors = process.communicate(timeout=300)
    started = [int(path.name.split("-")[1]) for path in folder.glob("process-*")]
    assert len(started) == processes and not list(folder.glob("saved-*")), errors
    assert not [pid for pid in started if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]
    return process.returncode, output, errors, json.loads((folder / "log" / "verdict.json").read_text())


RANKS = """
def rank(index, factor=1.0, workers=0):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=index, world_size=2)
    torch.manual_seed(index)
    loader = torch.utils.data.DataLoader(Endless(), None, num_workers=workers, worker_init_fn=guard)
    train(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), loader, factor)
"""


def test_it_stops_the_script_its_ranks_and_their_workers_without_their_handlers(tmp_path):
    ending = 'print(sys.argv[1:]); guard(); torch.multiprocessing.start_processes(rank, (1, 1), 2, start_method="fork")'
    options = "--steps", "40", "--ignore", "bad-init", "-m", "train", "--steps", "1"
    status, output, errors, verdict = finish(tmp_path, start(tmp_path, TRAIN + RANKS + ending, *options), processes=5)
    (run,) = verdict["runs"]
    assert (status, verdict["exit_status"], output, run["steps"]) == (0, 0, "['--steps', '1']\n", 40), errors
    assert run["complete"] and {"examples-mix", "ranks-diverge"} <= set(run["clean"]) and "bad-init" not in run["clean"]
    assert (
        errors.startswith("curv: 40 steps")
        and "curv stopped the script" in errors
        and "Clean: " in errors
        and "Ignored: bad-init." in errors
    )
    assert sorted(path.name.split(".")[0] for path in (tmp_path / "log").iterdir()) == [
        *("events", "log", "log", "report", "verdict")
    ]


def test_under_torchrun_the_ranks_stop_at_one_step_when_the_time_is_up(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    source = TRAIN + RANKS + 'rank(int(os.environ["RANK"]), float("nan"))'
    process = start(tmp_path, source, "--seconds", "0.3", "train.py", launcher=launcher)
    status, _, errors, verdict = finish(tmp_path, process, processes=2)
    (run,) = verdict["runs"]
    assert (status, verdict["exit_status"], verdict["failure"]) == (1, 1, None), errors
    assert (run["ranks"], run["complete"]) == ([0, 1], True) and errors.count("curv: ") == 1
    ends = [json.loads(path.read_text().splitlines()[-1])["curv/end"] for path in (tmp_path / "log").glob("log*")]
    assert ends[0] == ends[1] and ends[0]["stopped"]


@pytest.mark.parametrize(
    ("source", "expected", "failure"),
    [
        ("1 / 0", 3, "raised ZeroDivisionError"),
        ("import os; os._exit(1)", 3, "exited with status 1"),
        ("pass", 4, None),
    ],
)
def test_a_script_that_fails_or_never_trains_has_a_status_of_its_own(tmp_path, source, expected, failure):
    status, _, errors, verdict = finish(tmp_path, start(tmp_path, source, "train.py"))
    assert (f"The script {failure}." in errors) == bool(failure)
    assert (status, verdict["exit_status"], verdict["failure"]) == (expected, expected, failure)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_command_runs_no_handler_of_the_scripts(tmp_path, number):
    source = TRAIN.split("def train")[0].replace(", torch", "") + "guard(); print(os.getpid()); time.sleep(100)"
    with start(tmp_path, source, "train.py") as process:
        script = psutil.Process(int(process.stdout.readline()))
        process.send_signal(number)
        process.communicate(timeout=60)  # the script holds the pipes for as long as it lives
    time.sleep(0.1)
    assert not (script.is_running() and script.status() != "zombie") and not list(tmp_path.glob("saved-*"))
    assert process.returncode == (3 if number == signal.SIGINT else -number)
