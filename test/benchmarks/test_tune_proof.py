"""The reference sweeps for `tune`, on a task that trains in milliseconds."""

import pytest
import torch
import tune_data
import tune_peers
import tune_proof
import tune_sizes
import tune_sweep
import tune_tasks
from torch import nn

import curv


@pytest.fixture
def sweep(tmp_path):
    x = torch.randn(1000, 16, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 16)
    y = x[:, ::5].argmax(1)
    splits = (x[256:], y[256:]), (x[:256], y[:256])
    task = tune_tasks.Task(lambda: nn.Linear(16, 4), splits, tune_tasks.sgd(), 4, 8, 80, tune_tasks.linear)
    return tune_sweep.Sweep(task, tmp_path)


def test_critical_size():
    assert tune_sizes.critical_size({size: 7 * (1 + 50 / size) for size in (8, 32, 128)}) == pytest.approx(50, 1e-3)


def test_a_sweep_brackets_its_best_rate_and_resumes_without_training(sweep, monkeypatch):
    def figures():
        return sweep.best(), tune_peers.grid(sweep, 1), tune_proof.advised_rate(sweep, "low")

    first = (best, least), (from_grid, _), (rate, cost) = figures()
    assert sweep.loss_at(best / 2) > least < sweep.loss_at(best * 2)
    assert 1 / 3 < from_grid / best < 3 and 1 / 3 < rate / best < 3
    assert 0.75 < cost < 5
    sweep.run.cache_clear()
    monkeypatch.setattr(tune_sweep, "train", None)
    monkeypatch.setattr(curv, "tune", None)
    assert figures() == first


def test_text_becomes_next_character_pairs(tmp_path):
    (tmp_path / "speech.txt").write_text("Fellow citizens. " * 2100)
    task = tune_tasks.TASKS["dev-transformer-adamw"](tune_data.Data(None, tmp_path))
    inputs, targets = next(task.batches(2, 0))
    assert ["".join(tune_data.ALPHABET[code] for code in row) for row in (inputs[0], targets[0])] == [
        "fellow citizens.",
        "ellow citizens. ",
    ]
    assert task.model()(inputs).shape == (2, 16, len(tune_data.ALPHABET))


@pytest.mark.parametrize(("task", "words"), [("cnn-adam", "needs --images"), ("gru-sgd", "gives 1 examples")])
def test_missing_data_ends_in_one_line(tmp_path, capsys, task, words):
    (tmp_path / "speech.txt").write_text("Hello, fellow citizens")
    with pytest.raises(SystemExit):
        tune_proof.main(["--text", str(tmp_path), "--tasks", task, "--out", str(tmp_path / "out")])
    assert words in capsys.readouterr().err
