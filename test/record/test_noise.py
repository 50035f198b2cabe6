"""The noise scale that reading gives, and what `--time-share` adds, against float64 gradients."""

import copy
from contextlib import nullcontext
from pathlib import Path

import pytest
import ranks
import torch
import torch.nn.functional as F
from followed import by_step, followed, following, printed
from monitored import LanguageModel, examples, gradients, hooks_in, mlp, noise_scale, sequences
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import curv
from curv._checks.verdict import Verdict
from curv._logs.history import read_history

approx = pytest.approx
STEPS = 12


def accumulate(model, batches, parts=2, optimizer=None, no_sync=nullcontext, between=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0)
    for x, y in batches:
        for index, part in enumerate(zip(x.chunk(parts), y.chunk(parts), strict=True)):
            with no_sync() if index < parts - 1 else nullcontext():
                (F.cross_entropy(model(part[0]), part[1]) / parts).backward()
            between()
        optimizer.step()
        optimizer.zero_grad()


def from_first_part(model, batches, size):
    """The estimate in examples from the first `size` of each batch and the whole, over steps 0 to 11."""
    variance = signal = 0
    for batch in batches:
        rows = torch.cat(list(gradients(model, batch).values()), 1)
        small, large, whole = rows[:size].mean(0).square().sum(), rows.mean(0).square().sum(), len(rows)
        variance += (small - large) / (1 / size - 1 / whole)
        signal += (whole * large - size * small) / (whole - size)
    return float(variance / signal)


BATCHES = [examples(16, seed) for seed in range(STEPS)]


def test_micro_batches_give_the_noise_scale(tmp_path):
    history = followed(tmp_path, lambda: accumulate(mlp(), BATCHES, 4))
    assert history["total/noise_scale"].values[-1] == approx(from_first_part(mlp(), BATCHES, 4), rel=1e-3)
    assert set(history["train/batch_size"].values) == {16} and "Noise scale" in printed(tmp_path)


def test_where_the_shapes_do_not_show_the_examples_it_is_in_batches(tmp_path):
    history = followed(tmp_path, lambda: accumulate(LanguageModel(), [sequences()] * STEPS))
    expected = from_first_part(LanguageModel(), [sequences()], 4) / 8
    assert history["total/noise_ratio"].values[-1] == approx(expected, rel=1e-2) and "total/noise_scale" not in history


def test_gradients_that_are_clipped_between_the_passes_give_none(tmp_path):
    model = mlp()
    train = lambda: accumulate(model, BATCHES, between=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))  # noqa: E731
    assert "total/noise_ratio" not in followed(tmp_path, train)


def test_sharpness_and_per_example_noise_come_only_with_a_time_share(tmp_path):
    model, (x, y) = mlp(), examples()
    assert not {"hessian/sharpness", "total/noise_scale"} & set(followed(tmp_path / "0", lambda: sgd(model)))
    history = followed(tmp_path, lambda: sgd(model), share=1)
    hessian = curv.curvature(copy.deepcopy(model).double(), (x.double(), y), F.cross_entropy, kind="hessian")
    assert by_step(history, "total/noise_scale")[1] == approx(noise_scale(gradients(model, (x, y))), rel=1e-3)
    assert history["hessian/sharpness"].values[0] == approx(hessian.top_eigenvalues(1).item(), rel=0.01)
    assert "Sharpness" in printed(tmp_path) and not hooks_in(model)


def sgd(model, batch=None):
    accumulate(model, [batch or examples()] * 4, 1)


def on_each_rank(rank, world_size, folder):
    own, launch = [[part.chunk(2)[rank] for part in batch] for batch in BATCHES], {"rank": rank, "ranks": 2}
    model = nn.parallel.DistributedDataParallel(mlp())
    with following(Path(folder, "no_sync"), **launch):
        accumulate(model, own, no_sync=model.no_sync)
    with following(Path(folder, "time share"), 1, **launch):
        sgd(model, [part.chunk(2)[rank] for part in examples()])
    with following(Path(folder, "zero"), **launch):
        accumulate(model, own, 1, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))
    if ranks.CAN_SHARD:
        model = fully_shard(mlp())

        class NoSync:
            __enter__ = lambda self: model.set_requires_gradient_sync(False)  # noqa: E731
            __exit__ = lambda self, *error: model.set_requires_gradient_sync(True)  # noqa: E731

        for name, no_sync in (("sharded", nullcontext), ("sharded no_sync", NoSync)):
            with following(Path(folder, name), **launch):
                accumulate(model, own, 4, no_sync=no_sync)


def test_ranks(tmp_path):
    ranks.run(on_each_rank, str(tmp_path))
    for name in ["no_sync", "zero", *["sharded", "sharded no_sync"] * ranks.CAN_SHARD]:
        (run,) = Verdict.of(tmp_path / name, "", []).runs
        assert (run.steps, run.ranks, run.is_whole, run.notes) == (STEPS, [0, 1], True, []), name
        for rank, file in enumerate(["log.jsonl", "log.rank-1.jsonl"]):
            losses = [F.cross_entropy(mlp()(x.chunk(2)[rank]), y[:8]).item() for x, y in BATCHES]
            steps = 1 if name == "zero" else STEPS
            assert read_history(tmp_path / name / file)["train/loss"].values[:steps] == approx(losses[:steps]), name
        assert ("0/grad_share" in run.history) == ("sharded" not in name) == ("train/grad_norm" in run.history)
    found = read_history(tmp_path / "no_sync")["total/noise_scale"].values[-1]
    assert found == approx(from_first_part(mlp(), BATCHES, 4), rel=1e-3)
    found = read_history(tmp_path / "time share")["total/noise_scale"].values
    assert found == approx(noise_scale(gradients(mlp(), examples())), rel=1e-3)
    assert all(steps.values.min() > 0 for steps in read_history(tmp_path / "zero").by_prefix("update_ratio").values())
