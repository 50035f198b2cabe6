"""The reference sweep for `tune`, on a task that trains in milliseconds."""

import gzip
import math

import pytest
import torch
import tune_proof
import tune_sweep
import tune_tasks
from torch import nn

import curv


def test_steps_to_interpolates_in_the_logarithm():
    curve = [(0, 3.0), (10, 2.0), (40, 1.0)]
    assert tune_sweep.steps_to(curve, 1.5) == pytest.approx(20)
    assert tune_sweep.steps_to(curve, 0.5) == math.inf


def test_critical_size():
    assert tune_sweep.critical_size({size: 7 * (1 + 50 / size) for size in (8, 32, 128)}) == pytest.approx(50, 1e-3)


def test_a_row_resumes_without_training(tmp_path, monkeypatch):
    x = torch.randn(3000, 16) * torch.logspace(0, -1, 16)
    y = (x @ torch.randn(16, 3)).argmax(1)

    def sgd(model, rate):
        return [torch.optim.SGD(model.parameters(), rate)]

    task = tune_tasks.Task("linear", lambda: nn.Linear(16, 3), sgd, (x[256:], y[256:]), (x[:256], y[:256]))
    case = tune_sweep.Case(task, 8, 1.0, 80, (8, 32, 128))
    first = tune_proof.row(case, tmp_path, seeds=1)
    saved = curv.load_tuning(tmp_path / "linear-8.tuning.json")
    assert first["tune"] * first["sweep's B"] == pytest.approx(saved.critical.value)
    monkeypatch.setattr(tune_sweep, "train", None)
    monkeypatch.setattr(curv, "tune", None)
    assert tune_proof.row(case, tmp_path, seeds=1) == pytest.approx(first, rel=0.05)


def test_text_becomes_next_character_pairs(tmp_path):
    (tmp_path / "speech.txt").write_text("Fellow citizens. " * 1100)
    task = tune_tasks.text_task(tmp_path, "adamw")
    inputs, targets = next(task.batches(2, 0))
    assert ["".join(tune_tasks.ALPHABET[code] for code in row) for row in (inputs[0], targets[0])] == [
        "fellow citizens.",
        "ellow citizens. ",
    ]
    assert task.model()(inputs).shape == (2, 16, len(tune_tasks.ALPHABET))


@pytest.mark.parametrize(("flag", "words"), [("--images", "or is damaged"), ("--text", "holds 5 characters")])
def test_bad_folders_end_in_one_line(tmp_path, capsys, flag, words):
    (tmp_path / "speech.txt").write_text("Hello")
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(800))[:-9])
    with pytest.raises(SystemExit):
        tune_proof.main([flag, str(tmp_path), "--out", str(tmp_path / "out")])
    assert words in capsys.readouterr().err
