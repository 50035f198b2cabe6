"""Bugs in the order of a loop's calls are named, with their line, and loops that only look like them are not."""

import linecache
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from followed import following
from torch import nn
from torch.nn.utils import clip_grad_norm_

from curv._checks.finding import Finding
from curv._checks.registry import CHECKS
from curv._logs.folders import FILE_NAME
from curv._logs.history import read_history
from curv._logs.tags import NOTES

NAMES = "stale-gradients", "discarded-gradients", "misplaced-clipping", "uneven-accumulation"
STEPS = 13


def findings(folder, train):
    with following(folder):
        train()
    histories = [read_history(path) for path in sorted(folder.rglob(FILE_NAME))]
    assert histories and not any("stopped" in note for each in histories for note in each.details.get(NOTES, []))
    answers = [(name, CHECKS[name](history)) for history in histories for name in NAMES]
    return [answer._replace(check=name) for name, answer in answers if isinstance(answer, Finding)]


def network():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def loss_of(model, size=8, **options):
    return F.cross_entropy(model(torch.randn(size, 5)), torch.randint(3, (size,)), **options)


class Loop:
    """Runs a step's calls in the order that a text gives."""

    def __init__(self, order, fused=False):
        self.model, self.order = network(), order.split()
        if "step_by_hand" not in self.order:
            self.optimizer = torch.optim.Adam(self.model.parameters(), fused=fused)
        self.scaler, self.spent = torch.amp.GradScaler("cpu"), self.model.parameters()
        list(self.spent)

    def run(self):
        for self.number in range(STEPS):
            for name in self.order:
                getattr(self, name)()

    def zero(self):
        self.optimizer.zero_grad()

    def zero_in_place(self):
        self.model.zero_grad(set_to_none=False)

    def zero_by_hand(self):
        for value in self.gradients():
            value.data.zero_()

    def zero_first_layer(self):
        self.model[0].zero_grad()

    def zero_each_fourth(self):
        self.number % 4 or self.zero()

    def backward(self):
        loss_of(self.model).backward()

    def attack(self):
        loss_of(self.model).backward()

    def step(self):
        self.optimizer.step()

    def step_by_hand(self):
        for value in self.model.parameters():
            value.data.sub_(0.01 * value.grad)

    def clip(self):
        clip_grad_norm_(self.model.parameters(), 0.05)

    def clip_value(self):
        nn.utils.clip_grad_value_(parameters=self.model.parameters(), clip_value=0.01)

    def clip_spent(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            clip_grad_norm_(self.spent, 0.05)

    def clamp(self):
        for value in self.gradients():
            value.data.clamp_(-0.01, 0.01)

    def rescale(self):
        norm = torch.stack([value.norm() for value in self.gradients()]).norm()
        for value in self.gradients():
            value.mul_((0.05 / norm).clamp(max=1))

    def measure(self):
        clip_grad_norm_(self.model.parameters(), float("inf"))

    def decay(self):
        for value in self.gradients():
            value.mul_(0.9)

    def scaled(self):
        self.scaler.scale(loss_of(self.model)).backward()

    def unscale(self):
        self.scaler.unscale_(self.optimizer)

    def clip_scaled(self):
        clip_grad_norm_(self.model.parameters(), 0.05 * self.scaler.get_scale())

    def scaler_step(self):
        self.scaler.step(self.optimizer), self.scaler.update()

    def times_1024(self):
        (1024 * loss_of(self.model)).backward()

    def over_1024(self):
        for value in self.gradients():
            value /= 1024

    def gradients(self):
        return [value.grad for value in self.model.parameters() if value.grad is not None]


def text_of(finding):
    """The line of this file that the finding names."""
    name, number = finding.source.rsplit(":", 1)
    assert __file__.endswith(name)
    return linecache.getline(__file__, int(number))


STALE, DISCARDED, CLIPPING, UNEVEN = NAMES
BUGS = {
    "backward step": (STALE, "not cleared", "backward"),
    "backward backward step": (STALE, "not cleared", "backward"),
    "backward step_by_hand": (STALE, "not cleared", "backward"),
    "zero_each_fourth backward step": (STALE, "not cleared", "backward"),
    "zero_first_layer backward clip step": (STALE, "not cleared", "backward"),
    "backward zero step": (DISCARDED, "before the optimizer", "zero_grad"),
    "zero_in_place step backward": (DISCARDED, "before the optimizer", "zero_grad"),
    "zero backward zero backward clip step": (DISCARDED, "between micro-batches", "zero_grad"),
    "zero_by_hand backward zero_by_hand backward step": (DISCARDED, "between micro-batches", "backward"),
    "zero backward step clip": (CLIPPING, "after the optimizer", "clip_grad_norm_"),
    "backward step clip_value zero": (CLIPPING, "after the optimizer", "clip_grad_value_"),
    "zero backward step clamp": (CLIPPING, "after the optimizer", "step"),
    "zero clip backward step": (CLIPPING, "before backward", "clip_grad_norm_"),
    "zero backward clip_spent step": (CLIPPING, "no parameters", "clip_grad_norm_"),
    "zero backward clip backward clip step": (CLIPPING, "between micro-batches", "clip_grad_norm_"),
    "zero backward rescale backward rescale step": (CLIPPING, "between micro-batches", "backward"),
    "zero scaled clip scaler_step": (CLIPPING, "still scaled", "clip_grad_norm_"),
    "zero scaled rescale unscale scaler_step": (CLIPPING, "still scaled", "backward"),
    "zero times_1024 clip over_1024 step": (CLIPPING, "still scaled", "clip_grad_norm_"),
}
HEALTHY = [
    "zero_by_hand backward backward clamp step",
    "backward rescale step_by_hand zero_in_place",
    "attack zero attack zero backward clip step",
    "zero backward measure backward step measure",
    "zero backward decay backward step",
    "backward step decay",
    "zero scaled scaled unscale clip scaler_step",
    "zero scaled clip_scaled scaler_step",
    "zero times_1024 over_1024 clip step",
]


@pytest.mark.parametrize("order", BUGS)
def test_calls_in_the_wrong_order(tmp_path, order):
    check, title, line = BUGS[order]
    (finding,) = findings(tmp_path, lambda: Loop(order).run())
    assert (finding.check, finding.is_certain) == (check, True) and finding.step <= 1
    assert title in finding.title and line in text_of(finding)
    assert "nan" not in finding.evidence


@pytest.mark.parametrize("order", HEALTHY)
def test_calls_in_a_right_order(tmp_path, order):
    assert findings(tmp_path, lambda: Loop(order).run()) == []


def test_a_fused_optimizer_unscales_inside_its_step(tmp_path):
    (finding,) = findings(tmp_path, lambda: Loop("zero scaled clip scaler_step", fused=True).run())
    assert "divided by 65,536" in finding.evidence and "unscale_" in finding.advice


def test_the_layer_that_is_never_cleared_is_named(tmp_path):
    for order, layer in ("zero_first_layer backward step", "2"), ("backward step", None):
        assert [each.layer for each in findings(tmp_path / order, lambda order=order: Loop(order).run())] == [layer]


def test_a_bug_that_starts_late(tmp_path):
    def train():
        loop = Loop("zero backward step")
        loop.run(), loop.run()
        loop.order.remove("zero")
        loop.run(), loop.run()

    (finding,) = findings(tmp_path, train)
    assert finding.check == STALE and 2 * STEPS <= finding.step <= 1.2 * 2 * STEPS


@pytest.mark.parametrize("clears_first", [True, False])
def test_a_gan(tmp_path, clears_first):
    def train():
        generator, critic = nn.Linear(2, 5), network()
        optimizers = [torch.optim.SGD(player.parameters(), 0.1) for player in (critic, generator)]
        for _ in range(STEPS):
            fake = generator(torch.randn(8, 2))
            losses = lambda fake=fake: critic(fake.detach()).mean(), lambda fake=fake: -critic(fake).mean()
            for optimizer, loss in zip(optimizers, losses, strict=True):
                clears_first and optimizer.zero_grad()
                loss().backward()
                clip_grad_norm_([*critic.parameters(), *generator.parameters()], 0.1)
                optimizer.step()
                clears_first or optimizer.zero_grad()

    assert [each.title for each in findings(tmp_path, train)] == [
        "Another model's loss leaves gradients in this one"
    ] * (not clears_first)


def test_an_encoder_that_collects_the_gradients_of_two_heads(tmp_path):
    def train():
        encoder, first, second = nn.Linear(5, 5), network(), network()
        own = torch.optim.SGD(first.parameters(), 0.1)
        shared = torch.optim.SGD([*encoder.parameters(), *second.parameters()], 0.1)
        for _ in range(STEPS):
            own.zero_grad(), shared.zero_grad()
            loss_of(nn.Sequential(encoder, first).forward).backward()
            own.step()
            loss_of(nn.Sequential(encoder, second).forward).backward()
            shared.step()

    assert findings(tmp_path, train) == []


def test_a_head_that_accumulates_over_two_steps_of_its_encoder(tmp_path):
    def train():
        model = nn.Sequential(nn.Linear(5, 5), network())
        optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in model]
        for step in range(STEPS):
            loss_of(model).backward()
            for optimizer in optimizers[: 1 + step % 2]:
                optimizer.step(), optimizer.zero_grad()

    assert findings(tmp_path, train) == []


def test_gradients_that_are_clipped_and_summed_by_example(tmp_path):
    def train():
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
        for _ in range(STEPS):
            sums = [torch.zeros_like(value) for value in model.parameters()]
            for _ in range(4):
                optimizer.zero_grad()
                loss_of(model, 1).backward()
                clip_grad_norm_(model.parameters(), 0.1)
                sums = [total + value.grad for total, value in zip(sums, model.parameters(), strict=True)]
            for total, value in zip(sums, model.parameters(), strict=True):
                value.grad.copy_(total)
            optimizer.step()

    assert findings(tmp_path, train) == []


def test_gradients_of_two_tasks_that_are_taken_one_by_one_and_combined(tmp_path):
    def train():
        model = nn.ModuleList([nn.Linear(5, 5), network(), network()])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(STEPS):
            kept = []
            for head in model[1:]:
                optimizer.zero_grad(set_to_none=False)
                loss_of(nn.Sequential(model[0], head).forward).backward()
                kept.append([0 * each if each.grad is None else each.grad.clone() for each in model.parameters()])
            for value, *gradients in zip(model.parameters(), *kept, strict=True):
                value.grad = sum(gradients).detach()
            optimizer.step()

    assert findings(tmp_path, train) == []


@pytest.mark.parametrize("clears_between", [True, False])
def test_two_tasks_whose_passes_come_from_two_lines(tmp_path, clears_between):
    def train():
        trunk, first, second = model = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 3), nn.Linear(5, 3)])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(STEPS):
            loss_of(lambda x: first(trunk(x))).backward()
            clears_between and optimizer.zero_grad()
            loss_of(lambda x: second(trunk(x))).backward()
            optimizer.step(), optimizer.zero_grad()

    found = [(each.check, each.layer, "clears_between" in text_of(each)) for each in findings(tmp_path, train)]
    assert found == [(DISCARDED, "1", True)] * clears_between


def test_an_attack_that_restores_the_clean_gradient_before_its_last_pass(tmp_path):
    def train():
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
        for _ in range(STEPS):
            loss_of(model).backward()
            clean = [value.grad for value in model.parameters()]
            for attack in range(3):
                for value, gradient in zip(model.parameters(), clean, strict=True):
                    value.grad = gradient if attack == 2 else None
                loss_of(model).backward()
            optimizer.step(), optimizer.zero_grad()

    assert findings(tmp_path, train) == []


@pytest.mark.parametrize("order", [(0, 1), (0, 1, 0)])
def test_two_models_of_one_optimizer_that_are_clipped_each_after_its_pass(tmp_path, order):
    def train():
        optimizer = torch.optim.SGD((models := nn.ModuleList([network(), network()])).parameters(), 0.1)
        for _ in range(STEPS):
            for index in order:
                loss_of(models[index]).backward()
                clip_grad_norm_(models[index].parameters(), 0.05)
            optimizer.step(), optimizer.zero_grad()

    assert [each.check for each in findings(tmp_path, train)] == [CLIPPING] * (len(order) == 3)


COUNTS = 3, 12, 6


def padded(model, count, **options):
    return F.cross_entropy(model(torch.randn(12, 5)), torch.tensor([1] * count + [-100] * (12 - count)), **options)


def masked(model, count, divisor):
    return (loss_of(model, 12, reduction="none") * (torch.arange(12) < count)).sum() / torch.tensor(divisor)


def penalty(model):
    return 1e-3 * model[0].weight.square().sum()


UNEVEN_LOSSES = {
    "batch sizes": lambda model, count: loss_of(model, count) / 3,
    "padding": lambda model, count: padded(model, count, label_smoothing=0.1) + penalty(model),
    "a mask": lambda model, count: masked(model, count, count) * (1 / 3),
    "a sum over its own count": lambda model, count: padded(model, count, reduction="sum") / (3 * count),
    "squared errors": lambda model, count: model(torch.randn(count, 5)).square().mean(),
}
EVEN_LOSSES = {
    "a sum over the step's count": lambda model, count: padded(model, count, reduction="sum") / sum(COUNTS),
    "a weighted mean": lambda model, count: (padded(model, count) + penalty(model)) * (count / sum(COUNTS)),
    "a mask": lambda model, count: masked(model, count, sum(COUNTS)),
    "weights of tasks": lambda model, count: loss_of(model) * count,
    "a slightly smaller batch": lambda model, count: loss_of(model, 8 - (count == 3)) / 3,
}


def accumulate(loss):
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.01)
    for _ in range(STEPS):
        for count in COUNTS:
            loss(model, count).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", UNEVEN_LOSSES)
def test_uneven_accumulation(tmp_path, kind):
    (finding,) = findings(tmp_path, partial(accumulate, UNEVEN_LOSSES[kind]))
    assert finding.check == UNEVEN and "counted 4 times as much" in finding.evidence and "backward" in text_of(finding)


@pytest.mark.parametrize("kind", EVEN_LOSSES)
def test_even_accumulation(tmp_path, kind):
    assert findings(tmp_path, partial(accumulate, EVEN_LOSSES[kind])) == []
