"""`every="auto"`, on a clock that the test moves."""

import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from monitored import examples, hooks_in, mlp

import curv
from curv._distributed import Ranks
from curv._monitor.time_share import MeasurementSchedule


class Clock:
    now = 0.0

    @contextmanager
    def patched(self):
        with mock.patch("curv._monitor.time_share.perf_counter", lambda: self.now):
            yield


@given(slowdown=st.floats(1.1, 8), solving=st.floats(5, 40), compiling=st.floats(0, 500))
def test_the_share_is_kept_and_used(slowdown, solving, compiling):
    clock, plain, costs = Clock(), 15_000, {"every": 0.0, "sharpness_every": 0.0}
    with clock.patched():
        schedule = MeasurementSchedule(dict.fromkeys(costs, "auto"), Ranks(False), 0.04)
        for step in range(plain):
            clock.now += 1 + compiling * (step == 2)
            if schedule.is_due("every", step):  # unseen, inside the user's passes
                clock.now += slowdown - 1
                costs["every"] += slowdown - 1
            if schedule.is_due("sharpness_every", step):
                with schedule.timing():
                    clock.now += solving
                costs["sharpness_every"] += solving
            schedule.advance()
    for kind, share in (("every", 0.01), ("sharpness_every", 0.03)):
        assert 0.8 * share < costs[kind] / (plain + compiling) <= share


def train(model, slowdown, steps=300):
    """The steps that were measured, when those take `slowdown` times as long."""
    clock, measured, (x, y) = Clock(), [], examples()
    with clock.patched(), curv.Monitor(model, every="auto", eager=True) as monitor:
        for step in range(steps):
            measured += [step] * bool(hooks_in(model))
            clock.now += slowdown if hooks_in(model) else 1
            F.cross_entropy(model(x), y).backward()
            monitor.step()
            model.zero_grad()
    assert len(monitor.state_dict()["window"]) == len(measured)
    return measured


def test_steps_that_are_not_measured_have_no_hooks_and_run_compiled():
    compiled_steps = []

    def backend(graph, inputs):
        return lambda *args: compiled_steps.append(1) or graph(*args)

    measured = train(torch.compile(mlp(), backend=backend), 2)
    assert measured[0] == 0 and 0.025 < len(measured) / 300 < 0.05
    assert len(compiled_steps) == 300 - len(measured)


def unequal_ranks(rank, world_size, folder):
    model, marker = torch.nn.parallel.DistributedDataParallel(mlp()), Path(folder, "analyzed")
    measured = train(model, [1.5, 3][rank])

    def analyze(*arguments):
        if rank == 0:
            time.sleep(1)
            marker.touch()

    options = {"logdir": folder, "probe": (examples(), F.cross_entropy), "analyze_every": 1}
    with mock.patch("curv._monitor.probe.MonitorProbe.analyze", analyze), curv.Monitor(model, **options) as monitor:
        F.cross_entropy(model(examples(seed=rank)[0]), examples()[1]).backward()
        monitor.step()
        return measured, marker.exists()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    return ranks.run(unequal_ranks, str(tmp_path_factory.mktemp("ranks")))


def test_no_rank_goes_on_to_the_next_exchange_before_the_first_has_analyzed(on_ranks):
    assert [waited for _, waited in on_ranks] == [True, True]


def test_all_ranks_follow_the_schedule_of_the_slowest(on_ranks):
    (first, _), (second, _) = on_ranks
    assert first == second
    assert len(first) == pytest.approx(len(train(mlp(), 3)), abs=1)


def test_an_expensive_first_measurement_and_a_rising_share_cause_no_burst():
    clock, taken = Clock(), []
    with clock.patched():
        schedule = MeasurementSchedule({"every": "auto"}, Ranks(False), 0.01)
        for step in range(6000):
            clock.now += 1
            if step == 3000:
                schedule.set_share(0.04)
            if schedule.is_due("every", step):
                with schedule.timing():
                    clock.now += 4 if taken else 20
                taken.append(step)
            schedule.advance()
    assert min(later - earlier for earlier, later in pairwise(taken)) >= 4 / 0.04 / 2
    earned = 0.01 * 3000 + 0.04 * 3000
    assert 0.8 * earned < 20 + 4 * len(taken[1:]) <= earned
