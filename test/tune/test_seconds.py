"""`seconds=`, on a clock that advances with each pass and each batch that is read."""

import itertools
import math
import time

import pytest
import torch
from torch import nn

import curv


class Clock:
    now = 0.0

    def batches(self, each=0.0):
        while True:
            self.now += each
            x = torch.randn(4, 8)
            yield x, x.sum(1, True)

    def tune(self, data, update=0, **options):
        def loss(output, y):
            self.now += 1
            return nn.functional.mse_loss(output, y)

        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if update:
            ticks = []
            tick = ticks.append  # `tune` would restore a list or a clock that it found in a hook
            optimizer.register_step_post_hook(lambda *_: tick(update))
            time.monotonic = time.perf_counter = lambda: self.now + update * len(ticks)  # the fixture undoes it
        return curv.tune(model, data, loss, optimizer=optimizer, **options)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("time.monotonic", lambda: clock.now)
    monkeypatch.setattr("time.perf_counter", lambda: clock.now)
    return clock


@pytest.mark.parametrize(("seconds", "advised"), [(0, False), (5, False), (25, False), (70, False), (400, True)])
def test_it_ends_with_the_pass_that_is_under_way(clock, seconds, advised):
    result = clock.tune(clock.batches(), steps=20, seconds=seconds)
    assert result.seconds == clock.now == max(seconds, 1)
    assert math.isfinite(result.learning_rate) == advised
    assert "the time ran out" in " ".join(str(result).lower().split())


def test_the_branches_are_shortened_so_that_the_rate_is_found_in_time(clock):
    result = clock.tune(clock.batches(), seconds=500, horizon=4000, sizes=[4])
    assert 40 < result.steps < 500 / 4
    assert result.seconds < 500
    assert math.isfinite(result.learning_rate)


def test_the_time_of_the_optimizers_step_counts(clock):
    result = clock.tune(clock.batches(), update=9, seconds=3000, horizon=4000, sizes=[4])
    assert sum(branch.steps[-1] == result.steps for branch in result.branches) >= 3


def test_long_branches_that_ended_in_time_give_a_rate(clock):
    def tuned(seconds):
        torch.manual_seed(0)
        return clock.tune(clock.batches(), steps=100, sizes=[4], schedule="linear", seconds=seconds)

    whole = tuned(None)
    cut = tuned(whole.seconds - 50)
    assert len(cut.branches) == len(whole.branches) - 1 and math.isfinite(cut.learning_rate)


@pytest.mark.parametrize("steps", [None, 200, 10**12])
def test_a_slow_loader_is_not_read_past_the_time(clock, steps):
    assert clock.tune(clock.batches(each=100), steps=steps, seconds=1000).seconds <= 1100


def test_a_slow_loader_shortens_the_branches(clock):
    result = clock.tune(clock.batches(each=1000), seconds=200_000, sizes=[4])
    assert 20 <= result.steps < 100
    assert math.isfinite(result.learning_rate)


@pytest.mark.parametrize("options", [{"steps": 10**12}, {"batch_size": 10**12}], ids=str)
@pytest.mark.parametrize("endless", [False, True])
def test_a_huge_request_ends_in_time(clock, monkeypatch, options, endless):
    looks = itertools.count()
    monkeypatch.setattr("time.monotonic", lambda: clock.now + next(looks))
    data = clock.batches() if endless else list(itertools.islice(clock.batches(), 50))
    result = clock.tune(data, seconds=1000, **options)
    assert result.seconds <= 1005
    assert str(result).startswith("No advice: the time ran out")


def test_a_result_without_branches_is_saved_and_drawn(clock, tmp_path):
    result = clock.tune(clock.batches(), seconds=0)
    result.save(tmp_path / "tuning.json")
    assert str(curv.load_tuning(tmp_path / "tuning.json")) == str(result)
    assert result.plot().axes


@pytest.mark.parametrize("huge", [math.inf, 10**400])
def test_infinite_limits_are_no_limits(clock, huge):
    data = list(itertools.islice(clock.batches(), 20))
    levels = []
    for options in ({}, {"seconds": huge, "memory_limit": huge, "clip": huge}):
        torch.manual_seed(0)
        levels.append(clock.tune(data, steps=20, sizes=[4], **options).level)
    assert levels[0] == levels[1]
