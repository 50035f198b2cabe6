"""The command, as a shell sees it."""

import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import curv
from curv._cli.main import main

ECHO = "import sys, helper\nprint(__name__, sys.argv[1:], __file__, input())\n"
INTERRUPTED = """
import os, signal, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
os.chdir("..")
for step in range(9):
    model(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 4:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)
"""


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(curv.__file__).parents[1])}
    options = {"capture_output": True, "text": True, "input": "typed\n", "env": environment}
    return subprocess.run([sys.executable, *arguments], cwd=folder, **options)


@pytest.mark.parametrize(("target", "ending"), [(["own/echo.py"], "1 / 0"), (["-m", "echo"], "sys.exit(7)")])
def test_arguments_streams_and_status_pass_through(tmp_path, target, ending):
    folder = tmp_path if "-m" in target else tmp_path / "own"
    folder.mkdir(exist_ok=True)
    (folder / "helper.py").touch()
    (folder / "echo.py").write_text(ECHO + ending)
    words = [*target, "--logdir", "x", "-m", "--", "--help", "a b"]
    plain, wrapped = python(tmp_path, *words), python(tmp_path, "-m", "curv", "run", *words)
    assert (wrapped.returncode, wrapped.stdout) == (plain.returncode, plain.stdout) and "typed" in plain.stdout
    last = "curv: no torch.optim optimizer took a step in this process, so there is nothing to report.\n"
    assert wrapped.stderr == plain.stderr + last
    assert not (tmp_path / "runs").exists()


def test_ctrl_c_still_gives_the_verdict_and_the_page(tmp_path, capsys):
    (tmp_path / "train.py").write_text(INTERRUPTED)
    result = python(tmp_path, "-m", "curv", "run", "train.py")
    assert result.returncode == -signal.SIGINT
    assert "KeyboardInterrupt\ncurv: 5 steps of SGD on Linear." in result.stderr
    (page,) = tmp_path.glob("runs/curv/train-*/report.html")
    assert result.stderr.endswith(f"Report: {page}\n")
    page.unlink()
    main(["report", str(page.parent)])
    assert capsys.readouterr().out == f"{page}\n" and "weight" in page.read_text(encoding="utf-8")


def test_a_folder_that_holds_a_log_is_not_written_to_again(tmp_path, monkeypatch):
    folders = []

    def session(settings):
        folders.append(settings.folder)
        curv.RunLog(settings.folder).close()
        return nullcontext()

    monkeypatch.setattr("curv._cli.main.Session", session)
    monkeypatch.setattr("curv._cli.main.Script.run", lambda script: None)
    for _ in range(3):
        main(["run", "--logdir", str(tmp_path), "-m", "train"])
    assert folders == [tmp_path, tmp_path / "run-2", tmp_path / "run-3"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "name the script"),
        (["run", "python", "train.py"], "Leave out `python`"),
        (["run", "--time-share", "5", "train.py"], "0.05 or 5%"),
        (["report", "nowhere"], "does not exist"),
    ],
)
def test_mistakes_get_a_clear_error(words, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code and message in capsys.readouterr().err + str(stop.value.code)
