"""`tune` where the user's code raises, a batch cannot be cut anywhere, or a scheduler holds the rate."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import curv
from curv._workload import grad_mode, workload

MSE = nn.MSELoss()


def stream(size):
    generator = torch.Generator().manual_seed(0)
    while True:
        x = torch.randn(size, 8, generator=generator) * torch.logspace(0, -1, 8)
        yield x, x.sum(1, True) + 0.3 * torch.randn(size, 1, generator=generator)


def tuned(data, loss=MSE, rate=0.1, model=None, **options):
    torch.manual_seed(0)
    model = model or nn.Linear(8, 1)
    defaults = {"optimizer": torch.optim.SGD(model.parameters(), rate), "steps": 20, "sizes": []}
    return curv.tune(model, data, loss, **defaults | options)


def words(result):
    return " ".join(str(result).split())


def bounded_loss(output, y):
    if output.abs().max() > 1e3:
        raise ValueError("out of range")
    return MSE(output, y)


def bounded_gradient(parameters):
    if nn.utils.clip_grad_norm_(parameters, math.inf) > 1e3:
        raise ValueError("out of range")


@pytest.mark.parametrize("options", [{"loss": bounded_loss}, {"clip": bounded_gradient}])
def test_an_error_that_divergence_causes_counts_as_divergence(options):
    result = tuned(stream(4), rate=10, **options)
    assert result.level == tuned(stream(4), rate=10).level
    assert "count as diverged. ValueError: out of range" in words(result)


def test_an_error_that_the_data_causes_is_raised():
    data = ((x * (1e5 if index == 20 else 1), y) for index, (x, y) in enumerate(stream(4)))
    with pytest.raises(ValueError, match="out of range"):
        tuned(data, bounded_loss)


def test_a_piece_without_labels_is_no_divergence():
    def loss(output, y):
        return ((output - y).square() * (y != 0)).sum() / (y != 0).sum()

    labelled = (torch.arange(64) % 32 < 16)[:, None]
    result = tuned(((x, y * labelled) for x, y in stream(64)), loss, sizes=[16])
    assert 16 in [cost.batch_size for cost in result.sizes]
    assert any(branch.diverged for branch in result.branches)


def test_evaluation_batches_without_labels_are_left_out():
    data = ((x, y * math.nan if index in (4, 5) else y) for index, (x, y) in enumerate(stream(4)))
    result = tuned(data)
    assert result.level < result.branches[0].losses[0] / 2


def test_batchnorm_never_gets_one_example():
    model = nn.Sequential(nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.BatchNorm1d(8), nn.Linear(8, 1))
    padded = ((x[..., None].expand(-1, -1, 1 + index % 2), y) for index, (x, y) in enumerate(stream(37)))
    assert math.isfinite(tuned(padded, model=model, batch_size=38).learning_rate)


def test_unequal_token_counts_get_a_note_though_the_halves_are_equal():
    def loss(output, y):
        return ((output - y[:, :1]).square() * y[:, 1:]).sum() / y[:, 1:].sum()

    counts = torch.tensor([[1.0], [3], [1], [3]])
    data = ((x, torch.cat([y, counts, torch.zeros(4, index % 2)], 1)) for index, (x, y) in enumerate(stream(4)))
    assert "unequal token counts" in words(tuned(data, loss, batch_size=8))


@pytest.mark.parametrize("share", [0, 1e-6])
@pytest.mark.parametrize("scheduled", [0, 1])
def test_one_optimizer_of_two_early_in_its_warm_up(scheduled, share):
    model, seen = nn.Linear(8, 1), []
    both = torch.optim.SGD([model.weight], 0.1), torch.optim.SGD([model.bias], 0.01)
    both[1].register_step_post_hook(
        lambda *_: seen.append(both[1].param_groups[0]["lr"] / both[0].param_groups[0]["lr"])
    )
    torch.optim.lr_scheduler.LambdaLR(both[scheduled], lambda step: share)
    result = tuned(stream(4), model=model, optimizer=both)
    assert (result.own_learning_rate, min(seen), max(seen)) == pytest.approx((0.1, 0.1, 0.1))
    assert "scheduler will overwrite `lr`" in words(result)
    assert "before scheduling" in words(result)
    assert "the advice is for a constant rate" in words(result)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loader_that_does_not_shuffle_gets_a_note(shuffle):
    loader = DataLoader(TensorDataset(*next(stream(400))), 4, shuffle)
    assert ("does not shuffle" in words(tuned(loader))) != shuffle


@pytest.mark.parametrize("steps", [20, 40])
def test_fewer_steps_are_asked_for_only_if_allowed(steps):
    assert ("lower `steps`" in words(tuned(stream(4), seconds=0, steps=steps))) == (steps > 20)


def test_a_loss_that_levels_off_at_once_gets_a_rate_with_a_note_and_no_other_size():
    result = tuned(((0 * x, y + 10) for x, y in stream(4)), sizes=None)
    assert "levelled off" in words(result)
    assert [cost.batch_size for cost in result.sizes] == [4]


def test_a_model_is_not_a_trainer():
    with pytest.raises(curv.CurvError, match="not a Linear"):
        curv.huggingface.tune(nn.Linear(8, 1))


class ScheduleFree(torch.optim.Optimizer):
    """Schedule-free SGD (Defazio et al. 2024). The weights are y while training, and the average x otherwise."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "train_mode": False, "k": 0, "weight_sum": 0.0, "lr_max": -1.0})

    @torch.no_grad()
    def train(self, mode=True):
        (group,) = self.param_groups
        for parameter, state in self.state.items() if group["train_mode"] != mode else ():
            parameter.lerp_(state["z"], 0.1 if mode else 1 - 1 / 0.9)
        group["train_mode"] = mode

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        if not group["train_mode"]:
            raise Exception("Not in train mode.")
        group["lr_max"] = max(group["lr"], group["lr_max"])
        group["weight_sum"] += group["lr_max"] ** 2
        share = group["lr_max"] ** 2 / group["weight_sum"]
        for y in group["params"]:
            z = self.state[y].setdefault("z", y.clone())
            y.lerp_(z, share).add_(y.grad, alpha=group["lr"] * (0.9 * (1 - share) - 1))
            z.sub_(y.grad, alpha=group["lr"])


@pytest.mark.parametrize("mode", [False, True])
def test_a_schedule_free_optimizer_restarts_as_a_new_one(mode):
    model = nn.Linear(8, 1)
    optimizer = ScheduleFree(model.parameters(), 0.1)
    optimizer.train()
    for x, y in itertools.islice(stream(4), 5):
        optimizer.zero_grad()
        MSE(model(x), y).backward()
        optimizer.step()
    optimizer.train(mode)
    before = repr((model.state_dict(), optimizer.state_dict()))
    result = tuned(stream(4), model=model, optimizer=optimizer)
    assert repr((model.state_dict(), optimizer.state_dict())) == before
    assert result.level < result.branches[0].losses[0] / 2
    optimizer.param_groups[0].update(k=0, weight_sum=0.0, lr_max=-1.0)
    optimizer.state.update({parameter: {"z": torch.zeros(1)} for parameter in model.parameters()})
    assert result.branches == tuned(stream(4), model=model, optimizer=optimizer).branches


def test_a_schedule_free_wrapper_steps_and_keeps_its_mode():
    class Wrapper:
        def __init__(self, base):
            self.base, self.train_mode = base, False

        def train(self):
            self.train_mode = True

        def step(self):
            if not self.train_mode:
                raise Exception("Not in train mode.")
            self.base.step(), self.base.step()

    model = nn.Linear(8, 1)
    wrapper = Wrapper(torch.optim.SGD(model.parameters(), 0.05))
    assert tuned(stream(4), model=model, optimizer=wrapper).level == pytest.approx(tuned(stream(4), model=model).level)
    assert not wrapper.train_mode


def test_steps_have_the_users_tf32_and_autocast(monkeypatch):
    def loss(output, y):
        seen.add((torch.backends.cudnn.allow_tf32, torch.is_autocast_enabled("cpu")))
        return MSE(output, y)

    def as_on_cuda(device, *options):
        return grad_mode.differentiable(torch.device("cuda"), *options)

    seen = set()
    monkeypatch.setattr(workload, "differentiable", as_on_cuda)
    with torch.autocast("cpu"):
        tuned(stream(4), loss)
    assert seen == {(True, True)}


def test_a_batch_of_two_sources_is_not_cut_to_a_smaller_size():
    def step(batch):
        return sum(MSE(model(x), y) for x, y in batch)

    model = nn.Linear(8, 1)
    with pytest.raises(curv.CurvError, match="Pass a loader of that size"):
        tuned(map(list, zip(stream(12), stream(4), strict=True)), None, model=model, training_step=step, batch_size=8)


@pytest.mark.parametrize("unit", [1e-9, 1e2], ids=["underflow", "overflow"])
def test_the_loss_is_scaled_in_float16(unit):
    def level():
        return tuned(stream(4), lambda output, y: unit * MSE(output, y), rate=0.1 / unit).level

    expected = level()
    with torch.autocast("cpu", torch.float16):
        assert level() == pytest.approx(expected, rel=0.01, abs=0)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_one_large_batch_that_is_sorted_gets_a_note(is_sorted):
    x, y = next(stream(400))
    order = y[:, 0].argsort() if is_sorted else slice(None)
    assert ("looks sorted" in words(tuned((x[order], y[order]), batch_size=4))) == is_sorted
