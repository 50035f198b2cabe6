"""`tune` on small problems: its advice against theory, and what it leaves behind."""

import copy
import itertools
import math
import random
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import curv
from curv._tune import plan

MSE = nn.MSELoss()
SCALES = torch.arange(1, 25.0) ** -0.75


def stream(size, seed=0, noise=0.3):
    generator = torch.Generator().manual_seed(seed)
    while True:
        x = torch.randn(size, 24, generator=generator) * SCALES
        yield x, x.sum(1, True) + noise * torch.randn(size, 1, generator=generator)


def linear():
    model = nn.Linear(24, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def tuned(rate=0.3, data=None, loss=MSE, make=torch.optim.SGD, **options):
    model, options = linear(), {"horizon": 80, "sizes": []} | options
    return curv.tune(model, data or stream(4), loss, optimizer=make(model.parameters(), rate), **options)


def curves(result):
    own = [branch for branch in result.branches if branch.batch_size == result.own_batch_size and not branch.decayed]
    return {(branch.learning_rate, branch.steps[-1]): branch.losses[-1] for branch in own}


SHAPES = {"constant": lambda fraction: 1, "linear": lambda fraction: 1 - fraction}
RATES = np.geomspace(0.01, 2, 47)


def expected_loss(size, rates, steps, schedule, noise=0.3):
    """The exact mean excess loss of SGD on `stream` at its last weights, from the second moments of Gaussian inputs."""
    variances = SCALES.double().numpy() ** 2
    errors = np.ones((len(rates), 24))
    with np.errstate(all="ignore"):
        for step in range(steps):
            moves = 2 * np.array(rates)[:, None] * SHAPES[schedule](step / steps) * variances
            spread = errors + (errors @ variances + noise**2)[:, None] / variances
            errors = (1 - moves) ** 2 * errors + moves**2 / size * spread
    return np.nan_to_num(errors @ variances, nan=np.inf)


@pytest.mark.parametrize(("schedule", "start"), [("constant", 1 / 20), ("linear", 6)])
def test_the_rate_is_near_the_best_for_the_whole_run_and_costs_little(schedule, start):
    def loss(output, y):
        model.count(len(y) * (1 if output.requires_grad else 1 / 3))
        return MSE(output, y)

    model, costs, best = linear(), [], RATES[expected_loss(4, RATES, 600, schedule).argmin()]
    model.count = costs.append
    optimizer = torch.optim.SGD(model.parameters(), start * best)
    result = curv.tune(model, stream(4), loss, optimizer=optimizer, horizon=600, schedule=schedule, sizes=[4])
    assert 0.5 < result.learning_rate / best < 2
    assert result.examples < sum(costs) <= 1.5 * 600 * 4
    assert ("A linear decay to zero allows" in " ".join(result.notes)) == (schedule == "constant")
    assert f"to {result.level:.4g}." in str(result)
    assert "critical" not in str(result).lower()


@cache
def with_sizes():
    return tuned(0.1, stream(2, noise=1), horizon=300, steps=150, schedule="linear", sizes=[8, 32])


def test_the_advised_size_gets_as_far_in_fewer_steps():
    result = with_sizes()
    reached = {c.batch_size: expected_loss(c.batch_size, [c.learning_rate], c.steps, "linear", 1) for c in result.sizes}
    assert reached[result.batch_size] <= reached[2]
    assert {cost.batch_size: cost.steps for cost in result.sizes}[result.batch_size] < 300 / 2


def test_the_critical_size_agrees_with_a_sweep():
    goal = expected_loss(2, RATES, 300, "linear", 1).min()
    ratio = 300 / next(n for n in range(20, 300, 3) if expected_loss(32, RATES, n, "linear", 1).min() <= goal)
    assert 0.5 < with_sizes().critical.value / ((ratio - 1) / (1 / 2 - ratio / 32)) < 2


def test_a_rate_that_diverges_is_not_advised():
    """The mean dynamics diverge from a rate of 1, and are quickest just below it."""
    best = RATES[expected_loss(64, RATES, 160, "constant").argmin()]
    assert best / 1.5 < tuned(0.6, stream(64), horizon=160).learning_rate < 1


@pytest.mark.parametrize("factor", [1 / 1024, 1024])
def test_a_rate_far_off_finds_the_same(factor):
    near, far = tuned(0.3), tuned(0.3 * factor)
    assert far.learning_rate == pytest.approx(near.learning_rate)
    assert any(branch.diverged for branch in far.branches)


def test_a_long_horizon_costs_no_more_and_is_extrapolated(monkeypatch):
    monkeypatch.setattr(plan, "MOST_STEPS", 480)
    short, long = (tuned(horizon=horizon, sizes=None, schedule="linear") for horizon in (160, 16_000))
    assert sum(branch.steps[-1] for branch in long.branches) <= 480
    brief, whole = ({cost.batch_size: cost for cost in result.sizes}[4] for result in (short, long))
    assert whole.learning_rate < brief.learning_rate / 1.5
    assert long.critical.value / short.critical.value == pytest.approx(10, rel=0.3)
    assert long.critical.low / long.critical.value <= short.critical.low / short.critical.value / 1.3
    assert ["extrapolated" in str(result) for result in (short, long)] == [False, True]
    assert whole.steps == 16_000


@pytest.mark.parametrize("given", [False, True])
def test_a_branch_is_plain_training_judged_at_its_last_weights(given):
    model, batches = linear(), list(itertools.islice(stream(4), 400))
    options = {"held_out": batches[:24]} if given else {}
    options |= {"optimizer": torch.optim.Adam(model.parameters(), 0.1), "clip": 0.5, "schedule": "cosine"}
    result = curv.tune(model, batches[24 * given :], MSE, steps=20, sizes=[4], **options)
    (rate, _), found = min(curves(result).items(), key=lambda item: item[1])
    optimizer = torch.optim.Adam(model.double().parameters())
    for step, (x, y) in enumerate(batches[24:44]):
        optimizer.param_groups[0]["lr"] = rate * math.cos(math.pi / 2 * (step + 0.5) / 20) ** 2
        optimizer.zero_grad()
        MSE(model(x.double()), y.double()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    x, y = (torch.cat(part).double() for part in zip(*batches[:24], strict=True))
    assert result.level == found == pytest.approx(MSE(model(x), y).item(), rel=1e-4)


def test_only_the_named_sizes_are_tried():
    result = tuned(horizon=120, sizes=[8, 2], schedule="linear")
    assert {branch.batch_size for branch in result.branches} == {2, 4, 8}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulating_equals_joining(reduction):
    def step(batch):
        return nn.functional.mse_loss(model(batch["x"]).sum(1), batch["y"], reduction=reduction)

    def padded(widths):
        for (x, y), width in zip(itertools.islice(stream(4), 8), itertools.cycle(widths), strict=False):
            yield {"x": nn.functional.pad(x[:, None], (0, 0, 0, width)), "y": y}

    model = linear()
    options = {"optimizer": torch.optim.SGD(model.parameters(), 0.05), "training_step": step, "steps": 20}
    options |= {"batch_size": 8, "sizes": [], "schedule": "linear"}
    whole, parts = (curv.tune(model, padded(widths), **options) for widths in ([0], [0, 1, 2]))
    assert curves(parts) == pytest.approx(curves(whole), rel=1e-4)
    assert {cost.passes for cost in whole.sizes} == {1}
    assert parts.sizes[-1].passes > 1
    assert "accumulated" in " ".join(parts.notes)
    assert "not the same" not in " ".join(parts.notes)


def test_memory_makes_it_accumulate_and_say_what_that_changes():
    model = nn.Sequential(nn.Linear(24, 32), nn.BatchNorm1d(32), nn.Linear(32, 1))
    options = {"optimizer": torch.optim.SGD(model.parameters(), 0.05), "steps": 20, "batch_size": 32, "sizes": []}
    with pytest.raises(curv.CurvError, match=r"copies of the weights.*offload=True"):
        curv.tune(model, stream(8), MSE, memory_limit=10_000, **options)
    result = curv.tune(model, list(itertools.islice(stream(8), 4)), MSE, memory_limit=30_000, **options)
    assert result.sizes[-1].passes > 1
    assert "BatchNorm sees one pass at a time" in " ".join(result.notes)


def test_running_out_of_memory_halves_the_pass():
    def loss(output, y):
        if len(y) > 8 and output.requires_grad:
            raise torch.OutOfMemoryError
        return MSE(output, y)

    assert tuned(loss=loss, batch_size=16).sizes[0].passes == 2


def test_a_loss_that_takes_derivatives_on_batches_that_cannot_be_cut():
    def step(batch):
        x = batch["time first"].T.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return MSE(model(x), batch["y"]) + 1e-3 * (slope - 1).square().mean()

    model = linear()
    data = ({"y": y, "time first": x.T} for x, y in stream(4))
    options = {"training_step": step, "optimizer": torch.optim.SGD(model.parameters(), 0.3), "schedule": "linear"}
    result = curv.tune(model, data, steps=30, sizes=[8], **options)
    assert [(cost.batch_size, cost.passes) for cost in result.sizes] == [(4, 1), (8, 2)]
    with pytest.raises(curv.CurvError, match="cannot be cut to 2"):
        curv.tune(model, data, steps=20, sizes=[2], **options)


@pytest.mark.parametrize("make", [torch.optim.Adagrad, lambda p, lr: torch.optim.LBFGS(p, lr, max_iter=1)])
def test_unusual_optimizers(make):
    result = tuned(make=make, schedule="linear")
    assert result.level < result.branches[0].losses[0] / 2


def test_groups_of_several_optimizers_keep_their_proportion():
    model, seen = nn.Sequential(nn.Linear(24, 4), nn.Linear(4, 1)), []
    first, second = torch.optim.SGD(model[0].parameters(), 0.1), torch.optim.Adam(model[1].parameters(), 0.01)
    second.register_step_post_hook(lambda *_: seen.append(second.param_groups[0]["lr"] / first.param_groups[0]["lr"]))
    torch.optim.lr_scheduler.LambdaLR(first, lambda step: step / 100)  # it starts at zero
    torch.optim.lr_scheduler.LambdaLR(second, lambda step: step / 100)
    assert curv.tune(model, stream(4), MSE, optimizer=[first, second], steps=20, sizes=[4]).own_learning_rate == 0.1
    assert (min(seen), max(seen)) == pytest.approx((0.1, 0.1))


@pytest.mark.parametrize("once", [False, True])
def test_tiny_data_is_repeated_and_caps_the_size(once):
    batches = list(itertools.islice(stream(4), 6))
    result = tuned(data=iter(batches) if once else batches, sizes=None)
    assert max(branch.batch_size for branch in result.branches) <= 24
    assert "ends after 24 examples" in " ".join(result.notes)
    assert "training loss" in " ".join(result.notes)


def test_small_data_is_partly_held_out():
    def loss(output, y):
        seen[output.requires_grad](y.flatten().tolist())
        return MSE(output, y)

    x, y = next(stream(200))
    trained, judged = [], []
    seen = {True: trained.append, False: judged.append}
    result = tuned(data=list(zip(x.split(4), y.split(4), strict=True)), loss=loss, steps=40, horizon=400)
    assert set(itertools.chain(*trained[2:])) == set(y[40:, 0].tolist())  # the first two passes are trials
    assert set(y[:40, 0].tolist()) <= set(itertools.chain(*judged))
    assert "goes through the data 8 times" in " ".join(result.notes)


@pytest.mark.parametrize(("noise", "batches", "overfits"), [(0, 60, False), (0.5, 8, True)])
def test_the_rate_is_lowered_only_where_a_branch_overfits(noise, batches, overfits):
    data, held_out = (list(itertools.islice(stream(4, seed, noise), count)) for seed, count in ((0, batches), (1, 100)))
    result = tuned(data=data, held_out=held_out, horizon=400, schedule="linear")
    assert ("the rate was divided by 2.3" in " ".join(result.notes)) == overfits


def test_a_spent_scheduler_is_refused():
    optimizer = torch.optim.SGD((model := linear()).parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.01)
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    with pytest.raises(curv.CurvError, match="Pass a new scheduler"):
        curv.tune(model, stream(4), MSE, optimizer=optimizer, schedule=scheduler)


def test_a_loss_that_only_falls_at_first_gives_no_advice_and_says_what_it_needs():
    """As in a fine-tune's first steps, the model learns the labels' mean and nothing else."""
    data = ((torch.ones_like(x) / 5, 1 + 2 * torch.randn_like(y)) for x, y in stream(64))
    result = tuned(data=data, schedule="linear")
    assert result.level < result.branches[0].losses[0] - 0.5
    assert math.isnan(result.learning_rate)
    assert all(words in result.critical.reason for words in ("within noise", "`steps=80`"))


def test_a_rate_too_low_to_change_the_loss_is_raised():
    model = linear()
    nn.init.constant_(model.weight, 2)  # steps at the first rates are rounded away
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    result = curv.tune(model, stream(4), MSE, optimizer=optimizer, steps=20, sizes=[4])
    assert max(branch.learning_rate for branch in result.branches if not branch.decayed) == 1e-9 * 2**14


def test_a_rate_that_kills_every_unit_is_lowered_though_the_loss_stays_near_its_start():
    model = nn.Sequential(nn.Linear(24, 4), nn.ReLU(), nn.Linear(4, 1, bias=False), nn.Tanh())
    data = ((x.abs(), (x[:, :1].abs() - 0.8).tanh()) for x, _ in stream(16))
    result = curv.tune(model, data, MSE, optimizer=torch.optim.Adam(model.parameters(), 100), steps=60, sizes=[16])
    assert result.learning_rate < 1


def test_no_progress_gives_no_advice():
    result = tuned(data=((x, 0 * y) for x, y in stream(4)))
    assert math.isnan(result.learning_rate)
    assert str(result).startswith("No advice: no rate lowered the loss")


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, ZeroDivisionError])
def test_everything_is_left_as_found(failure):
    model = nn.Sequential(nn.Linear(24, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    x, y = next(stream(400))
    loader = DataLoader(TensorDataset(x, y), 8, shuffle=True, generator=torch.Generator())
    MSE(model(x), y).backward()
    optimizer.step()
    calls = itertools.count()

    def loss(output, y):
        random.random(), np.random.rand()
        if failure and next(calls) > 60 and not output.requires_grad:  # while a branch is being judged
            raise failure
        return MSE(output, y)

    def state():
        grads = [parameter.grad for parameter in model.parameters()]
        generators = (
            torch.get_rng_state(),
            loader.generator.get_state(),
            random.getstate()[1],
            np.random.get_state()[1:],
        )
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], grads, generators])

    before, groups, described = state(), optimizer.param_groups, repr(optimizer)
    if failure:
        with pytest.raises(failure):
            curv.tune(model, loader, loss, optimizer=optimizer, steps=20)
    else:
        curv.tune(model, loader, loss, optimizer=optimizer, steps=20, offload=True)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert optimizer.param_groups is groups
    assert repr(optimizer) == described


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 5}, "`steps` must be an integer of at least 20"),
        ({"horizon": 10}, "`horizon`"),
        ({"sizes": 4}, "`sizes` must be a list"),
        ({"sizes": [0]}, "`sizes` must be an integer"),
        ({"schedule": "step"}, "constant, linear, cosine"),
        ({"schedule": 0.5}, "a function from the fraction"),
        ({"schedule": lambda fraction: 0.5 - fraction}, r"schedule\(0.502\).*not negative"),
        ({"schedule": lambda step: int(step) / 100}, "not the step"),
        ({"held_out": []}, "`held_out` has no batch"),
        ({"clip": -1}, "`clip`"),
        ({"seconds": "ten"}, "`seconds`"),
        ({"rate": 0.0}, "positive `lr`"),
        ({"make": lambda *_: None}, "Pass `optimizer=`"),
        ({"make": lambda *_: torch.optim.SGD}, "must be a torch optimizer"),
        ({"make": lambda *_: torch.optim.SGD(linear().parameters(), 0.1)}, "none of this model's"),
        ({"data": iter([])}, "no batch"),
        ({"loss": lambda output, y: MSE(output, y) / 0}, "before any training"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(curv.CurvError, match=words):
        tuned(**options)
