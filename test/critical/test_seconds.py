"""`seconds=`, on a clock that advances by one for each example that the model sees."""

import itertools

import problems
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curv


def clocked(monkeypatch, *middle):
    model, seen = nn.Sequential(nn.Linear(4, 5), *middle, nn.Linear(5, 2)).double(), []
    model.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    monkeypatch.setattr("time.monotonic", lambda: sum(seen))
    return model, (problems.normal(4096, 4) + 1, torch.randint(2, (4096,))), seen


@pytest.mark.parametrize("endless", [True, False])
@pytest.mark.parametrize("seconds", [0, 700, 3000])
def test_the_answer_is_that_of_the_examples_that_were_read_in_time(monkeypatch, seconds, endless):
    model, batch, seen = clocked(monkeypatch, nn.Tanh())
    data = itertools.cycle(problems.cut(batch, 64)) if endless else batch
    sizes = curv.critical_batch(model, data, F.cross_entropy, seconds=seconds)
    assert seconds <= sum(seen) <= max(seconds, 200) + 128
    assert "time ran out" in sizes.notes[-1] and ("fit in the time" in sizes.notes[0]) == (seconds < 3000)
    read = tuple(part[: sizes.examples] for part in batch)
    untimed = curv.critical_batch(model, read, F.cross_entropy, curvature_examples=sizes.curvature_examples)
    assert (sizes.simple.value, sizes.noise.value) == pytest.approx((untimed.simple.value, untimed.noise.value))


def test_whole_batches_stop_too_and_spare_time_changes_nothing(monkeypatch):
    model, batch, _seen = clocked(monkeypatch, nn.BatchNorm1d(5))
    batches = problems.cut(batch, 64)
    assert curv.critical_batch(model, itertools.cycle(batches), F.cross_entropy, seconds=640).examples == 640
    timed, untimed = (curv.critical_batch(model, batches, F.cross_entropy, seconds=s) for s in (1e9, None))
    assert (timed.simple, timed.notes) == (untimed.simple, untimed.notes)


def test_progress_counts_towards_the_loaders_length(monkeypatch):
    bars, make = [], curv._critical.progress.tqdm
    monkeypatch.setattr("curv._critical.progress.tqdm", lambda **options: bars.append(make(**options)) or bars[-1])
    model, batch, _ = clocked(monkeypatch)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batch), 512)
    curv.critical_batch(model, loader, F.cross_entropy)
    assert [(bar.n, bar.total) for bar in bars] == [(256, 256), (4096, 4096)]
