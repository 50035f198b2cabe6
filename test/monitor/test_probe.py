"""The forms of the Monitor's `probe`, and what it says of a young optimizer."""

import pytest
import torch
import torch.nn.functional as F
from monitored import examples, logged, mlp

import curv


def analyzed(folder, probe_of, optimizer=torch.optim.SGD, steps=1):
    model, (x, y) = mlp(), examples()
    optimizer = optimizer(model.parameters())
    with curv.Monitor(model, logdir=folder, probe=probe_of(model), analyze_every=1, optimizer=optimizer) as monitor:
        for _ in range(steps):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            monitor.step()
            optimizer.zero_grad()
    return [logged(folder, tag)[0] for tag in ("hessian/sharpness", "hessian/max_learning_rate", "total/H_l2")]


def with_loss(model):
    return examples(), F.cross_entropy


def test_a_training_step_logs_what_its_loss_would(tmp_path):
    def with_step(model):
        return dict(zip("xy", examples(), strict=True)), lambda batch: F.cross_entropy(model(batch["x"]), batch["y"])

    expected = analyzed(tmp_path / "loss", with_loss)
    assert analyzed(tmp_path / "step", with_step) == pytest.approx(expected, rel=1e-3)


def test_a_young_optimizer_is_warned_of_once(tmp_path):
    with pytest.warns(UserWarning, match="too young") as caught:
        analyzed(tmp_path, with_loss, torch.optim.Adam, steps=2)
    assert sum("too young" in str(warning.message) for warning in caught) == 1
