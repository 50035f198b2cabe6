"""The loss that noise adds, as `curv run` and the Monitor read it from real loops."""

import json
from contextlib import nullcontext
from functools import partial
from itertools import permutations

import numpy as np
import pytest
import ranks
import torch
import torch.nn.functional as F
from followed import by_step, followed, following, verdict_on
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import curv
from curv._logs.rate_tags import (
    FACTOR,
    NOISE_LOSS,
    PROGRESS,
    SETUP,
    SQUARED_WEIGHTS,
    STEP_NOISE_IN_SCALES,
    STEP_NOISE_LOSS,
)
from curv._stats.noise_loss import StepSample

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.05),
    "momentum": partial(optim.SGD, lr=0.005, momentum=0.9),
    "Nesterov": partial(optim.SGD, lr=0.005, momentum=0.9, nesterov=True, foreach=True),
    "Adam": partial(optim.Adam, lr=0.05),
    "RMSprop": partial(optim.RMSprop, lr=0.05),
}


@pytest.mark.parametrize("kind, clip", [*((kind, None) for kind in OPTIMIZERS), ("SGD", 60), ("Adam", 10)])
def test_it_is_the_excess_loss_on_a_noisy_quadratic(kind, clip):
    """The truth is the noiseless loss, whose least value is zero. There are more weights than are sampled."""
    generator = torch.Generator().manual_seed(0)
    curvature = 1 + torch.rand(10_000, generator=generator, dtype=torch.float64)
    weight = torch.zeros_like(curvature, requires_grad=True)
    optimizer, found = OPTIMIZERS[kind]([weight]), []
    for _ in range(100):
        weight.grad = curvature * weight.detach() + torch.randn(10_000, generator=generator)
        (step := StepSample()).read_gradients([weight])
        step.read_weights([weight])
        if clip:
            nn.utils.clip_grad_norm_([weight], clip)
        optimizer.step()
        found.append([float(step.reading([weight], [optimizer], ())[0]), float(curvature @ weight.detach() ** 2 / 2)])
    read, truth = torch.tensor(found[70:]).mean(0).tolist()
    assert read == pytest.approx(truth, rel=0.1)


def test_a_gradient_in_another_layout_is_sampled_at_the_same_places():
    weight = torch.zeros(100, 90, requires_grad=True)
    weight.grad = torch.randn(90, 100, generator=torch.Generator().manual_seed(0)).T
    optimizer, step = optim.SGD([weight], 1.0), StepSample()
    step.read_gradients([weight])
    step.read_weights([weight])
    optimizer.step()
    found = float(step.reading([weight], [optimizer], ())[0])
    assert found == pytest.approx(float(weight.grad.square().sum()) / 4, rel=0.05)


def test_the_reading_does_not_depend_on_the_order_of_the_parameters():
    weights = [torch.zeros(shape, requires_grad=True) for shape in ((8, 8), (2, 3), (4,))]
    for weight, size in zip(weights, (1.0, 2.0, 3.0), strict=True):
        weight.grad = torch.full_like(weight, size)
    optimizer, step = optim.SGD(weights, 4.0), StepSample()
    step.read_gradients(weights)
    step.read_weights(weights)
    optimizer.step()
    for order in permutations(weights):
        assert step.reading(order, [optimizer], ()).tolist() == pytest.approx([64 + 24 + 36, 36 + 2.4, 0])


def train(rate, steps=300, *, parts=1, scaled=False, monitored=None, norm=nn.Identity, squares=None, **options):
    """Noisy linear regression, from slow directions to fast ones. Returns the final loss without its floor."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 2, bias=False), norm(2))
    nn.init.ones_(model[0].weight)
    optimizer, scales = optim.SGD(model.parameters(), rate), torch.arange(1.0, 31) ** -0.8
    scaler = torch.amp.GradScaler("cpu", enabled=scaled, growth_interval=50)
    batches = zip(torch.randn(steps, 8, 30) * scales, torch.randn(steps, 8, 2), strict=True)
    with nullcontext() if monitored is None else curv.Monitor(model, optimizer=optimizer, **options) as monitor:
        for step, (x, y) in enumerate(batches):
            optimizer.zero_grad()
            for inputs, targets in zip(x.chunk(parts), y.chunk(parts), strict=True):
                scaler.scale(F.mse_loss(model(inputs), targets) / parts).backward()
            if squares is not None:
                squares[step] = [float(each.grad.square().sum()) for each in model.parameters()]
            if monitor:
                monitor.step()
            scaler.step(optimizer)
            scaler.update()
    if monitor:
        monitored.append(monitor)
    return float((model[0].weight.detach() * scales).square().sum() / 2)


def recorded(folder, *args, **options):
    finals = []
    history = followed(folder, lambda: finals.append(train(*args, **options)))
    return history, verdict_on(folder).runs[0], finals[0]


@pytest.mark.parametrize("rate", [0.02, 1.1])
def test_following_the_advice_twice_comes_near_the_best_of_a_sweep(tmp_path, rate):
    best = min((0.15, 0.3, 0.6), key=train)
    history, first, start = recorded(tmp_path / "first", rate)
    rate *= first.to_json()["rate_factor"]
    rate *= recorded(tmp_path / "second", rate)[1].to_json()["rate_factor"]
    assert best / 2.5 < rate < best * 2.5 and train(rate) < start
    assert {NOISE_LOSS, PROGRESS, FACTOR} < set(history)


def test_a_rate_that_is_far_too_low_is_a_finding_with_a_factor(tmp_path):
    def slow():
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        optimizer = optim.SGD(model.parameters(), 3e-4)
        for x in torch.randn(200, 1024, 4):
            optimizer.zero_grad()
            F.cross_entropy(model(x), x.argmax(1)).backward()
            optimizer.step()

    followed(tmp_path, slow)
    run = verdict_on(tmp_path).runs[0]
    assert [each.check for each in run.findings] == ["rate-too-low"] and run.to_json()["rate_factor"] == 16


def test_the_reading_is_the_formula_with_accumulation_and_loss_scaling(tmp_path):
    squares = {}
    train(0.1, 60, norm=nn.BatchNorm1d, squares=squares)
    history = recorded(tmp_path / "norm", 0.1, 60, norm=nn.BatchNorm1d, scaled=True)[0]
    for tag, shares in (STEP_NOISE_LOSS, [1, 1, 1]), (STEP_NOISE_IN_SCALES, [0.1, 1, 1]):
        found = by_step(history, tag)
        assert len(found) > 5
        assert found == pytest.approx({step: 0.1 * np.dot(squares[step], shares) / 4 for step in found}, rel=0.01)
    whole, parts = (by_step(recorded(tmp_path / str(n), 0.1, 60, parts=n)[0], STEP_NOISE_LOSS) for n in (1, 2))
    assert parts == pytest.approx(whole, rel=0.01)


def test_weights_that_are_unfrozen_later_are_no_growth(tmp_path):
    def unfreezing():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(100, 100).requires_grad_(False), nn.Linear(100, 1))
        optimizer = optim.SGD(model.parameters(), 1e-6)
        for step, x in enumerate(torch.randn(60, 4, 100)):
            model.requires_grad_(True) if step == 30 else None
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        heads.append(sum(float(each.detach().double().square().sum()) for each in model[1].parameters()))

    heads = []
    found = by_step(followed(tmp_path, unfreezing), SQUARED_WEIGHTS)
    assert min(found) == 0 and max(found) > 40
    assert found == pytest.approx(dict.fromkeys(found, heads[0]), rel=1e-3)


def test_a_resumed_optimizer_is_recognised(tmp_path):
    model = nn.Linear(2, 1)
    optimizer = optim.Adam(model.parameters())

    def steps():
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()

    earlier = [followed(tmp_path / name, steps).details[SETUP]["earlier_steps"] for name in "ab"]
    assert earlier == [0, 3]


@pytest.mark.parametrize("options", [{}, {"parts": 2, "scaled": True}])
def test_the_monitor_gives_the_same_advice_and_changes_nothing(tmp_path, options):
    monitors = []
    _, run, final = recorded(tmp_path, 0.1, **options)
    assert train(0.1, monitored=monitors, every=1000, **options) == final
    advice = monitors[0].rate_advice
    assert run.rate.low <= advice.factor <= run.rate.high and advice.factor > 1
    assert advice.noise_loss == pytest.approx(run.rate.noise_loss, rel=0.5)


def share_of_a_run(rank, world_size, folder):
    """The Monitor's advice on each rank's share of the same batches. `curv run` records them too."""
    torch.manual_seed(0)
    model, batches = nn.Linear(30, 2), torch.randn(280, 32, 32).chunk(world_size, 1)[rank]
    model = DistributedDataParallel(model) if world_size > 1 else model
    optimizer = optim.Adam(model.parameters(), 0.003)
    recording = following(folder, rank=rank, ranks=world_size) if world_size > 1 else following(folder)
    with recording, curv.Monitor(model, optimizer=optimizer, every=1000) as monitor:
        for x in batches:
            optimizer.zero_grad()
            F.mse_loss(model(x[:, :30]), x[:, :2] + x[:, 30:]).backward()
            monitor.step()
            optimizer.step()
    return monitor.rate_advice


def test_two_ranks_get_the_advice_of_one_process(tmp_path):
    alone = share_of_a_run(0, 1, tmp_path / "one")
    first, second = ranks.run(share_of_a_run, tmp_path / "two")
    assert first == second and first.factor == alone.factor > 1
    one, two = (verdict_on(tmp_path / name).runs[0].rate for name in ("one", "two"))
    assert two.factor == one.factor > 1 and two.noise_loss == pytest.approx(one.noise_loss, rel=1e-3)


def test_the_monitors_advice_survives_a_checkpoint():
    monitors = []
    for steps in 320, 0:
        train(0.02, steps, monitored=monitors, every=1000)
    trained, fresh = monitors
    state = json.loads(json.dumps(trained.state_dict()))
    with pytest.raises(curv.CurvError, match="damaged"):
        fresh.load_state_dict(state | {"rate": {"sums": [[1]], "setup": {}}})
    assert fresh.rate_advice.factor is None
    fresh.load_state_dict(state)
    assert fresh.rate_advice.factor == trained.rate_advice.factor > 2


def test_the_monitor_declines_without_an_optimizer_and_with_two_losses():
    model, other = nn.Linear(2, 1), nn.Linear(2, 1)
    with curv.Monitor(model, every=1000) as monitor:
        assert "optimizer=" in monitor.rate_advice.text
    optimizer = optim.SGD(model.parameters(), 0.1)
    with curv.Monitor(model, optimizer=optimizer, every=1000) as monitor:
        for x in torch.randn(40, 4, 2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            monitor.step()
            optimizer.step()
            other(x).square().mean().backward()
    assert "several losses" in monitor.rate_advice.text
