"""`curv run` on an accelerator gives what it gives on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from followed import by_step, followed
from monitored import examples, mlp

STEPS = {"train/loss": 3, "train/grad_norm": 3, "0/update_ratio": 3, "total/noise_scale": 1, "hessian/sharpness": 2}


def test_the_log_is_the_same(tmp_path, device):
    def figures(name, where):
        model, (x, y) = mlp().to(where), (part.to(where) for part in examples())
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)

        def train():
            for _ in range(30):
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()

        history = followed(tmp_path / name, train, share=1e-9)
        steps = [*STEPS.items(), ("hessian/max_learning_rate", 2), ("train/loss", 29)]
        return [by_step(history, tag)[step] for tag, step in steps]

    assert figures("device", device) == pytest.approx(figures("cpu", "cpu"), rel=0.01)
