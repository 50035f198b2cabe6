"""The Monitor as `curv run --time-share` drives it."""

from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from monitored import examples, gradients, hooks_in, mlp, noise_scale

from curv._monitor.script_monitor import ScriptMonitor

pytestmark = pytest.mark.filterwarnings("error")


def attach(model, **options):
    log, notes = defaultdict(dict), []

    def write(step, values):
        for tag, value in values.items():
            log[tag][step] = value

    defaults = {"optimizer": None, "scaler": None, "share": 0.05, "is_whole": True, "combine_ranks": False}
    options = defaults | {"first_step": 7, "write": write, "note": notes.append} | options
    return ScriptMonitor(model, dict(model.named_parameters()), **options), log, notes


@pytest.mark.parametrize("by_parts", [False, True])
def test_it_writes_from_the_first_step_on(by_parts):
    model, (x, y) = mlp(), examples()
    expected = noise_scale(gradients(model, (x, y)))
    monitor, log, notes = attach(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(2):
        F.cross_entropy(model[2:](model[:2](x)) if by_parts else model(x), y).backward()
        monitor.step()
        model.zero_grad()
    monitor.close()
    assert log["total/noise_scale"] == {7: pytest.approx(expected, rel=1e-4)}
    assert log["hessian/max_learning_rate"] == {8: pytest.approx(2 / log["hessian/sharpness"][8])}
    assert log["curv/overhead"] and not notes and not hooks_in(model)


def test_a_pause_leaves_no_hook():
    monitor, log, notes = attach(model := mlp())
    monitor.pause()
    assert not hooks_in(model)
    monitor.step()
    monitor.close()
    assert not log and not notes


def test_a_failure_is_a_note():
    monitor, _, notes = attach(model := mlp(), scaler="no scaler")
    monitor.step()
    assert len(notes) == 1 and "GradScaler" in notes[0] and not hooks_in(model)
