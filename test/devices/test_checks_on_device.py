"""The readers of the graph find on an accelerator what they find on the CPU, and never wait for it."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from followed import followed
from torch import nn

from curv._checks import run_checks


def train(device, after_step):
    """Raw inputs, a softmax before the loss, a layer outside the optimizer, and a weight in half precision."""
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32).bfloat16()).to(device)
    head = nn.Linear(32, 4).to(device)
    inputs, labels = (300 * torch.randn(16, 8)).to(device), torch.randint(4, (16,)).to(device)
    optimizer = torch.optim.SGD(body.parameters(), 1e-6)
    for _ in range(12):
        optimizer.zero_grad()
        F.cross_entropy(head(body[2](body[:2](inputs).bfloat16()).float()).softmax(1), labels).backward()
        optimizer.step()
        after_step()


def test_the_findings_are_the_cpus(tmp_path, device):
    if device.type != "standin":
        pytest.skip("only the stand-in counts its waits")
    backend, waits = importlib.import_module("standin").backend, []
    on_cpu = followed(tmp_path / "cpu", lambda: train("cpu", list))
    on_device = followed(tmp_path / "device", lambda: train(device, lambda: waits.append(backend.waits)))
    for history in (on_cpu, on_device):
        found = [finding.check for finding in run_checks(history).findings]
        assert found == ["squashed-logits", "not-in-optimizer", "input-scale"]
        assert history.details["curv/rounded"]["layers"] and "curv/notes" not in history.details
    assert waits[0] == waits[-1]
