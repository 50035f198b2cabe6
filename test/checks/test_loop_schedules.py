"""A schedule that does not fit its loop is named, and schedules as people use them are not."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from followed import following
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup

from curv._checks.finding import NotChecked
from curv._checks.schedule_misuse import check
from curv._logs.history import History, Series, read_history
from curv._logs.tags import END

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:The epoch parameter")
EPOCHS, BATCHES = 7, 17
STEPS = EPOCHS * BATCHES


def trained(folder, make, when, epochs=EPOCHS, passes=1):
    """`when` says whether the scheduler is stepped after each "batch", "epoch" or "never", or is given the "loss"."""

    def train():
        optimizer = torch.optim.SGD([weight := torch.nn.Parameter(torch.ones(4))], 0.1)
        scheduler = make(optimizer)
        for epoch in torch.arange(epochs):
            for _ in DataLoader(range(BATCHES), batch_size=None):
                optimizer.zero_grad()
                for _ in range(passes):
                    (loss := (weight - torch.randn(4)).square().mean()).backward()
                optimizer.step()
                when != "batch" or scheduler.step()
                when != "loss" or scheduler.step(loss.item())
            when != "epoch" or scheduler.step()
            when != "numbered epoch" or scheduler.step(epoch)

    with following(folder):
        train()
    return read_history(folder)


def other_optimizer(optimizer):
    return schedules.ExponentialLR(torch.optim.SGD(optimizer.param_groups[0]["params"], 0.1), 0.9)


def warm_up_and_cosine(optimizer):
    parts = [schedules.LinearLR(optimizer, 0.01, total_iters=10), schedules.CosineAnnealingLR(optimizer, STEPS - 10)]
    return schedules.SequentialLR(optimizer, parts, [10])


# A scheduler, the right and the wrong time to step it, and a part of the finding's title.
CASES = {
    "StepLR": (lambda optimizer: schedules.StepLR(optimizer, 3), "epoch", "batch", "decays to nothing"),
    "MultiStepLR": (lambda optimizer: schedules.MultiStepLR(optimizer, [3, 5]), "epoch", "batch", "decays to nothing"),
    "cosine": (lambda optimizer: schedules.CosineAnnealingLR(optimizer, EPOCHS), "epoch", "batch", "past its end"),
    "long cosine": (lambda optimizer: schedules.CosineAnnealingLR(optimizer, STEPS), "batch", "epoch", "once an epoch"),
    "one cycle": (lambda optimizer: schedules.OneCycleLR(optimizer, 0.1, STEPS), "batch", "epoch", "once an epoch"),
    "linear": (lambda optimizer: get_linear_schedule_with_warmup(optimizer, 9, STEPS), "batch", "epoch", "an epoch"),
    "warm-up and cosine": (warm_up_and_cosine, "batch", "never", "never stepped"),
    "warm restarts": (
        lambda optimizer: schedules.CosineAnnealingWarmRestarts(optimizer, 20),
        "batch",
        "never",
        "never",
    ),
    "exponential": (lambda optimizer: schedules.ExponentialLR(optimizer, 0.9), "epoch", "loss", "given a metric"),
    "plateau": (lambda optimizer: schedules.ReduceLROnPlateau(optimizer, patience=2), None, "loss", "to nothing"),
    "cosine of two": (lambda optimizer: schedules.CosineAnnealingLR(optimizer, 2), None, "batch", "past its end"),
    "long warm-up": (lambda optimizer: get_linear_schedule_with_warmup(optimizer, 999, 9999), None, "batch", "warm-up"),
    "unused plateau": (schedules.ReduceLROnPlateau, None, "never", "never stepped"),
    "another optimizer": (other_optimizer, None, "epoch", "another optimizer"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_scheduler_that_is_stepped_at_the_wrong_time(tmp_path, name):
    make, right, wrong, title = CASES[name]
    finding = check(trained(tmp_path / "wrong", make, wrong))
    assert title in finding.title and "test_loop_schedules.py:" in finding.source
    assert right is None or check(trained(tmp_path / "right", make, right)) is None


def resumed(optimizer):
    scheduler = schedules.MultiStepLR(optimizer, [901])
    scheduler.load_state_dict(scheduler.state_dict() | {"last_epoch": 900})
    return scheduler


def cosine_of(length):
    return lambda optimizer: schedules.CosineAnnealingLR(optimizer, length)


ON_PURPOSE = {
    "a cosine of an epoch's batches": (cosine_of(BATCHES), "batch", 6),
    "a cosine of a few epochs": (cosine_of(3), "epoch", 12),
    "a cosine of two epochs": (cosine_of(2), "epoch", 9),
    "a cosine that ends at its third minimum": (cosine_of(24), "batch", EPOCHS),
    "a resumed run": (resumed, "epoch", 22),
    "epochs that are tensors": (lambda optimizer: schedules.StepLR(optimizer, 4), "numbered epoch", EPOCHS),
}


@pytest.mark.parametrize("name", ON_PURPOSE)
def test_schedules_that_only_look_misused(tmp_path, name):
    assert check(trained(tmp_path, *ON_PURPOSE[name])) is None


def test_a_cosine_that_is_as_long_as_an_epoch_and_as_the_number_of_epochs(tmp_path):
    history = trained(tmp_path, cosine_of(BATCHES), "batch", epochs=BATCHES)
    assert "past its end" in check(history).title
    history.details[END]["stopped"] = True
    assert isinstance(check(history), NotChecked)


def test_a_cosine_that_climbs_for_the_first_time_is_not_certain_to_be_a_bug(tmp_path):
    assert not check(trained(tmp_path, cosine_of(4), "epoch")).is_certain


def test_a_scheduler_that_is_created_in_each_epoch(tmp_path):
    def make(optimizer):
        return SimpleNamespace(step=lambda: schedules.StepLR(optimizer, 3).step())

    assert "created anew" in check(trained(tmp_path, make, "epoch")).title


def test_a_schedule_that_counts_micro_batches(tmp_path):
    history = trained(tmp_path, lambda optimizer: schedules.CosineAnnealingLR(optimizer, 2 * STEPS), "batch", passes=2)
    assert "by the 2 micro-batches" in check(history).advice


def test_a_run_that_is_cut_short_may_not_have_reached_its_schedulers_step(tmp_path):
    def make(optimizer):
        return schedules.StepLR(optimizer, 1)

    assert check(trained(tmp_path / "ended", make, "epoch", epochs=2)) is None
    history = trained(tmp_path / "long", warm_up_and_cosine, "never", epochs=3)
    history.details[END]["stopped"] = True
    assert history.details["curv/epochs"] == {"count": 3, "steps": BATCHES} and "never stepped" in check(history).title
    history = trained(tmp_path / "stopped", make, "never", epochs=5)
    assert "never stepped" in check(history).title
    history.details[END]["stopped"] = True
    assert isinstance(check(history), NotChecked)


def by_hand(rate, steps):
    return check(History({"train/learning_rate": Series(np.arange(steps), np.array(list(map(rate, range(steps)))))}))


def cosine(step, length):
    return (1 + math.cos(math.pi * step / length)) / 2


HEALTHY = {
    "cosine": cosine,
    "linear": lambda step, steps: 1 - step / steps,
    "quartic": lambda step, steps: (1 - step / steps) ** 4,
    "stairs": lambda step, steps: 0.1 ** (4 * step // steps),
    "exponential": lambda step, steps: 1e-4 ** (step / steps),
    "1/t": lambda step, steps: 1 / (1 + step),
    "1/√t": lambda step, steps: min((step + 1) / 3, math.sqrt(3 / (step + 1))),
    "restarts": lambda step, steps: cosine(step % (steps // 5), steps // 5),
    "restarts with warm-ups": lambda step, steps: min(cosine(step % 50, 50), step % 50 / 5),
    "triangles": lambda step, steps: abs(step % 20 - 10) + 0.1,
    "frozen at first": lambda step, steps: float(step > steps / 2),
    "after a range test": lambda step, steps: 1e-6 * 2.0**step if step < 24 else 1e-3,
    "a decay after a range test": lambda step, steps: (
        1e-3 * 2.0**step if step < 14 else 0.1 * 0.1 ** (2 * step / steps)
    ),
    "a spike": lambda step, steps: 1e25 if step == 3 else 0.05,
}


@given(st.integers(100, 3000), st.floats(1e-5, 10))
def test_schedules_by_hand_that_fit_the_run(steps, peak):
    for name, rate in HEALTHY.items():
        assert by_hand(lambda step, rate=rate: peak * rate(step, steps), steps) is None, name


@given(st.integers(100, 3000), st.floats(0.05, 0.7), st.floats(1e-5, 10))
def test_schedules_by_hand_that_are_shorter_than_the_run(steps, share, peak):
    length = int(share * steps)
    for title, rate in {
        "past its end": lambda step: cosine(step, length),
        "to nothing": lambda step: max(0.0, 1 - step / length),
        "negative": lambda step: 1 - step / length,
    }.items():
        finding = by_hand(lambda step, rate=rate: peak * rate(step), steps)
        assert title in finding.title and abs(finding.step - length) <= 1
