"""`curv run` on an accelerator logs what it logs on the CPU, and never waits for the device."""

import pytest
import torch
import torch.nn.functional as F
from followed import by_step, followed, printed
from monitored import examples, mlp

from curv._checks.finding import Finding
from curv._checks.registry import CHECKS

STEPS = 40


@pytest.fixture
def backend(device, monkeypatch):
    if device.type != "standin":
        pytest.skip("only the stand-in counts its waits")
    monkeypatch.setattr(torch.standin, "latency", 30)
    return torch.standin


def loop(kind, where, each_step=lambda step: None):
    model, (x, y) = mlp().to(where), (part.to(where) for part in examples())
    rate = torch.tensor(0.01, device=where) if kind == "tensor rate" else 0.01
    optimizer = None if kind == "by hand" else torch.optim.SGD(model.parameters(), rate)
    if kind == "tensor rate":  # torch's own step would read the rate
        optimizer = type("Plain", (torch.optim.Optimizer,), {"step": lambda self: update(model, rate)})
        optimizer = optimizer(model.parameters(), {"lr": rate})
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    if kind == "scaler":
        scaler = QuietScaler(where)
    for step in range(STEPS):
        each_step(step)
        model.zero_grad(set_to_none=kind != "discarded")
        if kind == "discarded":
            (100 * F.cross_entropy(model(x), y)).backward()
            model.zero_grad(set_to_none=False)
        for part in (slice(4), slice(4, 8)) if kind == "accumulated" else [slice(8)]:
            scaler.scale(F.cross_entropy(model(x[part]), y[part])).backward()
        scaler.step(optimizer) if optimizer else update(model, rate)
        scaler.update()


def update(model, rate):
    for value in model.parameters():
        value.data.sub_(rate * value.grad)


class QuietScaler(torch.amp.GradScaler):
    """torch's own knows no stand-in, and waits to learn whether to skip the step."""

    def __init__(self, device):
        super().__init__("cpu")
        self._scale, self._growth_tracker = torch.tensor(1024.0, device=device), 0

    def scale(self, loss):
        return loss * self._scale

    def _unscale_grads_(self, optimizer, inverse, found_inf, allow_fp16):
        for value in optimizer.param_groups[0]["params"]:
            value.grad.div_(self._scale)
        return {"any": 0}

    def _maybe_opt_step(self, optimizer, state):
        optimizer.step()

    def update(self):
        self._scale.mul_(2)
        self._per_optimizer_states.clear()


KINDS = ["plain", "accumulated", "discarded", "scaler", "tensor rate", "by hand"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_log_is_the_cpus(tmp_path, device, kind):
    found, expected = (followed(tmp_path / str(on), lambda on=on: loop(kind, on)) for on in (device, "cpu"))
    assert len(expected["train/loss"].steps) == STEPS and expected["train/loss"].values.max() < 5
    assert set(found) == set(expected)
    for tag in expected:
        assert by_step(found, tag) == pytest.approx(by_step(expected, tag), rel=0.01), tag


@pytest.mark.parametrize("kind", KINDS)
def test_no_step_waits(tmp_path, device, backend, kind):
    plain, watched = [], []
    loop(kind, device, lambda step: plain.append(backend.waits))
    followed(tmp_path, lambda: loop(kind, device, lambda step: watched.append(backend.waits)))
    assert watched[-1] - watched[0] == plain[-1] - plain[0]


def test_bugs_of_the_loop_are_found_without_a_wait(tmp_path, device, backend):
    def train(waits):
        model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3)).to(device)
        optimizer, (x, y) = torch.optim.SGD(model.parameters(), 0.01), (part.to(device) for part in examples())
        for step in range(STEPS):
            waits.append(backend.waits)
            for part in slice(2), slice(2, 8):
                F.cross_entropy(model(x[part]), y[part]).backward()
            optimizer.step()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with torch.no_grad():
                step == 20 and model(x)

    plain, watched = [], []
    train(plain)
    history = followed(tmp_path, lambda: train(watched))
    assert watched[-1] - watched[0] == plain[-1] - plain[0]
    for name in "stale-gradients", "misplaced-clipping", "uneven-accumulation", "eval-in-train-mode":
        assert isinstance(CHECKS[name](history), Finding), name


def test_a_device_without_events_waits_once_in_32_steps(tmp_path, device, backend, monkeypatch):
    monkeypatch.delattr(backend, "Event")
    waits = []
    history = followed(tmp_path, lambda: loop("plain", device, lambda step: waits.append(backend.waits)))
    assert waits[-1] - waits[0] == 1 and len(history["train/loss"].steps) == STEPS


def test_nothing_is_read_while_a_graph_is_captured(tmp_path, device, backend, monkeypatch):
    def operations_in_step_5(counts):
        def each_step(step):
            monkeypatch.setattr(backend, "capturing", step == 5)
            counts.append(backend.operations)

        return lambda: loop("plain", device, each_step)

    plain, watched = [], []
    operations_in_step_5(plain)()
    followed(tmp_path, operations_in_step_5(watched))
    assert watched[6] - watched[5] == plain[6] - plain[5] and watched[5] - watched[4] > plain[5] - plain[4]
    assert "CUDA graph" in printed(tmp_path) and "No fault" not in printed(tmp_path)


def test_the_measurements_of_a_time_share_are_the_cpus(tmp_path, device):
    found, expected = (followed(tmp_path / str(on), lambda on=on: loop("plain", on), 1) for on in (device, "cpu"))
    for tag in ("total/noise_scale", "hessian/sharpness"):
        assert found[tag].values[0] == pytest.approx(expected[tag].values[0], rel=0.01)
